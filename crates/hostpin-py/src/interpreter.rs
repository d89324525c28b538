//! The GIL: every call into hostpin gives it up, destructors too.
//!
//! hostpin's own threads take it only to report a background region's progress to a callback.
//! Whatever else they have for Python goes through the mailbox.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr;

use pyo3::prelude::*;

use crate::{error, mailbox};

/// Runs `work` without the GIL, and then hands its log records to Python.
pub(crate) fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    mailbox::start_logging();
    let done = py.detach(work);
    mailbox::deliver(py);
    done
}

/// Does the same as [`released`] for work that can fail, and raises its error.
pub(crate) fn call<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> hostpin::Result<T> + Send,
) -> PyResult<T> {
    released(py, work).map_err(|why| error::raise(py, &why))
}

/// A value whose destructor may wait for a driver, and so runs without the GIL.
pub(crate) struct Slow<T: Send>(ManuallyDrop<T>);

impl<T: Send> Slow<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }

    pub(crate) fn into_inner(self) -> T {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is neither used nor dropped again.
        unsafe { ptr::read(&*this.0) }
    }
}

impl<T: Send> Deref for Slow<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for Slow<T> {
    fn drop(&mut self) {
        // SAFETY: the value is taken once, here.
        let mut value = Some(unsafe { ManuallyDrop::take(&mut self.0) });
        mailbox::on_python_thread(|py| released(py, || drop(value.take())));
    }
}

/// Something of Python's that hostpin may drop on any thread. It goes back through the mailbox.
pub(crate) struct Kept<T: Send + 'static>(ManuallyDrop<T>);

impl<T: Send> Kept<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T: Send> Deref for Kept<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for Kept<T> {
    fn drop(&mut self) {
        // SAFETY: the value is taken once, here.
        let value = unsafe { ManuallyDrop::take(&mut self.0) };
        mailbox::post(move |_| drop(value));
    }
}
