//! The process's one budget for pinned memory, which is asked before any page is touched.
//!
//! Within its `share` a process asks nobody. Beyond it, it borrows what the `node`'s other processes
//! leave, unless the user has set the share. `RLIMIT_MEMLOCK` and `node_budget` bind it either way.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use accelerator_api::Traits;
use parking_lot::Mutex;
use serde::Serialize;

use super::node::{self, Census, Item, Kind, Refusal, Request};
use super::share::Share;
use crate::base::os::inspect::InFile;
use crate::base::system::{self, Limit};
use crate::base::{Error, ErrorKind, Gauge, Result, Shortfall, Tag, format_size};
use crate::driver::Device;

/// The budget.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BudgetStats {
    /// This process's share. It may borrow beyond that, unless `budget` or `ranks` is set.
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

struct BudgetTotals {
    pinned: Gauge,
    /// What counts against the share: memory that the ranks share counts in part.
    charged: u64,
    /// What counts against `RLIMIT_MEMLOCK`.
    locked: u64,
    /// `RLIMIT_MEMLOCK` when it was last read.
    memlock: Option<u64>,
    /// What `charged` leaves out of the shared memory that the ledger does not list.
    unlisted: u64,
}

static TOTALS: Mutex<BudgetTotals> = Mutex::new(BudgetTotals {
    pinned: Gauge::ZERO,
    charged: 0,
    locked: 0,
    memlock: Some(0),
    unlisted: 0,
});

/// Whether the process may hold more than its share. This spares most pool misses a lock.
static HAS_BORROWED: AtomicBool = AtomicBool::new(false);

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
    item: Item,
    charged: u64,
    locks: bool,
}

/// One demand, and all that it is held to.
struct Judge<'a> {
    share: &'a Share,
    totals: &'a BudgetTotals,
    memlock: Option<u64>,
    least: u64,
    /// The number of ranks that are taken to share the memory.
    divisor: u64,
}

impl Judge<'_> {
    /// The room in the process's own share, what is used of it, and among how many the demand is
    /// divided. A `census` says who really shares each file. Without one, all the ranks are taken to.
    fn own_room(&self, census: Option<Census<'_>>) -> (u64, u64, u64) {
        let (used, divisor) = match census {
            None => (self.totals.charged, self.divisor),
            Some(census) => (
                census.own_part().saturating_sub(self.totals.unlisted),
                (census.at).map_or(self.divisor, |at| census.sharers(at, self.least)),
            ),
        };
        let room = self
            .share
            .bytes
            .saturating_sub(used)
            .saturating_mul(divisor);
        (room, used, divisor)
    }

    /// The one of the node's `limits` that leaves the least room, and that room.
    fn node_room<'l>(
        &self,
        limits: &'l [Limit],
        census: Option<Census<'_>>,
    ) -> Option<(u64, &'l Limit)> {
        let room =
            |limit: &'l Limit| Some((census?.room(limit.scope, limit.bytes, self.least), limit));
        limits.iter().filter_map(room).min_by_key(|(room, _)| *room)
    }

    /// How many bytes may be pinned. Without a `census`, only the process's own limits count.
    fn room(&self, census: Option<Census<'_>>) -> Result<u64, Refusal> {
        let (share, least) = (self.share, self.least);
        let lenders = census.filter(|census| share.borrows && census.has_ledger);
        let (own, used, divisor) = self.own_room(lenders);
        let lent = self.node_room(&share.ceilings, lenders);
        let budget = lent.map_or(own, |(lent, _)| lent.max(own));
        let capped = self.node_room(&share.caps, census);
        let locked = self.totals.locked;
        let lockable = self
            .memlock
            .map_or(u64::MAX, |limit| limit.saturating_sub(locked));
        let room = capped
            .map_or(budget, |(capped, _)| capped.min(budget))
            .min(lockable);
        if least <= room {
            return Ok(room);
        }
        let over = |message: String, lacking: u64| {
            Error::new(ErrorKind::OverBudget, message)
                .short_by(Shortfall::Exactly(lacking as usize))
        };
        let state = |limit: &Limit| {
            let pinned = census.map_or(0, |census| census.total(limit.scope));
            let (bytes, pinned) = (format_size(limit.bytes), format_size(pinned));
            format!("{bytes} ({}) and {pinned} of that is pinned", limit.source)
        };
        Err(match (self.memlock, capped) {
            (Some(limit), _) if room == lockable => {
                let lacking = Shortfall::Exactly((least - room) as usize);
                Refusal::new(memlock_error(limit, locked).short_by(lacking), None)
            }
            (_, Some((capped, cap))) if room == capped => {
                let cure = "raise it with HOSTPIN_CONF=node_budget:SIZE";
                let message = format!("the node's budget is {}; {cure}", state(cap));
                Refusal::new(over(message, least - room), Some(cap.scope))
            }
            _ => {
                let (limit, used) = (format_size(share.bytes), format_size(used));
                let mut message = format!(
                    "the budget is {limit} ({}) and {used} of it is in use",
                    share.source
                );
                if let Some((_, ceiling)) = lent.filter(|_| share.ranks > 1) {
                    message +=
                        &format!("; it cannot borrow, as the node may pin {}", state(ceiling));
                }
                let lacking = (least - own).div_ceil(divisor).min(least - room);
                let error = over(
                    message + "; raise it with HOSTPIN_CONF=budget:SIZE",
                    lacking,
                );
                Refusal::new(error, lent.map(|(_, ceiling)| ceiling.scope))
            }
        })
    }
}

impl Charge {
    pub(crate) fn take(device: &Device, demand: Demand) -> Result<Self> {
        Self::take_in(None, device, demand)
    }

    /// [`take`](Self::take), for memory that may lie in a shared file.
    pub(crate) fn take_in(at: Option<InFile>, device: &Device, demand: Demand) -> Result<Self> {
        let attempt =
            |share: &Share| node::patiently(|| Self::take_from(share, at, device, demand));
        let share = Share::read(&device.driver.name, false)?;
        attempt(&share).or_else(|error| {
            if error.kind() != ErrorKind::OverBudget {
                return Err(error);
            }
            // A virtual machine's memory can be plugged in on demand, and a cgroup's limit raised.
            let fresh = Share::read(&device.driver.name, true)?;
            let is_same = fresh.bytes == share.bytes && fresh.ceilings == share.ceilings;
            if is_same { Err(error) } else { attempt(&fresh) }
        })
    }

    fn take_from(
        share: &Share,
        at: Option<InFile>,
        device: &Device,
        demand: Demand,
    ) -> Result<Self, Refusal> {
        let locks = device.has(Traits::MEMLOCK_APPLIES);
        let divisor = if demand.shared { share.ranks.into() } else { 1 };
        let (least, most) = (demand.least as u64, demand.most.max(demand.least) as u64);
        let in_units = |room: u64| (room & !(device.unit() as u64 - 1)).min(most).max(least);

        let mut totals = TOTALS.lock();
        let memlock = locks.then(|| totals.memlock_for(demand)).flatten();
        let judge = Judge {
            share,
            totals: &totals,
            memlock,
            least,
            divisor,
        };
        let request = Request {
            config: &share.config,
            kind: Kind::Pinned,
            bytes: most,
            tag: demand.tag,
            at,
            driver: Some(&device.driver.name),
        };
        let may_borrow = share.borrows && totals.pinned.current.saturating_add(most) > share.bytes;
        let item = match may_borrow || !share.caps.is_empty() {
            true => node::admit(request, &mut |census| {
                judge.room(Some(census)).map(in_units)
            })?,
            false => node::record(Request {
                bytes: in_units(judge.room(None)?),
                ..request
            }),
        };
        let charge = Self {
            charged: item.bytes().div_ceil(divisor),
            item,
            locks,
        };
        totals.pinned.add(charge.item.bytes());
        totals.charged += charge.charged;
        totals.locked += charge.locked();
        totals.unlisted += charge.unlisted();
        if share.borrows && totals.charged > share.bytes {
            HAS_BORROWED.store(true, Relaxed);
        }
        Ok(charge)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.item.bytes() as usize
    }

    fn locked(&self) -> u64 {
        if self.locks { self.item.bytes() } else { 0 }
    }

    fn unlisted(&self) -> u64 {
        if self.item.is_listed() {
            0
        } else {
            self.item.bytes() - self.charged
        }
    }

    /// Moves up to `bytes` of this charge into one of their own.
    pub(crate) fn split_off(&mut self, bytes: usize) -> Self {
        let (whole, item) = (self.item.bytes(), self.item.split_off(bytes as u64));
        let charged = (u128::from(self.charged) * u128::from(item.bytes()))
            .checked_div(whole.into())
            .unwrap_or(0) as u64;
        self.charged -= charged;
        Self {
            item,
            charged,
            locks: self.locks,
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.item.bytes() == 0 || crate::base::process::is_forked() {
            return;
        }
        let mut totals = TOTALS.lock();
        totals.pinned.current -= self.item.bytes();
        totals.charged -= self.charged;
        totals.locked -= self.locked();
        totals.unlisted -= self.unlisted();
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
        source: share.source.clone(),
        ranks: share.ranks,
        memlock_bytes,
        charged_bytes: totals.charged,
        pinned: totals.pinned,
    })
}

/// The most that `device` could have pinned if nothing else were.
pub(crate) fn limit_for(device: &Device) -> Result<u64> {
    most_for(device, true)
}

/// The same, with or without `borrowing`.
pub(super) fn most_for(device: &Device, borrowing: bool) -> Result<u64> {
    let memlock = (device
        .has(Traits::MEMLOCK_APPLIES)
        .then(system::memlock_limit))
    .flatten();
    let most = Share::read(&device.driver.name, false)?.most(borrowing);
    Ok(most.min(memlock.unwrap_or(u64::MAX)))
}

/// The most that the process may pin through any device.
pub(crate) fn limit() -> u64 {
    Share::read("", false).map_or(u64::MAX, |share| share.most(true))
}

/// What the process holds beyond its share, if another process has run short since it last asked.
#[inline]
pub(super) fn wanted_back() -> Option<usize> {
    if !(HAS_BORROWED.load(Relaxed) && node::another_is_short()) {
        return None;
    }
    let (share, totals) = (Share::current().ok()?, TOTALS.lock());
    let borrowed = totals.charged.saturating_sub(share.bytes);
    HAS_BORROWED.store(borrowed > 0, Relaxed);
    Some(borrowed as usize)
}

pub(crate) fn reset_peak() {
    TOTALS.lock().pinned.reset_peak();
}
