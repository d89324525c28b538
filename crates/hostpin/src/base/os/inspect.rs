//! Asks the kernel about memory that the caller mapped, without touching it.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::OnceLock;

use accelerator_api::HostRange;
use rustix::mm::{MapFlags, ProtFlags};

use super::mapping::Mapping;
use super::pages_of;
use crate::base::system::{page_size, resident_bytes};
use crate::base::{Error, Result};

const MAPS: &str = "/proc/self/maps";

/// What holds for a range, over all the mappings that it touches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Nature {
    pub(crate) writable: bool,
    /// Some of it is backed by a file or by shared memory.
    pub(crate) file: bool,
    /// All of it is mapped shared.
    pub(crate) shared: bool,
    /// It lies in one mapping, so either all of it is locked or none.
    pub(crate) one_mapping: bool,
    /// Where it starts, if it is one stretch of a file that is mapped shared.
    pub(crate) in_file: Option<InFile>,
}

/// A place in a file or in shared memory, which every process on the machine names alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default)]
pub(crate) struct InFile {
    /// The device and the inode.
    pub(crate) file: (u64, u64),
    pub(crate) offset: u64,
}

impl InFile {
    /// The place `bytes` further on.
    pub(crate) fn after(self, bytes: usize) -> Self {
        let offset = self.offset.wrapping_add(bytes as u64);
        Self { offset, ..self }
    }
}

impl Nature {
    const PRIVATE: Self = Self {
        writable: true,
        file: false,
        shared: false,
        one_mapping: false,
        in_file: None,
    };
}

#[derive(Debug, PartialEq, Eq)]
struct Area {
    end: usize,
    readable: bool,
    nature: Nature,
}

/// How many of the bytes in `range`'s pages are not in memory yet. Fails if any is not mapped.
pub(crate) fn missing_bytes(range: HostRange) -> Result<usize> {
    let (start, len) = pages_of(range);
    let (mut few, mut many) = ([0_u8; 64], Vec::new());
    let resident = match len / page_size() {
        ..=64 => &mut few[..],
        pages => {
            many.resize(pages.min(1 << 16), 0);
            &mut many[..]
        }
    };
    let step = resident.len() * page_size();
    let mut missing = 0;
    for offset in (0..len).step_by(step) {
        let (at, len) = (
            ptr::with_exposed_provenance_mut(start + offset),
            step.min(len - offset),
        );
        // SAFETY: the kernel writes one byte for each page, and `resident` has that many.
        if unsafe { libc::mincore(at, len, resident.as_mut_ptr()) } != 0 {
            let why = io::Error::last_os_error();
            return Err(match why.raw_os_error() {
                Some(libc::ENOMEM) => not_mapped(range),
                _ => Error::os("mincore", why),
            });
        }
        missing += resident[..len / page_size()]
            .iter()
            .filter(|&&page| page & 1 == 0)
            .count();
    }
    Ok(missing * page_size())
}

/// How many of the bytes in `range`'s pages, a private mapping of a file, the process has no copy of
/// in memory. Where the kernel does not say, that is all of them.
pub(crate) fn uncopied_bytes(range: HostRange) -> usize {
    const IN_FILE: u64 = 1 << 61;
    bytes_that_are_not(range, |entry| entry & (PRESENT | IN_FILE) == PRESENT).sum()
}

/// Whether the kernel says that this process can reach all of `range` without a fault.
pub(crate) fn is_faulted_in(range: HostRange) -> bool {
    bytes_that_are_not(range, |entry| entry & PRESENT != 0).all(|bytes| bytes == 0)
}

/// The bit of a page's entry in the kernel's page map that says that it is mapped.
const PRESENT: u64 = 1 << 63;

/// For each stretch of `range`, the bytes whose entries in the page map are not `wanted`.
fn bytes_that_are_not(range: HostRange, wanted: fn(u64) -> bool) -> impl Iterator<Item = usize> {
    const STEP: usize = 4096;
    let (start, len) = pages_of(range);
    let pages = start / page_size()..(start + len) / page_size();
    let map = File::open("/proc/self/pagemap");
    pages.clone().step_by(STEP).map(move |first| {
        let mut entries = vec![0_u64; STEP.min(pages.end - first)];
        if let Ok(map) = &map {
            // What cannot be read stays zero, and so counts as absent.
            let _ = map.read_exact_at(bytemuck::cast_slice_mut(&mut entries), first as u64 * 8);
        }
        entries.into_iter().filter(|&it| !wanted(it)).count() * page_size()
    })
}

/// Whether the kernel calls every page resident, as gVisor does.
pub(crate) fn hides_residency() -> bool {
    static KNOWN: OnceLock<bool> = OnceLock::new();
    if let Some(&known) = KNOWN.get() {
        return known;
    }
    // Not even `mlockall` brings in a page that has no access.
    Mapping::private(page_size(), ProtFlags::empty(), MapFlags::empty()).is_ok_and(|page| {
        let missing = missing_bytes(page.range());
        *KNOWN.get_or_init(|| missing.is_ok_and(|bytes| bytes == 0))
    })
}

/// The least that private memory can be missing: whatever exceeds all that the process has.
pub(crate) fn least_missing_bytes(range: HostRange) -> usize {
    resident_bytes().map_or(0, |resident| range.len().saturating_sub(resident))
}

/// Whether every page of `range` is mapped.
pub(crate) fn is_mapped(range: HostRange) -> bool {
    !missing_bytes(range).is_err_and(|why| why.kind() == crate::base::ErrorKind::InvalidInput)
}

/// Unlocks the pages of `range` that are still mapped, since `munlock` stops at the first hole.
/// It says whether it could tell which they are.
pub(crate) fn unlock_what_is_mapped(range: HostRange) -> bool {
    let maps = procfs::process::Process::myself().and_then(|process| process.maps());
    for map in maps.iter().flatten() {
        let start = range.start().max(map.address.0 as usize);
        if let Some(len) = range.end().min(map.address.1 as usize).checked_sub(start) {
            // SAFETY: unlocking changes no memory, and the kernel checks the range.
            unsafe { libc::munlock(ptr::with_exposed_provenance(start), len) };
        }
    }
    maps.is_ok()
}

/// Fails if any of `range` is not mapped or not readable. Without `/proc` it is taken to be
/// private and writable, and the driver has the last word.
pub(crate) fn nature(range: HostRange) -> Result<Nature> {
    let mut lines = None;
    let mut all = Nature {
        shared: true,
        ..Nature::PRIVATE
    };
    let first_page = pages_of(range).0;
    let mut at = first_page;
    while at < range.end() {
        let mut area = query(at);
        if area.is_none() {
            let lines = match &mut lines {
                Some(lines) => lines,
                None => match File::open(MAPS) {
                    Ok(maps) => lines.insert(BufReader::new(maps).split(b'\n')),
                    Err(_) => return Ok(Nature::PRIVATE),
                },
            };
            area = (lines.map_while(Result::ok)).find_map(|line| parse(&line, at));
        }
        let area = area.ok_or_else(|| not_mapped(range))?;
        if !area.readable {
            return Err(Error::invalid(format!(
                "{range} is mapped with no access at {at:#x}"
            )));
        }
        all.writable &= area.nature.writable;
        all.file |= area.nature.file;
        all.shared &= area.nature.shared;
        all.one_mapping = at == first_page;
        let continues = |start: &InFile| Some(start.after(at - first_page)) == area.nature.in_file;
        all.in_file = match all.one_mapping {
            true => area.nature.in_file,
            false => all.in_file.filter(continues),
        };
        at = area.end;
    }
    Ok(all)
}

/// Asks for one mapping, as Linux allows from 6.11. Reading them all takes a millisecond in a
/// process that has loaded a framework.
fn query(address: usize) -> Option<Area> {
    // Opening the file costs more than all else that hostpin adds to a registration, so it stays
    // open. It describes the process that opened it, but a forked child never gets this far.
    static OPEN: OnceLock<File> = OnceLock::new();
    let maps = OPEN.get().or_else(|| {
        let maps = File::open(MAPS).ok()?;
        Some(OPEN.get_or_init(|| maps))
    })?;
    const PROCMAP_QUERY: u32 = 0xC068_6611;
    // The words of `struct procmap_query` that we use.
    let (size, wanted, start, end, flags, offset, inode, device) = (0, 2, 3, 4, 5, 7, 8, 9);
    let mut query = [0_u64; 13];
    query[size] = size_of_val(&query) as u64;
    query[wanted] = address as u64;
    // SAFETY: the kernel writes at most `size` bytes, and we ask for no name.
    let status = unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, query.as_mut_ptr()) };
    let shared = query[flags] & 8 != 0;
    (status == 0).then(|| Area {
        end: query[end] as usize,
        readable: query[flags] & 1 != 0,
        nature: Nature {
            writable: query[flags] & 2 != 0,
            file: query[inode] != 0,
            shared,
            one_mapping: true,
            in_file: (shared && query[inode] != 0).then(|| {
                let (file, offset) = ((query[device], query[inode]), query[offset]);
                InFile { file, offset }.after(address - query[start] as usize)
            }),
        },
    })
}

/// The mapping on this line of `/proc/self/maps`, if it holds `address`.
fn parse(line: &[u8], address: usize) -> Option<Area> {
    let line = String::from_utf8_lossy(line);
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let (start, end) = (
        usize::from_str_radix(start, 16).ok()?,
        usize::from_str_radix(end, 16).ok()?,
    );
    let (mode, offset, device, inode) = (
        fields.next()?,
        fields.next()?,
        fields.next()?,
        fields.next()?,
    );
    let in_file = || {
        let (major, minor) = device.split_once(':')?;
        let device = [
            u32::from_str_radix(major, 16).ok()?,
            u32::from_str_radix(minor, 16).ok()?,
        ];
        let file = (bytemuck::cast(device), inode.parse().ok()?);
        let offset = u64::from_str_radix(offset, 16).ok()?;
        Some(InFile { file, offset }.after(address - start))
    };
    (start..end).contains(&address).then(|| Area {
        end,
        readable: mode.contains('r'),
        nature: Nature {
            writable: mode.contains('w'),
            file: inode != "0",
            shared: mode.contains('s'),
            one_mapping: true,
            in_file: (mode.contains('s') && inode != "0").then(in_file).flatten(),
        },
    })
}

fn not_mapped(range: HostRange) -> Error {
    Error::invalid(format!("{range} is not all mapped"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_of_maps_is_read_only_for_the_address_that_it_holds() {
        let line = b"7f00-8f00 r--s 00003000 fd:01 42   /data/my \xff weights";
        let nature = Nature {
            writable: false,
            file: true,
            shared: true,
            one_mapping: true,
            in_file: Some(InFile {
                file: (1 << 32 | 0xfd, 42),
                offset: 0x3000,
            }),
        };
        assert_eq!(
            parse(line, 0x7f00),
            Some(Area {
                end: 0x8f00,
                readable: true,
                nature
            })
        );
        assert_eq!(parse(line, 0x8f00), None);
    }

    #[test]
    fn the_heap_and_the_program_differ_in_nature() {
        let of =
            |bytes: &[u8]| nature(HostRange::new(bytes.as_ptr(), bytes.len()).unwrap()).unwrap();
        let heap = Box::new([1_u8; 64]);
        assert_eq!(
            of(&*heap),
            Nature {
                writable: true,
                file: false,
                shared: false,
                one_mapping: true,
                in_file: None,
            }
        );
        assert_eq!(
            of(b"constant"),
            Nature {
                writable: false,
                file: true,
                shared: false,
                one_mapping: true,
                in_file: None,
            }
        );
    }
}
