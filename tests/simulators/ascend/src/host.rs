//! Ascend's rules for host memory.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError};

use simulator_core::memory::{self, Kind};
use simulator_core::{Result, Status, device, pages, require, violate};

pub(crate) const MAPPED: u32 = 0x2;
const PINNED: u32 = 0x1000_0000;

const ON_HOST: u32 = 0;
pub(crate) const ON_DEVICE: u32 = 1;
const UNREGISTERED: u32 = 2;

/// One range above about this size failed on a 910B.
const LARGEST_RANGE: usize = 200 << 30;
const OLDEST_DRIVER: i32 = 250_000;
/// The library's own allocations are aligned to this, and to nothing more.
const ALLOCATION_ALIGNMENT: usize = 64;

/// The starts of the ranges that were mapped within the library's own allocations.
fn mapped_allocations() -> MutexGuard<'static, BTreeSet<usize>> {
    static STARTS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    STARTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn register(address: usize, len: usize, flags: u32) -> Result {
    crate::bound()?;
    let known_flags = flags != 0 && flags & !(MAPPED | PINNED) == 0;
    let whole_pages = (address | len).is_multiple_of(pages::size());
    require(known_flags && whole_pages, Status::InvalidValue)?;
    require(device::version() >= OLDEST_DRIVER, Status::NotSupported)?;
    require(len <= LARGEST_RANGE, Status::OutOfMemory)?;
    if flags & MAPPED == 0 {
        violate("a range was registered without the mapped flag, so its copies are slow".into());
    }
    if let Some((region, offset)) = memory::lookup(address)
        && region.kind == Kind::Host
    {
        let fits = flags == MAPPED && len <= region.len - offset;
        require(fits, Status::InvalidValue)?;
        let is_new = mapped_allocations().insert(address);
        return require(is_new, Status::AlreadyRegistered);
    }
    require(!kernel_is_old() || is_locked(address), Status::Unknown)?;
    memory::register(address, len, flags & MAPPED)
}

pub(crate) fn unregister(address: usize) -> Result {
    crate::bound()?;
    match memory::lookup(address) {
        Some((region, 0)) if region.kind == Kind::Registered => memory::unregister(address),
        _ => require(mapped_allocations().remove(&address), Status::NotRegistered),
    }
}

/// As with older drivers, only the start of a mapped range has an answer.
pub(crate) fn device_pointer(address: usize, flags: u32) -> Result<usize> {
    let is_start = matches!(memory::lookup(address), Some((region, 0)) if region.flags == MAPPED);
    let is_start = is_start || mapped_allocations().contains(&address);
    require(is_start, Status::InvalidValue)?;
    memory::device_pointer(address, flags)
}

/// The device's number, the kind of place, the page size and four reserved words.
pub(crate) fn attributes(address: usize) -> Result<[u32; 7]> {
    crate::bound()?;
    let (device, place) = match memory::lookup(address) {
        Some((region, _)) if region.kind == Kind::Device => (region.device as u32, ON_DEVICE),
        Some(_) => (0, ON_HOST),
        None => (0, UNREGISTERED),
    };
    Ok([device, place, pages::size() as u32, 0, 0, 0, 0])
}

pub(crate) fn allocate(len: usize) -> Result<usize> {
    require(len != 0, Status::InvalidValue)?;
    let padded = len.saturating_add(ALLOCATION_ALIGNMENT);
    Ok(memory::allocate(Kind::Host, padded, 0)? + ALLOCATION_ALIGNMENT)
}

pub(crate) fn free(address: usize) -> Result {
    let (region, _) = memory::lookup(address).ok_or(Status::InvalidValue)?;
    let whole = region.host..region.host + region.len;
    if mapped_allocations().range(whole).next().is_some() {
        violate(format!("{address:#x} was freed while it was registered"));
    }
    memory::free(address - ALLOCATION_ALIGNMENT, &[Kind::Host])
}

/// Whether the kernel is Linux 5.10 or older, on which the driver does not lock pages itself.
fn kernel_is_old() -> bool {
    let mut names = MaybeUninit::<libc::utsname>::zeroed();
    // SAFETY: the struct is writable, and its texts are terminated whether or not it is filled.
    let release = unsafe {
        libc::uname(names.as_mut_ptr());
        CStr::from_ptr(names.assume_init_ref().release.as_ptr()).to_string_lossy()
    };
    let numbers = release.split(['.', '-']).take(2);
    numbers.map(|n| n.parse().unwrap_or(0)).le([5_u32, 10])
}

fn is_locked(address: usize) -> bool {
    // SAFETY: this changes no byte. The kernel refuses it as busy exactly for a locked page.
    let refused = unsafe { libc::msync(address as *mut _, 1, libc::MS_INVALIDATE) } != 0;
    refused && std::io::Error::last_os_error().raw_os_error() == Some(libc::EBUSY)
}
