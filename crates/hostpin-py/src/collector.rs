//! Lets Python's collector free the cycles that pass through hostpin's objects.
//!
//! The collector finalises and clears whatever it finds unreachable, which may free an owner's
//! bytes. So a reference is shown to it only while no copy, fence or sharer needs those bytes.
//!
//! - Borrowed memory and streams always show their owners, since a copy takes a reference of its own.
//! - A copy and a callable fence never show their references. They drop them once they have ended,
//!   and are polled before each full collection so that this does not wait for another call.
//! - A region and a ticket show their references while they are idle.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use hostpin::{Fence, bindings};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::interpreter::released;
use crate::mailbox;

const OLDEST_GENERATION: u8 = 2;

/// This is the number of the collection that is running, or 0 between collections.
static COLLECTION: AtomicU64 = AtomicU64::new(0);
static POLLED: Mutex<Vec<Weak<dyn Fence>>> = Mutex::new(Vec::new());

/// Python calls this before and after each collection, from `gc.callbacks`.
#[pyfunction]
pub(crate) fn on_collection(phase: &str, info: &Bound<'_, PyAny>) -> PyResult<()> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    COLLECTION.store(0, Relaxed);
    if phase == "start" {
        if info.get_item("generation")?.eq(OLDEST_GENERATION)? {
            poll_fences(info.py());
        }
        COLLECTION.store(NEXT.fetch_add(1, Relaxed), Relaxed);
    }
    Ok(())
}

/// Has [`poll_fences`] poll `fence` for as long as it lives. The caller holds the GIL.
pub(crate) fn poll_before_collections(fence: &Arc<impl Fence>) {
    let mut polled = POLLED.lock();
    if polled.len() == polled.capacity() {
        polled.retain(|it| it.strong_count() > 0);
        let living = polled.len();
        polled.reserve(living);
    }
    polled.push(Arc::downgrade(fence) as _);
}

/// Lets go of the Python objects that were kept for work that has ended.
pub(crate) fn poll_fences(py: Python<'_>) {
    thread_local!(static POLLING: Cell<bool> = const { Cell::new(false) });
    // A fence may enter a vendor's library, which a forked child must not, or may call back here.
    if bindings::is_forked() || POLLING.replace(true) {
        return;
    }
    let fences: Vec<_> = POLLED.lock().iter().filter_map(Weak::upgrade).collect();
    if !fences.is_empty() {
        released(py, || fences.into_iter().for_each(|it| _ = it.has_passed()));
    }
    POLLING.set(false);
}

/// Keeps an object from withdrawing a reference that it has shown in the running collection.
///
/// The collector first subtracts the references that it is shown, and then follows them from the
/// live objects. One that had gone by then would leave a live owner looking like garbage. A thread
/// without the GIL can start to use memory between the two passes, so the first answer must stand.
#[derive(Default)]
pub(crate) struct Latch(AtomicU64);

impl Latch {
    /// Says whether to show the reference. At exit no collection is announced, so none is shown.
    pub(crate) fn shows(&self, is_idle: impl FnOnce() -> bool) -> bool {
        let now = COLLECTION.load(Relaxed);
        let shows = mailbox::is_open() && ((now != 0 && self.0.load(Relaxed) == now) || is_idle());
        if shows {
            self.0.store(now, Relaxed);
        }
        shows
    }

    /// Forgets the answer, so that the collector notices a finaliser's new use of the memory.
    /// No pass is under way while other code holds the GIL.
    pub(crate) fn reset(&self, _: Python<'_>) {
        self.0.store(0, Relaxed);
    }
}
