//! Copies between any host memory and the caller's device memory.

use std::ffi::c_void;
use std::slice;
use std::sync::Arc;

use hostpin::bindings::Direction::{Download, Upload};
use hostpin::bindings::{self, Direction};
use hostpin::{BorrowedDevice, Failed, Part, Transfer};
use parking_lot::Mutex;

use crate::accelerator::{hostpin_accelerator, opened};
use crate::args;
use crate::blocks::check_range;
use crate::device::{hostpin_stream, stream_of};
use crate::handles::{Handles, fresh, released};
use crate::status::{Failure, Result, enter, hostpin_status};

/// A copy that may not have ended. End its handle with `hostpin_transfer_wait` or
/// `hostpin_transfer_release`.
#[derive(Debug)]
pub struct hostpin_transfer {
    _opaque: (),
}

/// One block of a batched copy. This struct will never grow.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct hostpin_part {
    /// Where it begins in the host's memory.
    pub host_offset: usize,
    /// Where it begins in the device's memory.
    pub device_offset: usize,
    /// How long it is.
    pub len: usize,
}

/// A running copy, or the failure of one whose end the driver has not confirmed.
type Copying = std::result::Result<Transfer<BorrowedDevice>, Failed<BorrowedDevice>>;

/// A slot is empty once its copy has been waited for.
static TRANSFERS: Handles<Arc<Mutex<Option<Copying>>>> = Handles::new("transfer");

fn file(copying: Copying, handle: *mut hostpin_transfer) -> *mut hostpin_transfer {
    TRANSFERS.put(handle, Arc::new(Some(copying).into()))
}

/// The body of all four copies. Without `parts`, the whole of one end is copied to the other.
unsafe fn copy(
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
    direction: Direction,
    (host, host_len): (*const c_void, usize),
    (device, device_len): (u64, usize),
    parts: Option<(*const hostpin_part, usize)>,
    transfer: *mut *mut hostpin_transfer,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    let out = unsafe { args::cleared(transfer) };
    enter(|| {
        // SAFETY: the crate's contract, and the caller keeps both ends and the stream for the copy.
        let started = unsafe {
            let parts = parts.map(|(at, count)| read_parts(at, count)).transpose()?;
            check_range(host, host_len)?;
            let accelerator = opened(accelerator)?;
            let stream = stream_of(accelerator, stream)?;
            let device = accelerator.inner.borrow_device(device, device_len)?;
            let (host, parts) = (host.cast(), parts.as_deref());
            bindings::copy(&stream, direction, host, host_len, device, parts)
        };
        let (copying, result) = match started {
            Ok(transfer) => (Some(Ok(transfer)), Ok(())),
            Err(failed) => {
                let failure = failed.error().clone().into();
                (failed.recover().err().map(Err), Err(failure))
            }
        };
        if let (Some(out), Some(copying)) = (out, copying) {
            *out = file(copying, fresh());
        }
        result
    })
}

unsafe fn read_parts(parts: *const hostpin_part, count: usize) -> Result<Vec<Part>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    if parts.is_null() {
        return Err(args::null("parts"));
    }
    if count > u32::MAX as usize {
        return Err(Failure::invalid(format_args!(
            "{count} parts are more than one batch may have"
        )));
    }
    // SAFETY: the caller has `count` parts there.
    let parts = unsafe { slice::from_raw_parts(parts, count) };
    let ours = |part: &hostpin_part| Part::new(part.host_offset, part.device_offset, part.len);
    Ok(parts.iter().map(ours).collect())
}

/// Queues a copy of `len` bytes from `host` to the address `device`.
///
/// Pinned memory is copied asynchronously. Other memory is staged through a ring of pinned
/// buffers, and the call returns once it has been read. A block or region may be freed at once;
/// anything else must last until the copy has ended.
///
/// `transfer` may be NULL, for a caller that follows the stream itself. After a failure nothing is
/// left running, and `*transfer` is NULL, unless the driver could not confirm that: then it is a
/// handle with which to wait again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_upload(
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
    host: *const c_void,
    device: u64,
    len: usize,
    transfer: *mut *mut hostpin_transfer,
) -> hostpin_status {
    let (host, device) = ((host, len), (device, len));
    // SAFETY: the caller's promise is the same.
    unsafe { copy(accelerator, stream, Upload, host, device, None, transfer) }
}

/// As `hostpin_upload`, the other way. A staged download returns once it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_download(
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
    device: u64,
    host: *mut c_void,
    len: usize,
    transfer: *mut *mut hostpin_transfer,
) -> hostpin_status {
    let (host, device) = ((host.cast_const(), len), (device, len));
    // SAFETY: the caller's promise is the same.
    unsafe { copy(accelerator, stream, Download, host, device, None, transfer) }
}

/// As `hostpin_upload`, for `count` parts of the two ranges, in no order among themselves.
/// Neighbours are merged, and the vendor's batch call is used where there is one. If a part is out
/// of bounds, or two write the same byte, nothing is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_upload_parts(
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
    host: *const c_void,
    host_len: usize,
    device: u64,
    device_len: usize,
    parts: *const hostpin_part,
    count: usize,
    transfer: *mut *mut hostpin_transfer,
) -> hostpin_status {
    let (host, device) = ((host, host_len), (device, device_len));
    let parts = Some((parts, count));
    // SAFETY: the caller's promise is the same.
    unsafe { copy(accelerator, stream, Upload, host, device, parts, transfer) }
}

/// As `hostpin_upload_parts`, the other way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_download_parts(
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
    device: u64,
    device_len: usize,
    host: *mut c_void,
    host_len: usize,
    parts: *const hostpin_part,
    count: usize,
    transfer: *mut *mut hostpin_transfer,
) -> hostpin_status {
    let (host, device) = ((host.cast_const(), host_len), (device, device_len));
    let parts = Some((parts, count));
    // SAFETY: the caller's promise is the same.
    unsafe { copy(accelerator, stream, Download, host, device, parts, transfer) }
}

/// Says whether the copy has ended. It does not block, and the handle stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_transfer_is_done(
    transfer: *mut hostpin_transfer,
    done: *mut bool,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let done = unsafe { args::place(done, "done") }?.write(false);
        *done = with(transfer, Transfer::is_done)?;
        Ok(())
    })
}

/// Makes later work in `stream`, of the same device, wait for the copy. The caller does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_transfer_precede(
    transfer: *mut hostpin_transfer,
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract, and the stream is live during this call.
        let stream = unsafe { stream_of(opened(accelerator)?, stream) }?;
        with(transfer, |transfer| transfer.precede(&stream))
    })
}

fn with<R>(
    transfer: *mut hostpin_transfer,
    ask: impl FnOnce(&Transfer<BorrowedDevice>) -> hostpin::Result<R>,
) -> Result<R> {
    let slot = TRANSFERS.get(transfer)?;
    match &*slot.lock() {
        Some(Ok(transfer)) => Ok(ask(transfer)?),
        Some(Err(failed)) => Err(failed.error().clone().into()),
        None => Err(released("transfer")),
    }
}

/// Sleeps until the copy has ended, and ends the handle. If the driver cannot tell, the handle
/// stays, and the call may be repeated while the copy's stream lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_transfer_wait(transfer: *mut hostpin_transfer) -> hostpin_status {
    enter(|| {
        let slot = TRANSFERS.take(transfer)?;
        let copying = slot.lock().take();
        let wait = |copying: Copying| {
            copying
                .map_or_else(Failed::recover, Transfer::wait)
                .map(drop)
        };
        copying.map_or(Ok(()), wait).map_err(|failed| {
            let failure = failed.error().clone().into();
            file(Err(failed), transfer);
            failure
        })
    })
}

/// Ends the handle without waiting. The copy goes on.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_transfer_release(transfer: *mut hostpin_transfer) -> hostpin_status {
    enter(|| TRANSFERS.take(transfer).map(drop))
}
