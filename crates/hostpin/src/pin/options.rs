//! How a range is to be pinned.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::base::os::mapping::Placement;
use crate::base::{Config, Numa, Policy, Tag};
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
    pub(crate) progress: Option<Observer>,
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

    /// Calls `observer` on the pinning thread every few MiB. If it breaks or panics, everything
    /// is undone and the call fails with [`Cancelled`](crate::ErrorKind::Cancelled).
    pub fn progress(
        mut self,
        observer: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Self {
        self.progress = Some(Arc::new(observer));
        self
    }

    pub(crate) fn placement(&self, device: &Device, config: &Config) -> Placement {
        Placement {
            huge_pages: self.huge_pages.unwrap_or(config.huge_pages),
            nodes: device.nodes(self.numa.unwrap_or(config.numa), config),
            wipe_on_fork: self.wipe_on_fork,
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
