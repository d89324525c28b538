//! Every failure keeps the vendor's words, gets the right kind, and leaves nothing behind.

use accelerator_api::{Direction, ErrorKind, RegisterFlags, Result};
use hostpin_conformance::load;
use hostpin_testkit::{Live, Status, Vendor};

use crate::{Bench, CUDA_AND_ROCM, LEN, on_each, open, pages, register, unregister};

#[test]
fn each_status_has_its_kind() {
    let vendors = [&Vendor::ALL[..], &[Vendor::Musa, Vendor::Maca]].concat();
    on_each(&vendors, "", |sim| {
        let (device, range) = (open(sim, 0), pages());
        let mut cases = vec![
            (Status::InvalidValue, ErrorKind::InvalidValue),
            (Status::InvalidHandle, ErrorKind::InvalidValue),
            (Status::OutOfMemory, ErrorKind::OutOfMemory),
            (Status::NotInitialized, ErrorKind::Unavailable),
            (Status::InsufficientDriver, ErrorKind::Unavailable),
            (Status::Deinitialized, ErrorKind::ShuttingDown),
            (Status::NoDevice, ErrorKind::NoDevice),
            (Status::InvalidDevice, ErrorKind::NoDevice),
            (Status::IllegalAddress, ErrorKind::DeviceLost),
            (Status::AlreadyRegistered, ErrorKind::AlreadyRegistered),
            (Status::NotRegistered, ErrorKind::NotRegistered),
            (Status::NotSupported, ErrorKind::Unsupported),
            (Status::Unknown, ErrorKind::Other),
        ];
        if sim.vendor() != Vendor::SupaLegacy {
            cases.push((Status::CaptureUnsupported, ErrorKind::Capturing));
            cases.push((Status::CaptureInvalidated, ErrorKind::Capturing));
        }
        if sim.vendor() != Vendor::Rocm {
            cases.push((Status::NotPermitted, ErrorKind::NotPermitted));
        }
        for (status, kind) in cases {
            sim.fail_nth("register", 1, status);
            let why = register(&device, range).unwrap_err();
            assert_eq!(why.kind(), kind, "{status:?}: {why}");
            assert!(why.call().contains("Register") && why.code() != 0, "{why}");
            assert!(why.code_name().to_lowercase().contains("error"), "{why}");
        }
    });
}

#[test]
fn rarer_numbers_have_their_kinds_and_supa_trusts_none() {
    use ErrorKind::{Capturing, DeviceLost, InvalidValue, NotPermitted, Other, Unavailable};
    on_each(&Vendor::ALL, "", |sim| {
        let (device, range) = (open(sim, 0), pages());
        let shared = [
            (201, InvalidValue),
            (214, DeviceLost),
            (304, NotPermitted),
            (702, DeviceLost),
            (709, DeviceLost),
            (710, DeviceLost),
            (719, DeviceLost),
            (908, Capturing),
            (909, Other),
            (31337, Other),
            (-5, Other),
        ];
        let cuda_only = [
            (46, Unavailable),
            (226, DeviceLost),
            (714, DeviceLost),
            (718, DeviceLost),
            (721, DeviceLost),
            (802, Unavailable),
            (804, Unavailable),
            (810, DeviceLost),
            (911, DeviceLost),
        ];
        let check = |(code, kind), applies| {
            sim.fail_nth("register", 1, Status::Code(code));
            let why = register(&device, range).unwrap_err();
            assert_eq!(
                (why.code(), why.kind()),
                (code, if applies { kind } else { Other })
            );
        };
        shared
            .into_iter()
            .for_each(|case| check(case, CUDA_AND_ROCM.contains(&sim.vendor())));
        cuda_only
            .into_iter()
            .for_each(|case| check(case, sim.vendor() == Vendor::Cuda));
    });
}

#[test]
fn supas_rarer_names_have_their_kinds() {
    on_each(&[Vendor::Supa], "", |sim| {
        let (device, range) = (open(sim, 0), pages());
        let cases = [
            ("supaErrorInvalidDevicePointer", ErrorKind::InvalidValue),
            ("supaErrorOutOfMemory", ErrorKind::OutOfMemory),
            ("supaErrorNotInitialized", ErrorKind::Unavailable),
            ("supaErrorDeinitialized", ErrorKind::ShuttingDown),
            ("supaErrorLaunchFailure", ErrorKind::DeviceLost),
            ("supaErrorLaunchTimeout", ErrorKind::DeviceLost),
        ];
        for (code, expected) in (5020..).zip(cases) {
            sim.fail_nth("register", 1, Status::Code(code));
            let why = register(&device, range).unwrap_err();
            assert_eq!((why.code_name(), why.kind()), expected);
        }
    });
}

/// Repeats a call once if it fails, as a caller may when a failure has had no effect.
fn retry<T>(mut call: impl FnMut() -> Result<T>) -> T {
    call().or_else(|_| call()).unwrap()
}

#[test]
fn whichever_call_fails_a_retry_works_and_nothing_is_left() {
    let vendors = [&Vendor::ALL[..], &[Vendor::Npu]].concat();
    on_each(&vendors, "devices:2,rocm.version:70000000", |sim| {
        let range = pages();
        for nth in 1.. {
            let before = sim.get("injected");
            sim.fail_nth("*", nth, Status::Unknown);
            let work = || unsafe {
                let driver = retry(|| load(sim.vendor()));
                let device = retry(|| driver.open(1));
                // SUPA's trial copy cannot give back what the vendor refuses to release.
                let Live {
                    streams,
                    device_allocations,
                    ..
                } = sim.live();
                retry(|| register(&device, range));
                let (host, token) = retry(|| device.alloc_host(LEN, RegisterFlags::empty()));
                let host = accelerator_api::HostRange::new(host.as_ptr(), LEN).unwrap();
                let memory = retry(|| device.alloc_device(LEN));
                let (stream, event) = (
                    retry(|| device.create_stream()),
                    retry(|| device.create_event()),
                );
                let op = accelerator_api::CopyOp::new(range, token, memory, 0);
                retry(|| device.copy(stream, Direction::Upload, &op));
                sim.drain();
                retry(|| device.record_event(event, stream));
                retry(|| device.wait_event(stream, event));
                sim.drain();
                retry(|| device.synchronize_event(event));
                assert!(retry(|| device.query_event(event)));
                retry(|| device.synchronize_stream(stream));
                retry(|| device.destroy_event(event));
                retry(|| device.destroy_stream(stream));
                retry(|| device.free_device(memory));
                retry(|| device.free_host(host, token));
                retry(|| unregister(&device, range));
                assert_eq!(sim.last_error(), 0, "after failure {nth}");
                assert_eq!(
                    sim.live(),
                    Live {
                        streams,
                        device_allocations,
                        ..Live::default()
                    }
                );
            };
            std::thread::scope(|scope| scope.spawn(work).join().unwrap());
            if sim.get("injected") == before {
                assert!(nth > 50);
                break;
            }
        }
    });
}

#[test]
fn a_lost_device_wakes_its_waiters_and_stays_lost() {
    let vendors = [&Vendor::ALL[..], &[Vendor::Npu]].concat();
    on_each(&vendors, "report_leaks:0", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        let event = bench.device.create_event().unwrap();
        sim.hold_all();
        bench.upload(bench.stream);
        bench.device.record_event(event, bench.stream).unwrap();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| bench.device.synchronize_event(event));
            hostpin_testkit::wait_until("a waiter", || {
                sim.get("waiting") + sim.calls("event_query") > 0
            });
            sim.lose_device();
            assert_eq!(
                waiter.join().unwrap().unwrap_err().kind(),
                ErrorKind::DeviceLost
            );
        });
        assert_eq!(
            bench.device.query_event(event).unwrap_err().kind(),
            ErrorKind::DeviceLost
        );
        assert_eq!(
            unregister(&bench.device, bench.source).unwrap_err().kind(),
            ErrorKind::DeviceLost
        );
    });
}

#[test]
fn supa_refuses_to_copy_if_its_trial_comes_back_changed() {
    on_each(
        &[Vendor::Supa, Vendor::SupaLegacy],
        "corrupt_copies",
        |sim| {
            let bench = Bench::new(open(sim, 0));
            let op = bench.op(bench.source, 0);
            let why =
                unsafe { bench.device.copy(bench.stream, Direction::Upload, &op) }.unwrap_err();
            assert_eq!(why.kind(), ErrorKind::Unsupported, "{why}");
            bench.finish(sim);
        },
    );
}
