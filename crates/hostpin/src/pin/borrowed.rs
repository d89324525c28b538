//! Finds what lies at a bare address, for a copy, and holds it.

use std::ops::Range;
use std::sync::Arc;

use accelerator_api::{HostRange, RegisterFlags};

use super::registry::{self, Entry};
use super::{HostSpan, Route};
use crate::driver::Device;
use crate::lifetime::{Hold, Kind, Record, index};

/// Keeps the buffers and regions around a range from being reused or freed.
#[derive(Debug, Default)]
pub(crate) struct Borrowed {
    start: usize,
    len: usize,
    read_only: bool,
    /// This record's registration covers the range and suits the device.
    registered: Option<Arc<Record>>,
    /// Some registration of ours lies under the range.
    partly_registered: bool,
    foreign: bool,
    _holds: Vec<Hold>,
}

impl Borrowed {
    pub(crate) fn new(device: &'static Device, range: HostRange) -> Self {
        let (start, end) = (range.start(), range.end());
        let mut found = index::overlapping(start..end);
        // A hold would put off the raw pair's unregistering past the caller's `munmap`.
        let around = |theirs: Range<usize>| theirs.start <= start && end <= theirs.end;
        let holdable = found.iter().filter(|it| it.kind != Kind::Raw);
        let mut holds: Vec<_> = holdable.filter_map(|it| it.hold_if(around)).collect();

        let mut regions = holds
            .iter()
            .filter(|it| matches!(it.kind, Kind::Own | Kind::Lent))
            .peekable();
        let read_only = regions.peek().is_some() && !regions.any(|it| it.is_writable());

        found.retain(|it| {
            it.device.shares_driver(device) && (!it.is_settled() || Entry::of(it).is_some())
        });
        let suits = |entry| {
            registry::check_sharable(entry, device, range, RegisterFlags::READ_ONLY).is_ok()
        };
        let stays = |record: &Arc<Record>| match record.kind {
            Kind::Raw => record.is_settled(),
            _ => holds.iter().any(|hold| Arc::ptr_eq(hold, record)),
        };
        let registered = found
            .iter()
            .find(|it| Entry::of(it).is_some_and(suits) && stays(it))
            .cloned();
        // What is ours but does not suit is staged, which suits any memory.
        let foreign = found.is_empty()
            && [start, end - 1]
                .iter()
                .all(|at| registry::is_foreign(device, *at));

        // Holding a slab does not keep its blocks. One that has no record to hold looks for this
        // record when it is freed.
        if let Some(slab) = holds.extract_if(.., |it| it.kind == Kind::Slab).last()
            && !holds
                .iter()
                .any(|it| matches!(it.kind, Kind::Block | Kind::Use))
        {
            let part = Hold::new(Kind::Use, device, start..end, Box::new(()));
            part.share(slab);
            part.open(range.len(), true);
            holds.push(part);
        }
        Self {
            start,
            len: range.len(),
            read_only,
            registered,
            partly_registered: !found.is_empty(),
            foreign,
            _holds: holds,
        }
    }

    pub(crate) fn span(&self) -> HostSpan<'_> {
        let entry = self.registered.as_deref().and_then(Entry::of);
        let unknown = match (self.foreign, self.partly_registered) {
            (true, _) => Route::Direct,
            (_, true) => Route::ByPart,
            _ => Route::Staged,
        };
        HostSpan {
            start: self.start,
            len: self.len,
            writable: !self.read_only
                && entry.is_none_or(|it| !it.flags.contains(RegisterFlags::READ_ONLY)),
            route: entry.map_or(unknown, Route::Pinned),
            owned: None,
        }
    }
}
