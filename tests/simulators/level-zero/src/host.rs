//! Level Zero's rules for host memory.

use std::mem::MaybeUninit;

use simulator_core::memory::{self, Kind};
use simulator_core::{Result, Status, device, pages, require, violate};

use crate::{MOST_IN_ONE_ALLOCATION, Record, maps_host_memory};

const MEMMAP_DESC: u32 = 0x2_0037;
const READ_ONLY: u32 = 1 << 4;
/// The same flag, as the simulated device numbers it.
const DEVICE_READ_ONLY: u32 = 8;
const UNSUPPORTED_SIZE: Status = Status::Code(0x7800_0009);

/// Maps the memory that the descriptor's chain names, or else allocates some.
pub(crate) fn allocate(desc: Record, len: usize) -> Result<usize> {
    require(
        (1..=MOST_IN_ONE_ALLOCATION).contains(&len),
        UNSUPPORTED_SIZE,
    )?;
    // A driver passes over a descriptor that it does not know.
    let memmap = Record::of(desc.get(8), MEMMAP_DESC).ok();
    let Some(memmap) = memmap.filter(|_| maps_host_memory()) else {
        return memory::allocate(Kind::Host, len, 0);
    };
    let address: usize = memmap.get(16);
    let whole_pages = (address | len).is_multiple_of(pages::size());
    let valid = whole_pages && memmap.get::<usize>(24) == len;
    require(valid && is_promised(address, len), Status::InvalidValue)?;
    let read_only = desc.get::<u32>(16) & READ_ONLY != 0;
    match memory::register(address, len, if read_only { DEVICE_READ_ONLY } else { 0 }) {
        // The overlap is not refused, and freeing either range then unmaps the other.
        Err(Status::AlreadyRegistered) => violate(format!("{address:#x}+{len} overlaps a mapping")),
        other => other?,
    }
    Ok(address)
}

pub(crate) fn free(address: usize) -> Result {
    let (region, _) = memory::lookup(address).ok_or(Status::InvalidValue)?;
    require(
        device::current() == Some(region.device),
        Status::InvalidValue,
    )?;
    match region.kind {
        Kind::Registered => memory::unregister(region.host),
        _ => memory::free(address, &[Kind::Host]),
    }
}

/// The memory's type: 1 for the driver's own, 4 for imported, and 0 for unknown.
pub(crate) fn kind(address: usize) -> u32 {
    match memory::lookup(address).map(|(region, _)| region.kind) {
        Some(Kind::Host) => 1,
        Some(Kind::Registered) => 4,
        _ => 0,
    }
}

/// Whether the range is heap, stack or static memory. Nothing is promised of any other, so shared
/// memory and files are refused.
fn is_promised(address: usize, len: usize) -> bool {
    let mut facts = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `facts` is writable, and the address is only looked up.
    let is_static = unsafe { libc::dladdr(address as *const _, facts.as_mut_ptr()) } != 0;
    is_static || pages::are_anonymous(address, len)
}
