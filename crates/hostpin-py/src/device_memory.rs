//! The device's end of a copy: hostpin's `DeviceMemory`, or a framework's array.

use std::sync::Arc;

use hostpin::{DeviceBuffer, DeviceSpan, Stream};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::device::Accelerator;
use crate::error::raise;
use crate::interpreter::{Slow, call};

/// The device's end of a copy, with what keeps it allocated.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct DeviceMemory {
    pub(crate) span: DeviceSpan,
    pub(crate) buffer: Option<Arc<Slow<DeviceBuffer<u8>>>>,
    pub(crate) owner: Option<Py<PyAny>>,
}

impl DeviceMemory {
    pub(crate) fn allocate(
        py: Python<'_>,
        accelerator: hostpin::Accelerator,
        nbytes: usize,
    ) -> PyResult<Self> {
        let buffer = call(py, || accelerator.alloc_device::<u8>(nbytes))?;
        Ok(Self {
            span: hostpin::DeviceMemory::span(&buffer),
            buffer: Some(Arc::new(Slow::new(buffer))),
            owner: None,
        })
    }
}

#[pymethods]
impl DeviceMemory {
    #[getter]
    fn address(&self) -> Option<u64> {
        self.span.address()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.span.len()
    }

    #[getter]
    fn accelerator(&self) -> Accelerator {
        Accelerator(self.span.accelerator())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.owner)
    }

    fn __repr__(&self) -> String {
        let (len, device) = (self.span.len(), self.span.accelerator());
        format!("<hostpin.DeviceMemory of {len} bytes on {device}>")
    }
}

/// The device memory that some Python object stands for. The object keeps it allocated.
pub(crate) struct DeviceArray {
    pub(crate) span: DeviceSpan,
    pub(crate) writable: bool,
    /// A framework may name the stream in which it works on the array.
    pub(crate) producer: Option<Stream>,
}

impl DeviceArray {
    pub(crate) fn read(
        accelerator: hostpin::Accelerator,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let py = value.py();
        if let Ok(ours) = value.cast::<DeviceMemory>() {
            return Ok(Self {
                span: ours.get().span,
                writable: true,
                producer: None,
            });
        }
        let Some(interface) = value.getattr_opt("__cuda_array_interface__")? else {
            let class = value.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "{class} is not device memory; use alloc_device or borrow_device"
            )));
        };
        let arrays = py.import("hostpin._arrays")?;
        let extent = arrays.call_method1("device_extent", (&interface,))?;
        let (address, len, writable) = extent.extract()?;
        let stream = arrays.call_method1("producer_stream", (interface, accelerator.driver()))?;
        // SAFETY: the interface promises that the stream lives as long as the array.
        let borrow = |handle| unsafe { accelerator.borrow_stream(handle) };
        let producer = stream.extract::<Option<u64>>()?.map(borrow).transpose();
        Ok(Self {
            span: DeviceSpan::new(&accelerator, address, len).map_err(|why| raise(py, &why))?,
            writable,
            producer: producer.map_err(|why| raise(py, &why))?,
        })
    }

    /// Makes later work in `stream` wait for the framework's work on the array so far.
    pub(crate) fn follow_producer(&self, stream: &Stream) -> hostpin::Result<()> {
        match self.producer_other_than(stream) {
            // The copy that comes next refuses a captured stream, whose capture a wait would spoil.
            Some(producer) if !stream.is_capturing()? => stream.wait_for(&producer.record()?),
            _ => Ok(()),
        }
    }

    /// Makes the framework's later work on the array wait for the work now in `stream`. If the
    /// driver will not, the caller waits instead.
    pub(crate) fn precede_producer(&self, stream: &Stream) -> hostpin::Result<()> {
        let Some(producer) = self.producer_other_than(stream) else {
            return Ok(());
        };
        let ordered = stream.record().and_then(|end| producer.wait_for(&end));
        ordered.or_else(|_| stream.synchronize())
    }

    fn producer_other_than(&self, stream: &Stream) -> Option<&Stream> {
        (self.producer.as_ref()).filter(|it| it.raw_handle() != stream.raw_handle())
    }
}
