//! Registered host memory and the vendor's allocations, under each vendor's rules.

use std::collections::BTreeMap;

use crate::profile::{has_read_only, is, profile, require};
use crate::state::{self, Guard, State};
use crate::{Attribute, Family, Result, Status, device, engine, framework, lifecycle, pages};

const PORTABLE: u32 = 1;
const MAPPED: u32 = 2;
const READ_ONLY: u32 = 8;

/// Where a region came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The caller's memory, registered.
    Registered,
    /// The vendor's pinned allocation.
    Host,
    /// Device memory.
    Device,
    /// Managed memory.
    Managed,
}

/// A range that the library knows.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// Where it came from.
    pub kind: Kind,
    /// Where its bytes really are. For device memory no caller learns this.
    pub host: usize,
    /// Where the device finds it.
    pub device_address: usize,
    /// Its length.
    pub len: usize,
    /// The device that was current when it was made.
    pub device: usize,
    /// The flags that it was made with.
    pub flags: u32,
    pub(crate) id: usize,
    pub(crate) foreign: bool,
}

impl Region {
    /// Whether `device` treats the region as pinned.
    pub(crate) fn serves(&self, device: usize) -> bool {
        self.device == device || self.kind == Kind::Managed || self.flags & PORTABLE != 0
    }

    pub(crate) fn is_read_only(&self) -> bool {
        has_read_only() && self.kind == Kind::Registered && self.flags & READ_ONLY != 0
    }
}

pub(crate) struct Memory {
    /// All but device memory, by host address.
    pub hosts: BTreeMap<usize, Region>,
    /// Everything, by device address.
    pub devices: BTreeMap<usize, Region>,
    /// The pages that the device was left with at a fork, by the registration's id.
    pub old_pages: BTreeMap<usize, Vec<u8>>,
    pinned_bytes: usize,
    device_bytes: BTreeMap<usize, usize>,
    /// Beyond what a host can map, so that dereferencing a device address faults.
    next_address: usize,
}

fn find(regions: &BTreeMap<usize, Region>, address: usize) -> Option<Region> {
    let (base, region) = regions.range(..=address).next_back()?;
    (address - base < region.len).then_some(*region)
}

impl Memory {
    pub const fn new() -> Self {
        Self {
            hosts: BTreeMap::new(),
            devices: BTreeMap::new(),
            old_pages: BTreeMap::new(),
            pinned_bytes: 0,
            device_bytes: BTreeMap::new(),
            next_address: 0x00d0_0000_0000_0000,
        }
    }

    pub fn at_host(&self, address: usize) -> Option<Region> {
        find(&self.hosts, address)
    }

    pub fn at_device(&self, address: usize) -> Option<Region> {
        find(&self.devices, address)
    }

    pub fn overlaps(&self, address: usize, len: usize) -> bool {
        self.at_host(address).is_some() || self.hosts.range(address..address + len).next().is_some()
    }

    /// Plays a kernel that leaves pinned private pages copy-on-write at a fork, and a parent that
    /// then writes to them all: its copies use the old pages from now on.
    pub fn leave_device_behind(&mut self) {
        let is_exposed = |region: &&Region| {
            region.kind == Kind::Registered
                && pages::nonresident(region.host, region.len).is_some()
                && pages::shared_mapping(region.host).is_none()
        };
        for region in self.hosts.values().filter(is_exposed) {
            // SAFETY: the range was readable when it was registered, and is still mapped.
            let bytes = unsafe { std::slice::from_raw_parts(region.host as *const u8, region.len) };
            (self.old_pages.entry(region.id)).or_insert_with(|| bytes.to_vec());
        }
    }

    pub fn is_live(&self, region: &Region) -> bool {
        (self.devices.get(&region.device_address)).is_some_and(|live| live.id == region.id)
    }

    /// The total that `kind` counts against, if any.
    fn total(&mut self, kind: Kind, device: usize) -> Option<&mut usize> {
        match kind {
            Kind::Registered | Kind::Host => Some(&mut self.pinned_bytes),
            Kind::Device => Some(self.device_bytes.entry(device).or_default()),
            Kind::Managed => None,
        }
    }
}

impl State {
    fn add_region(&mut self, kind: Kind, host: usize, len: usize, flags: u32) -> Result<Region> {
        let device = device::used(self)?;
        let (limit, same_address) = match kind {
            Kind::Device => (self.settings.device_memory, false),
            Kind::Managed => (usize::MAX, true),
            // Unified addressing gives the vendor's own allocations one address everywhere.
            Kind::Host if is(Family::Cuda) || is(Family::Hip) => (self.settings.pin_cap, true),
            _ => (
                self.settings.pin_cap,
                self.settings.has(Attribute::SameAddress),
            ),
        };
        if let Some(total) = self.memory.total(kind, device) {
            require(*total + len <= limit, cannot_provide(kind))?;
            *total += len;
        }
        let device_address = if same_address {
            host
        } else {
            // The gap keeps neighbours on the host apart on the device.
            let start = self.memory.next_address;
            self.memory.next_address += len.next_multiple_of(pages::size()) + 2 * pages::size();
            start + host % pages::size()
        };
        let (id, foreign) = (self.new_handle(), framework::is_calling());
        let region = Region {
            kind,
            host,
            device_address,
            len,
            device,
            flags,
            id,
            foreign,
        };
        self.memory.devices.insert(device_address, region);
        if kind != Kind::Device {
            self.memory.hosts.insert(host, region);
        }
        Ok(region)
    }

    fn check_mapping(&mut self, region: &Region) {
        if region.kind == Kind::Registered && pages::nonresident(region.host, region.len).is_none()
        {
            self.violate(unmapped(region));
        }
    }

    /// Records a violation for each registration whose pages are gone.
    pub(crate) fn check_mappings(&mut self) {
        let regions: Vec<_> = self.memory.hosts.values().copied().collect();
        regions.iter().for_each(|region| self.check_mapping(region));
    }

    /// Asking for much managed memory can hang a GPU, so it is a violation even if it then fails.
    fn check_managed_cap(&mut self, len: usize) {
        let managed = (self.memory.hosts.values()).filter(|region| region.kind == Kind::Managed);
        let total = managed.fold(len, |total, region| total.saturating_add(region.len));
        if total > self.settings.managed_cap {
            self.violate(format!(
                "{total} bytes of managed memory were asked for, which is past managed_cap"
            ));
        }
    }

    /// Nothing is known of Biren's flags, so any but 0 is a guess.
    pub(crate) fn check_flags(&mut self, flags: u32, known: u32) -> Result {
        let guess = flags != 0 && matches!(profile().family, Family::Supa | Family::SupaLegacy);
        if guess {
            self.violate(format!(
                "flags {flags:#x} were passed, but no value is verified"
            ));
        }
        require(!guess && flags & !known == 0, Status::InvalidValue)
    }
}

pub(crate) fn unmapped(region: &Region) -> String {
    format!(
        "{:#x}+{} was unmapped while registered",
        region.host, region.len
    )
}

fn cannot_provide(kind: Kind) -> Status {
    match kind {
        Kind::Registered if is(Family::Hip) => Status::InvalidValue,
        _ => Status::OutOfMemory,
    }
}

/// Registers the caller's memory.
pub fn register(address: usize, len: usize, flags: u32) -> Result {
    let in_bounds = address.checked_add(len).is_some_and(|end| end < 1 << 56);
    require(address != 0 && len != 0 && in_bounds, Status::InvalidValue)?;
    let mut state = state::lock();
    let device = device::used(&mut state)?;
    state.check_flags(flags, PORTABLE | MAPPED | READ_ONLY)?;
    if flags & READ_ONLY != 0 && is(Family::Hip) {
        state.violate("register flag 8 selects coarse-grained coherence".to_owned());
    }
    let settings = &state.settings;
    let read_only = flags & READ_ONLY != 0 && has_read_only();
    require(settings.has(Attribute::Register), Status::NotSupported)?;
    require(
        !read_only || settings.has(Attribute::ReadOnlyRegister),
        Status::NotSupported,
    )?;
    require(len <= settings.max_registration, Status::InvalidValue)?;
    let writes = !read_only && !settings.has(Attribute::HostPageTables);
    // NVIDIA asks for a long-term pin, which Linux refuses for such a file, only on x86.
    let long_term = is(Family::Cuda) && cfg!(target_arch = "x86_64");
    let refuse_files = settings.refuse_files.unwrap_or(long_term);
    let cost = settings
        .register_cost
        .mul_f64(len as f64 / f64::from(1 << 20));
    if is(Family::SupaLegacy) {
        state = engine::wait_for_device(state, device)?;
    }
    drop(state);

    let missing = pages::nonresident(address, len).ok_or(Status::InvalidValue)?;
    let backing = pages::backing(address, len).map_err(|_| Status::Unknown)?;
    let pinnable = backing.readable
        && !(writes && (!backing.writable || backing.writes_to_disk && refuse_files))
        && (missing == 0 || pages::populate(address, len, writes));
    require(pinnable, Status::InvalidValue)?;
    state::with_driver_lock(|| std::thread::sleep(cost));

    let mut state = state::lock();
    state.count("nonresident_pages", missing);
    if state.memory.overlaps(address, len) {
        state.count("overlaps", 1);
        require(is(Family::Hip), Status::AlreadyRegistered)?;
        if state.memory.hosts.contains_key(&address) {
            return Ok(());
        }
    }
    state
        .add_region(Kind::Registered, address, len, flags)
        .map(drop)
}

/// Undoes the registration whose base is `address`.
pub fn unregister(address: usize) -> Result {
    let mut state = state::lock();
    device::used(&mut state)?;
    let region = state.memory.at_host(address).ok_or(Status::NotRegistered)?;
    if region.host != address && is(Family::Hip) {
        lifecycle::abort("hipHostUnregister was given a pointer inside a registration");
    }
    require(
        region.host == address && region.kind == Kind::Registered,
        Status::InvalidValue,
    )?;
    if region.foreign && !framework::is_calling() {
        state.violate(format!(
            "{address:#x} was registered by a framework, and unregistered by us"
        ));
    }
    state.check_mapping(&region);
    release(state, region)
}

/// Allocates memory of `kind`, and gives the address that the caller uses.
pub fn allocate(kind: Kind, len: usize, flags: u32) -> Result<usize> {
    require(len != 0, Status::InvalidValue)?;
    let mut state = state::lock();
    if kind == Kind::Managed {
        require(state.settings.has(Attribute::Managed), Status::NotSupported)?;
        require(flags == 1 || flags == 2, Status::InvalidValue)?;
        state.check_managed_cap(len);
    }
    state.check_flags(flags, 7)?;
    let host = pages::map(len).ok_or(Status::OutOfMemory)?;
    let added = state.add_region(kind, host, len, flags);
    drop(state);
    // SAFETY: the mapping is the one just made, and it was not recorded.
    let region = added.inspect_err(|_| unsafe { pages::unmap(host, len) })?;
    if kind == Kind::Host {
        pages::populate(host, len, true);
    }
    Ok(if kind == Kind::Device {
        region.device_address
    } else {
        host
    })
}

/// Frees the allocation at `address`, which must be of one of `kinds`.
pub fn free(address: usize, kinds: &[Kind]) -> Result {
    let mut state = state::lock();
    device::used(&mut state)?;
    let on_device = state
        .memory
        .devices
        .get(&address)
        .filter(|r| r.kind == Kind::Device);
    let region = state.memory.hosts.get(&address).or(on_device).copied();
    let region = region.filter(|region| kinds.contains(&region.kind));
    release(state, region.ok_or(Status::InvalidValue)?)
}

fn release(mut state: Guard, region: Region) -> Result {
    if is(Family::Hip) || is(Family::SupaLegacy) {
        state = engine::wait_for_device(state, region.device)?;
        require(state.memory.is_live(&region), Status::InvalidValue)?;
    }
    state.memory.devices.remove(&region.device_address);
    if region.kind != Kind::Device {
        state.memory.hosts.remove(&region.host);
    }
    if let Some(total) = state.memory.total(region.kind, region.device) {
        *total -= region.len;
    }
    drop(state);
    engine::wait_for_bus();
    if region.kind != Kind::Registered {
        // SAFETY: the mapping is ours, it is forgotten, and no copy is moving its bytes.
        unsafe { pages::unmap(region.host, region.len) };
    }
    Ok(())
}

/// The address at which the current device finds the pinned byte at `address`.
pub fn device_pointer(address: usize, flags: u32) -> Result<usize> {
    let mut state = state::lock();
    let device = device::used(&mut state)?;
    require(state.settings.has(Attribute::MapHost), Status::NotSupported)?;
    let region = state
        .memory
        .at_host(address)
        .filter(|r| flags == 0 && r.serves(device));
    let region = region.ok_or(Status::InvalidValue)?;
    Ok(region.device_address + (address - region.host))
}

/// The region at a host or device address, and the address's offset in it.
pub fn lookup(address: usize) -> Option<(Region, usize)> {
    let memory = &state::lock().memory;
    let on_host = memory.at_host(address).map(|r| (r, address - r.host));
    on_host.or_else(|| {
        memory
            .at_device(address)
            .map(|r| (r, address - r.device_address))
    })
}

/// The current device's free bytes.
pub fn free_on_device() -> Result<usize> {
    let mut state = state::lock();
    let device = device::used(&mut state)?;
    let used = state.memory.device_bytes.get(&device).copied().unwrap_or(0);
    Ok(state.settings.device_memory.saturating_sub(used))
}

/// Stores the current device's free and total bytes.
pub fn info(free: crate::Out<usize>, total: crate::Out<usize>) -> Result {
    free.set(free_on_device()?)?;
    total.set(state::lock().settings.device_memory)
}
