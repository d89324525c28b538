//! An opened device, through which every call to its driver goes.

use std::fmt;
use std::sync::OnceLock;

use accelerator_api::plugin::OpenDevice;
use accelerator_api::{Capabilities, DeviceInfo, RegisterFlags, Traits};
use parking_lot::Mutex;

use super::Driver;
use crate::base::os::background::Background;
use crate::base::os::placement::Nodes;
use crate::base::process::vendor_call;
use crate::base::system::{MemoryPolicy, System, memory_policy, page_size};
use crate::base::{Config, Error, ErrorKind, Numa, Result, config};

const MOST_DEVICES: usize = 256;
const LARGEST_ALIGNMENT: usize = 2 << 20;

static OPENED: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());

pub(crate) fn opened_devices() -> Vec<&'static Device> {
    OPENED.lock().clone()
}

/// A value for each opened device, in which a higher layer keeps what is its own.
pub(crate) struct PerDevice<T>([OnceLock<T>; MOST_DEVICES]);

impl<T> PerDevice<T> {
    pub(crate) const fn new() -> Self {
        Self([const { OnceLock::new() }; MOST_DEVICES])
    }

    #[inline]
    pub(crate) fn slot(&self, device: &Device) -> &OnceLock<T> {
        &self.0[device.slot]
    }
}

impl<T: Default> PerDevice<T> {
    pub(crate) fn of(&self, device: &Device) -> &T {
        self.slot(device).get_or_init(T::default)
    }

    /// The value that all the devices of `device`'s driver share.
    pub(crate) fn of_driver(&self, device: &Device) -> &T {
        self.0[device.driver_slot].get_or_init(T::default)
    }
}

pub struct Device {
    pub(crate) driver: &'static Driver,
    raw: OpenDevice,
    /// Its NUMA node, on a machine that has several.
    pub(crate) node: Option<u32>,
    /// Its place among the opened devices, and that of its driver's first.
    slot: usize,
    driver_slot: usize,
    /// Runs the releases that may wait for the device's streams.
    pub(crate) janitor: Background,
}

impl Device {
    pub(super) fn new(driver: &'static Driver, raw: OpenDevice) -> Result<&'static Self> {
        let info = raw.info();
        let sound = info.alignment.is_power_of_two() && info.alignment <= LARGEST_ALIGNMENT;
        let unit = info.alignment.max(page_size());
        if !sound || info.max_registration.is_some_and(|max| max < unit) {
            let message = format!(
                "its alignment, {} bytes, must be a power of two, at most 2 MiB, and within its \
                 largest registration, which must hold a page",
                info.alignment
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let system = System::of(&*config::current()?);
        let node = info
            .pci_id
            .as_deref()
            .filter(|_| system.nodes().len() > 1)
            .and_then(|id| system.node_of_pci(id));
        let mut opened = OPENED.lock();
        let slot = opened.len();
        if slot == MOST_DEVICES {
            let message = format!("a process can open at most {MOST_DEVICES} devices");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let sibling = opened.iter().position(|it| std::ptr::eq(it.driver, driver));
        let device = Box::leak(Box::new(Self {
            driver,
            raw,
            node,
            slot,
            driver_slot: sibling.unwrap_or(slot),
            janitor: Background::default(),
        }));
        opened.push(device);
        Ok(device)
    }

    /// The one way to the driver.
    pub(crate) fn call<T>(
        &self,
        call: impl FnOnce(&OpenDevice) -> accelerator_api::Result<T>,
    ) -> Result<T> {
        vendor_call(|| call(&self.raw))
    }

    pub(crate) fn ordinal(&self) -> u32 {
        self.raw.ordinal()
    }

    pub(crate) fn info(&self) -> &DeviceInfo {
        self.raw.info()
    }

    pub(crate) fn can(&self, capabilities: Capabilities) -> bool {
        self.info().capabilities.contains(capabilities)
    }

    pub(crate) fn has(&self, traits: Traits) -> bool {
        self.info().traits.contains(traits)
    }

    /// What hostpin's own pinned memory starts and ends on: a page, or the driver's alignment.
    pub(crate) fn unit(&self) -> usize {
        self.info().alignment.max(page_size())
    }

    /// The most whole units that one registration can hold, in bytes.
    pub(crate) fn largest_registration(&self) -> usize {
        self.info().max_registration.unwrap_or(usize::MAX) & !(self.unit() - 1)
    }

    /// Fails unless the device has `capabilities`, which offering `what` takes.
    pub(crate) fn require(&self, capabilities: Capabilities, what: &str) -> Result<()> {
        if self.can(capabilities) {
            return Ok(());
        }
        let lacking: Vec<_> = (capabilities - self.info().capabilities).names().collect();
        let message = format!(
            "{self} does not support {what}: it lacks the capability {}",
            lacking.join(", ")
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Whether memory registered through this device serves `other`.
    pub(crate) fn serves(&self, other: &Self) -> bool {
        self == other || (self.shares_driver(other) && self.has(Traits::PORTABLE))
    }

    pub(crate) fn shares_driver(&self, other: &Self) -> bool {
        std::ptr::eq(self.driver, other.driver)
    }

    /// The flags that every registration gets.
    pub(crate) fn base_flags(&self) -> RegisterFlags {
        if self.has(Traits::PORTABLE) {
            RegisterFlags::PORTABLE
        } else {
            RegisterFlags::empty()
        }
    }

    pub(crate) fn nodes(&self, numa: Numa, config: &Config) -> Nodes {
        match numa {
            Numa::Off => Nodes::Any,
            // A policy on a mapping would override the one that the user gave the process.
            Numa::Device => (self.node)
                .filter(|&node| {
                    memory_policy() == MemoryPolicy::Default && System::of(config).allows(node)
                })
                .map_or(Nodes::Any, Nodes::Prefer),
            Numa::Node(node) => Nodes::Prefer(node),
            Numa::Interleave => Nodes::Interleave(System::of(config).nodes()),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.driver.name, self.ordinal())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
