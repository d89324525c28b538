//! The real record, release path and pool, on the host driver, under every interleaving that loom
//! finds. `cargo xtask test loom` compiles the library with loom's locks, and runs these.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicUsize};
use loom::thread::{Builder, JoinHandle};

use crate::lifetime::fence;
use crate::{Accelerator, ErrorKind, Fence, PinOptions, Pool, PoolOptions, Region, bindings};

const PAGE: usize = 4096;

/// loom's own stacks are too small for real code.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// Runs `body` in each interleaving with up to two preemptions. Each run must leave nothing pinned.
fn explore(body: fn(Accelerator)) {
    // The budget and the address index are the process's, so the models take turns.
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let (_turn, gpu) = (TURN.lock(), Accelerator::open("host").unwrap());
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let run = move || {
            body(gpu);
            fence::sweep();
        };
        spawn(run).join().unwrap();
        assert_eq!(crate::pin::budget::stats().unwrap().pinned.current, 0);
    });
}

/// Stands for some memory. loom fails the model if two of its uses are not ordered.
#[derive(Clone)]
struct Memory(Arc<(UnsafeCell<()>, AtomicBool, AtomicUsize)>);

// SAFETY: loom checks each access to the cell, and fails the test on a race.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

/// Frees a [`Memory`] when it is dropped.
struct Owner(Memory);

impl Memory {
    #[expect(
        clippy::arc_with_non_send_sync,
        reason = "see the implementation of Send"
    )]
    fn new() -> Self {
        Self(Arc::new((
            UnsafeCell::new(()),
            AtomicBool::new(false),
            AtomicUsize::new(0),
        )))
    }

    /// Uses the memory one last time, as a copy does, and passes as a fence from then on.
    fn finish_copy(&self) {
        assert_eq!(self.frees(), 0, "it was freed under its copy");
        self.0.0.with(|_| ());
        self.0.1.store(true, Release);
    }

    fn frees(&self) -> usize {
        self.0.2.load(Relaxed)
    }
}

impl Fence for Memory {
    fn has_passed(&self) -> bool {
        self.0.1.load(Acquire)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.0.0.with_mut(|_| ());
        self.0.0.2.fetch_add(1, Relaxed);
    }
}

/// The address of two pages that are never freed.
fn pages() -> usize {
    static PAGES: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        let bytes = vec![1_u8; 3 * PAGE].leak();
        bytes.as_ptr().expose_provenance().next_multiple_of(PAGE)
    });
    *PAGES
}

fn lend(gpu: Accelerator, start: usize, len: usize, memory: &Memory) -> Region {
    let (start, owner) = (
        std::ptr::with_exposed_provenance_mut(start),
        Owner(memory.clone()),
    );
    // SAFETY: the pages are never freed, and nothing touches their bytes.
    unsafe { gpu.register_region(start, len, owner, &PinOptions::default()) }.unwrap()
}

#[test]
fn a_fence_by_address_either_keeps_a_region_that_is_being_dropped_or_finds_none() {
    explore(|gpu| {
        let memory = Memory::new();
        let region = lend(gpu, pages(), PAGE, &memory);
        let dropper = spawn(|| {
            drop(region);
            fence::sweep();
        });
        if bindings::keep_until(pages(), || memory.clone()) {
            memory.finish_copy();
        }
        dropper.join().unwrap();
        fence::sweep();
        assert_eq!(memory.frees(), 1);
    });
}

#[test]
fn a_registration_is_shared_or_made_anew_while_its_owner_goes() {
    explore(|gpu| {
        let [first, second] = [(); 2].map(|()| Memory::new());
        let outer = lend(gpu, pages(), 2 * PAGE, &first);
        let dropper = spawn(|| drop(outer));
        let inner = lend(gpu, pages(), PAGE, &second);
        dropper.join().unwrap();
        assert!(inner.state().is_pinned() && hostpin_testkit::vm_locked() >= PAGE);
        inner.close().unwrap();
        assert_eq!((first.frees(), second.frees()), (1, 1));
    });
}

#[test]
fn closing_a_region_fails_while_another_thread_holds_it() {
    explore(|gpu| {
        let memory = Memory::new();
        let (region, copied) = (lend(gpu, pages(), PAGE, &memory), memory.clone());
        let copier = spawn(move || {
            if bindings::keep_until(pages(), || copied.clone()) {
                copied.finish_copy();
            }
        });
        let closed = region.close();
        copier.join().unwrap();
        if let Err(failed) = closed {
            assert_eq!(failed.error().kind(), ErrorKind::InUse);
            failed.recover().unwrap().close().unwrap();
        }
        assert_eq!(memory.frees(), 1);
    });
}

#[test]
fn racing_sweeps_release_once_and_only_after_every_fence() {
    explore(|gpu| {
        let [memory, other] = [(); 2].map(|()| Memory::new());
        let region = lend(gpu, pages(), PAGE, &memory);
        region.keep_until(memory.clone());
        region.keep_until(other.clone());
        drop(region);
        other.finish_copy();
        let sweeper = spawn(fence::sweep);
        fence::sweep_briefly();
        memory.finish_copy();
        fence::sweep();
        sweeper.join().unwrap();
        fence::sweep();
        assert_eq!(memory.frees(), 1);
    });
}

fn assert_balanced(pool: &Pool, allocations: u64) {
    let stats = pool.stats().unwrap();
    assert_eq!((stats.allocations, stats.frees), (allocations, allocations));
    assert_eq!(
        (stats.requested.current, stats.awaiting_fences.current),
        (0, 0)
    );
    assert_eq!(stats.idle.current, stats.held.current);
}

/// One thread frees and allocates again, while another drains its cache and allocates.
fn race_with_a_drain(gpu: Accelerator, warm_up: &[usize], len: usize) {
    let pool = gpu.new_pool(PoolOptions::default()).unwrap();
    warm_up
        .iter()
        .for_each(|&len| drop(pool.alloc::<u8>(len).unwrap()));
    let (first, other) = (pool.alloc::<u8>(len).unwrap(), pool.clone());
    let drainer = spawn(move || {
        other.trim().unwrap();
        other.alloc::<u8>(len).unwrap()
    });
    drop(first);
    let (ours, theirs) = (pool.alloc::<u8>(len).unwrap(), drainer.join().unwrap());
    assert!(
        ours.as_raw().addr().abs_diff(theirs.as_raw().addr()) >= len,
        "they overlap"
    );
    drop((ours, theirs));
    assert_balanced(&pool, warm_up.len() as u64 + 3);
}

#[test]
fn a_small_block_that_is_drained_has_one_owner_and_is_counted_once() {
    explore(|gpu| race_with_a_drain(gpu, &[], 1024));
}

#[test]
fn the_rest_of_a_cut_block_is_either_rejoined_or_drained() {
    explore(|gpu| race_with_a_drain(gpu, &[160 << 10; 10], 72 << 10));
}

#[test]
fn a_cache_keeps_nothing_once_its_pool_has_closed() {
    explore(|gpu| {
        let pool = gpu.new_pool(PoolOptions::default()).unwrap();
        let block = pool.alloc::<u8>(1024).unwrap();
        let closer = spawn(|| drop(pool));
        drop(block);
        closer.join().unwrap();
        assert_eq!(crate::pin::budget::stats().unwrap().pinned.current, 0);
    });
}

#[test]
fn a_block_that_is_fenced_by_address_while_it_is_freed_is_not_handed_out() {
    explore(|gpu| {
        let (pool, memory) = (gpu.new_pool(PoolOptions::default()).unwrap(), Memory::new());
        let start = bindings::into_address(pool.alloc(1024).unwrap(), 1024).addr();
        let fence = memory.clone();
        let fencer = spawn(move || bindings::keep_until(start, || fence));
        assert!(bindings::free(start));
        let next = pool.alloc::<u8>(1024).unwrap();
        assert!(!fencer.join().unwrap() || next.as_raw().addr() != start);
        memory.finish_copy();
        drop(next);
        assert_balanced(&pool, 2);
    });
}
