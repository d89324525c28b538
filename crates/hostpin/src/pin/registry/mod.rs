//! What is pinned through one driver. It gives every vendor the same behaviour:
//!
//! - A range inside a registration shares it, by count. A partial overlap is an error.
//! - The driver never sees an overlap, and gets back only the ranges that it was given.
//! - Memory that could not be unregistered stays mapped and charged.
//!
//! The table's lock is never held across a driver's call. A range that is being registered or
//! released is marked busy, and only callers that want the same bytes wait for it.

mod claim;
mod lease;
pub(crate) mod plan;
mod segment;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use accelerator_api::{HostRange, RegisterFlags, Token, Traits};
pub(crate) use claim::Claim;
pub(crate) use lease::{Keep, Lease};
use segment::{Edges, Segment};

use crate::base::process::lock;
use crate::base::{Error, ErrorKind, PinState, Result, os};
use crate::driver::Device;
use crate::pin::Pin;
use crate::pin::budget::Charge;
use crate::stats::DriverStats;

#[derive(Default)]
pub(crate) struct Registry {
    table: Mutex<BTreeMap<usize, Slot>>,
    no_longer_busy: Condvar,
    edges: Edges,
    stats: Mutex<DriverStats>,
    /// Leases that were dropped, and whose release failed.
    stuck: Mutex<Vec<Lease>>,
    /// What the raw pair has registered at each address, oldest first.
    pub(crate) raw: Mutex<HashMap<usize, Vec<Pin>>>,
    /// The vendor's managed allocations, by start.
    pub(crate) managed: Mutex<BTreeMap<usize, HostRange>>,
}

/// The facts about a registered range, which can be read without a lock.
#[derive(Debug)]
pub struct Entry {
    pub(crate) range: HostRange,
    pub(crate) device: &'static Device,
    pub(crate) flags: RegisterFlags,
    pub(crate) chunks: Vec<Range<usize>>,
    /// Made through the raw pair, so nothing that we hold keeps its memory alive.
    pub(crate) raw: bool,
    segments: Vec<Segment>,
    sharers: AtomicUsize,
    /// Only some of its segments are registered, after a failure part of the way.
    broken: AtomicBool,
}

struct Slot {
    range: HostRange,
    /// `None` while the range is busy.
    live: Option<Live>,
}

struct Live {
    entry: Arc<Entry>,
    /// What is still to be released, in the order of registration.
    parts: Vec<Part>,
    leases: usize,
    /// By start and serial number.
    sharers: BTreeMap<(usize, u64), Sharer>,
    longest_sharer: usize,
    serial: u64,
    /// The memory, once its owner has gone and sharers remain.
    keep: Vec<Keep>,
}

struct Sharer {
    end: usize,
    /// Pool blocks that were dropped under this sharer. Each is reused when its last sharer goes.
    holds: Vec<Arc<dyn Send + Sync>>,
}

enum Part {
    Whole { segment: Segment, _charge: Charge },
    Edge(usize),
}

/// The outcome of looking a range up.
pub(crate) enum Found {
    Shared(Lease),
    Free(Claim),
}

impl Entry {
    pub(crate) fn state(&self) -> PinState {
        match self.device.has(Traits::LOCK_ONLY) {
            _ if crate::base::process::is_forked() => {
                PinState::Pageable(crate::base::Reason::Forked)
            }
            _ if self.is_broken() => PinState::Pageable(crate::base::Reason::Driver),
            true => PinState::Locked,
            false => PinState::Registered,
        }
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.broken.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn has_sharers(&self) -> bool {
        self.sharers.load(Ordering::Acquire) != 0
    }

    /// `range`, which lies in this entry, cut at the borders of the driver's registrations.
    pub(crate) fn split(&self, range: HostRange) -> impl Iterator<Item = (HostRange, Token)> {
        let first = self
            .segments
            .partition_point(|segment| segment.range.end() <= range.start());
        let touched = self.segments[first..]
            .iter()
            .take_while(move |segment| segment.range.start() < range.end());
        touched.map(move |segment| {
            let part = os::between(
                segment.range.start().max(range.start()),
                segment.range.end().min(range.end()),
            );
            (part, segment.token)
        })
    }

    /// Where `device`'s kernels find the byte at `address`, in an entry that is mapped and leased.
    pub(crate) fn device_address(&self, device: &Device, address: usize) -> Result<u64> {
        let index = self
            .segments
            .partition_point(|segment| segment.range.end() <= address);
        let segment = (self.segments.get(index))
            .filter(|_| !self.is_broken())
            .ok_or_else(|| half_released(self.range))?;
        // SAFETY: the caller's lease keeps the segment registered.
        let base =
            device.call(|raw| unsafe { raw.device_pointer(segment.range, segment.token) })?;
        Ok(base + (address - segment.range.start()) as u64)
    }
}

impl Registry {
    /// Shares the registration that holds `range`, or claims the range for a new one.
    pub(crate) fn find(
        &self,
        device: &'static Device,
        range: HostRange,
        flags: RegisterFlags,
    ) -> Result<Found> {
        let mut table = self.settled(range);
        if let Some(live) = overlapping(&mut table, range).and_then(|slot| slot.live.as_mut()) {
            return share(live, device, range, flags).map(Found::Shared);
        }
        table.insert(range.start(), Slot { range, live: None });
        Ok(Found::Free(Claim::new(device, range, flags)))
    }

    /// Shares the registration that holds `range`, if it touches any.
    pub(crate) fn share(&self, device: &'static Device, range: HostRange) -> Result<Option<Lease>> {
        let mut table = self.settled(range);
        let live = overlapping(&mut table, range).and_then(|slot| slot.live.as_mut());
        live.map(|live| share(live, device, range, RegisterFlags::READ_ONLY))
            .transpose()
    }

    /// The entry that holds `address`. It does not wait for a busy one.
    pub(crate) fn entry_at(&self, address: usize) -> Option<Arc<Entry>> {
        let table = lock(&self.table);
        let (_, slot) = table
            .range(..=address)
            .next_back()
            .filter(|(_, slot)| address < slot.range.end())?;
        slot.live.as_ref().map(|live| Arc::clone(&live.entry))
    }

    /// Whether someone else has pinned `address`, which lies in none of our ranges.
    pub(crate) fn is_foreign(&self, device: &Device, address: usize) -> bool {
        self.edges.is_foreign(device, address)
    }

    /// Keeps `held` alive for as long as any present sharer of `entry` overlaps `range`.
    pub(crate) fn hold_for_sharers(
        &self,
        entry: &Entry,
        range: HostRange,
        held: &Arc<dyn Send + Sync>,
    ) {
        let mut table = lock(&self.table);
        let Some(live) = table
            .get_mut(&entry.range.start())
            .and_then(|slot| slot.live.as_mut())
        else {
            return;
        };
        let starts = (range.start().saturating_sub(live.longest_sharer), 0)..(range.end(), 0);
        for (_, sharer) in live
            .sharers
            .range_mut(starts)
            .filter(|(_, sharer)| sharer.end > range.start())
        {
            sharer.holds.push(Arc::clone(held));
        }
    }

    pub(crate) fn retry_stuck(&self) {
        let stuck = std::mem::take(&mut *lock(&self.stuck));
        stuck.into_iter().for_each(Lease::drop_without_waiting);
    }

    pub(crate) fn stats(&self) -> DriverStats {
        let stuck_bytes = lock(&self.stuck)
            .iter()
            .map(|lease| lease.entry().range.len() as u64)
            .sum();
        DriverStats {
            stuck_bytes,
            ..*lock(&self.stats)
        }
    }

    pub(crate) fn reset_peak(&self) {
        lock(&self.stats).registered.reset_peak();
    }

    /// Locks the table once the last slot that overlaps `range` is not busy.
    fn settled(&self, range: HostRange) -> MutexGuard<'_, BTreeMap<usize, Slot>> {
        let busy = |table: &mut BTreeMap<usize, Slot>| {
            overlapping(table, range).is_some_and(|slot| slot.live.is_none())
        };
        self.no_longer_busy
            .wait_while(lock(&self.table), busy)
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends a range's busy time: it is live again, or gone.
    fn finish(&self, range: HostRange, live: Option<Live>) {
        let mut table = lock(&self.table);
        match live {
            Some(_) => table.insert(range.start(), Slot { range, live }),
            None => table.remove(&range.start()),
        };
        self.no_longer_busy.notify_all();
    }
}

fn overlapping(table: &mut BTreeMap<usize, Slot>, range: HostRange) -> Option<&mut Slot> {
    let (_, last) = table.range_mut(..range.end()).next_back()?;
    (last.range.end() > range.start()).then_some(last)
}

fn share(
    live: &mut Live,
    device: &Device,
    range: HostRange,
    flags: RegisterFlags,
) -> Result<Lease> {
    let entry = &live.entry;
    if range.start() < entry.range.start() || range.end() > entry.range.end() {
        let message = format!(
            "{range} partly overlaps {}, which is already registered",
            entry.range
        );
        return Err(Error::new(ErrorKind::Overlap, message));
    }
    if entry.is_broken() {
        return Err(half_released(entry.range));
    }
    check_compatible(range, device, flags, entry.range, entry.device, entry.flags)?;
    live.leases += 1;
    live.serial += 1;
    live.longest_sharer = live.longest_sharer.max(range.len());
    live.sharers.insert(
        (range.start(), live.serial),
        Sharer {
            end: range.end(),
            holds: Vec::new(),
        },
    );
    entry.sharers.fetch_add(1, Ordering::Relaxed);
    Ok(Lease::new(
        Arc::clone(entry),
        Some((range.start(), live.serial)),
    ))
}

/// Whether a registration that exists can stand in for one that is wanted.
fn check_compatible(
    wanted: HostRange,
    for_device: &Device,
    with_flags: RegisterFlags,
    existing: HostRange,
    its_device: &Device,
    its_flags: RegisterFlags,
) -> Result<()> {
    let how = if !its_device.serves(for_device) {
        format!("for {its_device} alone")
    } else if (with_flags - its_flags).contains(RegisterFlags::MAPPED) {
        "without being mapped".to_owned()
    } else if (its_flags - with_flags).contains(RegisterFlags::READ_ONLY) {
        "as read-only".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::Overlap,
        format!("{wanted} overlaps {existing}, which is registered {how}"),
    ))
}

fn half_released(range: HostRange) -> Error {
    Error::new(
        ErrorKind::InUse,
        format!("{range} is partly unregistered after a failure; unregister it again"),
    )
}
