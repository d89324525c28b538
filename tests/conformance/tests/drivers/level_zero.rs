//! The `xpu` driver, and its simulator's rules.

use std::os::fd::AsRawFd;

use accelerator_api::{Capabilities, ErrorKind, RegisterFlags, Traits};
use hostpin_conformance::load;
use hostpin_testkit::{Sim, Vendor, page_size};

use crate::loading::refusal;
use crate::{LEN, map, on_each, open, pages, part, register, unregister};

const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;

fn on_level_zero(settings: &str, body: impl Fn(Sim)) {
    on_each(&[Vendor::Xpu], settings, body);
}

#[test]
fn a_device_states_its_facts_without_getting_a_context() {
    on_level_zero("devices:2", |sim| {
        let driver = load(Vendor::Xpu).unwrap();
        assert!(driver.describe().starts_with("Level Zero 1.14 ("));
        let info = driver.device_info(1).unwrap();
        assert_eq!(
            info.name,
            "Simulated xpu device 1 (01020304-0506-0708-090a-0b0c0d0e0f10)"
        );
        assert_eq!(info.pci_id.as_deref(), Some("feed:3c:00.0"));
        assert_eq!(
            (info.alignment, info.max_registration),
            (page_size(), Some(4 << 30))
        );
        assert_eq!((info.traits, sim.contexts()), (Traits::empty(), vec![]));
    });
}

#[test]
fn a_setting_for_an_operation_that_it_lacks_is_no_mistake() {
    on_level_zero("fail:copy=already_registered,delay:event_sync=1ms", |sim| {
        open(sim, 0);
        assert_eq!(sim.get("injected"), 0);
    });
}

#[test]
fn a_loader_without_a_device_says_so() {
    on_level_zero("devices:0", |_| {
        refusal(
            Vendor::Xpu,
            ErrorKind::NoDevice,
            "GPU driver is not installed",
        );
    });
}

#[test]
fn memory_is_mapped_for_the_device_that_was_opened() {
    on_level_zero("devices:3", |sim| {
        let (device, range) = (open(sim, 2), pages());
        register(&device, range).unwrap();
        assert_eq!(
            (sim.registrations()[0].device, sim.contexts()),
            (2, vec![2])
        );
        unregister(&device, range).unwrap();
        sim.assert_clean();
    });
}

#[test]
fn opening_a_device_again_makes_no_second_context() {
    on_level_zero("", |sim| {
        let driver = load(Vendor::Xpu).unwrap();
        let _opened = [0, 0].map(|ordinal| driver.open(ordinal).unwrap());
        assert_eq!(sim.calls("context"), 1);
    });
}

#[test]
fn an_overlap_with_someone_elses_mapping_never_reaches_the_library() {
    on_level_zero("", |sim| {
        let (device, range, half) = (open(sim, 0), pages(), LEN / 2);
        let theirs = part(range, half / 2, half);
        sim.register_foreign(theirs.start(), half).unwrap();
        for ours in [theirs, part(range, 0, half), part(range, half, half)] {
            assert_eq!(
                register(&device, ours).unwrap_err().kind(),
                ErrorKind::AlreadyRegistered
            );
        }
        assert_eq!(sim.calls("register"), 0);
        // One that lies wholly inside cannot be seen, and the library does not refuse it.
        register(&device, range).unwrap();
        assert!(sim.take_violations()[0].contains("overlaps"));
    });
}

#[test]
fn shared_memory_and_files_are_refused_with_the_reason() {
    on_level_zero("", |sim| {
        let (device, file) = (open(sim, 0), tempfile::tempfile().unwrap());
        file.set_len(LEN as u64).unwrap();
        let shared = map(WRITABLE, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
        for range in [shared, map(WRITABLE, libc::MAP_PRIVATE, file.as_raw_fd())] {
            let why = register(&device, range).unwrap_err();
            assert_eq!(why.kind(), ErrorKind::Unsupported);
            assert!(why.message().contains("shared memory or files"), "{why}");
        }
        sim.assert_clean();
    });
}

#[test]
fn read_only_pages_need_the_flag() {
    on_level_zero("", |sim| {
        let device = open(sim, 0);
        let range = map(libc::PROT_READ, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1);
        register(&device, range).unwrap_err();
        unsafe { device.register_host_memory(range, RegisterFlags::READ_ONLY) }.unwrap();
        unregister(&device, range).unwrap();
        sim.assert_clean();
    });
}

#[test]
fn a_driver_without_the_extension_does_not_claim_to_register() {
    on_level_zero("version:113", |_| {
        let driver = load(Vendor::Xpu).unwrap();
        assert!(
            driver
                .describe()
                .contains("ZE_extension_external_memmap_sysmem")
        );
        assert_eq!(
            driver.device_info(0).unwrap().capabilities,
            Capabilities::QUERY
        );
    });
}

#[test]
fn memory_that_a_driver_allocated_instead_of_mapping_is_given_back() {
    on_level_zero("", |sim| {
        let device = open(sim, 0);
        sim.set("version:113");
        assert_eq!(
            register(&device, pages()).unwrap_err().kind(),
            ErrorKind::Unsupported
        );
        sim.assert_clean();
    });
}
