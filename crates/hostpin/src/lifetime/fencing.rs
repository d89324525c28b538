//! The fences that a record keeps for the work that still uses its memory.

use std::collections::HashSet;
use std::mem::take;
use std::sync::Arc;

use super::fence::{Fence, Fences};
use super::{Hold, Record};
use crate::base::process;

/// A record with this many fences begins to forget those that have passed.
const FEW_FENCES: usize = 8;

/// Makes a fence at the moment when a block is freed.
pub(crate) type LastFence = Box<dyn FnOnce() -> Arc<dyn Fence> + Send>;

/// A record's fences, which lie under its lock.
#[derive(Default)]
pub(super) struct Fencing {
    pub(super) fences: Fences,
    /// Each has the device's address and the stream's handle that it stands for.
    last: Vec<((usize, u64), LastFence)>,
    /// The count of fences at which those that have passed are next forgotten, unless it is few.
    prune_at: usize,
}

impl Fencing {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.fences.is_empty() && self.last.is_empty()
    }
}

impl Hold {
    /// Keeps the memory until `fence` has passed.
    pub(crate) fn keep_until(&self, fence: Arc<dyn Fence>) {
        Self::keep_all_until(std::slice::from_ref(self), fence);
    }

    /// [`keep_until`](Self::keep_until), for each of `records`.
    pub(crate) fn keep_all_until(records: &[Self], fence: Arc<dyn Fence>) {
        if !process::is_running() {
            return std::mem::forget(fence);
        }
        // Every record gets the fence before any other is polled, since polling may panic.
        let crowded = records.iter().filter(|record| {
            let fencing = &mut record.state.lock().fencing;
            fencing.fences.push(Arc::clone(&fence));
            fencing.fences.len() >= fencing.prune_at.max(FEW_FENCES)
        });
        // Memory that lives long and is copied often must not collect fences for ever.
        for record in crowded.collect::<Vec<_>>() {
            record.fences_have_passed();
        }
    }
}

impl Record {
    /// Gives it a last fence for `stream`, unless it has one. It says whether it is still open.
    pub(crate) fn fence_at_free(&self, stream: (usize, u64), make: impl Fn() -> LastFence) -> bool {
        let mut state = self.state.lock();
        if state.open && state.fencing.last.iter().all(|(known, _)| *known != stream) {
            state.fencing.last.push((stream, make()));
        }
        state.open
    }

    /// Makes the fences that were put off until the block's free.
    pub(crate) fn make_last_fences(&self) {
        let last = take(&mut self.state.lock().fencing.last);
        let fences: Fences = last.into_iter().map(|(_, make)| make()).collect();
        self.state.lock().fencing.fences.extend(fences);
    }

    /// Takes all of a freed block's fences, unless it has another holder too.
    pub(crate) fn take_fences_if_alone(&self) -> Option<Fences> {
        let mut state = self.state.lock();
        if self.is_shared() {
            return None;
        }
        let mut ours = take(&mut state.fencing);
        drop(state);
        ours.fences
            .extend(ours.last.into_iter().map(|(_, make)| make()));
        Some(ours.fences)
    }

    /// Forgets the fences that have passed, and says whether all have.
    pub(crate) fn fences_have_passed(&self) -> bool {
        let address_of = |fence: &Arc<dyn Fence>| Arc::as_ptr(fence).addr();
        let mut state = self.state.lock();
        // A fence may add another while it is polled, which must not start this again.
        state.fencing.prune_at = usize::MAX;
        let all = state.fencing.fences.clone();
        drop(state);
        let passed = all.iter().filter(|it| it.has_passed());
        let passed: HashSet<_> = passed.map(address_of).collect();
        // The lock goes before `all`, which has the last references to the user's fences.
        let fencing = &mut self.state.lock().fencing;
        fencing
            .fences
            .retain(|it| !passed.contains(&address_of(it)));
        fencing.prune_at = 2 * fencing.fences.len();
        fencing.fences.is_empty()
    }
}
