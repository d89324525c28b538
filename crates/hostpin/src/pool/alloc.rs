//! Finds a block that the thread's cache does not have. The steps, each only if the last failed:
//! free ranges; other threads' caches; a new slab, for which idle ones may go;
//! everything that the process can spare; waiting; and the policy.

use std::sync::{Arc, OnceLock};

use super::block::{Block, Home};
use super::class::{GRANULE, LARGE_GRANULE, Size, capacity_for};
use super::local::{self, with_own_or_new};
use super::state::{Leaving, Search, State};
use super::{AllocOptions, Shared, trace};
use crate::base::os::round_up;
use crate::base::{Policy, Result, Tag, config, process};
use crate::lifetime::fence;
use crate::pin::pageable::PageableCause;
use crate::pin::pressure;

#[derive(Debug, Clone, Copy)]
pub(super) struct Request {
    pub(super) len: usize,
    pub(super) capacity: usize,
    pub(super) align: usize,
    pub(super) size: Size,
    tag: Tag,
}

/// A block, and whether it is known to hold zeros.
pub(super) type Found = (Box<Block>, bool);

impl Shared {
    #[inline(never)]
    pub(super) fn alloc_slowly(
        self: &Arc<Self>,
        len: usize,
        align: usize,
        options: &AllocOptions,
    ) -> Result<Found> {
        process::check()?;
        round_up(len.max(align), 1)?;
        let size = Size::of(len);
        let align = align.max(if size == Size::Small {
            GRANULE
        } else {
            LARGE_GRANULE
        });
        let request = Request {
            len,
            capacity: capacity_for(len),
            align,
            size,
            tag: options.tag,
        };
        pressure::before_a_miss();
        let found = self.find(request, options)?;
        pressure::after_a_miss();
        if self.traced {
            trace::record(trace::Action::Allocate, found.0.start, len);
        }
        Ok(found)
    }

    fn find(self: &Arc<Self>, request: Request, options: &AllocOptions) -> Result<Found> {
        let chosen = options.policy.or(self.options.pin.policy);
        if chosen != Some(Policy::Never) || self.region.is_some() {
            // A sweep frees blocks into this thread's cache.
            let cached = || local::take(self, request.len, request.align, request.tag);
            let reuse = || cached().or_else(|| self.reuse(request));
            let skipped_some = fence::sweep_briefly();
            let after_the_rest = || {
                fence::sweep();
                reuse()
            };
            if let Some(block) = reuse().or_else(|| skipped_some.then(after_the_rest)?) {
                return Ok((block, false));
            }
        }
        if let Some(region) = &self.region {
            return self.wait_in(region, request, options.wait);
        }
        let config = config::current()?;
        let cause = match chosen.unwrap_or(config.pin) {
            Policy::Never => PageableCause::POLICY,
            policy => match self.pin_within(request, options.wait, &config) {
                Ok(found) => return Ok(found),
                Err(error) => PageableCause::after(error, request.len, policy)?,
            },
        };
        let map = || self.map_pageable(request.capacity, request.align, cause.clone(), &config);
        let memory = Box::new(pressure::retrying(map)?);
        Ok((
            self.locked(request.size, |state, _| {
                self.hand_out(state, request, Home::Unpooled(memory))
            }),
            true,
        ))
    }

    /// Runs `work`, for a block of `size`, under the lock with this thread's counts folded in, then
    /// drops what it gave up.
    pub(super) fn locked<R>(
        self: &Arc<Self>,
        size: Size,
        work: impl FnOnce(&mut State, &mut Leaving) -> R,
    ) -> R {
        let mut leaving = Leaving::default();
        with_own_or_new(self, |cache| {
            let mut state = self.state.lock();
            if let Some(cache) = cache {
                let contents = &mut cache.0.lock();
                match size {
                    Size::Small => state.empty(contents, &[], &mut leaving),
                    // A large block that is kept whole here could be merged into a better fit.
                    Size::Large => {
                        contents.expect(state.serial + 1);
                        state.empty(contents, &[Size::Large], &mut leaving);
                    }
                }
            }
            let result = work(&mut state, &mut leaving);
            state.count_idle();
            result
        })
    }

    pub(super) fn hand_out(
        self: &Arc<Self>,
        state: &mut State,
        request: Request,
        mut home: Home,
    ) -> Box<Block> {
        let start = match &mut home {
            Home::Unpooled(memory) => memory.record.start,
            Home::Slab {
                taken, cacheable, ..
            } => {
                *cacheable &= !self.traced;
                taken.start
            }
        };
        let Request {
            len, capacity, tag, ..
        } = request;
        state.serial += u64::from(request.size == Size::Large);
        let block = Block {
            serial: state.serial,
            cut: false,
            start,
            capacity,
            requested: len,
            tag,
            pool: Arc::clone(self),
            home,
            record: OnceLock::new(),
        };
        state.ledger.allocated(len, block.occupied(), tag);
        Box::new(block)
    }

    fn reuse(self: &Arc<Self>, request: Request) -> Option<Box<Block>> {
        let Request {
            capacity,
            align,
            size,
            ..
        } = request;
        self.locked(size, |state, leaving| {
            if size == Size::Small
                && let Some(block) =
                    local::refill(self, &mut state.depot, request.len, align, request.tag)
            {
                return Some(block);
            }
            let mut home = state.take(size, capacity, align, Search::Quick);
            if home.is_none() && size == Size::Small && state.has_reserve() {
                home = state.take(Size::Large, capacity, align, Search::Quick);
            }
            if home.is_none() {
                // Small blocks are left to their threads: growing by a small slab costs less.
                state.drain_all(&[Size::Large], leaving);
                home = state.take(size, capacity, align, Search::Thorough);
            }
            Some(self.hand_out(state, request, home?))
        })
    }

    /// Like [`reuse`](Self::reuse), from any cache and any slab.
    pub(super) fn scavenge(self: &Arc<Self>, request: Request) -> Option<Box<Block>> {
        let Request {
            capacity,
            align,
            size,
            ..
        } = request;
        fence::sweep_urgently();
        self.locked(size, |state, leaving| {
            state.drain_all(&[Size::Small, Size::Large], leaving);
            let home = [size, size.other()]
                .into_iter()
                .find_map(|arena| state.take(arena, capacity, align, Search::Anything))?;
            Some(self.hand_out(state, request, home))
        })
    }

    /// Frees a block that nothing uses, and that the thread's cache did not take.
    pub(super) fn take_back(self: &Arc<Self>, block: Box<Block>) {
        let mut leaving = Leaving::default();
        with_own_or_new(self, |cache| {
            let mut state = self.state.lock();
            if let Some(cache) = cache {
                let contents = &mut cache.0.lock();
                if Size::of(block.capacity) == Size::Small {
                    contents.overflow(block.capacity, &mut state.depot);
                    state.empty(contents, &[], &mut leaving);
                } else {
                    contents.refuse_large();
                    state.empty(contents, &[Size::Large], &mut leaving);
                }
            }
            state
                .ledger
                .freed(block.requested, block.occupied(), block.tag);
            state.give(block, &mut leaving);
            state.count_idle();
        });
    }

    /// Counts a block as dropped and still in use.
    pub(super) fn park(self: &Arc<Self>, block: &Block) {
        self.locked(Size::Small, |state, _| state.park(block));
    }

    /// Undoes [`park`](Self::park), for a block that is about to be freed again.
    pub(super) fn revive(self: &Arc<Self>, block: &mut Block) {
        self.locked(Size::Small, |state, _| state.revive(block));
    }
}
