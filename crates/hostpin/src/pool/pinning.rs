//! What a pool does when no free range will do: it pins a slab, and at a limit makes room and waits.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Shared;
use super::alloc::{Found, Request};
use super::class::Size;
use super::growth::REACH;
use super::over_region::OverRegion;
use super::slab::{Role, Slab};
use super::state::Leaving;
use crate::base::os::background::TimeLimit;
use crate::base::{Config, Error, ErrorKind, Policy, Result, Shortfall, config, interrupt};
use crate::pin::{budget, pressure};

impl Shared {
    /// A pool over a region cannot grow, and its blocks lie nowhere else under any policy.
    pub(super) fn wait_in(
        self: &Arc<Self>,
        region: &OverRegion,
        request: Request,
        wait: Duration,
    ) -> Result<Found> {
        let mut patience = Patience::new(wait);
        loop {
            if let Some(block) = self.scavenge(request) {
                return Ok((block, false));
            }
            if request.capacity > region.longest || !patience.pause()? {
                return Err(region.refusal(request.capacity));
            }
        }
    }

    pub(super) fn pin_within(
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
        let mut for_other_threads = Patience::new(Duration::from_secs(1));
        loop {
            // A slab that another thread is pinning may have taken all the room, and hold this block.
            let slab_is_coming = self.state.lock().growth.coming > 0;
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
            if !(patience.pause()? || (slab_is_coming && for_other_threads.pause()?)) {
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
    fn pause(&mut self) -> Result<bool> {
        interrupt::check()?;
        let left = self.limit.checked_sub(self.started.elapsed());
        left.inspect(|&left| std::thread::sleep(self.next_pause.min(left)));
        self.next_pause = (self.next_pause * 2).min(Duration::from_millis(2));
        Ok(left.is_some())
    }
}

/// Whether a limit other than the budget was reached. Slabs shrink to the budget by themselves.
fn is_not_ours(error: &Error) -> bool {
    error.shortfall().is_some()
        && (error.driver_error().is_some() || error.kind() == ErrorKind::OutOfMemory)
}
