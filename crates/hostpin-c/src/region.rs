//! Regions: large, shared or file-backed ranges, pinned outside the pools.

use std::ffi::{OsStr, c_char, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use hostpin::{Backing, Chunk, Region};

use crate::accelerator::{describe, hostpin_accelerator, hostpin_reason, hostpin_state, opened};
use crate::args::{self, Prefixed};
use crate::fence::{Owned, hostpin_release_callback};
use crate::handles::{Handles, fresh};
use crate::options::{hostpin_pin_options, hostpin_switch, pin_options, switch};
use crate::status::{Failure, HOSTPIN_ERROR_IN_USE, Result, enter, hostpin_status};

/// A range that is pinned outside the pools. End its handle with `hostpin_region_close` or
/// `hostpin_region_release`.
#[derive(Debug)]
pub struct hostpin_region {
    _opaque: (),
}

/// What a region is made of. New memory holds zeros.
pub type hostpin_backing_kind = u32;
/// `len` bytes of private memory.
pub const HOSTPIN_BACKING_ANONYMOUS: hostpin_backing_kind = 0;
/// `len` bytes from the kernel's reserve of huge pages, or anonymous memory if that is too small.
pub const HOSTPIN_BACKING_HUGE_PAGES: hostpin_backing_kind = 1;
/// `len` bytes of shared memory with no name, which other processes reach through its descriptor.
pub const HOSTPIN_BACKING_MEMFD: hostpin_backing_kind = 2;
/// `len` bytes of the POSIX shared memory called `name`, which the first process creates. It
/// outlives them all, until `hostpin_unlink_shared`.
pub const HOSTPIN_BACKING_SHARED: hostpin_backing_kind = 3;
/// The whole of the file at the path `name`, which must not be shortened meanwhile.
pub const HOSTPIN_BACKING_FILE: hostpin_backing_kind = 4;
/// The whole of the open file `fd`, which stays the caller's. It is writable if `fd` is.
pub const HOSTPIN_BACKING_FD: hostpin_backing_kind = 5;
/// The same as `HOSTPIN_BACKING_SHARED`, but it is freed once its last user has gone. If that one
/// was killed, the next process of the same user to open any shared memory frees it.
pub const HOSTPIN_BACKING_TRANSIENT: hostpin_backing_kind = 6;

/// A region's memory. Its kind says which other fields count.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct hostpin_backing {
    /// The size of this struct.
    pub size: usize,
    /// What it is made of.
    pub kind: hostpin_backing_kind,
    /// For a file: allows writes, which reach it.
    pub writable: hostpin_switch,
    /// How much to map.
    pub len: usize,
    /// The name of shared memory, or the path of a file.
    pub name: *const c_char,
    /// An open file.
    pub fd: i64,
}

/// The facts about a region.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct hostpin_region_info {
    /// The size of this struct.
    pub size: usize,
    /// Its first address.
    pub start: *mut c_void,
    /// Its length.
    pub len: usize,
    /// Whether it is pinned. If not, its copies are staged.
    pub state: hostpin_state,
    /// Why it is pageable.
    pub reason: hostpin_reason,
    /// The file or shared memory behind it, which stays the region's, or -1.
    pub fd: i32,
    /// 1 if it may be written, and otherwise 0.
    pub writable: u32,
    /// How many of its bytes are pinned so far, from the front.
    pub ready_bytes: usize,
}

/// One of a region's registrations. This struct will never grow.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct hostpin_chunk {
    /// Where it begins in the region.
    pub offset: usize,
    /// How long it is.
    pub len: usize,
    /// Its first address for the device's kernels, or 0 unless the region is mapped.
    pub device_address: u64,
}

// SAFETY: it begins with its size, and its fields are plain and leave no gap.
unsafe impl Prefixed for hostpin_backing {}
// SAFETY: as above.
unsafe impl Prefixed for hostpin_region_info {}

pub(crate) static REGIONS: Handles<Arc<Region>> = Handles::new("region");

unsafe fn read_backing(given: *const hostpin_backing) -> Result<Backing> {
    if given.is_null() {
        return Err(args::null("backing"));
    }
    // SAFETY: the crate's contract.
    let given = unsafe { args::read(given, "backing") }?;
    Ok(match given.kind {
        HOSTPIN_BACKING_ANONYMOUS => Backing::Anonymous(given.len),
        HOSTPIN_BACKING_HUGE_PAGES => Backing::HugePages(given.len),
        HOSTPIN_BACKING_MEMFD => Backing::Memfd(given.len),
        HOSTPIN_BACKING_SHARED => Backing::Shared {
            // SAFETY: the crate's contract.
            name: unsafe { args::text(given.name, "name") }?.to_owned(),
            len: given.len,
        },
        HOSTPIN_BACKING_TRANSIENT => Backing::Transient {
            // SAFETY: the crate's contract.
            name: unsafe { args::text(given.name, "name") }?.to_owned(),
            len: given.len,
        },
        HOSTPIN_BACKING_FILE => Backing::File {
            // SAFETY: the crate's contract.
            path: OsStr::from_bytes(unsafe { args::c_str(given.name, "name") }?.to_bytes()).into(),
            writable: switch(given.writable, "writable")? == Some(true),
        },
        HOSTPIN_BACKING_FD => Backing::Fd(duplicate(given.fd)?),
        kind => {
            return Err(Failure::invalid(format_args!(
                "{kind} is no hostpin_backing_kind"
            )));
        }
    })
}

fn duplicate(fd: i64) -> Result<OwnedFd> {
    // SAFETY: the kernel checks the number.
    match unsafe { libc::fcntl(fd.try_into().unwrap_or(-1), libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => {
            let why = std::io::Error::last_os_error();
            Err(Failure::invalid(format_args!(
                "cannot use descriptor {fd}: {why}"
            )))
        }
        // SAFETY: the descriptor is new, and nobody else's.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// Maps `backing`, faults it in on several threads, and pins it. `options` may be NULL. If that
/// fails, nothing stays pinned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_region_create(
    accelerator: *mut hostpin_accelerator,
    backing: *const hostpin_backing,
    options: *const hostpin_pin_options,
    region: *mut *mut hostpin_region,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    unsafe {
        args::enter_making(region, "region", || {
            let accelerator = opened(accelerator)?.inner;
            let region = accelerator.region(read_backing(backing)?, &pin_options(options)?)?;
            Ok(REGIONS.put(fresh(), Arc::new(region)))
        })
    }
}

/// Pins the caller's `len` bytes at `start` as a region. They must stay mapped until `release` is
/// called or `hostpin_region_close` succeeds. `options`, `context` and `release` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_region_register(
    accelerator: *mut hostpin_accelerator,
    start: *mut c_void,
    len: usize,
    options: *const hostpin_pin_options,
    context: *mut c_void,
    release: hostpin_release_callback,
    region: *mut *mut hostpin_region,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    let out = unsafe { args::cleared(region) };
    enter(|| {
        // SAFETY: the crate's contract, and the caller keeps the range until the owner is dropped.
        unsafe {
            let owner = Owned::new(context, release);
            let out = out.ok_or_else(|| args::null("region"))?;
            let (accelerator, options) = (opened(accelerator)?.inner, pin_options(options)?);
            let region = accelerator.register_region(start.cast(), len, owner, &options)?;
            *out = REGIONS.put(fresh(), Arc::new(region));
        }
        Ok(())
    })
}

/// Fills `info` with the facts about a region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_region_get_info(
    region: *mut hostpin_region,
    info: *mut hostpin_region_info,
) -> hostpin_status {
    enter(|| {
        let region = REGIONS.get(region)?;
        let (state, reason) = describe(region.state());
        let ours = hostpin_region_info {
            size: 0,
            start: region.as_ptr().cast(),
            len: region.len(),
            state,
            reason,
            fd: region.fd().map_or(-1, |fd| fd.as_raw_fd()),
            writable: region.is_writable().into(),
            ready_bytes: region.ready_bytes(),
        };
        // SAFETY: the crate's contract.
        unsafe { args::write(ours, info, "info") }
    })
}

/// Waits until no more of a region is being pinned. It fails after a cancellation, or a failure that
/// the policy does not allow; the region's bytes and copies work all the same. `all_pinned`, which
/// may be NULL, is told whether all was pinned that was to be.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_region_wait_ready(
    region: *mut hostpin_region,
    all_pinned: *mut bool,
) -> hostpin_status {
    enter(|| {
        let outcome = REGIONS.get(region)?.wait_ready();
        // SAFETY: the crate's contract.
        if let Ok(out) = unsafe { args::place(all_pinned, "all_pinned") } {
            out.write(matches!(outcome, Ok(true)));
        }
        Ok(outcome.map(drop)?)
    })
}

/// Makes a region `new_len` bytes long, up to its `max_size`, without moving it. The new bytes are
/// pinned as the first were. After an error the region is as it was.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_region_grow(
    region: *mut hostpin_region,
    new_len: usize,
) -> hostpin_status {
    enter(|| Ok(REGIONS.get(region)?.grow(new_len)?))
}

/// Lists a region's registrations in order, with the addresses that `accelerator`, any device of
/// its driver, uses. At most `capacity` are written, and `count` is how many there are. `chunks`
/// may be NULL if `capacity` is 0. A copy that hostpin does not make must stay within one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_region_chunks(
    region: *mut hostpin_region,
    accelerator: *mut hostpin_accelerator,
    chunks: *mut hostpin_chunk,
    capacity: usize,
    count: *mut usize,
) -> hostpin_status {
    let plain = |chunk: Chunk| hostpin_chunk {
        offset: chunk.offsets.start,
        len: chunk.offsets.len(),
        device_address: chunk.device_address.unwrap_or(0),
    };
    enter(|| {
        // SAFETY: the crate's contract.
        let accelerator = unsafe { opened(accelerator) }?;
        let all = REGIONS.get(region)?.chunks_on(&accelerator.inner)?;
        let all: Vec<_> = all.into_iter().map(plain).collect();
        // SAFETY: the crate's contract.
        unsafe { args::write_list(&all, chunks, capacity, count) }
    })
}

/// Unpins and frees a region now, and ends the handle. If it is still in use or the driver fails,
/// the region stands and the call may be repeated.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_region_close(region: *mut hostpin_region) -> hostpin_status {
    enter(|| {
        let alone = Arc::try_unwrap(REGIONS.take(region)?).map_err(|shared| {
            REGIONS.put(region, shared);
            Failure::new(HOSTPIN_ERROR_IN_USE, "another thread is using the region")
        })?;
        alone.close().map_err(|failed| {
            let failure = failed.error().clone().into();
            if let Ok(standing) = failed.recover() {
                REGIONS.put(region, Arc::new(standing));
            }
            failure
        })
    })
}

/// Ends the handle without waiting. The region goes once its fences have passed and hostpin's
/// copies to and from it have ended.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_region_release(region: *mut hostpin_region) -> hostpin_status {
    enter(|| REGIONS.take(region).map(drop))
}

/// Removes the name of POSIX shared memory. Regions that have it mapped keep it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_unlink_shared(name: *const c_char) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let name = unsafe { args::text(name, "name") }?;
        Ok(hostpin::unlink_shared(name)?)
    })
}
