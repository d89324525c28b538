//! Python's buffer protocol, in both directions.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::error::invalid;
use crate::foreign::Foreign;
use crate::handle::{Handle, HostMemory, Shared};
use crate::interpreter::Kept;

/// What an exported view points to.
struct Export {
    _handle: Arc<Handle>,
    shape: Box<[isize]>,
    strides: Box<[isize]>,
}

/// Fills `view` as `flags` ask.
///
/// # Safety
///
/// `view` may be written.
pub(crate) unsafe fn export(
    object: &Bound<'_, HostMemory>,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    // SAFETY: the caller says so. After a failure the protocol wants no object in it.
    let view = unsafe {
        view.write(ffi::Py_buffer::new());
        &mut *view
    };
    let (memory, wants) = (object.get(), |flag| flags & flag == flag);
    let layout = memory.layout();
    if wants(ffi::PyBUF_WRITABLE) && !memory.writable {
        return Err(PyBufferError::new_err("the memory is read-only"));
    }
    let (rows, columns) = (layout.is_row_major(), layout.is_column_major());
    if (!rows && (wants(ffi::PyBUF_C_CONTIGUOUS) || !wants(ffi::PyBUF_STRIDES)))
        || (!columns && wants(ffi::PyBUF_F_CONTIGUOUS))
        || (!rows && !columns && wants(ffi::PyBUF_ANY_CONTIGUOUS))
    {
        return Err(PyBufferError::new_err("the memory is not contiguous"));
    }
    let size = layout.dtype.size as isize;
    let export = Box::leak(Box::new(Export {
        _handle: memory.handle.for_view(object.py())?,
        shape: layout.shape().iter().map(|n| *n as isize).collect(),
        strides: (layout.strides().iter().map(|n| *n as isize * size)).collect(),
    }));
    view.buf = match memory.start() {
        0 => ptr::dangling_mut::<u128>().cast(),
        address => ptr::with_exposed_provenance_mut(address),
    };
    view.len = layout.nbytes() as isize;
    view.itemsize = size;
    view.readonly = (!memory.writable).into();
    view.ndim = match wants(ffi::PyBUF_ND) {
        true => export.shape.len() as c_int,
        false => 1,
    };
    if wants(ffi::PyBUF_FORMAT) {
        view.format = layout.dtype.format.as_ptr().cast_mut();
    }
    if wants(ffi::PyBUF_ND) && view.ndim > 0 {
        view.shape = export.shape.as_mut_ptr();
    }
    if wants(ffi::PyBUF_STRIDES) && view.ndim > 0 {
        view.strides = export.strides.as_mut_ptr();
    }
    view.internal = ptr::from_mut(export).cast();
    view.obj = object.clone().into_ptr();
    Ok(())
}

/// Undoes [`export`].
///
/// # Safety
///
/// `view` was filled by it, and has not been released.
pub(crate) unsafe fn release(view: *mut ffi::Py_buffer) {
    // SAFETY: `export` left a box there.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Export>()) });
}

/// Some object's bytes, which it may neither free nor move while this lives.
pub(crate) struct Bytes {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) writable: bool,
    /// Whatever uses the bytes after the call must keep this.
    pub(crate) foreign: Option<Kept<Foreign>>,
    /// hostpin's own memory needs keeping only until the core has found it by its address.
    pub(crate) ours: Option<Shared>,
}

impl Bytes {
    /// Takes the Python caller's word that `owner` keeps these bytes in place.
    pub(crate) fn at(address: usize, len: usize, owner: Kept<Foreign>) -> Self {
        Self {
            address,
            len,
            writable: true,
            foreign: Some(owner),
            ours: None,
        }
    }

    pub(crate) fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let gaps = || invalid(py, "the memory is not contiguous");
        if let Ok(ours) = object.cast::<HostMemory>() {
            let memory = ours.get();
            return match memory.layout().is_dense() {
                true => Ok(Self {
                    // The length is read first, since an empty region has no address until it grows.
                    len: memory.layout().extent,
                    address: memory.start(),
                    writable: memory.writable,
                    foreign: None,
                    ours: Some(memory.handle.share(py)?),
                }),
                false => Err(gaps()),
            };
        }
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: we hold the GIL, and the view may be written.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_STRIDES) } != 0
        {
            return Err(PyErr::fetch(py));
        }
        // SAFETY: the view has been filled.
        let is_contiguous = unsafe { ffi::PyBuffer_IsContiguous(&*view, b'A' as _) } != 0;
        let (address, len) = (view.buf.expose_provenance(), view.len as usize);
        let writable = view.readonly == 0;
        // SAFETY: the view has been filled, and is ours.
        let mut owner = unsafe { Foreign::exported(py, view) };
        // Older Pythons crash if they collect a memoryview that has an export. A second memoryview
        // keeps the same bytes in place without one.
        if object.is_instance_of::<PyMemoryView>() {
            owner = Foreign::new(PyMemoryView::from(object)?.into_any().unbind());
        }
        match is_contiguous {
            true => Ok(Self {
                writable,
                ..Self::at(address, len, owner)
            }),
            false => Err(gaps()),
        }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }
}
