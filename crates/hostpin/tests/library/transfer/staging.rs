//! Memory that is not pinned moves through a ring.

use std::thread;

use hostpin::Stream;
use hostpin_testkit::Vendor;

use crate::rig::{KIB, MIB, pattern, setup};

#[test]
fn any_size_moves_within_a_small_budget() {
    setup().conf("budget:1MiB").everywhere(|rig| {
        let (stream, data) = (rig.gpu.stream().unwrap(), pattern(1, 24 * MIB + 7));
        let pageable = || rig.simulator.map(|sim| sim.get("pageable_copies"));
        let (before, mut back) = (pageable(), vec![0_u8; data.len()]);
        let copy = stream.upload_slice(&data, rig.device(data.len()), 0);
        let device = copy.unwrap().wait().unwrap();
        assert!(rig.contents(&device) == data);
        stream.download_slice(device, 0, &mut back).unwrap();
        assert!(back == data);
        assert_eq!(pageable(), before);
        assert!(hostpin::stats().unwrap().budget.pinned.peak <= MIB as u64);
    });
}

#[test]
fn slices_of_every_awkward_length_land_at_their_offset() {
    setup().conf("staging:64KiB,threads:3").everywhere(|rig| {
        let stream = rig.gpu.stream().unwrap();
        for len in [1, 63, 16 * KIB - 1, 16 * KIB, 64 * KIB + 1, 300 * KIB + 5] {
            let (data, mut back) = (pattern(len as u64, len), vec![0_u8; len]);
            let copy = stream.upload_slice(&data, rig.device_with(&vec![7; len + 5]), 3);
            let device = copy.unwrap().wait().unwrap();
            assert!(rig.contents(&device) == [&[7; 3], &data[..], &[7; 2]].concat());
            stream.download_slice(device, 3, &mut back).unwrap();
            assert!(back == data);
        }
    });
}

#[test]
fn an_upload_returns_once_its_source_is_read_and_its_ring_outlives_a_trim() {
    setup().on_simulators(|rig| {
        let (stream, device) = (rig.gpu.stream().unwrap(), rig.device(MIB));
        let mut data = pattern(1, MIB);
        rig.sim().hold_all();
        let copy = stream.upload_slice(&data, device, 0).unwrap();
        data.fill(0);
        hostpin::trim().unwrap();
        assert!(!copy.is_done().unwrap() && rig.pinned_bytes() > 0);
        rig.sim().release_all();
        assert!(rig.contents(&copy.wait().unwrap()) == pattern(1, MIB));
    });
}

#[test]
fn a_full_ring_waits_for_its_own_stream_and_holds_up_no_other() {
    let small = setup().conf("staging:64KiB");
    small.on_each(&[Vendor::Cuda, Vendor::Rocm, Vendor::Supa], |rig| {
        let (sim, stalled) = (rig.sim(), rig.gpu.stream().unwrap());
        sim.hold(*sim.streams().last().unwrap());
        let device = rig.device(MIB);
        let slow = thread::spawn(move || stalled.upload(pattern(1, MIB), device).unwrap());
        rig.wait_for_a_waiter(|| false);
        let copy = (rig.gpu.stream().unwrap()).upload(pattern(2, MIB), rig.device(MIB));
        let (_, quick) = copy.unwrap().wait().unwrap();
        assert!(rig.contents(&quick) == pattern(2, MIB));
        sim.release_all();
        assert!(rig.contents(&slow.join().unwrap().wait().unwrap().1) == pattern(1, MIB));
    });
}

#[test]
fn rings_are_sized_by_the_bytes_in_flight() {
    let shapes = [(16, 1, 64), (16, 1, MIB), (1, 200, 1000), (2, 6, 300 * KIB)];
    for (streams, copies, len) in shapes {
        setup().on(Vendor::Cuda, |rig| {
            let streams = Vec::from_iter((0..streams).map(|_| rig.gpu.stream().unwrap()));
            let turns = streams.iter().cycle().take(streams.len() * copies);
            let turns = Vec::from_iter(turns.map(|stream| (stream, rig.device(len))));
            rig.sim().hold_all();
            let start = |((stream, device), seed): ((&Stream, _), _)| {
                stream.upload(pattern(seed, len), device).unwrap()
            };
            let started = Vec::from_iter(turns.into_iter().zip(0..).map(start));
            let each = (4 * copies * len).max(64 * KIB);
            assert!(rig.pinned_bytes() <= streams.len() * each);
            rig.sim().release_all();
            for (copy, seed) in started.into_iter().zip(0..) {
                assert!(rig.contents(&copy.wait().unwrap().1) == pattern(seed, len));
            }
        });
    }
}

#[test]
fn a_ring_grows_for_a_long_copy_as_far_as_the_budget_lets_it() {
    for (budget, ring) in [("budget:8MiB", 4 * MIB), ("budget:64KiB", 64 * KIB)] {
        setup().conf(budget).on(Vendor::Cuda, |rig| {
            let stream = rig.gpu.stream().unwrap();
            for len in [100, 3 * MIB, 100, 4 * MIB] {
                let copy = stream.upload(pattern(1, len), rig.device(len)).unwrap();
                assert!(rig.contents(&copy.wait().unwrap().1) == pattern(1, len));
            }
            assert_eq!(
                (rig.pinned_bytes(), rig.sim().get("pageable_copies")),
                (ring, 0)
            );
            assert!(rig.sim().calls("register") <= 2);
        });
    }
}

#[test]
fn a_ring_that_a_shortage_kept_small_grows_once_that_has_passed() {
    setup().conf("budget:4MiB").on(Vendor::Cuda, |rig| {
        let stream = rig.gpu.stream().unwrap();
        let upload = |len| {
            drop(
                stream
                    .upload(pattern(1, len), rig.device(len))
                    .unwrap()
                    .wait(),
            )
        };
        upload(100);
        let rest = rig.region(4 * MIB - 64 * KIB);
        upload(MIB);
        drop(rest);
        hostpin_testkit::wait_until("the ring to grow", || {
            upload(MIB);
            rig.pinned_bytes() == MIB
        });
    });
}

#[test]
fn threads_that_stage_on_one_stream_keep_their_bytes_apart() {
    setup().conf("staging:128KiB").everywhere(|rig| {
        let stream = &rig.gpu.stream().unwrap();
        thread::scope(|scope| {
            for seed in 0..3 {
                scope.spawn(move || {
                    let (data, mut back) = (pattern(seed, MIB), vec![0_u8; MIB]);
                    let copy = stream.upload_slice(&data, rig.device(MIB), 0).unwrap();
                    (stream.download_slice(copy.wait().unwrap(), 0, &mut back)).unwrap();
                    assert!(back == data);
                });
            }
        });
    });
}
