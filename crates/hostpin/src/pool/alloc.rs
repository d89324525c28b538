//! Finds a block that the thread's cache does not have. The steps, each only if the last failed:
//! free ranges; other threads' caches; a new slab, for which idle ones may go;
//! everything that the process can spare; waiting; and the policy.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::block::{Block, Home};
use super::class::{GRANULE, LARGE_GRANULE, Size, capacity_for};
use super::growth::REACH;
use super::local::{self, with_own_or_new};
use super::over_region::OverRegion;
use super::slab::{Role, Slab};
use super::state::{Leaving, Search, State};
use super::{AllocOptions, Shared, trace};
use crate::base::os::background::TimeLimit;
use crate::base::os::round_up;
use crate::base::{Config, Error, ErrorKind, Policy, Result, Shortfall, Tag, config, process};
use crate::lifetime::fence;
use crate::pin::pageable::PageableCause;
use crate::pin::{budget, pressure};

#[derive(Debug, Clone, Copy)]
struct Request {
    len: usize,
    capacity: usize,
    align: usize,
    size: Size,
    tag: Tag,
}

/// A block, and whether it is known to hold zeros.
type Found = (Box<Block>, bool);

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
        let found = self.find(request, options)?;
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
    fn locked<R>(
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

    fn hand_out(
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
    fn scavenge(self: &Arc<Self>, request: Request) -> Option<Box<Block>> {
        let Request {
            capacity,
            align,
            size,
            ..
        } = request;
        fence::sweep();
        self.locked(size, |state, leaving| {
            state.drain_all(&[Size::Small, Size::Large], leaving);
            let home = [size, size.other()]
                .into_iter()
                .find_map(|arena| state.take(arena, capacity, align, Search::Anything))?;
            Some(self.hand_out(state, request, home))
        })
    }

    /// A pool over a region cannot grow, and its blocks lie nowhere else under any policy.
    fn wait_in(
        self: &Arc<Self>,
        region: &OverRegion,
        request: Request,
        wait: Duration,
    ) -> Result<Found> {
        let mut patience = Patience::new(wait);
        while request.capacity <= region.longest {
            if let Some(block) = self.scavenge(request) {
                return Ok((block, false));
            }
            if !patience.pause() {
                break;
            }
        }
        Err(region.refusal(request.capacity))
    }

    fn pin_within(
        self: &Arc<Self>,
        request: Request,
        wait: Duration,
        config: &Config,
    ) -> Result<Found> {
        let (mut patience, limit) = (Patience::new(wait), TimeLimit::for_allocating());
        if request.capacity > self.cap.limit
            || request.capacity as u64 > budget::limit_for(self.device)?
        {
            // It can never fit, so nothing is given up for it. The limit words the error.
            return self.grow_by(request, request.capacity, config);
        }
        let mut error = match self.grow(request, limit, config) {
            Err(error) if error.shortfall().is_some() => error,
            done => return done,
        };
        loop {
            if let Some(block) = self.scavenge(request) {
                return Ok((block, false));
            }
            let role = self.role_for(request, config);
            if let Some(slab) = self.recall(request.capacity, request.align, usize::MAX, role) {
                return Ok(self.take_from_new(request, slab));
            }
            let grow =
                || self.within_cap(limit, || self.grow_by(request, request.capacity, config));
            let outcome = match error.shortfall() {
                Some(Shortfall::InPool(_)) => grow(),
                _ => Err(error),
            };
            error = match outcome.or_else(|error| pressure::retry_after(error, limit, grow)) {
                Err(error) if error.shortfall().is_some() => error,
                done => return done,
            };
            if !patience.pause() {
                return Err(error);
            }
        }
    }

    fn grow(
        self: &Arc<Self>,
        request: Request,
        limit: TimeLimit,
        config: &Config,
    ) -> Result<Found> {
        let role = self.role_for(request, config);
        let (planned, released) = self.locked(request.size, |state, leaving| {
            let planned = state.plan(request.size, request.capacity, leaving);
            state.growth.coming += planned;
            (planned, !leaving.slabs.is_empty())
        });
        let mut wanted = match role {
            Role::Single => request.capacity,
            _ => planned,
        };
        let most = wanted.saturating_mul(REACH);
        let grown = match self.recall(request.capacity, request.align, most, role) {
            Some(slab) => Ok(self.take_from_new(request, slab)),
            None => {
                if released {
                    self.device.janitor.settle(limit);
                }
                // Slabs are piling up, and none will do. Room to spare makes the pile geometric.
                if self.departing_bytes() / 2 >= request.capacity {
                    wanted = wanted.max(request.capacity + request.capacity / 2);
                }
                wanted = wanted.min(self.device.largest_registration());
                self.grow_by(request, wanted, config)
            }
        };
        self.state.lock().growth.coming -= planned;
        match grown {
            // The driver or the machine may have room for the block, if not for a whole slab.
            Err(error) if wanted > request.capacity && is_not_ours(&error) => {
                self.grow_by(request, request.capacity, config)
            }
            done => done,
        }
    }

    fn role_for(&self, request: Request, config: &Config) -> Role {
        let most = self.options.max_cached.or(config.max_cached);
        let uncached = most.is_some_and(|most| request.len as u64 > most);
        // Such a slab has seams, across which a smaller block must never be cut.
        let in_pieces = request.capacity > self.device.largest_registration();
        match uncached || in_pieces {
            true => Role::Single,
            false => Role::Ordinary,
        }
    }

    fn grow_by(
        self: &Arc<Self>,
        request: Request,
        wanted: usize,
        config: &Config,
    ) -> Result<Found> {
        let role = self.role_for(request, config);
        let slab = self.pin_slab(request.capacity, wanted, request.align, role, config)?;
        Ok(self.take_from_new(request, slab))
    }

    /// Adds a slab, and takes the block from it.
    fn take_from_new(self: &Arc<Self>, request: Request, slab: Slab) -> Found {
        let zeroed = slab.zeroed;
        let block = self.locked(request.size, |state, _| {
            let home = state.add_and_take(request.size, slab, request.capacity, request.align);
            self.hand_out(state, request, home)
        });
        (block, zeroed)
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

    pub(super) fn reserve(self: &Arc<Self>, bytes: usize) -> Result<()> {
        let config = config::current()?;
        let policy = self.options.pin.policy.unwrap_or(config.pin);
        let largest = self.device.largest_registration();
        let mut slabs = Vec::new();
        let mut left = if policy == Policy::Never { 0 } else { bytes };
        while left > 0 {
            let len = left.min(largest);
            let pin = || self.pin_slab(len, len, 1, Role::Reserved, &config);
            let slab = pressure::retrying(|| self.within_cap(TimeLimit::for_allocating(), pin));
            slabs.push(slab.map_err(|error| {
                error.context(format_args!(
                    "cannot reserve {}",
                    crate::base::os::size(bytes)
                ))
            })?);
            left -= len;
        }
        let mut state = self.state.lock();
        for slab in slabs {
            state.add(Size::Large, slab, 0);
        }
        state.drain_all(&[], &mut Leaving::default());
        Ok(())
    }
}

/// How long an allocation may still wait for memory to come back.
struct Patience {
    started: Instant,
    limit: Duration,
    next_pause: Duration,
}

impl Patience {
    fn new(limit: Duration) -> Self {
        Self {
            started: Instant::now(),
            limit,
            next_pause: Duration::from_micros(50),
        }
    }

    /// Sleeps a little longer than the last time, unless the time is up.
    fn pause(&mut self) -> bool {
        let left = self.limit.checked_sub(self.started.elapsed());
        left.inspect(|&left| std::thread::sleep(self.next_pause.min(left)));
        self.next_pause = (self.next_pause * 2).min(Duration::from_millis(2));
        left.is_some()
    }
}

/// Whether a limit other than the budget was reached. Slabs shrink to the budget by themselves.
fn is_not_ours(error: &Error) -> bool {
    error.shortfall().is_some()
        && (error.driver_error().is_some() || error.kind() == ErrorKind::OutOfMemory)
}
