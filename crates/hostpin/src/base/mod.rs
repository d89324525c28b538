//! The bottom layer: errors, sizes, tags, settings, the machine's facts, pages and threads.
//!
//! Nothing here knows of drivers or of who owns memory. `system` reads what the machine allows,
//! `config` holds what the user asked for, and `os` wraps the kernel's calls in owning types.
//!
//! Two rules of this layer bind every other. `process` says whether the process has forked or is
//! exiting, and every entry point and destructor asks it before taking a lock. `sync` has the
//! locks, and states the one order in which they are taken.

pub(crate) mod config;
mod error;
mod failed;
mod gauge;
pub(crate) mod interrupt;
pub(crate) mod os;
mod policy;
pub(crate) mod process;
mod size;
mod state;
pub(crate) mod sync;
pub(crate) mod system;
mod tag;

pub use config::{Config, Numa, Percent};
pub(crate) use error::Shortfall;
pub use error::{Error, ErrorKind, Result};
pub use failed::Failed;
pub use gauge::Gauge;
pub use policy::Policy;
pub use size::{format_size, parse_size};
pub use state::{MemoryKind, PinState, Reason};
pub use tag::Tag;

/// Logs `message`, unless `warned` says that one of its kind has been logged.
pub(crate) fn warn_once(warned: &std::sync::atomic::AtomicBool, message: impl std::fmt::Display) {
    if !warned.swap(true, std::sync::atomic::Ordering::Relaxed) {
        log::warn!("{message}");
    }
}
