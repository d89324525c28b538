//! Running out of memory, and giving it back.

use std::fs;
use std::path::Path;

use hostpin::{AllocOptions, Backing, ErrorKind, PinOptions, Policy};
use hostpin_testkit::{Vendor, vm_rss};

use crate::rig::{MIB, Rig, pattern, refused, required, setup};

/// Puts the process in an unlimited cgroup, whose parent has `limit` with `used` in use.
fn enter_container(root: &Path, limit: usize, used: usize) {
    let mounts = "35 24 0:30 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw";
    for (path, text) in [
        (
            "proc/meminfo",
            "MemTotal: 99999999 kB\nMemAvailable: 99999999 kB",
        ),
        ("proc/self/cgroup", "0::/job/step"),
        ("proc/self/mountinfo", mounts),
        ("sys/fs/cgroup/job/memory.max", &limit.to_string()),
        ("sys/fs/cgroup/job/memory.current", &used.to_string()),
        ("sys/fs/cgroup/job/step/memory.max", "max"),
    ] {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), format!("{text}\n")).unwrap();
    }
    let mut config = hostpin::config().unwrap();
    config.sysroot = Some(root.into());
    hostpin::configure(config).unwrap();
}

#[test]
fn a_parent_cgroups_limit_refuses_memory_before_a_page_is_touched() {
    setup().on(Vendor::Cuda, |rig| {
        let (root, resident) = (tempfile::tempdir().unwrap(), vm_rss());
        enter_container(root.path(), 512 * MIB, 0);
        let untouched = PinOptions::default().progress(|_| unreachable!("a page was touched"));
        let region = |options| rig.gpu.region(Backing::Anonymous(600 * MIB), &options);
        let strict = region(untouched.clone().policy(Policy::Require));
        refused(strict, ErrorKind::OverBudget, &["600.0 MiB", "512.0 MiB"]);
        refused(
            region(untouched),
            ErrorKind::OutOfMemory,
            &["even as pageable"],
        );
        let buffer = rig.gpu.alloc::<u8>(600 * MIB);
        refused(buffer, ErrorKind::OutOfMemory, &["even as pageable"]);
        assert!(vm_rss() < resident + 64 * MIB);
    });
}

#[test]
fn limits_that_could_not_be_read_at_first_bind_once_they_can() {
    setup().on(Vendor::Cuda, |rig| {
        let root = tempfile::tempdir().unwrap();
        let meminfo = root.path().join("proc/meminfo");
        enter_container(root.path(), usize::MAX, 0);
        fs::remove_file(&meminfo).unwrap();
        assert_eq!(rig.gpu.pin_limit(), Ok(u64::MAX));
        fs::write(meminfo, "MemTotal: 400 kB\n").unwrap();
        assert_eq!(rig.gpu.pin_limit(), Ok(300 << 10));
    });
}

#[test]
fn the_ttm_limit_caps_the_default_budget_on_rocm_alone() {
    setup().on_each(&[Vendor::Rocm, Vendor::Cuda], |rig| {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("sys/module/ttm/parameters");
        fs::create_dir_all(&folder).unwrap();
        let pages = 8 * MIB / hostpin_testkit::page_size();
        fs::write(folder.join("pages_limit"), format!("{pages}\n")).unwrap();
        enter_container(root.path(), 64 * MIB, 0);
        let region = rig.gpu.region(Backing::Anonymous(9 * MIB), &required());
        match rig.gpu.driver() {
            "rocm" => refused(region, ErrorKind::OverBudget, &["ttm.pages_limit, 8.0 MiB"]),
            _ => assert_eq!(region.unwrap().state(), rig.pinned()),
        }
    });
}

#[test]
fn four_ranks_that_each_want_too_much_stay_within_the_node_and_the_last_gets_its_share() {
    let node = 64 * MIB;
    let four = setup().conf("ranks:4");
    four.on(Vendor::Cuda, |rig| {
        let (root, mut shares) = (tempfile::tempdir().unwrap(), Vec::new());
        // Each rank in turn, with what the earlier ones have pinned now in use.
        for _ in 0..4 {
            enter_container(root.path(), node, shares.iter().sum());
            let one = || rig.gpu.region(Backing::Anonymous(MIB), &required()).ok();
            let held: Vec<_> = std::iter::from_fn(one).take(25).collect();
            shares.push(held.len() * MIB);
        }
        assert!(shares.iter().sum::<usize>() <= node, "{shares:?}");
        assert!(
            shares
                .iter()
                .all(|&share| share == shares[0] && share > node / 8)
        );
    });
}

#[test]
fn under_a_drivers_cap_idle_blocks_make_way_and_any_total_streams_through() {
    setup().sim("pin_cap:16MiB").on_simulators(|rig| {
        let (mut sizes, mut total) = (fastrand::Rng::with_seed(4), 0);
        let strict = AllocOptions::default().policy(Policy::Require);
        while total < 128 * MIB {
            let len = sizes.usize(MIB / 8..=8 * MIB);
            rig.gpu.alloc_with::<u8>(len, &strict).unwrap();
            // A region cannot use the pool's idle blocks, so they must go.
            if sizes.u8(..4) == 0 {
                rig.region(12 * MIB).close().unwrap();
            }
            total += len;
        }
        assert!(rig.stats().failed_calls > 0, "the cap was never reached");
    });
}

#[test]
fn trim_gives_locked_and_resident_memory_back_to_the_system() {
    let fill_and_trim = |rig: Rig, len: usize| {
        let (stream, resident) = (rig.gpu.stream().unwrap(), vm_rss());
        let buffers: Vec<_> = (0..4).map(|_| rig.gpu.alloc::<u8>(len / 4)).collect();
        drop(buffers);
        assert!(rig.pinned_bytes() >= len && vm_rss() >= resident + len * 3 / 4);
        let staged = stream.upload(pattern(1, 64), rig.device(64));
        staged.unwrap().wait().unwrap();
        rig.trim_to(0);
        assert!(vm_rss() < resident + len / 2);
    };
    setup().on_host(|rig| fill_and_trim(rig, 7 * MIB));
    setup().on(Vendor::Rocm, |rig| fill_and_trim(rig, 64 * MIB));
}
