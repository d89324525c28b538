//! Fences, and the memory that waits for them.

pub(crate) mod fence;
mod waitlist;

pub use fence::Fence;
