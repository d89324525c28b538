//! The boundary: every entry point runs in [`enter`], which keeps forked children out, stops
//! panics, and turns a failure into a status and this thread's message.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hostpin::bindings::is_forked;
use hostpin::{Error, ErrorKind};

/// `HOSTPIN_OK`, or what went wrong. A later library may add errors.
pub type hostpin_status = i32;

/// The call succeeded.
pub const HOSTPIN_OK: hostpin_status = 0;
/// An argument makes no sense: a null pointer, a size that overflows, a part out of bounds.
pub const HOSTPIN_ERROR_INVALID_INPUT: hostpin_status = 1;
/// A setting, or a variable of the environment, is unknown or malformed.
pub const HOSTPIN_ERROR_INVALID_SETTING: hostpin_status = 2;
/// No driver has that name.
pub const HOSTPIN_ERROR_UNKNOWN_DRIVER: hostpin_status = 3;
/// The driver exists, but it or the device cannot be used.
pub const HOSTPIN_ERROR_UNAVAILABLE: hostpin_status = 4;
/// The driver, the device or this version of the library lacks what the call needs.
pub const HOSTPIN_ERROR_UNSUPPORTED: hostpin_status = 5;
/// The budget for pinned memory has no room.
pub const HOSTPIN_ERROR_OVER_BUDGET: hostpin_status = 6;
/// `RLIMIT_MEMLOCK` has no room.
pub const HOSTPIN_ERROR_MEMLOCK_LIMIT: hostpin_status = 7;
/// The machine, the container, the address space or the device has no room.
pub const HOSTPIN_ERROR_OUT_OF_MEMORY: hostpin_status = 8;
/// The range overlaps a registration that it cannot share.
pub const HOSTPIN_ERROR_OVERLAP: hostpin_status = 9;
/// Nothing is registered at that address.
pub const HOSTPIN_ERROR_NOT_REGISTERED: hostpin_status = 10;
/// Something else still uses it.
pub const HOSTPIN_ERROR_IN_USE: hostpin_status = 11;
/// The driver failed. The message has the vendor's call and code.
pub const HOSTPIN_ERROR_DRIVER: hostpin_status = 12;
/// A system call failed.
pub const HOSTPIN_ERROR_OS: hostpin_status = 13;
/// The progress callback asked to stop.
pub const HOSTPIN_ERROR_CANCELLED: hostpin_status = 14;
/// This process was forked from one that had opened a device.
pub const HOSTPIN_ERROR_FORKED: hostpin_status = 15;
/// The process is exiting.
pub const HOSTPIN_ERROR_EXITING: hostpin_status = 16;
/// The pointer or handle has been freed already, or was never hostpin's.
pub const HOSTPIN_ERROR_NOT_FOUND: hostpin_status = 17;
/// A bug in hostpin, stopped before it reached the caller.
pub const HOSTPIN_ERROR_INTERNAL: hostpin_status = 18;

const MESSAGE_BYTES: usize = 2048;

// It has no destructor, so it still works in those of a thread that is ending.
thread_local!(static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) });

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub(crate) struct Failure {
    status: hostpin_status,
    message: String,
}

impl Failure {
    #[cold]
    pub(crate) fn new(status: hostpin_status, message: impl ToString) -> Self {
        let message = message.to_string();
        Self { status, message }
    }

    #[cold]
    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(HOSTPIN_ERROR_INVALID_INPUT, message)
    }

    #[cold]
    fn panicked(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied());
        let message = format!("hostpin panicked: {}", text.unwrap_or("no message"));
        // Dropping it could panic again.
        std::mem::forget(payload);
        Self::new(HOSTPIN_ERROR_INTERNAL, message)
    }

    #[cold]
    fn report(self) -> hostpin_status {
        let text = self.message.replace('\0', "\\0");
        let fits = |len: &usize| text.is_char_boundary(*len);
        let len = (0..MESSAGE_BYTES.min(text.len() + 1)).rfind(fits);
        let (mut bytes, len) = ([0; MESSAGE_BYTES], len.unwrap_or(0));
        bytes[..len].copy_from_slice(&text.as_bytes()[..len]);
        MESSAGE.set(bytes);
        self.status
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidInput => HOSTPIN_ERROR_INVALID_INPUT,
            ErrorKind::InvalidSetting => HOSTPIN_ERROR_INVALID_SETTING,
            ErrorKind::UnknownDriver => HOSTPIN_ERROR_UNKNOWN_DRIVER,
            ErrorKind::Unavailable => HOSTPIN_ERROR_UNAVAILABLE,
            ErrorKind::Unsupported => HOSTPIN_ERROR_UNSUPPORTED,
            ErrorKind::OverBudget => HOSTPIN_ERROR_OVER_BUDGET,
            ErrorKind::MemlockLimit => HOSTPIN_ERROR_MEMLOCK_LIMIT,
            ErrorKind::OutOfMemory => HOSTPIN_ERROR_OUT_OF_MEMORY,
            ErrorKind::Overlap => HOSTPIN_ERROR_OVERLAP,
            ErrorKind::NotRegistered => HOSTPIN_ERROR_NOT_REGISTERED,
            ErrorKind::InUse => HOSTPIN_ERROR_IN_USE,
            ErrorKind::Driver => HOSTPIN_ERROR_DRIVER,
            ErrorKind::Os => HOSTPIN_ERROR_OS,
            ErrorKind::Cancelled => HOSTPIN_ERROR_CANCELLED,
            ErrorKind::Forked => HOSTPIN_ERROR_FORKED,
            ErrorKind::Exiting => HOSTPIN_ERROR_EXITING,
            _ => HOSTPIN_ERROR_INTERNAL,
        };
        Self::new(status, error)
    }
}

/// Runs the body of an entry point.
#[inline(always)]
pub(crate) fn enter(body: impl FnOnce() -> Result) -> hostpin_status {
    // A child inherits the locks as they were, with nobody to release them.
    if is_forked() {
        let message = "hostpin cannot be used in a process forked after a device was opened; \
                       use it in the parent, or start the child with exec";
        return Failure::new(HOSTPIN_ERROR_FORKED, message).report();
    }
    let run = || body().map_or_else(Failure::report, |()| HOSTPIN_OK);
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|why| Failure::panicked(why).report())
}

/// What this thread's latest failed call tried, why it failed and what to do. It is never NULL,
/// and stands until this thread's next failure or its end.
#[unsafe(no_mangle)]
pub extern "C" fn hostpin_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast())
}
