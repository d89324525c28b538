//! Pinned host memory for any accelerator.
//!
//! ```
//! # fn main() -> hostpin::Result<()> {
//! let gpu = hostpin::Accelerator::auto()?;
//! let mut batch = gpu.alloc::<f32>(1 << 16)?; // pooled and pinned
//! batch.fill(1.0);
//! let on_device = gpu.alloc_device::<f32>(batch.len())?;
//! let copy = gpu.stream()?.upload(batch, on_device)?; // owns both until it ends
//! let (batch, on_device) = copy.wait()?;
//! # assert_eq!(batch.len(), on_device.len());
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Choose a device | [`Accelerator::auto`], [`Accelerator::open`] |
//! | Get short-lived pinned buffers | [`Accelerator::alloc`], [`Pool`] |
//! | Pin memory that you own | [`Accelerator::register`], [`Accelerator::register_host_memory`] |
//! | Pin a large, shared or file-backed range | [`Accelerator::region`] |
//! | Let kernels read host memory in place | [`Accelerator::alloc_unified`] |
//! | Copy | [`Stream`] |
//! | Work with a framework's streams and memory | [`Accelerator::borrow_stream`], [`Accelerator::borrow_device`], [`Buffer::keep_until`] |
//! | See and limit what is pinned | [`stats()`], [`node_stats`], [`trim`], [`Config`] |
//!
//! Safe code cannot cause a use after free, or see a slice change under a copy. A [`Transfer`] owns
//! its buffers, and a call that fails gives them back in a [`Failed`]. A [`Region`] that downloads
//! share is like memory that another process writes: it lends no slice, and copies that use the
//! same bytes at once leave a mixture of them.

mod base;
#[doc(hidden)]
pub mod bindings;
pub mod doctor;
mod driver;
#[cfg(loom)]
#[cfg(test)]
#[path = "../tests/loom/interleavings.rs"]
mod interleavings;
mod lifetime;
mod memory;
#[cfg(doctest)]
mod misuse;
pub mod offload;
mod pin;
mod pool;
mod stats;
mod transfer;
mod trim;

pub use accelerator_api::{Advice, Capabilities, DeviceInfo, Location, Traits};
pub use base::config::{config, configure};
pub use base::{
    Config, Error, ErrorKind, Failed, Gauge, MemoryKind, Numa, Percent, PinState, Policy, Reason,
    Result, Tag, format_size, parse_size,
};
pub use bytemuck::Pod;
pub use driver::{Accelerator, DriverInfo, DriverSource, add_driver, drivers};
pub use lifetime::Fence;
pub use memory::{
    Backing, DeviceView, HostView, Owner, Region, Registered, Unified, unlink_shared,
};
pub use pin::{
    AddressInfo, BudgetStats, Chunk, DriverStats, NodeStats, PageableStats, PinOptions,
    ProcessStats, Progress,
};
pub use pool::{AllocOptions, Buffer, Pool, PoolOptions, PoolStats};
pub use stats::{Stats, node_stats, reset_peaks, stats};
pub use transfer::{
    BorrowedDevice, BorrowedHost, DeviceBuffer, DeviceMemory, DeviceSpan, Event, HostMemory, Part,
    Stream, StreamFence, Transfer, release_captured,
};
pub use trim::trim;
