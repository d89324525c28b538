//! Cases about what can be registered.

use std::os::unix::fs::FileExt;

use accelerator_api::Result;
use accelerator_runtime::{Vendor, call};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags};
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
    let file = tempfile::tempfile().map_err(failed("open"))?;
    Span::of_file(&file, page_size(), MapFlags::SHARED)
}

pub fn memfd(len: usize) -> Result<Span> {
    let file =
        memfd_create("hostpin-probe", MemfdFlags::CLOEXEC).map_err(failed("memfd_create"))?;
    Span::of_file(&file.into(), len, MapFlags::SHARED)
}

/// Whether the driver's pin copies the pages, which happens inside its call and outside any budget.
pub fn private_file<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    let file = tempfile::tempfile().map_err(failed("open"))?;
    let memory = Span::of_file(&file, page_size(), MapFlags::PRIVATE)?;
    let answer = Answer::of(rig.register(memory));
    // A private page follows its file only until it has been copied.
    (file.write_all_at(&[1], 0)).map_err(failed("write"))?;
    Ok(answer.then(match memory.count(1) {
        0 => "the pages are copied",
        _ => "the pages stay the file's",
    }))
}

/// Pinned page cache that is not counted as locked looks reclaimable, to hostpin too.
pub fn accounting<V: Vendor>(rig: &Rig<V>) -> Result<Answer> {
    let line = |key: &str| -> Result<Option<String>> {
        let status = std::fs::read_to_string("/proc/self/status").map_err(failed("read"))?;
        Ok(status
            .lines()
            .find(|it| it.starts_with(key))
            .map(str::to_owned))
    };
    // The runtime APIs finish starting only on first use.
    rig.registered(page_size())?;
    let before = (line("VmLck")?, line("VmPin")?);
    rig.registered(4 << 20)?;
    let outcome = match (line("VmLck")? != before.0, line("VmPin")? != before.1) {
        _ if before.0.is_none() => return Ok(Answer::not_observed("the kernel does not tell")),
        (true, _) => "counted as locked",
        (false, true) => "counted as pinned",
        (false, false) => "not counted",
    };
    Ok(match rig.device.leaves_unlocked {
        true => Answer::new(outcome, "the device walks the host's page tables"),
        false => Answer::new(outcome, ""),
    })
}

/// The same for both libraries. It says which of hostpin's ways around a kernel were in use.
pub fn kernel() -> Result<Answer> {
    let page = Span::anonymous(page_size(), WRITABLE)?;
    let mut resident = 0;
    // SAFETY: the page is ours and holds nothing, and `resident` has a byte for it.
    let lacks = unsafe {
        let takes = |advice| libc::madvise(page.start(), page.len(), advice) == 0;
        let told = libc::mincore(page.start(), page.len(), &mut resident) == 0;
        [
            (!told || resident & 1 != 0, "a truthful mincore"),
            (!takes(libc::MADV_POPULATE_WRITE), "MADV_POPULATE_WRITE"),
            (!takes(libc::MADV_WIPEONFORK), "MADV_WIPEONFORK"),
        ]
    };
    let lacks: Vec<_> = lacks.iter().filter(|it| it.0).map(|it| it.1).collect();
    let outcome = match lacks.is_empty() {
        true => "has them all".to_owned(),
        false => format!("lacks {}", lacks.join(", ")),
    };
    Ok(Answer::new(
        outcome,
        format!("pages of {} bytes", page.len()),
    ))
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
