//! The handle to a device, from which everything else starts. Higher layers add their own methods.

use std::fmt;

use accelerator_api::DeviceInfo;

use crate::base::Result;
use crate::driver::{self, Device};

/// One device of one driver. It is cheap to copy, and stays open until the process ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Accelerator(pub(crate) &'static Device);

impl Accelerator {
    /// The device that `HOSTPIN_DRIVER` or `DS_ACCELERATOR` names, or else the best driver's first
    /// device that is not software. The choice is made once.
    pub fn auto() -> Result<Self> {
        Ok(Self(driver::auto()?.0))
    }

    /// The device called `NAME`, `NAME:NUMBER` or `NAME:PCI_ADDRESS`, in any letter case. It never
    /// falls back.
    pub fn open(name: &str) -> Result<Self> {
        driver::named(name).map(Self)
    }

    /// The driver's name, such as `host`.
    pub fn driver(&self) -> &'static str {
        &self.0.driver.name
    }

    /// The device's number among the driver's.
    pub fn ordinal(&self) -> u32 {
        self.0.ordinal()
    }

    /// What the driver states about the device.
    pub fn info(&self) -> &'static DeviceInfo {
        self.0.info()
    }
}

/// `NAME:NUMBER`, which [`Accelerator::open`] takes.
impl fmt::Display for Accelerator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Accelerator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Accelerator({self})")
    }
}
