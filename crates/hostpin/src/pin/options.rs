//! How a range is to be pinned.

use std::fmt;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use super::fork::Wish;
use crate::base::os::placement::{OnFork, Placement};
use crate::base::{Config, Error, Numa, Policy, Result, Tag};
use crate::driver::Device;

/// How far the pinning of a range has come, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The whole range.
    pub total: usize,
    /// What is in memory.
    pub faulted_in: usize,
    /// What the driver has registered.
    pub registered: usize,
}

type Observer = Arc<dyn Fn(Progress) -> ControlFlow<()> + Send + Sync>;

/// How a region, a registration or unified memory is pinned. What is not set follows [`Config`].
#[derive(Clone, Default)]
#[must_use]
pub struct PinOptions {
    pub(crate) policy: Option<Policy>,
    pub(crate) chunk: Option<usize>,
    pub(crate) record: Option<usize>,
    pub(crate) mapped: bool,
    pub(crate) read_only: bool,
    pub(crate) tag: Tag,
    pub(crate) numa: Option<Numa>,
    pub(crate) huge_pages: Option<bool>,
    pub(crate) wipe_on_fork: bool,
    pub(crate) share_on_fork: Option<bool>,
    pub(crate) dont_dump: bool,
    pub(crate) vendor_alloc: bool,
    pub(crate) progress: Option<Observer>,
    pub(crate) huge_page_size: Option<usize>,
    pub(crate) background: bool,
    pub(crate) max_size: Option<usize>,
    pub(crate) only: Option<Arc<[Range<usize>]>>,
}

impl PinOptions {
    /// What happens if it cannot be pinned.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = Some(policy);
        self
    }

    /// Registers at most `bytes` in a call, while later chunks are faulted in. Each call then
    /// stalls the device only briefly. hostpin's copies may cross a border; no one else's may.
    pub fn chunk(mut self, bytes: usize) -> Self {
        self.chunk = Some(bytes);
        self
    }

    /// Puts chunk borders only at multiples of `bytes` from the start.
    pub fn record(mut self, bytes: usize) -> Self {
        self.record = Some(bytes);
        self
    }

    /// Gives each chunk a device address, for kernels that use it in place. Pageable memory has
    /// none, so a failure to pin is then an error under any policy.
    pub fn mapped(mut self, mapped: bool) -> Self {
        self.mapped = mapped;
        self
    }

    /// Says that the device only reads it. Memory that is not writable needs no such word.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }

    /// Counts it under `tag`.
    pub fn tag(mut self, tag: Tag) -> Self {
        self.tag = tag;
        self
    }

    /// Which NUMA node new memory goes to.
    pub fn numa(mut self, numa: Numa) -> Self {
        self.numa = Some(numa);
        self
    }

    /// Whether to ask for transparent huge pages.
    pub fn huge_pages(mut self, huge_pages: bool) -> Self {
        self.huge_pages = Some(huge_pages);
        self
    }

    /// Makes a forked child see zeros in place of new private memory, which keeps forking cheap.
    pub fn wipe_on_fork(mut self, wipe: bool) -> Self {
        self.wipe_on_fork = wipe;
        self
    }

    /// Makes a forked child share new memory that a device's driver pins, and so see later writes.
    /// Forking then copies nothing. [`wipe_on_fork`](Self::wipe_on_fork) comes first.
    pub fn share_on_fork(mut self, share: bool) -> Self {
        self.share_on_fork = Some(share);
        self
    }

    /// Leaves new memory out of core dumps.
    pub fn dont_dump(mut self, dont_dump: bool) -> Self {
        self.dont_dump = dont_dump;
        self
    }

    /// Takes an anonymous region, or host-mapped memory, from the vendor's own pinned allocator.
    /// The setting of this name applies only to pools.
    pub fn vendor_alloc(mut self, vendor_alloc: bool) -> Self {
        self.vendor_alloc = vendor_alloc;
        self
    }

    /// Takes an anonymous or memfd region from the kernel's reserve of huge pages of this size, such
    /// as 1 GiB. If that is too small, ordinary memory stands in, with a note.
    pub fn huge_page_size(mut self, bytes: usize) -> Self {
        self.huge_page_size = Some(bytes);
        self
    }

    /// Returns a region as soon as it is charged, and pins it from the front on another thread.
    /// Its bytes and copies work at once. See [`Region::wait_ready`](crate::Region::wait_ready).
    pub fn background(mut self, background: bool) -> Self {
        self.background = background;
        self
    }

    /// Keeps addresses, and nothing else, for a region to [grow](crate::Region::grow) to `bytes`.
    pub fn max_size(mut self, bytes: usize) -> Self {
        self.max_size = Some(bytes);
        self
    }

    /// Pins, charges and faults in only these offsets of a region, widened to whole pages and records. Copies
    /// elsewhere in it are staged.
    pub fn only(mut self, parts: impl IntoIterator<Item = Range<usize>>) -> Self {
        self.only = Some(parts.into_iter().collect());
        self
    }

    /// Calls `observer` on the pinning thread every few MiB. If it breaks or panics, everything
    /// is undone and the call fails with [`Cancelled`](crate::ErrorKind::Cancelled). A background
    /// region keeps what it has pinned, and reports that when it is waited for.
    pub fn progress(
        mut self,
        observer: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.progress = Some(Arc::new(observer));
        self
    }

    /// Whether a region's registration is made in several steps.
    pub(crate) fn is_stepwise(&self) -> bool {
        self.background || self.max_size.is_some() || self.only.is_some()
    }

    /// Fails if an option is set that only a new region takes.
    pub(crate) fn refuse_those_of_regions(&self) -> Result<()> {
        match self.is_stepwise() || self.huge_page_size.is_some() {
            true => Err(Error::invalid(
                "background, max_size, only and huge_page_size apply only to a new region",
            )),
            false => Ok(()),
        }
    }

    /// What a forked child gets of new anonymous memory.
    pub(crate) fn on_fork(
        &self,
        device: &Device,
        config: &Config,
        explicit_huge_pages: bool,
    ) -> OnFork {
        let wish = Wish {
            wipe: self.wipe_on_fork,
            share: self.share_on_fork.unwrap_or(config.share_on_fork),
            explicit_huge_pages,
        };
        match self.policy.unwrap_or(config.pin) {
            Policy::Never => wish.unpinned(),
            _ => wish.on(device, config),
        }
    }

    pub(crate) fn placement(&self, device: &Device, config: &Config, on_fork: OnFork) -> Placement {
        Placement {
            huge_pages: Some(self.huge_pages.unwrap_or(config.huge_pages)),
            nodes: device.nodes(self.numa.unwrap_or(config.numa), config),
            on_fork,
            dont_dump: self.dont_dump,
        }
    }
}

impl fmt::Debug for PinOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinOptions")
            .field("policy", &self.policy)
            .field("chunk", &self.chunk)
            .field("record", &self.record)
            .field("mapped", &self.mapped)
            .field("read_only", &self.read_only)
            .field("tag", &self.tag)
            .finish_non_exhaustive()
    }
}
