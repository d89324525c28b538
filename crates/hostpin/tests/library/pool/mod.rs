//! The pool, its fences, the budget and the statistics.

mod blocks;
mod budget;
mod caps;
mod fences;
mod model;
mod over_regions;
mod reclaiming;
mod shortages;
mod stalls;
mod vendor_slabs;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use hostpin::{Accelerator, Fence, Pool, PoolStats};
use hostpin_testkit::{Isolated, Sim, Vendor};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Runs `body` on the CUDA simulator, whose pinning no `RLIMIT_MEMLOCK` binds, with these settings.
#[track_caller]
fn simulated(settings: &str, body: impl FnOnce(Sim, Accelerator)) {
    let process = Isolated::new()
        .simulator(Vendor::Cuda)
        .env("HOSTPIN_CONF", settings);
    process.run(|| body(Sim::load(Vendor::Cuda), Accelerator::open("cuda").unwrap()));
}

fn figures(gpu: Accelerator) -> PoolStats {
    gpu.pool().and_then(Pool::stats).unwrap()
}

fn pinned() -> usize {
    hostpin::stats().unwrap().budget.pinned.current as usize
}

/// A fence that passes when it is told to, and counts how often it was asked.
#[derive(Clone, Default)]
struct Gate {
    open: Arc<AtomicBool>,
    polls: Arc<AtomicUsize>,
    order: Option<(u64, u64)>,
}

impl Gate {
    fn open(&self) {
        self.open.store(true, Ordering::Release);
    }

    fn is_open(&self) -> bool {
        self.open.load(Ordering::Acquire)
    }
}

impl Fence for Gate {
    fn has_passed(&self) -> bool {
        self.polls.fetch_add(1, Ordering::Relaxed);
        self.is_open()
    }

    fn order(&self) -> Option<(u64, u64)> {
        self.order
    }
}
