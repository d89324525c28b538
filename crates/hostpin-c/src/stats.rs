//! Statistics, and giving memory back.

use std::ffi::c_char;

use hostpin::Gauge;

use crate::args::{self, Prefixed};
use crate::pool::{hostpin_pool, live};
use crate::status::{Failure, HOSTPIN_ERROR_INTERNAL, enter, hostpin_status};

/// A number of bytes, now and at its highest. This struct will never grow.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct hostpin_gauge {
    /// Now.
    pub current: u64,
    /// The highest since the start or `hostpin_reset_peaks`.
    pub peak: u64,
}

/// The whole process's figures, over all drivers.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
#[non_exhaustive]
pub struct hostpin_stats {
    /// The size of this struct.
    pub size: usize,
    /// The most that this process may pin.
    pub budget_bytes: u64,
    /// How much of the budget is used.
    pub charged_bytes: u64,
    /// Every pinned byte, in whole pages.
    pub pinned: hostpin_gauge,
    /// Memory that was not pinned, in pools or not.
    pub pageable_bytes: u64,
    /// How many times memory was left pageable.
    pub pageable_count: u64,
    /// The bytes of all successful calls to register, added up.
    pub registered_bytes: u64,
    /// Calls to a driver to register that succeeded.
    pub register_calls: u64,
    /// Time spent in calls to register.
    pub register_seconds: f64,
    /// Calls to a driver to unregister that succeeded.
    pub unregister_calls: u64,
    /// Time spent in calls to unregister.
    pub unregister_seconds: f64,
    /// Calls of either kind that failed.
    pub failed_calls: u64,
    /// Memory that was freed but could not be unregistered. `hostpin_trim` tries again.
    pub stuck_bytes: u64,
}

/// One pool's figures. With several threads, a peak other than that of `held` may be off by what
/// their caches hold.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
#[non_exhaustive]
pub struct hostpin_pool_stats {
    /// The size of this struct.
    pub size: usize,
    /// What live blocks asked for.
    pub requested: hostpin_gauge,
    /// All that the pool has mapped, pinned or pageable.
    pub held: hostpin_gauge,
    /// Pinned, and free to be handed out.
    pub idle: hostpin_gauge,
    /// Freed, but still in use by copies or registrations.
    pub awaiting_fences: hostpin_gauge,
    /// The part of `held` that is pageable.
    pub pageable: hostpin_gauge,
    /// Blocks handed out.
    pub allocations: u64,
    /// Blocks freed.
    pub frees: u64,
    /// Slabs pinned.
    pub slabs_pinned: u64,
    /// Slabs given up.
    pub slabs_released: u64,
}

// SAFETY: it begins with its size, and its fields are numbers of eight bytes.
unsafe impl Prefixed for hostpin_stats {}
// SAFETY: as above.
unsafe impl Prefixed for hostpin_pool_stats {}

fn gauge(Gauge { current, peak, .. }: Gauge) -> hostpin_gauge {
    hostpin_gauge { current, peak }
}

/// Fills `stats` with the whole process's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_get_stats(stats: *mut hostpin_stats) -> hostpin_status {
    enter(|| {
        let all = hostpin::stats()?;
        let mut ours = hostpin_stats {
            budget_bytes: all.budget.limit_bytes,
            charged_bytes: all.budget.charged_bytes,
            pinned: gauge(all.budget.pinned),
            ..Default::default()
        };
        for pageable in all.pageable.values() {
            ours.pageable_bytes += pageable.bytes.current;
            ours.pageable_count += pageable.count;
        }
        for driver in all.drivers.values() {
            ours.registered_bytes += driver.registered_bytes;
            ours.register_calls += driver.register_calls;
            ours.register_seconds += driver.register_seconds;
            ours.unregister_calls += driver.unregister_calls;
            ours.unregister_seconds += driver.unregister_seconds;
            ours.failed_calls += driver.failed_calls;
            ours.stuck_bytes += driver.stuck_bytes;
        }
        // SAFETY: the crate's contract.
        unsafe { args::write(ours, stats, "stats") }
    })
}

/// Fills `stats` with one pool's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_pool_get_stats(
    pool: *mut hostpin_pool,
    stats: *mut hostpin_pool_stats,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let all = unsafe { live(pool) }?.stats()?;
        let ours = hostpin_pool_stats {
            size: 0,
            requested: gauge(all.requested),
            held: gauge(all.held),
            idle: gauge(all.idle),
            awaiting_fences: gauge(all.awaiting_fences),
            pageable: gauge(all.pageable),
            allocations: all.allocations,
            frees: all.frees,
            slabs_pinned: all.slabs_pinned,
            slabs_released: all.slabs_released,
        };
        // SAFETY: the crate's contract.
        unsafe { args::write(ours, stats, "stats") }
    })
}

/// Writes every figure as one JSON object, by driver, pool, tag and reason. The arguments are as
/// for `hostpin_drivers`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_stats_json(
    text: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    enter(|| unsafe {
        write_json(
            serde_json::to_string(&hostpin::stats()?),
            text,
            capacity,
            len,
        )
    })
}

/// Writes what all of the user's processes on this machine have pinned, as `hostpin ps --json`
/// does. The arguments are as for `hostpin_drivers`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_node_stats_json(
    text: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    enter(|| unsafe {
        write_json(
            serde_json::to_string(&hostpin::node_stats()?),
            text,
            capacity,
            len,
        )
    })
}

unsafe fn write_json(
    json: serde_json::Result<String>,
    text: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> crate::status::Result {
    let json = json.map_err(|why| Failure::new(HOSTPIN_ERROR_INTERNAL, why))?;
    // SAFETY: the caller's promise is the same.
    unsafe { args::write_text(&json, text, capacity, len) }
}

/// Sets every peak to its current value.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_reset_peaks() -> hostpin_status {
    enter(|| Ok(hostpin::reset_peaks()?))
}

/// Returns to the system all the memory that hostpin holds and nobody uses. Where unregistering
/// waits for the device's streams, it waits for at most a second, and the release goes on behind it.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_trim() -> hostpin_status {
    enter(|| Ok(hostpin::trim()?))
}
