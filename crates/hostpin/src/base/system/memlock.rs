//! `RLIMIT_MEMLOCK`, and whether it binds this process.
//!
//! Neither the uid nor the capabilities tell: in a user namespace root has `CAP_IPC_LOCK` and is
//! still bound. So the kernel is asked, by trial.

use std::path::Path;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use super::{System, field, page_size};

/// The limit in bytes as it is now, or `None` if there is none or it is not enforced.
pub(crate) fn memlock_limit() -> Option<u64> {
    // The length last tried, which is even and not 0, plus 1 if it was refused.
    static LAST_TRIAL: AtomicU64 = AtomicU64::new(0);
    let limit = getrlimit(Resource::Memlock).current?;
    let over = (limit.checked_add(1)?).checked_next_multiple_of(page_size() as u64)?;
    let mut trial = LAST_TRIAL.load(Ordering::Relaxed);
    if trial & !1 != over {
        trial = over | u64::from(is_refused(over.try_into().ok()?));
        LAST_TRIAL.store(trial, Ordering::Relaxed);
    }
    (trial & 1 == 1).then_some(limit)
}

/// Whether the limit forbids a locked mapping of `len` bytes.
///
/// The mapping is inaccessible, so no page is touched. Unlike `mlock`, `mmap` has errors that mean
/// only this limit, and it checks it before `RLIMIT_AS`.
fn is_refused(len: usize) -> bool {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::LOCKED;
    // SAFETY: the kernel picks an unused address, and nothing else learns of the mapping.
    let trial = unsafe {
        mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags)
            .and_then(|at| munmap(at, len))
    };
    matches!(trial, Err(Errno::AGAIN | Errno::PERM))
}

/// `VmLck`: the bytes that count against the limit now, whoever locked them.
pub(crate) fn locked_bytes() -> Option<u64> {
    field(
        &System::at(Path::new("/")).read("proc/self/status")?,
        "VmLck",
    )
}
