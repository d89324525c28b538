//! Keeps hostpin out of a forked child and of a process that is exiting.
//!
//! Every entry point and destructor asks here before it takes a lock, since a child inherits locks
//! that nobody will release. After a fork or at exit, calls fail and destructors leak.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};

use crate::base::{Error, ErrorKind, Result};

const RUNNING: u8 = 0;
const FORKED: u8 = 1;
const EXITING: u8 = 2;

/// How long exit waits for other threads to come out of the vendor's library.
const EXIT_GRACE: Duration = Duration::from_millis(250);

static PHASE: AtomicU8 = AtomicU8::new(RUNNING);
static VENDOR_CALLS: AtomicUsize = AtomicUsize::new(0);
static FLUSH: OnceLock<fn()> = OnceLock::new();

#[inline]
pub(crate) fn is_running() -> bool {
    PHASE.load(Ordering::Relaxed) == RUNNING
}

#[inline]
pub(crate) fn is_forked() -> bool {
    PHASE.load(Ordering::Relaxed) == FORKED
}

#[inline]
pub(crate) fn check() -> Result<()> {
    match PHASE.load(Ordering::SeqCst) {
        RUNNING => Ok(()),
        phase => refuse(phase),
    }
}

#[cold]
fn refuse(phase: u8) -> Result<()> {
    match phase {
        FORKED => Err(Error::new(
            ErrorKind::Forked,
            "hostpin cannot be used in a process forked after a driver was started; \
             use it in the parent, or start the child with exec (Python's \"spawn\")",
        )),
        _ => Err(Error::new(ErrorKind::Exiting, "the process is exiting")),
    }
}

/// Makes a call to a driver, unless the process has forked or begun to exit.
pub(crate) fn vendor_call<T>(call: impl FnOnce() -> accelerator_api::Result<T>) -> Result<T> {
    VENDOR_CALLS.fetch_add(1, Ordering::SeqCst);
    let result = check().and_then(|()| Ok(call()?));
    VENDOR_CALLS.fetch_sub(1, Ordering::SeqCst);
    result
}

/// Installs the hooks. Call it again after a vendor's library has started: exit hooks run last
/// first, and ours must come before the vendor's.
pub(crate) fn watch() {
    static FORK_HOOK: Once = Once::new();
    FORK_HOOK.call_once(|| {
        // SAFETY: the hook only stores to an atomic, which is allowed in a child.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    });
    // SAFETY: the hook takes no argument and does not unwind.
    unsafe { libc::atexit(at_exit) };
}

/// Has `flush` called when the process exits. There is room for one such function, the trace's.
pub(crate) fn flush_at_exit(flush: fn()) {
    FLUSH.get_or_init(|| flush);
}

extern "C" fn in_child() {
    PHASE.store(FORKED, Ordering::SeqCst);
}

extern "C" fn at_exit() {
    if PHASE
        .compare_exchange(RUNNING, EXITING, Ordering::SeqCst, Ordering::SeqCst)
        .is_err()
    {
        return;
    }
    FLUSH.get().inspect(|flush| flush());
    let started = Instant::now();
    while VENDOR_CALLS.load(Ordering::SeqCst) != 0 && started.elapsed() < EXIT_GRACE {
        std::thread::sleep(Duration::from_millis(1));
    }
}
