//! Pins a range, or leaves it pageable as the policy says, and keeps the memory alive meanwhile.

pub(crate) mod budget;
mod job;
mod options;
pub(crate) mod pageable;
pub(crate) mod pressure;
pub(crate) mod registry;

use std::ops::Range;
use std::sync::Arc;

use accelerator_api::{HostRange, RegisterFlags};
pub(crate) use job::{Job, Refusal, Source};
pub use options::{PinOptions, Progress};

use crate::base::{Error, ErrorKind, Failed, PinState, Reason, Result, process};
use crate::driver::Device;
use crate::lifetime::Fence;
use crate::lifetime::fence::{self, Pending};
use crate::pin::pageable::Pageable;
use crate::pin::registry::{Keep, Lease};
use crate::transfer::{HostSpan, Route};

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
#[derive(Debug)]
pub(crate) enum Pin {
    Ours(Lease),
    Foreign,
    Pageable(Pageable),
    Empty,
}

impl Pin {
    pub(crate) fn state(&self) -> PinState {
        match self {
            Self::Ours(lease) => lease.entry().state(),
            Self::Foreign if process::is_forked() => PinState::Pageable(Reason::Forked),
            Self::Foreign => PinState::Foreign,
            Self::Pageable(pageable) => PinState::Pageable(pageable.excuse.reason),
            Self::Empty => PinState::Pageable(Reason::Empty),
        }
    }

    pub(crate) fn why_pageable(&self) -> Option<&Error> {
        match self {
            Self::Pageable(pageable) => pageable.excuse.error.as_ref(),
            _ => None,
        }
    }

    fn route(&self) -> Route<'_> {
        match self {
            Self::Ours(lease) => Route::Pinned(lease.entry()),
            Self::Pageable(pageable) if pageable.excuse.error.is_some() => Route::Staged,
            _ => Route::Direct,
        }
    }

    /// Unpins, and then drops `memory`, without waiting for any stream.
    pub(crate) fn release_then_drop(self, memory: Keep) {
        if let Self::Ours(mut lease) = self {
            lease.keep(memory);
            lease.drop_without_waiting();
        }
    }
}

/// Memory and its pin. It is unpinned before it is dropped, and both wait for its fences.
pub(crate) struct Pinned<K: Send + Sync + 'static> {
    pin: Pin,
    /// `None` only on the way out.
    memory: Option<K>,
    start: usize,
    len: usize,
    writable: bool,
    fences: Pending,
}

impl<K: Send + Sync + 'static> Pinned<K> {
    pub(crate) fn empty(memory: K, start: *const u8) -> Self {
        Self::of(memory, Pin::Empty, start.expose_provenance(), 0, true)
    }

    /// Memory that `pin` already stands for.
    pub(crate) fn of(memory: K, pin: Pin, start: usize, len: usize, writable: bool) -> Self {
        Self {
            pin,
            memory: Some(memory),
            start,
            len,
            writable,
            fences: Pending::default(),
        }
    }

    /// Pins the job's range, or leaves it pageable, as the policy says.
    ///
    /// # Safety
    ///
    /// The range stays mapped for as long as `memory` lives, wherever that is moved.
    pub(crate) unsafe fn new(memory: K, job: &Job<'_>) -> Result<Self, Failed<K>> {
        let (start, len) = (job.range.start(), job.range.len());
        // A logger may panic, and the memory must then outlive what is already registered.
        let memory = std::mem::ManuallyDrop::new(memory);
        // SAFETY: the pin is stored with `memory`, and goes before it.
        let outcome = unsafe { job.run() };
        let memory = std::mem::ManuallyDrop::into_inner(memory);
        match outcome {
            Ok(pin) => Ok(Self::of(memory, pin, start, len, job.is_writable())),
            Err(Refusal { error, stuck: None }) => Err(Failed::new(error, memory)),
            Err(Refusal {
                error,
                stuck: Some(lease),
            }) => {
                let left = Self::of(memory, Pin::Ours(lease), start, len, false);
                Err(Failed::in_doubt(error, || left.recover()))
            }
        }
    }

    fn recover(mut self) -> Result<K, Failed<K>> {
        match self.unpin() {
            Ok(()) => Ok(self.into_memory()),
            Err(error) => Err(Failed::in_doubt(error, || self.recover())),
        }
    }

    /// Unpins now. After an error the pin stands, and the call may be repeated.
    pub(crate) fn unpin(&mut self) -> Result<()> {
        process::check()?;
        fence::sweep();
        if !self.fences.have_passed() {
            return Err(Error::new(
                ErrorKind::InUse,
                "a fence that the memory was given has not passed",
            ));
        }
        if let Pin::Ours(lease) = &mut self.pin {
            lease.release_alone()?;
        }
        self.pin = Pin::Empty;
        Ok(())
    }

    /// The memory, after [`unpin`](Self::unpin) has succeeded.
    pub(crate) fn into_memory(mut self) -> K {
        debug_assert!(matches!(self.pin, Pin::Empty));
        self.memory.take().expect("the memory leaves only once")
    }

    /// Forgets the memory's type. It has no fence yet.
    pub(crate) fn boxed(mut self) -> Pinned<Keep> {
        let pin = std::mem::replace(&mut self.pin, Pin::Empty);
        let (start, len, writable) = (self.start, self.len, self.writable);
        Pinned::of(Box::new(self.into_memory()), pin, start, len, writable)
    }

    pub(crate) fn memory(&self) -> &K {
        self.memory
            .as_ref()
            .expect("the memory leaves only at the end")
    }

    pub(crate) fn pin(&self) -> &Pin {
        &self.pin
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn range(&self) -> Option<HostRange> {
        HostRange::new(self.as_ptr(), self.len)
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.writable
    }

    pub(crate) fn keep_until(&self, fence: impl Fence) {
        self.fences.add(Arc::new(fence));
    }

    pub(crate) fn span(&self) -> HostSpan<'_> {
        HostSpan {
            start: self.start,
            len: self.len,
            writable: self.writable,
            route: self.pin.route(),
        }
    }

    /// Its chunks, with their addresses on `device` if it is mapped. Memory that is not ours to
    /// cut is one chunk.
    pub(crate) fn chunks(&self, device: &Device) -> Result<Vec<Chunk>> {
        process::check()?;
        let (start, end) = (self.start, self.start + self.len);
        let chunk = |host: Range<usize>, device_address| Chunk {
            offsets: host.start - start..host.end - start,
            host_address: host.start,
            device_address,
        };
        let Pin::Ours(lease) = &self.pin else {
            return Ok(Vec::from_iter(
                (start < end).then(|| chunk(start..end, None)),
            ));
        };
        let entry = lease.entry();
        let mapped = entry.flags.contains(RegisterFlags::MAPPED);
        if mapped && !entry.device.serves(device) {
            return Err(Error::invalid(format!(
                "memory mapped through {} has no address on {device}",
                entry.device
            )));
        }
        let inside = entry
            .chunks
            .iter()
            .map(|host| host.start.max(start)..host.end.min(end));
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

impl<K: Send + Sync + 'static> Drop for Pinned<K> {
    fn drop(&mut self) {
        let Some(memory) = self.memory.take() else {
            return;
        };
        let pin = std::mem::replace(&mut self.pin, Pin::Empty);
        let fences = std::mem::take(self.fences.list());
        fence::after(fences, || pin.release_then_drop(Box::new(memory)));
    }
}
