//! What this process holds, and keeping the ledger told of it.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use parking_lot::Mutex;

use super::census::Holder;
use super::file::folder_for;
use super::layout::{Entry, Kind, Notes, Row};
use super::repeats::Repeats;
use super::seat::Seat;
use crate::base::os::inspect::InFile;
use crate::base::system::System;
use crate::base::{Config, Tag, process};

/// Before a write the file is checked for damage and removal, unless that was done this lately.
const FRESH: Duration = Duration::from_millis(1);
/// A ledger that failed is tried again, and the process's cgroups are read again, this often.
const NOW_AND_THEN: Duration = Duration::from_secs(1);
/// Further ranges of shared files count as private ones.
const MOST_ROWS: usize = 64;
const LONGEST_COMMAND: usize = 256;

pub(super) static ACCOUNT: LazyLock<Mutex<Account>> = LazyLock::new(Mutex::default);
static SLABS_HAVE_CHANGED: AtomicBool = AtomicBool::new(false);
/// The first failure of the ledger, and whether it is still to be logged.
static WARNING: OnceLock<String> = OnceLock::new();
static WARNING_IS_DUE: AtomicBool = AtomicBool::new(true);

thread_local! {
    static MAY_JOIN: Cell<bool> = const { Cell::new(true) };
}

#[derive(Default)]
pub(super) struct Account {
    pub(super) entry: Entry,
    rows: BTreeMap<u64, Row>,
    rows_made: u64,
    /// Where in a file the entry's ask lies.
    pub(super) asked_at: Option<InFile>,
    /// The tags of memory outside the pools, and those inside as the pools last gave them.
    tags: BTreeMap<Tag, u64>,
    pooled: BTreeMap<Tag, u64>,
    drivers: Vec<String>,
    command: String,
    pub(super) notes_are_stale: bool,
    repeats: Repeats,
    /// The pinned bytes, not in a shared file, that the ledger was last told of.
    written: u64,

    pub(super) seat: Option<Seat>,
    /// The settings that the seat was last checked against, and when.
    checked: Option<(Arc<Config>, Instant)>,
    placed_at: Option<Instant>,
    /// When this process last looked for others that are short, as [`Entry::short_at`] counts.
    looked_at: u64,
}

/// Bytes in the account, which leave it on drop.
#[derive(Debug)]
pub(crate) struct Item {
    kind: Kind,
    bytes: u64,
    /// This is `None` in a pool, which counts its own tags.
    tag: Option<Tag>,
    row: Option<u64>,
}

impl Account {
    /// Joins, checks or leaves the ledger, as `config` and the state of the file call for.
    pub(super) fn attend(&mut self, config: &Arc<Config>, before_reading: bool) {
        let patience = match self.seat {
            Some(_) if before_reading => Duration::ZERO,
            Some(_) => FRESH,
            None => NOW_AND_THEN,
        };
        let same = self
            .checked
            .as_ref()
            .filter(|(then, _)| Arc::ptr_eq(then, config));
        let is_new = same.is_none();
        if same.is_some_and(|(_, when)| when.elapsed() < patience) || !MAY_JOIN.get() {
            return;
        }
        match same.filter(|_| !before_reading) {
            None => self.repeats.end(),
            Some((_, when)) if when.elapsed() > 2 * FRESH => self.repeats.pause(),
            Some(_) => {}
        }
        self.checked = Some((config.clone(), Instant::now()));
        let Some(folder) = folder_for(config) else {
            return self.seat = None;
        };
        let seat = self.seat.as_ref().filter(|seat| seat.folder == folder);
        let stands = seat.map_or(Ok(false), Seat::stands);
        if is_new
            || self
                .placed_at
                .is_none_or(|when| when.elapsed() > NOW_AND_THEN)
        {
            (self.entry.place, self.placed_at) = (System::of(config).place(), Some(Instant::now()));
        }
        if let Err(why) = stands.and_then(|it| {
            if it {
                Ok(())
            } else {
                self.join(&folder, config)
            }
        }) {
            self.give_up(&folder, &why);
        }
    }

    fn join(&mut self, folder: &Path, config: &Config) -> io::Result<()> {
        self.seat = None;
        let seat = Seat::take(folder.into(), config.sysroot.is_some())?;
        (self.entry.pid, self.entry.token) = (std::process::id(), seat.token);
        let command = fs::read("/proc/self/cmdline").unwrap_or_default();
        let command = String::from_utf8_lossy(&command).replace('\0', " ");
        self.command = command.trim_end().chars().take(LONGEST_COMMAND).collect();
        (self.seat, self.notes_are_stale) = (Some(seat), true);
        self.looked_at = now();
        SLABS_HAVE_CHANGED.store(true, Relaxed);
        self.publish();
        // Damage among the entries is found now, and not only by the first request that reads them.
        self.others();
        Ok(())
    }

    fn give_up(&mut self, folder: &Path, why: &io::Error) {
        self.seat = None;
        WARNING.get_or_init(|| {
            format!(
                "cannot use the node's ledger in {}: {why}. This process keeps to a budget of its \
                 own; remove that folder to start a new ledger, or set HOSTPIN_CONF=ledger:off",
                folder.display()
            )
        });
    }

    /// Runs `work` on the seat, if there is one, and gives the seat up if that fails.
    fn with_seat<T: Default>(&mut self, work: impl FnOnce(&mut Seat) -> io::Result<T>) -> T {
        let Some(seat) = &mut self.seat else {
            return T::default();
        };
        work(seat).unwrap_or_else(|why| {
            let folder = self.seat.as_ref().map(|seat| seat.folder.clone());
            self.give_up(&folder.unwrap_or_default(), &why);
            T::default()
        })
    }

    pub(super) fn others(&mut self) -> Vec<Holder> {
        self.with_seat(|seat| seat.others())
    }

    /// This process as a census sees it.
    pub(super) fn own(&self) -> Holder {
        let rows = Vec::from_iter(self.rows.values().copied());
        let notes = (!rows.is_empty()).then(|| Notes {
            rows,
            ..Notes::default()
        });
        Holder::new(
            0,
            Entry {
                ask: Default::default(),
                ..self.entry
            },
            notes,
        )
    }

    pub(super) fn publish(&mut self) {
        if self.seat.is_some() {
            self.entry.serial = self.entry.serial.wrapping_add(1);
            self.entry.tag_bytes = self.tag_bytes(Tag::from_index(self.entry.tag.into()));
            let notes = std::mem::take(&mut self.notes_are_stale).then(|| self.notes());
            let entry = self.entry;
            self.written = entry.private[Kind::Pinned as usize];
            self.with_seat(|seat| seat.write(&entry, notes));
        }
    }

    /// Checks the file under the settings that were last seen, as a destructor must.
    fn attend_again(&mut self, before_reading: bool) {
        if let Some((config, _)) = self.checked.clone() {
            self.attend(&config, before_reading);
        }
    }

    fn tag_bytes(&self, tag: Tag) -> u64 {
        self.tags.get(&tag).unwrap_or(&0) + self.pooled.get(&tag).unwrap_or(&0)
    }

    pub(super) fn notes(&self) -> Notes {
        let latest = Tag::from_index(self.entry.tag.into());
        let mut tags = Vec::from_iter(self.tags.keys().chain(self.pooled.keys()).copied());
        tags.retain(|&tag| tag != latest && self.tag_bytes(tag) > 0);
        tags.sort_by_key(|&tag| (Reverse(self.tag_bytes(tag)), tag));
        tags.dedup();
        let describe = |tag: Tag| (tag.index() as u16, tag.name().into(), self.tag_bytes(tag));
        let (kind, bytes) = (self.entry.ask.kind, self.entry.ask.bytes);
        let asked = self.asked_at.map(|at| Row {
            kind,
            at,
            bytes,
            only_asked: true,
        });
        Notes {
            token: self.entry.token,
            command: self.command.clone(),
            drivers: self.drivers.clone(),
            tags: [latest].into_iter().chain(tags).map(describe).collect(),
            rows: self.rows.values().copied().chain(asked).collect(),
        }
    }

    pub(super) fn has_room_for_a_row(&self) -> bool {
        self.rows.len() < MOST_ROWS
    }

    pub(super) fn uses_driver(&mut self, driver: &str) {
        if !self.drivers.iter().any(|known| known == driver) {
            self.drivers.push(driver.into());
            self.notes_are_stale = true;
        }
    }

    /// Adds bytes that have been granted, and publishes them.
    pub(super) fn add(
        &mut self,
        kind: Kind,
        bytes: u64,
        tag: Option<Tag>,
        at: Option<InFile>,
    ) -> Item {
        let row = at.map(|at| {
            self.rows_made += 1;
            let row = Row {
                kind,
                at,
                bytes: 0,
                only_asked: false,
            };
            self.rows.insert(self.rows_made, row);
            self.rows_made
        });
        let item = Item {
            kind,
            bytes,
            tag,
            row,
        };
        self.change(&item, true);
        item
    }

    /// Adds `item` to every count that it is part of, or takes it out, and publishes them.
    fn change(&mut self, item: &Item, is_grant: bool) {
        let change = |held: &mut u64| match is_grant {
            true => *held += item.bytes,
            false => *held -= item.bytes,
        };
        match item.row.and_then(|id| self.rows.get_mut(&id)) {
            Some(row) => {
                change(&mut row.bytes);
                change(&mut self.entry.shared[item.kind as usize]);
                self.rows.retain(|_, row| row.bytes > 0);
                self.notes_are_stale = true;
            }
            None => change(&mut self.entry.private[item.kind as usize]),
        }
        match item.tag {
            Some(tag) => {
                change(self.tags.entry(tag).or_default());
                self.notes_are_stale |= usize::from(self.entry.tag) != tag.index();
                self.entry.tag = tag.index() as u16;
            }
            // Small pageable blocks come and go too often to ask the pools for their tags each time.
            None if item.kind == Kind::Pinned || item.bytes > 1 << 20 => {
                SLABS_HAVE_CHANGED.store(true, Relaxed);
            }
            None => {}
        }
        if item.kind != Kind::Pinned || self.notes_are_stale {
            self.repeats.end();
        }
        let is_behind_or_level = self.written <= self.entry.private[Kind::Pinned as usize];
        if !(self.repeats.continues(item.bytes, is_grant) && is_behind_or_level) {
            self.publish();
        }
    }
}

impl Item {
    /// An item of no bytes.
    pub(crate) const NONE: Self = Self {
        kind: Kind::Promised,
        bytes: 0,
        tag: None,
        row: None,
    };

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether others can see which bytes of which file these are.
    pub(crate) fn is_listed(&self) -> bool {
        self.row.is_some()
    }

    /// Moves up to `bytes` into an item of their own.
    pub(crate) fn split_off(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { bytes, ..*self }
    }
}

impl Drop for Item {
    fn drop(&mut self) {
        if self.bytes > 0 && !process::is_forked() {
            let mut account = ACCOUNT.lock();
            account.attend_again(false);
            account.change(self, false);
        }
    }
}

/// Logs the ledger's first failure. A logger is a user's code, so the caller holds no lock.
pub(crate) fn warn_once() {
    if let Some(warning) = WARNING
        .get()
        .filter(|_| WARNING_IS_DUE.swap(false, Relaxed))
    {
        log::warn!("{warning}");
    }
}

pub(super) fn now() -> u64 {
    let since = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH);
    since.map_or(0, |since| since.as_nanos() as u64)
}

/// Whether another process has been refused for what others hold since this was last asked.
pub(crate) fn another_is_short() -> bool {
    let (mut account, now) = (ACCOUNT.lock(), now());
    let since = account.looked_at;
    if now.abs_diff(since) < FRESH.as_nanos() as u64 {
        return false;
    }
    account.looked_at = now;
    account.attend_again(true);
    account.others().iter().any(|it| it.entry.short_at > since)
}

/// The bytes under each tag, outside the pools.
pub(crate) fn by_tag() -> BTreeMap<Tag, u64> {
    ACCOUNT.lock().tags.clone()
}

/// Whether a pool has grown or shrunk since its tags were last published.
#[inline]
pub(crate) fn slabs_have_changed() -> bool {
    SLABS_HAVE_CHANGED.load(Relaxed)
}

/// Tells the ledger the pools' tags, which `read` is asked for only if there is a ledger.
pub(crate) fn publish_pooled_tags(read: impl FnOnce() -> BTreeMap<Tag, u64>) {
    SLABS_HAVE_CHANGED.store(false, Relaxed);
    if process::is_forked() || ACCOUNT.lock().seat.is_none() {
        return;
    }
    let (pooled, mut account) = (read(), ACCOUNT.lock());
    account.attend_again(false);
    account.notes_are_stale |= account.pooled != pooled;
    account.pooled = pooled;
    account.publish();
}

/// Runs `work`, in which this thread does not make the process join a ledger.
pub(crate) fn without_joining<T>(work: impl FnOnce() -> T) -> T {
    let before = MAY_JOIN.replace(ACCOUNT.lock().seat.is_some());
    let result = work();
    MAY_JOIN.set(before);
    result
}
