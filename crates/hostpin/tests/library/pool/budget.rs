//! The cap on pinned bytes, and what happens past it.

use std::fs;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use hostpin::{Accelerator, AllocOptions, ErrorKind, PinState, Policy, PoolOptions, Reason, Tag};
use hostpin_testkit::{Isolated, Status, Vendor, page_size, vm_locked, wait_until};

use super::{Gate, KIB, MIB, figures, pinned, simulated};

fn in_fixture(name: &str) -> String {
    format!(
        "ledger:off,sysroot:\"{}/tests/fixtures/{name}\"",
        env!("CARGO_MANIFEST_DIR")
    )
}

/// Idle slabs are unregistered on another thread, which a loaded machine may keep waiting.
fn patient() -> AllocOptions {
    AllocOptions::default().wait(Duration::from_secs(60))
}

#[test]
fn one_cap_covers_every_pool_and_memory_registered_in_place() {
    simulated("budget:8MiB,pin:require", |sim, gpu| {
        let other = gpu.new_pool(PoolOptions::default()).unwrap();
        let weights = AllocOptions::default().tag(Tag::new("weights").unwrap());
        let _pooled = (
            gpu.alloc_with::<u8>(3 * MIB, &weights).unwrap(),
            other.alloc::<u8>(2 * MIB).unwrap(),
        );
        let in_place = gpu.register(vec![1_u8; 2 * MIB]).unwrap();

        let error = gpu.alloc::<u8>(2 * MIB).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OverBudget);
        for words in [
            "cannot pin 2.0 MiB",
            "the budget is 8.0 MiB",
            "weights 3.0 MiB",
        ] {
            assert!(error.to_string().contains(words), "{error}");
        }
        let refused = gpu.register(vec![1_u8; 2 * MIB]).unwrap_err();
        assert_eq!(hostpin::Error::from(refused).kind(), ErrorKind::OverBudget);

        in_place.into_inner().unwrap();
        let _rest = gpu.alloc::<u8>(3 * MIB).unwrap();
        assert_eq!(sim.registered_bytes(), 8 * MIB);
        assert_eq!(hostpin::stats().unwrap().budget.pinned.peak, 8 * MIB as u64);
    });
}

#[test]
fn racing_threads_never_pass_the_cap() {
    simulated("budget:3MiB", |_, gpu| {
        let work = |id: usize| {
            let mut kept = std::collections::VecDeque::new();
            for round in 0..60 {
                kept.push_back(gpu.alloc::<u8>(1 + (id + round) * 77_777 % MIB).unwrap());
                kept.drain(..kept.len().saturating_sub(4));
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|id| drop(scope.spawn(move || work(id)))));
        let stats = hostpin::stats().unwrap();
        assert!(stats.drivers["cuda"].registered.peak <= 3 * MIB as u64);
        assert!(stats.pageable[&Reason::Budget].count > 0);
    });
}

#[test]
fn a_slab_shrinks_to_the_last_page_of_the_budget() {
    simulated(
        &format!("budget:{},pin:require", MIB + page_size()),
        |_, gpu| {
            let _large = gpu.alloc::<u8>(MIB).unwrap();
            let _small: Vec<_> = (0..page_size() / KIB)
                .map(|_| gpu.alloc::<u8>(KIB).unwrap())
                .collect();
            assert_eq!(
                gpu.alloc::<u8>(1).unwrap_err().kind(),
                ErrorKind::OverBudget
            );
        },
    );
}

#[test]
fn another_pools_idle_memory_makes_way() {
    simulated("budget:4MiB,pin:require", |_, gpu| {
        let other = gpu.new_pool(PoolOptions::default()).unwrap();
        drop(other.alloc::<u8>(3 * MIB).unwrap());
        let _wanted = gpu.alloc_with::<u8>(4 * MIB, &patient()).unwrap();
        wait_until("it is unmapped", || {
            other.stats().unwrap().held.current == 0
        });
    });
}

#[test]
fn a_pageable_fallback_is_counted_and_does_not_linger() {
    for len in [100, MIB] {
        simulated("budget:2MiB", |_, gpu| {
            let all = gpu.alloc::<u8>(2 * MIB).unwrap();
            let fallback = gpu.alloc::<u8>(len).unwrap();
            assert_eq!(fallback.state(), PinState::Pageable(Reason::Budget));
            assert_eq!(
                fallback.why_pageable().unwrap().kind(),
                ErrorKind::OverBudget
            );
            let counted = hostpin::stats().unwrap().pageable[&Reason::Budget];
            assert!(counted.count == 1 && counted.bytes.current >= len as u64);
            let strict = AllocOptions::default().policy(Policy::Require);
            assert!(gpu.alloc_with::<u8>(len, &strict).is_err());

            drop((all, fallback));
            assert_eq!(figures(gpu).pageable.current, 0);
            assert_eq!(gpu.alloc::<u8>(len).unwrap().state(), PinState::Registered);
        });
    }
}

#[test]
fn pinning_resumes_when_the_driver_recovers() {
    simulated("", |sim, gpu| {
        sim.fail("register", Status::OutOfMemory);
        assert_eq!(
            gpu.alloc::<u8>(KIB).unwrap().state(),
            PinState::Pageable(Reason::Driver)
        );
        assert_eq!((pinned(), figures(gpu).held.current), (0, 0));
        sim.clear_faults();
        assert_eq!(gpu.alloc::<u8>(KIB).unwrap().state(), PinState::Registered);
    });
}

#[test]
fn a_caller_may_wait_for_memory_in_flight() {
    simulated("budget:2MiB,pin:require", |_, gpu| {
        let gate = Gate::default();
        gpu.alloc::<u8>(2 * MIB).unwrap().keep_until(gate.clone());
        let (limit, started) = (Duration::from_millis(30), Instant::now());
        let error = gpu
            .alloc_with::<u8>(MIB, &AllocOptions::default().wait(limit))
            .unwrap_err();
        assert!(error.kind() == ErrorKind::OverBudget && started.elapsed() >= limit);

        gate.polls.store(0, Ordering::Relaxed);
        let waiter = std::thread::spawn(move || gpu.alloc_with::<u8>(MIB, &patient()));
        wait_until("it waits", || gate.polls.load(Ordering::Relaxed) > 20);
        assert!(!waiter.is_finished());
        gate.open();
        assert_eq!(
            waiter.join().unwrap().unwrap().state(),
            PinState::Registered
        );
    });
}

#[test]
fn nobody_waits_for_what_can_never_fit() {
    simulated("budget:2MiB,pin:require", |_, gpu| {
        let for_ever = AllocOptions::default().wait(Duration::MAX);
        assert_eq!(
            gpu.alloc_with::<u8>(3 * MIB, &for_ever).unwrap_err().kind(),
            ErrorKind::OverBudget
        );
    });
}

#[test]
fn the_default_is_a_share_of_the_tightest_cgroup_divided_among_the_ranks() {
    let settings = format!("pin:require,{}", in_fixture("cgroup-v2"));
    let process = Isolated::new()
        .simulator(Vendor::Cuda)
        .env("HOSTPIN_CONF", settings);
    process.env("LOCAL_WORLD_SIZE", "128").run(|| {
        let (gpu, budget) = (
            Accelerator::open("cuda").unwrap(),
            hostpin::stats().unwrap().budget,
        );
        // The pod may have 512 MiB.
        assert_eq!(
            (budget.ranks, budget.limit_bytes.div_ceil(KIB as u64)),
            (128, 3 << 10)
        );
        let _within = gpu.alloc::<u8>(2 * MIB).unwrap();
        let error = gpu.alloc::<u8>(2 * MIB).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OverBudget);
        assert!(error.to_string().contains("128 ranks"), "{error}");
    });
}

#[test]
fn memory_that_the_machine_lacks_is_an_error_even_as_a_fallback() {
    simulated("", |sim, gpu| {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("proc")).unwrap();
        let set_available = |kib: usize| {
            let text = format!("MemTotal: 1048576 kB\nMemFree: {kib} kB\nMemAvailable: {kib} kB\n");
            fs::write(root.path().join("proc/meminfo"), text).unwrap();
        };
        set_available(4096);
        let mut config = hostpin::config().unwrap();
        config.sysroot = Some(root.path().to_owned());
        hostpin::configure(config).unwrap();

        let _first = gpu
            .alloc_with::<u8>(
                MIB,
                &AllocOptions::default().tag(Tag::new("first").unwrap()),
            )
            .unwrap();
        for policy in [Policy::Prefer, Policy::Never] {
            let error = gpu
                .alloc_with::<u8>(5 * MIB, &AllocOptions::default().policy(policy))
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            assert!(error.to_string().contains("first 1.0 MiB"), "{error}");
        }
        assert_eq!(sim.calls("register"), 1);
        set_available(8192);
        assert_eq!(
            gpu.alloc::<u8>(5 * MIB).unwrap().state(),
            PinState::Registered
        );
    });
}

#[test]
fn the_memlock_limit_is_used_to_the_full_and_then_named() {
    Isolated::new().memlock(2 * MIB).run(|| {
        let gpu = Accelerator::open("host").unwrap();
        let kept = [MIB, MIB].map(|len| gpu.alloc::<u8>(len).unwrap());
        assert!(kept.iter().all(|buffer| buffer.state() == PinState::Locked));
        let fallback = gpu.alloc::<u8>(MIB).unwrap();
        assert_eq!(
            (fallback.state(), vm_locked()),
            (PinState::Pageable(Reason::Memlock), 2 * MIB)
        );
        assert!(
            fallback
                .why_pageable()
                .unwrap()
                .to_string()
                .contains("ulimit -l")
        );
        drop(kept);
        assert_eq!(gpu.alloc::<u8>(2 * MIB).unwrap().state(), PinState::Locked);
    });
}
