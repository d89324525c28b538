//! Finds, makes, checks and reads the ledger's file. Nothing in it is trusted.

use std::fs::{self, DirBuilder, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Access, AtFlags, OFlags, RenameFlags, access, renameat_with, unlinkat};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::census::Holder;
use super::layout::{self, Entry, NOTES_LEN, Notes, SLOTS, Words};
use crate::base::Config;
use crate::base::os::private_files::{check_access, open_at, open_folder};

pub(super) const NAME: &str = "ledger";

/// The ledger's folder, or `None` if the settings leave the process without one.
pub(crate) fn folder_for(config: &Config) -> Option<PathBuf> {
    let root = config.sysroot.as_deref().unwrap_or(Path::new("/"));
    let folder = format!("dev/shm/hostpin-{}", geteuid().as_raw());
    (config.ledger && root.is_dir()).then(|| root.join(folder))
}

/// The live processes in the ledger, as they were at one moment. This creates and changes nothing.
pub(crate) fn read_holders(folder: &Path, under_sysroot: bool) -> io::Result<Vec<Holder>> {
    let ledger = match open_folder(folder).and_then(|it| Ledger::open(&it, OFlags::RDONLY)) {
        Err(why) if why.kind() == ErrorKind::NotFound => {
            // Nobody has made one yet, which is a problem only if nobody could.
            return match access(folder.parent().unwrap_or(folder), Access::WRITE_OK) {
                Err(why) if !(under_sysroot && why == Errno::NOENT) => Err(why.into()),
                _ => Ok(Vec::new()),
            };
        }
        opened => opened?,
    };
    let pause = |tries: u32| std::thread::sleep(Duration::from_micros(100) * tries * tries);
    let (mut entries, mut again) = (Vec::new(), Vec::new());
    ledger.read_entries(&mut entries, pause)?;
    // Bytes that pass from one process to another during a read could be seen in both.
    for _ in 0..16 {
        ledger.read_entries(&mut again, pause)?;
        if again == entries {
            break;
        }
        std::mem::swap(&mut entries, &mut again);
    }
    let all = entries.iter().map(Entry::decode).enumerate();
    let live = all.filter(|(slot, entry)| ledger.is_alive(*slot, entry));
    let holders = live.map(|(slot, entry)| {
        let notes = ledger.notes(slot, &entry).map(|it| it.cut_to(&entry));
        Holder::new(slot, entry, notes)
    });
    Ok(holders.collect())
}

pub(super) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

pub(super) fn damaged() -> io::Error {
    io::Error::other("it is damaged")
}

/// The open file.
pub(super) struct Ledger(pub(super) File);

impl Ledger {
    /// Opens it for writing, and makes it first if it is missing.
    pub(super) fn create(folder: &Path, under_sysroot: bool) -> io::Result<Self> {
        if let Some(shm) = folder.parent().filter(|_| under_sysroot) {
            fs::create_dir_all(shm)?;
        }
        match DirBuilder::new().mode(0o700).create(folder) {
            Err(why) if why.kind() != ErrorKind::AlreadyExists => return Err(why),
            _ => {}
        }
        let folder = open_folder(folder)?;
        match Self::open(&folder, OFlags::RDWR) {
            Err(why) if why.kind() == ErrorKind::NotFound => {}
            opened => return opened,
        }
        // It gets its name only when it is whole, so an empty file is always a damaged one.
        let draft = PathBuf::from(format!("{NAME}.{:x}", random()));
        let file = open_at(
            &folder,
            &draft,
            OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
        )?;
        let named = (file
            .write_all_at(&[layout::MAGIC, layout::VERSION.to_ne_bytes()].concat(), 0))
        .and_then(|()| file.set_len(layout::entry_offset(0)))
        .and_then(|()| {
            Ok(renameat_with(
                &folder,
                &draft,
                &folder,
                NAME,
                RenameFlags::NOREPLACE,
            )?)
        });
        if let Err(why) = named {
            let _ = unlinkat(&folder, &draft, AtFlags::empty());
            if why.kind() != ErrorKind::AlreadyExists {
                return Err(why);
            }
        }
        Self::open(&folder, OFlags::RDWR)
    }

    fn open(folder: &File, access: OFlags) -> io::Result<Self> {
        let ledger = Self(open_at(folder, NAME.as_ref(), access)?);
        ledger.check(&ledger.0.metadata()?)?;
        Ok(ledger)
    }

    /// Fails unless the file, which has this `metadata`, is a ledger that this release may use.
    pub(super) fn check(&self, metadata: &Metadata) -> io::Result<()> {
        check_access(metadata, libc::S_IFREG | 0o600)?;
        let mut header = [[0; 8]; 2];
        self.0.read_at(header.as_flattened_mut(), 0)?;
        let lengths = layout::entry_offset(0)..=layout::entry_offset(SLOTS);
        let is_whole = lengths.contains(&metadata.len())
            && metadata.len().is_multiple_of(size_of::<Words>() as u64);
        match (header[0], u64::from_ne_bytes(header[1])) {
            (layout::MAGIC, layout::VERSION) if is_whole => Ok(()),
            (layout::MAGIC, version) if version > layout::VERSION => {
                Err(io::Error::other(format!(
                    "it has version {version}, and this release of hostpin reads {}",
                    layout::VERSION
                )))
            }
            _ => Err(damaged()),
        }
    }

    /// Fills `words` with every slot's entry, up to the last that has been used. A read can overlap
    /// a write, so it is tried several times, and `pause` is told how many have failed.
    pub(super) fn read_entries(
        &self,
        words: &mut Vec<Words>,
        pause: impl Fn(u32),
    ) -> io::Result<()> {
        let mut failed = 0;
        while failed < 16 {
            let room = SLOTS.min(words.len() + 64);
            words.resize(room, Words::default());
            let len = (self.0).read_at(bytemuck::cast_slice_mut(words), layout::entry_offset(0))?;
            words.truncate(len / size_of::<Words>());
            if words.len() == room && room < SLOTS {
                continue;
            } else if words.iter().all(Entry::is_whole) {
                return Ok(());
            }
            pause(failed);
            failed += 1;
        }
        Err(damaged())
    }

    /// The notes that go with `entry`, if they can be read.
    pub(super) fn notes(&self, slot: usize, entry: &Entry) -> Option<Notes> {
        let (file, offset) = (&self.0, layout::notes_offset(slot));
        let read = |_| {
            let mut head = [0_u64; 2];
            file.read_exact_at(bytemuck::bytes_of_mut(&mut head), offset)
                .ok()?;
            let mut body = vec![0_u64; head[1].min(NOTES_LEN as u64 / 8) as usize];
            let at = offset + size_of_val(&head) as u64;
            file.read_exact_at(bytemuck::cast_slice_mut(&mut body), at)
                .ok()?;
            Notes::decode(head[0], &body).filter(|notes| notes.token == entry.token)
        };
        (0..4).find_map(read)
    }

    /// Whether the process that wrote `entry` still holds its slot. Where the kernel will not say,
    /// it is taken to.
    pub(super) fn is_alive(&self, slot: usize, entry: &Entry) -> bool {
        let holds = |lock: libc::flock| {
            lock.l_type != libc::F_UNLCK as libc::c_short && lock.l_len == i64::from(entry.token)
        };
        entry.token != 0 && self.lock(libc::F_OFD_GETLK, slot, 1).map_or(true, holds)
    }

    /// Takes or asks about a slot's lock. Locks lie 4 GiB apart, whatever the file's length.
    pub(super) fn lock(
        &self,
        command: libc::c_int,
        slot: usize,
        len: u32,
    ) -> io::Result<libc::flock> {
        let mut lock = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: (slot as i64) << 32,
            l_len: len.into(),
            l_pid: 0,
        };
        // SAFETY: these commands read and write one `flock`.
        match unsafe { libc::fcntl(self.0.as_raw_fd(), command, &raw mut lock) } {
            0 => Ok(lock),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
