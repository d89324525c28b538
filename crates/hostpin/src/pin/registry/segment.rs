//! One registration as the driver sees it, and the count of those that neighbours share.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Instant;

use accelerator_api::{Capabilities, ErrorKind, HostRange, RegisterFlags, Token, Traits};

use crate::base::process::lock;
use crate::base::{Error, Result, os};
use crate::driver::Device;
use crate::pin::budget::Charge;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Origin {
    Registered,
    /// From the vendor's own pinned allocator.
    Allocated,
    /// An edge that someone else had pinned.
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
        counted(device, || {
            // SAFETY: the caller keeps the driver's conditions.
            let token = device.call(|raw| unsafe { raw.register_host_memory(range, flags) })?;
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
        counted(device, || {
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
    pub(super) unsafe fn release(&self) -> Result<()> {
        if self.origin == Origin::Foreign {
            return Ok(());
        }
        let started = Instant::now();
        // SAFETY: the device, range and token are those that the driver gave this segment.
        let result = self.device.call(|raw| unsafe {
            match self.origin {
                Origin::Allocated => raw.free_host(self.range, self.token),
                _ => raw.unregister_host_memory(self.range, self.token),
            }
        });
        // Either way the driver has let go: someone reset the device, or the process is ending.
        let gone = |error: &Error| {
            matches!(
                error.driver_kind(),
                Some(ErrorKind::NotRegistered | ErrorKind::ShuttingDown)
            )
        };
        let result = result.or_else(|error| if gone(&error) { Ok(()) } else { Err(error) });
        let mut stats = lock(&self.device.driver.registry.stats);
        stats.unregister_seconds += started.elapsed().as_secs_f64();
        if result.is_ok() {
            stats.unregister_calls += 1;
            stats.registered.current -= self.range.len() as u64;
        } else {
            stats.failed_calls += 1;
        }
        result
    }
}

fn counted(device: &Device, pin: impl FnOnce() -> Result<Segment>) -> Result<Segment> {
    let started = Instant::now();
    let result = pin();
    let mut stats = lock(&device.driver.registry.stats);
    stats.register_seconds += started.elapsed().as_secs_f64();
    match &result {
        Ok(segment) => {
            stats.register_calls += 1;
            stats.registered_bytes += segment.range.len() as u64;
            stats.registered.add(segment.range.len() as u64);
        }
        Err(_) => stats.failed_calls += 1,
    }
    result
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
    _charge: Option<Charge>,
}

/// The units of alignment that ranges cover in part, by address. Each is registered on its own, so
/// that releasing one range leaves its neighbour pinned and the driver never sees an overlap.
///
/// The lock is held across the driver's call. Only unaligned ranges take it, never a pool.
#[derive(Default)]
pub(super) struct Edges(Mutex<HashMap<usize, Edge>>);

impl Edges {
    /// Whether the driver knows `address`, and not because it lies in one of our edges.
    pub(super) fn is_foreign(&self, device: &Device, address: usize) -> bool {
        let alignment = device.info().alignment;
        // Held so that an edge which another thread is adding is not taken for someone else's.
        let edges = (alignment > 1).then(|| lock(&self.0));
        let unit = address & !(alignment - 1);
        !edges
            .as_ref()
            .is_some_and(|edges| edges.contains_key(&unit))
            && driver_knows(device, address)
    }

    /// # Safety
    ///
    /// `range` is one unit of alignment, and stays mapped until released.
    pub(super) unsafe fn acquire(
        &self,
        device: &'static Device,
        range: HostRange,
        flags: RegisterFlags,
        charge: &mut Charge,
    ) -> Result<Segment> {
        let mut edges = lock(&self.0);
        if let Some(edge) = edges.get_mut(&range.start()) {
            let (theirs, its_device) = (edge.segment.range, edge.segment.device);
            // A locked page serves everyone. Otherwise the ranges themselves do not overlap, so
            // this is a failure to pin and not the caller's mistake.
            if !device.has(Traits::LOCK_ONLY) {
                super::check_compatible(range, device, flags, theirs, its_device, edge.flags)
                    .map_err(|error| error.with_kind(crate::base::ErrorKind::Unsupported))?;
            }
            edge.users += 1;
            return Ok(edge.segment);
        }
        let (segment, charge) = if driver_knows(device, range.start()) {
            (
                Segment {
                    range,
                    token: Token::NONE,
                    device,
                    origin: Origin::Foreign,
                },
                None,
            )
        } else {
            // SAFETY: no edge is there, and no other segment holds a unit that is covered in part.
            (
                unsafe { Segment::register(device, range, flags) }?,
                Some(charge.split_off(range.len())),
            )
        };
        edges.insert(
            range.start(),
            Edge {
                segment,
                flags,
                users: 1,
                _charge: charge,
            },
        );
        Ok(segment)
    }

    /// # Safety
    ///
    /// This undoes one [`acquire`](Self::acquire), whose copies have ended.
    pub(super) unsafe fn release(&self, start: usize) -> Result<()> {
        let mut edges = lock(&self.0);
        match edges.get_mut(&start) {
            Some(edge) if edge.users > 1 => edge.users -= 1,
            Some(edge) => {
                // SAFETY: the caller was the edge's last user.
                unsafe { edge.segment.release() }?;
                edges.remove(&start);
            }
            None => {}
        }
        Ok(())
    }
}
