//! Lets a language's runtime stop a long call, as Python does at Ctrl-C.

use std::sync::OnceLock;

use crate::base::{Error, ErrorKind, Result};

static IS_INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

/// Has long calls ask `is_interrupted` now and then, on their own thread and under no lock. There is
/// room for one such function.
pub fn watch_for_interrupts(is_interrupted: fn() -> bool) {
    IS_INTERRUPTED.get_or_init(|| is_interrupted);
}

pub(crate) fn check() -> Result<()> {
    match IS_INTERRUPTED.get().is_some_and(|ask| ask()) {
        true => Err(Error::new(ErrorKind::Cancelled, "it was interrupted")),
        false => Ok(()),
    }
}
