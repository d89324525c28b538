//! Wakes the futures whose copies have ended, with a bounded number of threads.
//!
//! Each of a few threads sleeps in the driver on one event, which wakes a future at once. When all
//! are taken, one more thread polls the rest, asking only for the first event of each stream.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;

use super::Event;
use crate::base::os::background::Background;
use crate::base::{Error, Result, process};
use crate::lifetime::{Fence, Waitlist};

const POLL_INTERVAL: Duration = Duration::from_micros(200);

static SLEEPERS: LazyLock<[Background; 4]> = LazyLock::new(Default::default);
static POLLER: LazyLock<(Background, Waitlist)> = LazyLock::new(Default::default);
/// A job that has yet to begin will see every waiter, so one is enough.
static POLL_IS_QUEUED: AtomicBool = AtomicBool::new(false);

/// An event that a future waits for.
pub(super) struct Awaited {
    event: Event,
    waker: Mutex<Option<Waker>>,
    error: Mutex<Option<Error>>,
}

impl Awaited {
    /// Has `waker` woken once `event` has passed, or cannot be waited for.
    pub(super) fn start(event: Event, waker: &Waker) -> Arc<Self> {
        let (waker, error) = (Mutex::new(Some(waker.clone())), Mutex::default());
        let awaited = Arc::new(Self {
            event,
            waker,
            error,
        });
        let (slept, polled) = (Arc::clone(&awaited), Arc::clone(&awaited));
        let sleep = move || {
            *slept.error.lock() = slept.event.wait().err();
            slept.wake();
        };
        if SLEEPERS
            .iter()
            .try_fold(sleep, |sleep, thread| thread.run_if_idle(sleep))
            .is_some()
        {
            let (thread, list) = &*POLLER;
            list.add(vec![awaited.clone()], Box::new(move || polled.wake()));
            if !POLL_IS_QUEUED.swap(true, SeqCst) {
                thread.run(|| {
                    POLL_IS_QUEUED.swap(false, SeqCst);
                    while !list.is_empty() && process::is_running() {
                        std::thread::sleep(POLL_INTERVAL);
                        list.sweep(usize::MAX);
                    }
                });
            }
        }
        awaited
    }

    /// Has `waker` woken in place of the last. It fails if the wait has failed.
    pub(super) fn renew(&self, waker: &Waker) -> Result<()> {
        // Cloning and dropping a waker run the caller's code, so neither happens under the lock.
        let waker = waker.clone();
        let _replaced = self.waker.lock().replace(waker);
        self.error.lock().clone().map_or(Ok(()), Err)
    }

    fn wake(&self) {
        let waker = self.waker.lock().take();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Fence for Awaited {
    /// A failure to tell also ends the wait.
    fn has_passed(&self) -> bool {
        let done = self.event.is_done();
        done.map_err(|error| *self.error.lock() = Some(error)) != Ok(false)
    }

    fn order(&self) -> Option<(u64, u64)> {
        self.event.order()
    }
}
