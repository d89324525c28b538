//! Memory stays while anything uses it, and goes afterwards.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use hostpin::{Backing, ErrorKind, Part, PinOptions, Policy, Region};
use hostpin_testkit::{Status, Vendor, page_size, wait_until};

use crate::rig::{KIB, MIB, Raw, Rig, address_of, at, pattern, refused, required, setup};

/// A region over memory that is never unmapped. Its owner is a clone of `owner`.
fn lend(rig: Rig, start: usize, len: usize, owner: &Arc<()>) -> Region {
    // SAFETY: the memory is never unmapped, and the tests order their uses of it.
    unsafe {
        rig.gpu
            .register_region(at(start), len, owner.clone(), &required())
    }
    .unwrap()
}

fn is_held(owner: &Arc<()>) -> bool {
    hostpin::trim().unwrap();
    Arc::strong_count(owner) > 1
}

#[test]
fn a_copy_keeps_the_nested_regions_that_its_parts_touch_and_no_others() {
    for by_address in [false, true] {
        setup().on(Vendor::Cuda, |rig| {
            let (start, stream) = (Raw::new(rig.gpu, MIB).start, rig.gpu.stream().unwrap());
            let [whole, touched, spared] = [(); 3].map(|()| Arc::new(()));
            let outer = Arc::new(lend(rig, start, MIB, &whole));
            let inner = [
                lend(rig, start + 4 * KIB, KIB, &touched),
                lend(rig, start + 8 * KIB, KIB, &spared),
            ];
            let parts = [
                Part::new(0, 0, 4 * KIB + 1),
                Part::new(9 * KIB, 9 * KIB, KIB),
            ];
            rig.sim().hold_all();
            if by_address {
                // SAFETY: the memory is never unmapped, and nothing writes to it.
                let host = unsafe { rig.gpu.borrow_host(at(start), MIB) }.unwrap();
                drop(stream.upload_parts(host, rig.device(MIB), &parts).unwrap());
            } else {
                drop(
                    stream
                        .upload_parts(outer.clone(), rig.device(MIB), &parts)
                        .unwrap(),
                );
            }
            drop((inner, outer));
            assert_eq!(
                [&whole, &touched, &spared].map(is_held),
                [true, true, false]
            );
            rig.sim().release_all();
            wait_until("the owners' drops", || {
                !is_held(&whole) && !is_held(&touched)
            });
        });
    }
}

#[test]
fn a_copy_by_address_keeps_a_pageable_buffer_too() {
    setup().conf("pin:never").on(Vendor::Cuda, |rig| {
        let buffer = rig.gpu.alloc::<u8>(MIB).unwrap();
        // SAFETY: nothing is copied.
        let borrowed = unsafe { rig.gpu.borrow_host(buffer.as_ptr(), KIB) }.unwrap();
        let held = || rig.gpu.pool().unwrap().stats().unwrap().held.current;
        drop(buffer);
        assert_eq!(held(), MIB as u64);
        drop(borrowed);
        assert_eq!(held(), 0);
    });
}

#[test]
fn dropped_regions_go_while_the_program_only_pins_and_drops() {
    setup().on_host(|rig| {
        let (start, owner) = (Raw::new(rig.gpu, 50 * page_size()).start, Arc::new(()));
        for step in 0..50 {
            let passed = Arc::new(AtomicBool::new(false));
            let fence = passed.clone();
            lend(rig, start + step * page_size(), page_size(), &owner)
                .keep_until(move || fence.load(SeqCst));
            assert_eq!(
                Arc::strong_count(&owner),
                2,
                "only this step's region waits"
            );
            passed.store(true, SeqCst);
        }
    });
}

#[test]
fn a_range_that_was_unmapped_before_its_unregistering_is_pinned_anew() {
    let map_at = |start: usize, len: usize| {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: the flag keeps the call from replacing anything.
        let mapped = unsafe {
            libc::mmap(
                at(start).cast(),
                len,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            )
        };
        assert_eq!(mapped.addr(), start);
    };
    // The hole is the whole range, or only its front, behind which `munlock` unlocks nothing.
    for hole in [MIB, page_size()] {
        setup().on_host(|rig| {
            let raw = Raw::new(rig.gpu, 2 * MIB);
            raw.register(MIB / 2, MIB).unwrap();
            // SAFETY: nothing uses these pages.
            unsafe { libc::munmap(at(raw.start + MIB / 2).cast(), hole) };
            raw.unregister(MIB / 2).unwrap();
            assert_eq!(rig.pinned_bytes(), 0);
            map_at(raw.start + MIB / 2, hole);
            assert_eq!(raw.register(MIB / 2, MIB).unwrap(), rig.pinned());
            assert_eq!(rig.pinned_bytes(), MIB);
            raw.unregister(MIB / 2).unwrap();
        });
    }
    // A vendor that keeps the old pages must not have them stand for the new ones.
    setup().on(Vendor::Cuda, |rig| {
        let raw = Raw::new(rig.gpu, 2 * MIB);
        raw.register(MIB / 2, MIB).unwrap();
        // SAFETY: nothing uses these pages.
        unsafe { libc::munmap(at(raw.start + MIB / 2).cast(), MIB) };
        rig.sim().fail_nth("unregister", 1, Status::Unknown);
        refused(raw.unregister(MIB / 2), ErrorKind::Driver, &[]);
        map_at(raw.start + MIB / 2, MIB);
        assert!(
            !rig.gpu
                .query(at(raw.start + MIB / 2))
                .unwrap()
                .state
                .is_pinned()
        );
        refused(raw.register(MIB / 2, MIB), ErrorKind::InUse, &["again"]);
        raw.unregister(MIB / 2).unwrap();
    });
}

#[test]
fn fences_and_owners_may_call_back_into_hostpin() {
    struct Busybody(Rig);
    impl Drop for Busybody {
        fn drop(&mut self) {
            drop(self.0.region(KIB));
            hostpin::trim().unwrap();
        }
    }
    setup().on_host(|rig| {
        let (start, passed) = (
            Raw::new(rig.gpu, MIB).start,
            Arc::new(AtomicBool::new(false)),
        );
        let polls = Arc::new(AtomicUsize::new(0));
        for step in 0..20 {
            // SAFETY: the memory is never unmapped.
            let region = unsafe {
                rig.gpu
                    .register_region(at(start + step * KIB), KIB, Busybody(rig), &required())
            };
            let (passed, polls) = (passed.clone(), polls.clone());
            region.unwrap().keep_until(move || {
                polls.fetch_add(1, SeqCst);
                drop((
                    hostpin::stats().unwrap(),
                    rig.gpu.alloc::<u8>(100 * KIB).unwrap(),
                ));
                passed.load(SeqCst)
            });
        }
        polls.store(0, SeqCst);
        hostpin::stats().unwrap();
        assert_eq!(polls.load(SeqCst), 20);
        passed.store(true, SeqCst);
    });
}

#[test]
fn a_progress_callback_that_registers_the_same_bytes_is_refused() {
    setup().on_host(|rig| {
        let (start, gpu) = (Raw::new(rig.gpu, MIB).start, rig.gpu);
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let options = required().progress(move |_| {
            // SAFETY: the memory is never unmapped.
            let inner = unsafe { gpu.register_region(at(start), KIB, (), &required()) };
            refused(inner, ErrorKind::InUse, &["this thread is registering"]);
            counted.fetch_add(1, SeqCst);
            std::ops::ControlFlow::Continue(())
        });
        // SAFETY: as above.
        unsafe { gpu.register_region(at(start), MIB, (), &options) }.unwrap();
        assert!(calls.load(SeqCst) > 0);
    });
}

#[test]
fn a_trims_time_limit_covers_all_its_releases_together() {
    setup().on(Vendor::Rocm, |rig| {
        let regions: Vec<_> = (0..200).map(|_| rig.region(KIB)).collect();
        // Each release is well within the limit, and together they take a minute.
        rig.sim().delay("unregister", Duration::from_millis(300));
        drop(regions);
        hostpin::trim().unwrap();
        assert!(rig.sim().registered_count() > 100);
        rig.sim().clear_faults();
    });
}

#[test]
fn a_device_that_is_slow_to_open_holds_up_no_other() {
    setup().sim("devices:2").on(Vendor::Cuda, |rig| {
        rig.sim().block("cuDevicePrimaryCtxRetain");
        let slow = std::thread::spawn(|| hostpin::Accelerator::open("cuda:1").unwrap());
        rig.sim().wait_until_blocked();
        assert_eq!(hostpin::Accelerator::open("cuda:0").unwrap(), rig.gpu);
        rig.sim().unblock("cuDevicePrimaryCtxRetain");
        slow.join().unwrap();
    });
}

#[test]
fn downloads_on_two_streams_fill_parts_of_one_shared_region_at_once() {
    for backing in [Backing::Anonymous, Backing::Memfd] {
        setup().on(Vendor::Cuda, |rig| {
            let cache = Arc::new(rig.gpu.region(backing(2 * MIB), &required()).unwrap());
            let sources = [0, 1].map(|half| (half, rig.device_with(&pattern(half as u64, MIB))));
            rig.sim().hold_all();
            let copies = sources.map(|(half, source)| {
                let (stream, part) = (rig.gpu.stream().unwrap(), Part::new(half * MIB, 0, MIB));
                stream
                    .download_parts(source, cache.clone(), &[part])
                    .unwrap()
            });
            assert!(
                cache.as_slice().is_err(),
                "a slice would see the bytes change"
            );
            rig.sim().release_all();
            copies
                .into_iter()
                .for_each(|copy| drop(copy.wait().unwrap()));
            let mut bytes = vec![0; 2 * MIB];
            cache.read_at(0, &mut bytes).unwrap();
            assert!(bytes == [pattern(0, MIB), pattern(1, MIB)].concat());
        });
    }
}

#[test]
fn no_download_writes_to_shared_memory_that_may_have_lent_a_slice() {
    setup().on(Vendor::Cuda, |rig| {
        let (stream, device) = (rig.gpu.stream().unwrap(), rig.device_with(&pattern(1, KIB)));
        // SAFETY: the memory outlives the copies, each of which is waited for.
        let source = unsafe { rig.gpu.borrow_device(address_of(&device) as u64, KIB) }.unwrap();
        let mut region = Arc::new(rig.region(KIB));
        stream
            .download(source, region.clone())
            .unwrap()
            .wait()
            .unwrap();
        assert!(region.as_slice().unwrap() == pattern(1, KIB));
        refused(
            stream.download(source, region.clone()),
            ErrorKind::InvalidInput,
            &["slice"],
        );
        Arc::get_mut(&mut region).unwrap().as_mut_slice().unwrap();
        stream.download(source, region).unwrap().wait().unwrap();

        let buffer = Arc::new(rig.gpu.alloc::<u8>(KIB).unwrap());
        refused(
            stream.download(source, buffer),
            ErrorKind::InvalidInput,
            &["read-only"],
        );
    });
}

#[test]
fn a_shortened_file_is_an_error_however_its_region_was_made() {
    setup().on_host(|rig| {
        let (file, options) = (
            tempfile::NamedTempFile::new().unwrap(),
            PinOptions::default().policy(Policy::Never),
        );
        file.as_file().set_len(MIB as u64).unwrap();
        let open = |append| {
            std::fs::File::options()
                .read(true)
                .write(true)
                .append(append)
                .open(&file)
                .unwrap()
        };
        let [plain, appending] = [false, true].map(|append| {
            rig.gpu
                .region(Backing::Fd(open(append).into()), &options)
                .unwrap()
        });
        // SAFETY: the other region keeps the mapping, and is dropped later.
        let lent = unsafe { rig.gpu.register_region(plain.as_ptr(), MIB, (), &options) }.unwrap();
        file.as_file().set_len(KIB as u64).unwrap();
        for mut region in [lent, plain, appending] {
            refused(
                region.read_at(MIB / 2, &mut [0; 8]),
                ErrorKind::Os,
                &["file"],
            );
            refused(region.write_at(MIB / 2, &[1; 8]), ErrorKind::Os, &["file"]);
            region.write_at(8, &[1; 8]).unwrap();
        }
        assert_eq!(file.as_file().metadata().unwrap().len(), KIB as u64);
    });
}
