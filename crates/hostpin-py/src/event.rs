//! The classes that mark the end of some work in a stream.

use hostpin::Fence;
use pyo3::prelude::*;

use crate::interpreter::{Slow, call, released};

/// A point in a stream's work.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct Event(pub(crate) Slow<hostpin::Event>);

#[pymethods]
impl Event {
    fn is_done(&self, py: Python<'_>) -> PyResult<bool> {
        call(py, || self.0.is_done())
    }

    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.0.wait())
    }
}

/// The end of the work that was in a stream.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct StreamFence(pub(crate) Slow<hostpin::StreamFence>);

#[pymethods]
impl StreamFence {
    fn has_passed(&self, py: Python<'_>) -> bool {
        released(py, || self.0.has_passed())
    }
}

#[pyfunction]
pub(crate) fn release_captured() {
    // SAFETY: the Python function's documentation passes the condition on to its caller.
    unsafe { hostpin::release_captured() }
}
