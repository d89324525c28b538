//! The settings, as the text that `HOSTPIN_CONF` holds.

use std::ffi::c_char;

use parking_lot::Mutex;

use crate::args;
use crate::status::{enter, hostpin_status};

/// Changes the settings that `text` names, as in `HOSTPIN_CONF`: `pin:require,budget:2GiB`. If any
/// is unknown or malformed, none changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_configure(text: *const c_char) -> hostpin_status {
    // Without it, two threads that change different settings could lose one change.
    static CHANGING: Mutex<()> = Mutex::new(());
    enter(|| {
        // SAFETY: the crate's contract.
        let text = unsafe { args::text(text, "text") }?;
        let _changing = CHANGING.lock();
        let mut config = hostpin::config()?;
        config.apply(text)?;
        Ok(hostpin::configure(config)?)
    })
}

/// Writes every setting in force, in the form that `hostpin_configure` reads. The arguments are as
/// for `hostpin_drivers`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_config(
    text: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> hostpin_status {
    // SAFETY: the crate's contract.
    enter(|| unsafe { args::write_text(&hostpin::config()?.to_string(), text, capacity, len) })
}
