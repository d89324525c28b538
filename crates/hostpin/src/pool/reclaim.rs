//! Gives a pool's idle slabs back: all of them for a trim, and no more than is lacking in a shortage.

use accelerator_api::Traits;

use super::arena::Gap;
use super::class::Size;
use super::state::{Leaving, State};
use super::{Shared, all};
use crate::base::os::background::TimeLimit;
use crate::base::{Result, Shortfall, Tag};
use crate::driver::Device;
use crate::pin::pressure;

/// Stands for all the process's pools.
pub(super) struct Pools;

impl pressure::Cache for Pools {
    fn idle_bytes(&self, device: &Device) -> usize {
        let pools = all().into_iter().filter(|pool| pool.device == device);
        pools.map(|pool| pool.idle_bytes()).sum()
    }

    fn give_back(&self, device: &Device, wanted: usize, reserves: bool) -> usize {
        let pools = all().into_iter().filter(|pool| pool.device == device);
        pools.fold(0, |given, pool| {
            given + pool.give_back(wanted.saturating_sub(given), reserves)
        })
    }

    fn bytes_by_tag(&self) -> Vec<(Tag, u64)> {
        let mut tags = Vec::new();
        // A region is counted whole, under its own tag.
        for pool in all().iter().filter(|pool| pool.region.is_none()) {
            let mut state = pool.state.lock();
            state.drain_all(&[], &mut Leaving::default());
            let levels = state.ledger.tags.iter().enumerate();
            tags.extend(
                levels.map(|(index, level)| (Tag::from_index(index), level.gauge().current)),
            );
        }
        tags
    }
}

impl Shared {
    /// Gives up every idle slab, and sizes the pool for what comes next instead of its peak so far.
    pub(crate) fn trim(&self) {
        self.give_back(usize::MAX, true);
        self.shrink();
    }

    /// [`trim`](Self::trim), except that the reserves stay.
    pub(super) fn shrink(&self) {
        self.give_back(usize::MAX, false);
        self.state.lock().restart_growth();
        pressure::publish_tags();
    }

    /// Runs `attempt`. If that ran into the pool's cap, and idle slabs make up what it lacks, they
    /// go and it runs again.
    pub(super) fn within_cap<T>(
        &self,
        limit: TimeLimit,
        attempt: impl Fn() -> Result<T>,
    ) -> Result<T> {
        let lack = |outcome: &Result<T>| match outcome.as_ref().err()?.shortfall()? {
            Shortfall::InPool(bytes) => Some(bytes),
            _ => None,
        };
        let settle =
            || !self.device.has(Traits::UNREGISTER_WAITS) || self.device.janitor.settle(limit);
        let mut outcome = attempt();
        // Slabs that are on their way out may be all that is lacking. While a stalled stream keeps
        // them, giving up more would not help.
        if lack(&outcome).is_none() || !settle() {
            return outcome;
        }
        outcome = attempt();
        for reserves in [false, true] {
            if let Some(bytes) = lack(&outcome).filter(|&bytes| bytes <= self.idle_bytes())
                && self.give_back(bytes, reserves) > 0
                && settle()
            {
                outcome = attempt();
            }
        }
        outcome
    }

    fn idle_bytes(&self) -> usize {
        let idle = self.drained(|state, _| self.spare_slabs(state, true));
        idle.iter().map(|(_, slab)| slab.len).sum()
    }

    /// The idle slabs that may go. Those of a region stay until the pool closes.
    fn spare_slabs(&self, state: &State, reserves: bool) -> Vec<(Size, Gap)> {
        state.idle_slabs(reserves && (self.region.is_none() || state.closed))
    }

    /// Gives up idle slabs until they make `wanted` bytes or none is left, and says how many went.
    fn give_back(&self, wanted: usize, reserves: bool) -> usize {
        self.drained(|state, leaving| {
            let (mut idle, mut given) = (self.spare_slabs(state, reserves), 0);
            idle.sort_by_key(|(_, slab)| slab.len);
            while given < wanted && !idle.is_empty() {
                // The smallest slab that is enough goes, or else the largest.
                let enough = idle.partition_point(|(_, slab)| slab.len < wanted - given);
                let (arena, slab) = idle.remove(enough.min(idle.len() - 1));
                given += slab.len;
                state.remove(arena, slab, leaving);
            }
            state.count_idle();
            given
        })
    }

    /// Runs `work` under the lock once no thread caches a block, and then drops what it gave up.
    fn drained<R>(&self, work: impl FnOnce(&mut State, &mut Leaving) -> R) -> R {
        let mut leaving = Leaving::default();
        let mut state = self.state.lock();
        state.drain_all(&[Size::Small, Size::Large], &mut leaving);
        work(&mut state, &mut leaving)
    }
}
