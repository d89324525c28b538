//! A long-lived range of bytes: large, shared between processes, backed by a file, or a framework's.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, ptr};

use super::backing::{Backing, Opened, unlink_shared};
use super::bytes::Access;
use crate::base::{Error, Failed, PinState, Result, config, process};
use crate::driver::Accelerator;
use crate::lifetime::{Fence, Kind};
use crate::pin::{Chunk, PinOptions, Pinned, Source};
use crate::pool::{Pool, PoolOptions};

/// A range of bytes that is pinned as a whole, outside the pools.
///
/// In an `Arc`, several transfers can use it at once, downloads too. Those that write the same
/// bytes without being ordered leave a mix of them.
pub struct Region {
    pub(crate) pinned: Pinned,
    pub(super) file: Option<File>,
    notes: Vec<String>,
    pub(super) access: Access,
    pub(super) absent_in_child: bool,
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
        let mut opened = Opened::new(backing, self.0, &config)?;
        let private = opened.file.is_none();
        let pinned = match opened.mapping.take() {
            None => Ok(Pinned::empty(
                Kind::Own,
                self.0,
                ptr::dangling(),
                Box::new(()),
            )),
            Some(mapping) => {
                let mut placement = options.placement(self.0, &config);
                placement.wipe_on_fork &= private;
                placement.huge_pages &= !matches!(opened.source(), Source::Reserved);
                opened.notes.extend(mapping.place(&placement));
                Pinned::of_mapping(self.0, mapping, opened.len, opened.source(), options)
            }
        };
        if let (Err(_), Some(name)) = (&pinned, &opened.created) {
            let _ = unlink_shared(name);
        }
        let Opened { file, notes, .. } = opened;
        Ok(Region {
            pinned: pinned?,
            file,
            notes,
            access: match private && !options.mapped {
                true => Access::Private(Default::default()),
                false if private => Access::Shared,
                false => Access::FileBacked,
            },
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
        let start = if len == 0 { ptr::dangling() } else { start };
        // SAFETY: the caller says that the owner keeps the range mapped.
        let (pinned, is_file) = unsafe {
            Pinned::in_place(Kind::Lent, self.0, (start, len), Box::new(owner), options)
        }?;
        let access = match is_file {
            true => Access::FileBacked,
            false => Access::Shared,
        };
        Ok(Region {
            pinned,
            file: None,
            notes: Vec::new(),
            access,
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
        self.pinned.state()
    }

    /// The failure that left it pageable.
    pub fn why_pageable(&self) -> Option<&Error> {
        self.pinned.why_pageable()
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
        self.pinned.chunks(self.pinned.record.device)
    }

    /// [`chunks`](Self::chunks), with the addresses that another device of the driver uses.
    pub fn chunks_on(&self, accelerator: &Accelerator) -> Result<Vec<Chunk>> {
        self.pinned.chunks(accelerator.0)
    }

    /// A pool that cuts its blocks from this region, each from within one [chunk](Self::chunks).
    ///
    /// The pool never grows. When it is full, allocating fails under any policy, once it has waited
    /// as long as it was told to. It takes its name from `options`, refuses `max_pinned`, and ignores
    /// the rest. The region's memory stays until
    /// the pool, its last block and their fences have gone, even if the region is dropped first.
    ///
    /// ```
    /// # fn main() -> hostpin::Result<()> {
    /// use hostpin::{Accelerator, Backing, PinOptions, PoolOptions};
    ///
    /// let cache = Accelerator::auto()?.region(Backing::Memfd(4 << 20), &PinOptions::default())?;
    /// // SAFETY: only the pool's blocks touch the region.
    /// let pool = unsafe { cache.new_pool(PoolOptions::default()) }?;
    /// let page = pool.alloc::<u8>(256 << 10)?;
    /// assert!(page.as_ptr().addr() - cache.as_ptr().addr() < cache.len());
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    ///
    /// A block's bytes are its own: while it has lent a slice or is being copied, nothing conflicts
    /// with that through the region, another mapping or another process. A file behind the region is
    /// not shortened, and no forked child uses a block of a region that is left out of children.
    pub unsafe fn new_pool(&self, options: PoolOptions) -> Result<Pool> {
        // SAFETY: the caller's promise is the same.
        unsafe { Pool::over(&self.pinned, options) }
    }

    /// Keeps it pinned and mapped, once dropped, until `fence` has passed.
    pub fn keep_until(&self, fence: impl Fence) {
        self.pinned.record.keep_until(Arc::new(fence));
    }

    /// Leaves its pages out of forked children (`MADV_DONTFORK`), where its methods then fail.
    ///
    /// # Safety
    ///
    /// No child uses a slice or pointer from before the fork, or other data on the same pages.
    pub unsafe fn dont_fork(&mut self) -> Result<()> {
        process::check()?;
        self.absent_in_child = true;
        // SAFETY: the caller's promise is the same.
        unsafe { self.pinned.dont_fork() }
    }

    /// Unpins and frees it now. Dropping it does the same without waiting, and only logs a failure.
    pub fn close(self) -> Result<(), Failed<Self>> {
        self.unpin().map(drop)
    }

    /// Unpins it now. Its bytes stay mapped, for pointers that are still in use, until the result
    /// is dropped.
    pub fn unpin(mut self) -> Result<Box<dyn Send + Sync>, Failed<Self>> {
        match self.pinned.record.close() {
            Ok(memory) => Ok(memory),
            Err(error) => Err(Failed::new(error, self)),
        }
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
