//! What a piece of host memory can be.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::base::Error;

/// Whether memory is pinned, and by whom. It is never reported better than it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PinState {
    /// The device's driver knows the pages, so copies are asynchronous and at full speed.
    Registered,
    /// Resident through `mlock` alone, which is what a machine with no accelerator offers.
    Locked,
    /// Someone else registered it. hostpin neither charges nor unregisters it, and it may vanish.
    Foreign,
    /// Not pinned.
    Pageable(Reason),
}

impl PinState {
    /// Whether it is anything but pageable.
    pub fn is_pinned(self) -> bool {
        !matches!(self, Self::Pageable(_))
    }

    /// `registered`, `locked`, `foreign` or `pageable`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Registered => "registered",
            Self::Locked => "locked",
            Self::Foreign => "foreign",
            Self::Pageable(_) => "pageable",
        }
    }
}

impl fmt::Display for PinState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Why memory is pageable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reason {
    /// The budget had no room.
    Budget,
    /// `RLIMIT_MEMLOCK` had no room.
    Memlock,
    /// The driver refused.
    Driver,
    /// Pinning was not asked for.
    Policy,
    /// It has no bytes.
    Empty,
    /// It is managed memory, which the vendor moves as it sees fit.
    Managed,
    /// This process is a forked child, and only its parent's pages are pinned.
    Forked,
    /// It is a region of which only a part is pinned: so far, or as was asked.
    Partial,
}

impl Reason {
    /// The reason as one lower-case word.
    pub fn name(self) -> &'static str {
        match self {
            Self::Budget => "budget",
            Self::Memlock => "memlock",
            Self::Driver => "driver",
            Self::Policy => "policy",
            Self::Empty => "empty",
            Self::Managed => "managed",
            Self::Forked => "forked",
            Self::Partial => "partial",
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How a device reaches a piece of host memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum MemoryKind {
    /// By copies.
    Pinned,
    /// By copies, and in place through a device address, which may differ from the host's.
    HostMapped,
    /// Through the vendor's unified memory, which migrates on demand.
    Managed,
}

impl MemoryKind {
    /// `pinned`, `host-mapped` or `managed`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pinned => "pinned",
            Self::HostMapped => "host-mapped",
            Self::Managed => "managed",
        }
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for MemoryKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let wanted = text.trim().to_ascii_lowercase().replace('_', "-");
        let known = [Self::Pinned, Self::HostMapped, Self::Managed];
        known
            .into_iter()
            .find(|kind| kind.name() == wanted)
            .ok_or_else(|| {
                Error::invalid(format!(
                    "{text:?} is no kind of memory; use pinned, host-mapped or managed"
                ))
            })
    }
}
