//! The options of a pool, and of one allocation.

use std::time::Duration;

use crate::base::{Numa, Policy, Tag};
use crate::pin::PinOptions;

/// How one buffer is allocated.
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct AllocOptions {
    pub(super) align: Option<usize>,
    pub(super) zeroed: bool,
    pub(super) tag: Tag,
    pub(super) policy: Option<Policy>,
    pub(super) wait: Duration,
}

impl AllocOptions {
    /// Starts it at a multiple of `bytes`, a power of two. Any buffer starts at a multiple of 64.
    pub fn align(mut self, bytes: usize) -> Self {
        self.align = Some(bytes);
        self
    }

    /// Fills it with zeros. Otherwise it holds whatever its last user left.
    pub fn zeroed(mut self, zeroed: bool) -> Self {
        self.zeroed = zeroed;
        self
    }

    /// Counts it under `tag`.
    pub fn tag(mut self, tag: Tag) -> Self {
        self.tag = tag;
        self
    }

    /// What happens if it cannot be pinned, in place of the pool's policy.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = Some(policy);
        self
    }

    /// Where a limit is reached, waits this long for memory to come back before the policy decides.
    pub fn wait(mut self, limit: Duration) -> Self {
        self.wait = limit;
        self
    }
}

/// How a separate pool behaves. What is not set follows [`Config`](crate::Config).
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct PoolOptions {
    pub(super) name: Option<String>,
    pub(super) pin: PinOptions,
    pub(super) wipe_on_fork: Option<bool>,
    pub(super) vendor_alloc: Option<bool>,
    pub(super) max_cached: Option<u64>,
    pub(super) max_pinned: Option<u64>,
}

impl PoolOptions {
    /// Its name in the statistics.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// What happens when it cannot pin.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.pin.policy = Some(policy);
        self
    }

    /// Which NUMA node its memory goes to.
    pub fn numa(mut self, numa: Numa) -> Self {
        self.pin.numa = Some(numa);
        self
    }

    /// Whether to ask for transparent huge pages.
    pub fn huge_pages(mut self, huge_pages: bool) -> Self {
        self.pin.huge_pages = Some(huge_pages);
        self
    }

    /// Makes a forked child see zeros in place of its slabs, which keeps forking cheap.
    pub fn wipe_on_fork(mut self, wipe: bool) -> Self {
        self.wipe_on_fork = Some(wipe);
        self
    }

    /// Makes a forked child share its slabs, where a device's driver pins them, and so see later
    /// writes. Forking then copies nothing. [`wipe_on_fork`](Self::wipe_on_fork) comes first.
    pub fn share_on_fork(mut self, share: bool) -> Self {
        self.pin.share_on_fork = Some(share);
        self
    }

    /// Takes its slabs from the vendor's pinned allocator, where there is one.
    pub fn vendor_alloc(mut self, vendor_alloc: bool) -> Self {
        self.vendor_alloc = Some(vendor_alloc);
        self
    }

    /// Releases a block of more than `bytes` when it is freed, instead of keeping it for reuse.
    pub fn max_cached(mut self, bytes: u64) -> Self {
        self.max_cached = Some(bytes);
        self
    }

    /// Caps the bytes that this pool has pinned at once. At the cap it acts as at the budget, but
    /// takes nothing from other pools.
    pub fn max_pinned(mut self, bytes: u64) -> Self {
        self.max_pinned = Some(bytes);
        self
    }
}
