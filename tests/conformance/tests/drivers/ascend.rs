//! The `npu` driver where Ascend differs from the others, and its simulator's rules.

use accelerator_api::{
    Capabilities, ErrorKind, HostRange, RegisterFlags, StreamHandle, Token, Traits,
};
use hostpin_conformance::load;
use hostpin_testkit::{Isolated, Sim, Status, Vendor, isolated, page_size, vm_locked};

use crate::loading::{refusal, use_library_without};
use crate::{Bench, LEN, on_each, open, pages, part, register, unregister};

const MAPPED: u32 = 2;
const PINNED: u32 = 0x1000_0000;

fn on_ascend(settings: &str, body: impl Fn(Sim)) {
    on_each(&[Vendor::Npu], settings, body);
}

/// Calls the simulator's `aclrtHostRegisterV2` with no driver in between.
fn raw_register(sim: Sim, address: usize, len: usize, flags: u32) -> i32 {
    type Register = unsafe extern "C" fn(usize, usize, u32) -> i32;
    unsafe { sim.symbol::<Register>("aclrtHostRegisterV2")(address, len, flags) }
}

#[test]
fn the_simulator_wants_a_context_whole_pages_the_mapped_flag_and_a_modest_size() {
    on_ascend("", |sim| {
        let (start, page) = (pages().start(), page_size());
        load(Vendor::Npu).unwrap();
        assert_eq!(raw_register(sim, start, page, MAPPED), 107_002);
        open(sim, 0);
        assert_eq!(raw_register(sim, start + 64, page, MAPPED), 107_000);
        assert_eq!(raw_register(sim, start, page - 64, MAPPED), 107_000);
        assert_eq!(raw_register(sim, start, page, 0), 107_000);
        assert_eq!(raw_register(sim, start, 250 << 30, MAPPED), 207_001);
        sim.set("version:240100");
        assert_eq!(raw_register(sim, start, page, MAPPED), 207_000);
        sim.set("version:250000,report_leaks:0");
        assert_eq!(raw_register(sim, start, page, PINNED), 0);
        assert!(sim.take_violations()[0].contains("mapped flag"));
        assert_eq!(raw_register(sim, start, page, MAPPED), 507_910);
    });
}

#[test]
fn a_device_states_its_facts_without_getting_a_context() {
    on_ascend("devices:2,device_memory:32GiB", |sim| {
        let driver = load(Vendor::Npu).unwrap();
        assert!(driver.describe().starts_with("Ascend driver 25.5.0"));
        let info = driver.device_info(1).unwrap();
        assert_eq!(info.pci_id.as_deref(), Some("feed:3c:00.0"));
        assert_eq!(
            (info.total_memory, info.alignment),
            (Some(32 << 30), page_size())
        );
        assert!(info.max_registration.unwrap() <= 100 << 30);
        assert_eq!((info.traits, sim.contexts()), (Traits::empty(), vec![]));
    });
}

#[test]
fn an_old_kernel_driver_and_a_machine_without_a_device_are_refused_by_name() {
    on_ascend("version:240100", |_| {
        refusal(
            Vendor::Npu,
            ErrorKind::Unavailable,
            "driver 24.1.0 is too old",
        );
    });
    on_ascend("devices:0", |_| {
        refusal(Vendor::Npu, ErrorKind::NoDevice, "ACL_ERROR_RT_NO_DEVICE");
    });
}

#[test]
fn a_library_that_a_framework_has_started_is_used_and_its_thread_is_left_alone() {
    on_ascend("devices:2", |sim| {
        load(Vendor::Npu).unwrap();
        sim.use_device(1);
        let bench = Bench::new(open(sim, 0));
        assert_eq!(sim.calls("aclInit"), 2);
        bench.round_trip();
        assert!(
            sim.registrations()
                .iter()
                .all(|it| (it.flags, it.device) == (MAPPED, 0))
        );

        let why = register(&bench.device, bench.source).unwrap_err();
        assert_eq!(
            (why.kind(), why.code()),
            (ErrorKind::AlreadyRegistered, 507_910)
        );
        assert!(why.message().contains("registered twice"), "{why}");
        bench.finish(sim);
        let thread = ["current_device", "last_error", "capture_mode"].map(|it| sim.get(it));
        assert_eq!(thread, [1, 0, 0]);
    });
}

#[test]
fn an_event_is_not_finished_although_asking_about_it_succeeds() {
    on_ascend("", |sim| unsafe {
        let bench = Bench::new(open(sim, 0));
        let (device, event) = (&bench.device, bench.device.create_event().unwrap());
        sim.hold_all();
        bench.upload(bench.stream);
        device.record_event(event, bench.stream).unwrap();
        assert_eq!(device.query_event(event), Ok(false));
        sim.release_all();
        sim.drain();
        assert_eq!(device.query_event(event), Ok(true));
        device.destroy_event(event).unwrap();
        bench.finish(sim);
    });
}

#[test]
fn a_busy_stream_is_given_up_at_once_and_destroyed_when_it_is_idle() {
    on_ascend("", |sim| {
        let bench = Bench::new(open(sim, 0));
        let busy = bench.device.create_stream().unwrap();
        sim.hold_all();
        bench.upload(busy);
        unsafe { bench.device.destroy_stream(busy) }.unwrap();
        assert_eq!(sim.calls("stream_destroy"), 0);
        sim.release_all();
        sim.drain();
        bench.finish(sim);
    });
}

#[test]
fn a_capture_survives_pinning_and_a_wait_for_its_stream() {
    on_ascend("", |sim| {
        let device = open(sim, 0);
        let captured = sim.create_stream();
        sim.begin_capture(captured);
        let bench = Bench::new(device);
        let stream = StreamHandle(captured as u64);
        assert_eq!(unsafe { bench.device.is_capturing(stream) }, Ok(true));
        let why = unsafe { bench.device.synchronize_stream(stream) }.unwrap_err();
        assert_eq!(why.kind(), ErrorKind::Capturing);
        bench.round_trip();
        bench.finish(sim);
        assert!(sim.end_capture(captured).is_some());
    });
}

#[test]
fn a_chip_that_cannot_capture_still_copies() {
    on_ascend("fail:capture=not_supported", |sim| {
        let bench = Bench::new(open(sim, 0));
        assert_eq!(
            unsafe { bench.device.is_capturing(bench.stream) },
            Ok(false)
        );
        bench.round_trip();
        bench.finish(sim);
    });
}

#[test]
fn an_older_library_registers_with_the_older_call() {
    isolated(|| {
        use_library_without(
            Vendor::Npu,
            &["aclrtHostRegisterV2", "aclrtHostGetDevicePointer"],
        );
        let sim = Sim::load(Vendor::Npu);
        let bench = Bench::new(open(sim, 0));
        assert!(
            !bench
                .device
                .info()
                .capabilities
                .contains(Capabilities::DEVICE_POINTERS)
        );
        assert_eq!(sim.calls("aclrtHostRegister"), 2);
        bench.round_trip();
        bench.finish(sim);
    });
}

#[test]
fn mapped_memory_from_the_allocator_is_released_whole_whichever_step_fails() {
    on_ascend("", |sim| unsafe {
        let device = open(sim, 0);
        sim.fail_nth("register", 1, Status::OutOfMemory);
        device.alloc_host(100, RegisterFlags::MAPPED).unwrap_err();
        sim.assert_clean();

        let (start, token) = device.alloc_host(100, RegisterFlags::MAPPED).unwrap();
        let range = HostRange::new(start.as_ptr(), 100).unwrap();
        let first = device.device_pointer(range, token).unwrap();
        assert_eq!(
            device.device_pointer(part(range, 99, 1), token),
            Ok(first + 99)
        );
        for step in ["unregister", "host_free"] {
            sim.fail_nth(step, 1, Status::Unknown);
            device.free_host(range, token).unwrap_err();
        }
        device.free_host(range, token).unwrap();
        sim.assert_clean();
    });
}

#[test]
fn on_an_old_kernel_pages_are_locked_first_and_only_while_registered() {
    let child = Isolated::new()
        .simulator(Vendor::Npu)
        .memlock(LEN + LEN / 2);
    child.run(|| {
        // From here on the kernel calls itself Linux 2.6.
        const UNAME26: libc::c_ulong = 0x2_0000;
        assert_ne!(unsafe { libc::personality(UNAME26) }, -1);
        let sim = Sim::load(Vendor::Npu);
        let (device, range) = (open(sim, 0), pages());
        assert!(device.info().traits.contains(Traits::MEMLOCK_APPLIES));
        assert_eq!(raw_register(sim, range.start(), LEN, MAPPED), 507_899);

        sim.fail_nth("register", 1, Status::OutOfMemory);
        register(&device, range).unwrap_err();
        assert_eq!(vm_locked(), 0);
        register(&device, range).unwrap();
        register(&device, range).unwrap_err();
        let why = register(&device, pages()).unwrap_err();
        assert!(why.to_string().contains("ulimit -l"), "{why}");
        assert_eq!(vm_locked(), LEN);
        unregister(&device, range).unwrap();
        assert_eq!(vm_locked(), 0);
        sim.assert_clean();
    });
}

#[test]
fn a_frameworks_registration_has_a_device_pointer_and_is_seen() {
    on_ascend("report_leaks:0", |sim| {
        let (device, range) = (open(sim, 0), pages());
        assert_eq!(raw_register(sim, range.start(), LEN, MAPPED), 0);
        assert_eq!(device.is_registered(range.end() - 1), Ok(true));
        let address = unsafe { device.device_pointer(range, Token::NONE) }.unwrap();
        assert_ne!(address, range.start() as u64);
    });
}
