//! The library's one error type.

use std::fmt;

/// The result of a call to hostpin.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument makes no sense: a size that overflows, an unmapped address, a part out of bounds.
    InvalidInput,
    /// A setting, or a variable of the environment, is unknown or malformed.
    InvalidSetting,
    /// No driver has that name.
    UnknownDriver,
    /// The driver exists, but it or the device cannot be used.
    Unavailable,
    /// The driver or device lacks what the call needs.
    Unsupported,
    /// The budget for pinned memory has no room.
    OverBudget,
    /// `RLIMIT_MEMLOCK` has no room.
    MemlockLimit,
    /// The machine, the container, the address space or the device has no room.
    OutOfMemory,
    /// The range overlaps a registration that it cannot share.
    Overlap,
    /// Nothing is registered at that address.
    NotRegistered,
    /// Something else still uses the memory.
    InUse,
    /// The driver failed. [`Error::driver_error`] has what it said.
    Driver,
    /// A system call failed.
    Os,
    /// The caller's progress callback asked to stop.
    Cancelled,
    /// This process was forked from one that had opened a device.
    Forked,
    /// The process is exiting.
    Exiting,
}

/// What was tried, why it failed and, where there is one, the cure.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
    driver: Option<Box<accelerator_api::Error>>,
    shortfall: Option<Shortfall>,
}

/// How many bytes would have to be given back for a call that ran into a limit to succeed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shortfall {
    /// The limit and its use are known, as with the budget.
    Exactly(usize),
    /// A driver or the kernel refused this many bytes, and did not say how many it has left.
    AtMost(usize),
    /// One pool's own cap was reached, so only that pool's memory would help.
    InPool(usize),
}

impl Error {
    /// An error of `kind`, for code that builds on hostpin and fails in the same ways.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into().into(),
            driver: None,
            shortfall: None,
        }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The driver's own error, with the vendor's code, if one was the cause.
    pub fn driver_error(&self) -> Option<&accelerator_api::Error> {
        self.driver.as_deref()
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn os(call: impl fmt::Display, why: impl Into<std::io::Error>) -> Self {
        let why = why.into();
        let kind = match why.raw_os_error() {
            Some(libc::ENOMEM | libc::ENOSPC) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Os,
        };
        Self::new(kind, format!("{call}: {why}"))
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.kind = kind;
        self
    }

    /// Marks the error as one that giving memory back could cure.
    pub(crate) fn short_by(mut self, shortfall: Shortfall) -> Self {
        self.shortfall = Some(shortfall);
        self
    }

    pub(crate) fn shortfall(&self) -> Option<Shortfall> {
        self.shortfall
    }

    /// Puts what was being tried in front.
    pub(crate) fn context(mut self, tried: impl fmt::Display) -> Self {
        self.message = format!("{tried}: {}", self.message).into();
        self
    }

    /// Puts a detail or a cure behind.
    pub(crate) fn and(mut self, more: impl fmt::Display) -> Self {
        self.message = format!("{}; {more}", self.message).into();
        self
    }

    pub(crate) fn driver_kind(&self) -> Option<accelerator_api::ErrorKind> {
        self.driver_error().map(accelerator_api::Error::kind)
    }
}

impl From<accelerator_api::Error> for Error {
    fn from(error: accelerator_api::Error) -> Self {
        use accelerator_api::ErrorKind as Theirs;
        let kind = match error.kind() {
            Theirs::Absent | Theirs::Unavailable | Theirs::NoDevice => ErrorKind::Unavailable,
            Theirs::Unsupported => ErrorKind::Unsupported,
            Theirs::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Driver,
        };
        Self {
            kind,
            message: error.to_string().into(),
            driver: Some(Box::new(error)),
            shortfall: None,
        }
    }
}
