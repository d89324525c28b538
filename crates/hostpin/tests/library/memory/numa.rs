//! Which NUMA node memory goes to, and what happens when the kernel refuses.

use std::path::Path;

use hostpin::{Accelerator, Backing, Numa, Region};
use hostpin_testkit::Vendor;

use crate::rig::{MIB, Rig, Setup, make_fail, required, setup, warnings};

/// Two devices, on nodes 0 and 1.
fn two_sockets() -> Setup {
    let tree = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/two-socket");
    let setup = setup().conf(&format!("ledger:off,sysroot:\"{}\"", tree.display()));
    setup.sim("devices:2,pci:0000:3b:00.0+0000:af:00.0")
}

fn placed(rig: Rig, numa: Numa) -> Region {
    let region = (rig.gpu).region(Backing::Anonymous(MIB), &required().numa(numa));
    region.unwrap()
}

/// The kernel's mode and first word of nodes for a region, if it will tell.
fn policy_of(region: &Region) -> Option<(libc::c_int, u64)> {
    const OF_ADDRESS: usize = 2;
    let (mut mode, mut nodes, start) = (0, [0_u64; 16], region.as_ptr());
    let call = libc::SYS_get_mempolicy;
    // SAFETY: the kernel writes one integer, and at most 1024 bits.
    let status =
        unsafe { libc::syscall(call, &mut mode, &mut nodes, 1024_usize, start, OF_ADDRESS) };
    (status == 0).then_some((mode, nodes[0]))
}

#[test]
fn memory_goes_to_the_devices_node_or_as_asked_or_a_note_says_that_it_did_not() {
    two_sockets().on(Vendor::Cuda, |rig| {
        for (numa, mode) in [
            (Numa::Device, libc::MPOL_PREFERRED),
            (Numa::Node(0), libc::MPOL_PREFERRED),
            (Numa::Interleave, libc::MPOL_INTERLEAVE),
        ] {
            let region = placed(rig, numa);
            let bound = policy_of(&region).is_some_and(|has| (has.0, has.1 & 1) == (mode, 1));
            assert_eq!(bound, region.notes().is_empty(), "{numa}");
        }
        let free = placed(rig, Numa::Off);
        assert!(policy_of(&free).is_none_or(|(mode, _)| mode == libc::MPOL_DEFAULT));
        for node in [1023, u32::MAX] {
            assert!(placed(rig, Numa::Node(node)).notes()[0].contains("NUMA"));
        }
    });
}

#[test]
fn the_devices_node_gives_way_to_the_policy_that_the_user_gave_the_process() {
    two_sockets().on(Vendor::Cuda, |rig| {
        let (call, first_node) = (libc::SYS_set_mempolicy, 1_u64);
        // SAFETY: the kernel reads one word.
        if unsafe { libc::syscall(call, libc::MPOL_BIND, &first_node, 64_usize) } != 0 {
            return eprintln!("skipped: this process may not set a memory policy");
        }
        let mode = |numa| policy_of(&placed(rig, numa)).unwrap().0;
        assert_eq!(mode(Numa::Device), libc::MPOL_DEFAULT);
        assert_eq!(mode(Numa::Node(0)), libc::MPOL_PREFERRED);
    });
}

#[test]
fn a_container_that_forbids_placement_gets_pinned_memory_a_note_and_one_warning() {
    two_sockets().on(Vendor::Cuda, |rig| {
        make_fail(libc::SYS_mbind, None, libc::EPERM);
        for _ in 0..2 {
            let region = placed(rig, Numa::Device);
            assert_eq!(region.state(), rig.pinned());
            assert!(region.notes()[0].contains("mbind: Operation not permitted"));
        }
        assert_eq!(warnings("NUMA"), 1);
    });
}

#[test]
fn a_block_freed_on_one_node_never_serves_a_device_on_another() {
    two_sockets().on_each(&[Vendor::Cuda, Vendor::Rocm], |rig| {
        let far = Accelerator::open(&format!("{}:1", rig.gpu.driver())).unwrap();
        let address = |gpu: Accelerator| gpu.alloc::<u8>(16 * MIB).unwrap().as_ptr().addr();
        let near = address(rig.gpu);
        assert_ne!(address(far), near);
        assert_eq!(address(rig.gpu), near);
    });
}
