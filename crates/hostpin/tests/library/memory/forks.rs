//! What a forked child gets of each kind of memory, and that the device stays with the parent.

use hostpin::doctor::{Options, examine};
use hostpin::{Backing, HostMemory, MemoryKind, PinOptions, PoolOptions};
use hostpin_testkit::{Vendor, mapping_at};

use crate::rig::{MIB, Raw, Rig, Setup, in_forked_child, make_fail, required, setup, warnings};

fn pages_at(address: *const u8) -> &'static str {
    let mapping = mapping_at(address.addr()).unwrap();
    match (mapping.has_flag("sh"), mapping.has_flag("wf")) {
        (true, _) => "shared",
        (_, true) => "wiped",
        _ => "private",
    }
}

/// Asserts that every kind of new memory has such `pages`, and that the doctor says so.
#[track_caller]
fn assert_pages(rig: Rig, pages: &str) {
    let growing = required().max_size(8 * MIB).background(true);
    let growing = rig.gpu.region(Backing::Anonymous(MIB), &growing).unwrap();
    let (buffer, region) = (rig.gpu.alloc::<u8>(MIB).unwrap(), rig.region(MIB));
    assert_eq!(
        [buffer.as_ptr(), region.as_ptr(), growing.as_ptr()].map(pages_at),
        [pages; 3]
    );
    if rig.simulator.is_some() {
        let mapped = rig
            .gpu
            .alloc_unified::<u8>(MIB, MemoryKind::HostMapped, &required());
        assert_eq!(pages_at(mapped.unwrap().as_ptr()), pages);
    }
    assert_eq!(
        examine(&Options::default()).unwrap().fork.unwrap().pages,
        pages
    );
}

/// A machine whose kernel calls itself `release`.
fn on_kernel(release: &str, test: impl FnOnce(Setup)) {
    let root = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("kernel-{release}"));
    std::fs::create_dir_all(root.join("proc/sys/kernel")).unwrap();
    std::fs::write(root.join("proc/sys/kernel/osrelease"), release).unwrap();
    test(setup().conf(&format!("sysroot:\"{}\",ledger:off", root.display())));
}

/// What the device gets when the parent forks, and then writes `2` over the `1` in `host`.
fn uploaded_after_a_fork<H: HostMemory>(
    rig: Rig,
    mut host: H,
    bytes: fn(&mut H) -> &mut [u8],
) -> u8 {
    bytes(&mut host).fill(1);
    in_forked_child(|| assert_eq!(bytes(&mut host)[0], 1));
    bytes(&mut host).fill(2);
    let copy = rig.gpu.stream().unwrap().upload(host, rig.device(MIB));
    rig.contents(&copy.unwrap().wait().unwrap().1)[0]
}

#[test]
fn pages_are_private_unless_sharing_is_asked_for_on_a_real_driver() {
    on_kernel("5.9.0", |setup| {
        setup.on(Vendor::Cuda, |rig| assert_pages(rig, "private"))
    });
    let sharing = setup().conf("share_on_fork:true");
    sharing.on_host(|rig| assert_pages(rig, "private"));
    sharing.on(Vendor::Cuda, |rig| {
        assert_pages(rig, "shared");
        for (options, pages) in [
            (PoolOptions::default().share_on_fork(false), "private"),
            (PoolOptions::default().wipe_on_fork(true), "wiped"),
        ] {
            let buffer = rig.gpu.new_pool(options).unwrap().alloc::<u8>(1).unwrap();
            assert_eq!(pages_at(buffer.as_ptr()), pages);
        }
    });
}

#[test]
fn on_a_kernel_that_separates_private_pages_the_device_still_gets_the_parents_bytes() {
    for release in [
        "5.8.18-200.fc32",
        "4.4.0",
        "5.15.90.1-microsoft-standard-WSL2",
    ] {
        on_kernel(release, |setup| {
            setup.sim("stale_after_fork").on(Vendor::Cuda, |rig| {
                assert_pages(rig, "shared");
                let buffer = rig.gpu.alloc::<u8>(MIB).unwrap();
                assert_eq!(uploaded_after_a_fork(rig, buffer, |it| it), 2);
                let region = rig.region(MIB);
                assert_eq!(
                    uploaded_after_a_fork(rig, region, |it| it.as_mut_slice().unwrap()),
                    2
                );
                assert_eq!(warnings(""), 0);

                // The caller's own memory cannot be protected, which also shows that the fault is real.
                let in_place = rig.gpu.register(vec![1_u8; MIB]).unwrap();
                assert_eq!(warnings("if this process forks"), 1);
                assert_eq!(uploaded_after_a_fork(rig, in_place, |it| it), 1);
                assert!(
                    examine(&Options::default())
                        .unwrap()
                        .fork
                        .unwrap()
                        .separates
                );
            });
        });
    }
}

#[test]
fn memory_that_cannot_be_wiped_is_shared_or_the_refusal_is_logged() {
    let wiping = |rig: Rig| {
        make_fail(libc::SYS_madvise, Some(libc::MADV_WIPEONFORK), libc::EINVAL);
        let pool = rig
            .gpu
            .new_pool(PoolOptions::default().wipe_on_fork(true))
            .unwrap();
        let buffers = [MIB, 2 * MIB].map(|len| pool.alloc::<u8>(len).unwrap());
        (pages_at(buffers[0].as_ptr()), warnings("not wiped on fork"))
    };
    setup().on(Vendor::Cuda, |rig| assert_eq!(wiping(rig), ("shared", 0)));
    setup().on_host(|rig| assert_eq!(wiping(rig), ("private", 1)));
}

#[test]
fn a_driver_that_refuses_shared_pages_is_given_private_ones() {
    let setup = setup()
        .conf("share_on_fork:true")
        .sim("fail:register@1=801");
    setup.on(Vendor::Cuda, |rig| {
        let region = rig.region(MIB);
        assert_eq!(
            (pages_at(region.as_ptr()), region.notes()),
            ("private", &[][..])
        );
    });
    setup.on(Vendor::Cuda, |rig| {
        let region = rig
            .gpu
            .region(Backing::Anonymous(MIB), &required().background(true))
            .unwrap();
        assert_eq!(
            (pages_at(region.as_ptr()), region.wait_ready().unwrap()),
            ("private", true)
        );
    });
    setup.on(Vendor::Cuda, |rig| {
        let buffer = rig.gpu.alloc::<u8>(MIB).unwrap();
        assert_eq!(
            (pages_at(buffer.as_ptr()), rig.sim().get("host_bytes")),
            ("private", 0)
        );
    });
}

#[test]
fn a_fork_that_copies_much_pinned_memory_is_warned_of_once() {
    on_kernel("6.1.0", |setup| {
        setup.on(Vendor::Cuda, |rig| {
            let shared = PinOptions::default().share_on_fork(true);
            let _shared = rig
                .gpu
                .region(Backing::Anonymous(256 * MIB), &shared)
                .unwrap();
            let (_half, raw) = (rig.region(128 * MIB), Raw::new(rig.gpu, 128 * MIB));
            in_forked_child(|| ());
            assert_eq!(warnings(""), 0);
            raw.register(0, 128 * MIB).unwrap();
            (0..2).for_each(|_| in_forked_child(|| ()));
            assert_eq!((warnings("copied 256"), warnings("share_on_fork")), (1, 1));
            raw.unregister(0).unwrap();
        });
    });
}
