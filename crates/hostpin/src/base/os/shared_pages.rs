//! What faulting in shared memory takes beyond private memory: huge pages, space in its file
//! system, and dividing the work with the other processes that map it.

use std::os::fd::{AsRawFd, BorrowedFd};

use accelerator_api::HostRange;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};

use super::inspect::missing_bytes;
use super::mapping::advise;
use super::{between, size};
use crate::base::system::huge_page_size;
use crate::base::{Error, Result};

/// Claims are locks on bytes this far past the file's end, where no user's lock on data lies.
const CLAIMS: i64 = 1 << 62;

/// A file in memory, and the address at which its first byte is mapped.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SharedFile<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    pub(crate) start: usize,
}

/// This process's word to the others that it is faulting a piece in. It is only a hint, which the
/// kernel takes back if the process dies.
pub(super) struct Claim<'a>(SharedFile<'a>, HostRange);

impl<'a> SharedFile<'a> {
    /// Claims `piece`, unless another process has.
    pub(super) fn claim(self, piece: HostRange) -> Option<Claim<'a>> {
        let is_taken = matches!(
            self.lock(piece, libc::F_WRLCK),
            Err(Errno::AGAIN | Errno::ACCESS)
        );
        (!is_taken).then(|| Claim(self, piece))
    }

    /// These locks belong to a process, so they also work between those that share a descriptor.
    fn lock(self, piece: HostRange, kind: libc::c_int) -> Result<(), Errno> {
        let lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: CLAIMS + (piece.start() - self.start) as i64,
            l_len: piece.len() as i64,
            l_pid: 0,
        };
        // SAFETY: the kernel only reads the lock's description.
        match unsafe { libc::fcntl(self.fd.as_raw_fd(), libc::F_SETLK, &lock) } {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }

    /// Whether its file system has a size to run out of, as a memfd's has not.
    pub(super) fn is_bounded(self) -> bool {
        !rustix::fs::fstatfs(self.fd).is_ok_and(|system| system.f_blocks == 0)
    }

    /// Takes the space for `piece`, which is a part of `whole` bytes.
    pub(super) fn reserve(self, piece: HostRange, whole: usize) -> Result<()> {
        let (offset, len) = ((piece.start() - self.start) as u64, piece.len() as u64);
        retry_on_intr(|| fallocate(self.fd, FallocateFlags::KEEP_SIZE, offset, len))
            .map_err(|why| reserve_error(whole, why))
    }

    /// How many more bytes its file system can take, if it has a size.
    pub(crate) fn space(self) -> Option<u64> {
        let system = rustix::fs::fstatvfs(self.fd).ok()?;
        (system.f_blocks > 0).then(|| system.f_bavail * system.f_frsize)
    }

    /// Its length, and how many of its bytes are in memory.
    pub(crate) fn sizes(self) -> (usize, usize) {
        let stat = rustix::fs::fstat(self.fd);
        stat.map_or((usize::MAX, 0), |it| {
            (it.st_size as usize, it.st_blocks as usize * 512)
        })
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let _ = self.0.lock(self.1, libc::F_UNLCK);
    }
}

/// Puts huge pages where `piece` of some shared memory has room for whole ones, and says whether it
/// is worth trying that again. Without them the pages only come more slowly.
///
/// Most kernels give shared memory no huge pages when it is touched. But from Linux 6.1 they
/// collapse a range into one on request, as long as it holds at least one small page.
pub(super) fn make_huge(piece: HostRange, file: Option<SharedFile<'_>>) -> bool {
    const MADV_COLLAPSE: libc::c_int = 25;
    let huge = huge_page_size();
    let byte = |address| between(address, address + 1);
    // Pages that are there already may be pinned by another process, and are left alone.
    let is_missing = |start: &usize| missing_bytes(byte(start + huge / 2)).is_ok_and(|it| it > 0);
    // A page that was never mapped is the quicker to collapse. If it cannot be had, the error comes
    // again when the piece is faulted in.
    let give_one_page = |&start: &usize| match file {
        Some(file) => file.reserve(byte(start), 1).is_ok(),
        // SAFETY: populating changes no byte.
        None => unsafe { advise(byte(start), libc::MADV_POPULATE_WRITE) }.is_ok(),
    };
    let starts = (piece.start().div_ceil(huge)..piece.end() / huge).map(|index| index * huge);
    let starts: Vec<_> = starts.filter(is_missing).filter(give_one_page).collect();
    // Each request waits for all other cores, so neighbours are asked for together.
    starts.chunk_by(|a, b| a + huge == *b).all(|run| {
        let range = between(run[0], run[0] + run.len() * huge);
        // SAFETY: collapsing changes no byte.
        let collapse = || unsafe { advise(range, MADV_COLLAPSE) }.map_err(|why| why.raw_os_error());
        let outcome = match collapse() {
            Err(Some(libc::EAGAIN)) => collapse(),
            outcome => outcome,
        };
        !matches!(
            outcome,
            Err(Some(libc::EINVAL | libc::EPERM | libc::ENOSYS))
        )
    })
}

pub(crate) fn reserve_error(len: usize, why: Errno) -> Error {
    let tried = format!("cannot reserve {} of shared memory: fallocate", size(len));
    match why {
        Errno::NOSPC => {
            Error::os(tried, why).and("enlarge /dev/shm (Docker: --shm-size), or use a memfd")
        }
        _ => Error::os(tried, why),
    }
}
