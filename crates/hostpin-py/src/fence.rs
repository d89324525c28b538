//! Reads what Python passes as a fence: one of hostpin's, or a callable.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use hostpin::{Fence, bindings};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::collector;
use crate::event::{Event, StreamFence};
use crate::interpreter::Kept;
use crate::mailbox::{on_python_thread, report};
use crate::transfer::Transfer;

pub(crate) struct AnyFence(Arc<dyn Fence>);

impl FromPyObject<'_, '_> for AnyFence {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(fence) = value.cast::<StreamFence>() {
            Ok(Self(Arc::new(fence.get().0.clone())))
        } else if let Ok(event) = value.cast::<Event>() {
            Ok(Self(Arc::new(event.get().0.clone())))
        } else if let Ok(transfer) = value.cast::<Transfer>() {
            Ok(Self(Arc::new(transfer.get().end.clone())))
        } else if let Ok(gate) = value.cast::<Gate>() {
            Ok(Self(Arc::clone(&gate.get().0) as _))
        } else if value.is_callable() {
            let callable = Mutex::new(Some(value.to_owned().unbind()));
            let fence = Arc::new(Callable(Kept::new(callable)));
            collector::poll_before_collections(&fence);
            Ok(Self(fence))
        } else {
            Err(PyTypeError::new_err(
                "a fence is a StreamFence, an Event, a Transfer, or a callable such as event.query",
            ))
        }
    }
}

impl Fence for AnyFence {
    fn has_passed(&self) -> bool {
        self.0.has_passed()
    }

    fn order(&self) -> Option<(u64, u64)> {
        self.0.order()
    }
}

/// A fence that the package's own Python code opens. However much memory waits for it, it is polled
/// once, and without the GIL.
#[pyclass(module = "hostpin._native", frozen)]
pub(crate) struct Gate(Arc<IsOpen>);

struct IsOpen(AtomicBool);

#[pymethods]
impl Gate {
    #[new]
    fn new() -> Self {
        Self(Arc::new(IsOpen(AtomicBool::new(false))))
    }

    fn open(&self) {
        self.0.0.store(true, Ordering::Release);
    }
}

impl Fence for IsOpen {
    fn has_passed(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    fn order(&self) -> Option<(u64, u64)> {
        Some((1 << 63 | std::ptr::from_ref(self).addr() as u64, 0))
    }
}

/// The callable is let go once it has said yes, since it may refer to the memory that it fences.
struct Callable(Kept<Mutex<Option<Py<PyAny>>>>);

impl Fence for Callable {
    fn has_passed(&self) -> bool {
        let ask = |py: Python<'_>| {
            let Some(callable) = self.0.lock().as_ref().map(|it| it.clone_ref(py)) else {
                return true;
            };
            let passed = report(py, callable.call0(py).and_then(|it| it.is_truthy(py)));
            if passed {
                // The local reference is the last, so no destructor runs under the lock.
                *self.0.lock() = None;
            }
            passed
        };
        // Any other thread cannot tell, and leaves the question to one of Python's.
        on_python_thread(ask).unwrap_or(false)
    }
}

/// Has `hurry` called before each trim and in each shortage that is on one of Python's threads.
#[pyfunction]
pub(crate) fn hurry_fences_with(hurry: Py<PyAny>) {
    static HURRY: OnceLock<Py<PyAny>> = OnceLock::new();
    HURRY.get_or_init(|| hurry);
    bindings::hurry_fences_with(|| {
        on_python_thread(|py| HURRY.get().map(|it| report(py, it.call0(py).map(drop))));
    });
}
