//! A queue of jobs that may block, run in order on a thread that exists only while there are any.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::mapping::has_room_for_threads;

/// How long the thread waits for another job before it ends.
const LINGER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Background {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    has_thread: bool,
    running_since: Option<Instant>,
    submitted: u64,
    finished: u64,
}

/// How long one call may wait for background jobs, however many there are.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TimeLimit {
    began: Instant,
    length: Duration,
}

impl TimeLimit {
    /// The limit for a call that wants memory.
    pub(crate) fn for_allocating() -> Self {
        let (began, length) = (Instant::now(), Duration::from_millis(100));
        Self { began, length }
    }

    /// The limit for a call that gives memory back.
    pub(crate) fn for_trimming() -> Self {
        let (began, length) = (Instant::now(), Duration::from_secs(1));
        Self { began, length }
    }
}

impl Background {
    /// Queues `job`. If no thread can be started, it runs here and now.
    pub(crate) fn run(&'static self, job: impl FnOnce() + Send + 'static) {
        self.push(self.queue.lock(), Box::new(job));
    }

    /// Starts `job` if no other is queued or running, and otherwise gives it back.
    pub(crate) fn run_if_idle<J: FnOnce() + Send + 'static>(&'static self, job: J) -> Option<J> {
        let queue = self.queue.lock();
        if queue.finished < queue.submitted {
            return Some(job);
        }
        self.push(queue, Box::new(job));
        None
    }

    /// Waits for the jobs queued so far, and says whether they ended within `limit`.
    ///
    /// A job that began before the call uses the limit up from then on, so a stalled stream delays
    /// only the first callers.
    pub(crate) fn settle(&self, limit: TimeLimit) -> bool {
        let mut queue = self.queue.lock();
        let goal = queue.submitted;
        while queue.finished < goal {
            let since = (queue.running_since).map_or(limit.began, |job| job.min(limit.began));
            let waited = self.changed.wait_until(&mut queue, since + limit.length);
            if waited.timed_out() {
                break;
            }
        }
        queue.finished >= goal
    }

    fn push(&'static self, mut queue: MutexGuard<'_, Queue>, job: Box<dyn FnOnce() + Send>) {
        queue.jobs.push_back(job);
        queue.submitted += 1;
        self.changed.notify_all();
        if std::mem::replace(&mut queue.has_thread, true) {
            return;
        }
        drop(queue);
        let thread = std::thread::Builder::new().name("hostpin-wait".into());
        if !has_room_for_threads(1) || thread.spawn(|| self.work(LINGER)).is_err() {
            self.work(Duration::ZERO);
        }
    }

    fn work(&self, linger: Duration) {
        let mut queue = self.queue.lock();
        loop {
            (self.changed).wait_while_for(&mut queue, |queue| queue.jobs.is_empty(), linger);
            let Some(job) = queue.jobs.pop_front() else {
                queue.has_thread = false;
                return;
            };
            queue.running_since = Some(Instant::now());
            // Jobs run the caller's destructors and wakers, whose panic must not end the queue.
            MutexGuard::unlocked(&mut queue, || {
                if catch_unwind(AssertUnwindSafe(job)).is_err() {
                    log::error!("a destructor or waker panicked on hostpin's background thread");
                }
            });
            queue.running_since = None;
            queue.finished += 1;
            self.changed.notify_all();
        }
    }
}
