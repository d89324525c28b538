//! Regions and host-mapped memory from the vendor's own allocator.

use hostpin::doctor::{Options, examine};
use hostpin::{Backing, ErrorKind, MemoryKind, PinOptions, PinState, Reason};
use hostpin_testkit::{Status, Vendor};

use crate::rig::{MIB, pattern, refused, required, setup};

#[test]
fn where_registering_is_refused_new_memory_is_pinned_and_the_doctor_agrees() {
    for refusal in ["fail:register=801", "attribute:register=0"] {
        setup().sim(refusal).on(Vendor::Cuda, |rig| {
            let mut region = rig.region(MIB + 1);
            assert!(region.as_slice().unwrap() == vec![0; MIB + 1]);
            assert!(region.notes()[0].contains("its own allocator"));
            region.write_at(0, &pattern(1, MIB + 1)).unwrap();
            let stream = rig.gpu.stream().unwrap();
            let (_region, device) = stream
                .upload(region, rig.device(MIB + 1))
                .unwrap()
                .wait()
                .unwrap();
            assert!(rig.contents(&device) == pattern(1, MIB + 1));

            let mapped = rig
                .gpu
                .alloc_unified::<u32>(100, MemoryKind::HostMapped, &required())
                .unwrap();
            let chunks = mapped.device_view(&rig.gpu).unwrap().chunks().to_vec();
            assert!(
                chunks.len() == 1
                    && chunks[0].offsets == (0..400)
                    && chunks[0].device_address.is_some()
            );

            // What cannot come from there is staged through a ring that does.
            let before = rig.pinned_bytes();
            let shared = rig
                .gpu
                .region(Backing::Memfd(MIB + 1), &PinOptions::default())
                .unwrap();
            assert_eq!(shared.state(), PinState::Pageable(Reason::Driver));
            stream.upload(shared, device).unwrap().wait().unwrap();
            assert!(rig.pinned_bytes() > before);

            let report = examine(&Options::default().require("cuda").need(16 << 20)).unwrap();
            assert!(
                report.is_satisfied() && report.to_string().contains("its own allocator"),
                "{report}"
            );
        });
    }
}

#[test]
fn if_the_allocator_fails_too_the_policy_decides() {
    setup().sim("fail:register=801").on(Vendor::Cuda, |rig| {
        rig.sim().fail("host_alloc", Status::Unknown);
        let region = |options| rig.gpu.region(Backing::Anonymous(MIB), &options);
        refused(region(required()), ErrorKind::Driver, &["cuMemHostAlloc"]);
        assert_eq!(
            region(PinOptions::default()).unwrap().state(),
            PinState::Pageable(Reason::Driver)
        );
        assert!(
            !examine(&Options::default().require("cuda"))
                .unwrap()
                .is_satisfied()
        );
    });
}

#[test]
fn a_region_can_ask_for_the_allocator_and_the_setting_does_not_ask_for_it() {
    setup().conf("vendor_alloc:true").on(Vendor::Rocm, |rig| {
        rig.region(MIB).close().unwrap();
        assert_eq!(rig.sim().calls("host_alloc"), 0);
        let options = required().vendor_alloc(true);
        let region = rig.gpu.region(Backing::Anonymous(MIB), &options).unwrap();
        assert_eq!(
            (rig.sim().get("host_bytes"), region.notes()),
            (MIB, &[][..])
        );

        // Unpinning must leave the bytes mapped, so it cannot give them back to the vendor.
        let bytes = region.unpin().unwrap();
        assert_eq!(rig.sim().get("host_bytes"), MIB);
        drop(bytes);
        refused(
            rig.gpu.region(Backing::Memfd(MIB), &options),
            ErrorKind::InvalidInput,
            &["anonymous"],
        );
    });
}
