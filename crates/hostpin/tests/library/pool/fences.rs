//! Blocks that are dropped while copies use them.

use std::sync::atomic::Ordering;

use hostpin::Fence;
use hostpin_testkit::wait_until;

use super::{Gate, KIB, MIB, figures, simulated};

#[test]
fn a_stalled_stream_delays_only_its_own_blocks() {
    simulated("", |sim, gpu| {
        let streams = [(); 3].map(|()| gpu.stream().unwrap());
        let targets = [(); 3].map(|()| gpu.alloc_device::<u8>(MIB).unwrap());
        let buffers = [(); 3].map(|()| gpu.alloc::<u8>(MIB).unwrap());
        let starts = buffers.each_ref().map(|buffer| buffer.as_ptr());
        sim.hold(streams[0].raw_handle().unwrap() as usize);
        for ((stream, buffer), target) in streams.iter().zip(buffers).zip(targets) {
            drop(stream.upload(buffer, target).unwrap());
        }
        wait_until("two copies end", || {
            figures(gpu).awaiting_fences.current == MIB as u64
        });
        let next = [(); 3].map(|()| gpu.alloc::<u8>(MIB).unwrap());
        let reused = starts.map(|start| next.iter().any(|buffer| buffer.as_ptr() == start));
        assert_eq!(reused, [false, true, true]);

        sim.release_all();
        streams[0].synchronize().unwrap();
        assert_eq!(gpu.alloc::<u8>(MIB).unwrap().as_ptr(), starts[0]);
    });
}

#[test]
fn a_block_that_waited_for_a_fence_is_counted_as_freed_once() {
    simulated("", |_, gpu| {
        for (frees, len) in (1..).zip([KIB, KIB, MIB, MIB]) {
            let (buffer, gate) = (gpu.alloc::<u8>(len).unwrap(), Gate::default());
            buffer.keep_until(gate.clone());
            drop(buffer);
            for waiting in [len as u64, 0] {
                let stats = figures(gpu);
                assert_eq!((stats.frees, stats.requested.current), (frees, 0));
                assert_eq!(stats.awaiting_fences.current, waiting);
                assert_eq!(stats.idle.current, stats.held.current - waiting);
                gate.open();
            }
        }
    });
}

#[test]
fn a_block_on_two_of_a_frameworks_streams_waits_for_both() {
    for first in [0, 1] {
        simulated("", |sim, gpu| {
            let handles = [(); 2].map(|()| sim.create_stream());
            let targets = handles.map(|_| sim.alloc_device(KIB));
            let mut buffer = gpu.alloc::<u8>(KIB).unwrap();
            buffer.fill(1);
            sim.hold_all();
            for (handle, target) in handles.into_iter().zip(targets) {
                // SAFETY: the stream is never destroyed, and the fence keeps the memory.
                let stream = unsafe {
                    sim.upload(target, buffer.as_ptr().addr(), KIB, handle)
                        .unwrap();
                    gpu.borrow_stream(handle as u64).unwrap()
                };
                buffer.keep_until(stream.fence());
            }
            drop(buffer);
            for index in [first, 1 - first] {
                hostpin::trim().unwrap();
                assert_eq!(figures(gpu).awaiting_fences.current, KIB as u64);
                gpu.alloc::<u8>(KIB).unwrap().fill(2);
                sim.release(handles[index]);
                sim.synchronize(handles[index]);
                assert_eq!(sim.read_device(targets[index], KIB), [1; KIB]);
            }
            assert_eq!(figures(gpu).awaiting_fences.current, 0);
        });
    }
}

#[test]
fn an_allocation_polls_a_few_fences_however_many_wait() {
    for ordered in [true, false] {
        simulated("reserve:8MiB", |_, gpu| {
            let gate = Gate::default();
            for position in 0..2000 {
                let order = ordered.then_some((1, position));
                gpu.alloc::<u8>(64).unwrap().keep_until(Gate {
                    order,
                    ..gate.clone()
                });
            }
            let polls = || gate.polls.swap(0, Ordering::Relaxed);
            assert!(polls() <= 2000 * if ordered { 1 } else { 4 });
            drop(gpu.alloc::<u8>(MIB).unwrap());
            assert!((1..=4).contains(&polls()));
            drop(gpu.alloc::<u8>(MIB).unwrap());
            assert_eq!(polls(), 0, "a hit in the thread's cache polls nothing");
            gate.open();
            assert_eq!(figures(gpu).awaiting_fences.current, 0);
        });
    }
}

#[test]
fn a_fence_with_no_order_is_found_among_stalled_ones_before_the_pool_grows() {
    simulated("", |sim, gpu| {
        let gates: Vec<_> = (0..40).map(|_| Gate::default()).collect();
        let park = |gate: &Gate| {
            let buffer = gpu.alloc::<u8>(MIB).unwrap();
            buffer.keep_until(gate.clone());
            buffer.as_ptr()
        };
        // All of the pool is parked, even the tail of its last slab.
        let starts: Vec<_> = gates.iter().map(park).collect();
        while figures(gpu).idle.current > 0 {
            park(&gates[0]);
        }
        let calls = sim.calls("register");
        for index in [23, 5, 39] {
            gates[index].open();
            assert_eq!(park(&gates[0]), starts[index]);
        }
        assert_eq!(sim.calls("register"), calls);
    });
}

#[test]
fn a_pageable_block_waits_for_its_fence_too() {
    simulated("pin:never", |_, gpu| {
        let gate = Gate::default();
        gpu.alloc::<u8>(MIB).unwrap().keep_until(gate.clone());
        assert!(!gate.has_passed() && figures(gpu).held.current == MIB as u64);
        gate.open();
        assert_eq!(figures(gpu).held.current, 0);
    });
}
