//! A stalled stream on ROCm, where unregistering waits for it.

use hostpin::AllocOptions;
use hostpin_testkit::{Vendor, wait_until};

use super::{KIB, MIB, figures};
use crate::rig::{Rig, setup};

/// Runs `body` while a copy is held up in a stream.
#[track_caller]
fn stalled(settings: &str, body: impl FnOnce(Rig)) {
    setup().conf(settings).on(Vendor::Rocm, |rig| {
        let (stream, block) = (rig.gpu.stream().unwrap(), rig.gpu.alloc::<u8>(64).unwrap());
        let device = rig.device(64);
        rig.sim().hold_all();
        let copy = stream.upload(block, device).unwrap();
        body(rig);
        rig.sim().release_all();
        copy.wait().unwrap();
    });
}

#[test]
fn a_growing_buffer_pins_a_few_times_its_size() {
    for settings in ["pin:require", "pin:require,max_cached:128KiB"] {
        stalled(settings, |rig| {
            for step in 0..200 {
                drop(rig.gpu.alloc::<u8>(MIB + step * 16 * KIB).unwrap());
            }
            let stats = figures(rig.gpu);
            assert!(stats.held.peak <= 6 * stats.requested.peak, "{stats:?}");
            assert_eq!(stats.held.current, rig.pinned_bytes() as u64);
        });
    }
}

#[test]
fn slabs_that_wait_are_taken_back_and_stay_pinned_once_the_stream_goes_on() {
    stalled("pin:require,budget:5MiB,max_cached:1MiB", |rig| {
        // The first slab is in the driver's hands from here on, so it cannot come back.
        drop(rig.gpu.alloc::<u8>(2 * MIB).unwrap());
        rig.wait_for_a_waiter(|| false);
        let zeroed = AllocOptions::default().zeroed(true);
        let mut block = None;
        for _ in 0..20 {
            drop(block.take());
            let block = block.insert(rig.gpu.alloc_with::<u8>(2 * MIB, &zeroed).unwrap());
            assert_eq!(std::mem::replace(&mut block[MIB], 7), 0);
        }
        assert_eq!(rig.sim().calls("register"), 3);
        rig.sim().release_all();
        hostpin::trim().unwrap();
        wait_until("the first slab to go", || rig.pinned_bytes() < 3 * MIB);
        let block = block.unwrap();
        assert!(rig.is_pinned(block.as_ptr().addr()) && block[MIB] == 7);
    });
}
