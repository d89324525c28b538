//! This process's slot in the ledger: its lock, and the only writes that the process makes there.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};

use rustix::process::{Resource, getrlimit};

use super::census::Holder;
use super::file::{self, Ledger, NAME};
use super::layout::{self, Entry, Notes, SLOTS, Words};

/// The descriptor that holds the lock, or -1, and the inode that it was opened on.
static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
static INODE: AtomicU64 = AtomicU64::new(0);
static FORKS_BEGUN: AtomicU64 = AtomicU64::new(0);
static FORKS_ENDED: AtomicU64 = AtomicU64::new(0);

/// A process has at most one at a time.
pub(super) struct Seat {
    pub(super) folder: PathBuf,
    pub(super) slot: usize,
    pub(super) token: u32,
    /// A program may close every descriptor, and this number may then be another file's.
    ledger: ManuallyDrop<Ledger>,
    identity: (u64, u64),
    written: Words,
    /// The slots and tokens of entries that were found to be dead, which they stay.
    dead: BTreeMap<usize, u32>,
    /// This is kept only to be filled again.
    last_read: Vec<Words>,
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// The lock belongs to the open file, so a child that kept it open would keep its parent charged.
extern "C" fn close_in_child() {
    let descriptor = DESCRIPTOR.swap(-1, SeqCst);
    // SAFETY: the number is only asked about, and closed if it is still the ledger's. The child is
    // kept out of the account, so nothing there uses it again.
    unsafe {
        if descriptor >= 0
            && rustix::fs::fstat(BorrowedFd::borrow_raw(descriptor))
                .is_ok_and(|stat| stat.st_ino == INODE.load(SeqCst))
        {
            libc::close(descriptor);
        }
    }
}

extern "C" fn before_fork() {
    FORKS_BEGUN.fetch_add(1, SeqCst);
}

extern "C" fn after_fork() {
    FORKS_ENDED.fetch_add(1, SeqCst);
}

/// Opens the ledger so that no child keeps it open. A child that another thread forks meanwhile
/// would not know the descriptor, so the file is then opened again.
fn open_unshared(folder: &Path, under_sysroot: bool) -> io::Result<(Ledger, (u64, u64))> {
    static FORK_HOOKS: Once = Once::new();
    FORK_HOOKS.call_once(|| {
        // SAFETY: the hooks use only atomics, and system calls that are allowed in a child.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(close_in_child)) };
    });
    // A thread that never stops forking must not hold this one up.
    let mut tries_left = 100;
    loop {
        let ended = FORKS_ENDED.load(SeqCst);
        let ledger = Ledger::create(folder, under_sysroot)?;
        let identity = identity(&ledger.0.metadata()?);
        INODE.store(identity.1, SeqCst);
        DESCRIPTOR.store(ledger.0.as_raw_fd(), SeqCst);
        if FORKS_BEGUN.load(SeqCst) == ended || tries_left == 0 {
            return Ok((ledger, identity));
        }
        tries_left -= 1;
    }
}

impl Seat {
    /// Takes the first free slot.
    pub(super) fn take(folder: PathBuf, under_sysroot: bool) -> io::Result<Self> {
        check_file_size_limit()?;
        let (ledger, identity) = open_unshared(&folder, under_sysroot)?;
        let mut seat = Self {
            folder,
            slot: 0,
            token: (file::random() as u32).max(1),
            ledger: ManuallyDrop::new(ledger),
            identity,
            written: Words::default(),
            dead: BTreeMap::new(),
            last_read: Vec::new(),
        };
        while let Err(why) = seat.ledger.lock(libc::F_OFD_SETLK, seat.slot, seat.token) {
            seat.slot += 1;
            if !matches!(why.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) {
                return Err(why);
            } else if seat.slot == SLOTS {
                return Err(io::Error::other(format!(
                    "it is full, with {SLOTS} processes"
                )));
            }
        }
        Ok(seat)
    }

    /// The file's metadata, unless the program has closed the descriptor.
    fn metadata(&self) -> Option<Metadata> {
        (self.ledger.0.metadata().ok()).filter(|it| identity(it) == self.identity)
    }

    /// Whether this is still a slot of the file that others will find. It fails if that is damaged.
    pub(super) fn stands(&self) -> io::Result<bool> {
        let named = fs::symlink_metadata(self.folder.join(NAME));
        match self.metadata() {
            Some(metadata) if named.is_ok_and(|it| identity(&it) == self.identity) => {
                check_file_size_limit()?;
                self.ledger.check(&metadata).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// The notes go first, so whoever sees the entry finds notes that are at least as new.
    pub(super) fn write(&mut self, entry: &Entry, notes: Option<Notes>) -> io::Result<()> {
        if self.metadata().is_none() {
            // The next check of the seat finds that it no longer stands.
            return Ok(());
        }
        if let Some(notes) = notes {
            (self.ledger.0).write_all_at(
                bytemuck::cast_slice(&notes.encode()),
                layout::notes_offset(self.slot),
            )?;
        }
        self.written = entry.encode();
        self.write_entry()
    }

    fn write_entry(&self) -> io::Result<()> {
        let bytes = bytemuck::bytes_of(&self.written);
        (self.ledger.0).write_all_at(bytes, layout::entry_offset(self.slot))
    }

    /// The other slots' entries, without those already known to be dead, and with no notes.
    pub(super) fn others(&mut self) -> io::Result<Vec<Holder>> {
        let mut entries = std::mem::take(&mut self.last_read);
        // The kernel lets one write into a file at a time, so ours waits out one that is half done.
        (self.ledger).read_entries(&mut entries, |_| _ = self.write_entry())?;
        if entries.get(self.slot) != Some(&self.written) {
            return Err(file::damaged());
        }
        let mut others = Vec::with_capacity(entries.len());
        for (slot, entry) in entries.iter().map(Entry::decode).enumerate() {
            if slot != self.slot && entry.token != 0 && self.dead.get(&slot) != Some(&entry.token) {
                others.push(Holder::new(slot, entry, None));
            }
        }
        self.last_read = entries;
        Ok(others)
    }

    pub(super) fn is_alive(&mut self, other: &Holder) -> bool {
        let is_alive = self.ledger.is_alive(other.slot, &other.entry);
        if !is_alive {
            self.dead.insert(other.slot, other.entry.token);
        }
        is_alive
    }

    pub(super) fn read_notes(&self, other: &mut Holder) {
        if other.notes.is_none() {
            other.notes = self.ledger.notes(other.slot, &other.entry).map(Box::new);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        if self.metadata().is_some() {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.ledger) };
        }
        DESCRIPTOR.store(-1, SeqCst);
    }
}

/// A write past `RLIMIT_FSIZE` would end the process with a signal.
fn check_file_size_limit() -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if limit < layout::entry_offset(SLOTS) => {
            Err(io::Error::other("ulimit -f is too low for it"))
        }
        _ => Ok(()),
    }
}
