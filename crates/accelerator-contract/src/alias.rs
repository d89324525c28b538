//! Gigabytes of addresses with a few MiB of memory behind them.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::buffer::{Buffer, MIB, WRITABLE};
use crate::process::{checked, resident_bytes};
use crate::verdict::Verdict;

/// The size of the file that is mapped again and again. It is a huge page, and the largest alignment.
const TILE: usize = 2 * MIB;
/// `MADV_COLLAPSE`, which Linux has from 6.1.
const COLLAPSE: libc::c_int = 25;

/// Maps `len` bytes in which every whole tile is the same memory, but for those that hold an offset in
/// `distinct`.
pub fn map(len: usize, distinct: &[usize]) -> Verdict<Buffer> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"contract".as_ptr(), libc::MFD_CLOEXEC) };
    checked(descriptor.min(0).into())?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_len(TILE as u64)?;

    let buffer = Buffer::map(len + TILE)?.aligned(TILE, len);
    for (count, tile) in shared_tiles(buffer, distinct).enumerate() {
        let (start, flags) = (
            tile.range.as_ptr().cast(),
            libc::MAP_SHARED | libc::MAP_FIXED,
        );
        // SAFETY: it replaces part of a mapping of ours to which no reference exists.
        let mapped = unsafe { libc::mmap(start, TILE, WRITABLE, flags, file.as_raw_fd(), 0) };
        if mapped == libc::MAP_FAILED {
            return Err(io::Error::last_os_error().into());
        }
        if count == 0 {
            tile.part(0, 1).write(&[0]);
            // SAFETY: the advice changes no byte. Where it is taken, a tile costs one page fault.
            unsafe { libc::madvise(start, TILE, COLLAPSE) };
        }
    }
    Ok(buffer)
}

/// Runs `work`, which passes over the tiles of `buffer` that [`map`] was given `distinct` for.
///
/// The kernel counts a tile as resident once for each address at which it was touched, and a job's
/// watchdog may believe that figure. So the tiles' page table entries are dropped as they pile up.
pub fn uncounted<T>(buffer: Buffer, distinct: &[usize], work: impl FnOnce() -> T) -> T {
    let (done, working) = mpsc::channel::<()>();
    let sweep = move || {
        let resident = || resident_bytes().unwrap_or(0);
        let mut floor = resident();
        while working.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
            if resident() > floor + 128 * MIB {
                for tile in shared_tiles(buffer, distinct) {
                    // SAFETY: a shared mapping keeps its contents.
                    unsafe { libc::madvise(tile.range.as_ptr().cast(), TILE, libc::MADV_DONTNEED) };
                }
                floor = floor.max(resident().saturating_sub(128 * MIB));
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(sweep);
        let _done = done;
        work()
    })
}

fn shared_tiles(buffer: Buffer, distinct: &[usize]) -> impl Iterator<Item = Buffer> {
    let shared = |tile: &usize| distinct.iter().all(|at| at / TILE != *tile);
    let tiles = (0..buffer.len() / TILE).filter(shared);
    tiles.map(move |tile| buffer.part(tile * TILE, TILE))
}
