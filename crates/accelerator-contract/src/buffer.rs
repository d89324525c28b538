//! Host memory that a check fills and inspects.
//!
//! A [`Buffer`] owns nothing. Mappings and the driver's allocations are freed only when a check
//! is done with them, so a check that stops halfway leaves no copy dangling.

use std::ffi::c_int;
use std::{io, ptr, slice};

use accelerator_api::{HostRange, Token};

use crate::process::checked;
use crate::verdict::{Stop, Verdict, ensure};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;
pub const WRITABLE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// A range of live host memory, and the token of the registration that holds it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Buffer {
    pub range: HostRange,
    pub token: Token,
}

impl Buffer {
    pub fn at(start: *mut u8, len: usize, token: Token) -> Verdict<Self> {
        let range = HostRange::new(start, len)
            .ok_or_else(|| Stop::failed("a valid range", format!("{len} bytes at {start:p}")))?;
        Ok(Self { range, token })
    }

    /// Fresh pageable memory that begins on a page and has not been touched.
    pub fn map(len: usize) -> Verdict<Self> {
        Self::mmap(ptr::null_mut(), len, 0)
    }

    /// Gives back pages that came from [`map`](Self::map), once nothing uses them.
    pub fn unmap(self) -> Verdict {
        // SAFETY: the mapping is ours, and no reference to it exists.
        Ok(checked(
            unsafe { libc::munmap(self.range.as_ptr().cast(), self.len()) }.into(),
        )?)
    }

    /// The first `len` bytes that begin at a multiple of `alignment`.
    pub fn aligned(self, alignment: usize, len: usize) -> Self {
        self.part(self.range.as_ptr().align_offset(alignment), len)
    }

    /// Puts fresh pages at the same addresses. They came from [`map`](Self::map), and are idle.
    pub fn remap(self) -> Verdict<Self> {
        Self::mmap(self.range.as_ptr(), self.len(), libc::MAP_FIXED)
    }

    fn mmap(at: *mut u8, len: usize, flags: c_int) -> Verdict<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the mapping is new, or replaces one of ours to which no reference exists.
        let start = unsafe { libc::mmap(at.cast(), len, WRITABLE, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error().into());
        }
        Self::at(start.cast(), len, Token::NONE)
    }

    pub fn protect(self, access: c_int) -> Verdict {
        // SAFETY: the pages are ours, and no reference to them exists.
        let status = unsafe { libc::mprotect(self.range.as_ptr().cast(), self.len(), access) };
        Ok(checked(status.into())?)
    }

    pub fn len(self) -> usize {
        self.range.len()
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len(), "a part lies within its buffer");
        let start = self.range.as_ptr().wrapping_add(offset);
        let range = HostRange::new(start, len).expect("a part is not empty");
        Self { range, ..self }
    }

    pub fn write(self, bytes: &[u8]) {
        // SAFETY: the memory is live, and checks write only what no copy is using.
        unsafe { slice::from_raw_parts_mut(self.range.as_ptr(), self.len()) }
            .copy_from_slice(bytes);
    }

    /// Writes the [`pattern`] for `seed`.
    pub fn fill(self, seed: usize) -> Self {
        self.write(&pattern(seed, self.len()));
        self
    }

    /// Whether the buffer holds exactly `bytes`. It allocates nothing, so a forked child may ask.
    pub fn equals(self, bytes: &[u8]) -> bool {
        // SAFETY: the memory is live, and checks read only what the driver says is finished.
        unsafe { slice::from_raw_parts(self.range.as_ptr(), self.len()) == bytes }
    }

    /// Fails, saying that `expected` was, unless the buffer holds exactly `bytes`.
    pub fn holds(self, bytes: &[u8], expected: &str) -> Verdict {
        // SAFETY: the memory is live, and checks read only what the driver says is finished.
        let found = unsafe { slice::from_raw_parts(self.range.as_ptr(), self.len()) }.to_vec();
        if found == bytes {
            return Ok(());
        }
        let mut wrong = (0..found.len()).filter(|&at| found[at] != bytes[at]);
        let first = wrong.next().unwrap_or(0);
        let actual = format!(
            "{} of {} bytes differ; at offset {first} is {:#04x}, not {:#04x}",
            wrong.count() + 1,
            found.len(),
            found[first],
            bytes[first]
        );
        Err(Stop::failed(expected, actual))
    }

    /// As [`holds`](Self::holds), for what [`fill`](Self::fill) writes.
    pub fn holds_pattern(self, seed: usize, expected: &str) -> Verdict {
        self.holds(&pattern(seed, self.len()), expected)
    }
}

/// Bytes that are never 0, and that differ at every offset for seeds less than 255 apart. The
/// period is prime, so data that has moved by whole pages does not match.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 4099;
    let byte = |at: usize| ((at * at / 7 + at * 31 + seed) % 255 + 1) as u8;
    let period: Vec<_> = (0..PERIOD.min(len)).map(byte).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// Fails if two of the ranges, each a start and a length, share an address.
pub fn disjoint(mut ranges: Vec<(u64, usize)>, what: &str) -> Verdict {
    ranges.sort_unstable();
    for pair in ranges.windows(2) {
        let ((first, len), (second, _)) = (pair[0], pair[1]);
        ensure!(
            second - first >= len as u64,
            format!("{what} do not overlap"),
            "{len} bytes at {first:#x} reach those at {second:#x}"
        );
    }
    Ok(())
}
