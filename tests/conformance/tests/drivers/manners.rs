//! A framework in the same process notices nothing of what the drivers do.

use accelerator_api::{ErrorKind, HostRange, RegisterFlags, StreamHandle};
use hostpin_testkit::{Status, Vendor};

use crate::{
    Bench, LEN, WITH_CAPTURE, on_each, open, pages, part, pattern, read, register, unregister,
};

#[test]
fn hostpins_own_threads_make_no_context_on_another_device() {
    on_each(&Vendor::ALL, "devices:2", |sim| {
        sim.use_device(1);
        let bench = Bench::new(open(sim, 1));
        std::thread::scope(|scope| {
            let helper = std::thread::Builder::new().name("hostpin-helper".to_owned());
            helper.spawn_scoped(scope, || bench.round_trip()).unwrap();
        });
        bench.finish(sim);
        assert_eq!(sim.contexts(), [1]);
    });
}

#[test]
fn a_program_whose_name_begins_with_hostpin_keeps_its_threads_devices() {
    on_each(&Vendor::ALL, "devices:3", |sim| {
        for thread in ["self", "thread-self"] {
            std::fs::write(format!("/proc/{thread}/comm"), "hostpin-demo").unwrap();
        }
        sim.use_device(2);
        open(sim, 1);
        assert_eq!(sim.current_device(), Some(2));
    });
}

#[test]
fn only_the_chosen_device_gets_a_context_and_a_new_thread_keeps_none() {
    on_each(&Vendor::ALL, "devices:2", |sim| {
        // SUPA cannot put a thread back on device 0 without making a context there.
        let expected = if sim.vendor() == Vendor::Supa {
            vec![0, 1]
        } else {
            vec![1]
        };
        let before = sim.current_device();
        let bench = Bench::new(open(sim, 1));
        bench.round_trip();
        assert!(sim.registrations().iter().all(|r| r.device == 1));
        bench.finish(sim);
        assert_eq!((sim.contexts(), sim.current_device()), (expected, before));
    });
}

#[test]
fn the_callers_device_is_restored_after_success_and_failure() {
    on_each(&Vendor::ALL, "devices:3", |sim| {
        sim.use_device(2);
        let (device, range) = (open(sim, 1), pages());
        sim.fail_nth("register", 1, Status::OutOfMemory);
        for succeeds in [false, true] {
            assert_eq!(register(&device, range).is_ok(), succeeds);
            assert_eq!((sim.current_device(), sim.capture_mode()), (Some(2), 0));
        }
        unregister(&device, range).unwrap();
    });
}

#[test]
fn our_failures_leave_the_last_error_slot_clean() {
    on_each(&Vendor::ALL, "rocm.version:70000000", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        sim.fail_nth("register", 1, Status::OutOfMemory);
        register(&bench.device, pages()).unwrap_err();
        assert_eq!(sim.last_error(), 0);

        let event = bench.device.create_event().unwrap();
        sim.hold_all();
        bench.device.record_event(event, bench.stream).unwrap();
        assert_eq!(bench.device.query_event(event), Ok(false));
        assert_eq!(sim.last_error(), 0);
    });
}

#[test]
fn polling_leaves_a_frameworks_pending_error_alone() {
    on_each(&[Vendor::Rocm], "version:70000000", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        let event = bench.device.create_event().unwrap();
        sim.hold_all();
        bench.device.record_event(event, bench.stream).unwrap();
        let theirs = sim.unregister_foreign(1).unwrap_err();
        assert_eq!(bench.device.query_event(event), Ok(false));
        assert_eq!(sim.last_error(), theirs);
    });
}

#[test]
fn no_call_spoils_a_capture_on_this_thread_or_another() {
    on_each(&WITH_CAPTURE, "", |sim| {
        let theirs = sim.create_stream();
        sim.begin_capture(theirs);
        let work = || unsafe {
            let bench = Bench::new(open(sim, 0));
            let device = &bench.device;
            bench.round_trip();
            let event = device.create_event().unwrap();
            device.record_event(event, bench.stream).unwrap();
            device.synchronize_event(event).unwrap();
            assert_eq!(device.query_event(event), Ok(true));
            device.destroy_event(event).unwrap();
            let (start, token) = device.alloc_host(LEN, RegisterFlags::empty()).unwrap();
            device
                .free_host(HostRange::new(start.as_ptr(), LEN).unwrap(), token)
                .unwrap();
            let refused = device.synchronize_stream(StreamHandle(theirs as u64));
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::Capturing);
            assert_eq!(sim.capture_mode(), 0);
            bench.finish(sim);
        };
        work();
        std::thread::scope(|scope| scope.spawn(work).join().unwrap());
        assert!(sim.end_capture(theirs).is_some());
    });
}

#[test]
fn asking_about_an_earlier_event_of_a_captured_stream_leaves_the_capture_valid() {
    on_each(&WITH_CAPTURE, "", |sim| unsafe {
        let (device, theirs) = (open(sim, 0), sim.create_stream());
        let event = device.create_event().unwrap();
        sim.hold(theirs);
        (device.record_event(event, StreamHandle(theirs as u64))).unwrap();
        sim.begin_capture(theirs);
        assert_eq!(device.query_event(event), Ok(false));
        sim.release(theirs);
        device.synchronize_event(event).unwrap();
        assert!(sim.end_capture(theirs).is_some());
        device.destroy_event(event).unwrap();
    });
}

#[test]
fn a_copy_on_a_captured_stream_runs_at_replay() {
    on_each(&WITH_CAPTURE, "", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        let theirs = sim.create_stream();
        let stream = StreamHandle(theirs as u64);
        assert_eq!(bench.device.is_capturing(stream), Ok(false));
        sim.begin_capture(theirs);
        assert_eq!(bench.device.is_capturing(stream), Ok(true));
        bench.upload(stream);
        bench.download(stream);
        let graph = sim.end_capture(theirs).unwrap();
        assert_eq!((sim.pending(), read(bench.target)), (0, vec![0; LEN]));
        sim.replay(graph, theirs);
        sim.synchronize(theirs);
        assert_eq!(read(bench.target), pattern());
        bench.finish(sim);
    });
}

#[test]
fn a_frameworks_registration_is_never_taken_over() {
    on_each(&Vendor::ALL, "", |sim| {
        let (device, range) = (open(sim, 0), pages());
        let theirs = part(range, 4096, 4096);
        sim.register_foreign(theirs.start(), theirs.len()).unwrap();
        for ours in [theirs, part(range, 0, 4097), part(range, 8191, 100)] {
            assert_eq!(
                register(&device, ours).unwrap_err().kind(),
                ErrorKind::AlreadyRegistered
            );
        }
        sim.assert_clean();
    });
}
