//! Pins a range within the budget, or leaves it pageable as the policy says.
//!
//! A `Job` takes one range through the steps. The `registry` says whether a registration already
//! covers it. If none does, the `budget` and the machine's `headroom` must agree before any page
//! is touched. The pages are then faulted in on several threads, and only then does the driver see
//! them, in the pieces that it can take. A step that runs into a limit asks `pressure` to make room.
//! Memory that is pinned in the background, in parts or as it grows goes `stepwise`, job by job.
//! Both the budget and the headroom count the machine's other processes, through the `node`'s ledger.
//!
//! All that a job gains, it gives to the range's record: the registration, or a hold on the one that
//! it shares, and the charge to the budget. Nothing in this layer releases memory. `Pinned` is the
//! user's hold on such a record, and `Borrowed` holds whatever lies at a bare address.

mod borrowed;
pub(crate) mod budget;
pub(crate) mod fork;
mod fresh;
pub(crate) mod headroom;
mod job;
pub(crate) mod node;
pub(crate) mod node_stats;
mod options;
pub(crate) mod pageable;
mod pinned;
pub(crate) mod pressure;
mod query;
pub(crate) mod registry;
pub(crate) mod share;
mod span;
mod stepwise;

pub(crate) use borrowed::Borrowed;
pub use budget::BudgetStats;
pub(crate) use fresh::Fresh;
pub(crate) use job::{Job, Source};
pub use node_stats::{NodeStats, ProcessStats};
pub use options::{PinOptions, Progress};
pub use pageable::PageableStats;
pub use pinned::Chunk;
pub(crate) use pinned::{Pin, Pinned};
pub use query::AddressInfo;
pub use registry::DriverStats;
pub(crate) use span::{HostSpan, Route};
pub(crate) use stepwise::{Pages, Stepwise};
