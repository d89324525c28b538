//! What waits for what, shown by holding streams still.

use std::thread;

use hostpin::DeviceMemory;
use hostpin::offload::{Options, Place};
use hostpin_testkit::wait_until;

use super::{LEN, Rig, on_simulators, pattern, streams};

/// A rig whose pool needs no more registering, which on some vendors waits for held streams.
fn warm(options: Options) -> Rig {
    let rig = Rig::new(options);
    rig.engine.pool().reserve(16 * LEN).expect("a reserve");
    drop(rig.engine.pool().alloc::<u8>(LEN));
    rig
}

#[test]
fn a_frameworks_memory_is_copied_after_its_stream_and_restored_before_it() {
    on_simulators(|sim| {
        let rig = warm(Options::default());
        let [_, returning, _] = streams(sim);
        let mut host = rig.gpu.alloc::<u8>(LEN).unwrap();
        host.copy_from_slice(&pattern(1, LEN));
        let handle = sim.create_stream();
        let (first, second) = (sim.alloc_device(LEN), sim.alloc_device(LEN));
        // SAFETY: the framework's stream and memory live as long as the process.
        let borrow = |address: usize| unsafe { rig.gpu.borrow_device(address as u64, LEN) };
        // SAFETY: as above.
        let stream = unsafe { rig.gpu.borrow_stream(handle as u64) }.unwrap();

        // The kernel that makes the activation has not run when the offload is asked for.
        sim.hold(handle);
        // SAFETY: `host` is left alone until the offload, which follows this copy, has ended.
        unsafe { sim.upload(first, host.as_raw().addr(), LEN, handle) }.unwrap();
        let mut ticket = rig.engine.offload(borrow(first).unwrap(), &stream).unwrap();
        assert_eq!(ticket.place(), Ok(Place::Leaving));
        sim.release(handle);
        let freed = ticket.wait().unwrap().expect("the memory is handed back");
        assert_eq!(freed.span().address(), Some(first as u64));

        // The last use of the new memory, and then its next, are queued around the copy back.
        host.fill(9);
        sim.hold(handle);
        sim.hold(returning);
        // SAFETY: `host` is left alone until the stream has been waited for.
        unsafe { sim.upload(second, host.as_raw().addr(), LEN, handle) }.unwrap();
        // SAFETY: the memory is used only in this stream.
        unsafe { ticket.restore_in_stream(&stream, |_| borrow(second)) }.unwrap();
        // SAFETY: as for the upload.
        unsafe { sim.download(host.as_raw().addr(), second, LEN, handle) }.unwrap();
        sim.release(handle);
        wait_until("the framework's upload has run", || {
            sim.read_device(second, LEN) == [9; LEN]
        });
        sim.release(returning);
        sim.synchronize(handle);
        assert!(*host == pattern(1, LEN));
    });
}

#[test]
fn a_prefetch_follows_the_work_in_the_callers_stream() {
    on_simulators(|sim| {
        let rig = warm(Options::default());
        let [_, _, compute] = streams(sim);
        let (mut ticket, memory) = (rig.away(2), rig.empty(LEN).unwrap());
        let waits = sim.calls("stream_wait");
        sim.hold(compute);
        ticket.prefetch_with(&rig.compute, |_| Ok(memory)).unwrap();
        assert_eq!(sim.calls("stream_wait"), waits + 1);
        assert_eq!(ticket.place(), Ok(Place::Returning));
        sim.release(compute);
        rig.check_ticket(ticket, 2);
    });
}

#[test]
fn compute_and_each_direction_go_on_while_the_other_is_stalled() {
    on_simulators(|sim| {
        let rig = warm(Options::default());
        let [leaving, returning, _] = streams(sim);
        let (mut first, mut second) = (rig.away(1), rig.away(2));
        let (third, fourth) = (rig.filled(3, LEN), rig.filled(4, LEN));
        let fill = |len| rig.empty(len);

        sim.hold(leaving);
        let (third, dropped) = rig.offload(third);
        first.prefetch_with(&rig.compute, fill).unwrap();
        first.wait().unwrap();
        rig.compute.synchronize().unwrap();
        assert_eq!((third.place(), dropped.get()), (Ok(Place::Leaving), false));
        sim.release(leaving);
        rig.engine.synchronize().unwrap();

        sim.hold(returning);
        second.prefetch_with(&rig.compute, fill).unwrap();
        let (mut fourth, _) = rig.offload(fourth);
        let spare = fourth.wait().unwrap();
        rig.compute.synchronize().unwrap();
        assert_eq!(second.place(), Ok(Place::Returning));
        sim.release(returning);
        drop(spare);
        for (seed, ticket) in (1..).zip([first, second, third, fourth]) {
            rig.check_ticket(ticket, seed);
        }
    });
}

#[test]
fn device_memory_is_freed_by_the_first_call_after_its_copy_ends() {
    on_simulators(|sim| {
        let rig = warm(Options::default());
        let memory = rig.filled(1, LEN);
        sim.hold_all();
        let (_ticket, _) = rig.offload(memory);
        rig.engine.collect().unwrap();
        assert_eq!(sim.get("device_bytes"), LEN);
        sim.release_all();
        sim.drain();
        rig.engine.collect().unwrap();
        assert_eq!(sim.get("device_bytes"), 0);
    });
}

#[test]
fn a_buffer_that_is_wanted_while_it_leaves_is_not_copied_back() {
    on_simulators(|sim| {
        let rig = warm(Options::default());
        let memory = rig.filled(1, LEN);
        sim.hold_all();
        let (mut ticket, dropped) = rig.offload(memory);
        let never = |_| panic!("the ticket still has its memory");
        ticket.prefetch_with(&rig.compute, never).unwrap();
        sim.release_all();
        rig.engine.synchronize().unwrap();
        assert!(!dropped.get());
        rig.check(ticket.restore_with(&rig.compute, never).unwrap(), 1);
        let stats = rig.engine.stats().unwrap();
        assert_eq!((stats.recalled, stats.prefetches.count), (1, 0));
    });
}

#[test]
fn a_call_that_would_pass_the_bound_waits_for_the_oldest_copy() {
    on_simulators(|sim| {
        let rig = warm(Options::default().max_in_flight_bytes(2 * LEN as u64));
        let [first, second, third] = [1, 2, 3].map(|seed| rig.filled(seed, LEN));
        sim.hold_all();
        let ((_first, dropped), _second) = (rig.offload(first), rig.offload(second));
        let queries = sim.calls("event_query");
        thread::scope(|scope| {
            let caller = scope.spawn(|| (rig.offload(third), dropped.get()));
            // A driver that cannot sleep on an event polls it.
            let waits = || sim.get("waiting") == 1 || sim.calls("event_query") > queries + 20;
            wait_until("the third offload waits", waits);
            assert_eq!(rig.engine.stats().unwrap().offloads.count, 2);
            sim.release_all();
            assert!(caller.join().unwrap().1, "the oldest memory was not freed");
        });
        assert_eq!(
            rig.engine.stats().unwrap().offloads.in_flight.peak,
            2 * LEN as u64
        );

        let (mut larger, _) = rig.offload(rig.filled(4, 3 * LEN));
        larger.wait().unwrap();
        rig.check_ticket(larger, 4);
        assert_eq!(
            rig.engine.stats().unwrap().offloads.in_flight.peak,
            3 * LEN as u64
        );
    });
}

#[test]
fn an_allocator_may_prefetch_another_ticket_even_at_the_bound() {
    on_simulators(|_| {
        let caller = thread::spawn(|| {
            let rig = Rig::new(Options::default().max_in_flight_bytes(LEN as u64));
            let (mut outer, mut inner) = (rig.away(1), rig.away(2));
            let allocate = |len| {
                inner.prefetch_with(&rig.compute, |len| rig.empty(len))?;
                rig.empty(len)
            };
            outer.prefetch_with(&rig.compute, allocate).unwrap();
            rig.check_ticket(outer, 1);
            rig.check_ticket(inner, 2);
        });
        wait_until("both prefetches return", || caller.is_finished());
        caller.join().unwrap();
    });
}

#[test]
fn dropping_tickets_and_their_engine_waits_for_no_stream_and_frees_nothing_early() {
    on_simulators(|sim| {
        let rig = warm(Options::default());
        let (away, mut returning) = (rig.away(1), rig.away(2));
        let [leaving, recalled, target] = [3, 4, 5].map(|seed| rig.filled(seed, LEN));
        let (small, _) = rig.offload(rig.filled(6, 1));
        let target_dropped = target.dropped.clone();

        sim.hold_all();
        let (leaving, leaving_dropped) = rig.offload(leaving);
        let (mut recalled, recalled_dropped) = rig.offload(recalled);
        recalled
            .prefetch_with(&rig.compute, |len| rig.empty(len))
            .unwrap();
        returning
            .prefetch_with(&rig.compute, |_| Ok(target))
            .unwrap();
        drop((away, returning, leaving, recalled, small));
        let stats = rig.engine.stats().unwrap().pool;
        assert!(stats.requested.current + stats.awaiting_fences.current >= 3 * LEN as u64);
        drop(rig);
        let watched = [leaving_dropped, recalled_dropped, target_dropped];
        assert!(!watched.iter().any(|dropped| dropped.get()));

        sim.release_all();
        wait_until("the device memory is freed", || {
            hostpin::trim().unwrap();
            watched.iter().all(|dropped| dropped.get())
        });
    });
}

#[test]
fn memory_released_in_a_stream_is_reused_only_after_its_copy() {
    on_simulators(|sim| {
        let rig = warm(Options::default());
        let [leaving, _, compute] = streams(sim);
        let (memory, other) = (rig.filled(1, LEN), rig.gpu.alloc::<u8>(LEN).unwrap());
        sim.hold(leaving);
        let (mut ticket, _) = rig.offload(memory);
        // SAFETY: the memory is used only in this stream.
        let memory = unsafe { ticket.release_in_stream(&rig.compute) }.unwrap();
        let reuse = rig.compute.upload(other, memory.unwrap()).unwrap();
        assert_eq!(ticket.place(), Ok(Place::Leaving));
        thread::scope(|scope| {
            let reused = scope.spawn(|| sim.synchronize(compute));
            wait_until("the stream is waited for", || {
                sim.get("waiting") > 0 || reused.is_finished()
            });
            sim.release(leaving);
        });
        reuse.wait().unwrap();
        rig.check_ticket(ticket, 1);
    });
}

#[test]
fn synchronizing_frees_the_memory_of_tickets_that_were_dropped_in_mid_copy() {
    on_simulators(|sim| {
        let rig = warm(Options::default());
        for seed in 0..50 {
            let (mut returning, target) = (rig.away(seed), rig.filled(seed, LEN));
            let dropped = target.dropped.clone();
            sim.hold_all();
            returning
                .prefetch_with(&rig.compute, |_| Ok(target))
                .unwrap();
            drop(returning);
            sim.release_all();
            rig.engine.synchronize().unwrap();
            assert!(dropped.get());
        }
    });
}
