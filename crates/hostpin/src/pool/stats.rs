//! A pool's figures.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Shared;
use super::ledger::Level;
use super::state::Leaving;
use crate::base::{Gauge, Tag};

/// One pool's figures.
///
/// Current values are exact when no other thread is using the pool, and so is the peak of `held`
/// at all times. With one thread the peaks of `requested` and `tags` are exact too. Otherwise a
/// peak may be off by what thread caches hold: for each thread, 1 MiB and four larger blocks.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize)]
#[non_exhaustive]
pub struct PoolStats {
    /// The pool's name: `default`, or the one that it was given.
    pub name: String,
    /// The device that it pins through, as `NAME:NUMBER`.
    pub device: String,
    /// What live buffers asked for.
    pub requested: Gauge,
    /// All that the pool has mapped, pinned or pageable.
    pub held: Gauge,
    /// Pinned, and free to be handed out.
    pub idle: Gauge,
    /// Dropped, but still in use by copies or registrations.
    pub awaiting_fences: Gauge,
    /// The part of `held` that is pageable.
    pub pageable: Gauge,
    /// Buffers handed out.
    pub allocations: u64,
    /// Buffers dropped.
    pub frees: u64,
    /// Slabs pinned, or taken back while they waited to be unregistered.
    pub slabs_pinned: u64,
    /// Slabs given up.
    pub slabs_released: u64,
    /// `requested`, by tag.
    pub tags: BTreeMap<String, Gauge>,
}

impl Shared {
    pub(crate) fn stats(&self) -> PoolStats {
        let mut state = self.state.lock();
        state.drain_all(&[], &mut Leaving::default());
        let (mapped, ledger) = (*self.mapped.lock(), &state.ledger);
        let tags = ledger
            .tags
            .iter()
            .enumerate()
            .map(|(index, level)| (Tag::from_index(index), level.gauge()));
        PoolStats {
            name: self
                .options
                .name
                .clone()
                .unwrap_or_else(|| "unnamed".to_owned()),
            device: self.device.to_string(),
            requested: ledger.requested.gauge(),
            held: mapped.all,
            idle: state.idle.gauge(),
            awaiting_fences: state.awaiting.gauge(),
            pageable: mapped.pageable,
            allocations: ledger.allocations,
            frees: ledger.frees,
            slabs_pinned: state.slabs_pinned,
            slabs_released: state.slabs_released,
            tags: tags
                .filter(|(_, gauge)| gauge.peak > 0)
                .map(|(tag, gauge)| (tag.name().to_owned(), gauge))
                .collect(),
        }
    }

    pub(crate) fn reset_peaks(&self) {
        let state = &mut *self.state.lock();
        state.drain_all(&[], &mut Leaving::default());
        let levels = [
            &mut state.ledger.requested,
            &mut state.idle,
            &mut state.awaiting,
        ];
        levels
            .into_iter()
            .chain(&mut state.ledger.tags)
            .for_each(Level::reset_peak);
        let mut mapped = self.mapped.lock();
        mapped.all.reset_peak();
        mapped.pageable.reset_peak();
    }
}
