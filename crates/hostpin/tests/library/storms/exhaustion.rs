//! The kernel's real limits: locked memory, address space, mappings and descriptors.

use std::fs::{self, File};

use hostpin::{Backing, ErrorKind, PinOptions, PinState, Reason};
use hostpin_testkit::{Vendor, page_size, require, vm_locked};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::with_workers;
use super::worker::{Storm, Worker};
use crate::rig::{KIB, MIB, Raw, Rig, at, pattern, refused, required, setup, warnings};

/// Runs `body` with a soft limit lowered.
fn limited(resource: Resource, limit: usize, body: impl FnOnce()) {
    let (before, current) = (getrlimit(resource), Some(limit as u64));
    setrlimit(resource, Rlimit { current, ..before }).unwrap();
    body();
    setrlimit(resource, before).unwrap();
}

fn round_trip(rig: Rig, len: usize) -> PinState {
    let (stream, data) = (rig.gpu.stream().unwrap(), pattern(1, len));
    let copy = stream.upload_slice(&data, rig.device(len), 0).unwrap();
    let copy = stream.download(copy.wait().unwrap(), rig.gpu.alloc::<u8>(len).unwrap());
    let (_, back) = copy.unwrap().wait().unwrap();
    assert!(*back == data);
    back.state()
}

#[test]
fn under_any_memlock_limit_everything_works_with_one_warning() {
    for limit in [8 * MIB, 64 * KIB, 0] {
        setup().with(|child| child.memlock(limit)).on_host(|rig| {
            assert_eq!(
                round_trip(rig, 9 * MIB),
                PinState::Pageable(Reason::Memlock)
            );
            let strict = rig.gpu.region(Backing::Anonymous(limit + 1), &required());
            refused(
                strict,
                ErrorKind::MemlockLimit,
                &["RLIMIT_MEMLOCK", "ulimit -l"],
            );
            let storm = Storm::new(rig);
            let workers = with_workers(&storm, || storm.advance(600));
            workers.into_iter().for_each(Worker::finish);
            assert!(storm.errors() == 0 && storm.verified() > 0, "{storm}");
            assert_eq!((warnings(""), warnings("RLIMIT_MEMLOCK")), (1, 1));
            // All of the limit can still be had, and by force from idle memory.
            assert_eq!(rig.region(limit).len(), vm_locked());
        });
    }
}

#[test]
fn an_exhausted_address_space_is_an_error_after_idle_memory_has_made_way() {
    setup().on(Vendor::Cuda, |rig| {
        round_trip(rig, 64 * MIB);
        let pages = fs::read_to_string("/proc/self/statm").unwrap();
        let pages: usize = pages.split(' ').next().unwrap().parse().unwrap();
        limited(Resource::As, pages * page_size() + 16 * MIB, || {
            let (gpu, options, words) = (rig.gpu, PinOptions::default(), &["ulimit -v"]);
            let fits_once_the_pool_is_trimmed = gpu.region(Backing::Anonymous(48 * MIB), &options);
            assert_eq!(fits_once_the_pool_is_trimmed.unwrap().state(), rig.pinned());
            refused(gpu.alloc::<u8>(256 * MIB), ErrorKind::OutOfMemory, words);
            for backing in [Backing::Anonymous, Backing::Memfd] {
                let region = gpu.region(backing(256 * MIB), &options);
                refused(region, ErrorKind::OutOfMemory, words);
            }
            assert_eq!(gpu.alloc::<u8>(MIB).unwrap().state(), rig.pinned());
        });
    });
}

#[test]
fn filling_the_address_space_ends_in_an_error_and_not_an_abort() {
    for (policy, len) in [
        ("never", 64),
        ("never", 100 * KIB),
        ("never", 9 * MIB),
        ("prefer", 64),
        ("prefer", 9 * MIB),
    ] {
        // With one arena, glibc's heap grows in small steps, as a program's main thread's does.
        let setup = setup()
            .conf(&format!("pin:{policy},threads:4"))
            .env("MALLOC_ARENA_MAX", "1");
        setup.on(Vendor::Cuda, |rig| {
            let mut kept = Vec::with_capacity(1 << 20);
            let pages = fs::read_to_string("/proc/self/statm").unwrap();
            let pages: usize = pages.split(' ').next().unwrap().parse().unwrap();
            limited(Resource::As, pages * page_size() + 24 * MIB, || {
                let error = loop {
                    match rig.gpu.alloc::<u8>(len) {
                        Ok(buffer) => kept.push(buffer),
                        Err(error) => break error,
                    }
                };
                refused(Err::<(), _>(error), ErrorKind::OutOfMemory, &["ulimit -v"]);
                assert!(!kept.is_empty());
                kept.clear();
            });
        });
    }
}

/// Uses up the process's mappings while `body` runs.
fn without_mappings(rig: Rig, most: usize, body: impl FnOnce()) {
    let (page, len) = (page_size(), 2 * most * page_size());
    let start = Raw::new(rig.gpu, len).start;
    let split = |offset| {
        // SAFETY: nothing uses these pages.
        unsafe { libc::mprotect(at(start + offset).cast(), page, libc::PROT_NONE) == 0 }
    };
    assert!(!(page..len).step_by(2 * page).all(split));
    body();
    // SAFETY: as above.
    unsafe { libc::munmap(at(start).cast(), len) };
}

#[test]
#[ignore = "needs few enough mappings to use up"]
fn at_the_limit_of_mappings_calls_name_it_and_succeed_when_repeated_later_where_possible() {
    let most = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let most: usize = most.trim().parse().unwrap();
    require(
        most <= 1 << 20,
        "a vm.max_map_count that is small enough to use up",
    );
    setup().on_host(|rig| {
        let (raw, words) = (Raw::new(rig.gpu, 8 * MIB), &["vm.max_map_count"]);
        // Locked neighbours make one mapping, which unlocking the middle one must split.
        for index in 0..3 {
            raw.register(index * MIB, MIB).unwrap();
        }
        without_mappings(rig, most, || {
            refused(raw.unregister(MIB), ErrorKind::OutOfMemory, words);
            refused(raw.register(5 * MIB, MIB), ErrorKind::OutOfMemory, words);
            refused(rig.gpu.stream(), ErrorKind::OutOfMemory, &["thread"]);
            assert_eq!(
                (vm_locked(), rig.stats().registered.current),
                (3 * MIB, 3 << 20)
            );
        });
        (0..3).for_each(|index| raw.unregister(index * MIB).unwrap());
        assert_eq!(round_trip(rig, MIB), PinState::Locked);
    });
}

#[test]
fn where_no_thread_can_start_the_caller_does_the_work() {
    setup().conf("threads:4").on(Vendor::Rocm, |rig| {
        for call in [libc::SYS_clone3, libc::SYS_clone] {
            crate::rig::make_fail(call, None, libc::EAGAIN);
        }
        drop(rig.region(32 * MIB));
        assert_eq!((rig.pinned_bytes(), rig.sim().nonresident_pages()), (0, 0));
    });
}

#[test]
fn without_descriptors_private_memory_still_pins_and_shared_memory_says_why_not() {
    setup().on_host(|rig| {
        limited(Resource::Nofile, 32, || {
            let _all: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            assert_eq!(round_trip(rig, MIB), PinState::Locked);
            assert_eq!(
                rig.gpu.register(vec![1_u8; KIB]).unwrap().state(),
                PinState::Locked
            );
            let shared = rig.gpu.region(Backing::Memfd(MIB), &required());
            refused(shared, ErrorKind::Os, &["Too many open files"]);
        });
    });
}
