//! A registered range: the pieces that the driver was given for it, and how they are taken back.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use accelerator_api::{HostRange, RegisterFlags, Token, Traits};
use parking_lot::RwLock;

use super::half_released;
use super::segment::Segment;
use crate::base::os::background::Background;
use crate::base::os::{self, inspect};
use crate::base::{PinState, Reason, Result, process};
use crate::driver::Device;
use crate::lifetime::{Record, Registration};

pub struct Entry {
    /// The addresses that no other registration may take. With `steps`, not all are pinned.
    pub(crate) range: HostRange,
    pub(crate) device: &'static Device,
    pub(crate) flags: RegisterFlags,
    pub(super) chunks: Vec<Range<usize>>,
    /// The segments are in address order, and are released from the last.
    pub(super) segments: RwLock<Vec<Segment>>,
    pub(super) released: AtomicUsize,
    /// After a failure, not all of the range is known to be pinned.
    pub(super) broken: AtomicBool,
    pub(crate) steps: Option<Steps>,
}

/// What an entry has if its segments are added while it is in use.
#[derive(Default)]
pub(crate) struct Steps {
    /// Jobs that add segments. They have no hold on the record, so its release waits for them.
    pub(crate) queue: Background,
    /// This tells them to end.
    pub(crate) stop: AtomicBool,
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.range, self.device)
    }
}

impl Registration for Entry {
    fn may_wait(&self) -> bool {
        let is_working = |steps: &Steps| !steps.queue.is_idle();
        self.device.has(Traits::UNREGISTER_WAITS) || self.steps.as_ref().is_some_and(is_working)
    }

    unsafe fn unregister(&self) -> Result<()> {
        if let Some(steps) = &self.steps {
            steps.stop.store(true, Ordering::Relaxed);
            steps.queue.finish(process::check)?;
        }
        let unreleased = || {
            let segments = self.segments.read();
            let mut last_first = segments.iter().rev();
            last_first
                .nth(self.released.load(Ordering::Relaxed))
                .copied()
        };
        while let Some(segment) = unreleased() {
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

    /// Whether it came from the vendor's own allocator, so that unregistering frees it.
    pub(crate) fn is_allocated(&self) -> bool {
        self.segments.read().iter().any(Segment::is_allocated)
    }

    /// The ranges that a copy by anyone else must stay within.
    pub(crate) fn chunks(&self) -> Vec<Range<usize>> {
        let range = |it: &Segment| it.range.start()..it.range.end();
        match self.steps {
            Some(_) => self.segments.read().iter().map(range).collect(),
            None => self.chunks.clone(),
        }
    }

    /// Whether all of `range` has been registered.
    pub(crate) fn covers(&self, range: HostRange) -> bool {
        let is_inside = self.range.start() <= range.start() && range.end() <= self.range.end();
        let mut covered = 0;
        is_inside
            && (self.steps.is_none() || {
                self.split(range, |part, _| covered += part.len());
                covered == range.len()
            })
    }

    /// Gives `each` what it has registered of `range`, cut at the driver's borders.
    pub(crate) fn split(&self, range: HostRange, mut each: impl FnMut(HostRange, Token)) {
        let start = range.start().max(self.range.start());
        let (end, segments) = (range.end().min(self.range.end()), self.segments.read());
        let first = segments.partition_point(|segment| segment.range.end() <= start);
        for segment in &segments[first..] {
            let (from, to) = (
                segment.range.start().max(start),
                segment.range.end().min(end),
            );
            if from >= to {
                break;
            }
            each(os::between(from, to), segment.token);
        }
    }

    /// Where `device`'s kernels find the byte at `address`, in an entry that is mapped and held.
    pub(crate) fn device_address(&self, device: &Device, address: usize) -> Result<u64> {
        let segments = self.segments.read();
        let index = segments.partition_point(|segment| segment.range.end() <= address);
        let segment = (segments.get(index).copied())
            .filter(|_| !self.is_broken())
            .ok_or_else(|| half_released(self.range))?;
        drop(segments);
        // SAFETY: the caller's hold keeps the segment registered.
        let base =
            device.call(|raw| unsafe { raw.device_pointer(segment.range, segment.token) })?;
        Ok(base + (address - segment.range.start()) as u64)
    }

    /// Registers `range`. Nobody else finds it until it is [added](Self::add).
    ///
    /// # Safety
    ///
    /// It is whole units of the device in this entry's range, overlaps no segment, and is mapped.
    pub(in crate::pin) unsafe fn register(&self, range: HostRange) -> Result<Segment> {
        // SAFETY: the caller's promise covers the driver's rules, and the entry keeps others out.
        unsafe { Segment::register(self.device, range, self.flags) }
    }

    /// Makes `segment`, which lies after all the others, a part of the entry.
    pub(in crate::pin) fn add(&self, segment: Segment) {
        self.segments.write().push(segment);
    }
}
