//! Work that needs the GIL, left by threads that must not wait for it: log records, and Python
//! objects to let go.
//!
//! It is done when the next call into hostpin returns, or on the main thread when Python next has
//! time. Posting takes no lock, so it is safe under hostpin's locks and across a fork.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::time::{Duration, Instant};

use log::{Level, LevelFilter};
use pyo3::ffi;
use pyo3::prelude::*;

/// A forked child may inherit a count of callers that no thread will bring down.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(100);

struct Task {
    work: Box<dyn FnOnce(Python<'_>) + Send>,
    older: *mut Task,
}

static NEWEST: AtomicPtr<Task> = AtomicPtr::new(ptr::null_mut());
static OPEN: AtomicBool = AtomicBool::new(true);
/// The main thread has been asked to deliver, and has not yet begun.
static DELIVERY_REQUESTED: AtomicBool = AtomicBool::new(false);
/// This many threads may be calling into the interpreter without having been called by it.
static REQUESTING_THREADS: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn is_open() -> bool {
    OPEN.load(SeqCst)
}

/// Runs `work` with the GIL, if this is one of Python's threads and Python is not shutting down.
///
/// This may be inside a destructor, so an exception that is on its way is set aside meanwhile.
pub(crate) fn on_python_thread<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    // SAFETY: the interpreter lives while the mailbox is open, and the call needs no GIL.
    if !is_open() || unsafe { ffi::PyGILState_GetThisThreadState() }.is_null() {
        return None;
    }
    Python::try_attach(|py| {
        let (mut kind, mut value, mut traceback) = Default::default();
        #[allow(deprecated, reason = "its successor needs Python 3.12")]
        // SAFETY: we hold the GIL, and the references go back as they came.
        unsafe {
            ffi::PyErr_Fetch(&raw mut kind, &raw mut value, &raw mut traceback);
            let done = work(py);
            ffi::PyErr_Restore(kind, value, traceback);
            done
        }
    })
}

/// Runs `work` with the GIL, unless Python is shutting down. The caller holds no lock.
pub(crate) fn on_any_thread<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    REQUESTING_THREADS.fetch_add(1, SeqCst);
    let done = is_open().then(|| Python::try_attach(work)).flatten();
    REQUESTING_THREADS.fetch_sub(1, SeqCst);
    done
}

pub(crate) fn post(work: impl FnOnce(Python<'_>) + Send + 'static) {
    let task = Box::into_raw(Box::new(Task {
        work: Box::new(work),
        older: ptr::null_mut(),
    }));
    let _ = NEWEST.fetch_update(SeqCst, SeqCst, |older| {
        // SAFETY: no other thread sees the task until this update succeeds.
        unsafe { (*task).older = older };
        Some(task)
    });
    REQUESTING_THREADS.fetch_add(1, SeqCst);
    if is_open() && !DELIVERY_REQUESTED.swap(true, SeqCst) {
        // SAFETY: the call needs no GIL, and `shut_down` keeps the interpreter alive for it.
        if unsafe { ffi::Py_AddPendingCall(Some(deliver_on_request), ptr::null_mut()) } != 0 {
            DELIVERY_REQUESTED.store(false, SeqCst);
        }
    }
    REQUESTING_THREADS.fetch_sub(1, SeqCst);
}

extern "C" fn deliver_on_request(_: *mut c_void) -> c_int {
    DELIVERY_REQUESTED.store(false, SeqCst);
    on_python_thread(deliver);
    0
}

#[inline]
pub(crate) fn deliver(py: Python<'_>) {
    if !NEWEST.load(Relaxed).is_null() {
        deliver_all(py);
    }
}

#[cold]
fn deliver_all(py: Python<'_>) {
    let mut all = Vec::new();
    let mut next = NEWEST.swap(ptr::null_mut(), SeqCst);
    while !next.is_null() {
        // SAFETY: `post` boxed it, and the swap made the whole list ours.
        let task = unsafe { Box::from_raw(next) };
        next = task.older;
        all.push(task.work);
    }
    all.into_iter().rev().for_each(|work| work(py));
}

/// Runs from `atexit`. Afterwards no thread calls into Python unless Python called it.
#[pyfunction]
pub(crate) fn shut_down(py: Python<'_>) {
    OPEN.store(false, SeqCst);
    let started = Instant::now();
    while REQUESTING_THREADS.load(SeqCst) != 0 && started.elapsed() < SHUTDOWN_GRACE {
        py.detach(std::thread::yield_now);
    }
    deliver(py);
}

/// Sends hostpin's log to `logging`. Import does not do this, so the command can keep its own.
#[inline]
pub(crate) fn start_logging() {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if !STARTED.load(Relaxed) {
        STARTED.store(true, Relaxed);
        if log::set_logger(&Logger).is_ok() {
            log::set_max_level(LevelFilter::Debug);
        }
    }
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let level = match record.level() {
            Level::Error => 40,
            Level::Warn => 30,
            Level::Info => 20,
            Level::Debug | Level::Trace => 10,
        };
        let message = record.args().to_string();
        post(move |py| report(py, write(py, level, &message)));
    }

    fn flush(&self) {}
}

fn write(py: Python<'_>, level: u8, message: &str) -> PyResult<()> {
    let logger = py
        .import("logging")?
        .call_method1("getLogger", ("hostpin",))?;
    logger.call_method1("log", (level, message)).map(drop)
}

/// Deals with an exception from Python code that we ran on nobody's behalf.
pub(crate) fn report<T: Default>(py: Python<'_>, outcome: PyResult<T>) -> T {
    outcome.unwrap_or_else(|why| {
        if why.is_instance_of::<pyo3::exceptions::PyKeyboardInterrupt>(py) {
            // SAFETY: it only marks the signal as pending again.
            unsafe { ffi::PyErr_SetInterrupt() };
        } else {
            why.write_unraisable(py, None);
        }
        T::default()
    })
}
