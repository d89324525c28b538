//! Each thread's freed blocks, which it takes again without touching anything shared.
//!
//! Any thread can drain a cache. It takes the pool's lock first, and a thread inside its own cache
//! takes no other lock.

use super::block::{Block, Place};
use super::class::{CLASSES, Size, capacity_for, class_of, small_class};
use super::depot::Depot;
use super::growth::within_reach;
use super::ledger::Ledger;
use crate::base::Tag;
use crate::base::sync::OwnersLock;

const MOST_SMALL_BYTES: usize = 1 << 20;
const MOST_IN_CLASS: usize = 256;
const MOST_LARGE: usize = 4;
/// After this many short-lived large blocks in a row, the next is taken to be short-lived too.
const HABIT: u32 = 8;
/// It takes this many before a block is cut from one many times its size, whose slab it could keep.
const LONG_HABIT: u32 = 4096;

/// Aligned so that two threads' caches never share a cache line.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Cache(pub(super) OwnersLock<Contents>);

#[expect(clippy::vec_box, reason = "a buffer takes its box with it")]
pub(super) struct Contents {
    small: [Vec<Box<Block>>; CLASSES],
    small_bytes: usize,
    large: Vec<Box<Block>>,
    /// The serial number of this thread's latest large block, or 0 once it has freed an older one.
    /// Only short-lived blocks are kept whole. Others are merged at once, so that where the next
    /// ones go does not depend on what happened to be cached.
    latest: u64,
    /// How many large blocks in a row have come back here.
    streak: u32,
    pub(super) cut: Option<Cut>,
    pub(super) changes: Ledger,
    /// It takes nothing more, because its pool has closed.
    pub(super) sealed: bool,
}

/// A cached block whose first part has been handed out. If that comes back here first, the block is
/// whole again. Whoever drains the cache first gives the rest to the arena.
pub(super) struct Cut {
    pub(super) place: Place,
    pub(super) kept: usize,
    whole: usize,
    serial: u64,
}

impl Default for Contents {
    fn default() -> Self {
        Self {
            small: [const { Vec::new() }; CLASSES],
            small_bytes: 0,
            large: Vec::new(),
            latest: 0,
            streak: 0,
            cut: None,
            changes: Ledger::default(),
            sealed: false,
        }
    }
}

impl Contents {
    #[inline(always)]
    pub(super) fn take(&mut self, len: usize, align: usize, tag: Tag) -> Option<Box<Block>> {
        let mut block = match Size::of(len) {
            Size::Small => {
                let aligned = |block: &mut Box<Block>| block.start & (align - 1) == 0;
                let block = self.small[class_of(len)].pop_if(aligned)?;
                self.small_bytes -= block.capacity;
                block
            }
            Size::Large => self.take_large(capacity_for(len), align)?,
        };
        (block.requested, block.tag) = (len, tag);
        self.changes.allocated(len, block.capacity, tag);
        Some(block)
    }

    fn take_large(&mut self, capacity: usize, align: usize) -> Option<Box<Block>> {
        let aligned = |block: &Block| block.start & (align - 1) == 0;
        let mut blocks = self.large.iter();
        if let Some(index) = blocks.rposition(|it| it.capacity == capacity && aligned(it)) {
            return Some(self.large.swap_remove(index));
        }
        if self.streak < HABIT || self.cut.is_some() {
            return None;
        }
        let mut blocks = self.large.iter();
        let index = blocks.rposition(|it| {
            let safe = self.streak >= LONG_HABIT || within_reach(capacity, it.capacity);
            it.capacity > capacity && safe && aligned(it)
        })?;
        let place = self.large[index].place()?;
        let mut block = self.large.swap_remove(index);
        self.cut = Some(Cut {
            place,
            kept: capacity,
            whole: block.capacity,
            serial: block.serial,
        });
        (block.capacity, block.cut) = (capacity, true);
        Some(block)
    }

    /// Keeps `block`, or gives it back for want of room.
    #[inline(always)]
    pub(super) fn put(&mut self, block: Box<Block>) -> Option<Box<Block>> {
        let capacity = block.capacity;
        if Size::of(capacity) == Size::Large {
            return self.put_large(block);
        }
        let class = &mut self.small[class_of(capacity)];
        if self.sealed
            || class.len() >= MOST_IN_CLASS
            || self.small_bytes + capacity > MOST_SMALL_BYTES
        {
            return Some(block);
        }
        self.changes.freed(block.requested, capacity, block.tag);
        self.small_bytes += capacity;
        class.push(block);
        None
    }

    fn put_large(&mut self, mut block: Box<Block>) -> Option<Box<Block>> {
        let (capacity, age) = (block.capacity, self.latest.wrapping_sub(block.serial));
        if self.sealed || self.large.len() >= MOST_LARGE || age >= MOST_LARGE as u64 {
            return Some(block);
        }
        if block.cut {
            let Some(cut) = self.cut.take_if(|cut| cut.serial == block.serial) else {
                return Some(block);
            };
            (block.capacity, block.cut) = (cut.whole, false);
        }
        self.changes.freed(block.requested, capacity, block.tag);
        self.streak = self.streak.saturating_add(1);
        self.large.push(block);
        None
    }

    /// Notes that this thread had no large block that would do, and will get the one of `serial`.
    pub(super) fn expect(&mut self, serial: u64) {
        self.latest = serial;
        if self.large.is_empty() {
            self.streak = 0;
        }
    }

    /// Gives up every block of `size`.
    pub(super) fn drain(&mut self, size: Size, each: impl FnMut(Box<Block>)) {
        match size {
            Size::Large => self.large.drain(..).for_each(each),
            Size::Small if self.small_bytes == 0 => {}
            Size::Small => {
                self.small_bytes = 0;
                self.small
                    .iter_mut()
                    .flat_map(|class| class.drain(..))
                    .for_each(each);
            }
        }
    }

    /// Makes room for a small block of `capacity` that was not kept, by filling `depot`.
    pub(super) fn overflow(&mut self, capacity: usize, depot: &mut Depot) {
        let own = class_of(capacity);
        let classes = match self.small[own].len() {
            // Blocks of other classes may be crowding out those in use.
            _ if self.small_bytes + capacity > MOST_SMALL_BYTES => &mut self.small[..],
            MOST_IN_CLASS.. => &mut self.small[own..=own],
            _ => return,
        };
        for batch in classes.iter_mut().filter(|class| !class.is_empty()) {
            self.small_bytes -= batch.len() * batch[0].capacity;
            depot.put(std::mem::replace(batch, Vec::with_capacity(batch.len())));
        }
    }

    /// Takes a batch of blocks for `len` bytes from `depot`, if it has none itself.
    pub(super) fn refill(&mut self, len: usize, depot: &mut Depot) {
        let (class, capacity) = small_class(len);
        if self.small[class].is_empty()
            && let Some(batch) = depot.take(len)
        {
            self.overflow(capacity, depot);
            self.small_bytes += batch.len() * capacity;
            self.small[class] = batch;
        }
    }

    /// Notes that a large block was not kept, so that its thread is freeing older ones.
    pub(super) fn refuse_large(&mut self) {
        (self.latest, self.streak) = (0, 0);
    }
}
