//! What a copy needs to know of its host's end.

use super::registry::Entry;
use crate::lifetime::Record;

#[derive(Debug, Clone, Copy)]
pub struct HostSpan<'a> {
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) writable: bool,
    pub(crate) route: Route<'a>,
    /// The copy's transfer owns this record's handle, so the record needs no fence.
    pub(crate) owned: Option<&'a Record>,
}

impl HostSpan<'_> {
    /// The memory of `elements`, which is not known to be pinned.
    pub(crate) fn staged<T>(elements: *const [T], writable: bool) -> Self {
        Self {
            start: elements.cast::<T>().expose_provenance(),
            len: elements.len() * size_of::<T>(),
            writable,
            route: Route::Staged,
            owned: None,
        }
    }
}

/// How bytes get to the driver.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Route<'a> {
    /// As they are, cut at this entry's borders.
    Pinned(&'a Entry),
    /// As they are: someone else pinned them, or nothing is to be pinned on their behalf.
    Direct,
    /// As they are where a registration lies under them, and elsewhere through a ring.
    ByPart,
    /// Through a ring of pinned buffers.
    Staged,
}
