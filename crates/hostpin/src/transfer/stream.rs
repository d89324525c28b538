//! A queue of work on a device: ours, or a framework's.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use accelerator_api::{Capabilities, StreamHandle};

use crate::base::process;
use crate::base::{Error, ErrorKind, Result};
use crate::driver::Accelerator;
use crate::driver::Device;

/// Keeps our queues apart from those that a caller's [`Fence`](crate::Fence) numbers.
const OUR_QUEUES: u64 = 1 << 63;

/// A queue whose work runs in order, while the caller goes on. Clones name the same queue.
/// Dropping the last does not wait, and queued work still runs.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    device: &'static Device,
    handle: StreamHandle,
    /// `None` for a borrowed stream.
    id: Option<u64>,
}

impl Accelerator {
    /// A new stream, which waits for no other.
    pub fn stream(&self) -> Result<Stream> {
        static ID: AtomicU64 = AtomicU64::new(OUR_QUEUES);
        self.0.require(Capabilities::STREAMS, "streams")?;
        let handle = self.0.call(|raw| raw.create_stream())?;
        Ok(Stream::new(
            self.0,
            handle,
            Some(ID.fetch_add(1, Ordering::Relaxed)),
        ))
    }

    /// Stands for a framework's stream, given as the vendor's own handle. 0 is the default stream.
    ///
    /// # Safety
    ///
    /// `handle` is a live stream of this device whenever the result is used, and whenever a
    /// [`Failed`](crate::Failed) that came of it is recovered. Transfers, events and fences may
    /// outlive it.
    pub unsafe fn borrow_stream(&self, handle: u64) -> Result<Stream> {
        process::check()?;
        self.0
            .require(Capabilities::BORROWED_STREAMS, "a framework's streams")?;
        Ok(Stream::new(self.0, StreamHandle(handle), None))
    }
}

impl Stream {
    fn new(device: &'static Device, handle: StreamHandle, id: Option<u64>) -> Self {
        Self(Arc::new(Inner { device, handle, id }))
    }

    /// Its device.
    pub fn accelerator(&self) -> Accelerator {
        Accelerator(self.0.device)
    }

    /// The vendor's own handle, unless the driver's streams are its own invention.
    pub fn raw_handle(&self) -> Option<u64> {
        self.0
            .device
            .can(Capabilities::BORROWED_STREAMS)
            .then_some(self.0.handle.0)
    }

    /// Sleeps until the work now in the stream has ended.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_capture("wait")?;
        // A vendor's wait for a stream spins, so it is only for when an event fails us.
        let slept = self.record_now().and_then(|event| event.wait());
        slept.or_else(|_| self.wait_without_event())
    }

    pub(super) fn wait_without_event(&self) -> Result<()> {
        // SAFETY: the stream is live and the device's.
        self.0
            .device
            .call(|raw| unsafe { raw.synchronize_stream(self.0.handle) })
    }

    /// Whether its work is being recorded into a graph instead of run.
    pub fn is_capturing(&self) -> Result<bool> {
        if !self.0.device.can(Capabilities::CAPTURE) {
            return Ok(false);
        }
        // SAFETY: the stream is live and the device's.
        self.0
            .device
            .call(|raw| unsafe { raw.is_capturing(self.0.handle) })
    }

    pub(crate) fn handle(&self) -> StreamHandle {
        self.0.handle
    }

    pub(super) fn is_borrowed(&self) -> bool {
        self.0.id.is_none()
    }

    /// A captured copy has no end to wait for. Only a framework's stream is ever captured.
    pub(super) fn refuse_capture(&self, action: &str) -> Result<()> {
        if self.is_borrowed() && self.is_capturing()? {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("cannot {action} in a stream that is being captured into a graph"),
            ));
        }
        Ok(())
    }

    /// Names the queue that work from this thread goes to. A borrowed handle may be the vendor's
    /// per-thread stream, which is another on each thread.
    pub(super) fn queue(&self) -> u64 {
        self.0.id.unwrap_or_else(|| {
            let name = (
                std::ptr::from_ref(self.0.device).addr(),
                self.0.handle.0,
                this_thread(),
            );
            BuildHasherDefault::<DefaultHasher>::default().hash_one(name) | OUR_QUEUES
        })
    }
}

/// The kernel's number for this thread. Unlike the standard library's, it works in destructors.
pub(super) fn this_thread() -> u64 {
    thread_local!(static THREAD: u64 = rustix::thread::gettid().as_raw_nonzero().get() as u64);
    THREAD.with(|thread| *thread)
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.id.is_some()
            && let Err(error) = self
                .device
                // SAFETY: we made the stream, and nothing refers to it any more.
                .call(|raw| unsafe { raw.destroy_stream(self.handle) })
            && process::is_running()
        {
            log::warn!("a stream of {} is lost: {error}", self.device);
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("device", &self.0.device)
            .field("borrowed", &self.is_borrowed())
            .finish()
    }
}
