//! Kernels that answer otherwise than today's Linux: gVisor, and a guest whose memory grows.

use std::ffi::{c_int, c_void};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use hostpin::{Backing, ErrorKind};
use hostpin_testkit::{Vendor, page_size, vm_rss};

use crate::rig::{MIB, Raw, at, make_fail, refused, required, setup};

static CALLS_EVERY_PAGE_RESIDENT: AtomicBool = AtomicBool::new(false);

/// Takes the place of the C library's function in this program, so that it can answer as gVisor.
#[unsafe(no_mangle)]
unsafe extern "C" fn mincore(start: *mut c_void, len: usize, pages: *mut u8) -> c_int {
    // SAFETY: the arguments are our caller's, who has a byte for each page.
    unsafe {
        let status = libc::syscall(libc::SYS_mincore, start, len, pages) as c_int;
        if status == 0 && CALLS_EVERY_PAGE_RESIDENT.load(Ordering::Relaxed) {
            pages.write_bytes(1, len.div_ceil(page_size()));
        }
        status
    }
}

fn become_gvisor() {
    CALLS_EVERY_PAGE_RESIDENT.store(true, Ordering::Relaxed);
    for advice in [libc::MADV_POPULATE_WRITE, libc::MADV_POPULATE_READ] {
        make_fail(libc::SYS_madvise, Some(advice), libc::EINVAL);
    }
}

fn set_memory(root: &Path, total: usize, available: usize) {
    let (total, available) = (total >> 10, available >> 10);
    fs::create_dir_all(root.join("proc")).unwrap();
    let text = format!("MemTotal: {total} kB\nMemAvailable: {available} kB\n");
    fs::write(root.join("proc/meminfo"), text).unwrap();
}

fn enter(root: &Path) {
    let mut config = hostpin::config().unwrap();
    config.sysroot = Some(root.into());
    hostpin::configure(config).unwrap();
}

#[test]
fn on_gvisor_the_callers_memory_is_faulted_in_before_the_driver_sees_it() {
    setup().on(Vendor::Cuda, |rig| {
        become_gvisor();
        let (memory, len) = (Raw::new(rig.gpu, 32 * MIB), 32 * MIB - 200);
        // SAFETY: the byte is in the new mapping.
        unsafe { at(memory.start + MIB).write(7) };
        let before = vm_rss();
        // The simulator cannot fault pages in on this kernel, so only hostpin does.
        memory.register(101, len).unwrap();
        assert!(vm_rss() > before + 24 * MIB);
        // SAFETY: as above.
        assert_eq!(unsafe { at(memory.start + MIB).read() }, 7);
        memory.unregister(101).unwrap();
    });
}

#[test]
fn on_gvisor_untouched_memory_must_fit_and_touched_memory_needs_no_room() {
    setup().on(Vendor::Cuda, |rig| {
        let (root, touched) = (tempfile::tempdir().unwrap(), vec![1_u8; 32 * MIB]);
        become_gvisor();
        set_memory(root.path(), 4096 * MIB, 16 * MIB);
        enter(root.path());
        let untouched = Raw::new(rig.gpu, 1024 * MIB).register(0, 1024 * MIB);
        refused(untouched, ErrorKind::OutOfMemory, &["MemAvailable"]);
        rig.gpu.register_with(touched, &required()).unwrap();
    });
}

#[test]
fn the_budget_grows_with_memory_that_is_plugged_in_later() {
    setup().on(Vendor::Cuda, |rig| {
        let root = tempfile::tempdir().unwrap();
        let region = || rig.gpu.region(Backing::Anonymous(16 * MIB), &required());
        set_memory(root.path(), 16 * MIB, 16 * MIB);
        enter(root.path());
        refused(region(), ErrorKind::OverBudget, &["MemTotal"]);
        set_memory(root.path(), 64 * MIB, 64 * MIB);
        region().unwrap();
    });
}
