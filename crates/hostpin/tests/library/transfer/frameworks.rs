//! A framework's own streams, device memory and copies, and its graph captures.

use std::thread;

use hostpin::{BorrowedDevice, ErrorKind, Fence, Part, Stream};
use hostpin_testkit::{Sim, Status, Vendor};

use super::ownership::{churn, filled};
use crate::rig::{KIB, MIB, Raw, Rig, address_of, at, pattern, refused, required, setup};

/// SUPA's older runtime has no capture, and cannot pin while a stream is stalled.
const CURRENT: &[Vendor] = &[Vendor::Cuda, Vendor::Rocm, Vendor::Supa];

fn borrowed(rig: Rig, stream: usize, len: usize) -> (Stream, BorrowedDevice) {
    let address = rig.sim().alloc_device(len) as u64;
    // SAFETY: the framework never destroys either.
    unsafe {
        let stream = rig.gpu.borrow_stream(stream as u64).unwrap();
        (stream, rig.gpu.borrow_device(address, len).unwrap())
    }
}

#[test]
fn a_frameworks_stream_and_memory_are_used_and_left_alone() {
    setup().on_simulators(|rig| {
        for handle in [0, rig.sim().create_stream()] {
            let (stream, device) = borrowed(rig, handle, MIB);
            rig.sim().set("clear_counts");
            drop(stream.upload(pattern(1, MIB), device).unwrap());
            drop(stream);
            rig.sim().synchronize(handle);
            hostpin::trim().unwrap();
            assert!(rig.contents(&device) == pattern(1, MIB));
            assert_eq!(
                rig.sim().calls("stream_destroy") + rig.sim().calls("device_free"),
                0
            );
        }
    });
}

#[test]
fn a_fence_in_doubt_never_touches_a_frameworks_stream_which_may_be_gone() {
    setup().on_simulators(|rig| {
        let sim = rig.sim();
        let (stream, _) = borrowed(rig, sim.create_stream(), KIB);
        sim.fail("event_record", Status::Unknown);
        sim.fail("stream_sync", Status::Unknown);
        let fence = stream.fence();
        drop(stream);
        sim.clear_faults();
        sim.set("clear_counts");
        assert!(fence.error().is_some() && !fence.has_passed());
        assert!(fence.event().is_err());
        assert_eq!(sim.calls("event_record"), 0);
    });
}

#[test]
fn a_copy_in_doubt_on_a_frameworks_stream_can_be_recovered() {
    setup().on_simulators(|rig| {
        let sim = rig.sim();
        let (stream, device) = borrowed(rig, sim.create_stream(), MIB);
        let host = rig.gpu.register(pattern(1, MIB)).unwrap();
        sim.fail("event_record", Status::Unknown);
        sim.fail("stream_sync", Status::Unknown);
        let failed = stream.upload(host, device).unwrap_err();
        sim.clear_faults();
        let (host, device) = failed.recover().unwrap();
        assert!(rig.contents(&device) == *host);
    });
}

#[test]
fn a_buffer_used_on_one_threads_own_stream_and_dropped_on_another_is_not_reused_early() {
    setup().on_each(CURRENT, |rig| {
        let (sim, gate) = (rig.sim(), rig.gpu.stream().unwrap());
        let [(stream, ours), (_, theirs)] =
            [(); 2].map(|()| borrowed(rig, Sim::PER_THREAD_STREAM, MIB));
        sim.hold(gate.raw_handle().unwrap() as usize);
        let submit = || {
            stream.wait_for(&gate.record().unwrap()).unwrap();
            let copy = stream.upload(filled(rig, 1, MIB), ours).unwrap();
            let buffer = filled(rig, 2, MIB);
            let (to, from) = (address_of(&theirs), buffer.as_ptr().addr());
            // SAFETY: the buffer is kept until the fence.
            unsafe { sim.upload(to, from, MIB, Sim::PER_THREAD_STREAM) }.unwrap();
            buffer.keep_until(stream.fence());
            (copy, buffer)
        };
        drop(thread::scope(|scope| scope.spawn(submit).join().unwrap()));
        // This thread's stream of the same name is idle.
        stream.synchronize().unwrap();
        churn(rig, MIB);
        sim.release_all();
        sim.drain();
        assert!(rig.contents(&ours) == pattern(1, MIB) && rig.contents(&theirs) == pattern(2, MIB));
    });
}

#[test]
fn a_copy_from_the_middle_of_a_buffer_keeps_the_whole_block_until_it_ends() {
    setup().on_each(CURRENT, |rig| {
        let (stream, device) = borrowed(rig, rig.sim().create_stream(), MIB);
        let buffer = filled(rig, 1, 4 * MIB);
        // SAFETY: the part lies in a pinned buffer, and nothing writes to it.
        let middle = unsafe { rig.gpu.borrow_host(&buffer[MIB + 1], MIB) }.unwrap();
        rig.sim().hold_all();
        drop((stream.upload(middle, device).unwrap(), buffer));
        churn(rig, 4 * MIB);
        let awaiting = || {
            rig.gpu
                .pool()
                .unwrap()
                .stats()
                .unwrap()
                .awaiting_fences
                .current
        };
        assert_eq!(awaiting(), 4 * MIB as u64);
        rig.sim().release_all();
        stream.synchronize().unwrap();
        assert!(rig.contents(&device) == pattern(1, 4 * MIB)[MIB + 1..][..MIB]);
        assert_eq!(awaiting(), 0);
    });
}

#[test]
fn allocating_freeing_and_polling_leave_a_capture_valid() {
    setup().on_each(CURRENT, |rig| {
        let (sim, own, captured) = (
            rig.sim(),
            rig.gpu.stream().unwrap(),
            rig.sim().create_stream(),
        );
        let (stream, device) = borrowed(rig, captured, MIB);
        sim.hold(own.raw_handle().unwrap() as usize);
        drop(own.upload(filled(rig, 1, MIB), device).unwrap());
        sim.begin_capture(captured);
        let polls = sim.calls("event_query");
        churn(rig, 4 * MIB);
        assert!(sim.calls("event_query") > polls);
        sim.release_all();
        sim.drain();
        let unsupported = ErrorKind::Unsupported;
        refused(
            stream.upload(filled(rig, 1, MIB), device),
            unsupported,
            &["captured"],
        );
        refused(stream.synchronize(), unsupported, &["captured"]);
        hostpin::trim().unwrap();
        assert!(sim.end_capture(captured).is_some());
        assert_eq!(sim.capture_mode(), 0);
    });
}

#[test]
fn a_block_in_a_captured_graph_is_kept_for_its_replays_until_it_is_released() {
    setup().on_each(CURRENT, |rig| {
        let (sim, handle, len) = (rig.sim(), rig.sim().create_stream(), 64 * KIB);
        let ((stream, device), buffer) = (borrowed(rig, handle, len), filled(rig, 1, len));
        sim.begin_capture(handle);
        // SAFETY: the buffer is kept until the fence.
        unsafe { sim.upload(address_of(&device), buffer.as_ptr().addr(), len, handle) }.unwrap();
        buffer.keep_until(stream.fence());
        drop(buffer);
        let graph = sim.end_capture(handle).unwrap();
        hostpin::trim().unwrap();
        churn(rig, len);
        // SAFETY: as above.
        unsafe { sim.replay(graph, handle) };
        sim.synchronize(handle);
        assert!(rig.contents(&device) == pattern(1, len));
        // SAFETY: the graph has ended, and is not replayed again.
        unsafe { hostpin::release_captured() };
    });
}

#[test]
fn a_copy_over_adjacent_registrations_is_direct_and_keeps_them() {
    setup().on_simulators(|rig| {
        let (arena, half) = (Raw::new(rig.gpu, 3 * MIB), MIB);
        arena.register(0, half).unwrap();
        // SAFETY: the arena is never unmapped, and only the copies below use it.
        let (second, whole) = unsafe {
            let second = rig
                .gpu
                .register_region(at(arena.start + half), half, (), &required());
            (
                second.unwrap(),
                rig.gpu.borrow_host(at(arena.start), 3 * MIB).unwrap(),
            )
        };
        let (stream, device) = (
            rig.gpu.stream().unwrap(),
            rig.device_with(&pattern(1, 3 * MIB)),
        );
        rig.sim().hold_all();
        let across = [Part::new(half / 2, 0, half)];
        let copy = stream.download_parts(device, whole, &across).unwrap();
        drop(second);
        assert_eq!(rig.pinned_bytes(), 2 * half);
        rig.sim().release_all();
        let (device, whole) = copy.wait().unwrap();
        rig.trim_to(half);

        // What no registration covers is staged, in the same call.
        let parts = [
            Part::new(half / 2, 0, half / 2),
            Part::new(half, half, half / 2),
        ];
        let copy = stream.upload_parts(whole, device, &parts);
        let found = rig.contents(&copy.unwrap().wait().unwrap().1);
        assert!(found[..half / 2] == pattern(1, half)[..half / 2]);
        assert!(found[half..][..half / 2] == pattern(1, half)[half / 2..]);
        arena.unregister(0).unwrap();
    });
}
