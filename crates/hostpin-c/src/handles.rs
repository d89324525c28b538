//! Handles that are serial numbers, never addresses, so that one used after its release is an
//! error and can name nothing else.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::args::null;
use crate::status::{Failure, HOSTPIN_ERROR_NOT_FOUND, Result};

/// A pointer that is not null, and was never given out before.
pub(crate) fn fresh<H>() -> *mut H {
    static SERIAL: AtomicUsize = AtomicUsize::new(1);
    ptr::without_provenance_mut(SERIAL.fetch_add(1, Ordering::Relaxed) * 16)
}

#[cold]
pub(crate) fn released(name: &str) -> Failure {
    let message = format_args!("the {name} has been released already, or hostpin did not make it");
    Failure::new(HOSTPIN_ERROR_NOT_FOUND, message)
}

/// The live objects of one type. None is dropped under the lock.
pub(crate) struct Handles<T> {
    name: &'static str,
    live: Mutex<BTreeMap<usize, T>>,
}

impl<T> Handles<T> {
    pub(crate) const fn new(name: &'static str) -> Self {
        let live = Mutex::new(BTreeMap::new());
        Self { name, live }
    }

    /// Files `value` under a handle that is fresh or has been taken.
    pub(crate) fn put<H>(&self, handle: *mut H, value: T) -> *mut H {
        self.live.lock().insert(handle.addr(), value);
        handle
    }

    pub(crate) fn take<H>(&self, handle: *mut H) -> Result<T> {
        let value = self.live.lock().remove(&handle.addr());
        value.ok_or_else(|| self.missing(handle))
    }

    fn missing<H>(&self, handle: *mut H) -> Failure {
        match handle.is_null() {
            true => null(self.name),
            false => released(self.name),
        }
    }
}

impl<T: Clone> Handles<T> {
    pub(crate) fn get<H>(&self, handle: *mut H) -> Result<T> {
        let value = self.live.lock().get(&handle.addr()).cloned();
        value.ok_or_else(|| self.missing(handle))
    }
}
