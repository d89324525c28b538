//! hostpin's C API. `include/hostpin.h` is generated from this crate, and `cargo xtask install`
//! installs both.
//!
//! The registry and the budget belong to one loaded copy of hostpin. A Rust library that holds a
//! copy, such as a Python extension, links this crate and hands [`api()`] to its native neighbours.
//! It should link with `-Bsymbolic-functions`, so that the table never leads to another copy.
//!
//! # Safety
//!
//! Every function has C's usual contract: a pointer is null or valid for what its type says, text
//! ends with a NUL, and a struct is as long as its `size`. A function states anything beyond that.

#![allow(non_camel_case_types, reason = "the names are the header's")]
#![allow(clippy::missing_safety_doc, reason = "the contract is stated above")]

mod accelerator;
mod args;
mod blocks;
mod device;
mod fence;
mod handles;
mod logging;
mod options;
mod pool;
mod region;
mod settings;
mod stats;
mod status;
mod table;
mod transfer;

pub use accelerator::*;
pub use blocks::*;
pub use device::*;
pub use fence::*;
pub use logging::*;
pub use options::*;
pub use pool::*;
pub use region::*;
pub use settings::*;
pub use stats::*;
pub use status::*;
pub use table::*;
pub use transfer::*;
