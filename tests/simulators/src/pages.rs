//! Asks the kernel about the caller's pages, as a driver's pinning would find them.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::path::Path;

/// The size of a page.
pub fn size() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The size of the machine's memory.
pub(crate) fn installed_bytes() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    size() * unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as usize }
}

fn covering(address: usize, len: usize) -> Range<usize> {
    address - address % size()..(address + len).next_multiple_of(size())
}

/// How many of the range's pages are not resident, or `None` if any is not mapped.
pub(crate) fn nonresident(address: usize, len: usize) -> Option<usize> {
    let (pages, page) = (covering(address, len), size());
    let mut flags = [0_u8; 4096];
    let mut missing = 0;
    for start in pages.clone().step_by(flags.len() * page) {
        let len = (pages.end - start).min(flags.len() * page);
        // SAFETY: `flags` has a byte for each page, and the pages are not touched.
        if unsafe { libc::mincore(start as *mut _, len, flags.as_mut_ptr()) } != 0 {
            return None;
        }
        missing += flags[..len / page].iter().filter(|&f| f & 1 == 0).count();
    }
    Some(missing)
}

/// Faults the range in. Fails where touching it would raise a signal.
pub(crate) fn populate(address: usize, len: usize, write: bool) -> bool {
    let pages = covering(address, len);
    let advice = if write {
        libc::MADV_POPULATE_WRITE
    } else {
        libc::MADV_POPULATE_READ
    };
    // SAFETY: populating changes no byte.
    let done = unsafe { libc::madvise(pages.start as *mut _, pages.len(), advice) } == 0;
    // A kernel before 5.14 does not know the advice.
    done || io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
}

/// What is true of the mappings under a range.
pub(crate) struct Backing {
    pub readable: bool,
    pub writable: bool,
    /// Some part is a shared, writable mapping of a file whose dirty pages must be tracked.
    pub writes_to_disk: bool,
    /// Some part is shared memory or a file.
    pub has_file: bool,
}

/// Whether no part of the range is shared memory or a file.
pub fn are_anonymous(address: usize, len: usize) -> bool {
    backing(address, len).is_ok_and(|backing| !backing.has_file)
}

/// The shared mapping that holds `address`. Unlike private ones, two of them never merge.
pub fn shared_mapping(address: usize) -> Option<Range<usize>> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mut mappings = maps.lines().filter_map(parse);
    let (range, permissions, _) = mappings.find(|mapping| mapping.0.contains(&address))?;
    permissions.contains('s').then_some(range)
}

pub(crate) fn backing(address: usize, len: usize) -> io::Result<Backing> {
    let mut backing = Backing {
        readable: true,
        writable: true,
        writes_to_disk: false,
        has_file: false,
    };
    for line in BufReader::new(File::open("/proc/self/maps")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let Some((range, permissions, path)) = parse(&line) else {
            continue;
        };
        if range.start >= address + len {
            break;
        }
        if range.end > address {
            let writable = permissions.contains('w');
            backing.readable &= permissions.contains('r');
            backing.writable &= writable;
            backing.writes_to_disk |= writable && permissions.contains('s') && is_on_disk(path);
            backing.has_file |= permissions.contains('s') || path.starts_with('/');
        }
    }
    Ok(backing)
}

fn parse(line: &str) -> Option<(Range<usize>, &str, &str)> {
    let mut words = line.splitn(6, ' ');
    let (start, end) = words.next()?.split_once('-')?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    Some((range, words.next()?, words.nth(3).unwrap_or("").trim()))
}

fn is_on_disk(path: &str) -> bool {
    const IN_MEMORY: [&str; 4] = ["/memfd:", "/dev/zero", "/SYSV", "/anon_hugepage"];
    if !path.starts_with('/') || IN_MEMORY.iter().any(|name| path.starts_with(name)) {
        return false;
    }
    // The file may have been deleted, so ask about its folder.
    let folder = Path::new(path).parent().and_then(Path::to_str);
    let folder = CString::new(folder.unwrap_or("/")).unwrap_or_default();
    let mut facts = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: the string is terminated, and `facts` is read only if the call filled it.
    unsafe {
        libc::statfs(folder.as_ptr(), facts.as_mut_ptr()) == 0
            && ![libc::TMPFS_MAGIC, libc::HUGETLBFS_MAGIC].contains(&facts.assume_init().f_type)
    }
}

/// New zeroed pages.
pub(crate) fn map(len: usize) -> Option<usize> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel chooses an address that nothing uses.
    let address = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0) };
    if address != libc::MAP_FAILED && len >= 1 << 30 {
        // SAFETY: the mapping is ours. Huge pages make a pass over it many times quicker.
        unsafe { libc::madvise(address, len, libc::MADV_HUGEPAGE) };
    }
    (address != libc::MAP_FAILED).then_some(address as usize)
}

/// # Safety
/// The range came from [`map`], and the simulator will not use it again.
pub(crate) unsafe fn unmap(address: usize, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(address as *mut _, len) };
}
