//! A queue of jobs that may block, run in order on a thread that exists only while there are any.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::mapping::has_room_for_threads;
use crate::base::{Error, ErrorKind, Result};

/// How long the thread waits for another job before it ends.
const LINGER: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(20);

#[derive(Default, Clone)]
pub(crate) struct Background(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    has_thread: bool,
    /// The thread that is running a job, and since when.
    running: Option<(ThreadId, Instant)>,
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
    pub(crate) fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.push(self.0.queue.lock(), Box::new(job));
    }

    /// Starts `job` if no other is queued or running, and otherwise gives it back.
    pub(crate) fn run_if_idle<J: FnOnce() + Send + 'static>(&self, job: J) -> Option<J> {
        let queue = self.0.queue.lock();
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
        let mut queue = self.0.queue.lock();
        let goal = queue.submitted;
        while queue.finished < goal {
            let since = (queue.running).map_or(limit.began, |(_, job)| job.min(limit.began));
            let waited = self.0.changed.wait_until(&mut queue, since + limit.length);
            if waited.timed_out() {
                break;
            }
        }
        queue.finished >= goal
    }

    /// Whether no job is queued or running.
    pub(crate) fn is_idle(&self) -> bool {
        let queue = self.0.queue.lock();
        queue.finished == queue.submitted
    }

    /// Waits until it is idle. `tick` is called now and then, and may fail.
    pub(crate) fn finish(&self, mut tick: impl FnMut() -> Result<()>) -> Result<()> {
        let mut queue = self.0.queue.lock();
        while queue.finished < queue.submitted {
            if (queue.running).is_some_and(|(thread, _)| thread == std::thread::current().id()) {
                let message = "a callback cannot wait for the work that called it";
                return Err(Error::new(ErrorKind::InUse, message));
            }
            if self.0.changed.wait_for(&mut queue, TICK).timed_out() {
                MutexGuard::unlocked(&mut queue, &mut tick)?;
            }
        }
        Ok(())
    }

    fn push(&self, mut queue: MutexGuard<'_, Queue>, job: Box<dyn FnOnce() + Send>) {
        queue.jobs.push_back(job);
        queue.submitted += 1;
        self.0.changed.notify_all();
        if std::mem::replace(&mut queue.has_thread, true) {
            return;
        }
        drop(queue);
        let thread = std::thread::Builder::new().name("hostpin-wait".into());
        let this = self.clone();
        if !has_room_for_threads(1) || thread.spawn(move || this.work(LINGER)).is_err() {
            self.work(Duration::ZERO);
        }
    }

    fn work(&self, linger: Duration) {
        let mut queue = self.0.queue.lock();
        loop {
            (self.0.changed).wait_while_for(&mut queue, |queue| queue.jobs.is_empty(), linger);
            let Some(job) = queue.jobs.pop_front() else {
                queue.has_thread = false;
                return;
            };
            queue.running = Some((std::thread::current().id(), Instant::now()));
            // Jobs run the caller's destructors and wakers, whose panic must not end the queue.
            MutexGuard::unlocked(&mut queue, || {
                if catch_unwind(AssertUnwindSafe(job)).is_err() {
                    log::error!("a destructor or waker panicked on hostpin's background thread");
                }
            });
            queue.running = None;
            queue.finished += 1;
            self.0.changed.notify_all();
        }
    }
}
