//! The user's hold on memory outside the pools, and what became of the wish to pin it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use accelerator_api::{HostRange, RegisterFlags};

use super::pageable::PageableCause;
use super::registry::Entry;
use super::{HostSpan, Job, PinOptions, Route, Source};
use crate::base::os::host_range;
use crate::base::os::mapping::advise;
use crate::base::{Error, Failed, PinState, Reason, Result, process};
use crate::driver::Device;
use crate::lifetime::{Hold, Kind, Owned, Record, fence, index};

/// One registration's part of some memory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chunk {
    /// Where it lies in the memory, in bytes from the start.
    pub offsets: Range<usize>,
    /// Its first address on the host.
    pub host_address: usize,
    /// Its first address for the device's kernels, if the memory is mapped.
    pub device_address: Option<u64>,
}

/// What became of a wish to pin a range.
#[derive(Debug, Clone)]
pub(crate) enum Pin {
    /// This record has the registration. It is the range's own, or one around it.
    Ours(Arc<Record>),
    Foreign,
    Pageable(PageableCause),
}

impl Pin {
    pub(crate) fn state(&self) -> PinState {
        match self {
            Self::Pageable(cause) => PinState::Pageable(cause.reason),
            _ if process::is_forked() => PinState::Pageable(Reason::Forked),
            _ => self.entry().map_or(PinState::Foreign, Entry::state),
        }
    }

    pub(crate) fn why_pageable(&self) -> Option<&Error> {
        match self {
            Self::Pageable(cause) => cause.error.as_ref(),
            _ => None,
        }
    }

    pub(crate) fn route(&self) -> Route<'_> {
        let unpinned = self.why_pageable().map_or(Route::Direct, |_| Route::Staged);
        match self.entry() {
            Some(entry) if entry.steps.is_some() => Route::ByPart,
            entry => entry.map_or(unpinned, Route::Pinned),
        }
    }

    fn entry(&self) -> Option<&Entry> {
        match self {
            Self::Ours(record) => Entry::of(record),
            _ => None,
        }
    }
}

/// The handle to a record. Dropping it never waits for a stream.
pub(crate) struct Pinned {
    pub(crate) record: Hold,
    pub(crate) pin: Pin,
    writable: bool,
    /// The record has room for more if the memory can grow, or if a vendor rounded it up.
    len: AtomicUsize,
}

impl Pinned {
    /// Pins the job's range, or leaves it pageable, as the policy says.
    ///
    /// # Safety
    ///
    /// The range stays mapped for as long as `owner` lives.
    pub(crate) unsafe fn new(job: &Job<'_>, owner: Owned) -> Result<Self, Failed<Owned>> {
        // Here a program that only pins and drops gets back the memory whose fences have passed.
        fence::sweep_briefly();
        let record = job.new_record(owner);
        // SAFETY: the record keeps the owner until it has been unregistered.
        match unsafe { job.run(&record) } {
            Ok(pin) => Ok(Self::of(record, pin, job.is_writable())),
            Err(error) => Err(Failed::in_doubt(error, || recover(record))),
        }
    }

    /// Pins the `len` bytes at `start` where they lie, and says whether a file is behind any.
    ///
    /// # Safety
    ///
    /// The bytes stay mapped for as long as `owner` lives.
    pub(crate) unsafe fn in_place(
        kind: Kind,
        device: &'static Device,
        (start, len): (*const u8, usize),
        owner: Owned,
        options: &PinOptions,
    ) -> Result<(Self, bool), Failed<Owned>> {
        if let Err(error) = options.refuse_those_of_regions() {
            return Err(Failed::new(error, owner));
        }
        if len == 0 {
            return Ok((Self::empty(kind, device, start, owner), false));
        }
        let prepared = host_range(start, len).and_then(|range| {
            let source = Source::existing(range)?;
            let is_file = matches!(source, Source::Existing(nature) if nature.file);
            Ok((Job::new(device, kind, range, source, options)?, is_file))
        });
        match prepared {
            // SAFETY: the caller's promise is the same.
            Ok((job, is_file)) => Ok((unsafe { Self::new(&job, owner) }?, is_file)),
            Err(error) => Err(Failed::new(error, owner)),
        }
    }

    /// Memory with no bytes, at `start`.
    pub(crate) fn empty(
        kind: Kind,
        device: &'static Device,
        start: *const u8,
        owner: Owned,
    ) -> Self {
        let start = start.expose_provenance();
        let pin = Pin::Pageable(PageableCause::without_error(Reason::Empty));
        Self::of(Hold::new(kind, device, start..start, owner), pin, true)
    }

    /// The handle to a new record, which `pin` already stands for.
    pub(crate) fn of(record: Hold, pin: Pin, writable: bool) -> Self {
        if matches!(record.kind, Kind::Lent | Kind::Raw) && record.capacity > 0 {
            // A caller's range may lie in memory of our own, which must then outlive it.
            for outer in index::at(record.start) {
                let is_ours = matches!(outer.kind, Kind::Own | Kind::Managed | Kind::Slab);
                let held = matches!(&pin, Pin::Ours(shared) if Arc::ptr_eq(shared, &outer));
                if let Some(hold) = (is_ours && !held)
                    .then(|| outer.hold_if(|_| true))
                    .flatten()
                {
                    record.lie_within(hold);
                }
                // A block that was freed around an earlier range is known only through that range.
                for block in outer.blocks_around() {
                    record.lie_within(block);
                }
            }
        }
        if let Pin::Pageable(cause) = &pin {
            record.pageable.get_or_init(|| cause.reason);
        }
        if record.capacity > 0 || record.kind == Kind::Raw {
            record.open(record.capacity, writable);
        }
        Self {
            len: record.capacity.into(),
            record,
            pin,
            writable,
        }
    }

    pub(crate) fn state(&self) -> PinState {
        self.pin.state()
    }

    pub(crate) fn why_pageable(&self) -> Option<&Error> {
        self.pin.why_pageable()
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.record.start)
    }

    pub(crate) fn len(&self) -> usize {
        self.len.load(Ordering::Acquire)
    }

    /// Makes it the first `len` bytes of its record, all of which can be used.
    pub(crate) fn set_len(&self, len: usize) {
        self.record.open(len, self.writable);
        self.len.store(len, Ordering::Release);
    }

    pub(crate) fn range(&self) -> Option<HostRange> {
        HostRange::new(self.as_ptr(), self.len())
    }

    /// Leaves its pages out of forked children.
    ///
    /// # Safety
    ///
    /// No child uses them.
    pub(crate) unsafe fn dont_fork(&self) -> Result<()> {
        process::check()?;
        // SAFETY: the caller accepts what children lose.
        let leave_out = |range| unsafe { advise(range, libc::MADV_DONTFORK) };
        let whole = HostRange::new(self.as_ptr(), self.record.capacity);
        let advised = whole.map_or(Ok(()), leave_out);
        advised.map_err(|why| Error::os("madvise", why))
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn span(&self) -> HostSpan<'_> {
        HostSpan {
            start: self.record.start,
            len: self.len(),
            writable: self.writable,
            route: self.pin.route(),
            owned: Some(&self.record),
        }
    }

    /// Its chunks, with their addresses on `device` if it is mapped. Memory that is not ours to
    /// cut is one chunk.
    pub(crate) fn chunks(&self, device: &Device) -> Result<Vec<Chunk>> {
        process::check()?;
        let (start, end) = (self.record.start, self.record.start + self.len());
        let chunk = |host: Range<usize>, device_address| Chunk {
            offsets: host.start - start..host.end - start,
            host_address: host.start,
            device_address,
        };
        let Some(entry) = self.pin.entry() else {
            return Ok(Vec::from_iter(
                (start < end).then(|| chunk(start..end, None)),
            ));
        };
        let mapped = entry.flags.contains(RegisterFlags::MAPPED);
        if mapped && !entry.device.serves(device) {
            return Err(Error::invalid(format!(
                "memory mapped through {} has no address on {device}",
                entry.device
            )));
        }
        let inside =
            (entry.chunks().into_iter()).map(|host| host.start.max(start)..host.end.min(end));
        let with_address = |host: Range<usize>| {
            let address = mapped
                .then(|| entry.device_address(device, host.start))
                .transpose()?;
            Ok(chunk(host, address))
        };
        inside
            .filter(|host| !host.is_empty())
            .map(with_address)
            .collect()
    }
}

/// Gives back the owner of a range that could not be pinned, once none of it is.
fn recover(mut record: Hold) -> Result<Owned, Failed<Owned>> {
    record
        .close()
        .map_err(|error| Failed::in_doubt(error, || recover(record)))
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if process::is_running() {
            self.record.shut();
        }
    }
}
