//! What is given back when a request runs into a limit, and what is left alone.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hostpin::{Accelerator, AllocOptions, Backing, ErrorKind, PinOptions, Pool, PoolOptions};
use hostpin_testkit::{Status, wait_until};

use super::{KIB, MIB, simulated};

/// A pool with a reserve of 4 MiB, and another with three idle slabs of 2 MiB.
fn reserve_and_idle(gpu: Accelerator) -> [Pool; 2] {
    let [reserved, idle] = [(); 2].map(|()| gpu.new_pool(PoolOptions::default()).unwrap());
    reserved.reserve(4 * MIB).unwrap();
    drop([(); 3].map(|()| idle.alloc::<u8>(2 * MIB).unwrap()));
    assert_eq!(idle.stats().unwrap().slabs_pinned, 3);
    [reserved, idle]
}

fn released(pools: &[Pool; 2]) -> [u64; 2] {
    pools
        .each_ref()
        .map(|pool| pool.stats().unwrap().slabs_released)
}

#[test]
fn a_shortage_takes_only_what_is_lacking_and_reserves_last() {
    simulated("budget:12MiB,pin:require", |_, gpu| {
        let (pools, patient) = (
            reserve_and_idle(gpu),
            AllocOptions::default().wait(Duration::from_secs(60)),
        );
        let mut kept = Vec::new();
        for (mib, gone) in [(3, [0, 1]), (5, [0, 3]), (4, [1, 3])] {
            let pool = gpu.new_pool(PoolOptions::default()).unwrap();
            kept.push(pool.alloc_with::<u8>(mib * MIB, &patient).unwrap());
            assert_eq!(released(&pools), gone, "after {mib} MiB");
        }
    });
}

#[test]
fn a_request_that_nothing_could_make_room_for_takes_nothing() {
    simulated("budget:12MiB,pin:require", |_, gpu| {
        let (pools, options) = (reserve_and_idle(gpu), PinOptions::default());
        let _in_use = gpu.region(Backing::Anonymous(2 * MIB), &options).unwrap();
        for len in [11 * MIB, 1 << 40, 1 << 60] {
            assert!(gpu.alloc::<u8>(len).is_err());
            assert!(gpu.region(Backing::Anonymous(len), &options).is_err());
            assert!(gpu.pool().unwrap().reserve(len).is_err());
        }
        assert_eq!(released(&pools), [0, 0]);
    });
}

#[test]
fn a_failure_that_may_be_no_shortage_leaves_reserves_alone() {
    simulated("pin:require", |sim, gpu| {
        let (pools, options) = (reserve_and_idle(gpu), PinOptions::default());
        for (status, gone) in [
            (Status::NotPermitted, [0, 0]),
            (Status::InvalidValue, [0, 3]),
        ] {
            sim.fail("register", status);
            assert!(gpu.region(Backing::Anonymous(8 * MIB), &options).is_err());
            assert_eq!(released(&pools), gone, "after {status:?}");
            sim.clear_faults();
        }
    });
}

#[test]
fn one_threads_impossible_requests_fail_no_other_threads_small_ones() {
    simulated("", |_, gpu| {
        let (stop, asked) = (AtomicBool::new(false), AtomicBool::new(false));
        let refusals = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(Ordering::Relaxed) {
                    assert_eq!(
                        gpu.alloc::<u8>(1 << 44).unwrap_err().kind(),
                        ErrorKind::OutOfMemory
                    );
                    asked.store(true, Ordering::Relaxed);
                }
            });
            wait_until("the first refusal", || asked.load(Ordering::Relaxed));
            let small = |_: &_| {
                gpu.region(Backing::Anonymous(64 * KIB), &PinOptions::default())
                    .is_err()
            };
            let refusals = (0..1000).filter(small).count();
            stop.store(true, Ordering::Relaxed);
            refusals
        });
        assert_eq!(refusals, 0);
    });
}

#[test]
fn a_block_waits_for_the_slab_that_has_taken_all_of_its_pools_cap() {
    simulated("pin:require", |sim, gpu| {
        let pool = gpu.new_pool(PoolOptions::default().max_pinned(256 << 10));
        let pool = pool.unwrap();
        sim.delay("register", Duration::from_millis(50));
        std::thread::scope(|scope| {
            let threads = [(); 2].map(|()| scope.spawn(|| pool.alloc::<u8>(4 * KIB)));
            drop(threads.map(|thread| thread.join().unwrap().unwrap()));
        });
    });
}
