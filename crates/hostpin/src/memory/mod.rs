//! Host memory that lives outside the pools: the caller's own, regions, and unified memory.
//!
//! Each type here is a handle to one record, and adds only the rules for touching its bytes. A
//! `Registered` vector has one owner, so it lends slices. A `Region` lends them only while nobody
//! else can write to it. `Unified` memory is reached through views, of which the host's excludes the
//! devices'. The raw pair has no handle at all: its record keeps one until the caller unregisters.
//!
//! None of these types releases memory. Dropping or closing one gives up its hold, and the record
//! does the rest.

mod backing;
mod bytes;
mod growth;
mod managed;
mod named;
mod raw;
mod region;
mod registered;
mod unified;
mod views;

pub use backing::Backing;
pub use named::unlink_shared;
pub use region::Region;
pub use registered::{Owner, Registered};
pub use unified::Unified;
pub use views::{DeviceView, HostView};
