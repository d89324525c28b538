//! Moves memory that is not pinned through a ring of pinned slots. The processor fills or empties
//! one slot while the device copies others.

use std::collections::VecDeque;
use std::sync::{Arc, Once};

use accelerator_api::Direction;
use parking_lot::Mutex;

use super::submit::Copies;
use super::{Part, StreamFence};
use crate::base::os::copy::{Move, SHARE, copy_all};
use crate::base::os::round_up;
use crate::base::{Config, Policy, Result, Tag, config};
use crate::driver::{Device, PerDevice};
use crate::lifetime::{Fence, Kind};
use crate::pin::budget::{Charge, Demand};
use crate::pin::{HostSpan, Job, PinOptions, Pinned, Route, Source, pressure};

const LEAST_RING: usize = 64 << 10;
const LEAST_SLOTS: usize = 4;
/// How many slots a long copy cycles through: one being filled, one being copied, and one spare.
const CACHED_SLOTS: usize = 3;

static IDLE: PerDevice<Rings> = PerDevice::new();

/// A device's rings that no call is using.
#[derive(Default)]
struct Rings(Mutex<Vec<Ring>>);

struct Ring {
    memory: Pinned,
    slot_len: usize,
    /// Offsets. The last was used last, so it is the likeliest to be in the cache.
    free: Vec<usize>,
    /// Slots that the device may be using, oldest first.
    busy: VecDeque<Busy>,
    /// The queue that used it last.
    queue: u64,
}

struct Busy {
    slot: usize,
    end: StreamFence,
    /// What a download does with the slot once it is full.
    moves: Vec<Move>,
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
    /// A ring in which `queue` waits for no other queue.
    fn take(&self, queue: u64) -> Option<Ring> {
        let mut rings = self.0.lock();
        if let Some(own) = rings.iter().position(|ring| ring.queue == queue) {
            return Some(rings.swap_remove(own));
        }
        let ends: Vec<_> = rings
            .iter()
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
            order(ring.busy.back().map(|busy| &busy.end)) == order(ends[idle].as_ref())
        };
        let index = rings.iter().position(unchanged)?;
        Some(rings.swap_remove(index))
    }
}

impl Ring {
    /// As large as the setting and the budget allow. Failing that it is pageable, and serves one call.
    fn new(device: &'static Device, config: &Config, bytes_to_move: usize) -> Result<Self> {
        static SIGNED_UP: Once = Once::new();
        SIGNED_UP.call_once(|| pressure::sign_up(&IDLE));
        let tag = Tag::new("staging").unwrap_or_default();
        let policy = if config.pin == Policy::Never {
            Policy::Never
        } else {
            Policy::Prefer
        };
        let options = PinOptions::default()
            .policy(policy)
            .tag(tag)
            .wipe_on_fork(true);
        let most = round_up(config.staging as usize, device.unit())?;
        let demand = Demand {
            least: LEAST_RING.next_multiple_of(device.unit()),
            most,
            shared: false,
            tag: Some(tag),
        };
        let charge = (policy != Policy::Never)
            .then(|| pressure::retrying(|| Charge::take(device, demand)).ok())
            .flatten();
        let len = charge
            .as_ref()
            .map_or(bytes_to_move.clamp(LEAST_RING, most), Charge::bytes);
        let mapping = device.map(len, 1)?;
        mapping.place(&options.placement(device, config));
        let job = Job::new(device, Kind::Own, mapping.range(), Source::Fresh, &options)?;
        job.charge.set(charge);
        // SAFETY: the range is the mapping's.
        let memory = unsafe { Pinned::new(&job, Box::new(mapping)) }?;
        let slot_len = (len / LEAST_SLOTS).min(SHARE * config.thread_count()) & !63;
        let free = (0..len / slot_len)
            .rev()
            .map(|index| index * slot_len)
            .collect();
        Ok(Self {
            memory,
            slot_len,
            free,
            busy: VecDeque::new(),
            queue: 0,
        })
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
    fn next_slot(&mut self, left: usize, threads: usize) -> Result<usize> {
        if self.free.is_empty()
            || (left > self.memory.len() && self.busy.len() >= CACHED_SLOTS)
            || self
                .busy
                .front()
                .is_some_and(|oldest| oldest.end.has_passed())
        {
            self.retire_oldest(threads)?;
        }
        Ok(self.free.pop().expect("a slot is free or busy"))
    }

    fn retire_oldest(&mut self, threads: usize) -> Result<()> {
        if let Some(oldest) = self.busy.front() {
            oldest.end.wait()?;
            // SAFETY: the device has filled the slot. Moves exist only within their own call,
            // which holds their destinations: it retires them all, or drops the ring.
            unsafe { copy_all(&oldest.moves, threads) };
            self.free.push(oldest.slot);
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
        let mut ring = match IDLE.of(device).take(queue) {
            Some(ring) => ring,
            None => Ring::new(device, &config, bytes_left)?,
        };
        let mut left = Cutter { parts, done: 0 };
        while !left.parts.is_empty() {
            let slot = ring.next_slot(bytes_left, threads)?;
            bytes_left = bytes_left.saturating_sub(ring.slot_len);
            let (staged, mut moves) =
                left.fill(host, ring.span().start, slot, ring.slot_len, upload);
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
