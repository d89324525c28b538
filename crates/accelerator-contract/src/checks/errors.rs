//! Failures that a valid call can meet: their kinds, and that the driver carries on.
//!
//! Overlaps and unknown addresses are not tried. The trait forbids them, and HIP aborts.

use accelerator_api::ErrorKind::{self, InvalidValue, NotPermitted, OutOfMemory, Unsupported};
use accelerator_api::{RegisterFlags, Result, Traits};

use super::register::{cycle, reported};
use crate::buffer::{Buffer, KIB, MIB, WRITABLE};
use crate::process::{locked_bytes, lower_memlock_limit, memlock_limit};
use crate::rig::Rig;
use crate::verdict::{Stop, Verdict, ensure};

group! { errors:
    device_memory [DEVICE_MEMORY] "An impossible device allocation fails as out of memory, and the next one works.",
    host_memory [HOST_ALLOC] "An impossible pinned allocation fails with a fitting kind, and the next one works.",
    managed_memory [MANAGED DEVICE_MEMORY] "Managed memory can be allocated and copied after a device allocation has failed.",
    inaccessible_page [REGISTER] "A registration refused for its last page leaves nothing pinned, and can be repeated.",
    memlock_limit_met [REGISTER] "A registration refused by RLIMIT_MEMLOCK leaves nothing pinned, and a smaller one works.",
}

/// More than any machine has or can address.
pub const IMPOSSIBLE: usize = 1 << 60;

/// The kinds with which a valid registration may be refused.
pub const CANNOT_PIN: &[ErrorKind] = &[OutOfMemory, InvalidValue, NotPermitted, Unsupported];

pub fn refused<T>(answer: Result<T>, kinds: &[ErrorKind]) -> Verdict {
    let expected = format!("an error whose kind is one of {kinds:?}");
    let Err(error) = answer else {
        return Err(Stop::failed(expected, "the call succeeded"));
    };
    let kind = error.kind();
    ensure!(kinds.contains(&kind), expected, "{kind:?}: {error}");
    Ok(())
}

fn device_memory(rig: &Rig) -> Verdict {
    refused(rig.device.alloc_device(IMPOSSIBLE), &[OutOfMemory])?;
    rig.alloc_device(MIB)?;
    rig.copies_reach(rig.pinned(64 * KIB)?)
}

fn host_memory(rig: &Rig) -> Verdict {
    let flags = RegisterFlags::empty();
    refused(
        rig.device.alloc_host(IMPOSSIBLE, flags),
        &[OutOfMemory, InvalidValue],
    )?;
    rig.copies_reach(rig.alloc_host(64 * KIB, flags)?)
}

/// The failure is not a managed allocation's own, because asking for a large one can hang a GPU.
fn managed_memory(rig: &Rig) -> Verdict {
    refused(rig.device.alloc_device(IMPOSSIBLE), &[OutOfMemory])?;
    rig.copies_reach(rig.alloc_managed(64 * KIB)?)
}

/// Fails unless a refusal to register `buffer` is clean. A driver need not refuse, for `why_not`.
fn leaves_no_trace(rig: &Rig, buffer: Buffer, why_not: &str) -> Verdict {
    let before = locked_bytes()?;
    let answer = rig.try_register(buffer, RegisterFlags::empty())?;
    if answer.is_ok() {
        return Err(Stop::Unsupported(why_not.into()));
    }
    refused(answer, CANNOT_PIN)?;
    let left = locked_bytes()?.saturating_sub(before);
    ensure!(
        left == 0,
        "a failed call has no effect",
        "{left} bytes stay locked"
    );
    reported(rig, buffer, false)
}

fn inaccessible_page(rig: &Rig) -> Verdict {
    let page = rig.unit();
    let pages = rig.map(4 * page)?;
    cycle(rig, pages)?;
    pages.part(3 * page, page).protect(libc::PROT_NONE)?;
    leaves_no_trace(
        rig,
        pages,
        "the driver accepts a page that cannot be accessed",
    )?;
    pages.protect(WRITABLE)?;
    cycle(rig, pages)
}

fn memlock_limit_met(rig: &Rig) -> Verdict {
    let why_not = "RLIMIT_MEMLOCK does not limit this device";
    if !rig.has(Traits::MEMLOCK_APPLIES) {
        return Err(Stop::Unsupported(why_not.into()));
    }
    let pages = rig.map(MIB.max(4 * rig.unit()))?;
    let small = pages.part(0, rig.unit());
    cycle(rig, small)?;
    lower_memlock_limit(memlock_limit()?.min(locked_bytes()? + pages.len() / 2))?;
    leaves_no_trace(rig, pages, why_not)?;
    cycle(rig, small)
}
