//! One registration as the driver sees it, and the count of those that neighbours share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use accelerator_api::{Capabilities, ErrorKind, HostRange, RegisterFlags, Token, Traits};
use parking_lot::Mutex;
use serde::Serialize;

use crate::base::os::{self, inspect};
use crate::base::{self, Error, Gauge, Result, Shortfall};
use crate::driver::{Device, PerDevice};
use crate::lifetime;
use crate::pin::budget::Charge;

static STATS: PerDevice<Mutex<DriverStats>> = PerDevice::new();

/// How many ranges are registered, or about to be.
static LIVE: PerDevice<AtomicUsize> = PerDevice::new();

/// The units of alignment that ranges cover in part, by address. Each is registered on its own, so
/// that releasing one range leaves its neighbour pinned and the driver never sees an overlap.
///
/// The lock is held across the driver's call. Only unaligned ranges take it, never a pool.
static EDGES: PerDevice<Mutex<HashMap<usize, Edge>>> = PerDevice::new();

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Origin {
    Registered,
    /// From the vendor's own pinned allocator.
    Allocated,
    /// It is one use of a shared edge.
    Edge,
    /// It is an edge that someone else had pinned.
    Foreign,
}

/// Exactly what the driver was given and gave back. Nothing else is ever handed to it for release.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Segment {
    pub(crate) range: HostRange,
    pub(crate) token: Token,
    device: &'static Device,
    origin: Origin,
}

impl Segment {
    /// # Safety
    ///
    /// `range` meets the driver's rules, overlaps no segment, and stays mapped until released.
    pub(super) unsafe fn register(
        device: &'static Device,
        range: HostRange,
        flags: RegisterFlags,
    ) -> Result<Self> {
        counted(device, range.len(), || {
            take_a_place(device)?;
            // SAFETY: the caller keeps the driver's conditions.
            let token = (device.call(|raw| unsafe { raw.register_host_memory(range, flags) }))
                .inspect_err(|_| _ = live(device).fetch_sub(1, Relaxed))?;
            Ok(Self {
                range,
                token,
                device,
                origin: Origin::Registered,
            })
        })
    }

    pub(super) fn allocate(
        device: &'static Device,
        len: usize,
        flags: RegisterFlags,
    ) -> Result<Self> {
        counted(device, len, || {
            let (start, token) = device.call(|raw| raw.alloc_host(len, flags))?;
            Ok(Self {
                range: os::host_range(start.as_ptr(), len)?,
                token,
                device,
                origin: Origin::Allocated,
            })
        })
    }

    /// # Safety
    ///
    /// The segment is live, and no copy uses it.
    pub(in crate::pin) unsafe fn release(&self) -> Result<()> {
        match self.origin {
            Origin::Foreign => return Ok(()),
            // SAFETY: the caller's promise is the same.
            Origin::Edge => return unsafe { self.leave_edge() },
            _ => {}
        }
        let started = Instant::now();
        // SAFETY: the device, range and token are those that the driver gave this segment.
        let result = self.device.call(|raw| unsafe {
            match self.origin {
                Origin::Allocated => raw.free_host(self.range, self.token),
                _ => raw.unregister_host_memory(self.range, self.token),
            }
        });
        // Someone reset the device, the process is ending, or unmapping has undone a mere lock.
        let gone = |error: &Error| match error.driver_kind() {
            Some(ErrorKind::NotRegistered | ErrorKind::ShuttingDown) => true,
            kind => {
                kind.is_some()
                    && self.device.has(Traits::LOCK_ONLY)
                    && !inspect::is_mapped(self.range)
                    && inspect::unlock_what_is_mapped(self.range)
            }
        };
        let result = result.or_else(|error| if gone(&error) { Ok(()) } else { Err(error) });
        let mut stats = STATS.of_driver(self.device).lock();
        stats.unregister_seconds += started.elapsed().as_secs_f64();
        if result.is_ok() {
            live(self.device).fetch_sub((self.origin == Origin::Registered).into(), Relaxed);
            stats.unregister_calls += 1;
            stats.registered.current -= self.range.len() as u64;
        } else {
            stats.failed_calls += 1;
        }
        result
    }
}

/// A portable registration takes a place on every device of its driver.
fn live(device: &Device) -> &'static AtomicUsize {
    match device.has(Traits::PORTABLE) {
        true => LIVE.of_driver(device),
        false => LIVE.of(device),
    }
}

/// Counts one more registration. Past the device's limit it fails as the driver would have.
fn take_a_place(device: &Device) -> Result<()> {
    let most = device.info().max_registration_count.unwrap_or(usize::MAX);
    let one_more = |count| (count < most).then_some(count + 1);
    let taken = live(device).fetch_update(Relaxed, Relaxed, one_more);
    taken.map(drop).map_err(|_| {
        let message = format!("{device} allows {most} registrations at once, and all are in use");
        let error = accelerator_api::Error::new(ErrorKind::OutOfMemory, "");
        error.with_message(message).into()
    })
}

fn counted(device: &Device, len: usize, pin: impl FnOnce() -> Result<Segment>) -> Result<Segment> {
    let started = Instant::now();
    let result = pin();
    let mut stats = STATS.of_driver(device).lock();
    stats.register_seconds += started.elapsed().as_secs_f64();
    match &result {
        Ok(segment) => {
            stats.register_calls += 1;
            stats.registered_bytes += segment.range.len() as u64;
            stats.registered.add(segment.range.len() as u64);
        }
        Err(_) => stats.failed_calls += 1,
    }
    // Some vendors report a failure to pin as an invalid value.
    result.map_err(|error| match error.driver_kind() {
        Some(ErrorKind::OutOfMemory | ErrorKind::InvalidValue) => {
            error.short_by(Shortfall::AtMost(len))
        }
        _ => error,
    })
}

/// The figures of `device`'s driver.
pub(crate) fn stats(device: &Device) -> DriverStats {
    let stuck_bytes = lifetime::stuck_bytes(device);
    DriverStats {
        stuck_bytes,
        ..*STATS.of_driver(device).lock()
    }
}

pub(crate) fn reset_peak(device: &Device) {
    STATS.of_driver(device).lock().registered.reset_peak();
}

/// Whether the driver says that someone has pinned `address`.
fn driver_knows(device: &Device, address: usize) -> bool {
    device.can(Capabilities::QUERY)
        && device
            .call(|raw| raw.is_registered(address))
            .unwrap_or(false)
}

struct Edge {
    segment: Segment,
    flags: RegisterFlags,
    users: usize,
    _charge: Charge,
}

/// Whether someone else has pinned `address`, which lies in none of our registered ranges.
pub(crate) fn is_foreign(device: &Device, address: usize) -> bool {
    let alignment = device.info().alignment;
    // The lock is kept, so that an edge which another thread is adding is not taken for foreign.
    let edges = (alignment > 1).then(|| EDGES.of_driver(device).lock());
    let unit = address & !(alignment - 1);
    !edges
        .as_ref()
        .is_some_and(|edges| edges.contains_key(&unit))
        && driver_knows(device, address)
}

impl Segment {
    pub(super) fn is_allocated(&self) -> bool {
        self.origin == Origin::Allocated
    }

    pub(super) fn is_edge(&self) -> bool {
        self.origin == Origin::Edge
    }

    /// One use of the edge at `range`. If it has to be registered, its cost comes out of `charge`.
    ///
    /// # Safety
    ///
    /// `range` is one unit of alignment, and stays mapped until released.
    pub(super) unsafe fn share_edge(
        device: &'static Device,
        range: HostRange,
        flags: RegisterFlags,
        charge: &mut Charge,
    ) -> Result<Self> {
        let (mut edges, origin) = (EDGES.of_driver(device).lock(), Origin::Edge);
        if let Some(edge) = edges.get_mut(&range.start()) {
            let (theirs, its_device) = (edge.segment.range, edge.segment.device);
            // A locked page serves everyone. Otherwise the ranges themselves do not overlap, so
            // this is a failure to pin and not the caller's mistake.
            if !device.has(Traits::LOCK_ONLY) {
                super::check_compatible(range, device, flags, theirs, its_device, edge.flags)
                    .map_err(|error| error.with_kind(base::ErrorKind::Unsupported))?;
            }
            edge.users += 1;
            return Ok(Self {
                origin,
                ..edge.segment
            });
        }
        let (segment, cost) = match driver_knows(device, range.start()) {
            true => (
                Self {
                    range,
                    token: Token::NONE,
                    device,
                    origin: Origin::Foreign,
                },
                0,
            ),
            // SAFETY: no edge is there, and no other segment holds a unit that is covered in part.
            false => (
                unsafe { Self::register(device, range, flags) }?,
                range.len(),
            ),
        };
        let edge = Edge {
            segment,
            flags,
            users: 1,
            _charge: charge.split_off(cost),
        };
        edges.insert(range.start(), edge);
        Ok(Self { origin, ..segment })
    }

    /// # Safety
    ///
    /// This undoes one [`share_edge`](Self::share_edge), whose copies have ended.
    unsafe fn leave_edge(&self) -> Result<()> {
        let mut edges = EDGES.of_driver(self.device).lock();
        match edges.get_mut(&self.range.start()) {
            Some(edge) if edge.users > 1 => edge.users -= 1,
            Some(edge) => {
                // SAFETY: the caller was the edge's last user.
                unsafe { edge.segment.release() }?;
                edges.remove(&self.range.start());
            }
            None => {}
        }
        Ok(())
    }
}
