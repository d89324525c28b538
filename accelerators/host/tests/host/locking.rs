//! Registered means resident and locked, and a failure names its cause and leaves nothing locked.

use std::fs::{self, File};
use std::io::Write;
use std::ptr::null_mut;

use accelerator_api::{ErrorKind, HostRange, RegisterFlags, Token};
use hostpin_testkit::{Isolated, isolated, mapping_at, page_size, require, vm_locked};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::device;

const PAGES: usize = 8;
const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const BOTH: [RegisterFlags; 2] = [RegisterFlags::empty(), RegisterFlags::READ_ONLY];

fn anonymous(pages: usize) -> HostRange {
    let (len, flags) = (pages * page_size(), MapFlags::PRIVATE | MapFlags::NORESERVE);
    let start = unsafe { mm::mmap_anonymous(null_mut(), len, ACCESS, flags) };
    HostRange::new(start.unwrap().cast(), len).unwrap()
}

fn page(range: HostRange, index: usize) -> HostRange {
    HostRange::new(
        range.as_ptr().wrapping_add(index * page_size()),
        page_size(),
    )
    .unwrap()
}

fn file(pages: usize) -> File {
    let mut file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for _ in 0..pages {
        file.write_all(&vec![7; page_size()]).unwrap();
    }
    file.sync_all().unwrap();
    file
}

fn mapped(file: &File, flags: MapFlags) -> HostRange {
    let len = PAGES * page_size();
    let start = unsafe { mm::mmap(null_mut(), len, ACCESS, flags, file, 0) };
    HostRange::new(start.unwrap().cast(), len).unwrap()
}

#[track_caller]
fn assert_refused(range: HostRange, kind: ErrorKind, cause: &str) {
    for flags in BOTH {
        let before = vm_locked();
        let error = unsafe { device().register_host_memory(range, flags) }.unwrap_err();
        assert!(error.message().contains(cause), "{error}");
        assert_eq!((error.kind(), vm_locked()), (kind, before));
    }
}

#[test]
fn untouched_pages_become_resident_and_locked_until_unregistered() {
    isolated(|| {
        let (device, range) = (device(), anonymous(PAGES));
        let known = |address| device.is_registered(address).unwrap();
        assert!(!known(range.start()));
        let token = unsafe { device.register_host_memory(range, RegisterFlags::PORTABLE) }.unwrap();
        assert_eq!(vm_locked(), range.len());
        assert_eq!(
            mapping_at(range.start()).unwrap().bytes("Locked"),
            range.len()
        );
        assert!(known(range.start()) && known(range.end() - 1));
        assert!(
            ![0, range.start() - 1, range.end(), usize::MAX]
                .into_iter()
                .any(known)
        );
        unsafe { device.unregister_host_memory(range, token) }.unwrap();
        assert_eq!((vm_locked(), known(range.start())), (0, false));
    });
}

#[test]
fn a_files_pages_are_neither_dirtied_nor_duplicated() {
    isolated(|| {
        for (sharing, flags) in [
            (MapFlags::PRIVATE, RegisterFlags::READ_ONLY),
            (MapFlags::SHARED, RegisterFlags::READ_ONLY),
            (MapFlags::SHARED, RegisterFlags::empty()),
        ] {
            let file = file(PAGES);
            // Where files live in memory, their pages are dirty from the start.
            let control = mapped(&file, MapFlags::SHARED);
            unsafe { control.as_ptr().read_volatile() };
            let began_clean = mapping_at(control.start()).unwrap().bytes("Private_Dirty") == 0;
            unsafe { mm::munmap(control.as_ptr().cast(), control.len()) }.unwrap();

            let range = mapped(&file, sharing);
            unsafe { device().register_host_memory(range, flags) }.unwrap();
            let mapping = mapping_at(range.start()).unwrap();
            assert_eq!(
                (mapping.bytes("Locked"), mapping.bytes("Anonymous")),
                (range.len(), 0)
            );
            assert_eq!(mapping.bytes("Private_Dirty") == 0, began_clean);
        }
    });
}

#[test]
fn the_limit_is_named_with_its_cure() {
    for limit in [0, (PAGES - 1) * page_size()] {
        Isolated::new().memlock(limit).run(|| {
            assert_refused(
                anonymous(PAGES),
                ErrorKind::OutOfMemory,
                "RLIMIT_MEMLOCK is",
            );
            assert_refused(anonymous(PAGES), ErrorKind::OutOfMemory, "ulimit -l");
        });
    }
}

#[test]
fn hitting_the_limit_leaves_anothers_lock_alone() {
    Isolated::new().memlock(2 * page_size()).run(|| {
        let range = anonymous(PAGES);
        unsafe { mm::mlock(range.as_ptr().cast(), 1) }.unwrap();
        assert_refused(range, ErrorKind::OutOfMemory, "RLIMIT_MEMLOCK");
    });
}

#[test]
fn a_hole_is_named_and_the_pages_before_it_are_unlocked() {
    isolated(|| {
        for index in [0, 3] {
            let range = anonymous(PAGES);
            unsafe { mm::munmap(page(range, index).as_ptr().cast(), page_size()) }.unwrap();
            assert_refused(range, ErrorKind::InvalidValue, "is not mapped");
        }
    });
}

#[test]
fn missing_backing_is_named_and_undone() {
    isolated(|| {
        assert_refused(
            mapped(&file(2), MapFlags::SHARED),
            ErrorKind::InvalidValue,
            "no backing",
        );
        let range = anonymous(PAGES);
        unsafe { mm::mprotect(page(range, 3).as_ptr().cast(), 1, MprotectFlags::empty()) }.unwrap();
        assert_refused(range, ErrorKind::InvalidValue, "inaccessible");
    });
}

#[test]
#[ignore = "needs few enough mappings to use up"]
fn running_out_of_mappings_is_named_where_possible() {
    let most = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    let most: usize = most.trim().parse().unwrap();
    require(
        most <= 1 << 20,
        "a vm.max_map_count that is small enough to use up",
    );
    isolated(|| {
        let (device, filler) = (device(), anonymous(most + 8));
        let split = |index| unsafe {
            mm::mprotect(page(filler, index).as_ptr().cast(), 1, MprotectFlags::READ)
        };
        assert!((0..most).step_by(2).any(|index| split(index).is_err()));
        let range = page(filler, most + 4);
        let outcome = unsafe { device.register_host_memory(range, RegisterFlags::empty()) };
        let locked = vm_locked();
        unsafe { mm::munmap(filler.as_ptr().cast(), filler.len()) }.unwrap();
        assert!(outcome.unwrap_err().message().contains("vm.max_map_count"));
        assert_eq!(locked, 0);
        let error = unsafe { device.unregister_host_memory(range, Token::NONE) }.unwrap_err();
        assert!(error.message().contains("is not mapped"), "{error}");
    });
}
