//! Sizes, alignment, contents, reuse, tags and separate pools.

use hostpin::{AllocOptions, ErrorKind, PinState, Policy, PoolOptions, Reason, Tag};

use super::{KIB, MIB, figures, pinned, simulated};

#[test]
fn any_alignment_is_met_pinned_or_not() {
    for settings in ["", "vendor_alloc:true", "pin:never"] {
        simulated(settings, |_, gpu| {
            let mut kept = Vec::new();
            for len in [1, 5000, 64 * KIB, 64 * KIB + 1, MIB + 3] {
                for align in (0..23).step_by(2).map(|shift| 1 << shift) {
                    // What the thread's cache has of this size may be aligned less.
                    drop(gpu.alloc::<u8>(len).unwrap());
                    let mut buffer = gpu
                        .alloc_with::<u8>(len, &AllocOptions::default().align(align))
                        .unwrap();
                    assert!(
                        buffer.as_ptr().addr().is_multiple_of(align.max(64)),
                        "{len} at {align}"
                    );
                    assert_eq!(buffer.state().is_pinned(), settings != "pin:never");
                    buffer[len - 1] = 1;
                    kept.push(buffer);
                }
            }
        });
    }
}

#[test]
fn a_zeroed_block_holds_zeros_whoever_had_it_before() {
    for settings in ["", "vendor_alloc:true", "pin:never"] {
        simulated(settings, |_, gpu| {
            for len in [3 * MIB, 3 * MIB, MIB, 100, 100, 90, 4000] {
                let mut buffer = gpu
                    .alloc_with::<u8>(len, &AllocOptions::default().zeroed(true))
                    .unwrap();
                assert!(buffer[..] == vec![0; len]);
                buffer.fill(0xa5);
            }
        });
    }
}

#[test]
fn an_empty_buffer_costs_nothing() {
    simulated("", |sim, gpu| {
        let empty = gpu.alloc::<f64>(0).unwrap();
        assert!(empty.is_empty() && empty.as_ptr().is_aligned());
        assert_eq!(empty.state(), PinState::Pageable(Reason::Empty));
        assert_eq!(gpu.alloc::<()>(7).unwrap().len(), 7);
        assert_eq!((sim.calls("register"), figures(gpu).held.peak), (0, 0));
    });
}

#[test]
fn an_absurd_request_is_an_error_that_disturbs_nothing() {
    simulated("", |_, gpu| {
        let _kept = gpu.alloc::<u8>(MIB).unwrap();
        let kind = |len, align| {
            let options = AllocOptions::default().align(align);
            gpu.alloc_with::<u8>(len, &options).unwrap_err().kind()
        };
        for (len, align) in [
            (usize::MAX, 1),
            (isize::MAX as usize, 1),
            (1, 0),
            (1, 48),
            (1, 1 << 63),
        ] {
            assert_eq!(
                kind(len, align),
                ErrorKind::InvalidInput,
                "{len} at {align}"
            );
        }
        assert_eq!(kind(1 << 60, 1), ErrorKind::OutOfMemory);
        assert_eq!(kind(1 << 44, 1), ErrorKind::OutOfMemory);
        assert_eq!(
            gpu.alloc::<u64>(usize::MAX / 4).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        let stats = figures(gpu);
        assert_eq!(
            (stats.allocations, stats.held.peak, pinned()),
            (1, MIB as u64, MIB)
        );
    });
}

#[test]
fn a_freed_block_is_split_and_merged_with_no_driver_call() {
    simulated("", |sim, gpu| {
        let start = gpu.alloc::<u8>(32 * MIB).unwrap().as_ptr();
        let mut parts: Vec<_> = (0..8).map(|_| gpu.alloc::<u8>(4 * MIB).unwrap()).collect();
        parts.sort_by_key(|part| part.as_ptr().addr() / (4 * MIB) % 3);
        drop(parts);
        assert_eq!(gpu.alloc::<u8>(32 * MIB).unwrap().as_ptr(), start);
        assert_eq!(sim.calls("register"), 1);
    });
}

#[test]
fn a_repeating_step_makes_no_driver_call_once_warm() {
    simulated("", |sim, gpu| {
        let layer = [300, 300, 2400, 1, 300, 1200, 900, 12].map(|kib| kib * KIB + 24);
        let step = |backward: bool| {
            let sizes = layer.repeat(10);
            let mut saved: Vec<_> = sizes
                .iter()
                .map(|&len| gpu.alloc::<u8>(len).unwrap())
                .collect();
            if backward {
                saved.reverse();
            }
        };
        step(true);
        let warm = sim.calls("register");
        [true, false, false, true].into_iter().for_each(step);
        assert_eq!((sim.calls("register"), sim.calls("unregister")), (warm, 0));
        let stats = figures(gpu);
        assert!(
            stats.held.peak <= stats.requested.peak * 11 / 10,
            "{stats:?}"
        );
    });
}

#[test]
fn tags_say_who_holds_the_memory_and_serialise() {
    simulated("", |_, gpu| {
        let tagged = |name, len| {
            let options = AllocOptions::default().tag(Tag::new(name).unwrap());
            gpu.alloc_with::<u8>(len, &options).unwrap()
        };
        // The thread's cache hands the first block on to another tag.
        drop(tagged("loader", 1000));
        let _kept = [
            tagged("kv \"cache\"", 999),
            tagged("kv \"cache\"", MIB),
            tagged("loader", 7),
        ];
        let stats = serde_json::to_value(hostpin::stats().unwrap()).unwrap();
        assert_eq!(
            stats["tags"],
            serde_json::json!({"kv \"cache\"": MIB + 999, "loader": 7})
        );
        assert_eq!(
            stats["pools"][0]["tags"]["loader"],
            serde_json::json!({"current": 7, "peak": 1000})
        );
        assert_eq!(
            stats["drivers"]["cuda"]["registered_bytes"],
            stats["pools"][0]["held"]["current"]
        );
        hostpin::reset_peaks().unwrap();
        assert_eq!(figures(gpu).tags["loader"].peak, 7);
    });
}

#[test]
fn a_separate_pool_has_its_own_memory_and_policy_and_goes_with_its_last_buffer() {
    simulated("", |sim, gpu| {
        let pool = gpu.new_pool(PoolOptions::default().name("mine")).unwrap();
        let (kept, start) = (
            pool.alloc::<u8>(100).unwrap(),
            pool.alloc::<u8>(MIB).unwrap().as_ptr(),
        );
        assert_ne!(gpu.alloc::<u8>(MIB).unwrap().as_ptr(), start);
        let stats = pool.stats().unwrap();
        assert_eq!(
            (&*stats.name, stats.allocations, figures(gpu).allocations),
            ("mine", 2, 1)
        );

        let pageable = gpu
            .new_pool(PoolOptions::default().policy(Policy::Never))
            .unwrap();
        assert_eq!(
            pageable.alloc::<u8>(MIB).unwrap().state(),
            PinState::Pageable(Reason::Policy)
        );

        drop(pool);
        hostpin_testkit::wait_until("the idle slab goes", || !sim.is_pinned(start.addr()));
        assert!(sim.is_pinned(kept.as_ptr().addr()));
        drop(kept);
        hostpin_testkit::wait_until("the last slab goes", || pinned() == MIB);
    });
}

#[test]
fn the_vendors_allocator_backs_the_pool_on_request() {
    simulated("vendor_alloc:true", |sim, gpu| {
        let buffer = gpu.alloc::<u8>(MIB).unwrap();
        assert!(sim.is_pinned(buffer.as_ptr().addr()) && pinned() >= MIB);
        assert_eq!(
            (buffer.state(), sim.calls("register")),
            (PinState::Registered, 0)
        );
        drop(buffer);
        hostpin::trim().unwrap();
        hostpin_testkit::wait_until("it is freed", || pinned() == 0);
        sim.assert_clean();
    });
}

#[test]
fn the_rest_of_a_cached_block_that_was_cut_is_not_lost_or_handed_out_twice() {
    for freed_elsewhere in [false, true] {
        simulated("", |sim, gpu| {
            for len in [8 * MIB, MIB, 3 * MIB].repeat(10) {
                drop(gpu.alloc::<u8>(len).unwrap());
            }
            let part = gpu.alloc::<u8>(MIB).unwrap();
            let start = part.as_ptr().addr();
            if freed_elsewhere {
                let elsewhere = move || {
                    drop(part);
                    gpu.alloc::<u8>(6 * MIB).unwrap()
                };
                let most = std::thread::spawn(elsewhere).join().unwrap();
                assert_eq!(most.as_ptr().addr(), start);
                assert_eq!(
                    gpu.alloc::<u8>(MIB).unwrap().as_ptr().addr(),
                    start + 7 * MIB
                );
            } else {
                assert_eq!(
                    gpu.alloc::<u8>(7 * MIB).unwrap().as_ptr().addr(),
                    start + MIB
                );
            }
            assert_eq!(sim.calls("register"), 1);
        });
    }
}

#[test]
fn a_burst_of_small_blocks_leaves_its_memory_to_other_sizes_and_to_a_trim() {
    simulated("", |_, gpu| {
        let burst = |count, len| {
            let blocks = Vec::from_iter((0..count).map(|_| gpu.alloc::<u8>(len).unwrap()));
            let mut starts = Vec::from_iter(blocks.iter().map(|block| block.as_raw().addr()));
            starts.sort_unstable();
            assert!(starts.windows(2).all(|pair| pair[0] + len <= pair[1]));
        };
        burst(8000, KIB);
        let held = pinned();
        // The later bursts are smaller, since the thread's own cache keeps blocks of earlier sizes.
        for (count, len) in [(8000, KIB), (1500, 4 * KIB), (2500, 2 * KIB), (5000, KIB)] {
            burst(count, len);
            assert_eq!(pinned(), held, "after blocks of {len} bytes");
        }
        let figures = figures(gpu);
        assert_eq!((figures.allocations, figures.frees), (25_000, 25_000));
        hostpin::trim().unwrap();
        assert_eq!(pinned(), 0);
    });
}
