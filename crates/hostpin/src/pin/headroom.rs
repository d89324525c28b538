//! The check that the machine has room, made before any page is touched.
//!
//! The kernel counts memory only once it is faulted in, so threads that pin together also count
//! what they have been promised. A request that is refused is never counted.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::base::os::size;
use crate::base::system::System;
use crate::base::{Error, ErrorKind, Result, Shortfall, config};

/// The bytes ever promised, and those of them that have arrived or been given up.
static PROMISED: AtomicUsize = AtomicUsize::new(0);
static SETTLED: AtomicUsize = AtomicUsize::new(0);

/// Room in the machine's memory that others do not count on, until the pages are in or this drops.
#[derive(Debug, Default)]
pub(crate) struct Headroom(AtomicUsize);

impl Headroom {
    pub(crate) fn take(bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self::default());
        }
        // This is read first, so pages that arrive meanwhile count twice instead of not at all.
        let settled = SETTLED.load(SeqCst);
        let Some(available) = System::of(&*config::current()?).available() else {
            return Ok(Self::default());
        };
        let left = |promised: usize| {
            (available.bytes as usize).saturating_sub(promised.wrapping_sub(settled))
        };
        let promise =
            |promised: usize| (bytes <= left(promised)).then(|| promised.wrapping_add(bytes));
        let Err(promised) = PROMISED.fetch_update(SeqCst, SeqCst, promise) else {
            return Ok(Self(bytes.into()));
        };
        let (left, source) = (left(promised), available.source);
        let message = format!("only {} of memory is available ({source})", size(left));
        Err(Error::new(ErrorKind::OutOfMemory, message).short_by(Shortfall::Exactly(bytes - left)))
    }

    /// Notes that the kernel now counts `bytes` of it.
    pub(crate) fn arrived(&self, bytes: usize) {
        let less = |left: usize| Some(left.saturating_sub(bytes));
        let before = self.0.fetch_update(SeqCst, SeqCst, less).unwrap_or(0);
        SETTLED.fetch_add(before.min(bytes), SeqCst);
    }
}

impl Drop for Headroom {
    fn drop(&mut self) {
        self.arrived(usize::MAX);
    }
}
