//! Splits slabs and merges what is freed, never across slabs.
//!
//! This is arithmetic on addresses, with no memory behind it. The free ranges of slabs in use sit
//! in bins by size, 32 to each doubling, so finding one takes the same time however many blocks
//! are live. Idle slabs are listed apart, by age.

use std::iter::successors;

const SUB_BITS: u32 = 5;
const BINS: usize = (usize::BITS as usize) << SUB_BITS;
/// How many ranges of a bin a quick search compares.
const QUICK: usize = 8;
const NONE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct RangeId(u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct SlabId(u32);

/// A range that has been taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Taken {
    pub(super) start: usize,
    pub(super) slab: SlabId,
    pub(super) id: RangeId,
}

/// A free range. It holds until the arena next changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Gap {
    start: usize,
    pub(super) len: usize,
    pub(super) slab: SlabId,
    index: u32,
}

impl Gap {
    pub(super) fn holds(&self, len: usize, align: usize) -> bool {
        let padding = self.start.wrapping_neg() & (align - 1);
        self.len
            .checked_sub(len)
            .is_some_and(|spare| spare >= padding)
    }
}

/// A slab, and how much of it is taken.
#[derive(Debug)]
pub(super) struct Usage<S> {
    pub(super) slab: S,
    pub(super) free: usize,
    /// The size of the block that it was made for, or of a smaller one that it was opened to.
    pub(super) made_for: usize,
    /// The bytes pinned for blocks that it kept out, since it last took one.
    pub(super) bypassed: usize,
    /// Slabs are numbered from 1 as they are added.
    pub(super) serial: u64,
}

#[derive(Debug, Clone, Copy)]
struct Node {
    start: usize,
    len: usize,
    slab: SlabId,
    /// Its neighbours in the slab.
    below: u32,
    above: u32,
    /// Its neighbours in its bin, while it is in one.
    previous: u32,
    next: u32,
    free: bool,
    /// How many ranges had been taken before it, while it is taken.
    born: u64,
}

/// Slabs, each with a value of type `S`.
#[derive(Debug)]
pub(super) struct Arena<S> {
    nodes: Vec<Node>,
    unused: Vec<u32>,
    heads: Vec<u32>,
    /// A bit for each bin that is not empty, and one for each of these words that is not 0.
    occupied: [u64; BINS / 64],
    occupied_words: u64,
    slabs: Vec<Option<Usage<S>>>,
    /// The serial number and the one node of each slab with nothing taken, the newest first.
    idle: Vec<(u64, u32)>,
    /// How many ranges have been taken so far.
    births: u64,
    /// The serial number of the newest slab.
    pub(super) added: u64,
    /// The bytes of all slabs.
    pub(super) held: usize,
    /// The bytes that are taken.
    pub(super) taken: usize,
}

impl<S> Default for Arena<S> {
    fn default() -> Self {
        Self {
            nodes: Vec::new(),
            unused: Vec::new(),
            heads: vec![NONE; BINS],
            occupied: [0; BINS / 64],
            occupied_words: 0,
            slabs: Vec::new(),
            idle: Vec::new(),
            births: 0,
            added: 0,
            held: 0,
            taken: 0,
        }
    }
}

fn bin_of(len: usize) -> usize {
    let shift = len.ilog2().saturating_sub(SUB_BITS);
    ((shift as usize) << SUB_BITS) + (len >> shift)
}

impl<S> Arena<S> {
    /// Adds a slab, all free.
    pub(super) fn add(&mut self, start: usize, len: usize, made_for: usize, slab: S) -> Gap {
        let vacant = self.slabs.iter().position(Option::is_none);
        let id = vacant.unwrap_or_else(|| {
            self.slabs.push(None);
            self.slabs.len() - 1
        });
        self.added += 1;
        self.held += len;
        self.slabs[id] = Some(Usage {
            slab,
            free: len,
            made_for,
            bypassed: 0,
            serial: self.added,
        });
        let index = self.store(Node {
            start,
            len,
            slab: SlabId(id as u32),
            below: NONE,
            above: NONE,
            previous: NONE,
            next: NONE,
            free: true,
            born: 0,
        });
        self.link(index);
        self.gap(index)
    }

    pub(super) fn usage(&self, SlabId(id): SlabId) -> &Usage<S> {
        self.slabs[id as usize]
            .as_ref()
            .expect("a slab outlives its ranges")
    }

    pub(super) fn usage_mut(&mut self, SlabId(id): SlabId) -> &mut Usage<S> {
        self.slabs[id as usize]
            .as_mut()
            .expect("a slab outlives its ranges")
    }

    pub(super) fn usages_mut(&mut self) -> impl Iterator<Item = &mut Usage<S>> {
        self.slabs.iter_mut().flatten()
    }

    /// The smallest gap in a slab in use that `suits` a block of `len` bytes. Unless it is
    /// `thorough`, the search may overlook one among many of nearly that size.
    pub(super) fn best_fit(
        &self,
        len: usize,
        thorough: bool,
        suits: impl Fn(&Gap) -> bool,
    ) -> Option<Gap> {
        let most = if thorough { usize::MAX } else { QUICK };
        self.bins_from(len).find_map(|bin| {
            let fitting = self.members(bin).take(most).filter(&suits);
            fitting.take(QUICK).min_by_key(|gap| gap.len)
        })
    }

    /// The slabs with nothing taken, the oldest first.
    pub(super) fn idle(&self) -> impl Iterator<Item = Gap> {
        self.idle.iter().rev().map(|&(_, index)| self.gap(index))
    }

    /// Takes `len` bytes at a multiple of `align` from a gap that holds them.
    pub(super) fn take(&mut self, gap: Gap, len: usize, align: usize) -> Taken {
        assert!(gap == self.gap(gap.index) && self.node(gap.index).free && gap.holds(len, align));
        let mut index = gap.index;
        self.unlink(index);
        // A block goes against the slab's edge if it can, since only the other side of the gap can
        // ever be merged with more. Or else it goes against the newer neighbour, since in a queue
        // the older one leaves first.
        let Node { below, above, .. } = *self.node(index);
        let stays = |side| match side {
            NONE => u64::MAX,
            _ => self.node(side).born,
        };
        let padding = if stays(above) > stays(below) {
            ((gap.start + gap.len - len) & !(align - 1)) - gap.start
        } else {
            gap.start.wrapping_neg() & (align - 1)
        };
        if padding > 0 {
            let rest = self.split(index, padding);
            self.link(index);
            index = rest;
        }
        if self.node(index).len > len {
            let rest = self.split(index, len);
            self.link(rest);
        }
        self.node_mut(index).born = self.births;
        self.births += 1;
        self.usage_mut(gap.slab).free -= len;
        self.taken += len;
        Taken {
            start: gap.start + padding,
            slab: gap.slab,
            id: RangeId(index),
        }
    }

    /// Frees a range. If its slab is now idle, returns that.
    pub(super) fn give(&mut self, RangeId(mut index): RangeId) -> Option<Gap> {
        let Node {
            below,
            above,
            len,
            slab,
            free,
            ..
        } = *self.node(index);
        debug_assert!(!free);
        self.usage_mut(slab).free += len;
        self.taken -= len;
        if above != NONE && self.node(above).free {
            self.unlink(above);
            self.absorb_above(index);
        }
        if below != NONE && self.node(below).free {
            self.unlink(below);
            self.absorb_above(below);
            index = below;
        }
        self.link(index);
        self.is_whole(index).then(|| self.gap(index))
    }

    /// Frees what lies past the first `len` bytes of a range that is longer.
    pub(super) fn shrink(&mut self, RangeId(index): RangeId, len: usize) {
        let rest = self.split(index, len);
        self.give(RangeId(rest));
    }

    /// Forgets an idle slab. The other idle slabs' gaps still hold.
    pub(super) fn remove(&mut self, idle: Gap) -> S {
        assert!(
            idle == self.gap(idle.index) && self.node(idle.index).free && self.is_whole(idle.index)
        );
        self.unlink(idle.index);
        self.unused.push(idle.index);
        self.held -= idle.len;
        if self.unused.len() == self.nodes.len() {
            (self.nodes, self.unused) = Default::default();
        }
        self.slabs[idle.slab.0 as usize]
            .take()
            .expect("it was just read")
            .slab
    }

    fn gap(&self, index: u32) -> Gap {
        let Node {
            start, len, slab, ..
        } = *self.node(index);
        Gap {
            start,
            len,
            slab,
            index,
        }
    }

    /// The bins that are not empty, from that of `len` up.
    fn bins_from(&self, len: usize) -> impl Iterator<Item = usize> {
        let mut from = bin_of(len);
        std::iter::from_fn(move || self.occupied_from(from).inspect(|bin| from = bin + 1))
    }

    fn members(&self, bin: usize) -> impl Iterator<Item = Gap> {
        let listed = |index: u32| (index != NONE).then_some(index);
        successors(listed(self.heads[bin]), move |&index| {
            listed(self.node(index).next)
        })
        .map(|index| self.gap(index))
    }

    /// Where a whole slab's node is, or belongs, in `idle`.
    fn idle_position(&self, slab: SlabId) -> (u64, usize) {
        let serial = self.usage(slab).serial;
        (
            serial,
            self.idle.partition_point(|&(other, _)| other > serial),
        )
    }

    fn node(&self, index: u32) -> &Node {
        &self.nodes[index as usize]
    }

    fn node_mut(&mut self, index: u32) -> &mut Node {
        &mut self.nodes[index as usize]
    }

    fn is_whole(&self, index: u32) -> bool {
        self.node(index).below == NONE && self.node(index).above == NONE
    }

    /// Cuts a range that is in no bin after `len` bytes, and returns the upper part.
    fn split(&mut self, index: u32, len: usize) -> u32 {
        let lower = *self.node(index);
        let upper = self.store(Node {
            start: lower.start + len,
            len: lower.len - len,
            below: index,
            ..lower
        });
        if lower.above != NONE {
            self.node_mut(lower.above).below = upper;
        }
        let lower = self.node_mut(index);
        (lower.len, lower.above) = (len, upper);
        upper
    }

    fn absorb_above(&mut self, index: u32) {
        let gone = self.node(index).above;
        let Node { len, above, .. } = *self.node(gone);
        if above != NONE {
            self.node_mut(above).below = index;
        }
        let node = self.node_mut(index);
        (node.len, node.above) = (node.len + len, above);
        self.unused.push(gone);
    }

    fn store(&mut self, node: Node) -> u32 {
        let Some(index) = self.unused.pop() else {
            self.nodes.push(node);
            return u32::try_from(self.nodes.len() - 1)
                .ok()
                .filter(|&index| index != NONE)
                .expect("fewer than 2³² ranges");
        };
        *self.node_mut(index) = node;
        index
    }

    fn link(&mut self, index: u32) {
        self.node_mut(index).free = true;
        if self.is_whole(index) {
            let (serial, position) = self.idle_position(self.node(index).slab);
            return self.idle.insert(position, (serial, index));
        }
        let bin = bin_of(self.node(index).len);
        let next = std::mem::replace(&mut self.heads[bin], index);
        if next != NONE {
            self.node_mut(next).previous = index;
        }
        let node = self.node_mut(index);
        (node.previous, node.next) = (NONE, next);
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.occupied_words |= 1 << (bin / 64);
    }

    fn unlink(&mut self, index: u32) {
        let Node {
            len,
            previous,
            next,
            slab,
            ..
        } = *self.node(index);
        self.node_mut(index).free = false;
        if self.is_whole(index) {
            self.idle.remove(self.idle_position(slab).1);
            return;
        }
        if next != NONE {
            self.node_mut(next).previous = previous;
        }
        if previous != NONE {
            self.node_mut(previous).next = next;
            return;
        }
        let bin = bin_of(len);
        self.heads[bin] = next;
        if next == NONE {
            self.occupied[bin / 64] &= !(1 << (bin % 64));
            if self.occupied[bin / 64] == 0 {
                self.occupied_words &= !(1 << (bin / 64));
            }
        }
    }

    fn occupied_from(&self, bin: usize) -> Option<usize> {
        let word = bin / 64;
        let here = self.occupied.get(word)? & (u64::MAX << (bin % 64));
        if here != 0 {
            return Some(word * 64 + here.trailing_zeros() as usize);
        }
        let later = self.occupied_words & (u64::MAX << (word + 1));
        let word = (later != 0).then(|| later.trailing_zeros() as usize)?;
        Some(word * 64 + self.occupied[word].trailing_zeros() as usize)
    }
}
