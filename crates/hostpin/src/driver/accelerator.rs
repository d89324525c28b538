//! The handle to a device, from which everything else starts. Other modules add their own methods.

use std::fmt;
use std::ops::Range;

use accelerator_api::{DeviceInfo, RegisterFlags};

use crate::base::process::{self, lock};
use crate::base::{MemoryKind, PinState, Reason, Result};
use crate::driver::{self, Device};
use crate::pin::budget;

/// One device of one driver. It is cheap to copy, and stays open until the process ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Accelerator(pub(crate) &'static Device);

/// What is known about an address in host memory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct AddressInfo {
    /// Whether it is pinned for the device that was asked.
    pub state: PinState,
    /// How the device reaches it, or `None` for ordinary memory.
    pub kind: Option<MemoryKind>,
    /// The whole registration or managed allocation around it, if hostpin made one.
    pub range: Option<Range<usize>>,
}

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

    /// The most bytes that could be pinned through this device: the budget, or `RLIMIT_MEMLOCK`
    /// where that applies and is lower.
    pub fn pin_limit(&self) -> Result<u64> {
        process::check()?;
        budget::limit_for(self.0)
    }

    /// Looks up any host address. It is never read.
    pub fn query(&self, address: *const u8) -> Result<AddressInfo> {
        process::check()?;
        let (registry, address) = (&self.0.driver.registry, address.addr());
        let info = |state, kind, range| Ok(AddressInfo { state, kind, range });
        let ordinary = PinState::Pageable(Reason::Policy);
        if let Some(entry) = registry.entry_at(address) {
            let range = Some(entry.range.start()..entry.range.end());
            if !entry.device.serves(self.0) {
                return info(ordinary, None, range);
            }
            let mapped = entry.flags.contains(RegisterFlags::MAPPED);
            let kind = if mapped {
                MemoryKind::HostMapped
            } else {
                MemoryKind::Pinned
            };
            return info(entry.state(), Some(kind), range);
        }
        let managed = lock(&registry.managed)
            .range(..=address)
            .next_back()
            .map(|(_, range)| *range);
        if let Some(range) = managed.filter(|range| address < range.end()) {
            return info(
                PinState::Pageable(Reason::Managed),
                Some(MemoryKind::Managed),
                Some(range.start()..range.end()),
            );
        }
        if address != 0 && registry.is_foreign(self.0, address) {
            return info(PinState::Foreign, Some(MemoryKind::Pinned), None);
        }
        info(ordinary, None, None)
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
