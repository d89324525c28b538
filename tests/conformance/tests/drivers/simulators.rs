//! The simulators are as strict as the vendors, and notice what they promise to notice.

use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use accelerator_api::{ErrorKind, RegisterFlags};
use hostpin_testkit::{Isolated, Sim, Status, Vendor, page_size, wait_until};

use crate::{
    Bench, LEN, WITH_CAPTURE, map, on_each, open, pages, part, pattern, read, register, unregister,
};

/// Whether the child aborted, and what it wrote to standard error.
fn ending(vendor: Vendor, settings: &str, body: impl FnOnce(Sim)) -> (bool, String) {
    let isolated = Isolated::new().simulator(vendor).sim_settings(settings);
    let output = isolated.output(|| body(Sim::load(vendor)));
    let (aborted, text) = (
        output.status.signal() == Some(libc::SIGABRT),
        String::from_utf8(output.stderr).unwrap(),
    );
    assert!(aborted || output.status.success(), "{text}");
    (aborted, text)
}

#[test]
fn only_hip_accepts_an_overlap_and_it_forgets_a_repeat() {
    on_each(&Vendor::ALL, "", |sim| {
        let (at, is_hip) = (pages().start(), sim.vendor() == Vendor::Rocm);
        sim.register_foreign(at, 80).unwrap();
        sim.register_foreign(at + 80, 20).unwrap();
        assert_eq!(sim.register_foreign(at, 80).is_ok(), is_hip);
        assert_eq!(sim.register_foreign(at + 90, 80).is_ok(), is_hip);
        sim.register_foreign(at + 4096, 0).unwrap_err();
        sim.unregister_foreign(at).unwrap();
        sim.unregister_foreign(at).unwrap_err();
        assert!(!sim.is_pinned(at + 79) && sim.is_pinned(at + 80));
    });
}

#[test]
fn only_hip_aborts_on_an_interior_pointer() {
    for vendor in Vendor::ALL {
        let (aborted, _) = ending(vendor, "", |sim| {
            let at = pages().start();
            sim.register_foreign(at, LEN).unwrap();
            sim.unregister_foreign(at + 1).unwrap_err();
        });
        assert_eq!(aborted, vendor == Vendor::Rocm);
    }
}

#[test]
fn a_copy_cannot_leave_its_registration_or_its_allocation() {
    on_each(&Vendor::ALL, "", |sim| unsafe {
        let (at, memory, stream) = (pages().start(), sim.alloc_device(1000), sim.create_stream());
        sim.register_foreign(at + 100, 100).unwrap();
        sim.register_foreign(at + 200, 100).unwrap();
        sim.upload(memory, at + 150, 100, stream).unwrap_err();
        sim.upload(memory, at + 250, 100, stream).unwrap_err();
        sim.upload(memory + 950, at + 100, 100, stream).unwrap_err();
        sim.upload(at + 4096, memory, 100, stream).unwrap_err();
        assert_eq!(
            sim.upload(memory, at + 50, 100, stream).is_ok(),
            sim.vendor() == Vendor::Rocm
        );
        sim.upload(memory, at + 100, 100, stream).unwrap();
        sim.drain();
    });
}

#[test]
fn memory_that_cannot_be_pinned_is_refused() {
    on_each(&Vendor::ALL, "", |sim| unsafe {
        let read_only = map(libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);
        sim.register_foreign(read_only.start(), LEN).unwrap_err();

        let shared = |file| map(libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file).start();
        let memfd = libc::memfd_create(c"test".as_ptr(), 0);
        sim.register_foreign(shared(memfd), LEN).unwrap_err();
        libc::ftruncate(memfd, LEN as i64);
        sim.register_foreign(shared(memfd), LEN).unwrap();

        let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR"))
            .or_else(|_| tempfile::tempfile())
            .unwrap();
        file.set_len(LEN as u64).unwrap();
        let mut facts: libc::statfs = std::mem::zeroed();
        libc::fstatfs(file.as_raw_fd(), &mut facts);
        let refused = sim.vendor() == Vendor::Cuda
            && cfg!(target_arch = "x86_64")
            && facts.f_type != libc::TMPFS_MAGIC;
        assert_eq!(
            sim.register_foreign(shared(file.as_raw_fd()), LEN).is_err(),
            refused
        );
    });
    on_each(&[Vendor::Cuda], "", |sim| {
        let device = open(sim, 0);
        sim.set("attribute:read_only_register=0");
        let why = unsafe { device.register_host_memory(pages(), RegisterFlags::READ_ONLY) };
        assert_eq!(why.unwrap_err().code(), 801);
    });
}

#[test]
fn caps_bind_and_residency_is_counted() {
    on_each(
        &Vendor::ALL,
        "pin_cap:96KiB,max_registration:64KiB",
        |sim| {
            let (device, first, second) = (open(sim, 0), pages(), pages());
            register(&device, first).unwrap();
            assert_eq!(
                (sim.nonresident_pages(), sim.registered_bytes()),
                (LEN / page_size(), LEN)
            );
            let full = if sim.vendor() == Vendor::Rocm {
                ErrorKind::InvalidValue
            } else {
                ErrorKind::OutOfMemory
            };
            assert_eq!(register(&device, second).unwrap_err().kind(), full);
            unregister(&device, first).unwrap();
            sim.set("clear_counts");
            register(&device, first)
                .and_then(|()| unregister(&device, first))
                .unwrap();
            assert_eq!((sim.nonresident_pages(), sim.calls("register")), (0, 1));
            sim.cap_registration(LEN - 1);
            register(&device, first).unwrap_err();
        },
    );
}

#[test]
fn a_call_fails_on_exactly_its_nth_use_and_can_be_blocked_or_delayed() {
    on_each(&Vendor::ALL, "fail:register@3=out_of_memory", |sim| {
        let (device, range) = (open(sim, 0), pages());
        let outcomes = [0, 1, 2, 3].map(|i| register(&device, part(range, i, 1)).is_ok());
        assert_eq!(outcomes, [true, true, false, true]);
        assert!(
            sim.call_names()
                .iter()
                .all(|name| sim.calls(name) <= sim.calls("*"))
        );

        sim.block("unregister");
        std::thread::scope(|scope| {
            scope.spawn(|| unregister(&device, part(range, 0, 1)).unwrap());
            sim.wait_until_blocked();
            assert_eq!(sim.registered_count(), 3);
            sim.unblock("unregister");
        });
        assert_eq!(sim.registered_count(), 2);

        let (pause, began) = (Duration::from_millis(10), Instant::now());
        sim.delay("register", pause);
        sim.registration_cost(pause * 16);
        sim.delay_copies(pause);
        Bench::new(device).round_trip();
        assert!(began.elapsed() >= pause * 6);
    });
}

#[test]
fn using_memory_after_unregistering_or_unmapping_it_is_a_violation() {
    on_each(&[Vendor::Cuda, Vendor::Supa], "", |sim| {
        let bench = Bench::new(open(sim, 0));
        let violations = || sim.take_violations().join("\n");
        sim.hold_all();
        bench.upload(bench.stream);
        unregister(&bench.device, bench.source).unwrap();
        sim.release_all();
        sim.drain();
        assert!(violations().ends_with("after it was unregistered"));

        unsafe { libc::munmap(bench.target.as_ptr().cast(), LEN) };
        bench.download(bench.stream);
        sim.drain();
        unregister(&bench.device, bench.target).unwrap();
        assert!(violations().ends_with("unmapped while registered"));
    });
}

#[test]
fn hip_waits_for_every_stream_before_it_unregisters() {
    on_each(&[Vendor::Rocm], "", |sim| {
        let bench = Bench::new(open(sim, 0));
        sim.hold_all();
        bench.upload(bench.stream);
        std::thread::scope(|scope| {
            scope.spawn(|| unregister(&bench.device, bench.target).unwrap());
            wait_until("a waiter", || sim.get("waiting") == 1);
            sim.release_all();
        });
    });
}

#[test]
fn each_thread_has_its_own_per_thread_stream() {
    on_each(&Vendor::ALL, "", |sim| {
        let bench = Bench::new(open(sim, 0));
        let per_thread = accelerator_api::StreamHandle(Sim::PER_THREAD_STREAM as u64);
        sim.hold(Sim::PER_THREAD_STREAM);
        bench.upload(per_thread);
        std::thread::scope(|scope| {
            scope.spawn(|| unsafe { bench.device.synchronize_stream(per_thread) }.unwrap());
        });
        assert_eq!(sim.pending(), 1);
        sim.release_all();
        sim.drain();
        assert_eq!(sim.read_device(bench.memory.0 as usize, LEN), pattern());
        assert_eq!(read(bench.target), [0; LEN]);
    });
}

#[test]
fn an_unsafe_call_outside_relaxed_mode_spoils_a_capture() {
    for vendor in WITH_CAPTURE {
        Isolated::new().run(|| {
            let exchange = ["cu", "hip", "supa"][vendor as usize].to_owned()
                + "ThreadExchangeStreamCaptureMode";
            crate::loading::use_library_without(vendor, &[&exchange]);
            let sim = Sim::load(vendor);
            let (device, stream) = (open(sim, 0), sim.create_stream());
            sim.begin_capture(stream);
            assert_eq!(
                register(&device, pages()).unwrap_err().kind(),
                ErrorKind::Capturing
            );
            assert!(sim.end_capture(stream).is_none());
        });
    }
}

#[test]
fn the_exit_report_is_silent_only_when_all_is_released() {
    for vendor in Vendor::ALL {
        let clean = ending(vendor, "", |sim| Bench::new(open(sim, 0)).finish(sim));
        assert_eq!(clean, (false, String::new()));
        let (_, report) = ending(vendor, "", |sim| drop(Bench::new(open(sim, 0))));
        let left = "left at exit: registrations 2, registered_bytes 131072, device_allocations 1, streams 1\n";
        assert!(report.ends_with(left), "{report}");
    }
    let (_, report) = ending(Vendor::Cuda, "report_leaks:0", |sim| {
        let bench = Bench::new(open(sim, 0));
        unsafe { libc::munmap(bench.source.as_ptr().cast(), LEN) };
    });
    assert!(
        report.starts_with("cuda simulator: violation: ") && report.lines().count() == 1,
        "{report}"
    );
}

#[test]
fn a_forked_child_is_refused_or_aborted() {
    for (settings, expected) in [("", 0), ("abort_after_fork", libc::SIGABRT)] {
        on_each(&Vendor::ALL, settings, |sim| unsafe {
            let (device, range, mut status) = (open(sim, 0), pages(), -1);
            match libc::fork() {
                0 => libc::_exit(register(&device, range).is_ok().into()),
                child => libc::waitpid(child, &mut status, 0),
            };
            assert_eq!(status & 0xff7f, expected);
        });
    }
}

#[test]
fn a_call_after_the_exit_hook_is_refused_or_aborted() {
    extern "C" fn late() {
        let why = hostpin_conformance::load(Vendor::Cuda).unwrap_err();
        assert_eq!(why.code_name(), "CUDA_ERROR_DEINITIALIZED");
    }
    for settings in ["", "abort_after_exit"] {
        let (aborted, text) = ending(Vendor::Cuda, settings, |sim| {
            unsafe { libc::atexit(late) };
            open(sim, 0);
        });
        assert_eq!(
            (aborted, text.contains("exit hook")),
            (!settings.is_empty(), !settings.is_empty())
        );
    }
}

#[test]
fn a_misspelled_setting_stops_the_run() {
    let (aborted, text) = ending(Vendor::Rocm, "fail:regster=2", |_| ());
    assert!(aborted && text.contains("`fail:regster=2`"), "{text}");
    on_each(&[Vendor::Rocm], "", |sim| {
        sim.fail("advise", Status::NotPermitted)
    });
}
