//! The methods of `HostMemory`, which buffers, regions, unified memory and their views all have.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit, ffi};

use crate::arguments::Size;
use crate::device::reason_of;
use crate::error::{invalid, to_exception};
use crate::fence::AnyFence;
use crate::handle::{HostMemory, Owner};
use crate::interpreter::call;
use crate::layout::{BYTE, Dtype, Layout};
use crate::{buffer_protocol, dlpack};

#[pymethods]
impl HostMemory {
    #[getter]
    fn address(&self, py: Python<'_>) -> PyResult<usize> {
        self.handle.share(py).map(|_| self.start())
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.layout().nbytes()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.layout().dtype.name
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout().shape())
    }

    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout().strides())
    }

    #[getter]
    fn is_writable(&self) -> bool {
        self.writable
    }

    #[getter]
    fn state(&self, py: Python<'_>) -> PyResult<&'static str> {
        Ok(self.handle.share(py)?.state().name())
    }

    #[getter]
    fn is_pinned(&self) -> bool {
        let owner = self.handle.owner.lock();
        owner.as_ref().is_some_and(|it| it.state().is_pinned())
    }

    #[getter]
    fn reason(&self, py: Python<'_>) -> PyResult<Option<&'static str>> {
        Ok(reason_of(self.handle.share(py)?.state()))
    }

    #[getter]
    fn why_pageable<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let owner = self.handle.share(py)?;
        let why = match &**owner {
            Owner::Buffer(buffer) => buffer.why_pageable(),
            Owner::Region(region) => region.why_pageable(),
            Owner::Unified(..) => None,
        };
        why.map(|why| to_exception(py, why)).transpose()
    }

    #[pyo3(signature = (shape = None, dtype = None, *, offset = Size(0), strides = None))]
    fn view(
        this: &Bound<'_, Self>,
        shape: Option<&Bound<'_, PyAny>>,
        dtype: Option<&Bound<'_, PyAny>>,
        offset: Size,
        strides: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let (py, memory) = (this.py(), this.get());
        let (offset, room) = (offset.0, memory.layout().extent);
        let rest = room.saturating_sub(offset);
        let layout = match (shape, strides) {
            (Some(shape), _) => Layout::read(shape, dtype, strides)?,
            (None, Some(_)) => return Err(invalid(py, "strides need a shape")),
            (None, None) => {
                let dtype = dtype.map_or(Ok(BYTE), Dtype::of)?;
                Layout::flat(dtype, rest.div_ceil(dtype.size))
            }
        };
        let Dtype { name, size, .. } = *layout.dtype;
        if offset > room || layout.extent > rest {
            let bytes = layout.extent;
            let message = format!("{bytes} bytes of {name} at offset {offset} do not fit {room}");
            return Err(invalid(py, message));
        }
        if !(memory.start() + offset).is_multiple_of(size) {
            let message = format!("offset {offset} is not aligned for {name}");
            return Err(invalid(py, message));
        }
        Self::part_of(this, offset, layout)
    }

    fn keep_until(&self, py: Python<'_>, fence: AnyFence) -> PyResult<()> {
        let owner = self.handle.share(py)?;
        call(py, || owner.keep_until(fence))
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        dlpack::check_request(stream, dl_device, copy)?;
        dlpack::export(py, self, max_version.is_some_and(|(major, _)| major >= 1))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::HOST
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes a view for us to fill.
        unsafe { buffer_protocol::export(&this, view, flags) }?;
        this.get().has_exported.store(true, Ordering::Relaxed);
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python passes each view that we filled, once.
        unsafe { buffer_protocol::release(view) }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        match &self.parent {
            Some(parent) => visit.call(parent),
            None => self.handle.traverse(&visit),
        }
    }

    fn __len__(&self) -> PyResult<usize> {
        let first = (self.layout().shape().first()).map(|count| *count as usize);
        first.ok_or_else(|| PyTypeError::new_err("a scalar has no length"))
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let (class, memory) = (this.get_type().name()?, this.get());
        let state = memory.state(this.py()).unwrap_or("closed");
        let layout = memory.layout();
        let (dtype, shape) = (layout.dtype.name, layout.shape());
        Ok(format!("<hostpin.{class} {dtype}{shape:?}, {state}>"))
    }
}
