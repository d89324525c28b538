//! States and policies: pinned means pinned, and anything less says why.

use hostpin::{
    AllocOptions, Backing, Capabilities, ErrorKind, MemoryKind, PinOptions, PinState, Policy,
    Reason,
};
use hostpin_testkit::{Status, Vendor, mapping_at, vm_locked};

use crate::rig::{KIB, MIB, Raw, Rig, at, pattern, refused, required, setup, warnings};

/// The states of new memory from a pool, a region and a `Vec`, and the raw pair.
fn states(rig: Rig, len: usize) -> [PinState; 4] {
    let (gpu, options) = (rig.gpu, PinOptions::default());
    let raw = Raw::new(gpu, len);
    let pooled = gpu.alloc::<u8>(len).unwrap().state();
    let region = (gpu.region(Backing::Anonymous(len), &options).unwrap()).state();
    let owned = gpu.register(vec![1_u8; len]).unwrap().state();
    let states = [
        pooled,
        region,
        owned,
        raw.register_with(0, len, &options).unwrap(),
    ];
    raw.unregister(0).unwrap();
    states
}

#[test]
fn the_kernel_counts_what_is_locked_until_it_is_released() {
    setup().on_host(|rig| {
        let region = rig.region(3 * MIB);
        assert_eq!((region.state(), vm_locked()), (PinState::Locked, 3 * MIB));
        let mapping = mapping_at(region.as_ptr().addr()).unwrap();
        assert_eq!(mapping.bytes("Locked"), 3 * MIB);
        drop(region);
        assert_eq!(vm_locked(), 0);
    });
}

#[test]
fn a_vec_or_box_is_pinned_where_it_lies_and_comes_back_unpinned() {
    setup().everywhere(|rig| {
        let data = pattern(1, 100 * KIB + 3);
        let (start, len) = (data.as_ptr().addr(), data.len());
        let mut pinned = rig.gpu.register(data).unwrap();
        assert_eq!(
            (pinned.as_ptr().addr(), pinned.state()),
            (start, rig.pinned())
        );
        assert!(rig.is_pinned(start) && rig.is_pinned(start + len - 1));
        let info = rig.gpu.query(at(start + 9)).unwrap();
        assert_eq!(
            (info.state, info.kind, info.range),
            (
                rig.pinned(),
                Some(MemoryKind::Pinned),
                Some(start..start + len)
            )
        );
        pinned.reverse();
        let mut data = pinned.into_inner().unwrap();
        data.reverse();
        assert!(data == pattern(1, len));
        assert_eq!(rig.pinned_bytes(), 0);
        assert_eq!(rig.gpu.query(at(start)).unwrap().kind, None);

        let boxed = rig.gpu.register(Box::<[f32]>::from([0.5; 7])).unwrap();
        assert!(rig.is_pinned(boxed.as_ptr().addr()));
        assert_eq!(*boxed.into_inner().unwrap(), [0.5; 7]);
    });
}

#[test]
fn the_policy_never_pins_nothing_and_warns_of_nothing_unless_a_call_overrides_it() {
    setup().conf("pin:never").everywhere(|rig| {
        assert_eq!(states(rig, MIB), [PinState::Pageable(Reason::Policy); 4]);
        let stream = rig.gpu.stream().unwrap();
        let copy = stream.upload(pattern(1, MIB), rig.device(MIB));
        let (data, device) = copy.unwrap().wait().unwrap();
        assert!(rig.contents(&device) == data);
        assert_eq!((rig.stats().register_calls, warnings("")), (0, 0));
        assert_eq!(rig.region(MIB).state(), rig.pinned());
    });
}

#[test]
fn past_the_budget_memory_is_pageable_with_one_warning_or_an_error_under_require() {
    setup().conf("budget:1MiB").everywhere(|rig| {
        assert_eq!(
            states(rig, 2 * MIB),
            [PinState::Pageable(Reason::Budget); 4]
        );
        assert_eq!((warnings(""), warnings("budget is 1.0 MiB")), (1, 1));
        assert_eq!(hostpin::stats().unwrap().pageable[&Reason::Budget].count, 4);
        let failed = (rig.gpu.register_with(pattern(2, 2 * MIB), &required())).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::OverBudget);
        assert!(failed.recover().unwrap() == pattern(2, 2 * MIB));
        assert_eq!(states(rig, 512 * KIB), [rig.pinned(); 4]);
    });
}

#[test]
fn over_the_memlock_limit_the_error_names_the_request_the_limit_and_the_cure() {
    setup().on_host(|rig| {
        let words = ["16.0 MiB", "RLIMIT_MEMLOCK is 8.0 MiB", "ulimit -l"];
        let region = rig.gpu.region(Backing::Anonymous(16 * MIB), &required());
        refused(region, ErrorKind::MemlockLimit, &words);
        assert_eq!(vm_locked(), 0);
        let pageable = PinState::Pageable(Reason::Memlock);
        assert_eq!(states(rig, 16 * MIB), [pageable; 4]);
        assert_eq!((warnings(""), warnings("ulimit -l")), (1, 1));
    });
}

#[test]
fn memory_that_others_have_locked_counts_against_the_memlock_limit() {
    setup().on_host(|rig| {
        let theirs = Raw::new(rig.gpu, 6 * MIB);
        // SAFETY: locking changes no memory.
        assert_eq!(unsafe { libc::mlock(at(theirs.start).cast(), 6 * MIB) }, 0);
        let region = rig.gpu.region(Backing::Anonymous(4 * MIB), &required());
        refused(region, ErrorKind::MemlockLimit, &["6.0 MiB in use"]);
        assert_eq!(vm_locked(), 6 * MIB);
        // SAFETY: as above.
        unsafe { libc::munlockall() };
    });
}

#[test]
fn a_drivers_refusal_is_never_passed_off_as_pinned() {
    setup().on_simulators(|rig| {
        rig.sim().fail("register", Status::OutOfMemory);
        assert_eq!(
            states(rig, 4 * MIB),
            [PinState::Pageable(Reason::Driver); 4]
        );
        assert_eq!(warnings(""), 1);
        let strict = AllocOptions::default().policy(Policy::Require);
        let error = rig.gpu.alloc_with::<u8>(4 * MIB, &strict).unwrap_err();
        assert!(error.driver_error().unwrap().call().contains("Register"));
        assert_eq!(vm_locked(), 0);
    });
}

#[test]
fn someone_elses_registration_is_used_but_never_charged_or_undone() {
    setup().everywhere(|rig| {
        let raw = Raw::new(rig.gpu, 2 * MIB);
        match rig.simulator {
            Some(sim) => sim.register_foreign(raw.start, MIB).unwrap(),
            // SAFETY: locking changes no memory.
            None => assert_eq!(unsafe { libc::mlock(at(raw.start).cast(), MIB) }, 0),
        }
        let inside = raw.register_with(64, 512 * KIB, &PinOptions::default());
        assert_eq!(hostpin::stats().unwrap().budget.charged_bytes, 0);
        raw.unregister(64).unwrap();
        let partly = raw.register(512 * KIB, MIB);
        if rig.gpu.info().capabilities.contains(Capabilities::QUERY) {
            let asked = rig.gpu.query(at(raw.start)).unwrap().state;
            assert_eq!([inside.unwrap(), asked], [PinState::Foreign; 2]);
            refused(partly, ErrorKind::Overlap, &["someone else"]);
        } else {
            // The driver cannot tell the whole from a part, so no promise is made.
            assert_eq!(inside.unwrap(), PinState::Pageable(Reason::Driver));
            refused(partly, ErrorKind::Driver, &["already registered"]);
        }
        assert!(rig.is_pinned(raw.start + 64) && !rig.is_pinned(raw.start + MIB));
        match rig.simulator {
            Some(sim) => sim.unregister_foreign(raw.start).unwrap(),
            // SAFETY: as above.
            None => assert_eq!(unsafe { libc::munlockall() }, 0),
        }
    });
}

#[test]
fn a_device_that_cannot_register_still_takes_new_memory_from_the_vendor() {
    let setup = setup().sim("attribute:register=0");
    setup.on_each(&[Vendor::Cuda], |rig| {
        let refused = PinState::Pageable(Reason::Driver);
        let expected = [PinState::Registered, PinState::Registered, refused, refused];
        assert_eq!(states(rig, MIB), expected);
    });
}
