//! Locks registered pages in memory, for a vendor whose registering leaves them pageable.
//!
//! Only pages that lie wholly inside a range are locked. Locks do not nest, so undoing one on a
//! shared page would unlock it for the neighbouring registration too.

use std::ffi::c_void;
use std::io;
use std::sync::Once;

use accelerator_api::HostRange;

fn whole_pages(range: HostRange) -> (*const c_void, usize) {
    // SAFETY: `sysconf` takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (start, end) = (
        range.start().next_multiple_of(page),
        range.end() / page * page,
    );
    (start as *const c_void, end.saturating_sub(start))
}

/// Copies work without the lock, so a refusal is only logged, once.
pub(crate) fn lock(range: HostRange) {
    static WARNING: Once = Once::new();
    let (start, len) = whole_pages(range);
    // SAFETY: locking changes no byte. The flag keeps it from copying a private file's pages.
    if len != 0 && unsafe { libc::mlock2(start, len, libc::MLOCK_ONFAULT) } != 0 {
        let why = io::Error::last_os_error();
        WARNING.call_once(|| {
            log::warn!(
                "this device leaves registered memory unlocked, and mlock failed: {why}; \
                 the kernel may swap it out unless the limit is raised with ulimit -l"
            );
        });
    }
}

pub(crate) fn unlock(range: HostRange) {
    let (start, len) = whole_pages(range);
    // SAFETY: unlocking changes no byte.
    unsafe { libc::munlock(start, len) };
}
