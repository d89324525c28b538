//! The pool's arena and growth policy, compiled from hostpin's own files with no memory behind them,
//! so that hundreds of traces of many GiB take seconds.

#[allow(dead_code, reason = "only hostpin uses all of it")]
#[path = "../../../crates/hostpin/src/pool/arena.rs"]
mod arena;
#[allow(dead_code, reason = "only hostpin uses all of it")]
#[path = "../../../crates/hostpin/src/pool/class.rs"]
mod class;
#[allow(dead_code, reason = "only hostpin uses all of it")]
#[path = "../../../crates/hostpin/src/pool/growth.rs"]
mod growth;
mod search;
#[cfg(test)]
mod tests;
mod workloads;

use std::collections::HashMap;

use arena::{Arena, Gap, RangeId};
use class::{GRANULE, LARGE_GRANULE, Size, capacity_for};
use growth::Growth;
pub use search::{Pattern, worst};
pub use workloads::{Kind, Op};

/// What a trace costs.
#[derive(Debug, Clone, Default)]
pub struct Outcome {
    /// Peak held ÷ peak live.
    pub held: f64,
    /// Bytes pinned in all ÷ peak live.
    pub pinned: f64,
    /// Each time that a slab for large blocks was pinned.
    pub growths: Vec<Grown>,
}

/// The slabs for large blocks, just after one was pinned. Amounts are in bytes.
#[derive(Debug, Clone, Copy)]
pub struct Grown {
    /// The index of the operation.
    pub op: usize,
    /// The size of the block.
    pub block: usize,
    /// The size of the new slab.
    pub slab: usize,
    /// What went to make room for it.
    pub released: usize,
    /// What is held now.
    pub held: usize,
    /// The idle slabs that are still held, though too small for the block.
    pub useless: usize,
    /// The most that was in use at once, this block included.
    pub peak: usize,
    /// Whether a slab was opened to smaller blocks.
    pub opened: bool,
}

/// Runs `ops` through the policy, as a pool with no thread cache and no limit would.
pub fn simulate(ops: &[Op]) -> Outcome {
    let (mut pool, mut blocks) = (Pool::default(), Vec::new());
    let (mut live, mut peak_live, mut peak_held) = (0, 0, 0);
    for (index, &op) in ops.iter().enumerate() {
        match op {
            Op::Allocate(len) => {
                let id = match Size::of(len) {
                    Size::Small => pool.take_small(capacity_for(len)),
                    Size::Large => pool.take_large(capacity_for(len), index),
                };
                blocks.push((id, len));
                live += len;
                peak_live = peak_live.max(live);
                peak_held = peak_held.max(pool.small.held + pool.large.held);
            }
            Op::Free(block) => {
                let (id, len) = blocks[block];
                live -= len;
                match Size::of(len) {
                    Size::Small => pool.small.give(id),
                    Size::Large => pool.large.give(id),
                };
            }
        }
    }
    Outcome {
        held: peak_held as f64 / peak_live as f64,
        pinned: pool.pinned as f64 / peak_live as f64,
        growths: pool.growths,
    }
}

/// Peak held ÷ peak live for a cache that rounds sizes up to powers of two, as PyTorch's does.
pub fn held_by_powers_of_two(ops: &[Op]) -> f64 {
    let (mut sizes, mut idle) = (Vec::new(), HashMap::<usize, usize>::new());
    let (mut live, mut peak_live, mut held) = (0, 0, 0);
    for &op in ops {
        match op {
            Op::Allocate(len) => {
                match idle.entry(len.next_power_of_two()).or_default() {
                    0 => held += len.next_power_of_two(),
                    count => *count -= 1,
                }
                sizes.push(len);
                live += len;
                peak_live = peak_live.max(live);
            }
            Op::Free(block) => {
                *idle.entry(sizes[block].next_power_of_two()).or_default() += 1;
                live -= sizes[block];
            }
        }
    }
    held as f64 / peak_live as f64
}

#[derive(Default)]
struct Pool {
    small: Arena<()>,
    large: Arena<()>,
    growth: Growth,
    /// The bytes of all slabs so far, which is also the address of the next.
    pinned: usize,
    peak: usize,
    growths: Vec<Grown>,
}

impl Pool {
    fn take_small(&mut self, len: usize) -> RangeId {
        let gap = growth::any_fit(&self.small, len, GRANULE, true).unwrap_or_else(|| {
            let size = growth::small_slab_size(self.small.held).next_multiple_of(LARGE_GRANULE);
            self.pinned += size;
            self.small.add(self.pinned - size, size, len, ())
        });
        self.small.take(gap, len, GRANULE).id
    }

    fn take_large(&mut self, len: usize, op: usize) -> RangeId {
        self.peak = self.peak.max(self.large.taken + len);
        let place = |thorough| self.growth.place(&self.large, len, LARGE_GRANULE, thorough);
        let gap = place(false).or_else(|| place(true));
        let gap = gap.unwrap_or_else(|| self.grow(len, op));
        let taken = self.large.take(gap, len, LARGE_GRANULE);
        self.growth.note_taken(&mut self.large, taken.slab, len);
        taken.id
    }

    fn grow(&mut self, block: usize, op: usize) -> Gap {
        let large = &mut self.large;
        let barriers = |arena: &mut Arena<()>| arena.usages_mut().map(|it| it.made_for).sum();
        let (held, before): (_, usize) = (large.held, barriers(large));
        let plan = self.growth.plan(large, block, |()| true);
        let opened = barriers(large) != before;
        plan.release.into_iter().for_each(|idle| large.remove(idle));
        let idle = large.idle().map(|gap| gap.len);
        self.growths.push(Grown {
            op,
            block,
            slab: plan.slab_size,
            released: held - large.held,
            held: large.held + plan.slab_size,
            useless: idle.filter(|&len| len < block).sum(),
            peak: self.peak,
            opened,
        });
        self.pinned += plan.slab_size;
        large.add(self.pinned - plan.slab_size, plan.slab_size, block, ())
    }
}
