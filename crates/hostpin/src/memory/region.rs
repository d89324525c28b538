//! A long-lived range of bytes: large, shared between processes, backed by a file, or a framework's.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, ptr};

use super::backing::{Backing, Behind, Opened, Opener};
use super::bytes::Access;
use super::growth::Growth;
use crate::base::os::between;
use crate::base::{Error, ErrorKind, Failed, PinState, Result, config, process};
use crate::driver::Accelerator;
use crate::lifetime::{Fence, Hold, Kind, fence};
use crate::pin::registry::Entry;
use crate::pin::{Chunk, Fresh, Job, Pages, Pin, PinOptions, Pinned};
use crate::pool::{Pool, PoolOptions};

/// A long-lived range of bytes that is pinned outside the pools.
///
/// In an `Arc`, several transfers can use it at once, downloads too. Those that write the same
/// bytes without being ordered leave a mix of them.
pub struct Region {
    /// This is dropped first, so that the release does not wait for more than a chunk.
    pub(super) growth: Option<Box<Growth>>,
    pub(crate) pinned: Pinned,
    behind: Option<Arc<Behind>>,
    notes: Vec<String>,
    pub(super) access: Access,
    pub(super) absent_in_child: bool,
}

impl Accelerator {
    /// Maps `backing`, faults it in on several threads, and pins it. If that fails, nothing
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
        let (device, config) = (self.0, &*config::current()?);
        let is_plain = !options.is_stepwise() && options.huge_page_size.is_none();
        if options.vendor_alloc && !(is_plain && matches!(backing, Backing::Anonymous(_))) {
            return Err(Error::invalid(
                "vendor_alloc applies only to an anonymous region that is pinned whole and at once",
            ));
        }
        let mut opener = Opener {
            device,
            options,
            config,
            notes: Vec::new(),
        };
        let mut region = match (opener.explicit_huge_pages(&backing)?, backing) {
            (None, Backing::Anonymous(len @ 1..) | Backing::HugePages(len @ 1..))
                if !options.is_stepwise() =>
            {
                let (pinned, notes) = Fresh {
                    device,
                    len,
                    align: 1,
                    options,
                }
                .pin(None)?;
                opener.notes.extend(notes);
                Region::of(pinned, Access::of_anonymous(options))
            }
            (None, backing) => self.pin_opened(opener.open(backing)?, options)?,
            (Some(opened), _) => self.pin_opened(opened, options)?,
        };
        region.notes = opener.notes;
        Ok(region)
    }

    fn pin_opened(&self, opened: Opened, options: &PinOptions) -> Result<Region> {
        let (len, behind) = (opened.len, Arc::new(opened.behind));
        // The mapping must go before the file's name is looked at.
        let owner = |mapping| Box::new((mapping, Arc::clone(&behind)));
        let (growth, pinned) = match opened.mapping {
            None => (
                None,
                Pinned::empty(Kind::Own, self.0, ptr::dangling(), Box::new(())),
            ),
            Some(mapping) if options.is_stepwise() => {
                fence::sweep_briefly();
                let range = mapping.range().start()..mapping.range().end();
                let record = Hold::new(Kind::Own, self.0, range, owner(mapping));
                let (growth, pinned) = Growth::begin(record, Arc::clone(&behind), len, options)?;
                (Some(Box::new(growth)), pinned)
            }
            Some(mapping) => {
                let range = between(mapping.range().start(), mapping.range().start() + len);
                let job = Job::new(self.0, Kind::Own, range, behind.source(), options)?;
                // SAFETY: the range lies in the mapping.
                (None, unsafe { Pinned::new(&job, owner(mapping)) }?)
            }
        };
        let access = match behind.file() {
            Some(open) => {
                open.name.iter().for_each(|name| name.confirm(&open.file));
                Access::FileBacked
            }
            None => Access::of_anonymous(options),
        };
        let mut region = Region::of(pinned, access);
        (region.growth, region.behind) = (growth, Some(behind));
        Ok(region)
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
        Ok(Region::of(pinned, access))
    }
}

impl Region {
    fn of(pinned: Pinned, access: Access) -> Self {
        Self {
            growth: None,
            pinned,
            behind: None,
            notes: Vec::new(),
            access,
            absent_in_child: false,
        }
    }

    pub(super) fn file(&self) -> Option<&std::fs::File> {
        Some(&self.behind.as_ref()?.file()?.file)
    }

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

    /// Whether all of it is pinned. Where it is not, its transfers are staged.
    pub fn state(&self) -> PinState {
        match &self.growth {
            Some(growth) => growth.steps.state(self.len()),
            None => self.pinned.state(),
        }
    }

    /// The failure that left it pageable.
    pub fn why_pageable(&self) -> Option<&Error> {
        match &self.growth {
            Some(growth) => growth.steps.cause()?.error.as_ref(),
            None => self.pinned.why_pageable(),
        }
    }

    /// What was asked for and not had, such as huge pages or a NUMA node, with the reasons.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The file or shared memory behind it.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.file().map(AsFd::as_fd)
    }

    /// Its registrations so far, in order. A copy that hostpin does not make must stay within one.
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
        process::check()?;
        let steps = self.growth.as_ref().map(|growth| &growth.steps);
        if steps.is_some_and(|steps| steps.is_working()) {
            let message = "the region is still being pinned; wait until it is ready";
            return Err(Error::new(ErrorKind::InUse, message));
        }
        let (mut pin, mut chunks) = (self.pinned.pin.clone(), self.chunks()?);
        if let Some(cause) = steps
            .and_then(|it| it.cause())
            .filter(|_| chunks.is_empty())
        {
            pin = Pin::Pageable(cause.clone());
            chunks.push(Chunk {
                offsets: 0..self.len(),
                host_address: self.as_ptr().addr(),
                device_address: None,
            });
        }
        // SAFETY: the caller's promise is the same.
        unsafe { Pool::over(&self.pinned, pin, chunks, options) }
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
        let mut this = self;
        this.pinned
            .record
            .close()
            .map(drop)
            .map_err(|error| Failed::new(error, this))
    }

    /// Unpins it now. Its bytes stay mapped, for pointers that are still in use, until the result
    /// is dropped. Memory from the vendor's allocator cannot be unpinned alone, and stays so too.
    pub fn unpin(mut self) -> Result<Box<dyn Send + Sync>, Failed<Self>> {
        let record = &self.pinned.record;
        if process::is_running() && Entry::of(record).is_some_and(Entry::is_allocated) {
            return match record.check_unused() {
                Ok(()) => Ok(Box::new(self.pinned)),
                Err(error) => Err(Failed::new(error, self)),
            };
        }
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
