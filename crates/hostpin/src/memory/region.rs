//! A long-lived range of bytes: large, shared between processes, backed by a file, or a framework's.
//!
//! A slice promises that nobody else writes. That holds only for private memory that no kernel
//! addresses, so any other region is read and written by copying.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::{fmt, ptr, slice};

use super::backing::{Backing, Opened, unlink_shared};
use crate::base::os::mapping::advise;
use crate::base::os::{between, host_range};
use crate::base::{Error, Failed, PinState, Result, config, process};
use crate::driver::Accelerator;
use crate::lifetime::Fence;
use crate::pin::registry::Keep;
use crate::pin::{Chunk, PinOptions};
use crate::pin::{Job, Pinned, Source};
use crate::transfer::HostMemory;
use crate::transfer::{HostSpan, Span};

/// A range of bytes that is pinned as a whole, outside the pools.
pub struct Region {
    pinned: Pinned<Keep>,
    accelerator: Accelerator,
    file: Option<File>,
    notes: Vec<String>,
    /// Only this value reaches the bytes.
    private: bool,
    absent_in_child: bool,
}

impl Accelerator {
    /// Maps `backing`, faults it in on several threads, and pins it. If any chunk fails, nothing
    /// stays pinned.
    ///
    /// ```
    /// # fn main() -> hostpin::Result<()> {
    /// use hostpin::{Accelerator, Backing, PinOptions};
    ///
    /// let options = PinOptions::default().chunk(1 << 20).record(64 << 10);
    /// let mut cache = Accelerator::auto()?.region(Backing::Memfd(4 << 20), &options)?;
    /// cache.write_at(0, b"page")?;
    /// # Ok(()) }
    /// ```
    pub fn region(&self, backing: Backing, options: &PinOptions) -> Result<Region> {
        process::check()?;
        let config = config::current()?;
        let mut opened = Opened::new(backing, &config)?;
        let private = opened.file.is_none();
        let pinned = match opened.mapping.take() {
            None => Ok(Pinned::empty(Box::new(()) as Keep, ptr::dangling())),
            Some(mapping) => {
                let mut placement = options.placement(self.0, &config);
                placement.wipe_on_fork &= private;
                placement.huge_pages &= !matches!(opened.source(), Source::Reserved);
                opened.notes.extend(mapping.place(&placement));
                let start = mapping.range().start();
                Job::new(
                    self.0,
                    between(start, start + opened.len),
                    opened.source(),
                    options,
                )
                // SAFETY: the range lies in the mapping.
                .and_then(|job| Ok(unsafe { Pinned::new(Box::new(mapping) as Keep, &job) }?))
            }
        };
        if let (Err(_), Some(name)) = (&pinned, &opened.created) {
            let _ = unlink_shared(name);
        }
        let Opened { file, notes, .. } = opened;
        Ok(Region {
            pinned: pinned?,
            accelerator: *self,
            file,
            notes,
            private: private && !options.mapped,
            absent_in_child: false,
        })
    }

    /// Pins the `len` bytes at `start` as a region. `owner` is dropped once they are unpinned,
    /// which may be later than the region's own drop, and on another thread.
    ///
    /// # Safety
    ///
    /// The bytes stay mapped until `owner` is dropped. While the region, or a copy to or from it,
    /// reads them nothing else writes them, and while it writes them nothing else uses them.
    pub unsafe fn register_region(
        &self,
        start: *mut u8,
        len: usize,
        owner: impl Send + Sync + 'static,
        options: &PinOptions,
    ) -> Result<Region> {
        process::check()?;
        let owner: Keep = Box::new(owner);
        let pinned = match len {
            0 => Pinned::empty(owner, ptr::dangling()),
            _ => {
                let range = host_range(start, len)?;
                let job = Job::new(self.0, range, Source::existing(range)?, options)?;
                // SAFETY: the caller says that the owner keeps the range mapped.
                unsafe { Pinned::new(owner, &job) }?
            }
        };
        Ok(Region {
            pinned,
            accelerator: *self,
            file: None,
            notes: Vec::new(),
            private: false,
            absent_in_child: false,
        })
    }
}

impl Region {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.pinned.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its first address. Writing through it takes a [writable](Self::is_writable) region.
    pub fn as_ptr(&self) -> *mut u8 {
        self.pinned.as_ptr()
    }

    /// Whether it may be written.
    pub fn is_writable(&self) -> bool {
        self.pinned.is_writable()
    }

    /// Whether it is pinned. Where pinning failed, its transfers are staged.
    pub fn state(&self) -> PinState {
        self.pinned.pin().state()
    }

    /// The failure that left it pageable.
    pub fn why_pageable(&self) -> Option<&Error> {
        self.pinned.pin().why_pageable()
    }

    /// What was asked for and not had, such as huge pages or a NUMA node, with the reasons.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The file or shared memory behind it.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(File::as_fd)
    }

    /// Its registrations, in order. A copy that hostpin does not make must stay within one.
    pub fn chunks(&self) -> Result<Vec<Chunk>> {
        self.chunks_on(&self.accelerator)
    }

    /// [`chunks`](Self::chunks), with the addresses that another device of the driver uses.
    pub fn chunks_on(&self, accelerator: &Accelerator) -> Result<Vec<Chunk>> {
        self.pinned.chunks(accelerator.0)
    }

    /// Its bytes, if it is private memory of our making and not mapped for kernels.
    pub fn as_slice(&self) -> Result<&[u8]> {
        self.check_private()?;
        // SAFETY: only this value reaches the bytes, and it is borrowed.
        Ok(unsafe { slice::from_raw_parts(self.as_ptr(), self.len()) })
    }

    /// [`as_slice`](Self::as_slice), for writing.
    pub fn as_mut_slice(&mut self) -> Result<&mut [u8]> {
        self.check_private()?;
        // SAFETY: private memory is writable, and only this value reaches it.
        Ok(unsafe { slice::from_raw_parts_mut(self.as_ptr(), self.len()) })
    }

    /// Fills `into` from the bytes at `offset`.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.check_part(offset, into.len())?;
        // Through the descriptor, a file that someone shortened is an error and not a SIGBUS.
        if let Some(file) = &self.file {
            return file
                .read_exact_at(into, offset as u64)
                .map_err(|why| Error::os("cannot read the region's file", why));
        }
        // SAFETY: the part is in bounds, and no reference to it is made.
        unsafe { ptr::copy(self.as_ptr().add(offset), into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_part(offset, bytes.len())?;
        if !self.is_writable() {
            return Err(Error::invalid("the region is read-only"));
        }
        // hugetlbfs cannot be written through a descriptor, and `O_APPEND` would move the write.
        let appends = |file: &&File| {
            rustix::fs::fcntl_getfl(file)
                .is_ok_and(|mode| mode.contains(rustix::fs::OFlags::APPEND))
        };
        if let Some(file) = self.file.as_ref().filter(|file| !appends(file)) {
            match file.write_all_at(bytes, offset as u64) {
                Err(why) if why.raw_os_error() == Some(libc::EINVAL) => {}
                written => {
                    return written.map_err(|why| Error::os("cannot write the region's file", why));
                }
            }
        }
        // SAFETY: the part is in bounds and writable, and no reference to it is made.
        unsafe { ptr::copy(bytes.as_ptr(), self.as_ptr().add(offset), bytes.len()) };
        Ok(())
    }

    /// Keeps it pinned and mapped, once dropped, until `fence` has passed.
    pub fn keep_until(&self, fence: impl Fence) {
        self.pinned.keep_until(fence);
    }

    /// Leaves its pages out of forked children (`MADV_DONTFORK`), where its methods then fail.
    ///
    /// # Safety
    ///
    /// No child uses a slice or pointer from before the fork, or other data on the same pages.
    pub unsafe fn dont_fork(&mut self) -> Result<()> {
        process::check()?;
        self.absent_in_child = true;
        // SAFETY: the caller accepts what children lose.
        self.pinned
            .range()
            .map_or(Ok(()), |range| unsafe {
                advise(range, libc::MADV_DONTFORK)
            })
            .map_err(|why| Error::os("madvise", why))
    }

    /// Unpins and frees it now. Dropping it does the same without waiting, and only logs a failure.
    pub fn close(mut self) -> Result<(), Failed<Self>> {
        self.pinned
            .unpin()
            .map_err(|error| Failed::new(error, self))
    }

    /// Unpins it now. Its bytes stay mapped, for pointers that are still in use, until the result
    /// is dropped.
    pub fn unpin(mut self) -> Result<Box<dyn Send + Sync>, Failed<Self>> {
        match self.pinned.unpin() {
            Ok(()) => Ok(self.pinned.into_memory()),
            Err(error) => Err(Failed::new(error, self)),
        }
    }

    fn check_present(&self) -> Result<()> {
        if self.absent_in_child && process::is_forked() {
            process::check()
        } else {
            Ok(())
        }
    }

    fn check_private(&self) -> Result<()> {
        if !self.private {
            return Err(Error::invalid(
                "others may write to this region, so it has no safe slice; use read_at and write_at",
            ));
        }
        self.check_present()
    }

    fn check_part(&self, offset: usize, len: usize) -> Result<()> {
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} do not fit a region of {} bytes",
                self.len()
            )));
        }
        self.check_present()
    }
}

impl HostMemory for Region {}

impl Span for Region {
    fn span(&self) -> HostSpan<'_> {
        self.pinned.span()
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("len", &self.len())
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
