//! An opened device, and what hostpin keeps for it.

use std::fmt;
use std::sync::{Mutex, OnceLock};

use accelerator_api::plugin::OpenDevice;
use accelerator_api::{Capabilities, DeviceInfo, EventHandle, RegisterFlags, Traits};

use super::Driver;
use crate::base::os::background::Background;
use crate::base::os::mapping::Nodes;
use crate::base::process::{lock, vendor_call};
use crate::base::system::{System, page_size};
use crate::base::{Config, Error, ErrorKind, Numa, Result, config};
use crate::pool::Pool;
use crate::transfer::Rings;

static OPENED: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());

pub(crate) fn opened_devices() -> Vec<&'static Device> {
    lock(&OPENED).clone()
}

pub struct Device {
    pub(crate) driver: &'static Driver,
    raw: OpenDevice,
    /// Its NUMA node, on a machine that has several.
    pub(crate) node: Option<u32>,
    pub(crate) pool: OnceLock<Pool>,
    pub(crate) rings: Rings,
    pub(crate) spare_events: Mutex<Vec<EventHandle>>,
    /// Runs the releases that may wait for the device's streams.
    pub(crate) janitor: Background,
}

impl Device {
    pub(super) fn new(driver: &'static Driver, raw: OpenDevice) -> Result<&'static Self> {
        let info = raw.info();
        let fits_a_page = info.alignment.is_power_of_two() && info.alignment <= page_size();
        if !fits_a_page || info.max_registration.is_some_and(|max| max < page_size()) {
            let message =
                "its alignment or its largest registration does not allow registering one page";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let system = System::of(&*config::current()?);
        let node = info
            .pci_id
            .as_deref()
            .filter(|_| system.nodes().len() > 1)
            .and_then(|id| system.node_of_pci(id));
        let (pool, rings, spare_events, janitor) = Default::default();
        let device = Box::leak(Box::new(Self {
            driver,
            raw,
            node,
            pool,
            rings,
            spare_events,
            janitor,
        }));
        lock(&OPENED).push(device);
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
            Numa::Device => self.node.map_or(Nodes::Any, Nodes::Prefer),
            Numa::Node(node) => Nodes::Prefer(node),
            Numa::Interleave => Nodes::Interleave(System::of(config).nodes()),
        }
    }

    /// Drops pinned memory, on another thread if that could wait for a stream.
    pub(crate) fn release(&self, pinned: impl Send + 'static) {
        if self.has(Traits::UNREGISTER_WAITS) {
            self.janitor.run(|| drop(pinned));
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
