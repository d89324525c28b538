//! An owned mapping, and the advice that makes it quick to fault in.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, ptr};

use accelerator_api::HostRange;
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::{between, pages_of, round_up, size};
use crate::base::system::{huge_page_size, page_size};
use crate::base::{Error, Result, Shortfall, process};

/// Whole pages, unmapped on drop. None has been touched when it is made.
#[derive(Debug)]
pub(crate) struct Mapping(HostRange);

/// Where the kernel is asked to put a mapping's pages.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Nodes {
    Any,
    Prefer(u32),
    Interleave(Vec<u32>),
}

/// How a fresh mapping is prepared.
#[derive(Debug, Clone)]
pub(crate) struct Placement {
    pub(crate) huge_pages: bool,
    pub(crate) nodes: Nodes,
    pub(crate) wipe_on_fork: bool,
}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mapping {
    /// Private memory that starts at a multiple of `align`, and of the huge page if it can hold one.
    ///
    /// The length is rounded to base pages only: a huge page for a few bytes is pinned unseen.
    pub(crate) fn anonymous(len: usize, align: usize) -> Result<Self> {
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
        let whole = Self::private(padded, READ_WRITE, MapFlags::NORESERVE);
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

    /// Private memory from the kernel's reserve of explicit huge pages of `page` bytes.
    pub(crate) fn huge(len: usize, page: usize) -> Result<Self> {
        let len = round_up(len, page)?;
        check_address_space(len)?;
        Self::private(len, READ_WRITE, MapFlags::HUGETLB).map_err(|why| Error::os("mmap", why))
    }

    /// Private memory wherever the kernel puts it.
    pub(super) fn private(len: usize, access: ProtFlags, flags: MapFlags) -> Result<Self, Errno> {
        let flags = (flags - MapFlags::FIXED) | MapFlags::PRIVATE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) }?;
        Ok(Self::at(base, len))
    }

    /// The first `len` bytes of a file, shared with everyone who maps it. They start at a multiple
    /// of `unit`, and private memory fills the rest of their last unit.
    pub(crate) fn shared(
        file: BorrowedFd<'_>,
        len: usize,
        writable: bool,
        unit: usize,
    ) -> Result<Self> {
        let len = round_up(len, page_size())?;
        check_address_space(len)?;
        let protection = if writable {
            READ_WRITE
        } else {
            ProtFlags::READ
        };
        if unit > page_size() {
            let whole = Self::anonymous(round_up(len, unit)?, unit)?;
            let (start, flags) = (whole.0.as_ptr().cast(), MapFlags::SHARED | MapFlags::FIXED);
            // SAFETY: the file replaces only pages that were mapped just now, and are unused.
            unsafe { mm::mmap(start, len, protection, flags, file, 0) }
                .map_err(|why| map_error(len, why))?;
            return Ok(whole);
        }
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0) }
            .map_err(|why| map_error(len, why))?;
        Ok(Self::at(base, len))
    }

    fn at(base: *mut c_void, len: usize) -> Self {
        let start = base.expose_provenance();
        Self(between(start, start + len))
    }

    pub(crate) fn range(&self) -> HostRange {
        self.0
    }

    /// Applies `placement`, and returns a note for each wish that the kernel refused.
    pub(crate) fn place(&self, placement: &Placement) -> Vec<String> {
        let mut notes = Vec::new();
        if self.0.len() >= huge_page_size() {
            let advice = if placement.huge_pages {
                libc::MADV_HUGEPAGE
            } else {
                libc::MADV_NOHUGEPAGE
            };
            // SAFETY: neither advice changes the contents.
            if let Err(why) = unsafe { advise(self.0, advice) }
                && placement.huge_pages
            {
                notes.push(format!("no transparent huge pages: madvise: {why}"));
            }
        }
        if placement.wipe_on_fork
            // SAFETY: only a child sees a change, to zeros, and any bytes are valid here.
            && let Err(why) = unsafe { advise(self.0, libc::MADV_WIPEONFORK) }
        {
            notes.push(format!("not wiped on fork: madvise: {why}"));
        }
        if let Err(why) = self.bind(&placement.nodes) {
            static WARNED: AtomicBool = AtomicBool::new(false);
            let note =
                format!("NUMA placement was refused, so memory lands on any node: mbind: {why}");
            if !WARNED.swap(true, Ordering::Relaxed) {
                log::warn!("{note}");
            }
            notes.push(note);
        }
        notes
    }

    /// One node is preferred rather than demanded: a full node must not summon the OOM killer.
    fn bind(&self, nodes: &Nodes) -> io::Result<()> {
        let (mode, nodes) = match nodes {
            Nodes::Any => return Ok(()),
            Nodes::Prefer(node) => (libc::MPOL_PREFERRED, std::slice::from_ref(node)),
            Nodes::Interleave(nodes) => (libc::MPOL_INTERLEAVE, &nodes[..]),
        };
        let mut mask = [0_u64; 16];
        for &node in nodes {
            let word = mask.get_mut(node as usize / 64);
            *word.ok_or(io::Error::from_raw_os_error(libc::EINVAL))? |= 1 << (node % 64);
        }
        let (start, len, bits) = (self.0.as_ptr(), self.0.len(), mask.len() * 64 + 1);
        // SAFETY: the kernel reads one bit fewer than `bits`, which the mask holds.
        match unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                len,
                libc::c_long::from(mode),
                mask.as_ptr(),
                bits,
                0_usize,
            )
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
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
