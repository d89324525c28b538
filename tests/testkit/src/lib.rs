//! What hostpin's tests share. Its functions panic on failure, as assertions do.
//!
//! A test that locks memory, reads `VmLck` or loads a simulator needs a process of its own:
//!
//! ```no_run
//! use hostpin_testkit::{Isolated, Sim, Status, Vendor};
//!
//! for vendor in Vendor::ALL {
//!     Isolated::new().simulator(vendor).run(|| {
//!         let sim = Sim::load(vendor);
//!         sim.fail_nth("register", 2, Status::OutOfMemory);
//!         // Use the product here.
//!         sim.assert_clean();
//!     });
//! }
//! ```

mod artifacts;
mod framework;
mod isolate;
mod memory;
mod sim;
mod vendor;

pub use artifacts::{plugin, plugins_dir, simulators_dir, target_dir, workspace_root};
pub use framework::Graph;
pub use isolate::{CommandExt, Isolated, isolated, wait_until};
pub use memory::{Mapping, can_lock, mapping_at, page_size, vm_locked, vm_rss};
pub use sim::{Attribute, Live, Registration, SIM_VARIABLE, Sim, Status};
pub use vendor::Vendor;

/// This begins the message with which [`require`] fails.
pub const CANNOT_RUN: &str = "cannot run here: ";

/// Ends a test whose needs this machine does not meet, which `cargo xtask test` reports as skipped.
///
/// Mark such a test `#[ignore]`, and put `where_possible` in its name for the `machine` suite.
#[track_caller]
pub fn require(is_met: bool, need: &str) {
    assert!(is_met, "{CANNOT_RUN}it needs {need}");
}
