//! Passes the library's log to the caller. Without a callback, nothing is written anywhere.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_void};
use std::sync::{OnceLock, PoisonError, RwLock};

use hostpin::bindings::is_forked;
use log::{LevelFilter, Log, Metadata, Record};

use crate::args::Context;
use crate::status::{Failure, HOSTPIN_ERROR_IN_USE, enter, hostpin_status};

/// How much a message matters.
pub type hostpin_log_level = u32;
/// Something is lost.
pub const HOSTPIN_LOG_ERROR: hostpin_log_level = 1;
/// Something is worse than was asked for, such as memory that could not be pinned.
pub const HOSTPIN_LOG_WARN: hostpin_log_level = 2;
/// A choice that hostpin made.
pub const HOSTPIN_LOG_INFO: hostpin_log_level = 3;
/// Detail for finding a fault.
pub const HOSTPIN_LOG_DEBUG: hostpin_log_level = 4;
/// Everything.
pub const HOSTPIN_LOG_TRACE: hostpin_log_level = 5;

/// Given each message, which lasts only for the call, on any thread and perhaps on several at
/// once. It must not call hostpin.
pub type hostpin_log_callback = Option<
    unsafe extern "C" fn(context: *mut c_void, level: hostpin_log_level, message: *const c_char),
>;

/// Read for as long as the callback runs, so that replacing it waits for that.
struct Sink(RwLock<(hostpin_log_callback, Context)>);

static SINK: OnceLock<Option<&'static Sink>> = OnceLock::new();

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

impl Log for Sink {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        if is_forked() || IN_CALLBACK.get() || !self.enabled(record.metadata()) {
            return;
        }
        let message = record.args().to_string().replace('\0', "\\0");
        let message = CString::new(message).unwrap_or_default();
        let sink = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if let (Some(callback), context) = *sink {
            IN_CALLBACK.set(true);
            // SAFETY: the caller gave the two together, and has not replaced them.
            unsafe { callback(context.get(), record.level() as u32, message.as_ptr()) };
            IN_CALLBACK.set(false);
        }
    }

    fn flush(&self) {}
}

fn install() -> Option<&'static Sink> {
    let nobody = (None, Context::new(std::ptr::null_mut()));
    let sink: &'static Sink = Box::leak(Box::new(Sink(RwLock::new(nobody))));
    log::set_logger(sink).is_ok().then_some(sink)
}

/// Sends messages of `level` and graver to `callback`, or nowhere if that is NULL. Once this has
/// returned, the callback that it replaced is not running and is not called again.
///
/// It fails where the program that holds hostpin, such as its Python package, takes the log itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hostpin_set_log_callback(
    callback: hostpin_log_callback,
    context: *mut c_void,
    level: hostpin_log_level,
) -> hostpin_status {
    enter(|| {
        let in_use = |message| Failure::new(HOSTPIN_ERROR_IN_USE, message);
        let filter = LevelFilter::iter().nth(level as usize);
        let filter = filter
            .ok_or_else(|| Failure::invalid(format_args!("{level} is no hostpin_log_level")))?;
        if IN_CALLBACK.get() {
            return Err(in_use("the log callback cannot replace itself"));
        }
        let sink = SINK.get_or_init(install);
        let sink = sink.ok_or_else(|| in_use("the program that holds hostpin takes its log"))?;
        let mut sink = sink.0.write().unwrap_or_else(PoisonError::into_inner);
        *sink = (callback, Context::new(context));
        log::set_max_level(callback.map_or(LevelFilter::Off, |_| filter));
        Ok(())
    })
}
