//! A queue of jobs that may block, run in order on a thread that exists only while there are any.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::base::process::lock;

/// How long the thread waits for another job before it ends.
const LINGER: Duration = Duration::from_millis(100);

#[derive(Default)]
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
    running_since: Option<Instant>,
    submitted: u64,
    finished: u64,
}

impl Background {
    /// Queues `job`. If no thread can be started, it runs here and now.
    pub(crate) fn run(&self, job: impl FnOnce() + Send + 'static) {
        let mut queue = lock(&self.0.queue);
        queue.jobs.push_back(Box::new(job));
        queue.submitted += 1;
        self.0.changed.notify_all();
        if std::mem::replace(&mut queue.has_thread, true) {
            return;
        }
        drop(queue);
        let shared = Arc::clone(&self.0);
        let thread = std::thread::Builder::new().name("hostpin-wait".into());
        if thread.spawn(move || shared.work(LINGER)).is_err() {
            self.0.work(Duration::ZERO);
        }
    }

    /// Waits for the jobs queued so far, but not for one that has run for longer than `patience`.
    pub(crate) fn settle(&self, patience: Duration) {
        let mut queue = lock(&self.0.queue);
        let goal = queue.submitted;
        while queue.finished < goal {
            let spent = queue
                .running_since
                .map_or(Duration::ZERO, |since| since.elapsed());
            let Some(left) = patience.checked_sub(spent) else {
                return;
            };
            queue = self
                .0
                .changed
                .wait_timeout(queue, left)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }
}

impl Shared {
    fn work(&self, linger: Duration) {
        let mut queue = lock(&self.queue);
        loop {
            let waited = self
                .changed
                .wait_timeout_while(queue, linger, |queue| queue.jobs.is_empty());
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
            let Some(job) = queue.jobs.pop_front() else {
                queue.has_thread = false;
                return;
            };
            queue.running_since = Some(Instant::now());
            drop(queue);
            // Jobs run the caller's destructors and wakers, whose panic must not end the queue.
            if catch_unwind(AssertUnwindSafe(job)).is_err() {
                log::error!("a destructor or waker panicked on hostpin's background thread");
            }
            queue = lock(&self.queue);
            queue.running_since = None;
            queue.finished += 1;
            self.changed.notify_all();
        }
    }
}
