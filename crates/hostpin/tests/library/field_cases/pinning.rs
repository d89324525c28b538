//! Slow pins, huge pins, and what a pin leaves behind in the vendor's library.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use hostpin::{Accelerator, Backing, ErrorKind, PinState};
use hostpin_testkit::{Sim, Status, Vendor, mapping_at};

use crate::rig::{MIB, Raw, make_fail, pattern, refused, required, setup};

#[test]
fn the_driver_finds_every_page_resident() {
    setup().on_simulators(|rig| {
        let (gpu, len) = (rig.gpu, 16 * MIB + 1);
        rig.region(len);
        gpu.alloc::<u8>(len).unwrap();
        gpu.register(vec![0_u8; 4 * len]).unwrap();
        (gpu.region(Backing::Memfd(len), &required().chunk(MIB))).unwrap();
        assert_eq!(rig.sim().nonresident_pages(), 0);
        assert!(rig.stats().registered_bytes >= 7 * len as u64);
    });
}

#[test]
fn another_threads_copies_go_through_between_the_chunks_of_a_large_pin() {
    let costly = setup().sim("register_cost:100us");
    costly.on(Vendor::Cuda, |rig| {
        let (stream, between) = (rig.gpu.stream().unwrap(), Arc::new(AtomicUsize::new(0)));
        let count = Arc::clone(&between);
        let options = required().chunk(4 * MIB).progress(move |now| {
            let copy = || stream.upload(rig.region(64), rig.device(64))?.wait();
            thread::scope(|scope| scope.spawn(copy).join().unwrap().unwrap());
            count.fetch_or(1 << (now.registered / (4 * MIB)), Ordering::SeqCst);
            ControlFlow::Continue(())
        });
        let region = rig.gpu.region(Backing::Anonymous(32 * MIB), &options);
        assert_eq!(region.unwrap().chunks().unwrap().len(), 8);
        assert_eq!(between.load(Ordering::SeqCst), 0b1_1111_1111);
    });
}

#[test]
fn a_vendors_unstated_limit_is_an_error_that_chunks_get_around() {
    let limited = setup().sim("max_registration:8MiB");
    limited.on_simulators(|rig| {
        let region = |options| rig.gpu.region(Backing::Anonymous(25 * MIB), &options);
        assert!(region(required()).unwrap_err().driver_error().is_some());
        let chunked = region(required().chunk(8 * MIB)).unwrap();
        assert_eq!(
            (chunked.state(), rig.pinned_bytes()),
            (PinState::Registered, 25 * MIB)
        );
    });
}

#[test]
fn a_file_is_never_unmapped_while_registered_so_its_address_can_be_pinned_again() {
    setup().everywhere(|rig| {
        let (file, mut addresses) = (tempfile::tempfile_in("/dev/shm").unwrap(), HashSet::new());
        file.set_len(MIB as u64).unwrap();
        for _ in 0..100 {
            let backing = Backing::Fd(file.try_clone().unwrap().into());
            let region = rig.gpu.region(backing, &required()).unwrap();
            addresses.insert(region.as_ptr());
            drop(region);
            hostpin::trim().unwrap();
        }
        assert!(addresses.len() < 100, "no address came twice");
        assert_eq!(rig.stats().failed_calls, 0);
    });
}

#[test]
fn a_failure_leaves_no_error_behind_for_the_frameworks_next_call() {
    setup().on_simulators(|rig| {
        let (sim, raw) = (rig.sim(), Raw::new(rig.gpu, MIB));
        sim.fail_nth("register", 1, Status::Unknown);
        refused(raw.register(0, MIB), ErrorKind::Driver, &[]);
        assert_eq!(sim.last_error(), 0);
        // Asking about ordinary memory and polling a busy stream are failures to some vendors.
        rig.gpu.query(crate::rig::at(raw.start)).unwrap();
        assert_eq!(sim.last_error(), 0);
        let stream = rig.gpu.stream().unwrap();
        sim.hold_all();
        assert!(!stream.record().unwrap().is_done().unwrap());
        assert_eq!(sim.last_error(), 0);
        sim.release_all();
    });
}

#[test]
fn pinning_for_one_device_opens_no_context_on_another_and_keeps_the_callers() {
    for vendor in Vendor::ALL {
        setup().sim("devices:3").bare(Some(vendor)).run(|| {
            let sim = Sim::load(vendor);
            sim.use_device(2);
            let gpu = Accelerator::open(&format!("{}:1", vendor.driver())).unwrap();
            let work = || {
                // On SUPA, a thread that is put back on device 0 makes a context there.
                if vendor == Vendor::Supa {
                    sim.use_device(2);
                }
                let before = sim.current_device();
                let (buffer, device) = (gpu.alloc::<u8>(MIB), gpu.alloc_device::<u8>(MIB));
                let copy = gpu
                    .stream()
                    .unwrap()
                    .upload(buffer.unwrap(), device.unwrap());
                copy.unwrap().wait().unwrap();
                gpu.register(pattern(1, MIB)).unwrap();
                hostpin::trim().unwrap();
                assert_eq!(sim.current_device(), before);
            };
            thread::scope(|scope| scope.spawn(work).join().unwrap());
            work();
            assert_eq!(
                (sim.contexts(), sim.current_device()),
                (vec![1, 2], Some(2))
            );
        });
    }
}

#[test]
fn huge_pages_are_advised_unless_switched_off_and_a_refusal_is_only_a_note() {
    setup().on(Vendor::Cuda, |rig| {
        let pinned = |options| {
            let region = (rig.gpu.region(Backing::Anonymous(32 * MIB), &options)).unwrap();
            let advised = mapping_at(region.as_ptr().addr()).unwrap().has_flag("hg");
            (advised, region.notes().join(""))
        };
        let (advised, note) = pinned(required());
        // A kernel may be built without them.
        assert_eq!(advised, note.is_empty(), "{note}");
        assert_eq!(pinned(required().huge_pages(false)), (false, String::new()));
        make_fail(libc::SYS_madvise, Some(libc::MADV_HUGEPAGE), libc::EINVAL);
        let (advised, note) = pinned(required());
        assert!(!advised && note.contains("no transparent huge pages"));
    });
}

#[test]
fn a_kernel_that_cannot_populate_still_pins_and_leaves_the_callers_bytes_alone() {
    setup().everywhere(|rig| {
        for advice in [libc::MADV_POPULATE_WRITE, libc::MADV_POPULATE_READ] {
            make_fail(libc::SYS_madvise, Some(advice), libc::EINVAL);
        }
        rig.region(5 * MIB).close().unwrap();
        assert_eq!(rig.simulator.map_or(0, |sim| sim.nonresident_pages()), 0);
        let mut half_touched = vec![0_u8; 2 * MIB];
        half_touched[..MIB].fill(7);
        let pinned = rig.gpu.register_with(half_touched, &required()).unwrap();
        assert!(*pinned == [vec![7; MIB], vec![0; MIB]].concat());
    });
}
