//! The pool's latch, thread cache and list of fences under loom, which explores their interleavings.
//! They are hostpin's own files. The small modules here stand for what those files import.

#![allow(dead_code, reason = "only hostpin uses all of its files")]

#[path = "../../../crates/hostpin/src/pool/cache.rs"]
mod cache;
#[path = "../../../crates/hostpin/src/pool/class.rs"]
mod class;
#[path = "../../../crates/hostpin/src/pool/latch.rs"]
mod latch;
#[path = "../../../crates/hostpin/src/pool/ledger.rs"]
mod ledger;
#[path = "../../../crates/hostpin/src/lifetime/waitlist.rs"]
mod waitlist;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use block::Block;
use cache::Cache;
use class::Size;
use latch::Latch;
use ledger::Ledger;
use loom::thread;
use sync::{AtomicBool, AtomicUsize, Mutex, UnsafeCell};
use waitlist::Waitlist;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::{AtomicBool, AtomicUsize};

    pub fn back_off(_: u32) {
        loom::thread::yield_now();
    }
}

mod process {
    pub fn is_running() -> bool {
        true
    }

    pub fn lock<T>(mutex: &loom::sync::Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}

mod block {
    pub struct Block {
        pub start: usize,
        pub capacity: usize,
        pub requested: usize,
        pub tag: crate::Tag,
        pub serial: u64,
        pub cut: bool,
    }

    pub type Place = usize;

    impl Block {
        pub fn place(&self) -> Option<Place> {
            Some(self.start)
        }
    }
}

#[derive(Clone, Copy)]
struct Tag;

impl Tag {
    fn index(self) -> usize {
        0
    }
}

struct Gauge {
    current: u64,
    peak: u64,
}

trait Fence: Send + Sync {
    fn has_passed(&self) -> bool;
    fn order(&self) -> Option<(u64, u64)>;
}

type Fences = Vec<Arc<dyn Fence>>;

#[test]
fn the_latch_admits_one_thread_and_shows_it_the_last_ones_writes() {
    loom::model(|| {
        let latch = Arc::new(Latch::<usize>::default());
        let drainer = thread::spawn({
            let latch = Arc::clone(&latch);
            move || latch.with(|count| *count += 1)
        });
        let entered =
            (0..2).filter(|_| latch.try_with(|count| count.map(|count| *count += 1).is_some()));
        let entered = entered.count();
        drainer.join().unwrap();
        latch.with(|count| assert_eq!(*count, entered + 1));
    });
}

/// What a pool's lock guards, as far as a cache is concerned.
#[derive(Default)]
struct Central {
    ledger: Ledger,
    free: Vec<usize>,
}

impl Central {
    fn drain(&mut self, cache: &Cache, size: Size, seal: bool) {
        cache.0.with(|contents| {
            self.ledger.fold(&mut contents.changes);
            contents.sealed = seal;
            contents.drain(size, |block| self.free.push(block.start));
        });
    }
}

/// A thread frees a block, allocates and frees again, while another drains its cache.
fn race_with_a_drain(len: usize, closing: bool) {
    loom::model(move || {
        let (cache, central) = (Arc::<Cache>::default(), Arc::<Mutex<Central>>::default());
        central.lock().unwrap().ledger.allocated(len, len, Tag);
        let drainer = thread::spawn({
            let (cache, central) = (Arc::clone(&cache), Arc::clone(&central));
            move || {
                central
                    .lock()
                    .unwrap()
                    .drain(&cache, Size::of(len), closing)
            }
        });
        let free = |block: Box<Block>| {
            let refused = cache.0.try_with(|contents| match contents {
                Some(contents) => contents.put(block),
                None => Some(block),
            });
            if let Some(block) = refused {
                let mut central = central.lock().unwrap();
                central.ledger.freed(block.requested, len, Tag);
                central.free.push(block.start);
            }
        };
        free(Box::new(Block {
            start: 4096,
            capacity: len,
            requested: len,
            tag: Tag,
            serial: 0,
            cut: false,
        }));
        let again = cache.0.try_with(|contents| contents?.take(len - 1, 1, Tag));
        let allocations = 1 + u64::from(again.is_some());
        if let Some(block) = again {
            assert!(central.lock().unwrap().free.is_empty(), "it has two owners");
            free(block);
        }
        drainer.join().unwrap();

        let mut central = central.lock().unwrap();
        assert!(
            !closing || central.free == [4096],
            "a closed pool's cache kept a block"
        );
        central.drain(&cache, Size::of(len), closing);
        assert_eq!(central.free, [4096]);
        let ledger = &central.ledger;
        assert_eq!(
            (ledger.allocations, ledger.frees, ledger.occupied),
            (allocations, allocations, 0)
        );
        assert_eq!(ledger.requested.gauge().peak, len as u64);
    });
}

#[test]
fn a_drained_block_has_one_owner_and_is_counted_once() {
    race_with_a_drain(1024, false);
    race_with_a_drain(1 << 20, false);
}

#[test]
fn a_cache_keeps_nothing_once_its_pool_has_closed() {
    race_with_a_drain(1024, true);
}

#[test]
fn the_rest_of_a_cut_block_is_either_rejoined_or_drained() {
    const WHOLE: usize = 4 << 20;
    loom::model(|| {
        let cache = Arc::<Cache>::default();
        let mut part = None;
        cache.0.with(|contents| {
            let mut block = Box::new(Block {
                start: 4096,
                capacity: WHOLE,
                requested: WHOLE,
                tag: Tag,
                serial: 0,
                cut: false,
            });
            for len in [WHOLE; 20].into_iter().chain([WHOLE / 4]) {
                assert!(contents.put(block).is_none());
                block = contents.take(len, 1, Tag).unwrap();
            }
            part = Some(block);
        });
        let drainer = thread::spawn({
            let cache = Arc::clone(&cache);
            move || {
                let mut kept = None;
                cache
                    .0
                    .with(|contents| kept = contents.cut.take().map(|cut| cut.kept));
                kept
            }
        });
        cache
            .0
            .with(|contents| part = contents.put(part.take().unwrap()));
        assert_eq!(
            drainer.join().unwrap(),
            part.as_ref().map(|block| block.capacity)
        );
        cache
            .0
            .with(|contents| assert_eq!(contents.take(WHOLE, 1, Tag).is_some(), part.is_none()));
    });
}

/// The end of a copy that writes to `memory`.
struct Copy {
    memory: UnsafeCell<u8>,
    done: AtomicBool,
    order: Option<(u64, u64)>,
}

// SAFETY: loom checks each access to `memory`, and fails the test on a race.
unsafe impl Sync for Copy {}

impl Copy {
    fn new(order: Option<(u64, u64)>) -> Arc<Self> {
        Arc::new(Self {
            memory: UnsafeCell::new(0),
            done: AtomicBool::new(false),
            order,
        })
    }

    fn finish(&self) {
        self.memory.with_mut(|_| ());
        self.done.store(true, Release);
    }
}

impl Fence for Copy {
    fn has_passed(&self) -> bool {
        self.done.load(Acquire)
    }

    fn order(&self) -> Option<(u64, u64)> {
        self.order
    }
}

/// Queues a job that reuses the memory of `copies`, and returns how often it has run.
fn wait_for(list: &Waitlist, copies: &[&Arc<Copy>]) -> Arc<AtomicUsize> {
    let copies: Vec<_> = copies.iter().copied().cloned().collect();
    let fences = copies
        .iter()
        .map(|copy| Arc::clone(copy) as Arc<dyn Fence>)
        .collect();
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&runs);
    let reuse = move || {
        for copy in copies {
            assert!(copy.has_passed());
            copy.memory.with_mut(|_| ());
        }
        counted.fetch_add(1, Relaxed);
    };
    list.add(fences, Box::new(reuse));
    runs
}

fn sweep_elsewhere(list: &Arc<Waitlist>, patience: usize) -> thread::JoinHandle<bool> {
    let list = Arc::clone(list);
    thread::spawn(move || list.sweep(patience))
}

#[test]
fn racing_sweeps_run_a_job_once_and_only_after_all_its_fences() {
    let mut model = loom::model::Builder::new();
    // Without a bound it takes most of a minute.
    model.preemption_bound = Some(3);
    model.check(|| {
        let list = Arc::<Waitlist>::default();
        let (first, second) = (Copy::new(Some((1, 0))), Copy::new(None));
        let runs = wait_for(&list, &[&first, &second]);
        second.finish();
        let sweeper = sweep_elsewhere(&list, usize::MAX);
        list.sweep(1);
        first.finish();
        list.sweep(usize::MAX);
        sweeper.join().unwrap();
        list.sweep(usize::MAX);
        assert_eq!(runs.load(Relaxed), 1);
    });
}

#[test]
fn a_job_added_during_a_sweep_is_not_lost_behind_a_stalled_stream() {
    loom::model(|| {
        let list = Arc::<Waitlist>::default();
        let (stalled, quick) = (Copy::new(Some((1, 0))), Copy::new(Some((2, 0))));
        let delayed = wait_for(&list, &[&stalled]);
        let sweeper = sweep_elsewhere(&list, 1);
        let runs = wait_for(&list, &[&quick]);
        quick.finish();
        list.sweep(1);
        sweeper.join().unwrap();
        assert_eq!((runs.load(Relaxed), delayed.load(Relaxed)), (1, 0));
        stalled.finish();
        list.sweep(1);
        assert_eq!(delayed.load(Relaxed), 1);
    });
}
