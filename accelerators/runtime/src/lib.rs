//! What hostpin's CUDA, ROCm and SUPA drivers share.
//!
//! The three libraries have one shape, so the [`Driver`](accelerator_api::Driver) is written once,
//! as [`Runtime`], over a [`Vendor`] that supplies names, numbers and the few calls that differ.
//!
//! This crate serves those drivers only. It has no public API: they require its exact version.

#![doc(hidden)]

mod driver;
mod function;
mod lock;
pub mod numbers;
mod poll;
mod search;
mod thread;
mod vendor;

pub use driver::Runtime;
pub use function::{Declaration, Event, Function, Status, Stream, Symbols, static_text};
pub use search::Search;
pub use thread::ThreadCalls;
pub use vendor::{Calls, Device, Vendor};
