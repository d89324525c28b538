//! A pool's running counts. A thread's cache keeps changes of its own, which are folded in later.

use crate::base::Gauge;
use crate::base::Tag;

/// A count, and the highest that it has been. It is negative where frees are folded in first.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Level {
    now: i64,
    high: i64,
}

impl Level {
    #[inline]
    pub(super) fn change(&mut self, by: i64) {
        self.now += by;
        self.high = self.high.max(self.now);
    }

    pub(super) fn set(&mut self, to: i64) {
        self.change(to - self.now);
    }

    fn fold(&mut self, changes: &mut Self) {
        self.high = self.high.max(self.now + changes.high);
        self.now += changes.now;
        *changes = Self::default();
    }

    pub(super) fn reset_peak(&mut self) {
        self.high = self.now;
    }

    pub(super) fn gauge(self) -> Gauge {
        Gauge {
            current: self.now.max(0) as u64,
            peak: self.high.max(0) as u64,
        }
    }
}

/// What has been handed out and taken back.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    pub(super) requested: Level,
    /// `requested`, by the tag's index.
    pub(super) tags: Vec<Level>,
    /// The pinned bytes that live buffers occupy.
    pub(super) occupied: i64,
    pub(super) allocations: u64,
    pub(super) frees: u64,
}

impl Ledger {
    #[inline]
    pub(super) fn allocated(&mut self, requested: usize, occupied: usize, tag: Tag) {
        self.allocations += 1;
        self.change(requested as i64, occupied as i64, tag);
    }

    #[inline]
    pub(super) fn freed(&mut self, requested: usize, occupied: usize, tag: Tag) {
        self.frees += 1;
        self.change(-(requested as i64), -(occupied as i64), tag);
    }

    #[inline]
    fn change(&mut self, requested: i64, occupied: i64, tag: Tag) {
        self.requested.change(requested);
        self.occupied += occupied;
        match self.tags.get_mut(tag.index()) {
            Some(level) => level.change(requested),
            None => self.cover(tag.index() + 1)[tag.index()].change(requested),
        }
    }

    #[cold]
    fn cover(&mut self, tags: usize) -> &mut [Level] {
        self.tags
            .resize(self.tags.len().max(tags), Level::default());
        &mut self.tags
    }

    pub(super) fn fold(&mut self, changes: &mut Self) {
        if changes.allocations == 0 && changes.frees == 0 {
            return;
        }
        self.requested.fold(&mut changes.requested);
        for (ours, theirs) in self
            .cover(changes.tags.len())
            .iter_mut()
            .zip(&mut changes.tags)
        {
            ours.fold(theirs);
        }
        self.occupied += std::mem::take(&mut changes.occupied);
        self.allocations += std::mem::take(&mut changes.allocations);
        self.frees += std::mem::take(&mut changes.frees);
    }
}
