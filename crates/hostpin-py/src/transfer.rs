//! Streams, and copies between any host memory and any device memory.
//!
//! The core keeps its own memory for a copy. Anyone else's is kept here, through the Python object
//! that owns it.

use std::sync::{Arc, OnceLock};

use hostpin::bindings::{self, Direction};
use hostpin::{DeviceBuffer, DeviceSpan, Fence, Part};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::arguments::natural;
use crate::buffer_protocol::Bytes;
use crate::collector;
use crate::device::Accelerator;
use crate::device_memory::{DeviceArray, DeviceMemory};
use crate::error::invalid;
use crate::event::{Event, StreamFence};
use crate::foreign::Foreign;
use crate::interpreter::{Kept, Slow, call};

/// Host memory that is named by its address.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct BorrowedHost {
    #[pyo3(get)]
    pub(crate) address: usize,
    #[pyo3(get)]
    pub(crate) nbytes: usize,
    pub(crate) owner: Option<Py<PyAny>>,
}

#[pymethods]
impl BorrowedHost {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.owner)
    }
}

fn host_bytes(value: &Bound<'_, PyAny>) -> PyResult<Bytes> {
    let Ok(borrowed) = value.cast::<BorrowedHost>().map(Bound::get) else {
        return Bytes::of(value);
    };
    let owner = Foreign::new(value.clone().unbind());
    Ok(Bytes::at(borrowed.address, borrowed.nbytes, owner))
}

/// The core keeps this, as the device's end, until the copy has ended.
struct Ends {
    span: DeviceSpan,
    _buffer: Option<Arc<Slow<DeviceBuffer<u8>>>>,
    _owners: Arc<Owners>,
}

// SAFETY: it has our own allocation, or the object for which the Python caller vouched.
unsafe impl hostpin::DeviceMemory for Ends {
    fn span(&self) -> DeviceSpan {
        self.span
    }
}

/// The Python objects at a copy's ends. Polling it lets go of them once the copy has ended.
struct Owners {
    end: OnceLock<hostpin::StreamFence>,
    objects: Mutex<[Option<Kept<Foreign>>; 2]>,
}

impl Fence for Owners {
    fn has_passed(&self) -> bool {
        let passed = self.end.get().is_some_and(Fence::has_passed);
        // A forked child may inherit the lock, so nobody waits for it.
        if passed && let Some(mut objects) = self.objects.try_lock() {
            *objects = [None, None];
        }
        passed
    }
}

fn read_parts(parts: &Bound<'_, PyAny>) -> PyResult<Vec<Part>> {
    let read = |part: PyResult<Bound<'_, PyAny>>| {
        let [host, device, len]: [Bound<'_, PyAny>; 3] = part?.extract()?;
        Ok(Part::new(
            natural(&host)?,
            natural(&device)?,
            natural(&len)?,
        ))
    };
    parts.try_iter()?.map(read).collect()
}

/// A queue whose work runs in order, while the caller goes on.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct Stream {
    pub(crate) inner: Slow<hostpin::Stream>,
    pub(crate) owner: Option<Py<PyAny>>,
}

impl Stream {
    fn copy(
        &self,
        direction: Direction,
        host: &Bound<'_, PyAny>,
        device: &Bound<'_, PyAny>,
        parts: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Transfer> {
        let (py, stream) = (host.py(), &*self.inner);
        let parts = parts.map(read_parts).transpose()?;
        let array = DeviceArray::read(stream.accelerator(), device)?;
        let mut host = host_bytes(host)?;
        let writable = match direction {
            Direction::Upload => array.writable,
            Direction::Download => host.writable,
        };
        if !writable {
            return Err(invalid(py, "the copy's destination is read-only"));
        }
        let ours = device.cast::<DeviceMemory>().ok();
        let buffer = ours.and_then(|it| it.get().buffer.clone());
        let device_owner = buffer
            .is_none()
            .then(|| Foreign::new(device.clone().unbind()));
        let owners = Arc::new(Owners {
            end: OnceLock::new(),
            objects: Mutex::new([host.foreign.take(), device_owner]),
        });
        collector::poll_before_collections(&owners);
        call(py, || {
            let ends = Ends {
                span: array.span,
                _buffer: buffer,
                _owners: Arc::clone(&owners),
            };
            array.follow_producer(stream)?;
            let (start, parts) = (host.start(), parts.as_deref());
            // SAFETY: the core keeps the bytes if they are its own, and otherwise `ends` does.
            let copy = unsafe { bindings::copy(stream, direction, start, host.len, ends, parts) }?;
            let end = owners.end.get_or_init(|| copy.fence()).clone();
            drop(owners);
            array.precede_producer(stream)?;
            Ok(Transfer {
                end: Slow::new(end),
                running: Mutex::new(Some(Slow::new(Running(Some(copy))))),
            })
        })
    }
}

#[pymethods]
impl Stream {
    fn upload(&self, source: &Bound<'_, PyAny>, to: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        self.copy(Direction::Upload, source, to, None)
    }

    fn download(&self, source: &Bound<'_, PyAny>, to: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        self.copy(Direction::Download, to, source, None)
    }

    fn upload_parts(
        &self,
        source: &Bound<'_, PyAny>,
        to: &Bound<'_, PyAny>,
        parts: &Bound<'_, PyAny>,
    ) -> PyResult<Transfer> {
        self.copy(Direction::Upload, source, to, Some(parts))
    }

    fn download_parts(
        &self,
        source: &Bound<'_, PyAny>,
        to: &Bound<'_, PyAny>,
        parts: &Bound<'_, PyAny>,
    ) -> PyResult<Transfer> {
        self.copy(Direction::Download, to, source, Some(parts))
    }

    fn record(&self, py: Python<'_>) -> PyResult<Event> {
        call(py, || Ok(Event(Slow::new(self.inner.record()?))))
    }

    fn fence(&self, py: Python<'_>) -> PyResult<StreamFence> {
        call(py, || Ok(StreamFence(Slow::new(self.inner.fence()))))
    }

    fn wait_for(&self, py: Python<'_>, event: &Event) -> PyResult<()> {
        call(py, || self.inner.wait_for(&event.0))
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.inner.synchronize())
    }

    fn is_capturing(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || self.inner.is_capturing())
    }

    #[getter]
    fn raw_handle(&self) -> Option<u64> {
        self.inner.raw_handle()
    }

    #[getter]
    fn accelerator(&self) -> Accelerator {
        Accelerator(self.inner.accelerator())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.owner)
    }

    fn __repr__(&self) -> String {
        format!("<hostpin.Stream on {}>", self.inner.accelerator())
    }
}

struct Running(Option<hostpin::Transfer<Ends>>);

impl Drop for Running {
    /// A copy that has ended lets go of its ends now, and not at hostpin's next look at its fences.
    fn drop(&mut self) {
        if let Some(transfer) = self.0.take().filter(|it| it.fence().has_passed()) {
            drop(transfer.wait());
        }
    }
}

/// A copy that may not have ended.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct Transfer {
    pub(crate) end: Slow<hostpin::StreamFence>,
    running: Mutex<Option<Slow<Running>>>,
}

impl Transfer {
    fn let_go(&self) {
        let running = self.running.lock().take();
        drop(running);
    }
}

#[pymethods]
impl Transfer {
    fn is_done(&self, py: Python<'_>) -> PyResult<bool> {
        let done = call(py, || self.end.event()?.map_or(Ok(true), |it| it.is_done()))?;
        if done {
            self.let_go();
        }
        Ok(done)
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.end.event()?.map_or(Ok(()), |it| it.wait()))?;
        self.let_go();
        Ok(())
    }

    fn precede(&self, py: Python<'_>, stream: &Stream) -> PyResult<()> {
        call(py, || {
            (self.end.event()?).map_or(Ok(()), |event| stream.inner.wait_for(event))
        })
    }

    fn fence(&self) -> StreamFence {
        StreamFence(Slow::new(self.end.clone()))
    }
}
