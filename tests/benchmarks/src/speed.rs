//! The time of an allocation and its free. The arms take short turns, and each reports the turn
//! that a tenth of its others beat, so that other work on the machine counts for little.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::Result;
use hostpin::{Accelerator, Buffer, Pool, PoolOptions};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::peer::Peer;

const TURNS: usize = 200;
const PAIRS: usize = 12_000;
const MIB: usize = 1 << 20;

/// Each arm does `PAIRS` allocations and frees, and returns the nanoseconds for one.
fn race<const N: usize>(mut arms: [&mut dyn FnMut() -> f64; N]) -> [f64; N] {
    let turns: Vec<_> = (0..TURNS)
        .map(|_| arms.each_mut().map(|arm| arm()))
        .collect();
    std::array::from_fn(|arm| {
        let mut times: Vec<_> = turns.iter().map(|turn| turn[arm]).collect();
        times.sort_by(f64::total_cmp);
        times[TURNS / 10]
    })
}

fn time(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64() * 1e9 / PAIRS as f64
}

/// The time until two threads have both done `work`, which is twice one's if they take turns.
fn time_two(work: impl Fn() + Sync) -> f64 {
    let arrivals = AtomicUsize::new(0);
    let meet = |count| {
        arrivals.fetch_add(1, Ordering::AcqRel);
        while arrivals.load(Ordering::Acquire) < count {
            std::hint::spin_loop();
        }
    };
    let allowed = sched_getaffinity(None).expect("this thread's CPUs");
    let one = |nth| {
        // A new thread often starts on its parent's CPU.
        let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let mut own = CpuSet::new();
        own.set(cpus.nth(nth).expect("two CPUs"));
        sched_setaffinity(None, &own).expect("a CPU that is allowed");
        work();
        meet(2);
        time(|| {
            work();
            meet(4);
        })
    };
    std::thread::scope(|scope| {
        let threads = [0, 1].map(|nth| scope.spawn(move || one(nth)));
        let [first, second] = threads.map(|thread| thread.join().expect("a thread's time"));
        first.max(second)
    })
}

fn alloc(pool: &Pool, len: usize) -> Buffer<u8> {
    pool.alloc(len).expect("room to pin")
}

fn cycle(pool: &Pool, sizes: &[usize], rounds: usize) {
    for _ in 0..rounds {
        for &len in black_box(sizes) {
            black_box(pool.alloc::<u8>(len).expect("room to pin").as_raw());
        }
    }
}

pub fn hits(gpu: Accelerator, peer: &Peer) -> Result<()> {
    let cases: [(&str, &[usize]); 7] = [
        ("4 KiB", &[4096]),
        (
            "64 B to 64 KiB in turn",
            &[64, 200, 1000, 4096, 10_000, 65_536],
        ),
        ("1 MiB", &[MIB]),
        ("16 MiB", &[16 * MIB]),
        ("256 MiB", &[256 * MIB]),
        (
            "1 to 256 MiB in turn",
            &[MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB],
        ),
        ("1 to 3 MiB in turn", &[MIB, 3 * MIB, 2 * MIB, 3 * MIB / 2]),
    ];
    println!("\nA hit and its free, in ns, and how many times faster than PyTorch");
    println!(
        "{:<24}{:>9}{:>17}{:>17}",
        "", "PyTorch", "hostpin", "its C API"
    );
    for (name, sizes) in cases {
        let (pool, cache) = (gpu.new_pool(PoolOptions::default())?, peer.cache());
        pool.alloc::<u8>(sizes.iter().copied().max().unwrap_or(0))?;
        let rounds = PAIRS / sizes.len();
        let [theirs, ours, c] = race([
            &mut || time(|| cache.cycle(sizes, rounds)),
            &mut || time(|| cycle(&pool, sizes, rounds)),
            &mut || time(|| peer.c_api_cycle(sizes, rounds)),
        ]);
        println!(
            "{name:<24}{theirs:>9.1}{ours:>9.1}{:>7.2}×{c:>9.1}{:>7.2}×",
            theirs / ours,
            theirs / c
        );
    }

    if std::thread::available_parallelism()?.get() < 2 {
        println!("\nTwo threads need two CPUs");
        return Ok(());
    }
    println!("\nTwo threads on one size, in ns, and how many times one thread's time");
    println!(
        "{:<24}{:>17}{:>17}{:>17}",
        "", "PyTorch", "hostpin", "its C API"
    );
    for (name, sizes) in [cases[0], cases[2]] {
        let (pool, cache) = (gpu.new_pool(PoolOptions::default())?, peer.cache());
        let arms: [&(dyn Fn() + Sync); 3] = [
            &|| cache.cycle(sizes, PAIRS),
            &|| cycle(&pool, sizes, PAIRS),
            &|| peer.c_api_cycle(sizes, PAIRS),
        ];
        print!("{name:<24}");
        for arm in arms {
            let [one, two] = race([&mut || time(arm), &mut || time_two(arm)]);
            print!("{two:>9.1}{:>7.2}×", two / one);
        }
        println!();
    }
    Ok(())
}

/// Leaves `live` blocks of many sizes, with gaps between them.
fn scatter<B>(live: usize, alloc: impl Fn(usize) -> B) -> Vec<B> {
    let mut blocks: Vec<_> = (0..live * 5 / 4)
        .map(|index| alloc(64 + index * 97 % 448))
        .collect();
    let mut index = 0;
    blocks.retain(|_| {
        index += 1;
        index % 5 != 0
    });
    blocks
}

/// Allocates more blocks than a thread's cache keeps, then frees them.
fn bursts<B>(alloc: impl Fn(usize) -> B) {
    const BURST: usize = 4000;
    let mut burst = Vec::with_capacity(BURST);
    for _ in 0..PAIRS / BURST {
        burst.extend((0..BURST).map(|_| alloc(1024)));
        burst.clear();
    }
}

pub fn scale(gpu: Accelerator, peer: &Peer) -> Result<()> {
    println!("\nAn allocation and its free among live blocks, in ns");
    println!(
        "{:<12}{:>14}{:>14}{:>16}{:>16}",
        "live", "PyTorch hit", "hostpin hit", "PyTorch burst", "hostpin burst"
    );
    for live in [1_000, 10_000, 100_000, 1_000_000] {
        let (pool, cache) = (gpu.new_pool(PoolOptions::default())?, peer.cache());
        let _ours = scatter(live, |len| alloc(&pool, len));
        let _theirs = scatter(live, |len| cache.alloc(len));
        let [a, b, c, d] = race([
            &mut || time(|| cache.cycle(&[256], PAIRS)),
            &mut || time(|| cycle(&pool, &[256], PAIRS)),
            &mut || time(|| bursts(|len| cache.alloc(len))),
            &mut || time(|| bursts(|len| alloc(&pool, len))),
        ]);
        println!("{live:<12}{a:>14.1}{b:>14.1}{c:>16.1}{d:>16.1}");
    }
    Ok(())
}

pub fn fences(peer: &Peer) {
    let turns = (0..15).map(|_| [100, 10_000].map(|regions| peer.c_api_fence(regions)));
    let [few, many] = turns.fold([f64::MAX; 2], |[a, b], [c, d]| [a.min(c), b.min(d)]);
    println!("\nA fence by a random address, through the C API, at best");
    let ratio = many / few;
    println!("{few:.0} ns among 100 regions, {many:.0} ns among 10,000: {ratio:.2}×");
}
