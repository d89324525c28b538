//! Keeps blocks and regions alive for work that hostpin does not run.

use std::ffi::c_void;

use hostpin::{Fence, bindings};

use crate::accelerator::{hostpin_accelerator, opened};
use crate::args::{self, Context};
use crate::blocks::unknown;
use crate::device::{hostpin_stream, stream_of};
use crate::status::{Result, enter, hostpin_status};

/// Says whether some work has ended, and `false` if it cannot tell. It must not block, and may call
/// hostpin. Any thread that allocates, trims or reads statistics may call it.
pub type hostpin_fence_callback = Option<unsafe extern "C" fn(context: *mut c_void) -> bool>;

/// Told, on any thread, that hostpin has done with `context`. It is called once, even if the call
/// that took it fails, but not in a forked child or once the process is exiting.
pub type hostpin_release_callback = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// The caller's context, released on drop.
pub(crate) struct Owned {
    context: Context,
    release: hostpin_release_callback,
}

impl Owned {
    /// `release` may be called with `context` on any thread.
    pub(crate) unsafe fn new(context: *mut c_void, release: hostpin_release_callback) -> Self {
        let context = Context::new(context);
        Self { context, release }
    }

    fn get(&self) -> *mut c_void {
        self.context.get()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: the caller gave the two together.
            unsafe { release(self.get()) };
        }
    }
}

/// Makes the fence only if there is something to keep.
fn keep<F: Fence>(address: *const c_void, fence: impl FnOnce() -> F) -> Result {
    match bindings::keep_until(address.addr(), fence) {
        true => Ok(()),
        false => Err(unknown(address, "block or region")),
    }
}

/// Keeps every block and region that `address` is anywhere inside from being reused or unpinned,
/// once it is freed, until the work now in `stream` has ended.
///
/// Call it just after queueing a copy or kernel of your own, on the same thread: the event is
/// recorded at once, so a per-thread stream is this thread's. In a stream that is being captured
/// into a graph, the memory is kept until `hostpin_release_captured`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_keep_until_stream(
    address: *const c_void,
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract, and the stream is live during this call.
        let stream = unsafe { stream_of(opened(accelerator)?, stream) }?;
        keep(address, || stream.fence())
    })
}

/// As `hostpin_keep_until_stream`, until `has_passed` returns `true`. `context` and `release` may
/// be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_keep_until(
    address: *const c_void,
    has_passed: hostpin_fence_callback,
    context: *mut c_void,
    release: hostpin_release_callback,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the callbacks' types state their contract.
        let context = unsafe { Owned::new(context, release) };
        let has_passed = has_passed.ok_or_else(|| args::null("has_passed"))?;
        // SAFETY: the context is not released while the fence lives.
        keep(address, || move || unsafe { has_passed(context.get()) })
    })
}

/// Keeps the block that `address` is anywhere inside from being reused, once it is freed, until the
/// work that is in `stream` at the time of the free has ended. The stream must live until then.
///
/// It makes no driver call, so a framework may call it for every copy, or before it queues one. One
/// event is recorded for each stream, on the thread that frees. Work that is captured into a graph
/// is not covered. A stream that is being captured at the free gets its event afterwards, and must
/// live until the block is no longer counted in `awaiting_fences`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_fence_at_free(
    address: *const c_void,
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract, and the stream is live until the block is freed.
        let stream = unsafe { stream_of(opened(accelerator)?, stream) }?;
        let found = bindings::fence_at_free(address.addr(), stream);
        found.then_some(()).ok_or_else(|| unknown(address, "block"))
    })
}

/// Lets go of all memory that is kept for captured graphs. No graph that was captured before this
/// call may be running, or run again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_release_captured() -> hostpin_status {
    enter(|| {
        // SAFETY: the caller's promise is the same.
        unsafe { hostpin::release_captured() };
        Ok(())
    })
}
