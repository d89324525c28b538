//! Cases about what can be registered.

use accelerator_api::Result;
use accelerator_runtime::{Vendor, call};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::ProtFlags;
use rustix::param::page_size;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::answer::Answer;
use crate::rig::{Rig, Span, WRITABLE, failed};

pub fn repeat<V: Vendor>(rig: &Rig<V>, memory: Span) -> Result<Answer> {
    rig.register(memory)?;
    let second = Answer::of(rig.register(memory));
    rig.unregister(memory)?;
    Ok(second.then(match rig.unregister(memory) {
        Ok(()) => "it can be unregistered twice",
        Err(_) => "one unregistering removes it",
    }))
}

pub fn read_only_flag<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    // On HIP the same bit selects coarse-grained coherence, and must never be passed.
    Ok(match rig.device.read_only_flag {
        0 => Answer::not_observed("the device has no such flag"),
        flag => Answer::of(rig.register_with(Span::anonymous(page_size(), ProtFlags::READ)?, flag)),
    })
}

pub fn file() -> Result<Span> {
    Span::shared(&tempfile::tempfile().map_err(failed("open"))?, page_size())
}

pub fn memfd() -> Result<Span> {
    let file =
        memfd_create("hostpin-probe", MemfdFlags::CLOEXEC).map_err(failed("memfd_create"))?;
    Span::shared(&file.into(), page_size())
}

/// More memory than this thread, root's or not, may now lock.
pub fn beyond_memlock() -> Result<Span> {
    let maximum = getrlimit(Resource::Memlock).maximum;
    let current = Some(maximum.unwrap_or(u64::MAX).min(64 << 10));
    setrlimit(Resource::Memlock, Rlimit { current, maximum }).map_err(failed("setrlimit"))?;
    let mut sets = capabilities(None).map_err(failed("capget"))?;
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).map_err(failed("capset"))?;
    Span::anonymous(4 << 20, WRITABLE)
}

pub fn device_pointer<V: Vendor>(rig: &Rig<V>, memory: Span) -> Result<Answer> {
    rig.register_with(memory, V::FLAGS.mapped)?;
    let (vendor, mut address) = (&rig.vendor, 0);
    // SAFETY: `address` is writable, and the memory is only looked up.
    let asked = unsafe {
        call!(
            vendor,
            vendor.calls().device_pointer,
            &mut address,
            memory.start(),
            0
        )
    };
    Ok(match asked {
        Ok(()) if address == memory.start().addr() as u64 => Answer::new("the host's address", ""),
        Ok(()) => Answer::new("another address", ""),
        refused => Answer::of(refused),
    })
}
