//! Copies, streams and events.

use accelerator_api::{Capabilities, Direction, ErrorKind, StreamHandle};
use hostpin_testkit::{Isolated, Sim, Vendor, wait_until};

use crate::loading::use_library_without;
use crate::{Bench, CUDA_AND_ROCM, LEN, on_each, open, part, pattern, read};

#[test]
fn a_copy_is_deferred_and_its_event_fires_after_it() {
    on_each(&Vendor::ALL, "", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        let (device, event) = (&bench.device, bench.device.create_event().unwrap());
        sim.hold(bench.stream.0 as usize);
        bench.upload(bench.stream);
        bench.download(bench.stream);
        device.record_event(event, bench.stream).unwrap();
        assert_eq!(device.query_event(event), Ok(false));
        std::thread::scope(|scope| {
            let waiter =
                scope.spawn(|| device.synchronize_event(event).map(|()| read(bench.target)));
            wait_until("a waiter", || {
                sim.get("waiting") > 0 || sim.calls("event_query") > 2
            });
            assert_eq!(read(bench.target), [0; LEN]);
            sim.release(bench.stream.0 as usize);
            assert_eq!(waiter.join().unwrap(), Ok(pattern()));
        });
        assert_eq!(device.query_event(event), Ok(true));
        assert_eq!(sim.get("spinning_waits"), 0);
        device.destroy_event(event).unwrap();
        bench.finish(sim);
    });
}

#[test]
fn a_copy_moves_exactly_the_bytes_named() {
    on_each(&Vendor::ALL, "", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        let (up, down) = (
            bench.op(part(bench.source, 7, 100), 1000),
            bench.op(part(bench.target, 5, 102), 999),
        );
        bench
            .device
            .copy(bench.stream, Direction::Upload, &up)
            .unwrap();
        bench
            .device
            .copy(bench.stream, Direction::Download, &down)
            .unwrap();
        bench.device.synchronize_stream(bench.stream).unwrap();
        let mut expected = vec![0; LEN];
        expected[6..106].copy_from_slice(&pattern()[7..107]);
        assert_eq!(read(bench.target), expected);
        assert_eq!(
            sim.read_device(bench.memory.0 as usize + 1000, 100),
            pattern()[7..107]
        );
        bench.finish(sim);
    });
}

#[test]
fn a_stream_waits_for_an_event_of_a_borrowed_one() {
    on_each(&Vendor::ALL, "", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        for theirs in [sim.create_stream(), 0, Sim::PER_THREAD_STREAM] {
            let (device, event) = (&bench.device, bench.device.create_event().unwrap());
            crate::write(bench.target, &[0; LEN]);
            sim.write_device(bench.memory.0 as usize, &[0; LEN]);
            sim.hold(theirs);
            bench.upload(StreamHandle(theirs as u64));
            device
                .record_event(event, StreamHandle(theirs as u64))
                .unwrap();
            device.wait_event(bench.stream, event).unwrap();
            device.destroy_event(event).unwrap();
            bench.download(bench.stream);
            assert!(sim.pending() >= 4);
            sim.release(theirs);
            device.synchronize_stream(bench.stream).unwrap();
            assert_eq!(read(bench.target), pattern());
        }
        bench.finish(sim);
    });
}

#[test]
fn our_streams_do_not_wait_for_the_default_one() {
    on_each(&CUDA_AND_ROCM, "", |sim| {
        let bench = Bench::new(open(sim, 0));
        sim.hold(0);
        bench.upload(StreamHandle(0));
        sim.hold(bench.stream.0 as usize);
        bench.upload(bench.stream);
        assert_eq!(sim.pending(), 2, "a wait was queued");
        sim.release(bench.stream.0 as usize);
        bench.round_trip();
    });
}

/// Reverses the order of the source's 16 blocks on the way up, and brings them down in a batch.
fn batch_round_trip(bench: &Bench, stream: StreamHandle) {
    const BLOCK: usize = LEN / 16;
    let up = (0..16).map(|i| bench.op(part(bench.source, i * BLOCK, BLOCK), (15 - i) * BLOCK));
    let down = (0..16).map(|i| bench.op(part(bench.target, i * BLOCK, BLOCK), (15 - i) * BLOCK));
    unsafe {
        bench
            .device
            .copy_batch(stream, Direction::Upload, &up.collect::<Vec<_>>())
    }
    .unwrap();
    unsafe {
        bench
            .device
            .copy_batch(stream, Direction::Download, &down.collect::<Vec<_>>())
    }
    .unwrap();
}

#[test]
fn a_cuda_batch_is_one_call_in_the_newest_form_that_the_library_has() {
    let forms: [(_, &[_]); 2] = [
        ("cuMemcpyBatchAsync_v2", &[]),
        ("cuMemcpyBatchAsync", &["cuMemcpyBatchAsync_v2"]),
    ];
    for (form, missing) in forms {
        Isolated::new().run(|| {
            use_library_without(Vendor::Cuda, missing);
            let sim = Sim::load(Vendor::Cuda);
            let bench = Bench::new(open(sim, 0));
            batch_round_trip(&bench, bench.stream);
            sim.drain();
            assert_eq!(read(bench.target), pattern());
            assert_eq!(
                (
                    sim.calls(form),
                    sim.calls("copy"),
                    sim.get("pageable_copies")
                ),
                (2, 0, 0)
            );
            bench.finish(sim);
        });
    }
}

#[test]
fn a_cuda_batch_also_works_where_the_batch_call_is_refused() {
    on_each(&[Vendor::Cuda], "", |sim| {
        let bench = Bench::new(open(sim, 0));
        let captured = sim.create_stream();
        sim.begin_capture(captured);
        batch_round_trip(&bench, StreamHandle(captured as u64));
        assert!(sim.end_capture(captured).is_some());
        for default in [0, 1] {
            batch_round_trip(&bench, StreamHandle(default));
        }
        sim.drain();
        assert_eq!((read(bench.target), sim.calls("copy")), (pattern(), 96));
        bench.finish(sim);
    });
}

#[test]
fn an_event_can_be_polled_while_another_thread_waits_for_it() {
    on_each(&Vendor::ALL, "", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        let (device, event) = (&bench.device, bench.device.create_event().unwrap());
        sim.hold_all();
        device.record_event(event, bench.stream).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| device.synchronize_event(event).unwrap());
            wait_until("a waiter", || {
                sim.get("waiting") + sim.calls("event_query") > 0
            });
            let poll = scope.spawn(|| device.query_event(event));
            let _release = Release(sim);
            wait_until("the poll's answer", || poll.is_finished());
            assert_eq!(poll.join().unwrap(), Ok(false));
        });
    });
}

/// Releases every stream when dropped, so that a failing test ends.
struct Release(Sim);

impl Drop for Release {
    fn drop(&mut self) {
        self.0.release_all();
    }
}

#[test]
fn giving_up_a_busy_stream_does_not_wait_and_leaves_nothing() {
    on_each(&Vendor::ALL, "", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        let stream = bench.device.create_stream().unwrap();
        sim.hold_all();
        bench.upload(stream);
        std::thread::scope(|scope| {
            let destroyer = scope.spawn(|| bench.device.destroy_stream(stream).unwrap());
            let _release = Release(sim);
            wait_until("the stream's end", || destroyer.is_finished());
        });
        sim.drain();
        assert_eq!(sim.read_device(bench.memory.0 as usize, LEN), pattern());
        bench.finish(sim);
    });
}

#[test]
fn an_event_outlives_its_stream() {
    let check = |sim: Sim| unsafe {
        let device = open(sim, 0);
        let (stream, event) = (device.create_stream(), device.create_event().unwrap());
        let stream = stream.unwrap();
        device.record_event(event, stream).unwrap();
        sim.drain();
        device.destroy_stream(stream).unwrap();
        assert_eq!(device.query_event(event), Ok(true));
        device.synchronize_event(event).unwrap();
        device.destroy_event(event).unwrap();
        sim.assert_clean();
    };
    on_each(&Vendor::ALL, "", check);
    on_each(&[Vendor::Rocm], "version:50221153", check);
}

#[test]
fn cuda_offers_no_batch_where_registered_memory_has_another_address() {
    on_each(&[Vendor::Cuda], "attribute:same_address=0", |sim| {
        let bench = Bench::new(open(sim, 0));
        let capabilities = bench.device.info().capabilities;
        assert!(!capabilities.contains(Capabilities::BATCH_COPIES));
        bench.round_trip();
        bench.finish(sim);
    });
    // A driver that had missed the attribute would lose the device.
    on_each(&[Vendor::Cuda], "report_leaks:0", |sim| unsafe {
        let device = open(sim, 0);
        sim.set("attribute:same_address=0");
        let bench = Bench::new(device);
        let ops = [bench.op(bench.source, 0)];
        (bench
            .device
            .copy_batch(bench.stream, Direction::Upload, &ops))
        .unwrap();
        let why = bench.device.synchronize_stream(bench.stream).unwrap_err();
        assert_eq!(why.kind(), ErrorKind::DeviceLost);
    });
}

#[test]
fn cuda_is_never_given_a_batch_as_long_as_one_that_crashes_it() {
    on_each(&[Vendor::Cuda], "", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        let ops = (0..LEN).map(|at| bench.op(part(bench.source, at, 1), at));
        let (device, ops) = (&bench.device, Vec::from_iter(ops));
        (device.copy_batch(bench.stream, Direction::Upload, &ops)).unwrap();
        sim.drain();
        assert_eq!(sim.read_device(bench.memory.0 as usize, LEN), pattern());
        assert_eq!(sim.get("largest_batch"), 4096);
        bench.finish(sim);
    });
}
