//! The process's one budget for pinned memory.
//!
//! It is asked before any page is touched. A rank's share comes from the node's capacity, not
//! from what is available, which would starve the ranks that start last.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accelerator_api::Traits;
use parking_lot::Mutex;
use serde::Serialize;

use crate::base::system::{self, System};
use crate::base::{Config, Error, ErrorKind, Result, Tag, config, format_size};
use crate::base::{Gauge, Shortfall};
use crate::driver::{Device, opened_devices};

/// The share of a node's capacity that its ranks may pin together, unless a budget is set.
pub(crate) const DEFAULT_PERCENT: u64 = 75;

/// The driver whose pinned memory the kernel's TTM limit caps.
const UNDER_TTM: &str = "rocm";

/// The budget.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BudgetStats {
    /// This process's share.
    pub limit_bytes: u64,
    /// Where that figure comes from, in words.
    pub source: String,
    /// How many ranks the node has.
    pub ranks: u32,
    /// `RLIMIT_MEMLOCK`, if the kernel enforces it. It binds only drivers that lock memory.
    pub memlock_bytes: Option<u64>,
    /// How much of the share is used. Memory that the ranks share counts as its size ÷ `ranks`.
    pub charged_bytes: u64,
    /// Every pinned byte, in whole pages.
    pub pinned: Gauge,
}

/// The most that this process may pin, before `RLIMIT_MEMLOCK`.
#[derive(Debug, Clone)]
pub(crate) struct Share {
    pub(crate) bytes: u64,
    pub(crate) ranks: u32,
    pub(crate) source: Arc<str>,
}

struct BudgetTotals {
    pinned: Gauge,
    /// What counts against the share: memory that the ranks share counts in part.
    charged: u64,
    /// What counts against `RLIMIT_MEMLOCK`.
    locked: u64,
    /// `RLIMIT_MEMLOCK` when it was last read.
    memlock: Option<u64>,
    /// Memory outside the pools, which count their own tags.
    by_tag: BTreeMap<Tag, u64>,
}

static TOTALS: Mutex<BudgetTotals> = Mutex::new(BudgetTotals {
    pinned: Gauge::ZERO,
    charged: 0,
    locked: 0,
    memlock: Some(0),
    by_tag: BTreeMap::new(),
});

impl BudgetTotals {
    /// `RLIMIT_MEMLOCK`. A small range that fitted under the last reading is spared the system
    /// call: if the limit has been lowered since, the driver refuses it and names the limit.
    fn memlock_for(&mut self, demand: Demand) -> Option<u64> {
        const SMALL: usize = 256 << 10;
        let fits = |limit| self.locked + demand.most as u64 <= limit;
        if demand.most > SMALL || demand.tag.is_none() || !self.memlock.is_none_or(fits) {
            self.memlock = system::memlock_limit();
        }
        self.memlock
    }
}

impl Share {
    /// The share of one of `ranks` ranks under `config`, for the driver of that name.
    pub(crate) fn of(config: &Config, ranks: u32, driver: &str) -> Self {
        let system = System::of(config);
        let of_memory = system.capacity().map(|capacity| {
            let (source, whole) = (capacity.source, format_size(capacity.bytes));
            let bytes = capacity.bytes / 100 * DEFAULT_PERCENT;
            (bytes, format!("{DEFAULT_PERCENT}% of {source}, {whole}"))
        });
        let of_driver = (driver == UNDER_TTM).then(|| system.ttm_limit()).flatten();
        let of_driver = of_driver.map(|it| {
            (
                it.bytes,
                format!("{}, {}", it.source, format_size(it.bytes)),
            )
        });
        let (bytes, source) = match (config.budget, of_memory.into_iter().chain(of_driver).min()) {
            (Some(bytes), _) => (bytes, "the budget setting".to_owned()),
            (None, None) => (u64::MAX, "no limit could be read".to_owned()),
            (None, Some(whole)) if ranks == 1 => whole,
            (None, Some((bytes, source))) => (
                bytes / u64::from(ranks),
                format!("{source}, divided among {ranks} ranks"),
            ),
        };
        Self {
            bytes,
            ranks,
            source: source.into(),
        }
    }

    /// The share is read again when it is a second old, when the settings change, when no limit
    /// could be read, and when it is asked for `afresh`.
    fn read(driver: &str, afresh: bool) -> Result<Self> {
        type Known = Option<(Arc<Config>, Instant, Share)>;
        static KNOWN: [Mutex<Known>; 2] = [const { Mutex::new(None) }; 2];
        let config = config::current()?;
        let mut known = KNOWN[usize::from(driver == UNDER_TTM)].lock();
        known.take_if(|(then, ..)| !Arc::ptr_eq(then, &config));
        if let Some((_, when, share)) = &*known
            && !afresh
            && when.elapsed() < Duration::from_secs(1)
        {
            return Ok(share.clone());
        }
        let share = Self::of(&config, system::ranks(&config).0, driver);
        if share.bytes == u64::MAX && config.budget.is_none() {
            return Ok(known.as_ref().map_or(share, |(.., last)| last.clone()));
        }
        *known = Some((config, Instant::now(), share.clone()));
        Ok(share)
    }

    /// The tightest share among the drivers in use.
    fn current() -> Result<Self> {
        let under_ttm = opened_devices()
            .iter()
            .any(|it| it.driver.name == UNDER_TTM);
        Self::read(if under_ttm { UNDER_TTM } else { "" }, false)
    }
}

/// What someone wants to pin.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Demand {
    pub(crate) least: usize,
    /// The budget grants up to this many bytes, in whole pages.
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
        match Self::take_from(&Share::read(&device.driver.name, false)?, device, demand) {
            // A virtual machine's memory can be plugged in on demand, and a cgroup's limit raised.
            Err(error) if error.kind() == ErrorKind::OverBudget => {
                Self::take_from(&Share::read(&device.driver.name, true)?, device, demand)
            }
            taken => taken,
        }
    }

    fn take_from(share: &Share, device: &Device, demand: Demand) -> Result<Self> {
        let locks = device.has(Traits::MEMLOCK_APPLIES);
        let divisor = if demand.shared { share.ranks.into() } else { 1 };
        let least = demand.least as u64;

        let mut totals = TOTALS.lock();
        let memlock = locks.then(|| totals.memlock_for(demand)).flatten();
        let share_room = share
            .bytes
            .saturating_sub(totals.charged)
            .saturating_mul(divisor);
        let memlock_room = memlock.map_or(u64::MAX, |limit| limit.saturating_sub(totals.locked));
        if let Some(limit) = memlock
            && least > memlock_room
            && memlock_room <= share_room
        {
            let lacking = Shortfall::Exactly((least - memlock_room) as usize);
            return Err(memlock_error(limit, totals.locked).short_by(lacking));
        }
        if least > share_room {
            let (limit, used) = (format_size(share.bytes), format_size(totals.charged));
            return Err(Error::new(
                ErrorKind::OverBudget,
                format!(
                    "the budget is {limit} ({}) and {used} of it is in use; \
                     raise it with HOSTPIN_CONF=budget:SIZE",
                    share.source
                ),
            )
            .short_by(Shortfall::Exactly(
                (least - share_room).div_ceil(divisor) as usize
            )));
        }
        let room = share_room.min(memlock_room) & !(device.unit() as u64 - 1);
        let bytes = room.min(demand.most as u64).max(least);
        let charge = Self {
            bytes,
            charged: bytes.div_ceil(divisor),
            locks,
            tag: demand.tag,
        };
        totals.pinned.add(bytes);
        totals.charged += charge.charged;
        totals.locked += if locks { bytes } else { 0 };
        if let Some(tag) = demand.tag {
            *totals.by_tag.entry(tag).or_default() += bytes;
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
        let mut totals = TOTALS.lock();
        totals.pinned.current -= self.bytes;
        totals.charged -= self.charged;
        totals.locked -= if self.locks { self.bytes } else { 0 };
        if let Some(held) = self.tag.and_then(|tag| totals.by_tag.get_mut(&tag)) {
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

pub(crate) fn stats() -> Result<BudgetStats> {
    let share = Share::current()?;
    let memlock_bytes = system::memlock_limit();
    let totals = TOTALS.lock();
    Ok(BudgetStats {
        limit_bytes: share.bytes,
        source: share.source.to_string(),
        ranks: share.ranks,
        memlock_bytes,
        charged_bytes: totals.charged,
        pinned: totals.pinned,
    })
}

/// The most that `device` could have pinned if nothing else were.
pub(crate) fn limit_for(device: &Device) -> Result<u64> {
    let memlock = device
        .has(Traits::MEMLOCK_APPLIES)
        .then(system::memlock_limit)
        .flatten();
    Ok(Share::read(&device.driver.name, false)?
        .bytes
        .min(memlock.unwrap_or(u64::MAX)))
}

/// The most that the process may pin through any device.
pub(crate) fn limit() -> u64 {
    Share::read("", false).map_or(u64::MAX, |share| share.bytes)
}

pub(crate) fn by_tag() -> BTreeMap<Tag, u64> {
    TOTALS.lock().by_tag.clone()
}

pub(crate) fn reset_peak() {
    TOTALS.lock().pinned.reset_peak();
}
