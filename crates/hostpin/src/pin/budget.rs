//! The process's one budget for pinned memory, and the check that the machine has room.
//!
//! Both are asked before any page is touched. A rank's share comes from the node's capacity, not
//! from what is available, which would starve the ranks that start last.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use accelerator_api::Traits;

use crate::base::os::size;
use crate::base::process::lock;
use crate::base::system::{self, System, page_size};
use crate::base::{Config, Error, ErrorKind, Result, Tag, config, format_size};
use crate::driver::Device;
use crate::stats::{BudgetStats, Gauge};

/// The share of a node's capacity that its ranks may pin together, unless a budget is set.
pub(crate) const DEFAULT_PERCENT: u64 = 75;

/// The most that this process may pin, before `RLIMIT_MEMLOCK`.
#[derive(Debug, Clone)]
pub(crate) struct Share {
    pub(crate) bytes: u64,
    pub(crate) ranks: u32,
    pub(crate) source: Arc<str>,
}

struct Books {
    pinned: Gauge,
    /// What counts against the share: memory that the ranks share counts in part.
    charged: u64,
    /// What counts against `RLIMIT_MEMLOCK`.
    locked: u64,
    /// Memory outside the pools, which keep their own books.
    by_tag: BTreeMap<Tag, u64>,
}

static BOOKS: Mutex<Books> = Mutex::new(Books {
    pinned: Gauge::ZERO,
    charged: 0,
    locked: 0,
    by_tag: BTreeMap::new(),
});

/// Bytes that were promised room and are not in memory yet.
static PROMISED: AtomicUsize = AtomicUsize::new(0);

impl Share {
    /// The share of one of `ranks` ranks under `config`.
    pub(crate) fn of(config: &Config, ranks: u32) -> Self {
        let (bytes, source) = match (config.budget, System::of(config).capacity()) {
            (Some(bytes), _) => (bytes, "the budget setting".to_owned()),
            (None, None) => (u64::MAX, "no limit could be read".to_owned()),
            (None, Some(capacity)) => {
                let divided = if ranks > 1 {
                    format!(", divided among {ranks} ranks")
                } else {
                    String::new()
                };
                let whole = format_size(capacity.bytes);
                let source = format!(
                    "{DEFAULT_PERCENT}% of {}, {whole}{divided}",
                    capacity.source
                );
                (
                    capacity.bytes / 100 * DEFAULT_PERCENT / u64::from(ranks),
                    source,
                )
            }
        };
        Self {
            bytes,
            ranks,
            source: source.into(),
        }
    }

    fn current() -> Result<Self> {
        Self::read(false)
    }

    /// The share is kept until the settings change, or it is asked for `afresh`.
    fn read(afresh: bool) -> Result<Self> {
        static KNOWN: Mutex<Option<(Arc<Config>, Share)>> = Mutex::new(None);
        let config = config::current()?;
        let mut known = lock(&KNOWN);
        known.take_if(|(then, _)| afresh || !Arc::ptr_eq(then, &config));
        let (_, share) = known.get_or_insert_with(|| {
            let share = Self::of(&config, system::ranks(&config).0);
            (config, share)
        });
        Ok(share.clone())
    }
}

/// What someone wants to pin.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Demand {
    pub(crate) least: usize,
    /// Granted as far as there is room, in whole pages.
    pub(crate) most: usize,
    /// The node's ranks all map these same pages.
    pub(crate) shared: bool,
    /// `None` for a pool's slab.
    pub(crate) tag: Option<Tag>,
}

/// Part of the budget, given back on drop.
#[derive(Debug)]
pub(crate) struct Charge {
    bytes: u64,
    charged: u64,
    locks: bool,
    tag: Option<Tag>,
}

impl Charge {
    pub(crate) fn take(device: &Device, demand: Demand) -> Result<Self> {
        match Self::take_from(&Share::current()?, device, demand) {
            // A virtual machine's memory can be plugged in on demand, and a cgroup's limit raised.
            Err(error) if error.kind() == ErrorKind::OverBudget => {
                Self::take_from(&Share::read(true)?, device, demand)
            }
            taken => taken,
        }
    }

    fn take_from(share: &Share, device: &Device, demand: Demand) -> Result<Self> {
        let locks = device.has(Traits::MEMLOCK_APPLIES);
        let memlock = locks.then(system::memlock_limit).flatten();
        let divisor = if demand.shared { share.ranks.into() } else { 1 };
        let least = demand.least as u64;

        let mut books = lock(&BOOKS);
        let share_room = share
            .bytes
            .saturating_sub(books.charged)
            .saturating_mul(divisor);
        let memlock_room = memlock.map_or(u64::MAX, |limit| limit.saturating_sub(books.locked));
        if let Some(limit) = memlock
            && least > memlock_room
            && memlock_room <= share_room
        {
            return Err(memlock_error(limit, books.locked));
        }
        if least > share_room {
            let (limit, used) = (format_size(share.bytes), format_size(books.charged));
            return Err(Error::new(
                ErrorKind::OverBudget,
                format!(
                    "the budget is {limit} ({}) and {used} of it is in use; \
                     raise it with HOSTPIN_CONF=budget:SIZE",
                    share.source
                ),
            ));
        }
        let room = share_room.min(memlock_room) & !(page_size() as u64 - 1);
        let bytes = room.min(demand.most as u64).max(least);
        let charge = Self {
            bytes,
            charged: bytes.div_ceil(divisor),
            locks,
            tag: demand.tag,
        };
        books.pinned.add(bytes);
        books.charged += charge.charged;
        books.locked += if locks { bytes } else { 0 };
        if let Some(tag) = demand.tag {
            *books.by_tag.entry(tag).or_default() += bytes;
        }
        Ok(charge)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes as usize
    }

    /// Moves up to `bytes` of this charge into one of their own.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        let bytes = self.bytes.min(bytes as u64);
        let charged = (u128::from(self.charged) * u128::from(bytes))
            .checked_div(self.bytes.into())
            .unwrap_or(0) as u64;
        self.bytes -= bytes;
        self.charged -= charged;
        Self {
            bytes,
            charged,
            ..*self
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes == 0 || crate::base::process::is_forked() {
            return;
        }
        let mut books = lock(&BOOKS);
        books.pinned.current -= self.bytes;
        books.charged -= self.charged;
        books.locked -= if self.locks { self.bytes } else { 0 };
        if let Some(held) = self.tag.and_then(|tag| books.by_tag.get_mut(&tag)) {
            *held -= self.bytes;
        }
    }
}

pub(crate) fn memlock_error(limit: u64, locked: u64) -> Error {
    let used = if locked > 0 {
        format!(" and {} of it is in use", format_size(locked))
    } else {
        String::new()
    };
    let message = format!(
        "RLIMIT_MEMLOCK is {}{used}; raise it with ulimit -l",
        format_size(limit)
    );
    Error::new(ErrorKind::MemlockLimit, message)
}

/// Room in the machine's memory that others do not count on, until the pages are in or this drops.
#[derive(Debug, Default)]
pub(crate) struct Headroom(AtomicUsize);

impl Headroom {
    pub(crate) fn take(bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self::default());
        }
        let system = System::of(&*config::current()?);
        let before = PROMISED.fetch_add(bytes, Ordering::Relaxed);
        let headroom = Self(bytes.into());
        let Some(available) = system.available() else {
            return Ok(headroom);
        };
        let left = (available.bytes as usize).saturating_sub(before);
        if bytes > left {
            let message = format!(
                "only {} of memory is available ({})",
                size(left),
                available.source
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        Ok(headroom)
    }

    /// Notes that the kernel now counts `bytes` of it.
    pub(crate) fn arrived(&self, bytes: usize) {
        let less = |left: usize| Some(left.saturating_sub(bytes));
        let before = self
            .0
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, less)
            .unwrap_or(0);
        PROMISED.fetch_sub(before.min(bytes), Ordering::Relaxed);
    }
}

impl Drop for Headroom {
    fn drop(&mut self) {
        self.arrived(usize::MAX);
    }
}

pub(crate) fn stats() -> Result<BudgetStats> {
    let share = Share::current()?;
    let memlock_bytes = system::memlock_limit();
    let books = lock(&BOOKS);
    Ok(BudgetStats {
        limit_bytes: share.bytes,
        source: share.source.to_string(),
        ranks: share.ranks,
        memlock_bytes,
        charged_bytes: books.charged,
        pinned: books.pinned,
    })
}

/// The most that `device` could have pinned if nothing else were.
pub(crate) fn limit_for(device: &Device) -> Result<u64> {
    let memlock = device
        .has(Traits::MEMLOCK_APPLIES)
        .then(system::memlock_limit)
        .flatten();
    Ok(Share::current()?.bytes.min(memlock.unwrap_or(u64::MAX)))
}

pub(crate) fn by_tag() -> BTreeMap<Tag, u64> {
    lock(&BOOKS).by_tag.clone()
}

pub(crate) fn reset_peak() {
    lock(&BOOKS).pinned.reset_peak();
}
