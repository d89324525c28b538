//! What hostpin holds, and for whom.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::base::{Reason, Result, process};
use crate::driver::opened_devices;
use crate::lifetime::fence;
use crate::pin::{budget, pageable};
use crate::pool;

/// A number of bytes, now and at its highest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize)]
#[non_exhaustive]
pub struct Gauge {
    /// Now.
    pub current: u64,
    /// The highest since the start or [`reset_peaks`].
    pub peak: u64,
}

impl Gauge {
    pub(crate) const ZERO: Self = Self {
        current: 0,
        peak: 0,
    };

    pub(crate) fn add(&mut self, bytes: u64) {
        self.current += bytes;
        self.peak = self.peak.max(self.current);
    }

    pub(crate) fn reset_peak(&mut self) {
        self.peak = self.current;
    }
}

/// The whole process's figures.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The budget, and what is pinned.
    pub budget: BudgetStats,
    /// Memory that was not pinned, in pools or not.
    pub pageable: BTreeMap<Reason, PageableStats>,
    /// Each driver with an open device, by name.
    pub drivers: BTreeMap<String, DriverStats>,
    /// Every pool.
    pub pools: Vec<PoolStats>,
    /// The bytes in use under each tag: pool buffers, regions and registrations together.
    pub tags: BTreeMap<String, u64>,
}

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

/// Memory that is pageable for one reason.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize)]
#[non_exhaustive]
pub struct PageableStats {
    /// How much.
    pub bytes: Gauge,
    /// How many times it has happened.
    pub count: u64,
}

/// One driver's calls to pin and unpin. The vendor's own pinned allocations count among them.
#[derive(Debug, Clone, Copy, PartialEq, Default, Serialize)]
#[non_exhaustive]
pub struct DriverStats {
    /// The bytes that the driver has pinned for hostpin.
    pub registered: Gauge,
    /// The bytes of all successful calls to register, added up.
    pub registered_bytes: u64,
    /// Calls to register that succeeded.
    pub register_calls: u64,
    /// Time spent in calls to register.
    pub register_seconds: f64,
    /// Calls to unregister that succeeded.
    pub unregister_calls: u64,
    /// Time spent in calls to unregister.
    pub unregister_seconds: f64,
    /// Calls of either kind that failed.
    pub failed_calls: u64,
    /// Memory that was dropped but could not be unregistered. [`trim`](crate::trim) tries again.
    pub stuck_bytes: u64,
}

/// One pool's figures.
///
/// Current values are exact when no other thread is using the pool, and so is the peak of `held`
/// at all times. With one thread the peaks of `requested` and `tags` are exact too. Otherwise a
/// peak may be off by what thread caches hold: for each thread, 1 MiB and four larger blocks.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize)]
#[non_exhaustive]
pub struct PoolStats {
    /// The pool's name: `default`, or the one that it was given.
    pub name: String,
    /// The device that it pins through, as `NAME:NUMBER`.
    pub device: String,
    /// What live buffers asked for.
    pub requested: Gauge,
    /// All that the pool has mapped, pinned or pageable.
    pub held: Gauge,
    /// Pinned, and free to be handed out.
    pub idle: Gauge,
    /// Dropped, but still in use by copies or registrations.
    pub awaiting_fences: Gauge,
    /// The part of `held` that is pageable.
    pub pageable: Gauge,
    /// Buffers handed out.
    pub allocations: u64,
    /// Buffers dropped.
    pub frees: u64,
    /// Slabs pinned.
    pub slabs_pinned: u64,
    /// Slabs given up.
    pub slabs_released: u64,
    /// `requested`, by tag.
    pub tags: BTreeMap<String, Gauge>,
}

/// The figures for the whole process.
pub fn stats() -> Result<Stats> {
    process::check()?;
    fence::sweep();
    let pools = pools();
    let drivers = opened_devices()
        .into_iter()
        .map(|device| (device.driver.name.clone(), device.driver.registry.stats()));
    Ok(Stats {
        budget: budget::stats()?,
        pageable: pageable::by_reason(),
        drivers: drivers.collect(),
        tags: by_tag(&pools),
        pools,
    })
}

/// Sets every peak to its current value.
pub fn reset_peaks() -> Result<()> {
    process::check()?;
    budget::reset_peak();
    pageable::reset_peaks();
    opened_devices()
        .iter()
        .for_each(|device| device.driver.registry.reset_peak());
    pool::all().iter().for_each(|pool| pool.reset_peaks());
    Ok(())
}

pub(crate) fn pools() -> Vec<PoolStats> {
    pool::all().iter().map(|pool| pool.stats()).collect()
}

pub(crate) fn by_tag(pools: &[PoolStats]) -> BTreeMap<String, u64> {
    let outside = budget::by_tag()
        .into_iter()
        .chain(pageable::by_tag())
        .map(|(tag, bytes)| (tag.name(), bytes));
    let pooled = pools
        .iter()
        .flat_map(|pool| &pool.tags)
        .map(|(tag, gauge)| (tag.as_str(), gauge.current));
    let mut tags = BTreeMap::new();
    for (tag, bytes) in pooled
        .chain(outside.collect::<Vec<_>>())
        .filter(|(_, bytes)| *bytes > 0)
    {
        *tags.entry(tag.to_owned()).or_default() += bytes;
    }
    tags
}
