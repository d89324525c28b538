//! The pages of shared memory: huge ones, those that others are faulting in, and core dumps.

use std::os::fd::AsRawFd;

use hostpin::Backing;
use hostpin_testkit::{Vendor, mapping_at, page_size};

use crate::rig::{MIB, Raw, at, make_fail, required, setup, warnings};

const MADV_COLLAPSE: libc::c_int = 25;

/// Whether this kernel puts shared memory in huge pages of 2 MiB on request, found by trial.
fn kernel_collapses(gpu: hostpin::Accelerator) -> bool {
    let start = at(Raw::new(gpu, 4 * MIB).start.next_multiple_of(2 * MIB));
    let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the pages that are replaced, written and collapsed are this function's own.
    unsafe {
        libc::mmap(
            start.cast(),
            2 * MIB,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        );
        start.write(1);
        page_size() == 4096 && libc::madvise(start.cast(), 2 * MIB, MADV_COLLAPSE) == 0
    }
}

#[test]
fn shared_memory_gets_huge_pages_if_the_kernel_has_them_and_is_quiet_if_not() {
    setup().on(Vendor::Cuda, |rig| {
        let huge_bytes = |backing, options| {
            let region = rig.gpu.region(backing, &options).unwrap();
            assert_eq!(
                (rig.sim().nonresident_pages(), region.notes()),
                (0, &[][..])
            );
            mapping_at(region.as_ptr().addr())
                .unwrap()
                .bytes("ShmemPmdMapped")
        };
        if kernel_collapses(rig.gpu) {
            let (name, len) = (format!("hostpin-test-huge-{}", std::process::id()), 8 * MIB);
            assert_eq!(huge_bytes(Backing::Memfd(len + 1), required()), len);
            assert_eq!(
                huge_bytes(Backing::Transient { name, len }, required()),
                len
            );
            assert_eq!(
                huge_bytes(Backing::Anonymous(len), required().share_on_fork(true)),
                len
            );
        }
        assert_eq!(
            huge_bytes(Backing::Memfd(8 * MIB), required().huge_pages(false)),
            0
        );
        make_fail(libc::SYS_madvise, Some(MADV_COLLAPSE), libc::EINVAL);
        huge_bytes(Backing::Memfd(8 * MIB), required());
        assert_eq!(warnings(""), 0);
    });
}

#[test]
fn pieces_that_another_process_has_claimed_are_left_to_it_until_the_end() {
    setup().conf("threads:1").on(Vendor::Cuda, |rig| {
        let file = rustix::fs::memfd_create("shared", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, 32 << 20).unwrap();
        let backing = Backing::Fd(file.try_clone().unwrap());
        // A lock that belongs to the descriptor conflicts with this process's, as another's would.
        let first_half = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: 1 << 62,
            l_len: 16 << 20,
            l_pid: 0,
        };
        // SAFETY: the kernel only reads the lock's description.
        let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &first_half) };
        assert_eq!(status, 0);
        let (tell, told) = std::sync::mpsc::channel();
        let options = required().progress(move |now| {
            let in_memory = rustix::fs::fstat(&file).unwrap().st_blocks as usize * 512;
            tell.send((in_memory, now.faulted_in)).unwrap();
            std::ops::ControlFlow::Continue(())
        });
        rig.gpu.region(backing, &options).unwrap();
        // The second half came in while the front was still empty, and then the front came too.
        let most_before_the_front = told.try_iter().filter(|(_, front)| *front == 0).max();
        assert!(
            most_before_the_front >= Some((12 * MIB, 0)),
            "{most_before_the_front:?}"
        );
        assert_eq!(rig.sim().nonresident_pages(), 0);
    });
}

#[test]
fn a_region_can_be_left_out_of_core_dumps_and_a_refusal_is_noted() {
    setup().on_host(|rig| {
        let region = |backing| {
            rig.gpu
                .region(backing, &required().dont_dump(true))
                .unwrap()
        };
        for region in [Backing::Anonymous(MIB), Backing::Memfd(MIB)].map(region) {
            assert!(mapping_at(region.as_ptr().addr()).unwrap().has_flag("dd"));
        }
        assert!(
            !mapping_at(rig.region(MIB).as_ptr().addr())
                .unwrap()
                .has_flag("dd")
        );
        make_fail(libc::SYS_madvise, Some(libc::MADV_DONTDUMP), libc::EINVAL);
        assert!(region(Backing::Memfd(MIB)).notes()[0].contains("core dumps"));
        assert_eq!(warnings("core dumps"), 1);
    });
}

#[test]
fn pages_of_one_gibibyte_are_used_or_a_note_says_why_not() {
    setup().on(Vendor::Cuda, |rig| {
        for backing in [Backing::Anonymous, Backing::HugePages, Backing::Memfd] {
            let region = rig
                .gpu
                .region(backing(MIB), &required().huge_page_size(1 << 30))
                .unwrap();
            let page = mapping_at(region.as_ptr().addr())
                .unwrap()
                .bytes("KernelPageSize");
            match region.notes() {
                [] => assert_eq!(page, 1 << 30),
                [note, ..] => assert!(page == page_size() && note.contains("stands in"), "{note}"),
            }
        }
    });
}
