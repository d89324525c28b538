//! Times `register_host_memory` and `unregister_host_memory` on the host driver, beside the bare
//! `mlock` and `munlock` that they come down to. The memory is 64 KiB, and already resident.

use std::time::Instant;

use hostpin::{Accelerator, PinState};

const LEN: usize = 64 << 10;
const PAIRS: u32 = 10;
const ROUNDS: usize = 4001;

/// The microseconds that one call of `pair` takes.
fn time(pair: impl Fn()) -> f64 {
    let started = Instant::now();
    (0..PAIRS).for_each(|_| pair());
    started.elapsed().as_secs_f64() * 1e6 / f64::from(PAIRS)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn compare(host: Accelerator, what: &str, memory: &[u8]) {
    let start = memory.as_ptr();
    // SAFETY: the memory outlives each pair of calls, and nothing copies it.
    let ours = || unsafe {
        assert_eq!(host.register_host_memory(start, LEN), Ok(PinState::Locked));
        host.unregister_host_memory(start).unwrap();
    };
    // SAFETY: locking changes no memory.
    let bare = || unsafe {
        assert_eq!(libc::mlock(start.cast(), LEN), 0);
        assert_eq!(libc::munlock(start.cast(), LEN), 0);
    };
    // The two take short turns, so that other work on the machine slows both alike.
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| (time(ours), time(bare))));
    println!(
        "{what}: hostpin {:.2} µs, mlock and munlock {:.2} µs, ratio {:.2}",
        median(rounds.iter().map(|round| round.0)),
        median(rounds.iter().map(|round| round.1)),
        median(rounds.iter().map(|round| round.0 / round.1)),
    );
}

fn main() -> hostpin::Result<()> {
    let host = Accelerator::open("host")?;
    let heap = vec![1_u8; 16 * LEN];
    let page = heap.as_ptr().align_offset(rustix::param::page_size());
    compare(host, "inside a mapping", &heap[page + LEN..]);

    // Locking a whole mapping spares the kernel splitting it, so the bare pair is at its fastest.
    let (access, flags) = (
        rustix::mm::ProtFlags::READ | rustix::mm::ProtFlags::WRITE,
        rustix::mm::MapFlags::PRIVATE | rustix::mm::MapFlags::NORESERVE,
    );
    // SAFETY: the kernel picks the address, and the mapping is never removed.
    let own = unsafe {
        let start = rustix::mm::mmap_anonymous(std::ptr::null_mut(), LEN, access, flags).unwrap();
        std::slice::from_raw_parts_mut(start.cast(), LEN)
    };
    own.fill(1);
    compare(host, "a whole mapping", own);
    Ok(())
}
