//! Fences, and the memory that waits for them.
//!
//! No fence is polled under a lock, and none in the background: the list of waiters is swept
//! whenever memory is wanted.

use std::sync::{Arc, LazyLock, Mutex};

use super::waitlist::Waitlist;

use crate::base::process::{self, lock};

/// The end of some work that uses memory. An [`Event`](crate::Event) is one, and so is a closure.
pub trait Fence: Send + Sync + 'static {
    /// Whether the work has ended. It must not block, and answers `false` if it cannot tell.
    ///
    /// It is called from any thread that allocates, trims or reads statistics. If it panics there,
    /// the memory is never reused.
    fn has_passed(&self) -> bool;

    /// The fence's queue and its position in it, if it is known to pass after those before it.
    ///
    /// Only the first fence of a queue is polled. Fences without an order are polled a few at a
    /// time, and all of them before a pool grows.
    /// hostpin's own queues have numbers from 2⁶³ up.
    fn order(&self) -> Option<(u64, u64)> {
        None
    }
}

impl<F: Fn() -> bool + Send + Sync + 'static> Fence for F {
    fn has_passed(&self) -> bool {
        self()
    }
}

pub(crate) type Fences = Vec<Arc<dyn Fence>>;

/// The fences that some memory has been given, which its release waits for.
#[derive(Default)]
pub(crate) struct Pending(Mutex<Fences>);

impl Pending {
    pub(crate) fn add(&self, fence: Arc<dyn Fence>) {
        if !process::is_running() {
            return std::mem::forget(fence);
        }
        let mut fences = lock(&self.0);
        // It goes in first: the others are the caller's code, and may panic when they are polled.
        fences.push(fence);
        // Memory that lives long and is copied often must not collect fences for ever.
        if fences.len() >= 8 && fences.len() == fences.capacity() {
            let all = fences.clone();
            drop(fences);
            let mut passed: Vec<_> = all
                .iter()
                .filter(|fence| fence.has_passed())
                .map(address_of)
                .collect();
            passed.sort_unstable();
            fences = lock(&self.0);
            fences.retain(|fence| passed.binary_search(&address_of(fence)).is_err());
            let room = fences.len();
            fences.reserve(room);
            // `all` holds the last references, whose destructors are the caller's code.
            drop(fences);
        }
    }

    #[inline]
    pub(crate) fn list(&mut self) -> &mut Fences {
        self.0
            .get_mut()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Forgets those that have passed, and says whether all have.
    pub(crate) fn have_passed(&mut self) -> bool {
        self.list().retain(|fence| !fence.has_passed());
        self.list().is_empty()
    }
}

fn address_of(fence: &Arc<dyn Fence>) -> usize {
    Arc::as_ptr(fence).addr()
}

static WAITLIST: LazyLock<Waitlist> = LazyLock::new(Waitlist::default);

/// Runs `then` in some later [`sweep`], once all of `fences` have passed.
pub(crate) fn after(fences: Fences, then: impl FnOnce() + Send + 'static) {
    if !process::is_running() {
        return std::mem::forget((fences, then));
    }
    WAITLIST.add(fences, Box::new(then));
}

/// Runs whatever no longer has to wait.
#[inline]
pub(crate) fn sweep() {
    WAITLIST.sweep(usize::MAX);
}

/// [`sweep`], at a cost that does not grow with the number of waiters. Says whether it skipped any.
#[inline]
pub(crate) fn sweep_briefly() -> bool {
    WAITLIST.sweep(4)
}
