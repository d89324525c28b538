//! The state that a runtime API keeps for each thread, and shares with any framework in the process:
//! the current device and the last error.

use std::ffi::{CStr, c_char, c_int};
use std::fs;

use accelerator_api::Result;

use crate::{Device, Function, Status, Vendor, call, function, static_text};

/// The functions that read and change that state.
#[derive(Debug)]
#[allow(missing_docs, reason = "each is the vendor's function of that name")]
pub struct ThreadCalls {
    pub get_device: function!(*mut c_int),
    pub set_device: function!(c_int),
    pub get_error_name: Function<unsafe extern "C" fn(Status) -> *const c_char>,
    pub get_last_error: function!(),
    pub peek_at_last_error: function!(),
}

impl ThreadCalls {
    /// See [`Vendor::on_device`].
    pub fn on_device<T>(
        &self,
        vendor: &impl Vendor,
        device: &Device,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut previous = 0;
        // SAFETY: `previous` is writable.
        unsafe { call!(vendor, self.get_device, &mut previous) }?;
        if previous == device.id {
            return work();
        }
        // SAFETY: it takes only a number.
        let select = |id| unsafe { call!(vendor, self.set_device, id) };
        select(device.id)?;
        let result = work();
        // Selecting a device can make a context on it. A new thread starts on device 0, which the
        // process may have no other use for, and on hostpin's threads no framework minds the change.
        if !is_hostpins_thread() {
            vendor.restored(select(previous));
        }
        result
    }

    /// See [`Vendor::status_name`].
    pub fn status_name(&self, status: Status) -> &'static str {
        // SAFETY: it takes any number, and the names are static.
        (self.get_error_name.get()).map_or("", |name| unsafe { static_text(name(status)) })
    }

    /// Clears the last error if it is `status`. Another is someone else's, and stays.
    pub fn forget(&self, status: Status) {
        if let (Ok(peek), Ok(take)) = (self.peek_at_last_error.get(), self.get_last_error.get()) {
            // SAFETY: neither takes an argument.
            unsafe {
                if peek() == status {
                    take();
                }
            }
        }
    }
}

/// Whether hostpin started this thread, which it then named. The kernel is asked, because a
/// plugin has a standard library of its own, which knows no thread's name.
fn is_hostpins_thread() -> bool {
    let mut name = [0_u8; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    let name = CStr::from_bytes_until_nul(&name).map_or(&[][..], CStr::to_bytes);
    // A thread that nobody named has the program's name, which may begin in the same way.
    name.starts_with(b"hostpin-")
        && fs::read("/proc/self/comm").is_ok_and(|program| program.trim_ascii_end() != name)
}
