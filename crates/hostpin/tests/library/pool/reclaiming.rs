//! Reserving, trimming, and what threads' caches give back.

use std::sync::{Barrier, mpsc};
use std::thread;

use hostpin::ErrorKind;
use hostpin_testkit::wait_until;

use super::{KIB, MIB, figures, pinned, simulated};

#[test]
fn a_reserve_serves_every_size_and_outlasts_growth() {
    simulated("reserve:20MiB", |sim, gpu| {
        let sizes = [1, 9 * MIB, 70 * KIB, 4000, 10 * MIB];
        drop(sizes.map(|len| gpu.alloc::<u8>(len).unwrap()));
        assert_eq!((sim.calls("register"), pinned()), (1, 20 * MIB));
        drop(gpu.alloc::<u8>(21 * MIB).unwrap());
        assert_eq!(figures(gpu).slabs_released, 0);
        gpu.pool().unwrap().trim().unwrap();
        wait_until("the reserve goes", || pinned() == 0);
    });
}

#[test]
fn shrinking_gives_back_what_is_idle_and_keeps_the_reserve() {
    simulated("reserve:4MiB", |_, gpu| {
        drop([MIB, 9 * MIB].map(|len| gpu.alloc::<u8>(len).unwrap()));
        assert!(pinned() >= 13 * MIB);
        gpu.pool().unwrap().shrink().unwrap();
        wait_until("all but the reserve goes", || pinned() == 4 * MIB);
    });
}

#[test]
fn a_reserve_past_the_budget_fails_whole() {
    simulated("budget:4MiB", |_, gpu| {
        let error = gpu.pool().unwrap().reserve(5 * MIB).unwrap_err();
        assert_eq!((error.kind(), pinned()), (ErrorKind::OverBudget, 0));
    });
}

#[test]
fn trimming_leaves_live_blocks_alone() {
    simulated("", |sim, gpu| {
        let mut kept = gpu.alloc::<u8>(MIB).unwrap();
        kept.fill(7);
        drop([100, 3 * MIB].map(|len| gpu.alloc::<u8>(len).unwrap()));
        hostpin::trim().unwrap();
        wait_until("the idle slabs go", || {
            figures(gpu).held.current == MIB as u64
        });
        assert!(sim.is_pinned(kept.as_ptr().addr()) && kept[..] == vec![7; MIB]);
        assert_eq!(figures(gpu).idle.current, 0);
    });
}

#[test]
fn idle_slabs_that_are_too_small_go_when_the_pool_grows() {
    simulated("", |_, gpu| {
        drop([MIB; 6].map(|len| gpu.alloc::<u8>(len).unwrap()));
        let _larger = gpu.alloc::<u8>(7 * MIB).unwrap();
        wait_until("they go", || figures(gpu).held.current == 7 * MIB as u64);
    });
}

#[test]
fn small_blocks_that_are_kept_do_not_keep_a_growing_buffers_old_slabs() {
    simulated("", |_, gpu| {
        let mut kept = Vec::new();
        for round in 0..600 {
            drop(gpu.alloc::<u8>(2 * MIB + round * 16 * KIB).unwrap());
            let small = gpu.alloc::<u8>(80 * KIB).unwrap();
            kept.extend((round % 50 == 49).then_some(small));
        }
        let stats = figures(gpu);
        assert!(stats.held.peak < stats.requested.peak * 3 / 2, "{stats:?}");
    });
}

#[test]
fn a_block_above_max_cached_is_released_when_it_is_freed() {
    simulated("max_cached:1MiB", |_, gpu| {
        drop([MIB, MIB + 1].map(|len| gpu.alloc::<u8>(len).unwrap()));
        wait_until("the larger goes", || pinned() == MIB);
        assert_eq!(figures(gpu).slabs_released, 1);
    });
}

#[test]
fn what_an_idle_or_ended_thread_cached_is_reclaimed_under_pressure() {
    for ended in [false, true] {
        simulated("budget:4MiB,pin:require", |_, gpu| {
            let ((cached, has_cached), (leave, may_leave)) =
                (mpsc::channel(), mpsc::channel::<()>());
            let other = thread::spawn(move || {
                drop([2 * MIB, 100, 60 * KIB].map(|len| gpu.alloc::<u8>(len).unwrap()));
                cached.send(()).unwrap();
                let _ = may_leave.recv();
            });
            has_cached.recv().unwrap();
            if ended {
                drop(leave);
                other.join().unwrap();
            }
            let patient = hostpin::AllocOptions::default().wait(std::time::Duration::from_secs(60));
            let _all = gpu.alloc_with::<u8>(4 * MIB, &patient).unwrap();
            assert_eq!(figures(gpu).requested.current, 4 * MIB as u64);
        });
    }
}

#[test]
fn a_thread_that_only_frees_does_not_hoard() {
    simulated("", |_, gpu| {
        let (send, receive) = mpsc::sync_channel(2);
        let consumer = thread::spawn(move || receive.into_iter().for_each(drop));
        for index in 0..3000 {
            send.send(gpu.alloc::<u8>([30 * KIB, 200 * KIB][index % 2]).unwrap())
                .unwrap();
        }
        drop(send);
        consumer.join().unwrap();
        let stats = figures(gpu);
        assert_eq!((stats.frees, stats.requested.current), (3000, 0));
        assert!(stats.held.peak <= 4 * MIB as u64, "{stats:?}");
    });
}

#[test]
fn threads_that_trade_blocks_during_trims_lose_no_byte_and_no_count() {
    const THREADS: usize = 3;
    const ROUNDS: usize = 2000;
    simulated("", |sim, gpu| {
        let (start, shelf) = (Barrier::new(THREADS), std::sync::Mutex::new(Vec::new()));
        let work = |id: usize| {
            start.wait();
            for round in 0..ROUNDS {
                let mark = (id * ROUNDS + round) as u32;
                let mut buffer = gpu
                    .alloc::<u32>([9, 700, 20_000][round % 3] + round % 5)
                    .unwrap();
                let last = buffer.len() - 1;
                (buffer[0], buffer[last]) = (mark, mark);
                let mut shelf = shelf.lock().unwrap();
                shelf.push((mark, buffer));
                let taken = (shelf.len() > 8).then(|| shelf.swap_remove(round % 8));
                drop(shelf);
                if let Some((mark, buffer)) = taken {
                    assert_eq!((buffer[0], buffer[buffer.len() - 1]), (mark, mark));
                }
                if round % 200 == id {
                    hostpin::trim().unwrap();
                }
            }
        };
        thread::scope(|scope| (0..THREADS).for_each(|id| drop(scope.spawn(move || work(id)))));
        drop(shelf);
        let (stats, all) = (figures(gpu), (THREADS * ROUNDS) as u64);
        assert_eq!(
            (stats.allocations, stats.frees, stats.requested.current),
            (all, all, 0)
        );
        hostpin::trim().unwrap();
        wait_until("all is released", || pinned() == 0);
        sim.assert_clean();
    });
}
