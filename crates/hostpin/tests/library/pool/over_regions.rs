//! Pools that cut their blocks from a region.

use std::sync::Arc;
use std::time::Duration;

use hostpin::{AllocOptions, Backing, ErrorKind, PinOptions, Policy, Pool, PoolOptions, Region};
use hostpin_testkit::{Vendor, wait_until};

use super::{Gate, KIB, MIB};
use crate::rig::{pattern, required, setup};

fn try_over(region: &Region) -> hostpin::Result<Pool> {
    // SAFETY: these tests touch the region only through blocks, or while no block is borrowed.
    unsafe { region.new_pool(PoolOptions::default()) }
}

fn over(region: &Region) -> Pool {
    try_over(region).unwrap()
}

#[test]
fn blocks_fill_the_region_within_its_chunks_and_nothing_more_is_pinned() {
    setup().everywhere(|rig| {
        let region = rig
            .gpu
            .region(Backing::Memfd(2 * MIB), &required().chunk(MIB));
        let region = region.unwrap();
        let (pool, start) = (over(&region), region.as_ptr().addr());
        drop([1, 5000, 60 * KIB].map(|len| pool.alloc::<u8>(len).unwrap()));
        hostpin::trim().unwrap();
        let patient = AllocOptions::default().wait(Duration::MAX);
        let never = pool.alloc_with::<u8>(MIB + 1, &patient).unwrap_err();
        assert!(
            never.to_string().contains("largest chunk has 1.0 MiB"),
            "{never}"
        );

        let blocks = [600, 600, 424, 424].map(|kib| pool.alloc::<u8>(kib * KIB).unwrap());
        let offsets = blocks
            .each_ref()
            .map(|it| (it.as_ptr().addr() - start) / KIB);
        assert_eq!(offsets.map(|offset| offset % 1024), [0, 0, 600, 600]);
        for policy in [Policy::Require, Policy::Prefer, Policy::Never] {
            let full = pool.alloc_with::<u8>(1, &AllocOptions::default().policy(policy));
            assert_eq!(full.unwrap_err().kind(), ErrorKind::OutOfMemory);
        }
        assert_eq!(pool.reserve(1).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert!(blocks.iter().all(|block| block.state() == rig.pinned()));
        let held = pool.stats().unwrap().held.current as usize;
        assert_eq!((rig.pinned_bytes(), held), (2 * MIB, 2 * MIB));
    });
}

#[test]
fn the_region_stays_until_the_pool_its_last_block_and_their_fences_have_gone() {
    setup().everywhere(|rig| {
        let (region, gate) = (rig.region(MIB), Gate::default());
        let pool = over(&region);
        let mut block = pool.alloc::<u8>(100 * KIB).unwrap();
        let failed = region.close().unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::InUse);
        drop((failed, pool));
        block.fill(7);
        block.keep_until(gate.clone());
        drop(block);
        hostpin::trim().unwrap();
        assert_eq!(rig.pinned_bytes(), MIB);
        gate.open();
    });
}

#[test]
fn a_block_is_copied_as_its_region_is_pinned_or_not() {
    for policy in [Policy::Require, Policy::Never] {
        setup().everywhere(|rig| {
            let options = PinOptions::default().policy(policy);
            let region = rig.gpu.region(Backing::Anonymous(MIB), &options).unwrap();
            let mut block = over(&region).alloc::<u8>(300 * KIB).unwrap();
            assert_eq!(block.state(), region.state());
            block.copy_from_slice(&pattern(1, 300 * KIB));
            let copy = rig
                .gpu
                .stream()
                .unwrap()
                .upload(block, rig.device(300 * KIB));
            assert!(rig.contents(&copy.unwrap().wait().unwrap().1) == pattern(1, 300 * KIB));
            assert_eq!(rig.pinned_bytes() > 0, policy == Policy::Require);
        });
    }
}

#[test]
fn a_block_of_the_callers_memory_waits_for_a_copy_by_address_and_not_for_the_region() {
    setup().on(Vendor::Cuda, |rig| {
        let mut bytes = vec![0_u8; MIB];
        let (start, alive) = (bytes.as_mut_ptr(), Arc::new(()));
        let owner = (bytes, Arc::clone(&alive));
        // SAFETY: the owner keeps the bytes, and only blocks use them.
        let region = unsafe { rig.gpu.register_region(start, MIB, owner, &required()) }.unwrap();
        let pool = over(&region);
        let block = pool.alloc::<u8>(900 * KIB).unwrap();
        // SAFETY: the range is a block's.
        let borrowed = unsafe { rig.gpu.borrow_host(block.as_ptr(), KIB) }.unwrap();
        drop(block);
        pool.alloc::<u8>(900 * KIB).unwrap_err();
        drop(borrowed);
        pool.alloc::<u8>(900 * KIB).unwrap();
        drop((region, pool));
        wait_until("the owner to go", || Arc::strong_count(&alive) == 1);
    });
}

#[test]
fn a_shortage_elsewhere_takes_nothing_from_it() {
    setup().conf("budget:2MiB,pin:require").on_host(|rig| {
        let pool = over(&rig.region(MIB));
        rig.gpu.alloc::<u8>(2 * MIB).unwrap_err();
        pool.alloc::<u8>(MIB).unwrap();
    });
}

#[test]
fn an_empty_or_read_only_region_or_one_that_has_a_pool_is_refused() {
    setup().on_host(|rig| {
        let refusal = |region: &Region| try_over(region).unwrap_err().to_string();
        assert!(refusal(&rig.region(0)).contains("empty"));
        let (path, writable) = (std::env::current_exe().unwrap(), false);
        let unpinned = PinOptions::default().policy(Policy::Never);
        let file = rig.gpu.region(Backing::File { path, writable }, &unpinned);
        assert!(refusal(&file.unwrap()).contains("read-only"));

        let region = rig.region(MIB);
        let block = over(&region).alloc::<u8>(1).unwrap();
        assert!(refusal(&region).contains("has a pool already"));
        drop(block);
        over(&region);
    });
}
