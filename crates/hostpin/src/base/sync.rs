//! The primitives of the code that is model-checked. The models compile that same code against
//! loom's versions of these.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicUsize};

/// The standard cell, with the interface that lets loom see each access.
#[derive(Default)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    #[inline]
    pub(crate) fn with_mut<R>(&self, work: impl FnOnce(*mut T) -> R) -> R {
        work(self.0.get())
    }
}

/// Lets another thread run, after `attempt` tries at something that it holds briefly.
pub(crate) fn back_off(attempt: u32) {
    // Yielding alone would never let a holder of lower real-time priority run.
    match attempt {
        ..100 => std::thread::yield_now(),
        _ => std::thread::sleep(std::time::Duration::from_micros(50)),
    }
}
