//! Decides what a forked child gets of new memory, and warns where a fork would do harm.
//!
//! A driver pins pages, not addresses. A current kernel therefore copies pinned private pages for
//! the child at every fork, which is slow and outside any budget. An older one copies them at the
//! parent's next write, and the device goes on using the old ones. Shared and wiped pages are never
//! copied, so they are safe from both. Pages that are only locked are like any others.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Once, OnceLock};

use accelerator_api::Traits;

use crate::base::os::inspect::hides_residency;
use crate::base::os::mapping::{Mapping, advise};
use crate::base::os::placement::OnFork;
use crate::base::os::size;
use crate::base::system::System;
use crate::base::{Config, process, warn_once};
use crate::driver::{Device, PerDevice};

/// Copying this much takes a fork about a tenth of a second.
const LARGE: usize = 256 << 20;

/// The private bytes that devices' drivers have pinned.
static COPIED_BYTES: AtomicUsize = AtomicUsize::new(0);
static REFUSES_SHARED_PAGES: PerDevice<AtomicBool> = PerDevice::new();

/// What the user has asked for, and for what kind of memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Wish {
    pub(crate) wipe: bool,
    pub(crate) share: bool,
    /// Such pages cannot be wiped, and became safe from forks later than others.
    pub(crate) explicit_huge_pages: bool,
}

impl Wish {
    /// What a child gets of memory that stays pageable, or is only locked.
    pub(crate) fn unpinned(self) -> OnFork {
        if self.wipe {
            OnFork::Wipe
        } else {
            OnFork::Copy
        }
    }

    /// What a child gets of memory that `device` is to pin.
    pub(crate) fn on(self, device: &Device, config: &Config) -> OnFork {
        let cannot_share =
            device.has(Traits::LOCK_ONLY) || REFUSES_SHARED_PAGES.of_driver(device).load(Relaxed);
        let shares = match self.wipe {
            _ if cannot_share => false,
            true => self.explicit_huge_pages || !kernel_wipes(),
            false => self.share || separating_kernel(config, self.explicit_huge_pages).is_some(),
        };
        if shares {
            OnFork::Share
        } else {
            self.unpinned()
        }
    }
}

/// Notes that `device`'s driver registers no shared pages, so that it is given private ones.
pub(super) fn stop_sharing(device: &Device) {
    REFUSES_SHARED_PAGES.of_driver(device).store(true, Relaxed);
}

/// Names the kernel, if it is one on which a fork separates private pages from the device.
pub(crate) fn separating_kernel(
    config: &Config,
    explicit_huge_pages: bool,
) -> Option<&'static str> {
    static REAL: OnceLock<(Option<(u32, u32)>, bool)> = OnceLock::new();
    let read = || {
        let system = System::of(config);
        (system.kernel_version(), system.is_wsl())
    };
    let (version, is_wsl) = match config.sysroot {
        None => *REAL.get_or_init(read),
        Some(_) => read(),
    };
    let before = |fixed_in| version.is_some_and(|version| version < fixed_in);
    let kernels = [
        // It does not say which release it is, so even one that has been fixed counts.
        (hides_residency(), "gVisor"),
        (is_wsl, "WSL"),
        (before((5, 9)), "Linux before 5.9"),
        (explicit_huge_pages && before((5, 12)), "Linux before 5.12"),
    ];
    (kernels.into_iter()).find_map(|(is_it, name)| is_it.then_some(name))
}

fn kernel_wipes() -> bool {
    static KNOWN: OnceLock<bool> = OnceLock::new();
    if let Some(&known) = KNOWN.get() {
        return known;
    }
    Mapping::anonymous(1, 1).is_ok_and(|scratch| {
        // SAFETY: nobody uses the page.
        *KNOWN.get_or_init(|| unsafe { advise(scratch.range(), libc::MADV_WIPEONFORK) }.is_ok())
    })
}

/// Private bytes that a device's driver has pinned. They are counted until this drops.
pub(super) struct Copied(usize);

impl Copied {
    pub(super) fn count(bytes: usize, config: &Config) -> Self {
        static HOOK: Once = Once::new();
        static WARNED: AtomicBool = AtomicBool::new(false);
        // SAFETY: the hook takes no argument, and does not unwind.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, Some(after_a_fork), None) });
        if !WARNED.load(Relaxed)
            && let Some(kernel) = separating_kernel(config, false)
        {
            let message = format_args!(
                "private memory has been registered. On {kernel}, if this process forks, the device \
                 stops seeing what it writes there. Use hostpin's own memory, or start children \
                 with exec (Python's \"spawn\")"
            );
            warn_once(&WARNED, message);
        }
        COPIED_BYTES.fetch_add(bytes, Relaxed);
        Self(bytes)
    }
}

impl Drop for Copied {
    fn drop(&mut self) {
        COPIED_BYTES.fetch_sub(self.0, Relaxed);
    }
}

/// This runs in the parent, once the C library has let go of its own locks.
extern "C" fn after_a_fork() {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let bytes = COPIED_BYTES.load(Relaxed);
    if bytes >= LARGE && process::is_running() {
        let message = format!(
            "a fork has copied {} of pinned memory, outside the budget, as every fork will. With \
             HOSTPIN_CONF=share_on_fork:true children share hostpin's own pages instead",
            size(bytes)
        );
        let _ = std::panic::catch_unwind(|| warn_once(&WARNED, message));
    }
}
