//! Memory that was not pinned: whether the policy allows that, the one warning, and the counts.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::Serialize;

use crate::base::Gauge;
use crate::base::os::size;
use crate::base::process;
use crate::base::{Error, ErrorKind, Policy, Reason, Result, Tag, config};
use crate::pin::node::{self, Item, Kind, Request};
use crate::pin::pressure;

/// Memory that is pageable for one reason.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize)]
#[non_exhaustive]
pub struct PageableStats {
    /// How much.
    pub bytes: Gauge,
    /// How many times it has happened.
    pub count: u64,
}

struct Counts {
    by_reason: BTreeMap<Reason, PageableStats>,
    warned: Vec<Reason>,
}

static COUNTS: Mutex<Counts> = Mutex::new(Counts {
    by_reason: BTreeMap::new(),
    warned: Vec::new(),
});

/// Why some memory is to be pageable.
#[derive(Debug, Clone)]
pub(crate) struct PageableCause {
    pub(crate) reason: Reason,
    pub(crate) error: Option<Error>,
}

impl PageableCause {
    pub(crate) const POLICY: Self = Self::without_error(Reason::Policy);

    pub(crate) const fn without_error(reason: Reason) -> Self {
        Self {
            reason,
            error: None,
        }
    }

    /// Decides what a failure to pin `len` bytes leads to. Bad input is an error under any policy.
    pub(crate) fn after(error: Error, len: usize, policy: Policy) -> Result<Self> {
        let reason = reason_for(&error);
        let error = error.context(format_args!("cannot pin {}", size(len)));
        match (reason, policy) {
            (Some(reason), Policy::Prefer) => Ok(Self {
                reason,
                error: Some(error),
            }),
            (Some(_), _) => Err(pressure::naming_holders(error)
                .and("the policy pin:prefer would use pageable memory instead")),
            (None, _) => Err(pressure::naming_holders(error)),
        }
    }

    /// The cause for memory that is in use already, and so stays pageable under any policy.
    pub(crate) fn despite_the_policy(error: Error) -> Self {
        Self {
            reason: reason_for(&error).unwrap_or(Reason::Partial),
            error: Some(error),
        }
    }
}

/// Why memory is pageable after `error`, if that is a failure to pin.
fn reason_for(error: &Error) -> Option<Reason> {
    match error.kind() {
        ErrorKind::OverBudget => Some(Reason::Budget),
        ErrorKind::MemlockLimit => Some(Reason::Memlock),
        ErrorKind::Unsupported | ErrorKind::Driver => Some(Reason::Driver),
        ErrorKind::OutOfMemory if error.driver_error().is_some() => Some(Reason::Driver),
        _ => None,
    }
}

/// Pageable bytes that are counted until this drops.
#[derive(Debug)]
pub(crate) struct Pageable {
    reason: Reason,
    bytes: u64,
    _item: Item,
}

impl Pageable {
    /// The `tag` is `None` in a pool, which counts its own tags.
    pub(crate) fn count(cause: &PageableCause, len: usize, tag: Option<Tag>) -> Self {
        let bytes = len as u64;
        let config = config::current().unwrap_or_default();
        let request = Request {
            config: &config,
            kind: Kind::Pageable,
            bytes,
            tag,
            at: None,
            driver: None,
        };
        let item = node::record(request);
        node::warn_once();
        let mut counts = COUNTS.lock();
        let stats = counts.by_reason.entry(cause.reason).or_default();
        stats.bytes.add(bytes);
        stats.count += 1;
        if let Some(error) = &cause.error
            && !counts.warned.contains(&cause.reason)
        {
            counts.warned.push(cause.reason);
            drop(counts);
            let error = pressure::naming_holders(error.clone());
            log::warn!("{error}. Using pageable memory, which copies more slowly");
        }
        Self {
            reason: cause.reason,
            bytes,
            _item: item,
        }
    }
}

impl Drop for Pageable {
    fn drop(&mut self) {
        if process::is_forked() {
            return;
        }
        let mut counts = COUNTS.lock();
        counts
            .by_reason
            .entry(self.reason)
            .or_default()
            .bytes
            .current -= self.bytes;
    }
}

pub(crate) fn by_reason() -> BTreeMap<Reason, PageableStats> {
    COUNTS.lock().by_reason.clone()
}

pub(crate) fn reset_peaks() {
    COUNTS
        .lock()
        .by_reason
        .values_mut()
        .for_each(|stats| stats.bytes.reset_peak());
}
