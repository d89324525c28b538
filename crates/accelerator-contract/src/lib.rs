//! The checks that every hostpin driver must pass.
//!
//! Each [`Check`] holds a driver to one promise of [`Driver`](accelerator_api::Driver), and ends
//! as passed, failed or unsupported. It runs in a process of its own under a time limit, so a
//! driver that crashes or hangs fails that check alone.
//!
//! A driver's crate calls `contract!` in a test file. A program runs a [`Suite`], and calls
//! [`run_child`] in the processes that the suite starts:
//!
//! ```no_run
//! use std::process::{Command, ExitCode};
//!
//! use accelerator_api::{Capabilities, plugin::Plugin};
//! use accelerator_contract::{Suite, run_child};
//!
//! # fn find_plugin() -> Plugin { unreachable!() }
//! fn main() -> std::io::Result<ExitCode> {
//!     if let Some(check) = std::env::args().nth(1) {
//!         return Ok(run_child(&find_plugin(), 0, &check));
//!     }
//!     let program = std::env::current_exe()?;
//!     let report = Suite::new("acme", 0).require(Capabilities::COPIES).run(|check| {
//!         let mut command = Command::new(&program);
//!         command.arg(check);
//!         command
//!     });
//!     print!("{report}");
//!     Ok(ExitCode::from(u8::from(!report.is_success())))
//! }
//! ```

mod alias;
mod buffer;
mod checks;
mod child;
#[cfg(feature = "harness")]
#[doc(hidden)]
pub mod harness;
mod process;
mod programs;
mod render;
mod report;
mod rig;
mod shrink;
mod suite;
mod supervise;
mod verdict;

pub use checks::{Check, checks};
pub use child::run_child;
pub use report::{CheckResult, Outcome, Report, Subject};
pub use suite::Suite;
