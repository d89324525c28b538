//! What hostpin holds, and for whom.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::base::{Reason, Result, process};
use crate::driver::{Device, opened_devices};
use crate::lifetime::fence;
use crate::pin::{
    BudgetStats, DriverStats, NodeStats, PageableStats, budget, pageable, pressure, registry,
};
use crate::pool::{self, PoolStats};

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

/// The figures for the whole process.
pub fn stats() -> Result<Stats> {
    process::check()?;
    fence::sweep();
    pressure::publish_tags();
    let of_driver = |device: &Device| (device.driver.name.clone(), registry::stats(device));
    Ok(Stats {
        budget: budget::stats()?,
        pageable: pageable::by_reason(),
        drivers: opened_devices().into_iter().map(of_driver).collect(),
        tags: pressure::bytes_by_tag(),
        pools: pool::all().iter().map(|pool| pool.stats()).collect(),
    })
}

/// The figures of every process on the node that shares this one's ledger, as `hostpin ps` shows
/// them. It starts no driver, and makes no ledger.
///
/// ```
/// for process in hostpin::node_stats()?.processes {
///     println!("{} pins {} bytes", process.pid, process.pinned_bytes);
/// }
/// # Ok::<(), hostpin::Error>(())
/// ```
pub fn node_stats() -> Result<NodeStats> {
    process::check()?;
    pressure::publish_tags();
    crate::pin::node_stats::read()
}

/// Sets every peak to its current value.
pub fn reset_peaks() -> Result<()> {
    process::check()?;
    budget::reset_peak();
    pageable::reset_peaks();
    opened_devices().into_iter().for_each(registry::reset_peak);
    pool::all().iter().for_each(|pool| pool.reset_peaks());
    Ok(())
}
