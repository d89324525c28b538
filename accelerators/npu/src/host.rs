//! Pins host memory. Every function here needs the device's context to be current.
//!
//! Older kernel drivers know the device's address only for the start of a mapped range. So a token
//! is an address from which rounding up to a page gives that start: a registration's own start, or
//! the pointer that the library's allocator returned.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::{io, mem};

use accelerator_api::{Error, ErrorKind, HostRange, Result, Token};

use crate::api::{Acl, call};
use crate::numbers::*;

/// Up to Linux 5.10 the kernel driver can map only pages that are locked already.
pub(crate) static MUST_LOCK: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: zeros are a valid `utsname`, which is writable, and whose texts stay terminated.
    let release = unsafe {
        let mut names: libc::utsname = mem::zeroed();
        libc::uname(&mut names);
        CStr::from_ptr(names.release.as_ptr())
            .to_string_lossy()
            .into_owned()
    };
    let mut numbers = release.split(['.', '-']).map(str::parse::<u32>);
    matches!((numbers.next(), numbers.next()), (Some(Ok(major)), Some(Ok(minor))) if (major, minor) <= (5, 10))
});

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Maps the range for the device. Even plain copies need that: they were reported to run at
/// little more than a third of the speed from a range that is only pinned.
///
/// # Safety
///
/// The range stays mapped until it is unregistered.
unsafe fn map(acl: &Acl, start: *mut c_void, len: usize) -> Result<()> {
    let len = len as u64;
    // SAFETY: the caller's promise, and the older call's result has a place.
    unsafe {
        match acl.register.exists() {
            true => call!(acl, register(start, len, ACL_HOST_REG_MAPPED)),
            false => call!(
                acl,
                old_register(start, len, ACL_HOST_REGISTER_MAPPED, &mut 0)
            ),
        }
    }
}

fn lock(range: HostRange) -> Result<()> {
    // SAFETY: locking changes no byte.
    if !*MUST_LOCK || unsafe { libc::mlock(range.as_ptr().cast(), range.len()) } == 0 {
        return Ok(());
    }
    let why = io::Error::last_os_error();
    let message = format!(
        "{why}; on Linux 5.10 and older, Ascend registers only locked pages, so check ulimit -l"
    );
    Err(Error::new(ErrorKind::OutOfMemory, "mlock").with_message(message))
}

fn unlock(range: HostRange) {
    if *MUST_LOCK {
        // SAFETY: unlocking changes no byte.
        unsafe { libc::munlock(range.as_ptr().cast(), range.len()) };
    }
}

/// # Safety
///
/// The range stays mapped until it is unregistered.
pub(crate) unsafe fn register(acl: &Acl, range: HostRange) -> Result<Token> {
    // SAFETY: the caller's promise.
    let mapped = lock(range).and_then(|()| unsafe { map(acl, range.as_ptr().cast(), range.len()) });
    // Whoever else has registered these pages needs them to stay locked.
    if (mapped.as_ref()).is_err_and(|why| why.kind() != ErrorKind::AlreadyRegistered) {
        unlock(range);
    }
    mapped.map(|()| Token(range.start() as u64))
}

/// # Safety
///
/// The range is exactly a live registration that no copy uses.
pub(crate) unsafe fn unregister(acl: &Acl, range: HostRange) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { call!(acl, unregister(range.as_ptr().cast())) }.inspect(|()| unlock(range))
}

pub(crate) fn is_registered(acl: &Acl, address: usize) -> Result<bool> {
    let mut facts = PointerAttributes::default();
    // SAFETY: `facts` is writable, and the address is only looked up.
    unsafe { call!(acl, pointer_attributes(address as u64, &mut facts)) }?;
    Ok([ACL_MEM_LOCATION_TYPE_HOST, ACL_MEM_LOCATION_TYPE_HOST_NUMA].contains(&facts.location))
}

pub(crate) fn device_pointer(acl: &Acl, range: HostRange, token: Token) -> Result<u64> {
    let (address, mut found) = (range.start() as u64, 0);
    let start = match token {
        Token::NONE => address,
        Token(near) => near.next_multiple_of(page_size() as u64),
    };
    // SAFETY: `found` is writable, and the address is only looked up.
    unsafe { call!(acl, device_pointer(start, &mut found, 0)) }?;
    Ok(found + (address - start))
}

/// The library's allocations are pinned but not mapped. Mapping takes whole pages, and the
/// allocator promises no more than 64-byte alignment, so one that is to be mapped is padded.
pub(crate) fn allocate(acl: &Acl, len: usize, mapped: bool) -> Result<(NonNull<u8>, Token)> {
    let (page, mut given) = (page_size(), ptr::null_mut());
    let no_memory = || Error::new(ErrorKind::OutOfMemory, acl.alloc_host.name());
    let padded = len.checked_add(if mapped { 2 * page } else { 0 });
    let padded = padded.ok_or_else(no_memory)?;
    // SAFETY: `given` is writable.
    unsafe { call!(acl, alloc_host(&mut given, padded)) }?;
    let given = NonNull::new(given.cast::<u8>()).ok_or_else(no_memory)?;
    if !mapped {
        return Ok((given, Token::NONE));
    }
    let token = Token(given.expose_provenance().get() as u64);
    // SAFETY: the padding holds the rounded range, which is ours until it is freed.
    unsafe {
        let start = given.add(given.align_offset(page));
        map(acl, start.as_ptr().cast(), len.next_multiple_of(page))
            .inspect_err(|_| _ = call!(acl, free_host(token.0)))
            .map(|()| (start, token))
    }
}

/// # Safety
///
/// `range` and `token` are exactly those of a live allocation that nothing uses.
pub(crate) unsafe fn free(acl: &Acl, range: HostRange, token: Token) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if token == Token::NONE {
            return call!(acl, free_host(range.start() as u64));
        }
        match call!(acl, unregister(range.as_ptr().cast())) {
            // An earlier attempt got this far, and then failed to free.
            Err(why) if why.kind() == ErrorKind::NotRegistered => {}
            unmapped => unmapped?,
        }
        call!(acl, free_host(token.0))
    }
}
