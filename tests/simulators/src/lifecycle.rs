//! Loading, forking and exiting, and the report at exit.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::call::Call;
use crate::profile::{INSTALLED, is, profile};
use crate::{Family, Profile, Result, Status, control, engine, settings, state};

pub(crate) static ABORT_AFTER_FORK: AtomicBool = AtomicBool::new(false);
pub(crate) static ABORT_AFTER_EXIT: AtomicBool = AtomicBool::new(false);
pub(crate) static STALE_AFTER_FORK: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);
static EXITED: AtomicBool = AtomicBool::new(false);

/// The library's constructor: takes on `profile` and reads `HOSTPIN_SIM`.
pub fn install(profile: &'static Profile, calls: &'static [&'static Call]) {
    INSTALLED.get_or_init(|| (profile, calls));
    settings::VERSION.store(profile.version, SeqCst);
    state::lock().settings.pin_cap = crate::pages::installed_bytes();
    if let Err(setting) = settings::apply(&std::env::var("HOSTPIN_SIM").unwrap_or_default()) {
        abort(&format!("HOSTPIN_SIM: cannot understand `{setting}`"));
    }
}

/// Called once, when the library is initialised. Until then a fork does no harm.
pub(crate) fn watch() {
    extern "C" fn forked() {
        FORKED.store(true, SeqCst);
    }
    extern "C" fn has_forked() {
        if STALE_AFTER_FORK.load(SeqCst) && !FORKED.load(SeqCst) {
            state::lock().memory.leave_device_behind();
        }
    }
    // SAFETY: the hooks are functions of this library, which is never unloaded.
    unsafe {
        libc::pthread_atfork(None, Some(has_forked), Some(forked));
        libc::atexit(exiting);
    }
}

/// Refuses a call from a forked child or after the exit hook. Takes no lock.
pub(crate) fn check(symbol: &str) -> Result {
    if FORKED.load(SeqCst) {
        if ABORT_AFTER_FORK.load(SeqCst) {
            abort(&format!("{symbol} was called in a forked child"));
        }
        return Err(if is(Family::Hip) {
            Status::NoDevice
        } else {
            Status::NotInitialized
        });
    }
    if EXITED.load(SeqCst) {
        if ABORT_AFTER_EXIT.load(SeqCst) {
            abort(&format!(
                "{symbol} was called after the library's exit hook"
            ));
        }
        return Err(Status::Deinitialized);
    }
    Ok(())
}

extern "C" fn exiting() {
    if FORKED.load(SeqCst) {
        return;
    }
    EXITED.store(true, SeqCst);
    engine::stop();
    let mut state = state::lock();
    state.check_mappings();
    for violation in &state.violations {
        say(&format!("violation: {violation}"));
    }
    let left: Vec<_> = (control::live(&state).into_iter())
        .filter(|(_, count)| *count > 0)
        .map(|(name, count)| format!("{name} {count}"))
        .collect();
    if state.settings.report_leaks && !left.is_empty() {
        say(&format!("left at exit: {}", left.join(", ")));
    }
}

/// Writes a line to standard error without Rust's lock, which a fork may have left held.
pub(crate) fn say(text: &str) {
    let line = format!("{} simulator: {text}\n", profile().name);
    // SAFETY: the pointer and length are those of `line`.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

pub(crate) fn abort(reason: &str) -> ! {
    say(&format!("abort: {reason}"));
    std::process::abort()
}
