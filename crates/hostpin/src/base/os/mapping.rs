//! An owned mapping.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::{io, ptr};

use accelerator_api::HostRange;
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::{between, pages_of, round_up, size};
use crate::base::system::{huge_page_size, page_size};
use crate::base::{Error, Result, Shortfall, process};

/// Whole pages, unmapped on drop. None has been touched when it is made.
#[derive(Debug)]
pub(crate) struct Mapping(HostRange);

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mapping {
    /// Private memory that starts at a multiple of `align`, and of the huge page if it can hold one.
    ///
    /// The length is rounded to base pages only: a huge page for a few bytes is pinned unseen.
    pub(crate) fn anonymous(len: usize, align: usize) -> Result<Self> {
        Self::aligned(len, align, READ_WRITE)
    }

    /// [`anonymous`](Self::anonymous), with any `access`. With none, it takes only addresses.
    pub(crate) fn aligned(len: usize, align: usize, access: ProtFlags) -> Result<Self> {
        let len = round_up(len, page_size())?;
        let natural = if len >= huge_page_size() {
            huge_page_size()
        } else {
            page_size()
        };
        let align = align.max(natural);
        let padded = len + (align - page_size());
        check_address_space(padded)?;
        // The budget and the check of available memory give better answers than overcommit would.
        let whole = Self::private(padded, access, MapFlags::NORESERVE);
        let base = ManuallyDrop::new(whole.map_err(|why| map_error(len, why))?)
            .0
            .start();
        let start = base.next_multiple_of(align);
        for (from, to) in [(base, start), (start + len, base + padded)] {
            if from < to {
                drop(Self(between(from, to)));
            }
        }
        Ok(Self(between(start, start + len)))
    }

    /// Memory from the kernel's reserve of explicit huge pages of `page` bytes, a power of two.
    pub(crate) fn huge(len: usize, page: usize, shared: bool) -> Result<Self> {
        let len = round_up(len, page)?;
        check_address_space(len)?;
        let flags = MapFlags::hugetlb_with_size_log2(page.ilog2()).unwrap_or(MapFlags::HUGETLB)
            | match shared {
                true => MapFlags::SHARED,
                false => MapFlags::PRIVATE,
            };
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) };
        Ok(Self::at(base.map_err(|why| Error::os("mmap", why))?, len))
    }

    /// Private memory wherever the kernel puts it.
    pub(super) fn private(len: usize, access: ProtFlags, flags: MapFlags) -> Result<Self, Errno> {
        let flags = (flags - MapFlags::FIXED) | MapFlags::PRIVATE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) }?;
        Ok(Self::at(base, len))
    }

    /// The first `len` bytes of a file, shared with everyone who maps it, wherever the kernel puts
    /// them.
    pub(crate) fn file(file: BorrowedFd<'_>, len: usize, access: ProtFlags) -> Result<Self> {
        let len = round_up(len, page_size())?;
        check_address_space(len)?;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }
            .map_err(|why| map_error(len, why))?;
        Ok(Self::at(base, len))
    }

    /// Puts shared pages in place of the first `len` bytes: those of `file`, or else new ones.
    pub(crate) fn into_shared(
        self,
        file: Option<BorrowedFd<'_>>,
        len: usize,
        access: ProtFlags,
    ) -> Result<Self> {
        let (start, len) = (self.0.as_ptr().cast(), len.min(self.0.len()));
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces only the pages of this value, which nobody has been lent.
        let mapped = unsafe {
            match file {
                Some(file) => mm::mmap(start, len, access, flags, file, 0),
                None => mm::mmap_anonymous(start, len, access, flags | MapFlags::NORESERVE),
            }
        };
        mapped.map(|_| self).map_err(|why| map_error(len, why))
    }

    fn at(base: *mut c_void, len: usize) -> Self {
        let start = base.expose_provenance();
        Self(between(start, start + len))
    }

    pub(crate) fn range(&self) -> HostRange {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if process::is_forked() {
            return;
        }
        // SAFETY: this value owns the pages, and whatever lent them out is gone.
        if let Err(why) = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) } {
            log::warn!("{} stay mapped: munmap: {why}", size(self.0.len()));
        }
    }
}

/// Fails if `len` more bytes would come close to `RLIMIT_AS`. Rust aborts when its heap cannot
/// grow, so hostpin leaves room for its own records and for reporting the error.
pub(crate) fn check_address_space(len: usize) -> Result<()> {
    const LEFT_FOR_THE_HEAP: usize = 4 << 20;
    if getrlimit(Resource::As).current.is_none() {
        return Ok(());
    }
    let trial = len.saturating_add(LEFT_FOR_THE_HEAP);
    let reserved = Mapping::private(trial, ProtFlags::empty(), MapFlags::empty());
    reserved.map(drop).map_err(|why| map_error(len, why))
}

/// Whether `count` new threads would have their stacks, and the 64 MiB of addresses that glibc
/// reserves for each one's heap. A thread without the first aborts. One without the second takes it
/// from the next range that is unmapped, which was given back to make room for something else.
pub(crate) fn has_room_for_threads(count: usize) -> bool {
    check_address_space(count.saturating_mul((3 + 64) << 20)).is_ok()
}

fn map_error(len: usize, why: Errno) -> Error {
    let error = Error::os(format_args!("cannot map {}: mmap", size(len)), why);
    match why {
        Errno::NOMEM => error
            .and("the address space, ulimit -v or -d, vm.max_map_count or the commit limit is exhausted")
            .short_by(Shortfall::AtMost(len)),
        _ => error,
    }
}

/// Lets the pages that `range` touches be read, and written if they are `writable`.
///
/// # Safety
///
/// They are the caller's, and so far allow no more than that.
pub(crate) unsafe fn give_access(range: HostRange, writable: bool) -> Result<()> {
    let (start, len) = pages_of(range);
    let mut access = MprotectFlags::READ;
    access.set(MprotectFlags::WRITE, writable);
    // SAFETY: nobody loses any access.
    unsafe { mm::mprotect(ptr::with_exposed_provenance_mut(start), len, access) }
        .map_err(|why| map_error(len, why))
}

/// Gives `advice` for the pages that `range` touches.
///
/// # Safety
///
/// Whatever the advice does to those pages is acceptable to all who use them.
pub(crate) unsafe fn advise(range: HostRange, advice: libc::c_int) -> io::Result<()> {
    let (start, len) = pages_of(range);
    // SAFETY: the caller accepts the advice's effect.
    match unsafe { libc::madvise(ptr::with_exposed_provenance_mut(start), len, advice) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
