//! A registered range: the pieces that the driver was given for it, and how they are taken back.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use accelerator_api::{HostRange, RegisterFlags, Token, Traits};

use super::half_released;
use super::segment::Segment;
use crate::base::os::{self, inspect};
use crate::base::{PinState, Reason, Result, process};
use crate::driver::Device;
use crate::lifetime::{Record, Registration};

#[derive(Debug)]
pub struct Entry {
    pub(crate) range: HostRange,
    pub(crate) device: &'static Device,
    pub(crate) flags: RegisterFlags,
    pub(crate) chunks: Vec<Range<usize>>,
    /// The segments are in address order, and are released from the last.
    pub(super) segments: Vec<Segment>,
    pub(super) released: AtomicUsize,
    /// After a failure, not all of the range is known to be pinned.
    pub(super) broken: AtomicBool,
}

impl Registration for Entry {
    fn may_wait(&self) -> bool {
        self.device.has(Traits::UNREGISTER_WAITS)
    }

    unsafe fn unregister(&self) -> Result<()> {
        let left = self.segments.iter().rev();
        for segment in left.skip(self.released.load(Ordering::Relaxed)) {
            // SAFETY: the segment has not been released, and the caller says that nothing uses it.
            unsafe { segment.release() }.inspect_err(|_| {
                // Whatever is mapped there next must not be taken for the memory that was pinned.
                self.broken
                    .fetch_or(!inspect::is_mapped(self.range), Ordering::Relaxed);
            })?;
            self.broken.store(true, Ordering::Relaxed);
            self.released.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Entry {
    /// The registration that `record` made itself, if it made one.
    pub(crate) fn of(record: &Record) -> Option<&Self> {
        record.registration()
    }

    pub(crate) fn state(&self) -> PinState {
        match self.device.has(Traits::LOCK_ONLY) {
            _ if process::is_forked() => PinState::Pageable(Reason::Forked),
            _ if self.is_broken() => PinState::Pageable(Reason::Driver),
            true => PinState::Locked,
            false => PinState::Registered,
        }
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.broken.load(Ordering::Relaxed)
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

    /// Where `device`'s kernels find the byte at `address`, in an entry that is mapped and held.
    pub(crate) fn device_address(&self, device: &Device, address: usize) -> Result<u64> {
        let index = self
            .segments
            .partition_point(|segment| segment.range.end() <= address);
        let segment = (self.segments.get(index))
            .filter(|_| !self.is_broken())
            .ok_or_else(|| half_released(self.range))?;
        // SAFETY: the caller's hold keeps the segment registered.
        let base =
            device.call(|raw| unsafe { raw.device_pointer(segment.range, segment.token) })?;
        Ok(base + (address - segment.range.start()) as u64)
    }
}
