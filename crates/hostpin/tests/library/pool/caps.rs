//! One pool's own cap.

use std::thread;
use std::time::Duration;

use hostpin::{AllocOptions, ErrorKind, PinState, Policy, Pool, PoolOptions, Reason};

use super::{KIB, MIB, figures};
use crate::rig::{Rig, setup};

fn capped(rig: Rig, bytes: usize) -> Pool {
    let options = PoolOptions::default().policy(Policy::Require);
    rig.gpu.new_pool(options.max_pinned(bytes as u64)).unwrap()
}

#[test]
fn at_the_cap_the_policy_decides_and_no_other_pool_gives_anything_up() {
    setup().everywhere(|rig| {
        drop(rig.gpu.alloc::<u8>(2 * MIB).unwrap());
        let pool = capped(rig, MIB + 100);
        let _blocks = [900 * KIB, 100].map(|len| pool.alloc::<u8>(len).unwrap());
        let error = pool.alloc::<u8>(200 * KIB).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OverBudget);
        assert!(
            error.to_string().contains("max_pinned is 1.0 MiB"),
            "{error}"
        );
        assert_eq!(pool.reserve(MIB).unwrap_err().kind(), ErrorKind::OverBudget);
        assert_eq!(rig.pinned_bytes(), 3 * MIB);

        let prefer = AllocOptions::default().policy(Policy::Prefer);
        let pageable = pool.alloc_with::<u8>(200 * KIB, &prefer).unwrap();
        assert_eq!(pageable.state(), PinState::Pageable(Reason::Budget));
        assert_eq!(figures(rig.gpu).slabs_released, 0);
    });
}

#[test]
fn its_own_idle_slabs_make_room_unless_the_block_could_never_fit() {
    setup().everywhere(|rig| {
        let pool = capped(rig, 2 * MIB);
        pool.reserve(MIB).unwrap();
        drop([MIB, 100].map(|len| pool.alloc::<u8>(len).unwrap()));
        pool.alloc::<u8>(2 * MIB + 1).unwrap_err();
        assert_eq!(pool.stats().unwrap().slabs_released, 0);
        let patient = AllocOptions::default().wait(Duration::from_secs(60));
        let _all = pool.alloc_with::<u8>(2 * MIB, &patient).unwrap();
        assert_eq!(pool.stats().unwrap().held.peak, 2 * MIB as u64);
    });
}

#[test]
fn threads_that_wait_for_each_others_blocks_stay_under_the_cap() {
    for settings in ["", "vendor_alloc:true"] {
        setup().conf(settings).on_simulators(|rig| {
            let pool = &capped(rig, MIB);
            let patient = AllocOptions::default().wait(Duration::from_secs(60));
            let work = |first: usize| {
                for round in first..first + 30 {
                    let len = [100, 300 * KIB, 700 * KIB, MIB][round % 4];
                    pool.alloc_with::<u8>(len, &patient).unwrap();
                }
            };
            thread::scope(|scope| (0..3).for_each(|id| drop(scope.spawn(move || work(id)))));
            assert_eq!(pool.stats().unwrap().held.peak, MIB as u64);
        });
    }
}
