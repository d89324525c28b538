//! The rules for registering, which give every vendor the same behaviour:
//!
//! - A range inside a registration shares it, by count. A partial overlap is an error.
//! - The driver never sees an overlap, and gets back only the ranges that it was given.
//!
//! Registrations are found through the address index. A range that is being registered or released
//! is busy, and only callers that want the same bytes wait for it.

mod claim;
mod entry;
pub(crate) mod plan;
mod segment;

use accelerator_api::{HostRange, RegisterFlags};
pub(crate) use claim::Claim;
pub(crate) use entry::{Entry, Steps};
pub use segment::DriverStats;
pub(crate) use segment::{Segment, is_foreign, reset_peak, stats};

use crate::base::sync::{LazyLock, Mutex};
use crate::base::{Error, ErrorKind, Result};
use crate::driver::Device;
use crate::lifetime::{Hold, index};

/// Makes looking a range up and claiming it one step.
static TURN: LazyLock<Mutex<()>> = LazyLock::new(Mutex::default);

/// The outcome of looking a range up.
pub(crate) enum Found<'a> {
    /// This is a hold on the record whose registration covers the range.
    Shared(Hold),
    Free(Claim<'a>),
}

/// Finds the registration that covers `record`'s range, or claims the range for a new one.
pub(crate) fn find(record: &Hold, range: HostRange, flags: RegisterFlags) -> Result<Found<'_>> {
    loop {
        let turn = TURN.lock();
        let mut others = index::overlapping(record.range()).into_iter();
        // A record gets its entry before it settles, so the order of these questions matters.
        let Some(other) = others.rfind(|it| {
            it.device.shares_driver(record.device) && (!it.is_settled() || Entry::of(it).is_some())
        }) else {
            return Ok(Found::Free(Claim::new(record, range, flags)));
        };
        drop(turn);
        if claim::is_this_threads(&other) {
            let message = format!("{range} overlaps {other:?}, which this thread is registering");
            return Err(Error::new(ErrorKind::InUse, message));
        }
        if let Some(hold) = other.wait_and_hold()
            && let Some(entry) = Entry::of(&other)
        {
            check_sharable(entry, record.device, range, flags)?;
            return Ok(Found::Shared(hold));
        }
    }
}

impl<'a> Found<'a> {
    /// The claim, for memory that was mapped a moment ago and so can have no honest registration.
    pub(crate) fn exclusive(self) -> Result<Claim<'a>> {
        match self {
            Self::Free(claim) => Ok(claim),
            Self::Shared(other) => Err(Error::new(
                ErrorKind::Overlap,
                format!(
                    "new memory lies in {:?}, which was unmapped while it was registered",
                    **other
                ),
            )),
        }
    }
}

/// Fails unless `entry` can stand in for a registration of `range` for `device`.
pub(super) fn check_sharable(
    entry: &Entry,
    device: &Device,
    range: HostRange,
    flags: RegisterFlags,
) -> Result<()> {
    if range.start() < entry.range.start() || range.end() > entry.range.end() {
        let message = format!(
            "{range} partly overlaps {}, which is already registered",
            entry.range
        );
        return Err(Error::new(ErrorKind::Overlap, message));
    }
    if entry.is_broken() {
        return Err(half_released(entry.range));
    }
    if !entry.covers(range) {
        let message = format!("{range} lies in a region that has not pinned all of it");
        return Err(Error::new(ErrorKind::Overlap, message));
    }
    check_compatible(range, device, flags, entry.range, entry.device, entry.flags)
}

/// Whether a registration that exists can stand in for one that is wanted.
fn check_compatible(
    wanted: HostRange,
    for_device: &Device,
    with_flags: RegisterFlags,
    existing: HostRange,
    its_device: &Device,
    its_flags: RegisterFlags,
) -> Result<()> {
    let how = if !its_device.serves(for_device) {
        format!("for {its_device} alone")
    } else if (with_flags - its_flags).contains(RegisterFlags::MAPPED) {
        "without being mapped".to_owned()
    } else if (its_flags - with_flags).contains(RegisterFlags::READ_ONLY) {
        "as read-only".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::Overlap,
        format!("{wanted} overlaps {existing}, which is registered {how}"),
    ))
}

fn half_released(range: HostRange) -> Error {
    Error::new(
        ErrorKind::InUse,
        format!("{range} is partly unregistered after a failure; unregister it again"),
    )
}
