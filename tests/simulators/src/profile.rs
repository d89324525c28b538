//! What tells one vendor's library from another's.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use crate::call::Call;

/// The outcome of a simulated call.
pub type Result<T = ()> = std::result::Result<T, Status>;

/// A failure, before it is given a vendor's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the vendors' own")]
pub enum Status {
    InvalidValue,
    OutOfMemory,
    NotInitialized,
    Deinitialized,
    InsufficientDriver,
    NoDevice,
    InvalidDevice,
    InvalidContext,
    InvalidHandle,
    NotReady,
    IllegalAddress,
    AlreadyRegistered,
    NotRegistered,
    NotPermitted,
    NotSupported,
    CaptureUnsupported,
    CaptureInvalidated,
    CaptureIsolation,
    CaptureImplicit,
    CapturedEvent,
    Unknown,
    /// An injected number, whatever it means to the vendor.
    Code(i32),
}

/// Whose rules apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the vendors' own")]
pub enum Family {
    Cuda,
    Hip,
    Supa,
    SupaLegacy,
    Ascend,
    LevelZero,
    /// Any other runtime that is shaped like CUDA's.
    Runtime,
}

/// One vendor's library.
#[derive(Debug)]
pub struct Profile {
    /// Whose rules apply.
    pub family: Family,
    /// Its name in reports and settings.
    pub name: &'static str,
    /// The version that it reports unless told otherwise.
    pub version: i32,
    /// The name of status 0.
    pub success: &'static CStr,
    /// The number and name of each failure. One that is left out becomes `Unknown`.
    pub statuses: &'static [(Status, i32, &'static CStr)],
}

pub(crate) static INSTALLED: OnceLock<(&Profile, &[&Call])> = OnceLock::new();

fn installed() -> (&'static Profile, &'static [&'static Call]) {
    *INSTALLED.get().expect("the library's constructor has run")
}

pub(crate) fn profile() -> &'static Profile {
    installed().0
}

pub(crate) fn calls() -> &'static [&'static Call] {
    installed().1
}

pub(crate) fn is(family: Family) -> bool {
    profile().family == family
}

/// Whether read-only memory can be registered, with a flag that says so.
pub(crate) fn has_read_only() -> bool {
    is(Family::Cuda) || is(Family::LevelZero) || is(Family::Runtime)
}

impl Profile {
    pub(crate) fn code(&self, result: Result) -> i32 {
        let find = |wanted| self.statuses.iter().find(|entry| entry.0 == wanted);
        match result {
            Ok(()) => 0,
            Err(Status::Code(code)) => code,
            Err(status) => find(status).or(find(Status::Unknown)).map_or(-1, |e| e.1),
        }
    }

    /// The vendor's name for `code`, if it has one.
    pub fn name_of(&self, code: i32) -> Option<&'static CStr> {
        let failure = self.statuses.iter().find(|entry| entry.1 == code);
        (code == 0).then_some(self.success).or(failure.map(|e| e.2))
    }

    /// The name of `code` as a runtime API gives it, with `otherwise` for an unknown one.
    pub fn name_or(&self, code: i32, otherwise: &'static CStr) -> *const c_char {
        self.name_of(code).unwrap_or(otherwise).as_ptr()
    }
}

/// Fails with `status` unless `condition` holds.
pub fn require(condition: bool, status: Status) -> Result {
    if condition { Ok(()) } else { Err(status) }
}
