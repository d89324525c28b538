//! Waits by polling, for a vendor that has no wait that sleeps.
//!
//! A library must not be called after its exit hook, so polling ends when the process begins to exit.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::sleep;
use std::time::{Duration, Instant};

use accelerator_api::{Error, ErrorKind, Result};

const FIRST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_micros(500);
/// How long exit waits for a poll that has begun.
const EXIT_GRACE: Duration = Duration::from_millis(250);

static EXITING: AtomicBool = AtomicBool::new(false);
static POLLS: AtomicUsize = AtomicUsize::new(0);

/// Sleeps until `has_ended` says so, or fails.
pub(crate) fn until(has_ended: impl Fn() -> Result<bool>) -> Result<()> {
    static HOOK: Once = Once::new();
    // SAFETY: the hook does not unwind. Exit hooks run last first, so it precedes the vendor's.
    HOOK.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let mut pause = FIRST_PAUSE;
    loop {
        POLLS.fetch_add(1, SeqCst);
        let ended = match EXITING.load(SeqCst) {
            true => Err(Error::new(ErrorKind::ShuttingDown, "")),
            false => has_ended(),
        };
        POLLS.fetch_sub(1, SeqCst);
        if ended? {
            return Ok(());
        }
        sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

extern "C" fn at_exit() {
    EXITING.store(true, SeqCst);
    let started = Instant::now();
    while POLLS.load(SeqCst) != 0 && started.elapsed() < EXIT_GRACE {
        sleep(LONGEST_PAUSE);
    }
}
