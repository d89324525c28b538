//! Pools. Allocating reads a pool's handle and writes nothing to it, so threads do not contend.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use hostpin::Pool;
use parking_lot::Mutex;

use crate::accelerator::{hostpin_accelerator, opened};
use crate::args;
use crate::handles::released;
use crate::options::{hostpin_pool_options, pool_options};
use crate::region::{REGIONS, hostpin_region};
use crate::status::{Failure, Result, enter, hostpin_status};

/// A pool of pinned memory. All pools share the process's budget.
#[derive(Debug)]
pub struct hostpin_pool {
    /// A box, or null once released.
    inner: AtomicPtr<Pool>,
    is_default: bool,
}

/// The handle itself is never freed, so that a use after its release is an error.
fn new_handle(pool: Pool, is_default: bool) -> &'static hostpin_pool {
    // Leak checkers find every handle here.
    static ALL: Mutex<Vec<&'static hostpin_pool>> = Mutex::new(Vec::new());
    let inner = AtomicPtr::new(Box::into_raw(Box::new(pool)));
    let handle = Box::leak(Box::new(hostpin_pool { inner, is_default }));
    ALL.lock().push(handle);
    handle
}

/// `handle` is null or one of ours, and no other thread is releasing it.
#[inline]
pub(crate) unsafe fn live<'a>(handle: *mut hostpin_pool) -> Result<&'a Pool> {
    // SAFETY: handles are never freed, and the box only by a release.
    unsafe {
        let handle = handle.as_ref().ok_or_else(|| args::null("pool"))?;
        let pool = handle.inner.load(Ordering::Acquire).as_ref();
        pool.ok_or_else(|| released("pool"))
    }
}

/// Gives the device's default pool, which is never released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_default_pool(
    accelerator: *mut hostpin_accelerator,
    pool: *mut *mut hostpin_pool,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    unsafe {
        args::enter_making(pool, "pool", || {
            let accelerator = opened(accelerator)?;
            let pool = accelerator.inner.pool()?;
            let make = || new_handle(pool.clone(), true);
            Ok(ptr::from_ref(*accelerator.default_pool.get_or_init(make)).cast_mut())
        })
    }
}

/// Makes a separate pool. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_pool_create(
    accelerator: *mut hostpin_accelerator,
    options: *const hostpin_pool_options,
    pool: *mut *mut hostpin_pool,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    unsafe {
        args::enter_making(pool, "pool", || {
            let pool = opened(accelerator)?
                .inner
                .new_pool(pool_options(options)?)?;
            Ok(ptr::from_ref(new_handle(pool, false)).cast_mut())
        })
    }
}

/// Makes a separate pool that cuts its blocks from `region`, each from within one chunk. It never
/// grows: when it is full, allocating fails under any policy. `options` may be NULL. It gives
/// the name, must not set `max_pinned`, and is otherwise ignored. The region's memory stays until the
/// pool, its last block and their fences have gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_pool_create_over(
    region: *mut hostpin_region,
    options: *const hostpin_pool_options,
    pool: *mut *mut hostpin_pool,
) -> hostpin_status {
    // SAFETY: the crate's contract, and this crate makes no slice of a block that has a user.
    unsafe {
        args::enter_making(pool, "pool", || {
            let pool = REGIONS.get(region)?.new_pool(pool_options(options)?)?;
            Ok(ptr::from_ref(new_handle(pool, false)).cast_mut())
        })
    }
}

/// Gives up a separate pool, whose handle no other thread may be using. Its blocks stay valid, and
/// their memory goes as they are freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_pool_release(pool: *mut hostpin_pool) -> hostpin_status {
    enter(|| {
        // SAFETY: handles are never freed.
        let handle = unsafe { pool.as_ref() }.ok_or_else(|| args::null("pool"))?;
        if handle.is_default {
            return Err(Failure::invalid(
                "a default pool is never released; trim it",
            ));
        }
        let inner = handle.inner.swap(ptr::null_mut(), Ordering::AcqRel);
        if inner.is_null() {
            return Err(released("pool"));
        }
        // SAFETY: the swap gave this thread the box, and no other is using it.
        drop(unsafe { Box::from_raw(inner) });
        Ok(())
    })
}

/// Pins `len` more bytes now, so that later allocations need no driver call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_pool_reserve(
    pool: *mut hostpin_pool,
    len: usize,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    enter(|| Ok(unsafe { live(pool) }?.reserve(len)?))
}

/// Gives back this pool's idle memory, as `hostpin_trim` does for all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_pool_trim(pool: *mut hostpin_pool) -> hostpin_status {
    // SAFETY: the crate's contract.
    enter(|| Ok(unsafe { live(pool) }?.trim()?))
}

/// Gives back this pool's idle memory, except what has been reserved.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_pool_shrink(pool: *mut hostpin_pool) -> hostpin_status {
    // SAFETY: the crate's contract.
    enter(|| Ok(unsafe { live(pool) }?.shrink()?))
}
