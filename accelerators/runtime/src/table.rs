//! The names and numbers that describe a runtime shaped like CUDA's.

use accelerator_api::{DEFAULT_PRIORITY, DeviceInfo, ErrorKind};

use crate::numbers;

/// One vendor's runtime, as far as it differs from CUDA's.
///
/// Start from [`Table::new`], set the fields that differ, and pass the table to
/// [`export_runtime!`](crate::export_runtime). The [crate's page](crate) lists the functions.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Table {
    /// The runtime's name in reports. By default it is the prefix.
    pub name: &'static str,
    /// What the vendor's functions have in place of `cuda`.
    pub prefix: &'static str,
    /// The environment variable that names the library's file, such as `HOSTPIN_ACME_LIBRARY`. If
    /// it is set, nothing else is tried. The value `none` turns the driver off.
    pub variable: &'static str,
    /// The library's file names, best first. One that the process has already loaded is preferred,
    /// and then one on the system's library path.
    pub sonames: &'static [&'static str],
    /// Folders to try next: an environment variable, and a folder under its value.
    pub homes: &'static [(&'static str, &'static str)],
    /// Folders to try last.
    pub folders: &'static [&'static str],
    /// The driver's [priority](accelerator_api::Driver::PRIORITY).
    pub priority: i32,
    /// Functions with other names: CUDA's name without its prefix, and the vendor's whole symbol.
    /// An empty symbol means that the function is never called. A name that the
    /// [crate's page](crate) does not list keeps the driver from loading.
    pub renamed: &'static [(&'static str, &'static str)],
    /// The vendor's flags.
    pub flags: Flags,
    /// The copy kind from the host to the device.
    pub upload: u32,
    /// The copy kind from the device to the host.
    pub download: u32,
    /// What statuses mean. One that is not listed is judged by the name that the library gives it,
    /// which works for names that end as CUDA's do.
    pub statuses: &'static [(i32, ErrorKind)],
    /// The status of an event that has not finished, unless its name ends in `ErrorNotReady`.
    pub not_ready: Option<i32>,
    /// Corrects the facts about a device, such as its alignment or its traits. It can take
    /// capabilities away, but cannot add any.
    pub adjust: fn(&mut DeviceInfo),
    /// Whether a copy takes its stream before its kind, as in SUPA's SDK 1.x.
    #[doc(hidden)]
    pub stream_before_kind: bool,
}

impl Table {
    /// A runtime that has CUDA's names after `prefix`, and CUDA's numbers.
    ///
    /// Only the read-only flag starts as 0, because HIP gives CUDA's value another meaning.
    pub const fn new(
        prefix: &'static str,
        variable: &'static str,
        sonames: &'static [&'static str],
    ) -> Self {
        Self {
            name: prefix,
            prefix,
            variable,
            sonames,
            homes: &[],
            folders: &[],
            priority: DEFAULT_PRIORITY,
            renamed: &[],
            flags: Flags::USUAL,
            upload: 1,
            download: 2,
            statuses: &[],
            not_ready: None,
            adjust: |_| {},
            stream_before_kind: false,
        }
    }
}

/// The values of a vendor's flags. A flag that the vendor lacks, or whose value is unknown, is 0.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Flags {
    /// Pinned memory serves every device. Without it, a registration serves one.
    pub portable: u32,
    /// Kernels can address pinned memory.
    pub mapped: u32,
    /// Registered pages need not be writable. Without it, such pages are not registered.
    pub read_only: u32,
    /// A stream does not wait for the default stream.
    pub non_blocking: u32,
    /// A thread that waits for an event sleeps. Without it, waits poll.
    pub blocking_sync: u32,
    /// An event records no time.
    pub disable_timing: u32,
}

impl Flags {
    /// No flag is ever passed.
    pub const NONE: Self = Self {
        portable: 0,
        mapped: 0,
        read_only: 0,
        non_blocking: 0,
        blocking_sync: 0,
        disable_timing: 0,
    };

    /// The flags that CUDA and HIP agree on, which are all but `read_only`.
    pub const USUAL: Self = Self {
        portable: numbers::PORTABLE,
        mapped: numbers::MAPPED,
        read_only: 0,
        non_blocking: numbers::STREAM_NON_BLOCKING,
        blocking_sync: numbers::EVENT_BLOCKING_SYNC,
        disable_timing: numbers::EVENT_NO_TIMING,
    };
}
