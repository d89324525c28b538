//! Pages and threads, as the kernel offers them. Nothing here knows of drivers.

pub(crate) mod background;
pub(crate) mod copy;
pub(crate) mod inspect;
pub(crate) mod mapping;
pub(crate) mod placement;
pub(crate) mod populate;
pub(crate) mod private_files;
pub(crate) mod shared_pages;
pub(crate) mod workers;

use accelerator_api::HostRange;

use crate::base::system::page_size;
use crate::base::{Error, Result};

/// The range of `len` bytes at `start`, if it could exist. Widening it to pages cannot overflow.
pub(crate) fn host_range(start: *const u8, len: usize) -> Result<HostRange> {
    let range = HostRange::new(start, len).filter(|range| range.end() <= isize::MAX as usize);
    range.ok_or_else(|| {
        Error::invalid(format!(
            "{len} bytes at {start:p} are null, empty or past the end of the address space"
        ))
    })
}

/// The addresses from `start` up to `end`, which the caller has ordered within a checked range.
pub(crate) fn between(start: usize, end: usize) -> HostRange {
    HostRange::new(std::ptr::with_exposed_provenance(start), end - start)
        .expect("a part of a checked range")
}

/// The start and length of the pages that `range` touches.
pub(crate) fn pages_of(range: HostRange) -> (usize, usize) {
    let start = range.start() & !(page_size() - 1);
    (start, range.end().next_multiple_of(page_size()) - start)
}

/// `len` rounded up to a multiple of `unit`, if memory could be that long.
pub(crate) fn round_up(len: usize, unit: usize) -> Result<usize> {
    let rounded = len
        .checked_next_multiple_of(unit)
        .filter(|&len| len <= isize::MAX as usize / 2);
    rounded
        .ok_or_else(|| Error::invalid(format!("{len} bytes are more than the address space holds")))
}

/// The size in bytes of `len` elements of `T`.
#[inline]
pub(crate) fn bytes_of<T>(len: usize) -> Result<usize> {
    len.checked_mul(size_of::<T>()).ok_or_else(|| {
        Error::invalid(format!(
            "the size of {len} elements of {} bytes overflows",
            size_of::<T>()
        ))
    })
}

/// A size for people.
pub(crate) fn size(bytes: usize) -> String {
    crate::base::format_size(bytes as u64)
}
