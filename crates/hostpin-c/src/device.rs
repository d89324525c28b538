//! Streams and device memory. Both are named by the vendor's own values, so a framework's need no
//! wrapping, and a program that has none can get them here.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;

use hostpin::{DeviceBuffer, DeviceMemory, Stream};
use parking_lot::{Mutex, RwLock};

use crate::accelerator::{hostpin_accelerator, opened};
use crate::args;
use crate::handles::{fresh, released};
use crate::status::{Failure, HOSTPIN_ERROR_UNSUPPORTED, Result, enter, hostpin_status};

/// A live stream of the device: the vendor's own handle, such as a `cudaStream_t`, with NULL for
/// its default stream; or one from `hostpin_stream_create`.
pub type hostpin_stream = *mut c_void;

/// A device, and a stream's handle or memory's address on it.
type Key = (usize, u64);

static STREAMS: RwLock<BTreeMap<Key, Stream>> = RwLock::new(BTreeMap::new());
static MEMORY: Mutex<BTreeMap<Key, DeviceBuffer<u8>>> = Mutex::new(BTreeMap::new());

fn key(accelerator: &hostpin_accelerator, value: u64) -> Key {
    (ptr::from_ref(accelerator).addr(), value)
}

/// `stream` stays live for as long as the result is used.
pub(crate) unsafe fn stream_of(
    accelerator: &hostpin_accelerator,
    stream: hostpin_stream,
) -> Result<Stream> {
    let handle = stream.expose_provenance() as u64;
    let ours = STREAMS.read().get(&key(accelerator, handle)).cloned();
    // SAFETY: the caller's promise is the same.
    Ok(ours.map_or_else(|| unsafe { accelerator.inner.borrow_stream(handle) }, Ok)?)
}

/// Makes a stream that waits for no other. Where the vendor has handles, it is one of those.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_stream_create(
    accelerator: *mut hostpin_accelerator,
    stream: *mut hostpin_stream,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    unsafe {
        args::enter_making(stream, "stream", || {
            let accelerator = opened(accelerator)?;
            let stream = accelerator.inner.stream()?;
            let raw = stream.raw_handle();
            let handle: hostpin_stream =
                raw.map_or_else(fresh, |raw| ptr::with_exposed_provenance_mut(raw as usize));
            STREAMS
                .write()
                .insert(key(accelerator, handle.addr() as u64), stream);
            Ok(handle)
        })
    }
}

/// Gives up a stream from `hostpin_stream_create`, without waiting. Its queued work still runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_stream_release(
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let key = key(unsafe { opened(accelerator) }?, stream.addr() as u64);
        let stream = STREAMS.write().remove(&key);
        stream.map(drop).ok_or_else(|| released("stream"))
    })
}

/// Sleeps until the work now in `stream` has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_stream_synchronize(
    accelerator: *mut hostpin_accelerator,
    stream: hostpin_stream,
) -> hostpin_status {
    // SAFETY: the crate's contract, and the stream is live during this call.
    enter(|| Ok(unsafe { stream_of(opened(accelerator)?, stream) }?.synchronize()?))
}

/// Allocates `len` bytes on the device, or for 0 its smallest allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_device_alloc(
    accelerator: *mut hostpin_accelerator,
    len: usize,
    address: *mut u64,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let (out, accelerator) = unsafe {
            (
                args::place(address, "address")?.write(0),
                opened(accelerator)?,
            )
        };
        let memory = accelerator.inner.alloc_device::<u8>(len.max(1))?;
        *out = memory.span().address().ok_or_else(|| {
            let message = format_args!("the memory of {} has no addresses", accelerator.inner);
            Failure::new(HOSTPIN_ERROR_UNSUPPORTED, message)
        })?;
        MEMORY.lock().insert(key(accelerator, *out), memory);
        Ok(())
    })
}

/// Frees memory from `hostpin_device_alloc`, which no copy or kernel may still use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_device_free(
    accelerator: *mut hostpin_accelerator,
    address: u64,
) -> hostpin_status {
    enter(|| {
        // SAFETY: the crate's contract.
        let key = key(unsafe { opened(accelerator) }?, address);
        let memory = MEMORY.lock().remove(&key);
        memory.map(drop).ok_or_else(|| released("device memory"))
    })
}
