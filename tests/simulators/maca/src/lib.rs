//! A stand-in for MetaX's `libmcruntime.so`. The setting `version:3010` makes it MACA 3.1.
//!
//! How MetaX encodes a version is not known, so this follows CUDA's encoding.

use simulator_core::{Profile, Result, Status, pages, require, runtime, runtime_profile, violate};

const MACA_3_8: i32 = 3080;
/// Portable and mapped, the only flags whose values are known.
const KNOWN_FLAGS: u32 = 3;

static MACA: Profile = runtime_profile!("maca", "mc", MACA_3_8, "Deinitialized");

runtime! { MACA, "mc";
    register HostRegister(address: usize, len: usize, flags: u32) => register(address, len, flags);
    host_alloc MallocHost(out: Out<usize>, len: usize, flags: u32) =>
        out.set(memory::allocate(Kind::Host, len, flags)?);
}

fn register(address: usize, len: usize, flags: u32) -> Result {
    require(flags & !KNOWN_FLAGS == 0, Status::InvalidValue)?;
    if device::version() < MACA_3_8 {
        let room = memory::free_on_device()?.min(free_ram()? / 5 * 4);
        require(len <= room, Status::OutOfMemory)?;
    } else if continues_a_registration(address) {
        violate(format!(
            "a mapping was split at {address:#x}, so its device mappings may alias"
        ));
    }
    memory::register(address, len, flags)
}

/// Only in shared memory can the pieces of one region be told from two regions side by side.
fn continues_a_registration(address: usize) -> bool {
    pages::shared_mapping(address).is_some_and(|mapping| mapping.start < address)
        && memory::lookup(address - 1).is_some()
}

fn free_ram() -> Result<usize> {
    let facts = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let after = facts.split_once("MemAvailable:").unwrap_or_default().1;
    let kibibytes = after.split_whitespace().next().and_then(|n| n.parse().ok());
    kibibytes.map(|n: usize| n << 10).ok_or(Status::Unknown)
}
