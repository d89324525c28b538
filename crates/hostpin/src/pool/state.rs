//! What a pool's lock guards. Nothing here calls a driver or the kernel: whatever must be dropped
//! is handed out, to be dropped once the lock is released.

use std::sync::Arc;

use super::arena::{Arena, Gap};
use super::block::{Block, Home};
use super::cache::{Cache, Contents, Cut};
use super::class::Size;
use super::departed::Departed;
use super::depot::Depot;
use super::growth::{self, Growth};
use super::ledger::{Ledger, Level};
use super::slab::{Role, Slab};
use crate::pin::Pinned;

#[derive(Default)]
pub(super) struct State {
    small: Arena<Slab>,
    large: Arena<Slab>,
    pub(super) growth: Growth,
    pub(super) departed: Departed,
    /// How many blocks have been handed out under the lock.
    pub(super) serial: u64,
    pub(super) caches: Vec<Arc<Cache>>,
    pub(super) depot: Depot,
    /// The pool's handles are gone, so it keeps nothing.
    pub(super) closed: bool,
    pub(super) ledger: Ledger,
    pub(super) idle: Level,
    pub(super) awaiting: Level,
    /// The pinned part of `awaiting`.
    parked: i64,
    reserved_slabs: usize,
    pub(super) slabs_pinned: u64,
    pub(super) slabs_released: u64,
}

/// How hard to look for a gap.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Search {
    Quick,
    Thorough,
    /// The pool cannot grow, so no gap is passed over.
    Anything,
}

/// Memory on its way out. Declare it before the lock's guard, so that it is dropped afterwards.
#[derive(Default)]
#[must_use]
pub(super) struct Leaving {
    pub(super) slabs: Vec<Slab>,
    unpooled: Option<Box<Pinned>>,
}

impl State {
    fn arena(&mut self, size: Size) -> &mut Arena<Slab> {
        match size {
            Size::Small => &mut self.small,
            Size::Large => &mut self.large,
        }
    }

    pub(super) fn has_reserve(&self) -> bool {
        self.reserved_slabs > 0
    }

    /// Brings `idle` up to date.
    pub(super) fn count_idle(&mut self) {
        self.idle
            .set((self.small.held + self.large.held) as i64 - self.ledger.occupied - self.parked);
    }

    pub(super) fn take(
        &mut self,
        arena: Size,
        len: usize,
        align: usize,
        search: Search,
    ) -> Option<Home> {
        let thorough = search != Search::Quick;
        // Whoever reserves memory wants no driver call while any of it fits.
        let gap = if arena == Size::Large && search != Search::Anything && !self.has_reserve() {
            self.growth.place(&self.large, len, align, thorough)
        } else {
            growth::any_fit(self.arena(arena), len, align, thorough)
        };
        Some(self.home(arena, gap?, len, align))
    }

    /// The size of the slab to pin for a block. Idle slabs leave to make room for it.
    pub(super) fn plan(&mut self, arena: Size, len: usize, leaving: &mut Leaving) -> usize {
        if arena == Size::Small {
            return growth::small_slab_size(self.small.held);
        }
        let plan = self
            .growth
            .plan(&mut self.large, len, |slab| slab.role != Role::Reserved);
        for idle in plan.release {
            self.remove(arena, idle, leaving);
        }
        plan.slab_size
    }

    pub(super) fn restart_growth(&mut self) {
        self.growth.restart(&self.large);
    }

    pub(super) fn add(&mut self, arena: Size, slab: Slab, made_for: usize) -> Gap {
        let range = slab.range();
        self.slabs_pinned += 1;
        self.reserved_slabs += usize::from(slab.role == Role::Reserved);
        self.arena(arena)
            .add(range.start(), range.len(), made_for, slab)
    }

    /// Adds a slab that has room for a block, and takes that block before anyone else can.
    pub(super) fn add_and_take(
        &mut self,
        arena: Size,
        slab: Slab,
        len: usize,
        align: usize,
    ) -> Home {
        let (range, role) = (slab.range(), slab.role);
        let most = range.end() - range.start().next_multiple_of(align);
        let gap = self.add(arena, slab, len);
        // Another block in the tail would keep a slab that is meant to go with its first.
        self.home(
            arena,
            gap,
            if role == Role::Single { most } else { len },
            align,
        )
    }

    fn home(&mut self, arena: Size, gap: Gap, len: usize, align: usize) -> Home {
        let taken = self.arena(arena).take(gap, len, align);
        if arena == Size::Large {
            self.growth.note_taken(&mut self.large, taken.slab, len);
        }
        let slab = &self.arena(arena).usage(taken.slab).slab;
        Home::Slab {
            arena,
            taken,
            slab: Arc::clone(&slab.record),
            cacheable: slab.role != Role::Single,
        }
    }

    /// Makes a block's memory free. It has been counted as freed.
    #[expect(clippy::boxed_local, reason = "blocks always live in boxes")]
    pub(super) fn give(&mut self, block: Box<Block>, leaving: &mut Leaving) {
        if block.cut {
            // A cache must not cut the range once it is someone else's.
            self.drain_all(&[], leaving);
        }
        match block.home {
            Home::Unpooled(memory) => leaving.unpooled = Some(memory),
            Home::Slab { arena, taken, .. } => {
                if let Some(idle) = self.arena(arena).give(taken.id)
                    && (self.closed || self.arena(arena).usage(idle.slab).slab.role == Role::Single)
                {
                    self.remove(arena, idle, leaving);
                }
            }
        }
    }

    pub(super) fn park(&mut self, block: &Block) {
        self.ledger
            .freed(block.requested, block.occupied(), block.tag);
        self.parked += block.occupied() as i64;
        self.awaiting.change(block.capacity as i64);
    }

    /// Counts a parked block as live, with nothing requested, so that its second free adds nothing.
    pub(super) fn revive(&mut self, block: &mut Block) {
        self.parked -= block.occupied() as i64;
        self.awaiting.change(-(block.capacity as i64));
        self.ledger.occupied += block.occupied() as i64;
        self.ledger.frees -= 1;
        block.requested = 0;
    }

    pub(super) fn unpark(&mut self, block: Box<Block>) -> Leaving {
        let mut leaving = Leaving::default();
        self.parked -= block.occupied() as i64;
        self.awaiting.change(-(block.capacity as i64));
        self.give(block, &mut leaving);
        self.count_idle();
        leaving
    }

    /// Folds in a cache's counts, and frees its blocks of these sizes.
    pub(super) fn drain(&mut self, cache: &Cache, sizes: &[Size], leaving: &mut Leaving) {
        self.empty(&mut cache.0.lock(), sizes, leaving);
    }

    /// [`drain`](Self::drain), with the cache's lock held.
    pub(super) fn empty(&mut self, contents: &mut Contents, sizes: &[Size], leaving: &mut Leaving) {
        self.ledger.fold(&mut contents.changes);
        contents.sealed = self.closed;
        if let Some(Cut {
            place: (arena, range),
            kept,
            ..
        }) = contents.cut.take()
        {
            self.arena(arena).shrink(range, kept);
        }
        for &size in sizes {
            contents.drain(size, |block| self.give(block, leaving));
        }
    }

    pub(super) fn drain_all(&mut self, sizes: &[Size], leaving: &mut Leaving) {
        let caches = std::mem::take(&mut self.caches);
        caches
            .iter()
            .for_each(|cache| self.drain(cache, sizes, leaving));
        self.caches = caches;
        if !sizes.is_empty() {
            for block in std::mem::take(&mut self.depot).into_blocks() {
                self.give(block, leaving);
            }
        }
        self.count_idle();
    }

    /// The slabs that hold no block, with or without the `reserves`.
    pub(super) fn idle_slabs(&self, reserves: bool) -> Vec<(Size, Gap)> {
        let mut idle = Vec::new();
        for (size, arena) in [(Size::Small, &self.small), (Size::Large, &self.large)] {
            let may_go = |gap: &Gap| reserves || arena.usage(gap.slab).slab.role != Role::Reserved;
            idle.extend(arena.idle().filter(may_go).map(|gap| (size, gap)));
        }
        idle
    }

    pub(super) fn remove(&mut self, arena: Size, idle: Gap, leaving: &mut Leaving) {
        let slab = self.arena(arena).remove(idle);
        self.slabs_released += 1;
        self.reserved_slabs -= usize::from(slab.role == Role::Reserved);
        self.departed.note(&slab);
        leaving.slabs.push(slab);
    }
}
