//! Streams, events and copies.
//!
//! From the moment that a copy is given to the driver until its end is confirmed, something that we
//! hold keeps both of its ends alive and out of safe code's reach.
//!
//! `submit` checks a copy, cuts it at the borders of the driver's registrations, and queues it.
//! Memory that is not pinned goes through `staging`. The copy's end is then marked by a
//! `StreamFence`, which cannot fail to exist: if the driver gives no event, it stands for the doubt.
//! A `Transfer` owns the two ends until that fence has passed. Any other record under the host's
//! range, such as a region nested in the one that is copied, is given the fence instead.
//!
//! A transfer that is dropped leaves its ends with the list of fences. One that is awaited is woken
//! by one of the few threads in `waiters`.

mod device;
mod event;
mod host;
mod marker;
mod parts;
mod pending;
mod prefetch;
mod staging;
mod stream;
mod submit;
mod waiters;

pub use device::{BorrowedDevice, DeviceBuffer, DeviceMemory, DeviceSpan};
pub use event::Event;
pub(crate) use event::destroy_spare_events;
pub use host::{BorrowedHost, HostMemory};
pub use marker::{StreamFence, release_captured};
pub use parts::Part;
pub use pending::Transfer;
pub(crate) use staging::drop_idle_rings;
pub use stream::Stream;
