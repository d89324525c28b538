//! Copies between host ranges on several threads.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::workers;

/// The least that is worth handing to another thread.
pub(crate) const SHARE: usize = 256 << 10;

/// One copy, by exposed addresses.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Move {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) len: usize,
}

/// Makes `moves`, each whole on one of up to `threads` threads.
///
/// # Safety
///
/// Every source is readable and every destination writable, and no destination overlaps anything.
pub(crate) unsafe fn copy_all(moves: &[Move], threads: usize) {
    let total: usize = moves.iter().map(|one| one.len).sum();
    let shares = total.div_ceil(SHARE).max(1);
    let (next, step) = (AtomicUsize::new(0), moves.len().div_ceil(shares).max(1));
    let work = || {
        while let Some(group) = moves.chunks(step).nth(next.fetch_add(1, Ordering::Relaxed)) {
            for &Move { from, to, len } in group {
                let (from, to) = (
                    ptr::with_exposed_provenance::<u8>(from),
                    ptr::with_exposed_provenance_mut(to),
                );
                // SAFETY: the caller vouches for both ends, and one thread takes each group.
                unsafe { ptr::copy_nonoverlapping(from, to, len) };
            }
        }
    };
    workers::run(threads.min(shares) - 1, &work, work);
}
