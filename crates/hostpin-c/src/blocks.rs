//! Pool blocks, which C knows by their addresses. Each block's own record keeps it until it is freed.

use std::ffi::c_void;
use std::ptr;

use hostpin::bindings::{self, block_at};

use crate::accelerator::{describe, hostpin_reason, hostpin_state};
use crate::args::{self, Prefixed};
use crate::options::{alloc_options, hostpin_alloc_options};
use crate::pool::{hostpin_pool, live};
use crate::status::{Failure, HOSTPIN_ERROR_NOT_FOUND, Result, enter, hostpin_status};

/// A block that has not been freed.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
#[non_exhaustive]
pub struct hostpin_block_info {
    /// The size of this struct.
    pub size: usize,
    /// The address that `hostpin_alloc` gave.
    pub start: *mut c_void,
    /// The length that was asked for.
    pub len: usize,
    /// Whether it is pinned.
    pub state: hostpin_state,
    /// If not, why.
    pub reason: hostpin_reason,
}

// SAFETY: it begins with its size, and its fields are plain and leave no gap.
unsafe impl Prefixed for hostpin_block_info {}

/// Refuses a range that begins in a block and leaves it.
pub(crate) fn check_range(start: *const c_void, len: usize) -> Result {
    match block_at(start.addr()).map(|block| block.end - start.addr()) {
        Some(room) if len > room => Err(Failure::invalid(format_args!(
            "{len} bytes at {start:p} run past the end of their block, which has {room} left"
        ))),
        _ => Ok(()),
    }
}

#[cold]
pub(crate) fn unknown(address: *const c_void, wanted: &str) -> Failure {
    if address.is_null() {
        return Failure::invalid("the address is null");
    }
    let message = format_args!(
        "{address:p} is in no {wanted}: it has been freed already, or was never hostpin's"
    );
    Failure::new(HOSTPIN_ERROR_NOT_FOUND, message)
}

#[cold]
fn cannot_free(address: *const c_void) -> Failure {
    match block_at(address.addr()).map(|block| block.start) {
        Some(start) if start == address.addr() => Failure::invalid(format_args!(
            "cannot free {address:p}: the block is Python's, and goes with its object"
        )),
        Some(start) => Failure::invalid(format_args!(
            "cannot free {address:p}: it is inside the block that starts at {start:#x}"
        )),
        None => unknown(address, "block"),
    }
}

/// Allocates a block of `len` bytes. `options` may be NULL. For 0 bytes it gives the smallest
/// block, which is freed like any other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_alloc(
    pool: *mut hostpin_pool,
    len: usize,
    options: *const hostpin_alloc_options,
    block: *mut *mut c_void,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    unsafe {
        args::enter_making(block, "block", || {
            let buffer = live(pool)?.alloc_with::<u8>(len.max(1), &alloc_options(options)?)?;
            Ok(bindings::into_address(buffer, len).cast())
        })
    }
}

/// Frees the block that starts at `block`, on any thread and without waiting. It is reused only
/// once its fences have passed and hostpin's copies to and from it have ended.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_free(block: *mut c_void) -> hostpin_status {
    enter(|| match bindings::free(block.addr()) {
        true => Ok(()),
        false => Err(cannot_free(block)),
    })
}

/// Whether `address` is anywhere inside a block. It is never read. In a forked child, none is.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_owns(address: *const c_void) -> bool {
    !bindings::is_forked() && block_at(address.addr()).is_some()
}

/// Describes the block that `address` is anywhere inside.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_find(
    address: *const c_void,
    info: *mut hostpin_block_info,
) -> hostpin_status {
    enter(|| {
        let block = block_at(address.addr()).ok_or_else(|| unknown(address, "block"))?;
        let (state, reason) = describe(bindings::state_of_block(block.start));
        let found = hostpin_block_info {
            size: 0,
            start: ptr::with_exposed_provenance_mut(block.start),
            len: block.len(),
            state,
            reason,
        };
        // SAFETY: the crate's contract.
        unsafe { args::write(found, info, "info") }
    })
}
