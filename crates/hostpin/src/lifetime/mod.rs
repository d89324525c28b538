//! Who holds a piece of host memory, and the one path that releases it.
//!
//! Every piece of memory has a `Record`: a region, a registration, a pool's slab, or a pool's block
//! once it has a second holder. The record owns the memory, its registration and its part of the
//! budget. Whoever needs the memory has a `Hold` on the record. That may be the user's handle, a
//! range that shares the registration, a copy that is being queued, or the list of fences. Work
//! that goes on after a call has returned leaves a fence with the record, in its `fencing`.
//!
//! When the last hold goes, `release` runs the only path by which memory leaves. It waits for the
//! fences, unregisters, drops the owner and refunds the budget, in that order. A step that would
//! block passes the hold to the device's background thread. A step that fails passes it to a list,
//! from which a trim tries again. So the memory always has a holder until it is really gone.
//!
//! `index` finds the records around an address, nested ones too. It is the only table of host
//! addresses: the registry, the raw pair and the bindings all ask it.
//!
//! Fences, owners' destructors and the logger are users' code. They never run under a lock, and may
//! call back into hostpin. Nothing polls in the background: fences are checked when memory is wanted.

pub(crate) mod fence;
mod fencing;
pub(crate) mod index;
mod record;
mod release;
mod waitlist;

pub use fence::Fence;
pub(crate) use fencing::LastFence;
pub(crate) use record::{Hold, Kind, Owned, Record, Registration};
pub(crate) use release::{collect, stuck_bytes};
pub(crate) use waitlist::Waitlist;
