//! A piece of memory that a pool has handed out. Its record lives on the heap, never in the pages.

use std::sync::Arc;

use super::arena::{RangeId, Taken};
use super::class::Size;
use super::slab::Loose;
use super::{Shared, local, trace};
use crate::base::Tag;
use crate::base::os::between;
use crate::base::process::{self, lock};
use crate::lifetime::fence::{self, Pending};
use crate::pin::registry::Entry;

pub(super) struct Block {
    pub(super) start: usize,
    pub(super) capacity: usize,
    pub(super) requested: usize,
    pub(super) tag: Tag,
    /// Its place among the blocks that the pool has handed out under its lock.
    pub(super) serial: u64,
    /// It was cut from a larger cached block, whose rest some cache may still hold.
    pub(super) cut: bool,
    pub(super) pool: Arc<Shared>,
    pub(super) home: Home,
    pub(super) fences: Pending,
}

pub(super) type Place = (Size, RangeId);

pub(super) enum Home {
    Slab {
        arena: Size,
        taken: Taken,
        entry: Arc<Entry>,
        cacheable: bool,
    },
    /// Pageable memory of its own, which is never kept for reuse.
    Loose(Box<Loose>),
}

impl Block {
    /// Its arena and its range there, unless it is pageable.
    pub(super) fn place(&self) -> Option<Place> {
        match self.home {
            Home::Slab { arena, taken, .. } => Some((arena, taken.id)),
            Home::Loose(_) => None,
        }
    }

    /// The pinned bytes that it occupies.
    pub(super) fn occupied(&self) -> usize {
        if let Home::Slab { .. } = self.home {
            self.capacity
        } else {
            0
        }
    }

    /// Gives the block back to its pool, for reuse once nothing else needs it.
    #[inline]
    pub(super) fn free(mut self: Box<Self>) {
        if !process::is_running() {
            return std::mem::forget(self);
        }
        let plain =
            matches!(&self.home, Home::Slab { entry, cacheable: true, .. } if !entry.has_sharers());
        if plain && self.fences.list().is_empty() {
            match local::put(self) {
                None => return,
                Some(block) => self = block,
            }
        }
        self.free_slowly();
    }

    #[inline(never)]
    fn free_slowly(mut self: Box<Self>) {
        let pool = Arc::clone(&self.pool);
        if pool.traced {
            trace::record(trace::Action::Free, self.start, self.requested);
        }
        let shared = match &self.home {
            Home::Slab { entry, .. } if entry.has_sharers() => Some(Arc::clone(entry)),
            _ => None,
        };
        let fences = std::mem::take(self.fences.list());
        if shared.is_none() && fences.is_empty() {
            return pool.take_back(self);
        }
        let range = between(self.start, self.start + self.capacity);
        pool.park(&self);
        let parked: Arc<dyn Send + Sync> = Arc::new(Parked(Some(self)));
        if let Some(entry) = shared {
            entry
                .device
                .driver
                .registry
                .hold_for_sharers(&entry, range, &parked);
        }
        fence::after(fences, || drop(parked));
    }
}

/// A block that was dropped while in use. Each of its users holds a reference to this.
struct Parked(Option<Box<Block>>);

impl Drop for Parked {
    fn drop(&mut self) {
        match self.0.take() {
            Some(block) if process::is_running() => {
                let pool = Arc::clone(&block.pool);
                let leaving = lock(&pool.state).unpark(block);
                pool.release(leaving);
            }
            block => std::mem::forget(block),
        }
    }
}
