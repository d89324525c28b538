//! Fences, and the memory that waits for them.
//!
//! No fence is polled under a lock, and none in the background: the list of waiters is swept
//! whenever memory is wanted.

use std::sync::{Arc, OnceLock};

use super::Waitlist;
use crate::base::process;
use crate::base::sync::LazyLock;

/// The end of some work that uses memory. An [`Event`](crate::Event) is one, and so is a closure.
pub trait Fence: Send + Sync + 'static {
    /// Whether the work has ended. It must not block, and answers `false` if it cannot tell.
    ///
    /// It is called from any thread that allocates, trims or reads statistics. It may call hostpin.
    /// If it panics, the memory is never reused.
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

/// A binding's function that makes its own fences pass now, where it would otherwise wait for more
/// of them to gather. It may block briefly.
pub(crate) static HURRY: OnceLock<fn()> = OnceLock::new();

/// [`sweep`], for a trim or a shortage, which should find all the memory that can be had.
pub(crate) fn sweep_urgently() {
    if let Some(hurry) = HURRY.get() {
        hurry();
    }
    sweep();
}
