//! Moves memory that is not pinned through a ring of pinned slots. The processor fills or empties
//! one slot while the device copies others.
//!
//! A ring is as large as its queue's bytes in flight need. When a copy finds no room, the ring is
//! replaced by one at least twice as large, until the setting or the budget stops that.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use accelerator_api::Direction;
use parking_lot::Mutex;

use super::submit::Copies;
use super::{Part, StreamFence};
use crate::base::os::copy::{Move, SHARE, copy_all};
use crate::base::os::round_up;
use crate::base::{Config, Policy, Result, Tag, config};
use crate::driver::{Device, PerDevice};
use crate::lifetime::Fence;
use crate::pin::budget::{Charge, Demand};
use crate::pin::{Fresh, HostSpan, PinOptions, Pinned, Route, pressure};

const LEAST_RING: usize = 64 << 10;
const LEAST_SLOTS: usize = 4;
/// A long copy is cut into this many slots, where the ring has room for ones that long. Each costs
/// calls to the driver, while the first and the last overlap with no other work.
const SLOTS_IN_A_COPY: usize = 16;
/// Slots start at multiples of a cache line.
const LINE: usize = 64;
/// How many short copies a queue may have in flight before the next one waits.
const MOST_SHORT_SLOTS: usize = 256;
/// How many slots a long copy cycles through: one being filled, one being copied, and one spare.
const CACHED_SLOTS: usize = 3;
/// How long a ring that was refused more room makes do, since a shortage may pass.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(1);

static IDLE: PerDevice<Rings> = PerDevice::new();

/// A device's rings that no call is using.
#[derive(Default)]
struct Rings(Mutex<Vec<Ring>>);

struct Ring {
    memory: Pinned,
    /// The length of its longest slots.
    slot_len: usize,
    /// From when a larger ring may be tried for, if ever. Until then a copy that finds no room waits.
    may_grow_at: Option<Instant>,
    /// Slots that the device may be using, oldest first.
    busy: VecDeque<Busy>,
    /// The queue that used it last.
    queue: u64,
}

struct Busy {
    /// Offsets in the ring.
    slot: Range<usize>,
    end: StreamFence,
    /// What a download does with the slot once it is full.
    moves: Vec<Move>,
}

fn tag() -> Tag {
    Tag::new("staging").unwrap_or_default()
}

pub(crate) fn drop_idle_rings(device: &Device) {
    pressure::Cache::give_back(&IDLE, device, usize::MAX, true);
}

impl pressure::Cache for PerDevice<Rings> {
    fn idle_bytes(&self, device: &Device) -> usize {
        self.of(device)
            .0
            .lock()
            .iter()
            .map(|ring| ring.memory.len())
            .sum()
    }

    fn give_back(&self, device: &Device, wanted: usize, _: bool) -> usize {
        let mut given = 0;
        while given < wanted {
            let Some(ring) = self.of(device).0.lock().pop() else {
                break;
            };
            given += ring.memory.len();
        }
        given
    }
}

impl Rings {
    /// A ring in which `queue` waits for no other queue, with room for `bytes` if that can be had.
    fn take(
        &self,
        device: &'static Device,
        config: &Config,
        queue: u64,
        bytes: usize,
    ) -> Result<Ring> {
        let mut rings = self.0.lock();
        let own = rings.iter().position(|ring| ring.queue == queue);
        let mut own = own.map(|index| rings.swap_remove(index));
        drop(rings);
        if let Some(ring) = own.take_if(|ring| ring.suits(bytes)) {
            return Ok(ring);
        }
        let outgrown = own.as_ref().map_or(0, |ring| ring.memory.len());
        let wanted = bytes.max(2 * outgrown);
        if let Some(ring) = self.take_idle(wanted) {
            return Ok(ring);
        }
        let most = round_up(config.staging as usize, device.unit())?;
        let wanted = wanted.clamp(LEAST_RING, most).next_power_of_two();
        let wanted = round_up(wanted, device.unit())?.min(most);
        let charge = Ring::pay(device, config, outgrown, wanted);
        let Some(mut own) = own else {
            return Ring::new(device, config, charge, wanted, most);
        };
        let larger = charge.and_then(|it| Ring::new(device, config, Some(it), wanted, most).ok());
        Ok(larger.unwrap_or_else(|| {
            own.stop_growing(most);
            own
        }))
    }

    /// The smallest ring that no queue is using, of those that have `bytes` or cannot grow.
    fn take_idle(&self, bytes: usize) -> Option<Ring> {
        let large_enough = |ring: &Ring| !ring.can_grow() || ring.memory.len() >= bytes;
        let mut rings = self.0.lock();
        rings.sort_by_key(|ring| ring.memory.len());
        let ends: Vec<_> = (rings.iter().filter(|ring| large_enough(ring)))
            .map(|ring| ring.busy.back().map(|busy| busy.end.clone()))
            .collect();
        drop(rings);
        // Polling marks an event as done, which a ring then finds at no cost.
        let idle = ends
            .iter()
            .position(|end| end.as_ref().is_none_or(Fence::has_passed))?;
        let mut rings = self.0.lock();
        let order = |end: Option<&StreamFence>| end.and_then(Fence::order);
        let unchanged = |ring: &Ring| {
            large_enough(ring)
                && order(ring.busy.back().map(|busy| &busy.end)) == order(ends[idle].as_ref())
        };
        let index = rings.iter().position(unchanged)?;
        Some(rings.swap_remove(index))
    }
}

impl Ring {
    /// Charges for up to `wanted` bytes, and for more than the ring that is `outgrown` has.
    fn pay(
        device: &'static Device,
        config: &Config,
        outgrown: usize,
        wanted: usize,
    ) -> Option<Charge> {
        let demand = Demand {
            least: LEAST_RING.max(outgrown + 1).next_multiple_of(device.unit()),
            most: wanted,
            shared: false,
            tag: Some(tag()),
        };
        (config.pin != Policy::Never)
            .then(|| pressure::retrying(|| Charge::take(device, demand)).ok())
            .flatten()
    }

    /// A ring of the size that was charged. If nothing was, it is pageable, and serves one call.
    fn new(
        device: &'static Device,
        config: &Config,
        charge: Option<Charge>,
        wanted: usize,
        most: usize,
    ) -> Result<Self> {
        static SIGNED_UP: Once = Once::new();
        SIGNED_UP.call_once(|| pressure::sign_up(&IDLE));
        let policy = if config.pin == Policy::Never {
            Policy::Never
        } else {
            Policy::Prefer
        };
        let options = PinOptions::default()
            .policy(policy)
            .tag(tag())
            .wipe_on_fork(true);
        let len = charge.as_ref().map_or(wanted, Charge::bytes);
        let (align, options) = (1, &options);
        let (memory, _notes) = Fresh {
            device,
            len,
            align,
            options,
        }
        .pin(charge)?;
        let mut ring = Self {
            memory,
            slot_len: (most / LEAST_SLOTS) & !(LINE - 1),
            may_grow_at: Some(Instant::now()),
            busy: VecDeque::new(),
            queue: 0,
        };
        if len < wanted || len == most {
            ring.stop_growing(most);
        }
        Ok(ring)
    }

    fn can_grow(&self) -> bool {
        self.may_grow_at.is_some_and(|at| at <= Instant::now())
    }

    /// From now on long copies must go round it, so it needs several slots.
    fn stop_growing(&mut self, most: usize) {
        self.may_grow_at = (self.memory.len() < most).then(|| Instant::now() + AFTER_A_REFUSAL);
        self.slot_len = self.slot_len.min(self.memory.len() / LEAST_SLOTS) & !(LINE - 1);
    }

    /// Whether it has room for all of a copy of `bytes`, or is as large as it can be.
    fn suits(&mut self, bytes: usize) -> bool {
        while self.can_grow() && self.room_for(bytes).is_none() {
            if !(self.busy.front()).is_some_and(|oldest| oldest.end.has_passed()) {
                return false;
            }
            // Only uploads outlast their call, so there is nothing to move out of the slot.
            self.busy.pop_front();
        }
        true
    }

    /// The lowest free range of `len` bytes. It is used most, so it is the likeliest to be cached.
    fn room_for(&self, len: usize) -> Option<Range<usize>> {
        let mut taken: Vec<_> = self.busy.iter().map(|busy| &busy.slot).collect();
        taken.sort_unstable_by_key(|slot| slot.start);
        let mut start = 0;
        for slot in taken {
            if slot.start - start >= len {
                break;
            }
            start = slot.end;
        }
        (self.memory.len() - start >= len).then(|| start..start + len.next_multiple_of(LINE))
    }

    fn span(&self) -> HostSpan<'_> {
        let span = self.memory.span();
        let route = if let Route::Staged = span.route {
            Route::Direct
        } else {
            span.route
        };
        HostSpan { route, ..span }
    }

    /// While more is `left` than the ring holds, the caller must wait for the device in any case.
    /// It then waits early, so that few slots are in use and they stay in the cache.
    fn next_slot(&mut self, left: usize, wanted: usize, threads: usize) -> Result<Range<usize>> {
        if self.busy.len() >= MOST_SHORT_SLOTS.max(self.memory.len() / self.slot_len)
            || (left > self.memory.len() && self.busy.len() >= CACHED_SLOTS)
            || self
                .busy
                .front()
                .is_some_and(|oldest| oldest.end.has_passed())
        {
            self.retire_oldest(threads)?;
        }
        loop {
            match self.room_for(left.clamp(1, wanted.min(self.slot_len))) {
                Some(slot) => return Ok(slot),
                None => self.retire_oldest(threads)?,
            }
        }
    }

    fn retire_oldest(&mut self, threads: usize) -> Result<()> {
        if let Some(oldest) = self.busy.front() {
            oldest.end.wait()?;
            // SAFETY: the device has filled the slot. Moves exist only within their own call,
            // which holds their destinations: it retires them all, or drops the ring.
            unsafe { copy_all(&oldest.moves, threads) };
            self.busy.pop_front();
        }
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        for busy in self.busy.drain(..).filter(|busy| !busy.end.has_passed()) {
            self.memory.record.keep_until(Arc::new(busy.end));
        }
    }
}

impl Copies<'_> {
    /// Moves `parts` of the memory at `host`, which is not touched once this has returned.
    pub(super) fn stage(&mut self, host: usize, parts: &[Part]) -> Result<()> {
        let (device, config, queue) = (self.device(), config::current()?, self.stream.queue());
        let (threads, upload) = (config.thread_count(), self.direction == Direction::Upload);
        let mut bytes_left = parts.iter().map(|part| part.len).sum();
        let mut ring = IDLE.of(device).take(device, &config, queue, bytes_left)?;
        let slot_len = (bytes_left / SLOTS_IN_A_COPY).max(SHARE * threads) & !(LINE - 1);
        let mut left = Cutter { parts, done: 0 };
        while !left.parts.is_empty() {
            let slot = ring.next_slot(bytes_left, slot_len, threads)?;
            bytes_left = bytes_left.saturating_sub(slot.len());
            let (staged, mut moves) =
                left.fill(host, ring.span().start, slot.start, slot.len(), upload);
            if upload {
                // SAFETY: the caller holds the sources, and the slot is ours and idle.
                unsafe { copy_all(&std::mem::take(&mut moves), threads) };
            }
            let sent = self.send(ring.span(), &staged);
            ring.busy.push_back(Busy {
                slot,
                end: self.stream.mark(),
                moves,
            });
            sent?;
        }
        while !upload && !ring.busy.is_empty() {
            ring.retire_oldest(threads)?;
        }
        self.started &= upload;
        if ring.memory.state().is_pinned()
            && ring.busy.iter().all(|busy| busy.end.error().is_none())
        {
            ring.queue = queue;
            IDLE.of(device).0.lock().push(ring);
        }
        Ok(())
    }
}

/// What is left of a list of parts.
struct Cutter<'a> {
    parts: &'a [Part],
    /// How much of the first has been taken.
    done: usize,
}

impl Cutter<'_> {
    /// Takes a slot's worth: the parts between ring and device, and the moves between ring and host.
    fn fill(
        &mut self,
        host: usize,
        ring: usize,
        slot: usize,
        slot_len: usize,
        upload: bool,
    ) -> (Vec<Part>, Vec<Move>) {
        let (mut staged, mut moves, mut used) = (Vec::<Part>::new(), Vec::new(), 0);
        while used < slot_len
            && let Some(part) = self.parts.first()
        {
            let len = (part.len - self.done).min(slot_len - used).min(SHARE);
            let (theirs, ours) = (host + part.host_offset + self.done, ring + slot + used);
            let (from, to) = if upload {
                (theirs, ours)
            } else {
                (ours, theirs)
            };
            moves.push(Move { from, to, len });
            let device_offset = part.device_offset + self.done;
            match staged.last_mut() {
                Some(last) if last.device_offset + last.len == device_offset => last.len += len,
                _ => staged.push(Part::new(slot + used, device_offset, len)),
            }
            used += len;
            self.done += len;
            if self.done == part.len {
                (self.parts, self.done) = (&self.parts[1..], 0);
            }
        }
        (staged, moves)
    }
}
