//! A hostpin driver for a runtime that is shaped like CUDA's, as a table of names and numbers.
//!
//! ```
//! use accelerator_runtime::Table;
//!
//! const ACME: Table = {
//!     let mut table = Table::new("acme", "HOSTPIN_ACME_LIBRARY", &["libacmert.so.1"]);
//!     table.folders = &["/opt/acme/lib"];
//!     table.renamed = &[("HostAlloc", "acmeMallocHost")];
//!     table.flags.mapped = 1;
//!     table.flags.portable = 2;
//!     table.adjust = |info| info.max_registration = Some(64 << 30);
//!     table
//! };
//!
//! // SAFETY: Acme's functions take and do what CUDA's do.
//! accelerator_runtime::export_runtime!(acme, unsafe { ACME });
//! # fn main() {}
//! ```
//!
//! The driver calls these functions of CUDA's runtime API, under the table's prefix. A library
//! that lacks a required one is refused, and one that lacks another loses what it is for.
//!
//! | Functions | For |
//! |---|---|
//! | `GetDeviceCount`, `GetDevice`, `SetDevice`, `HostRegister`, `HostUnregister` | Required |
//! | `GetErrorName`, `GetLastError`, `PeekAtLastError` | Required, unless they are renamed to nothing |
//! | `DriverGetVersion`, `DeviceGetPCIBusId` | The version and the PCI address |
//! | `HostGetDevicePointer` | Device pointers |
//! | `HostAlloc`, `FreeHost` | The vendor's pinned allocator |
//! | `Malloc`, `Free` | Device memory |
//! | `StreamCreateWithFlags`, `StreamDestroy`, `StreamSynchronize` | Streams |
//! | `EventCreateWithFlags`, `EventDestroy`, `EventRecord`, `EventQuery`, `StreamWaitEvent` | Events |
//! | `EventSynchronize` | Waiting without polling |
//! | `MemcpyAsync` | Copies |
//! | `StreamIsCapturing`, `ThreadExchangeStreamCaptureMode` | Working beside a graph capture |
//!
//! [`Table`], [`Flags`] and [`export_runtime!`] are the whole public API. The other macros and the
//! hidden items serve hostpin's built-in drivers, which require this crate's exact version.

mod driver;
mod function;
mod lock;
#[doc(hidden)]
pub mod numbers;
mod poll;
mod search;
mod status;
mod table;
mod tabled;
mod thread;
mod vendor;

pub use table::{Flags, Table};
#[doc(hidden)]
pub use {
    accelerator_api::export_driver,
    driver::Runtime,
    function::{Declaration, Event, Function, Status, Stream, Symbols, static_text},
    search::Search,
    tabled::{Described, Tabled},
    thread::ThreadCalls,
    vendor::{Calls, Device, Vendor},
};

/// Exports the driver that a constant [`Table`] describes, as
/// [`export_driver!`](accelerator_api::export_driver) exports any other.
///
/// # Safety
///
/// The library that the table finds is safe to load. Each of the [functions](crate) that it has
/// takes the arguments of CUDA's, returns 0 for success, and does what CUDA's does with the table's
/// numbers.
#[macro_export]
macro_rules! export_runtime {
    ($name:ident, unsafe { $table:expr }) => {
        struct ExportedTable;

        // SAFETY: the macro's caller wrote `unsafe`, and vouches for the table.
        unsafe impl $crate::Described for ExportedTable {
            const TABLE: $crate::Table = $table;
        }

        $crate::export_driver!($name, $crate::Runtime<$crate::Tabled<ExportedTable>>);
    };
}
