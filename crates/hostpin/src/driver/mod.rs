//! Finding drivers, choosing one, and opening its devices.
//!
//! `catalog` lists the drivers that the process knows: compiled in, found as plugins, or added by
//! the program. A built-in driver goes through the same C table as a plugin. `select` turns a name
//! or the environment into a device, and starts no more drivers than it must.
//!
//! Whatever is opened lives for ever, so the layers above refer to a device by `&'static`. Every
//! call to a vendor goes through `Device::call`, which refuses after a fork and during exit. This
//! layer knows nothing of memory: a higher one keeps its own state in a `PerDevice`.

mod accelerator;
mod builtin;
mod catalog;
mod choice;
mod device;
mod select;

pub use accelerator::Accelerator;
pub(crate) use catalog::Driver;
pub use catalog::{DriverInfo, DriverSource, add_driver, drivers};
pub(crate) use choice::Choice;
pub(crate) use device::{Device, PerDevice, opened_devices};
pub(crate) use select::{auto, named};
