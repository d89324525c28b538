//! The list of jobs that wait for fences.
//!
//! Waiters are queued per stream, and only the head of each queue is polled, so a stalled stream
//! costs one query and delays nothing but its own memory.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Bound;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::fence::{Fence, Fences};
use crate::base::process;
use crate::base::sync::{AtomicUsize, Mutex, per_thread};

type Job = Box<dyn FnOnce() + Send>;

/// Leaks its job unless that is run, so that a fence that panics frees nothing early.
struct Waiter {
    fences: Fences,
    then: ManuallyDrop<Job>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Queue {
    Ordered(u64),
    /// A fence with no order, by its waiter's serial number.
    Alone(u64),
}

/// A queue, a position in it, and a serial number that makes the key unique.
type Key = (Queue, u64, u64);

#[derive(Default)]
struct Queues {
    waiters: BTreeMap<Key, Waiter>,
    serial: u64,
    /// Where the last sweep that skipped lone fences stopped.
    resume: u64,
}

#[derive(Default)]
pub(crate) struct Waitlist {
    queues: Mutex<Queues>,
    /// Spares a sweep the lock while nothing waits.
    waiting: AtomicUsize,
}

per_thread!(static SWEEPING: Cell<bool> = const { Cell::new(false) });

/// Ends this thread's sweep, also if the logger panics.
struct Sweeping;

impl Drop for Sweeping {
    fn drop(&mut self) {
        SWEEPING.with(|sweeping| sweeping.set(false));
    }
}

impl Waitlist {
    pub(crate) fn add(&self, fences: Fences, then: Job) {
        if fences.is_empty() {
            return then();
        }
        self.waiting.fetch_add(1, Ordering::Relaxed);
        self.enqueue(Waiter {
            fences,
            then: ManuallyDrop::new(then),
        });
    }

    /// Files `waiter` under its last fence, or runs it if it has none left.
    fn enqueue(&self, waiter: Waiter) {
        let Some(fence) = waiter.fences.last() else {
            self.waiting.fetch_sub(1, Ordering::Relaxed);
            return ManuallyDrop::into_inner(waiter.then)();
        };
        let order = fence.order();
        let mut queues = self.queues.lock();
        queues.serial += 1;
        let serial = queues.serial;
        let (queue, position) = order.map_or((Queue::Alone(serial), 0), |(queue, at)| {
            (Queue::Ordered(queue), at)
        });
        queues.waiters.insert((queue, position, serial), waiter);
    }

    /// Runs the jobs whose fences have passed. It gives up once it has met `patience` lone fences
    /// that have not, and then says so. The next such sweep goes on from there.
    #[inline]
    pub(crate) fn sweep(&self, patience: usize) -> bool {
        // A fence or a job that calls hostpin would start a sweep within this one, without end.
        if self.is_empty() || SWEEPING.with(|sweeping| sweeping.replace(true)) {
            return false;
        }
        let _sweeping = Sweeping;
        self.sweep_queues(patience)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) == 0
    }

    fn sweep_queues(&self, mut patience: usize) -> bool {
        let mut from = Bound::Unbounded;
        let mut may_resume = patience != usize::MAX;
        let mut skipped = false;
        while process::is_running() {
            let mut queues = self.queues.lock();
            let Some((&key, waiter)) = queues.waiters.range((from, Bound::Unbounded)).next() else {
                break;
            };
            let fence = waiter.fences.last().cloned();
            if let Queue::Alone(serial) = key.0 {
                if std::mem::take(&mut may_resume) && queues.resume > serial {
                    from =
                        Bound::Included((Queue::Alone(std::mem::take(&mut queues.resume)), 0, 0));
                    skipped = true;
                    continue;
                }
                if patience == 0 {
                    queues.resume = serial;
                    return true;
                }
            }
            drop(queues);
            match catch_unwind(AssertUnwindSafe(|| self.advance(key, fence))) {
                Ok(true) => {}
                Ok(false) => {
                    patience -= usize::from(matches!(key.0, Queue::Alone(_)));
                    from = Bound::Excluded((key.0, u64::MAX, u64::MAX));
                }
                // Left in the list, it would fail every later allocation on every thread.
                Err(_) => {
                    std::mem::forget(self.queues.lock().waiters.remove(&key));
                    log::error!("a fence or a destructor panicked, so its memory is lost");
                }
            }
        }
        skipped
    }

    /// Moves the waiter at `key` on, if `fence` has passed, and says whether it had.
    fn advance(&self, key: Key, fence: Option<Arc<dyn Fence>>) -> bool {
        if !fence.is_none_or(|fence| fence.has_passed()) {
            return false;
        }
        // Another thread's sweep may have got there first.
        let waiter = self.queues.lock().waiters.remove(&key);
        if let Some(mut waiter) = waiter {
            waiter.fences.pop();
            while waiter.fences.pop_if(|fence| fence.has_passed()).is_some() {}
            self.enqueue(waiter);
        }
        true
    }
}
