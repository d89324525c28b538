//! Stops a long call into hostpin at Ctrl-C, or when any other signal's handler raises.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::interpreter::call;
use crate::mailbox::on_python_thread;

/// How often a long call looks for signals. Each look waits for the GIL.
const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
enum Watch {
    /// This thread is in no call that may be stopped.
    #[default]
    Off,
    /// It is in one, which has not yet turned out to be long.
    On,
    LookedAt(Instant),
    Raised(PyErr),
}

thread_local!(static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) });

/// Does the same as [`call`], for work that may be long.
pub(crate) fn interruptibly<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> hostpin::Result<T> + Send,
) -> PyResult<T> {
    let mut ended = Watch::Off;
    let outcome = call(py, || {
        hostpin::bindings::watch_for_interrupts(is_interrupted);
        let outer = WATCH.replace(Watch::On);
        let outcome = work();
        ended = WATCH.replace(outer);
        outcome
    });
    match ended {
        Watch::Raised(raised) => Err(raised),
        _ => outcome,
    }
}

fn is_interrupted() -> bool {
    let look = |watch: &Cell<Watch>| {
        let next = match watch.take() {
            Watch::On => Watch::LookedAt(Instant::now()),
            Watch::LookedAt(then) if then.elapsed() >= INTERVAL => {
                match on_python_thread(|py| py.check_signals()) {
                    Some(Err(raised)) => Watch::Raised(raised),
                    _ => Watch::LookedAt(Instant::now()),
                }
            }
            same => same,
        };
        let is_raised = matches!(next, Watch::Raised(_));
        watch.set(next);
        is_raised
    };
    WATCH.try_with(look).unwrap_or(false)
}
