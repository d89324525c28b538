//! Allocation from a pool.

use hostpin::{AllocOptions, Policy, Tag};
use pyo3::prelude::*;

use crate::arguments::{Named, Size, seconds};
use crate::device::Accelerator;
use crate::handle::{HostMemory, Owner};
use crate::interpreter::{Slow, call};
use crate::interrupts::interruptibly;
use crate::layout::Layout;

/// Memory from a pool, to which it returns.
#[pyclass(module = "hostpin", frozen, extends = HostMemory)]
pub(crate) struct Buffer;

/// A pool of pinned memory.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct Pool {
    accelerator: hostpin::Accelerator,
    /// This is `None` for the default pool, which can then be named without giving up the GIL.
    pool: Option<Slow<hostpin::Pool>>,
}

impl Pool {
    pub(crate) fn new(pool: hostpin::Pool) -> Self {
        Self {
            accelerator: pool.accelerator(),
            pool: Some(Slow::new(pool)),
        }
    }

    pub(crate) fn default_of(accelerator: hostpin::Accelerator) -> Self {
        Self {
            accelerator,
            pool: None,
        }
    }

    fn get(&self) -> hostpin::Result<&hostpin::Pool> {
        self.pool
            .as_deref()
            .map_or_else(|| self.accelerator.pool(), Ok)
    }
}

#[pymethods]
impl Pool {
    #[pyo3(signature = (
        shape, dtype = None, *, strides = None, align = None, zeroed = false, tag = None,
        policy = None, wait = 0.0,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    pub(crate) fn alloc<'py>(
        &self,
        shape: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
        strides: Option<&Bound<'py, PyAny>>,
        align: Option<Size>,
        zeroed: bool,
        tag: Option<&str>,
        policy: Option<Named<Policy>>,
        wait: f64,
    ) -> PyResult<Bound<'py, Buffer>> {
        let (py, layout) = (shape.py(), Layout::read(shape, dtype, strides)?);
        let mut options = (AllocOptions::default().zeroed(zeroed))
            .align(align.map_or(1, |align| align.0))
            .wait(seconds(py, wait)?);
        if let Some(Named(policy)) = policy {
            options = options.policy(policy);
        }
        let buffer = interruptibly(py, || {
            let tag = tag.map_or(Ok(Tag::default()), Tag::new)?;
            let mut buffer = self.get()?.alloc_with(layout.extent, &options.tag(tag))?;
            // Copies and native code know the buffer only by its address.
            hostpin::bindings::list(&mut buffer);
            Ok(buffer)
        })?;
        let memory = HostMemory::new(Owner::Buffer(buffer), layout, true);
        Bound::new(py, PyClassInitializer::from(memory).add_subclass(Buffer))
    }

    fn reserve(&self, py: Python<'_>, nbytes: Size) -> PyResult<()> {
        interruptibly(py, || self.get()?.reserve(nbytes.0))
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.get()?.trim())
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(
            py,
            &call(py, || self.get()?.stats())?,
        )?)
    }

    #[getter]
    fn accelerator(&self) -> Accelerator {
        Accelerator(self.accelerator)
    }

    fn __repr__(&self) -> String {
        format!("<hostpin.Pool on {}>", self.accelerator)
    }
}
