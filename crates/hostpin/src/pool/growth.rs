//! Where a large block goes, how large a new slab is, and which idle slabs go to make room for it.
//! This is policy, and arithmetic alone. The *peak* is the most bytes that were in use at once.
//!
//! 1. A block takes the smallest gap that holds it, but keeps out of a slab that was made for a
//!    block many times its size, which it could keep alive alone. That slab is opened to it once the
//!    pool has pinned half as much in going around it, with no use of the slab in between.
//! 2. A new slab takes what room there is under a *ceiling*, a little above the peak. If the block
//!    itself has no room, the idle slabs that were too small for it go first.
//! 3. The ceiling rises with the bytes that have gone that way. So pinning again dies out, and a
//!    growing buffer pins a geometric series.
//! 4. What a repeating step has settled into is left alone. Slabs added since one last went are
//!    tried last, oldest first, so the next step lands where this one did. And a size that comes
//!    back has more room before anything goes.
//! 5. A *climb* is a long run of blocks with no free, in sizes that are new. It may end in a new peak,
//!    where every byte that it has stranded counts. So it leaves idle the slabs that it would fill
//!    badly, which can then go, and its new slabs have little to spare.
//!
//! `docs/pool.md` gives the bounds that follow, and `tests/pool-models` holds this file to them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::arena::{Arena, Gap, SlabId, Usage};
use super::class::LARGE_GRANULE;

/// Sizes within this factor belong together, and a new slab is for at most this many blocks.
pub(super) const REACH: usize = 8;
/// The ceiling is above the peak by at least this part of it.
const SLACK: usize = 16;
/// The same for a size that comes back, as far as giving up slabs is concerned.
const FAMILIAR_SLACK: usize = 4;
/// The ceiling is above the peak by this part of the bytes given up, not counting half a peak.
const RISE: usize = 5;
/// A run of `REACH` blocks or more is a climb once it has taken this part of the peak.
const CLIMB: usize = 4;
/// A climb does not start on a small slab if blocks like its own would leave this part of it over.
const TAIL: usize = 4;
/// Smaller blocks share slabs of this part of the peak, whatever the ceiling, to save driver calls.
const LEAST_SLAB: usize = 128;
/// How many sizes are remembered.
const SIZES: usize = 4096;

/// The size of the next slab for small blocks, when such slabs hold `held` bytes.
pub(super) fn small_slab_size(held: usize) -> usize {
    (held / SLACK).clamp(256 << 10, 64 << 20)
}

/// The smallest gap of a slab in use, or else the oldest idle slab that holds the block.
pub(super) fn any_fit<S>(
    arena: &Arena<S>,
    len: usize,
    align: usize,
    thorough: bool,
) -> Option<Gap> {
    let fits = |gap: &Gap| gap.holds(len, align);
    let busy = arena.best_fit(len, thorough, fits);
    busy.or_else(|| arena.idle().find(fits))
}

/// Whether a block of `len` bytes may use memory that was meant for one of `larger` bytes.
#[inline]
pub(super) fn within_reach(len: usize, larger: usize) -> bool {
    larger / REACH <= len
}

/// What the pool has seen of its large blocks.
#[derive(Debug, Default)]
pub(super) struct Growth {
    peak: usize,
    /// The bytes of the slabs that have gone to make room for others.
    given_up: usize,
    /// The serial number of the slab that they last made room for.
    settled: u64,
    /// The bytes of all blocks so far, which serve as a clock.
    clock: u64,
    /// The bytes that were in use before and after the last run of blocks with no free.
    run: Range<usize>,
    /// How many blocks that run has.
    run_blocks: usize,
    /// When each size was first asked for.
    first_seen: BTreeMap<usize, u64>,
    /// The bytes of slabs that are being pinned now.
    pub(super) coming: usize,
}

/// How to grow.
#[derive(Debug)]
pub(super) struct Plan {
    pub(super) release: Vec<Gap>,
    pub(super) slab_size: usize,
}

impl Growth {
    /// Forgets the past, so that the pool sizes itself for what comes next.
    pub(super) fn restart<S>(&mut self, arena: &Arena<S>) {
        *self = Self {
            peak: arena.taken,
            clock: arena.taken as u64,
            coming: self.coming,
            ..Self::default()
        };
    }

    /// Notes that a block of `len` bytes has been taken from `slab`.
    pub(super) fn note_taken<S>(&mut self, arena: &mut Arena<S>, slab: SlabId, len: usize) {
        arena.usage_mut(slab).bypassed = 0;
        self.peak = self.peak.max(arena.taken);
        if self.run.end != arena.taken - len {
            (self.run.start, self.run_blocks) = (arena.taken - len, 0);
        }
        self.run.end = arena.taken;
        self.run_blocks += 1;
        if self.first_seen.len() > SIZES {
            self.first_seen.clear();
        }
        self.first_seen.entry(len).or_insert(self.clock);
        self.clock = self.clock.saturating_add(len as u64);
    }

    /// Whether this size was first asked for a whole peak's worth of bytes ago.
    fn comes_back(&self, len: usize, peak: usize) -> bool {
        (self.first_seen.get(&len)).is_some_and(|first| self.clock - first >= peak as u64)
    }

    /// Whether a block of `len` bytes continues a climb. The first run of all finds no old slabs.
    fn climbs<S>(&self, arena: &Arena<S>, len: usize) -> bool {
        self.run.end == arena.taken
            && self.run.len() >= self.peak / CLIMB
            && self.run_blocks >= REACH
            && self.clock > arena.taken as u64
            && !self.comes_back(len, self.peak)
    }

    /// Whether blocks of about `len` bytes are a good use of an idle slab. A large one had better
    /// wait for a block like its own, and a small one is lost if they leave much of it over.
    fn fills<S>(&self, arena: &Arena<S>, idle: &Gap, len: usize) -> bool {
        let made_for = arena.usage(idle.slab).made_for;
        if idle.len > self.peak / SLACK {
            made_for <= (self.peak / SLACK).max(len.saturating_mul(2))
        } else {
            idle.len % len < idle.len / TAIL
        }
    }

    /// The gap for a block, or `None` if the pool had better grow.
    pub(super) fn place<S>(
        &self,
        arena: &Arena<S>,
        len: usize,
        align: usize,
        thorough: bool,
    ) -> Option<Gap> {
        let suits =
            |gap: &Gap| gap.holds(len, align) && within_reach(len, arena.usage(gap.slab).made_for);
        let climbs = self.climbs(arena, len);
        let starts = |gap: &Gap| suits(gap) && (!climbs || self.fills(arena, gap, len));
        let settled = arena
            .idle()
            .take_while(|gap| arena.usage(gap.slab).serial <= self.settled);
        let busy = arena.best_fit(len, thorough, suits);
        let gaps = busy.into_iter().chain(settled.filter(starts));
        gaps.min_by_key(|gap| gap.len)
            .or_else(|| arena.idle().find(starts))
    }

    /// How to make room for a block that has no place. Only slabs that `may_go` are released.
    pub(super) fn plan<S>(
        &mut self,
        arena: &mut Arena<S>,
        len: usize,
        may_go: impl Fn(&S) -> bool,
    ) -> Plan {
        let peak = self.peak.max(arena.taken.saturating_add(len));
        let climbs = self.climbs(arena, len);
        // A climb may have to replace every slab, so it is forgiven another peak.
        let forgiven = (peak / 2).saturating_add(if climbs { peak } else { 0 });
        let rise = self.given_up.saturating_sub(forgiven) / RISE;
        let ceiling = peak.saturating_add(rise.max(peak / SLACK));
        let tolerated = if self.comes_back(len, peak) {
            ceiling.max(peak.saturating_add(peak / FAMILIAR_SLACK))
        } else {
            ceiling
        };
        let least = len.max(peak / LEAST_SLAB);
        let spare = if climbs { ceiling - peak } else { usize::MAX };
        let most = least.max(len.saturating_mul(REACH).min(len.saturating_add(spare)));

        let (mut held, mut release) = (arena.held + self.coming, Vec::new());
        if held.saturating_add(len) > tolerated {
            release.extend(arena.idle().filter(|gap| {
                let usage = arena.usage(gap.slab);
                may_go(&usage.slab) && (climbs || within_reach(len, usage.made_for))
            }));
            release.sort_by_key(|gap| gap.len);
            release.retain(|gap| {
                let goes = held.saturating_add(most) > ceiling;
                held -= if goes { gap.len } else { 0 };
                goes
            });
        }
        if !release.is_empty() {
            self.given_up += arena.held + self.coming - held;
            self.settled = arena.added + 1;
        }

        // Until sizes have shown that they keep changing, a slab is for a whole number of blocks.
        let unit = if rise > peak / SLACK {
            LARGE_GRANULE
        } else {
            len
        };
        let room = ceiling.saturating_sub(held).clamp(least, most);
        let slab_size = len.max(room - room % unit);
        // A first step that frees nothing opens no slab, so the next finds them as this one did.
        // Nor does a climb, which gives up an idle slab instead.
        if !climbs && self.clock > arena.taken as u64 {
            (arena.usages_mut()).for_each(|usage| bypass(usage, len, slab_size));
        }
        Plan { release, slab_size }
    }
}

/// Counts a new slab against one that had room for its block and kept it out.
fn bypass<S>(usage: &mut Usage<S>, len: usize, slab_size: usize) {
    if usage.free >= len && !within_reach(len, usage.made_for) {
        usage.bypassed += slab_size;
        if usage.bypassed >= usage.made_for / 2 {
            usage.made_for = len;
        }
    }
}
