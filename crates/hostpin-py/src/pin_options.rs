//! Reads the options of a pin, and passes its progress on to a Python callback.

use std::ops::ControlFlow;
use std::sync::{Arc, Weak};

use hostpin::{PinOptions, Progress, Tag};
use parking_lot::Mutex;
use pyo3::exceptions::{PyBaseException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit};

use crate::arguments::{Named, Size};
use crate::interrupts::interruptibly;
use crate::mailbox::on_any_thread;

/// Runs `pin` with the options that `keywords` name. It stops at Ctrl-C, or at an exception from
/// the `progress` callback, and raises that.
pub(crate) fn pin_with<T: Send>(
    py: Python<'_>,
    keywords: Option<&Bound<'_, PyDict>>,
    pin: impl FnOnce(&PinOptions) -> hostpin::Result<T> + Send,
) -> PyResult<T> {
    pin_and_watch(py, keywords, pin).map(|(pinned, _)| pinned)
}

/// [`pin_with`], for memory that may be pinned further. The callback lasts as long as the watcher.
pub(crate) fn pin_and_watch<T: Send>(
    py: Python<'_>,
    keywords: Option<&Bound<'_, PyDict>>,
    pin: impl FnOnce(&PinOptions) -> hostpin::Result<T> + Send,
) -> PyResult<(T, Watcher)> {
    let (mut options, mut tag, mut watcher) = (PinOptions::default(), None, Watcher::default());
    for (key, value) in keywords.into_iter().flatten() {
        let key: String = key.extract()?;
        let size = || value.extract::<Size>().map(|size| size.0);
        options = match key.as_str() {
            "policy" | "chunk" | "record" | "numa" | "huge_pages" | "tag" | "progress"
            | "share_on_fork" | "huge_page_size" | "max_size" | "only"
                if value.is_none() =>
            {
                options
            }
            "policy" => options.policy(value.extract::<Named<_>>()?.0),
            "chunk" => options.chunk(size()?),
            "record" => options.record(size()?),
            "numa" => options.numa(value.extract::<Named<_>>()?.0),
            "huge_pages" => options.huge_pages(value.extract()?),
            "huge_page_size" => options.huge_page_size(size()?),
            "mapped" => options.mapped(value.extract()?),
            "read_only" => options.read_only(value.extract()?),
            "wipe_on_fork" => options.wipe_on_fork(value.extract()?),
            "share_on_fork" => options.share_on_fork(value.extract()?),
            "dont_dump" => options.dont_dump(value.extract()?),
            "vendor_alloc" => options.vendor_alloc(value.extract()?),
            "background" => options.background(value.extract()?),
            "max_size" => options.max_size(size()?),
            "only" => {
                let parts = value.try_iter()?.map(|part| {
                    let (Size(offset), Size(nbytes)) = part?.extract()?;
                    Ok(offset..offset.saturating_add(nbytes))
                });
                options.only(parts.collect::<PyResult<Vec<_>>>()?)
            }
            "tag" => {
                tag = Some(value.extract::<String>()?);
                options
            }
            "progress" => {
                let callback = Arc::new(Callback {
                    function: value.unbind(),
                    raised: Mutex::new(None),
                });
                let weak = Arc::downgrade(watcher.0.insert(callback));
                options.progress(move |now| tell(&weak, now))
            }
            _ => {
                let message = format!("unexpected keyword argument {key:?}");
                return Err(PyTypeError::new_err(message));
            }
        };
    }
    let pinned = watcher.call(py, move || {
        pin(&options.tag(tag.as_deref().map_or(Ok(Tag::default()), Tag::new)?))
    })?;
    Ok((pinned, watcher))
}

/// Owns a `progress` callback. The core has only a weak reference, so the collector can see a cycle.
#[derive(Default)]
pub(crate) struct Watcher(Option<Arc<Callback>>);

struct Callback {
    function: Py<PyAny>,
    raised: Mutex<Option<Py<PyBaseException>>>,
}

impl Watcher {
    /// Runs `work`. If that was cancelled by an exception from the callback, this raises it.
    pub(crate) fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> hostpin::Result<T> + Send,
    ) -> PyResult<T> {
        let mut was_cancelled = false;
        let outcome = interruptibly(py, || {
            work().inspect_err(|why| was_cancelled = why.kind() == hostpin::ErrorKind::Cancelled)
        });
        let raised = || {
            self.0
                .as_ref()
                .filter(|_| was_cancelled)?
                .raised
                .lock()
                .take()
        };
        outcome.map_err(|error| {
            raised().map_or(error, |it| PyErr::from_value(it.into_bound(py).into_any()))
        })
    }

    pub(crate) fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Some(callback) = &self.0 else {
            return Ok(());
        };
        visit.call(&callback.function)?;
        // The lock is held only under the GIL, and never across a collection.
        visit.call(&*callback.raised.lock())
    }
}

fn tell(callback: &Weak<Callback>, now: Progress) -> ControlFlow<()> {
    // The reference is strong only under the GIL, so no collection sees it.
    let call = |py: Python<'_>| {
        let function = callback.upgrade()?.function.clone_ref(py);
        let called = function.call1(py, (now.total, now.faulted_in, now.registered));
        let raised = called
            .and_then(|_| py.check_signals())
            .err()?
            .into_value(py);
        let _earlier = callback.upgrade()?.raised.lock().replace(raised);
        Some(())
    };
    match on_any_thread(call).flatten() {
        Some(()) => ControlFlow::Break(()),
        None => ControlFlow::Continue(()),
    }
}
