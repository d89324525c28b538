//! Copies between host ranges: on several threads, or through the kernel.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, ptr};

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
/// Every source is readable and every destination writable. No destination overlaps another end of
/// these moves, or a live reference.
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

/// Copies between this process's own memory through the kernel, so that a page with nothing behind
/// it is an error and not a SIGBUS. Where a sandbox forbids the call, the processor copies.
///
/// # Safety
///
/// Both ends are mapped, the destination may be written, and they do not overlap.
pub(crate) unsafe fn copy_checked(Move { from, to, len }: Move) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        let [from, to] = [from, to].map(|start| libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(start + done),
            iov_len: len - done,
        });
        // SAFETY: the caller vouches for both ends, and the kernel checks them.
        let copied = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
        match (usize::try_from(copied), io::Error::last_os_error()) {
            (Ok(copied), _) => done += copied,
            (_, why) if why.raw_os_error() == Some(libc::EFAULT) => return Err(why),
            _ => {
                // SAFETY: the caller vouches for both ends.
                unsafe { ptr::copy(from.iov_base, to.iov_base, to.iov_len) };
                break;
            }
        }
    }
    Ok(())
}
