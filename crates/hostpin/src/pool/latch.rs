//! A lock for data that one thread uses nearly always. It costs that thread one atomic write, where
//! a mutex costs two.

use std::sync::atomic::Ordering;

use crate::base::sync::{AtomicBool, UnsafeCell, back_off};

#[derive(Default)]
pub(super) struct Latch<T> {
    taken: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: `taken` lets one thread at a time reach the value, as a mutex does.
unsafe impl<T: Send> Sync for Latch<T> {}

struct Opening<'a>(&'a AtomicBool);

impl Drop for Opening<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl<T> Latch<T> {
    /// Runs `work`, which must be brief, on the value. It gets `None` if another thread has that.
    #[inline]
    pub(super) fn try_with<R>(&self, work: impl FnOnce(Option<&mut T>) -> R) -> R {
        let was_free =
            self.taken
                .compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed);
        if was_free.is_err() {
            return work(None);
        }
        let _opening = Opening(&self.taken);
        // SAFETY: this thread set `taken`, and clears it only after `work` has ended.
        self.value
            .with_mut(|value| work(Some(unsafe { &mut *value })))
    }

    /// Runs `work` on the value as soon as it is free.
    pub(super) fn with(&self, mut work: impl FnMut(&mut T)) {
        for attempt in 0_u32.. {
            if self.try_with(|value| value.map(&mut work)).is_some() {
                return;
            }
            back_off(attempt);
        }
    }
}
