//! A stand-in for Intel's `libze_loader.so.1` with one driver behind it. It has no copies.
//!
//! Its version setting is that of the specification, so 114 stands for 1.14, the first with the
//! extension that maps host memory. Structs are handled as bytes at the header's offsets.

mod host;

use simulator_core::{Family, In, Out, Profile, Result, Status, device, require, simulator};

const DRIVER: usize = 0x5300_0000_0000_0000;
const FIRST_DEVICE: usize = 0x5400_0000_0000_0000;
const GPU: u32 = 1;
const MOST_IN_ONE_ALLOCATION: usize = 4 << 30;
const UNINITIALIZED: i32 = 0x7800_0001;

static LEVEL_ZERO: Profile = Profile {
    family: Family::LevelZero,
    name: "xpu",
    version: 114,
    success: c"",
    statuses: &[
        (Status::NotReady, 1, c""),
        (Status::IllegalAddress, 0x7000_0001, c""),
        (Status::OutOfMemory, 0x7000_0002, c""),
        (Status::NotPermitted, 0x7001_0000, c""),
        // The loader says the same before it is started, with no device, and after its teardown.
        (Status::NotInitialized, UNINITIALIZED, c""),
        (Status::NoDevice, UNINITIALIZED, c""),
        (Status::Deinitialized, UNINITIALIZED, c""),
        (Status::NotSupported, 0x7800_0003, c""),
        (Status::InvalidValue, 0x7800_0004, c""),
        (Status::NotRegistered, 0x7800_0004, c""),
        (Status::InvalidHandle, 0x7800_0005, c""),
        (Status::InvalidDevice, 0x7800_0005, c""),
        (Status::InvalidContext, 0x7800_0005, c""),
        (Status::Unknown, 0x7fff_fffe, c""),
    ],
};

simulator! { LEVEL_ZERO;
    init zeInit(flags: u32) => require(flags <= GPU, Status::NoDevice).and_then(|()| device::init(0));
    info zeDriverGet(count: Out<u32>, out: usize) => list(count, out, &[DRIVER]);
    info zeDriverGetApiVersion(_driver: usize, out: Out<i32>) =>
        out.set(((device::version() / 100) << 16) | (device::version() % 100));
    info zeDriverGetExtensionProperties(_driver: usize, count: Out<u32>, out: usize) =>
        list(count, out, &extensions());
    info zeDeviceGet(driver: usize, count: Out<u32>, out: usize) => {
        require(driver == DRIVER, Status::InvalidHandle)?;
        list(count, out, &Vec::from_iter((FIRST_DEVICE..).take(device::count() as usize)))
    };
    info zeDeviceGetProperties(dev: usize, out: usize) => properties(ordinal(dev)?, Record::of(out, 0x3)?);
    info zeDevicePciGetPropertiesExt(dev: usize, out: usize) => pci(ordinal(dev)?, Record::of(out, 0x1_0008)?);
    context zeContextCreate(_driver: usize, desc: usize, out: Out<usize>) => out.set(context(desc, FIRST_DEVICE)?);
    context zeContextCreateEx(_driver: usize, desc: usize, count: u32, devices: In<usize>, out: Out<usize>) =>
        out.set(context(desc, if count == 0 { FIRST_DEVICE } else { devices.at(0)? })?);

    register zeMemAllocHost(context: usize, desc: usize, len: usize, _align: usize, out: Out<usize>) =>
        out.set(within(context, || host::allocate(Record::of(desc, 0x16)?, len))?);
    unregister zeMemFree(context: usize, address: usize) => within(context, || host::free(address));
    pointer_info zeMemGetAllocProperties(context: usize, address: usize, out: usize, _dev: usize) =>
        within(context, || Record::of(out, 0x17).map(|out| out.set(16, host::kind(address))));
}

/// A caller's struct that begins with its type, and then a pointer to the next in its chain.
#[derive(Clone, Copy)]
struct Record(usize);

impl Record {
    /// The struct at `address`, which an exported function was given, if it is of that type.
    fn of(address: usize, structure_type: u32) -> Result<Self> {
        let fits = address != 0 && Self(address).get::<u32>(0) == structure_type;
        require(fits, Status::InvalidValue).map(|()| Self(address))
    }

    fn get<T>(self, offset: usize) -> T {
        // SAFETY: the C caller promised a whole struct of the type that it names.
        unsafe { ((self.0 + offset) as *const T).read_unaligned() }
    }

    fn set<T>(self, offset: usize, value: T) {
        // SAFETY: the C caller promised a whole struct of the type that it names.
        unsafe { ((self.0 + offset) as *mut T).write_unaligned(value) }
    }
}

/// Answers a count of 0 with the true count, and any other with up to that many items.
fn list<T: Copy>(count: Out<u32>, out: usize, items: &[T]) -> Result {
    let room = count.get()? as usize;
    if room == 0 || out == 0 {
        return count.set(items.len() as u32);
    }
    let given = &items[..room.min(items.len())];
    // SAFETY: the C caller promised room for as many as it counted.
    unsafe { (out as *mut T).copy_from(given.as_ptr(), given.len()) };
    count.set(given.len() as u32)
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn maps_host_memory() -> bool {
    device::version() >= 114
}

/// Each is a name of 256 bytes and a version, which is left 0.
fn extensions() -> Vec<[u8; 260]> {
    let mut names = vec!["ZE_extension_pci_properties"];
    names.extend(maps_host_memory().then_some("ZE_extension_external_memmap_sysmem"));
    names.into_iter().map(padded).collect()
}

fn ordinal(handle: usize) -> Result<i32> {
    i32::try_from(handle.wrapping_sub(FIRST_DEVICE)).map_err(|_| Status::InvalidHandle)
}

fn properties(dev: i32, out: Record) -> Result {
    out.set(112, padded::<256>(&device::name(dev)?));
    out.set(16, GPU);
    out.set(40, MOST_IN_ONE_ALLOCATION);
    // The UUID counts up from the device's number.
    out.set::<[u8; 16]>(96, std::array::from_fn(|index| dev as u8 + index as u8));
    Ok(())
}

fn pci(dev: i32, out: Record) -> Result {
    for (index, part) in device::pci_id(dev)?.split([':', '.']).take(4).enumerate() {
        let number = u32::from_str_radix(part, 16).map_err(|_| Status::NotSupported)?;
        out.set(16 + 4 * index, number);
    }
    Ok(())
}

/// A context maps host memory for its first device only, so that device is all that is kept of it.
fn context(desc: usize, first_device: usize) -> Result<usize> {
    Record::of(desc, 0xd)?;
    device::retain_context(ordinal(first_device)?)
}

/// Level Zero keeps nothing for a thread: each call names its context.
fn within<T>(context: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    device::push_context(context)?;
    let result = work();
    device::pop_context()?;
    result
}
