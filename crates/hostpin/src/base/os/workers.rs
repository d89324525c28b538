//! The thread pool that faults pages in and fills staging buffers.
//!
//! The calling thread always works too, and never waits for a helper that has not begun. So a
//! small job is not stuck behind a large one, and a process that can start no thread still works.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

type Job = &'static (dyn Fn() + Sync);

/// Holds the job while helpers may join it. They hold the read lock while they work.
struct JobSlot(Arc<RwLock<Option<Job>>>);

impl Drop for JobSlot {
    fn drop(&mut self) {
        *self.0.write() = None;
    }
}

/// Runs `lead` on this thread, and meanwhile `help` on up to `helpers` others. It returns when no
/// helper is running, so `help` must come to an end by itself.
pub(crate) fn run<R>(helpers: usize, help: &(dyn Fn() + Sync), lead: impl FnOnce() -> R) -> R {
    let Some(pool) = (helpers > 0).then(|| pool(helpers)).flatten() else {
        return lead();
    };
    // SAFETY: helpers reach the job only under the read lock, and the slot's destructor takes it
    // away under the write lock before this function returns or unwinds.
    let job = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), Job>(help) };
    let slot = JobSlot(Arc::new(RwLock::new(Some(job))));
    let leads_core = this_core();
    for _ in 0..helpers {
        let open = Arc::clone(&slot.0);
        pool.spawn(move || {
            if let Some(guard) = open.try_read()
                && let Some(job) = *guard
            {
                leave_core(leads_core);
                job();
            }
        });
    }
    lead()
}

/// Has `helpers` threads started, without waiting for them.
pub(super) fn start(helpers: usize) {
    (helpers > 0).then(|| pool(helpers));
}

/// Some kernels wake a thread on its waker's core and leave it there for longer than the job takes.
fn leave_core(core: usize) {
    if this_core() != core || core >= CpuSet::MAX_CPU {
        return;
    }
    if let Ok(allowed) = sched_getaffinity(None) {
        let mut others = allowed;
        others.unset(core);
        if sched_setaffinity(None, &others).is_ok() {
            let _ = sched_setaffinity(None, &allowed);
        }
    }
}

/// Unknown is `usize::MAX`.
fn this_core() -> usize {
    // SAFETY: the call takes no argument and changes nothing.
    unsafe { libc::sched_getcpu() as usize }
}

fn pool(threads: usize) -> Option<Arc<ThreadPool>> {
    static POOL: Mutex<Option<Arc<ThreadPool>>> = Mutex::new(None);
    let mut pool = POOL.lock();
    if pool
        .as_ref()
        .is_none_or(|pool| pool.current_num_threads() < threads)
        && super::mapping::has_room_for_threads(threads)
    {
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        let larger = builder
            .thread_name(|index| format!("hostpin-{index}"))
            .build();
        *pool = larger.ok().map(Arc::new).or(pool.take());
    }
    pool.clone()
}
