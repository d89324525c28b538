//! A piece of memory that a pool has handed out. What is known of it lives on the heap, never in the
//! pages, where a device could overwrite it.

use std::ptr;
use std::sync::{Arc, OnceLock};

use super::arena::{RangeId, Taken};
use super::class::Size;
use super::{Shared, local, trace};
use crate::base::{Tag, process};
use crate::lifetime::{Hold, Kind, Record, fence, index};
use crate::pin::{Pin, Pinned};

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
    /// It gets a record with its first fence, or when its address must find it. An unused record
    /// stays with the block in a thread's cache, so that the next user need not make one.
    pub(super) record: OnceLock<Hold>,
}

pub(super) type Place = (Size, RangeId);

pub(super) enum Home {
    Slab {
        arena: Size,
        taken: Taken,
        slab: Arc<Record>,
        cacheable: bool,
    },
    /// The block is pageable memory of its own, which is never kept for reuse.
    Unpooled(Box<Pinned>),
}

impl Block {
    /// Its arena and its range there, unless it is pageable.
    pub(super) fn place(&self) -> Option<Place> {
        match self.home {
            Home::Slab { arena, taken, .. } => Some((arena, taken.id)),
            Home::Unpooled(_) => None,
        }
    }

    /// The pinned bytes that it occupies.
    pub(super) fn occupied(&self) -> usize {
        self.place().map_or(0, |_| self.capacity)
    }

    /// The record of the memory that it was cut from.
    #[inline]
    pub(super) fn slab(&self) -> &Record {
        match &self.home {
            Home::Slab { slab, .. } => slab,
            Home::Unpooled(memory) => &memory.record,
        }
    }

    /// What became of the wish to pin it, unless its slab has a registration of its own.
    #[inline]
    pub(super) fn outer_pin(&self) -> Option<&Pin> {
        match &self.home {
            Home::Slab { .. } => self.pool.region.as_ref().map(|region| &region.pin),
            Home::Unpooled(memory) => Some(&memory.pin),
        }
    }

    #[inline]
    pub(super) fn record(&self) -> &Hold {
        self.record.get_or_init(|| {
            let range = self.start..self.start + self.capacity;
            Hold::new(Kind::Block, self.pool.device, range, Box::new(()))
        })
    }

    /// The record of a block that has no user yet. It is shut, in the index, and covers the block.
    #[inline]
    pub(super) fn indexed_record(&mut self) -> &Hold {
        let suits = |record: &Hold| record.is_indexed() && record.capacity >= self.capacity;
        if !self.record.get().is_some_and(suits) {
            self.index();
        }
        self.record()
    }

    #[cold]
    fn index(&mut self) {
        // A record that was made while the block was cut short no longer covers it.
        self.record.take();
        self.record().shut();
        index::insert(self.record());
    }

    /// Leaves a block that has no user yet with its own record, until [`free_at`].
    #[inline]
    pub(super) fn deposit(mut self: Box<Self>, len: usize) {
        let record = Arc::as_ptr(self.indexed_record());
        // SAFETY: the block holds its record, and nothing can drop the block before it is deposited.
        unsafe { &*record }.deposit(len, Box::into_raw(self).expose_provenance());
    }

    /// Gives the block back to its pool, for reuse once nothing else needs it.
    #[inline]
    pub(super) fn free(self: Box<Self>) {
        if !process::is_running() {
            return std::mem::forget(self);
        }
        let in_use = self.record.get().is_some_and(|record| record.shut());
        self.free_shut(in_use);
    }

    /// [`free`](Self::free), once its record has been shut.
    #[inline(always)]
    fn free_shut(mut self: Box<Self>, in_use: bool) {
        if !in_use
            && matches!(&self.home, Home::Slab { slab, cacheable: true, .. } if !slab.is_shared())
        {
            match local::put(self) {
                None => return,
                Some(block) => self = block,
            }
        }
        self.free_slowly(in_use);
    }

    #[inline(never)]
    fn free_slowly(mut self: Box<Self>, in_use: bool) {
        let pool = Arc::clone(&self.pool);
        if pool.traced {
            trace::record(trace::Action::Free, self.start, self.requested);
        }
        // Ranges that were registered or borrowed inside the block hold only its slab so far.
        let mut inside = Vec::new();
        if self.slab().is_shared() {
            inside = index::overlapping(self.start..self.start + self.capacity);
            // What is older than the slab lies around it, as a pool's region does.
            let slab = inside
                .iter()
                .position(|it| std::ptr::eq(&**it, self.slab()));
            inside.drain(..slab.unwrap_or(0));
            inside.retain(|it| matches!(it.kind, Kind::Lent | Kind::Raw | Kind::Use));
        }
        if !in_use && inside.is_empty() {
            return pool.take_back(self);
        }
        pool.park(&self);
        if inside.is_empty()
            && matches!(self.home, Home::Slab { cacheable, .. } if cacheable)
            && let Some(fences) = self.record().take_fences_if_alone()
        {
            // It keeps its record, and is freed anew by the thread that next wants memory.
            return fence::after(fences, move || {
                pool.revive(&mut self);
                self.free();
            });
        }
        self.record();
        let record = self.record.take().expect("it was made just now");
        record.set_owner(Box::new(Parked(Some(self))));
        record.make_last_fences();
        for inner in inside {
            inner.lie_within(record.clone());
        }
    }
}

/// Frees the block that was [deposited](Block::deposit) at `start`, if there is one.
#[inline(always)]
pub(crate) fn free_at(start: usize) -> bool {
    let withdraw = |record: &Arc<Record>| (record.start == start).then(|| record.withdraw())?;
    let Some((handle, in_use)) = index::ask_blocks(start, withdraw) else {
        return false;
    };
    if process::is_running() {
        // SAFETY: only `Block::deposit` deposits, and a record gives each handle back once.
        let block = unsafe { Box::<Block>::from_raw(ptr::with_exposed_provenance_mut(handle)) };
        block.free_shut(in_use);
    }
    true
}

/// A block that was freed while in use. Its record drops this, which gives it back to its pool.
struct Parked(Option<Box<Block>>);

impl Drop for Parked {
    fn drop(&mut self) {
        match self.0.take() {
            Some(block) if process::is_running() => {
                let pool = Arc::clone(&block.pool);
                let leaving = pool.state.lock().unpark(block);
                drop(leaving);
            }
            block => std::mem::forget(block),
        }
    }
}
