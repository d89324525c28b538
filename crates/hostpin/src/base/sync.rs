//! The order of the locks, and the primitives of the code that loom checks.
//!
//! A thread that needs several locks takes them in this order:
//!
//! 1. the list of default pools, a device that is being opened, or a driver's shared edges;
//! 2. a pool's state, and then a thread's cache;
//! 3. the turn to claim a range;
//! 4. the budget's totals, and then the account with the node;
//! 5. any one other lock: a record's, the address index, a list of waiters, a queue or a count.
//!
//! Only the locks of the first group are held while a driver is called, and an allocation from an
//! existing pool takes none of those. No lock is held while a user's code runs.
//!
//! Whoever waits for a lock sleeps, so a holder of lower priority can run. A forked child may
//! inherit any of them locked, which is why it is kept out before it takes one.

#[cfg(loom)]
#[path = "../../tests/loom/primitives.rs"]
mod primitives;

#[cfg(not(loom))]
mod primitives {
    pub(crate) use std::sync::LazyLock;
    pub(crate) use std::sync::atomic::AtomicUsize;
    pub(crate) use std::thread_local as per_thread;

    pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};
    use try_lock::{Locked, TryLock};

    /// A lock for data that one thread uses nearly always, and briefly. It costs that thread one
    /// atomic exchange where a mutex costs two, because unlocking wakes nobody.
    #[derive(Default)]
    pub(crate) struct OwnersLock<T>(TryLock<T>);

    impl<T> OwnersLock<T> {
        #[inline]
        pub(crate) fn try_lock(&self) -> Option<Locked<'_, T>> {
            self.0.try_lock()
        }

        /// Sleeps between its tries, so that a holder of lower priority can run.
        pub(crate) fn lock(&self) -> Locked<'_, T> {
            loop {
                match (0..16).find_map(|_| self.try_lock()) {
                    Some(guard) => return guard,
                    None => std::thread::sleep(std::time::Duration::from_micros(10)),
                }
            }
        }
    }
}

pub(crate) use primitives::{
    AtomicUsize, Condvar, LazyLock, Mutex, MutexGuard, OwnersLock, per_thread,
};
