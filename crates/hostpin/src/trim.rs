//! Gives back everything that the process holds and nobody uses.

use crate::base::os::background::TimeLimit;
use crate::base::{Result, process};
use crate::driver::opened_devices;
use crate::lifetime;
use crate::pool;
use crate::transfer;

/// Returns to the system all the memory that hostpin holds and nobody uses: in every pool, thread
/// cache and staging ring. Unregistrations that failed are tried again.
///
/// Where unregistering waits for the device's streams, this waits for at most a second in all, and
/// the release goes on behind it.
pub fn trim() -> Result<()> {
    process::check()?;
    let (limit, devices) = (TimeLimit::for_trimming(), opened_devices());
    devices
        .iter()
        .for_each(|device| transfer::drop_idle_rings(device));
    // What is collected may hold blocks of the pools, so it goes first.
    lifetime::collect(limit);
    pool::all().iter().for_each(|pool| pool.trim());
    pool::trace::flush();
    for device in devices {
        device.janitor.settle(limit);
        transfer::destroy_spare_events(device);
    }
    Ok(())
}
