//! Makes room when a request runs into a limit.
//!
//! Only an error that states a shortfall gives memory back. Memory whose users have gone is
//! collected first. Then caches give up as much as is lacking, and their reserves last. If all that
//! they have would not be enough, they give up nothing.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use accelerator_api::Traits;
use parking_lot::Mutex;

use super::{budget, node};
use crate::base::os::background::TimeLimit;
use crate::base::{Error, ErrorKind, Result, Shortfall, Tag, format_size};
use crate::driver::{Device, opened_devices};
use crate::lifetime;

/// A higher layer that keeps pinned memory for later use.
pub(crate) trait Cache: Sync {
    /// How many bytes it could give up that are pinned through `device`, reserves included.
    fn idle_bytes(&self, device: &Device) -> usize;

    /// Gives up as little idle memory of `device` as makes `wanted` bytes, and says how much went.
    fn give_back(&self, device: &Device, wanted: usize, reserves: bool) -> usize;

    /// The bytes in use that it counts itself, and the budget does not know the tags of.
    fn bytes_by_tag(&self) -> Vec<(Tag, u64)> {
        Vec::new()
    }
}

static CACHES: Mutex<Vec<&'static dyn Cache>> = Mutex::new(Vec::new());

/// Lets `cache` be asked for memory. Each cache calls this once.
pub(crate) fn sign_up(cache: &'static dyn Cache) {
    CACHES.lock().push(cache);
}

/// Runs `attempt`, and again after making room if it ran into a limit.
pub(crate) fn retrying<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    attempt().or_else(|error| retry_after(error, TimeLimit::for_allocating(), attempt))
}

/// [`retrying`], for an attempt that has just failed with `error`.
pub(crate) fn retry_after<T>(
    error: Error,
    limit: TimeLimit,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut stalled = match error.shortfall() {
        // More than the whole budget cannot be what hostpin holds.
        Some(Shortfall::Exactly(bytes) | Shortfall::AtMost(bytes))
            if bytes as u64 <= budget::limit() =>
        {
            lifetime::collect(limit)
        }
        _ => return Err(error),
    };
    // An exact shortfall is cheap to ask for again, and collecting may have changed it.
    let exact = matches!(error.shortfall(), Some(Shortfall::Exactly(_)));
    let mut outcome = if exact { attempt() } else { Err(error) };
    // The last round is for room that another thread has taken meanwhile.
    for (round, reserves) in [false, true, true].into_iter().enumerate() {
        let Err(error) = &outcome else { break };
        if give_back(error, &stalled, reserves) || (round == 0 && !exact) {
            stalled = lifetime::collect(limit);
            outcome = attempt();
        }
    }
    outcome
}

/// Has the caches give up what `error` lacks, and says whether they gave anything.
fn give_back(error: &Error, stalled: &[&Device], reserves: bool) -> bool {
    let caches = CACHES.lock().clone();
    let mut devices = opened_devices();
    devices.retain(|device| {
        let would_wait = device.has(Traits::UNREGISTER_WAITS) && stalled.contains(device);
        !would_wait
            && (error.kind() != ErrorKind::MemlockLimit || device.has(Traits::MEMLOCK_APPLIES))
    });
    let sources =
        || (devices.iter()).flat_map(|device| caches.iter().map(move |cache| (cache, device)));
    let idle = || {
        sources()
            .map(|(cache, device)| cache.idle_bytes(device))
            .sum()
    };
    let wanted = match error.shortfall() {
        Some(Shortfall::Exactly(bytes)) if bytes <= idle() => bytes,
        Some(Shortfall::AtMost(bytes)) => bytes,
        _ => return false,
    };
    // Some vendors report a failure to pin as an invalid value, but so they do a bad range.
    let certain = error.driver_kind() != Some(accelerator_api::ErrorKind::InvalidValue);
    let mut given = 0;
    for reserves in [false, reserves && certain] {
        for (cache, device) in sources() {
            if given < wanted {
                given += cache.give_back(device, wanted - given, reserves);
            }
        }
    }
    given > 0
}

/// A pool calls this when a thread's cache has missed, and holds no lock. If the process has borrowed
/// what another now lacks, the caches give up as much of that as is idle.
#[inline]
pub(crate) fn before_a_miss() {
    if let Some(wanted) = budget::wanted_back() {
        give_back_borrowed(wanted);
    }
}

#[cold]
fn give_back_borrowed(mut wanted: usize) {
    let caches = CACHES.lock().clone();
    for device in opened_devices() {
        for cache in &caches {
            wanted = wanted.saturating_sub(cache.give_back(device, wanted, false));
        }
    }
}

/// A pool calls this once it has served a miss, and holds no lock.
#[inline]
pub(crate) fn after_a_miss() {
    if node::slabs_have_changed() {
        publish_tags();
    }
}

/// Brings the ledger up to date with the caches' tags, which no hit reports.
#[cold]
pub(crate) fn publish_tags() {
    node::publish_pooled_tags(cached_by_tag);
}

fn cached_by_tag() -> BTreeMap<Tag, u64> {
    let caches = CACHES.lock().clone();
    let mut tags = BTreeMap::new();
    for (tag, bytes) in caches.iter().flat_map(|cache| cache.bytes_by_tag()) {
        *tags.entry(tag).or_default() += bytes;
    }
    tags
}

/// The bytes in use under each tag, in the whole process.
pub(crate) fn bytes_by_tag() -> BTreeMap<String, u64> {
    let all = cached_by_tag().into_iter().chain(node::by_tag());
    let mut tags = BTreeMap::new();
    for (tag, bytes) in all.filter(|(_, bytes)| *bytes > 0) {
        *tags.entry(tag.name().to_owned()).or_default() += bytes;
    }
    tags
}

/// Adds who holds the memory to an error that says there is none left.
pub(crate) fn naming_holders(error: Error) -> Error {
    if !matches!(error.kind(), ErrorKind::OverBudget | ErrorKind::OutOfMemory) {
        return error;
    }
    let mut holders = Vec::from_iter(bytes_by_tag());
    holders.sort_by_key(|(_, bytes)| Reverse(*bytes));
    let describe = |(tag, bytes): &(String, u64)| format!("{tag} {}", format_size(*bytes));
    match Vec::from_iter(holders.iter().take(3).map(describe)).join(", ") {
        none if none.is_empty() => error,
        list => error.and(format_args!("the largest holders: {list}")),
    }
}
