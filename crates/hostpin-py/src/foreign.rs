//! A reference to the Python object that owns some bytes.

use pyo3::ffi;
use pyo3::prelude::*;

use crate::interpreter::Kept;

/// It is dropped only with the GIL, and so is always [`Kept`].
pub(crate) struct Foreign {
    /// Where there is an export, this is the reference that the export owns.
    pub(crate) object: Option<Py<PyAny>>,
    /// This keeps the bytes in place. Exporters may point into it, so it never moves.
    export: Option<Box<ffi::Py_buffer>>,
}

// SAFETY: the export is only read, until it is released under the GIL.
unsafe impl Send for Foreign {}
// SAFETY: as above.
unsafe impl Sync for Foreign {}

impl Foreign {
    pub(crate) fn new(object: Py<PyAny>) -> Kept<Self> {
        Kept::new(Self {
            object: Some(object),
            export: None,
        })
    }

    /// Takes over an export.
    ///
    /// # Safety
    ///
    /// `export` has been filled, and nobody else releases it.
    pub(crate) unsafe fn exported(py: Python<'_>, export: Box<ffi::Py_buffer>) -> Kept<Self> {
        Kept::new(Self {
            // SAFETY: the export owns a reference, which `drop` hands back to it.
            object: unsafe { Bound::from_owned_ptr_or_opt(py, export.obj) }.map(Bound::unbind),
            export: Some(export),
        })
    }

    /// Says whether the object is of a type that the collector looks into.
    pub(crate) fn can_be_in_a_cycle(&self) -> bool {
        // SAFETY: the object is alive, and so is its type.
        let is_collected =
            |it: &Py<_>| unsafe { ffi::PyType_IS_GC(ffi::Py_TYPE(it.as_ptr())) != 0 };
        self.object.as_ref().is_some_and(is_collected)
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Some(export) = &mut self.export {
            std::mem::forget(self.object.take());
            // SAFETY: the export was filled, and the mailbox runs this with the GIL.
            unsafe { ffi::PyBuffer_Release(&raw mut **export) }
        }
    }
}
