//! Regions that are pinned in the background, in parts, or as they grow.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, mpsc};

use hostpin::{
    Backing, ErrorKind, Part, PinOptions, PinState, Policy, PoolOptions, Reason, Region,
};
use hostpin_testkit::{Status, Vendor, mapping_at, page_size, vm_rss, wait_until};

use crate::rig::{KIB, MIB, Rig, at, in_forked_child, pattern, refused, required, setup, warnings};

const PARTIAL: PinState = PinState::Pageable(Reason::Partial);
const BACKINGS: [fn(usize) -> Backing; 2] = [Backing::Anonymous, Backing::Memfd];

fn in_background() -> PinOptions {
    required().background(true).chunk(MIB)
}

/// Options with which pinning pauses once `bytes` are registered, until the sender is dropped.
fn pausing_at(bytes: usize, options: PinOptions) -> (PinOptions, mpsc::Sender<()>) {
    let (go_on, told) = mpsc::channel();
    let told = Mutex::new(told);
    let options = options.progress(move |now| {
        if now.registered >= bytes {
            let _ = told.lock().unwrap().recv();
        }
        ControlFlow::Continue(())
    });
    (options, go_on)
}

fn charged() -> usize {
    hostpin::stats().unwrap().budget.pinned.current as usize
}

fn is_staging() -> bool {
    hostpin::stats().unwrap().tags.contains_key("staging")
}

/// Sends new bytes through all of `region`, down and up again.
#[track_caller]
fn assert_copies_work(rig: Rig, region: Region, seed: u64) -> Region {
    let (bytes, stream) = (pattern(seed, region.len()), rig.gpu.stream().unwrap());
    let halves = [
        (0, bytes.len() / 2),
        (bytes.len() / 2, bytes.len().div_ceil(2)),
    ];
    let halves = halves.map(|(offset, len)| Part::new(offset, offset, len));
    let down = stream.download_parts(rig.device_with(&bytes), region, &halves);
    let (_, region) = down.unwrap().wait().unwrap();
    let up = stream.upload(region, rig.device(bytes.len()));
    let (region, device) = up.unwrap().wait().unwrap();
    assert!(rig.contents(&device) == bytes);
    region
}

#[test]
fn a_background_region_is_charged_whole_and_usable_while_its_front_is_pinned() {
    setup().conf("staging:256KiB").everywhere(|rig| {
        for backing in BACKINGS {
            let (options, go_on) = pausing_at(2 * MIB, in_background());
            let region = rig.gpu.region(backing(4 * MIB), &options).unwrap();
            assert_eq!(charged(), 4 * MIB);
            wait_until("two chunks", || region.ready_bytes() == 2 * MIB);
            assert_eq!(
                (region.state(), region.chunks().unwrap().len()),
                (PARTIAL, 2)
            );
            let state_at = |offset| {
                rig.gpu
                    .query(at(region.as_ptr().addr() + offset))
                    .unwrap()
                    .state
            };
            assert_eq!(
                [2 * MIB - 1, 2 * MIB].map(state_at),
                [rig.pinned(), PARTIAL]
            );

            let region = assert_copies_work(rig, region, 1);
            drop(go_on);
            assert!(region.wait_ready().unwrap());
            assert_eq!(
                (region.state(), region.ready_bytes()),
                (rig.pinned(), 4 * MIB)
            );
            hostpin::trim().unwrap();
            assert_eq!(rig.pinned_bytes(), 4 * MIB);
            assert_copies_work(rig, region, 2).close().unwrap();
            assert!(!is_staging());
        }
    });
}

#[test]
fn a_background_region_is_returned_without_a_call_to_the_driver() {
    setup().on(Vendor::Cuda, |rig| {
        rig.sim().block("register");
        let mut region = rig
            .gpu
            .region(Backing::Anonymous(4 * MIB), &in_background())
            .unwrap();
        region.as_mut_slice().unwrap()[4 * MIB - 1] = 7;
        rig.sim().wait_until_blocked();
        assert_eq!(region.ready_bytes(), 0);
        // SAFETY: the pool is refused.
        let pool = unsafe { region.new_pool(PoolOptions::default()) };
        refused(pool, ErrorKind::InUse, &["still being pinned"]);
        in_forked_child(|| {
            assert_eq!(region.as_slice().unwrap()[4 * MIB - 1], 7);
            refused(region.wait_ready(), ErrorKind::Forked, &[]);
        });
        // Dropping it does not wait either, and no more than the chunk in the driver is pinned.
        drop(region);
        rig.sim().unblock("register");
        wait_until("its release", || charged() == 0);
        assert_eq!(rig.sim().calls("register"), 1);
    });
}

#[test]
fn closing_or_exiting_does_not_wait_for_the_rest() {
    let slow = || setup().sim("delay:register=50ms,report_leaks:0");
    let options = || {
        required()
            .background(true)
            .chunk(4 * KIB.max(page_size() / 4))
    };
    slow().on(Vendor::Cuda, |rig| {
        let region = rig
            .gpu
            .region(Backing::Memfd(512 * MIB), &options())
            .unwrap();
        wait_until("a chunk", || region.ready_bytes() > 0);
        region.close().unwrap();
        assert_eq!((rig.pinned_bytes(), charged(), warnings("")), (0, 0, 0));
    });
    slow().bare(Some(Vendor::Cuda)).run(|| {
        let gpu = Rig::open(Some(Vendor::Cuda)).gpu;
        std::mem::forget(gpu.region(Backing::Memfd(512 * MIB), &options()).unwrap());
    });
}

#[test]
fn a_failure_halfway_follows_the_policy_and_leaves_the_bytes_valid() {
    setup().on_each(&[Vendor::Cuda, Vendor::Rocm], |rig| {
        for policy in [Policy::Prefer, Policy::Require] {
            rig.sim().fail_nth("register", 3, Status::Unknown);
            let region = rig
                .gpu
                .region(Backing::Memfd(4 * MIB), &in_background().policy(policy))
                .unwrap();
            match policy {
                Policy::Prefer => assert!(!region.wait_ready().unwrap()),
                _ => refused(region.wait_ready(), ErrorKind::Driver, &["cannot pin 4"]),
            }
            assert_eq!(region.state(), PinState::Pageable(Reason::Driver));
            assert_eq!(region.why_pageable().unwrap().kind(), ErrorKind::Driver);
            let pageable = hostpin::stats().unwrap().pageable[&Reason::Driver]
                .bytes
                .current as usize;
            assert_eq!(
                [
                    region.ready_bytes(),
                    rig.pinned_bytes(),
                    charged(),
                    pageable
                ],
                [2 * MIB; 4]
            );
            assert_copies_work(rig, region, 3).close().unwrap();
            rig.trim_to(0);
        }
        assert_eq!(warnings("Using pageable memory"), 1);
    });
}

#[test]
fn a_cancellation_halfway_is_reported_under_any_policy() {
    setup().conf("staging:256KiB").everywhere(|rig| {
        let options = in_background()
            .policy(Policy::Prefer)
            .progress(|now| match now.registered {
                0 => ControlFlow::Continue(()),
                _ => ControlFlow::Break(()),
            });
        let region = rig
            .gpu
            .region(Backing::Anonymous(4 * MIB), &options)
            .unwrap();
        refused(region.wait_ready(), ErrorKind::Cancelled, &[]);
        assert_eq!(
            (region.state(), region.ready_bytes(), charged()),
            (PARTIAL, MIB, MIB)
        );
        assert_copies_work(rig, region, 4);
        assert_eq!(warnings(""), 0);
    });
}

#[test]
fn a_callback_that_waits_for_its_own_region_gets_an_error() {
    setup().on_host(|rig| {
        let (give, take) = mpsc::channel::<Arc<Region>>();
        let (take, (tell, told)) = (Mutex::new(take), mpsc::channel());
        let options = in_background().progress(move |_| {
            if let Ok(region) = take.lock().unwrap().recv() {
                tell.send(region.wait_ready()).unwrap();
            }
            ControlFlow::Continue(())
        });
        let region = Arc::new(rig.gpu.region(Backing::Anonymous(MIB), &options).unwrap());
        give.send(Arc::clone(&region)).unwrap();
        drop(give);
        refused(told.recv().unwrap(), ErrorKind::InUse, &["callback"]);
        assert!(region.wait_ready().unwrap());
    });
}

#[test]
fn a_background_region_over_the_budget_is_decided_at_once() {
    setup().conf("budget:2MiB").everywhere(|rig| {
        let region = |options| rig.gpu.region(Backing::Anonymous(4 * MIB), &options);
        refused(
            region(in_background()),
            ErrorKind::OverBudget,
            &["budget is 2"],
        );
        let pageable = region(in_background().policy(Policy::Prefer)).unwrap();
        assert!(!pageable.wait_ready().unwrap());
        assert_eq!(pageable.state(), PinState::Pageable(Reason::Budget));
        // SAFETY: only the pool's blocks touch the region.
        let pool = unsafe { pageable.new_pool(PoolOptions::default()) }.unwrap();
        assert_eq!(pool.alloc::<u8>(MIB).unwrap().state(), pageable.state());
    });
}

#[test]
fn a_region_grows_in_place_and_its_max_size_takes_only_addresses() {
    setup().everywhere(|rig| {
        for (backing, background) in BACKINGS
            .into_iter()
            .flat_map(|it| [(it, false), (it, true)])
        {
            let (before, options) = (
                vm_rss(),
                required().max_size(1 << 40).background(background),
            );
            let mut region = rig.gpu.region(backing(0), &options).unwrap();
            let start = region.as_ptr();
            for len in [5, 100, MIB + 7, MIB + 7, 5 * MIB] {
                let old = region.len();
                region.grow(len).unwrap();
                region.write_at(old, &pattern(5, len)[old..]).unwrap();
                assert!(region.wait_ready().unwrap());
                assert_eq!(
                    (region.as_ptr(), region.len(), region.ready_bytes()),
                    (start, len, len)
                );
                let pages = len.next_multiple_of(page_size());
                assert_eq!(
                    (rig.pinned_bytes(), charged(), region.state()),
                    (pages, pages, rig.pinned())
                );
                region.write_at(len, &[0]).unwrap_err();
            }
            assert!(vm_rss() < before + 64 * MIB);
            let copy = rig
                .gpu
                .stream()
                .unwrap()
                .upload(region, rig.device(5 * MIB));
            let (region, device) = copy.unwrap().wait().unwrap();
            assert!(rig.contents(&device) == pattern(5, 5 * MIB) && !is_staging());
            region.close().unwrap();
            assert!(mapping_at(start.addr() + (1 << 39)).is_none());
        }
    });
}

#[test]
fn a_region_that_fails_to_grow_is_as_it_was() {
    setup().conf("budget:6MiB").on(Vendor::Cuda, |rig| {
        let options = required().max_size(8 * MIB).chunk(MIB);
        let region = rig.gpu.region(Backing::Anonymous(MIB), &options).unwrap();
        refused(
            region.grow(MIB - 1),
            ErrorKind::InvalidInput,
            &["cannot grow"],
        );
        refused(
            region.grow(8 * MIB + 1),
            ErrorKind::InvalidInput,
            &["max_size"],
        );
        refused(
            region.grow(7 * MIB),
            ErrorKind::OverBudget,
            &["budget is 6"],
        );
        rig.sim().fail_nth("register", 3, Status::Unknown);
        refused(region.grow(5 * MIB), ErrorKind::Driver, &[]);
        assert_eq!([region.len(), rig.pinned_bytes(), charged()], [MIB; 3]);

        region.grow(5 * MIB).unwrap();
        assert_eq!(
            (region.state(), region.wait_ready().unwrap()),
            (rig.pinned(), true)
        );
        refused(
            rig.region(MIB).grow(2 * MIB),
            ErrorKind::InvalidInput,
            &["max_size"],
        );
    });
}

#[test]
fn growing_never_splits_a_record() {
    setup().on_host(|rig| {
        let options = required().max_size(MIB).record(3 * page_size());
        let region = rig
            .gpu
            .region(Backing::Anonymous(3 * page_size()), &options)
            .unwrap();
        region.grow(4 * page_size()).unwrap();
        refused(
            region.grow(6 * page_size()),
            ErrorKind::InvalidInput,
            &["split a record"],
        );
    });
}

#[test]
fn a_second_user_of_a_memfd_follows_its_growth() {
    setup().on(Vendor::Cuda, |rig| {
        let options = required().max_size(8 * MIB);
        let mut first = rig.gpu.region(Backing::Memfd(MIB), &options).unwrap();
        let fd = first.fd().unwrap().try_clone_to_owned().unwrap();
        let second = rig.gpu.region(Backing::Fd(fd), &options).unwrap();
        first.grow(4 * MIB).unwrap();
        first.write_at(4 * MIB - 1, &[9]).unwrap();
        // Growing to less than the file has does not shorten it.
        let mut byte = [0];
        for len in [2 * MIB, 4 * MIB] {
            second.grow(len).unwrap();
        }
        second.read_at(4 * MIB - 1, &mut byte).unwrap();
        assert_eq!(byte, [9]);
    });
}

#[test]
fn a_rank_pins_and_pays_for_only_its_own_slots() {
    setup().conf("staging:256KiB").everywhere(|rig| {
        let slots = || (0..8).map(|block| block * MIB + MIB / 4..block * MIB + MIB / 2);
        let region = rig
            .gpu
            .region(Backing::Memfd(64 * MIB), &required().only(slots().rev()))
            .unwrap();
        let chunks = region.chunks().unwrap().into_iter();
        assert!(chunks.map(|chunk| chunk.offsets).eq(slots()));
        assert_eq!(
            [region.ready_bytes(), rig.pinned_bytes(), charged()],
            [0, 2 * MIB, 2 * MIB]
        );
        assert_eq!(
            (region.state(), region.wait_ready().unwrap()),
            (PARTIAL, true)
        );
        let in_memory = rustix::fs::fstat(region.fd().unwrap()).unwrap().st_blocks * 512;
        assert!(in_memory as usize <= 8 * MIB, "{in_memory}");

        let stream = rig.gpu.stream().unwrap();
        let parts = Vec::from_iter(slots().map(|slot| Part::new(slot.start, 0, slot.len())));
        let copy = stream.download_parts(rig.device_with(&pattern(6, MIB)), region, &parts);
        let (device, region) = copy.unwrap().wait().unwrap();
        assert!(!is_staging());
        // This one begins in another rank's slot.
        let copy = stream.upload_parts(region, device, &[Part::new(7 * MIB, 0, MIB / 2)]);
        let expected = [vec![0; MIB / 4], pattern(6, MIB / 4)].concat();
        assert!(
            rig.contents(&copy.unwrap().wait().unwrap().1)[..MIB / 2] == expected && is_staging()
        );
    });
}

#[test]
fn options_that_do_not_go_together_are_refused() {
    setup().on_host(|rig| {
        let whole = || std::iter::once(0..MIB);
        for (options, words) in [
            (required().max_size(MIB - 1), "max_size"),
            (required().only(std::iter::once(1..MIB + 1)), "does not fit"),
            (required().only(whole()).max_size(MIB), "cannot grow"),
            (required().huge_page_size(3 * MIB), "cannot be a huge page"),
            (
                required().huge_page_size(2 * MIB).max_size(MIB),
                "no max_size",
            ),
            (
                required().vendor_alloc(true).background(true),
                "vendor_alloc",
            ),
            (required().background(true).chunk(0), "more than 0"),
        ] {
            let region = rig.gpu.region(Backing::Anonymous(MIB), &options);
            refused(region, ErrorKind::InvalidInput, &[words]);
        }
        let in_place = rig.gpu.register_with(vec![0_u8; MIB], &in_background());
        refused(in_place, ErrorKind::InvalidInput, &["only to a new region"]);
    });
}

#[test]
fn an_upload_past_the_pinned_front_comes_after_an_earlier_download_to_it() {
    setup().on(Vendor::Cuda, |rig| {
        let (options, _go_on) = pausing_at(MIB, in_background());
        let region = Arc::new(rig.gpu.region(Backing::Memfd(2 * MIB), &options).unwrap());
        wait_until("a chunk", || region.ready_bytes() == MIB);
        let (stream, from) = (rig.gpu.stream().unwrap(), rig.device_with(&pattern(7, MIB)));
        rig.sim().hold_all();
        let down = stream.download_parts(from, Arc::clone(&region), &[Part::new(0, 0, MIB)]);
        let up = stream.upload(region, rig.device(2 * MIB));
        rig.sim().release_all();
        down.unwrap().wait().unwrap();
        let found = rig.contents(&up.unwrap().wait().unwrap().1);
        assert!(found == [pattern(7, MIB), vec![0; MIB]].concat());
    });
}

#[test]
fn a_failed_growth_gives_its_pages_back() {
    setup().on(Vendor::Cuda, |rig| {
        for shares in [false, true] {
            let options = required().max_size(1 << 30).share_on_fork(shares);
            let region = rig.gpu.region(Backing::Anonymous(MIB), &options).unwrap();
            let before = vm_rss();
            rig.sim().fail_nth("register", 1, Status::Unknown);
            region.grow(128 * MIB).unwrap_err();
            assert!(vm_rss() < before + 16 * MIB);
        }
    });
}

#[test]
fn parts_are_widened_so_that_no_border_splits_a_record() {
    setup().on(Vendor::Cuda, |rig| {
        let record = 3 * page_size() / 2;
        let part = std::iter::once(3 * record + 1..100 * record + 1);
        let options = required().only(part).record(record).chunk(20 * record);
        let chunks = rig
            .gpu
            .region(Backing::Memfd(200 * record), &options)
            .unwrap()
            .chunks()
            .unwrap();
        let borders = Vec::from_iter(
            chunks
                .iter()
                .flat_map(|it| [it.offsets.start, it.offsets.end]),
        );
        assert!(
            borders.iter().all(|border| border % record == 0),
            "{borders:?}"
        );
        assert_eq!(
            (borders[0], borders[borders.len() - 1]),
            (2 * record, 102 * record)
        );
    });
}
