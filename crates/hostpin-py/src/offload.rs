//! The offload engine, over any device memory that Python can name.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use hostpin::offload::{Options, Place};
use hostpin::{DeviceSpan, Error, ErrorKind, Fence};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit};

use crate::collector;
use crate::device::Accelerator;
use crate::device_memory::{DeviceArray, DeviceMemory};
use crate::error::{invalid, raise};
use crate::interpreter::{Kept, Slow, call, released};
use crate::pool::Pool;
use crate::transfer::Stream;

/// Device memory, and the object that it was given as and is given back as.
struct Lent {
    array: DeviceArray,
    object: Arc<Kept<Py<PyAny>>>,
}

// SAFETY: the object is our own allocation, or the Python caller vouched for it.
unsafe impl hostpin::DeviceMemory for Lent {
    fn span(&self) -> DeviceSpan {
        self.array.span
    }
}

impl Lent {
    /// Reads `object`, and puts `stream`, which the engine's copies follow, behind its producer.
    fn read(
        object: &Bound<'_, PyAny>,
        accelerator: hostpin::Accelerator,
        stream: &Stream,
    ) -> PyResult<Self> {
        let array = DeviceArray::read(accelerator, object)?;
        if array.producer.is_some() {
            call(object.py(), || array.follow_producer(&stream.inner))?;
        }
        let object = Arc::new(Kept::new(object.clone().unbind()));
        Ok(Self { array, object })
    }
}

/// Puts device memory away in host memory, and brings it back, while the device computes.
#[pyclass(module = "hostpin.offload", frozen)]
pub(crate) struct Engine(Arc<Slow<hostpin::offload::Engine>>);

/// Polling an engine lets go of the objects whose offloads have ended.
impl Fence for Slow<hostpin::offload::Engine> {
    fn has_passed(&self) -> bool {
        self.collect().is_ok()
    }
}

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (accelerator, **options))]
    fn new(
        py: Python<'_>,
        accelerator: &Accelerator,
        options: Option<Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let given = options.unwrap_or_else(|| PyDict::new(py));
        // Deserialising would ignore a misspelt keyword.
        let known = pythonize::pythonize(py, &Options::default())?;
        for key in given.keys() {
            if !known.contains(&key)? {
                let message = format!("unexpected keyword argument {}", key.repr()?);
                return Err(PyTypeError::new_err(message));
            }
        }
        let options = pythonize::depythonize(&given);
        let options = options.map_err(|why| invalid(py, format!("offload options: {why}")))?;
        let engine = call(py, || {
            hostpin::offload::Engine::new(&accelerator.0, options)
        })?;
        let engine = Arc::new(Slow::new(engine));
        collector::poll_before_collections(&engine);
        Ok(Self(engine))
    }

    fn offload(&self, memory: &Bound<'_, PyAny>, stream: &Stream) -> PyResult<Ticket> {
        let accelerator = self.0.accelerator();
        let (py, memory) = (memory.py(), Lent::read(memory, accelerator, stream)?);
        let object = Mutex::new(Arc::downgrade(&memory.object));
        let ticket = call(py, || Ok(self.0.offload(memory, &stream.inner)?))?;
        Ok(Ticket {
            nbytes: ticket.len(),
            host_state: ticket.host_state().map(|state| state.name()),
            engine: Arc::clone(&self.0),
            object,
            is_idle: AtomicBool::new(ticket.host_state().is_none()),
            slot: Mutex::new(Slot::Ready(Slow::new(ticket))),
        })
    }

    fn collect(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.collect())
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.synchronize())
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &call(py, || self.0.stats())?)?)
    }

    fn pool(&self) -> Pool {
        Pool::new(self.0.pool().clone())
    }

    #[getter]
    fn options<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, self.0.options())?)
    }

    #[getter]
    fn accelerator(&self) -> Accelerator {
        Accelerator(self.0.accelerator())
    }
}

type Claim = hostpin::offload::Ticket<Lent>;

enum Slot {
    Ready(Slow<Claim>),
    /// A call is using it, without the GIL.
    Busy,
    Restored,
}

/// The data of one offloaded buffer.
#[pyclass(module = "hostpin.offload", frozen)]
pub(crate) struct Ticket {
    #[pyo3(get)]
    nbytes: usize,
    #[pyo3(get)]
    host_state: Option<&'static str>,
    engine: Arc<Slow<hostpin::offload::Engine>>,
    slot: Mutex<Slot>,
    /// This is the object behind the device memory that the claim was last given.
    object: Mutex<Weak<Kept<Py<PyAny>>>>,
    /// The data is on the device, and no copy uses that memory or ever will again.
    is_idle: AtomicBool,
}

impl Ticket {
    /// Runs `work` without the GIL. It gives the claim back, unless that has been used up.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Claim) -> (Option<Claim>, hostpin::Result<T>) + Send,
    ) -> PyResult<T> {
        let slot = std::mem::replace(&mut *self.slot.lock(), Slot::Busy);
        let claim = match slot {
            Slot::Ready(claim) => claim.into_inner(),
            Slot::Busy => {
                let busy = Error::new(ErrorKind::InUse, "another call is using the ticket");
                return Err(raise(py, &busy));
            }
            Slot::Restored => {
                *self.slot.lock() = Slot::Restored;
                return Err(invalid(py, "the ticket has been restored already"));
            }
        };
        let (claim, outcome) = released(py, || work(claim));
        *self.slot.lock() = claim.map_or(Slot::Restored, |claim| Slot::Ready(Slow::new(claim)));
        outcome.map_err(|why| raise(py, &why))
    }

    /// [`with`](Self::with), for work that may want device memory. An exception from `allocate`
    /// is raised as it is, so that the caller can handle its framework's own.
    fn allocating<T: Send>(
        &self,
        py: Python<'_>,
        stream: &Stream,
        allocate: Option<&Py<PyAny>>,
        work: impl FnOnce(Claim, Allocate<'_>) -> (Option<Claim>, hostpin::Result<T>) + Send,
    ) -> PyResult<T> {
        let mut raised = None;
        let mut give = |nbytes| {
            Python::attach(|py| self.allocate(py, stream, allocate, nbytes)).map_err(|why| {
                raised = Some(why);
                Error::new(ErrorKind::Cancelled, "the allocator raised an exception")
            })
        };
        let outcome = self.with(py, |claim| work(claim, &mut give));
        raised.map_or(outcome, Err)
    }

    fn allocate(
        &self,
        py: Python<'_>,
        stream: &Stream,
        allocate: Option<&Py<PyAny>>,
        nbytes: usize,
    ) -> PyResult<Lent> {
        let accelerator = self.engine.accelerator();
        let memory = match allocate {
            Some(allocate) => allocate.bind(py).call1((nbytes,))?,
            None => Bound::new(py, DeviceMemory::allocate(py, accelerator, nbytes)?)?.into_any(),
        };
        let lent = Lent::read(&memory, accelerator, stream)?;
        *self.object.lock() = Arc::downgrade(&lent.object);
        match lent.array.writable {
            true => Ok(lent),
            false => Err(invalid(py, "the allocator gave read-only memory")),
        }
    }

    /// Gives the object that holds the data. If `in_stream`, the stream waits and the caller does not.
    fn conclude(
        &self,
        py: Python<'_>,
        stream: &Stream,
        allocate: Option<&Py<PyAny>>,
        in_stream: bool,
    ) -> PyResult<Py<PyAny>> {
        let lent = self.allocating(py, stream, allocate, |claim, give| {
            let restored = match in_stream {
                // SAFETY: the Python caller says that its allocator orders the memory's use by the stream.
                true => unsafe { claim.restore_in_stream(&stream.inner, give) },
                false => claim.restore_with(&stream.inner, give),
            };
            match restored {
                Ok(lent) => (None, Ok(lent)),
                Err(failed) => {
                    let error = failed.error().clone();
                    (failed.recover().ok(), Err(error))
                }
            }
        })?;
        let object = lent.object.clone_ref(py);
        call(py, || {
            drop(lent.object);
            match in_stream {
                true => lent.array.precede_producer(&stream.inner),
                false => Ok(()),
            }
        })?;
        Ok(object)
    }
}

type Allocate<'a> = &'a mut dyn FnMut(usize) -> hostpin::Result<Lent>;

#[pymethods]
impl Ticket {
    fn place(&self, py: Python<'_>) -> PyResult<&'static str> {
        self.with(py, |claim| {
            let place = claim.place().map(|place| place.name());
            (Some(claim), place)
        })
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        let place = self.with(py, |mut claim| {
            let place = claim.wait().map(drop).and_then(|()| claim.place());
            (Some(claim), place)
        })?;
        self.is_idle
            .store(place == Place::Device, Ordering::Relaxed);
        Ok(())
    }

    fn release_in_stream(&self, py: Python<'_>, stream: &Stream) -> PyResult<()> {
        self.with(py, |mut claim| {
            // SAFETY: the Python caller says that its allocator keeps the memory for the stream.
            let released = unsafe { claim.release_in_stream(&stream.inner) };
            (Some(claim), released.map(drop))
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let is_ready = matches!(*self.slot.lock(), Slot::Ready(_));
        match is_ready && self.is_idle.load(Ordering::Relaxed) {
            true => visit.call(self.object.lock().upgrade().as_deref().map(|it| &**it)),
            false => Ok(()),
        }
    }

    #[pyo3(signature = (stream, allocate = None))]
    fn prefetch(
        &self,
        py: Python<'_>,
        stream: &Stream,
        allocate: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        self.allocating(py, stream, allocate.as_ref(), |mut claim, give| {
            let started = claim.prefetch_with(&stream.inner, give);
            (Some(claim), started)
        })
    }

    #[pyo3(signature = (stream, allocate = None))]
    fn restore(
        &self,
        py: Python<'_>,
        stream: &Stream,
        allocate: Option<Py<PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        self.conclude(py, stream, allocate.as_ref(), false)
    }

    fn restore_in_stream(
        &self,
        py: Python<'_>,
        stream: &Stream,
        allocate: Py<PyAny>,
    ) -> PyResult<Py<PyAny>> {
        self.conclude(py, stream, Some(&allocate), true)
    }
}
