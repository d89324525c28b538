//! Exports host memory through DLPack, in its first layout and its versioned one.
//!
//! A tensor holds no Python object, so its consumer may delete it on any thread at any time.

use std::ffi::{CStr, c_void};
use std::ptr;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::handle::{HostMemory, Shared};
use crate::layout::Layout;

/// `kDLCPU`, which every consumer takes. Some refuse the device types for pinned memory.
pub(crate) const HOST: (i32, i32) = (1, 0);
const VERSION: [u32; 2] = [1, 1];
const READ_ONLY: u64 = 1;

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Managed: Sized {
    /// The capsule's name until a consumer takes the tensor.
    const NAME: &CStr;
}

impl Managed for Legacy {
    const NAME: &CStr = c"dltensor";
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
}

/// A managed tensor, and behind it all that it points to.
#[repr(C)]
struct Export<M> {
    managed: M,
    _layout: Layout,
    _owner: Shared,
}

pub(crate) fn check_request(
    stream: Option<i64>,
    device: Option<(i32, i32)>,
    copy: Option<bool>,
) -> PyResult<()> {
    let refusal = if stream.is_some_and(|stream| stream != -1) {
        "host memory is exported with no stream"
    } else if device.is_some_and(|device| device != HOST) {
        "host memory is exported only to the CPU"
    } else if copy == Some(true) {
        "host memory is exported without copying; copy the result"
    } else {
        return Ok(());
    };
    Err(PyBufferError::new_err(refusal))
}

pub(crate) fn export<'py>(
    py: Python<'py>,
    memory: &HostMemory,
    versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let (owner, layout) = (memory.handle.share(py)?, memory.layout().into_owned());
    let tensor = Tensor {
        data: ptr::with_exposed_provenance_mut(memory.start()),
        device: HOST.into(),
        ndim: layout.shape().len() as i32,
        code: layout.dtype.code,
        bits: (layout.dtype.size * 8) as u8,
        lanes: 1,
        shape: layout.shape().as_ptr(),
        strides: layout.strides().as_ptr(),
        byte_offset: 0,
    };
    if versioned {
        let managed = Versioned {
            version: VERSION,
            context: ptr::null_mut(),
            deleter: delete,
            flags: if memory.writable { 0 } else { READ_ONLY },
            tensor,
        };
        return capsule(py, managed, layout, owner);
    }
    if !memory.writable {
        let refusal = "read-only memory needs a consumer of DLPack 1.0 or later";
        return Err(PyBufferError::new_err(refusal));
    }
    let managed = Legacy {
        tensor,
        context: ptr::null_mut(),
        deleter: delete,
    };
    capsule(py, managed, layout, owner)
}

fn capsule<M: Managed>(
    py: Python<'_>,
    managed: M,
    layout: Layout,
    owner: Shared,
) -> PyResult<Bound<'_, PyAny>> {
    let export = Box::into_raw(Box::new(Export {
        managed,
        _layout: layout,
        _owner: owner,
    }));
    // SAFETY: we hold the GIL, the name is static, and if there is no capsule the export is ours.
    unsafe {
        let capsule = ffi::PyCapsule_New(export.cast(), M::NAME.as_ptr(), Some(discard::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete::<M>(export.cast()))
    }
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a boxed export, which its consumer deletes once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

/// Deletes the tensor of a capsule that nobody consumed. A consumer renames the capsule.
unsafe extern "C" fn discard<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes a live capsule, which under this name still owns our export.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}
