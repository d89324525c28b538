//! Finding drivers, choosing one, and opening its devices. Whatever is opened lives for ever.

mod accelerator;
mod builtin;
mod catalog;
mod choice;
mod device;
mod select;

pub use accelerator::{Accelerator, AddressInfo};
pub(crate) use catalog::Driver;
pub use catalog::{DriverInfo, DriverSource, add_driver, drivers};
pub(crate) use choice::Choice;
pub(crate) use device::{Device, opened_devices};
pub(crate) use select::{auto, named};
