//! What a driver states about a device.

bitflags::bitflags! {
    /// The operations that a device offers. The contract suite tests each one that is claimed.
    #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
    pub struct Capabilities: u64 {
        /// `register_host_memory` and `unregister_host_memory` work.
        const REGISTER = 1;
        /// Memory that is not writable can be registered.
        const READ_ONLY = 1 << 1;
        /// `is_registered`.
        const QUERY = 1 << 2;
        /// `device_pointer`, for memory registered as mapped.
        const DEVICE_POINTERS = 1 << 3;
        /// `alloc_host` and `free_host`.
        const HOST_ALLOC = 1 << 4;
        /// `alloc_device` and `free_device`.
        const DEVICE_MEMORY = 1 << 5;
        /// A memory handle is a device address, so a framework's memory can stand for one.
        const RAW_ADDRESSES = 1 << 6;
        /// `create_stream`, `destroy_stream` and `synchronize_stream`.
        const STREAMS = 1 << 7;
        /// A stream handle is the vendor's own, so a framework's stream can stand for one.
        const BORROWED_STREAMS = 1 << 8;
        /// The calls on events. Needs streams.
        const EVENTS = 1 << 9;
        /// `copy`. Needs device memory, streams and events.
        const COPIES = 1 << 10;
        /// `copy_batch`. Needs copies.
        const BATCH_COPIES = 1 << 11;
        /// `is_capturing`.
        const CAPTURE = 1 << 12;
        /// `alloc_managed` and `free_managed`.
        const MANAGED = 1 << 13;
        /// `advise`. Needs managed memory.
        const ADVICE = 1 << 14;
        /// `prefetch`. Needs managed memory and streams.
        const PREFETCH = 1 << 15;
    }
}

impl Capabilities {
    /// The names that reports and command lines use, such as `device-pointers`.
    pub fn names(self) -> impl Iterator<Item = String> {
        self.iter_names()
            .map(|(name, _)| name.to_ascii_lowercase().replace('_', "-"))
    }

    /// The capability that [`names`](Self::names) calls `name`, in any letter case.
    pub fn named(name: &str) -> Option<Self> {
        Self::from_name(&name.trim().to_ascii_uppercase().replace('-', "_"))
    }
}

bitflags::bitflags! {
    /// What kind of device it is, and how its registrations behave.
    #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
    pub struct Traits: u64 {
        /// One registration can serve every device of the driver.
        const PORTABLE = 1;
        /// Unregistering or freeing pinned memory may wait for the device's streams.
        const UNREGISTER_WAITS = 1 << 1;
        /// `RLIMIT_MEMLOCK` can limit what is registered.
        const MEMLOCK_APPLIES = 1 << 2;
        /// Registering only locks pages in memory: no device learns of them.
        const LOCK_ONLY = 1 << 3;
        /// A buffer must be one registration, so it is never pinned in chunks.
        const NO_SPLIT = 1 << 4;
        /// The device is a program on the host's processors, so it is chosen only by name.
        const SOFTWARE = 1 << 5;
        /// Pools should take their memory from `alloc_host`, as where kernels can use that memory
        /// at the host's address and registered memory only at another.
        const PREFER_HOST_ALLOC = 1 << 6;
    }
}

/// The facts about one device.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// The PCI address, such as `0000:3b:00.0`, from which the NUMA node is found.
    pub pci_id: Option<String>,
    /// The device's memory in bytes, if known.
    pub total_memory: Option<u64>,
    /// What it offers.
    pub capabilities: Capabilities,
    /// What kind it is, and how its registrations behave.
    pub traits: Traits,
    /// What a registration's start and length must be multiples of: a power of two, no more than
    /// 2 MiB. It is 1 if any range of bytes will do.
    pub alignment: usize,
    /// The longest single registration in bytes, if there is a limit.
    pub max_registration: Option<usize>,
    /// How many registrations a process can have on the device at once, if there is a limit.
    pub max_registration_count: Option<usize>,
}

impl DeviceInfo {
    /// A device with no special traits, that registers any range of bytes.
    pub fn new(name: impl Into<String>, capabilities: Capabilities) -> Self {
        Self {
            name: name.into(),
            pci_id: None,
            total_memory: None,
            capabilities,
            traits: Traits::empty(),
            alignment: 1,
            max_registration: None,
            max_registration_count: None,
        }
    }
}
