//! What the model has pinned and allocated.

use std::collections::{BTreeMap, HashMap};
use std::ptr::{self, NonNull};
use std::thread::ThreadId;

use accelerator_api::{Error, ErrorKind, HostRange, Result};

use crate::{fault, queues};

/// The device's memory. Only what is written takes any of the host's.
pub const TOTAL: usize = 8 << 30;

#[derive(Debug, Default)]
pub struct Memory {
    /// Registered ranges and pinned allocations, by start, with the thread that made each.
    pub pinned: BTreeMap<usize, (HostRange, ThreadId)>,
    /// The length of every allocation, by start.
    pub allocations: BTreeMap<usize, usize>,
    // The rest serves only the faults.
    /// What a range held when it was first registered.
    pub first_contents: HashMap<HostRange, Vec<u8>>,
    pub ignores_downloads: Vec<HostRange>,
    pub bounce: Vec<u8>,
    leaked: usize,
    wedged: bool,
}

impl Memory {
    pub fn pinned_in(&self, start: usize, end: usize) -> Option<HostRange> {
        let (_, &(range, _)) = self.pinned.range(..end).next_back()?;
        (range.end() > start).then_some(range)
    }

    pub fn allocate(&mut self, len: usize) -> Result<NonNull<u8>> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the mapping is new.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED || self.wedged || self.leaked >= TOTAL {
            self.wedged = fault("wedged-by-failure");
            if fault("failure-drops-queued-work") {
                queues::discard_all();
            }
            let kind = match fault("wrong-error-kind") {
                true => ErrorKind::Other,
                false => ErrorKind::OutOfMemory,
            };
            return Err(Error::new(kind, "mmap"));
        }
        // SAFETY: the mapping is ours, and the advice only speeds long copies up.
        unsafe { libc::madvise(start, len, libc::MADV_HUGEPAGE) };
        self.allocations.insert(start as usize, len);
        Ok(NonNull::new(start.cast()).expect("a mapping is not null"))
    }

    pub fn free(&mut self, start: usize) -> Result<()> {
        let len = self.allocations.remove(&start).expect("a live allocation");
        assert!(!queues::uses(start, start + len), "freed during a copy");
        (self.ignores_downloads).retain(|it| !(start..start + len).contains(&it.start()));
        if fault("free-leaks") {
            self.leaked += len;
        } else {
            // SAFETY: the mapping is ours, and nothing uses it.
            unsafe { libc::munmap(start as *mut _, len) };
        }
        Ok(())
    }
}
