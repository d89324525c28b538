//! Gives memory back: when a limit is reached, and when the user asks.

use std::time::Duration;

use crate::base::{ErrorKind, Result, process};
use crate::driver::opened_devices;
use crate::lifetime::fence;
use crate::{pool, stats};

/// How long an allocation waits for a release that waits for streams. Past that the stream counts
/// as stalled.
pub(crate) const PATIENCE: Duration = Duration::from_millis(100);
pub(crate) const TRIM_PATIENCE: Duration = Duration::from_secs(1);

/// Returns to the system all the memory that hostpin holds and nobody uses: in every pool, thread
/// cache and staging ring. Unregistrations that failed are tried again.
///
/// Where unregistering waits for the device's streams, this waits for at most a second, and the
/// release goes on behind it.
pub fn trim() -> Result<()> {
    process::check()?;
    relieve(TRIM_PATIENCE);
    pool::all().iter().for_each(|pool| pool.restart_growth());
    pool::trace::flush();
    for device in opened_devices() {
        crate::transfer::destroy_spare_events(device);
    }
    Ok(())
}

pub(crate) fn relieve(patience: Duration) {
    let devices = opened_devices();
    let settle = || {
        devices
            .iter()
            .for_each(|device| device.janitor.settle(patience))
    };
    for device in &devices {
        device.rings.clear();
        device.driver.registry.retry_stuck();
    }
    fence::sweep();
    // What the janitors drop may hold pool blocks.
    settle();
    for pool in pool::all() {
        pool.release_idle();
    }
    settle();
}

/// Runs `attempt`, and once more after [`relieve`] if it ran into a limit.
pub(crate) fn retrying<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    match attempt() {
        Err(error) if is_shortage(&error) => {
            relieve(PATIENCE);
            attempt()
        }
        done => done,
    }
}

/// Whether releasing memory could help. Some vendors report a failure to pin as an invalid value.
pub(crate) fn is_shortage(error: &crate::base::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::OverBudget | ErrorKind::MemlockLimit | ErrorKind::OutOfMemory
    ) || error.driver_kind() == Some(accelerator_api::ErrorKind::InvalidValue)
}

/// Adds who holds the memory to an error that says there is none left.
pub(crate) fn naming_holders(error: crate::base::Error) -> crate::base::Error {
    if !matches!(error.kind(), ErrorKind::OverBudget | ErrorKind::OutOfMemory) {
        return error;
    }
    let mut holders: Vec<_> = stats::by_tag(&stats::pools()).into_iter().collect();
    holders.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    let largest = holders
        .iter()
        .take(3)
        .map(|(tag, bytes)| format!("{tag} {}", crate::base::format_size(*bytes)));
    match largest.collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => error,
        list => error.and(format_args!("the largest holders: {list}")),
    }
}
