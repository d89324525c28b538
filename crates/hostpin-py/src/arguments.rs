//! Reads arguments that several calls share: sizes, names, and the options of a pin.

use std::ops::ControlFlow;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostpin::{Error, PinOptions, Progress, Tag};
use parking_lot::Mutex;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::error::{invalid, raise};
use crate::interpreter::{Kept, call};
use crate::mailbox::on_python_thread;

/// How often a long pin looks for Ctrl-C. Each look waits for the GIL.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// A count, an offset or an address.
pub(crate) fn natural(value: &Bound<'_, PyAny>) -> PyResult<usize> {
    let py = value.py();
    value.extract().map_err(
        |why: PyErr| match why.is_instance_of::<PyOverflowError>(py) {
            true => invalid(py, format!("{value} is negative or too large")),
            false => why,
        },
    )
}

/// A number of bytes: an integer, or text such as `64MiB`.
#[derive(Clone, Copy)]
pub(crate) struct Size(pub(crate) usize);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let Ok(text) = value.cast::<PyString>() else {
            return natural(&value).map(Self);
        };
        let bytes = hostpin::parse_size(text.to_str()?).map_err(|why| raise(value.py(), &why))?;
        Ok(Self(bytes as usize))
    }
}

/// A value that is given by its name, such as a policy.
pub(crate) struct Named<T>(pub(crate) T);

impl<T: FromStr<Err = Error>> FromPyObject<'_, '_> for Named<T> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let parsed = value.str()?.to_str()?.parse();
        parsed.map(Self).map_err(|why| raise(value.py(), &why))
    }
}

pub(crate) fn seconds(py: Python<'_>, seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid(py, format!("{seconds} is not a number of seconds to wait")))
}

/// Runs `pin` with the options that `keywords` name. It stops at Ctrl-C, or at an exception from
/// the `progress` callback, and raises that.
pub(crate) fn pin_with<T: Send>(
    py: Python<'_>,
    keywords: Option<&Bound<'_, PyDict>>,
    pin: impl FnOnce(&PinOptions) -> hostpin::Result<T> + Send,
) -> PyResult<T> {
    let (mut options, mut tag, mut callback) = (PinOptions::default(), None, None);
    for (key, value) in keywords.into_iter().flatten() {
        let key: String = key.extract()?;
        let given = !value.is_none();
        match key.as_str() {
            "policy" if given => options = options.policy(value.extract::<Named<_>>()?.0),
            "chunk" if given => options = options.chunk(value.extract::<Size>()?.0),
            "record" if given => options = options.record(value.extract::<Size>()?.0),
            "numa" if given => options = options.numa(value.extract::<Named<_>>()?.0),
            "huge_pages" if given => options = options.huge_pages(value.extract()?),
            "tag" if given => tag = Some(value.extract::<String>()?),
            "progress" if given => callback = Some(Kept::new(value.unbind())),
            "policy" | "chunk" | "record" | "numa" | "huge_pages" | "tag" | "progress" => {}
            "mapped" => options = options.mapped(value.extract()?),
            "read_only" => options = options.read_only(value.extract()?),
            "wipe_on_fork" => options = options.wipe_on_fork(value.extract()?),
            _ => {
                let message = format!("unexpected keyword argument {key:?}");
                return Err(PyTypeError::new_err(message));
            }
        }
    }
    let watcher = Arc::new(Watcher {
        callback,
        last_look: Mutex::new(Instant::now()),
        raised: Mutex::new(None),
    });
    let observer = Arc::clone(&watcher);
    let outcome = call(py, move || {
        let tag = tag.as_deref().map_or(Ok(Tag::default()), Tag::new)?;
        pin(&options.tag(tag).progress(move |now| observer.see(now)))
    });
    let raised = watcher.raised.lock().take();
    raised.map_or(outcome, Err)
}

struct Watcher {
    callback: Option<Kept<Py<PyAny>>>,
    last_look: Mutex<Instant>,
    raised: Mutex<Option<PyErr>>,
}

impl Watcher {
    fn see(&self, now: Progress) -> ControlFlow<()> {
        if self.callback.is_none() && self.last_look.lock().elapsed() < SIGNAL_INTERVAL {
            return ControlFlow::Continue(());
        }
        let outcome = on_python_thread(|py| {
            if let Some(callback) = &self.callback {
                callback.call1(py, (now.total, now.faulted_in, now.registered))?;
            }
            py.check_signals()
        });
        *self.last_look.lock() = Instant::now();
        match outcome {
            Some(Err(raised)) => {
                *self.raised.lock() = Some(raised);
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        }
    }
}
