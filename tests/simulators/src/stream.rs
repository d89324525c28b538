//! Streams and events.
//!
//! Handles 0 and 1 name the current device's default stream, which waits for every blocking stream
//! and is waited for by them. Handle 2 names a different stream on each thread.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::engine::{self, Work};
use crate::profile::{is, profile, require};
use crate::state::{self, Guard, State};
use crate::{Family, Result, Status, device, framework};

const NON_BLOCKING: u32 = 1;
const BLOCKING_SYNC: u32 = 1;
const NO_TIMING: u32 = 2;

/// A stream's key, and how much of its work comes before the position.
pub(crate) type Position = (usize, usize);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Default,
    PerThread,
    Created { foreign: bool },
    Destroyed,
}

pub(crate) struct Stream {
    pub device: usize,
    pub origin: Origin,
    pub held: bool,
    /// The key of the stream whose capture this one is part of.
    pub capture: Option<usize>,
    blocking: bool,
    /// The work that has not finished. The first may be running.
    queue: VecDeque<Work>,
    completed: usize,
    /// When the first, a delayed copy or a pause, may run.
    due: Option<Instant>,
}

#[derive(Clone, Copy)]
pub(crate) struct Event {
    device: usize,
    flags: u32,
    position: Option<Position>,
    /// The capture that it was last recorded in.
    capture: Option<usize>,
    fired: Option<Instant>,
    /// How many threads wait for it under HIP's lock, which asking about it needs too.
    lockers: usize,
}

pub(crate) struct Streams {
    pub all: BTreeMap<usize, Stream>,
    pub events: BTreeMap<usize, Event>,
    /// How many threads are waiting for work to finish.
    pub waiters: usize,
    /// The keys of the default (thread 0) and per-thread streams, by thread and device.
    implicit: BTreeMap<(usize, usize), usize>,
    hold_new: bool,
}

/// A number for this thread, above 0, that no other thread has had.
pub(crate) fn thread_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    NUMBER.get()
}

impl Streams {
    pub const fn new() -> Self {
        Self {
            all: BTreeMap::new(),
            events: BTreeMap::new(),
            waiters: 0,
            implicit: BTreeMap::new(),
            hold_new: false,
        }
    }

    pub fn get(&mut self, key: usize) -> &mut Stream {
        self.all
            .get_mut(&key)
            .expect("a key that was just resolved")
    }

    fn event(&mut self, handle: usize) -> Result<&mut Event> {
        self.events.get_mut(&handle).ok_or(Status::InvalidHandle)
    }

    pub fn hold_all(&mut self, held: bool) {
        self.hold_new = held;
        self.all.values_mut().for_each(|stream| stream.held = held);
    }

    pub fn pending(&self) -> usize {
        self.all.values().map(|stream| stream.queue.len()).sum()
    }

    pub fn end_of(&self, key: usize) -> Position {
        (key, self.all[&key].completed + self.all[&key].queue.len())
    }

    pub fn has_reached(&self, (key, count): Position) -> bool {
        self.all
            .get(&key)
            .is_none_or(|stream| stream.completed >= count)
    }

    /// The ends of those streams that have work and pass `filter`.
    pub fn busy_ends(&self, filter: impl Fn(&Stream) -> bool) -> Vec<Position> {
        let busy = self
            .all
            .iter()
            .filter(|(_, s)| !s.queue.is_empty() && filter(s));
        busy.map(|(&key, _)| self.end_of(key)).collect()
    }

    /// What new work in the stream waits for in other streams, without being told to.
    fn implicit_waits(&self, key: usize) -> Vec<Position> {
        let this = &self.all[&key];
        if !this.blocking {
            return Vec::new();
        }
        self.busy_ends(|other| {
            let one_is_default =
                (this.origin == Origin::Default) != (other.origin == Origin::Default);
            other.device == this.device && other.blocking && one_is_default
        })
    }

    /// The capture that work in this stream would join without being told to. Only the default
    /// stream has one, while a blocking stream of its device is being captured.
    pub fn implicit_capture(&self, key: usize) -> Option<usize> {
        let this = Some(&self.all[&key]).filter(|stream| stream.origin == Origin::Default)?;
        let others = self.all.values();
        let mut blocking = others.filter(|other| other.blocking && other.device == this.device);
        blocking.find_map(|other| other.capture)
    }

    pub fn is_idle(&self, key: usize) -> bool {
        self.all[&key].queue.is_empty() && self.implicit_waits(key).is_empty()
    }

    /// The next work that can run, from the streams after `last`; or when to look again.
    pub fn next_work(
        &mut self,
        last: usize,
        delay: Duration,
    ) -> std::result::Result<(usize, Work), Option<Instant>> {
        for stream in self.all.values_mut().filter(|stream| !stream.held) {
            let time = match stream.queue.front() {
                Some(Work::Copy(_)) if !delay.is_zero() => delay,
                Some(&Work::Pause(time)) => time,
                _ => continue,
            };
            stream.due.get_or_insert_with(|| Instant::now() + time);
        }
        let mut soonest = None;
        for (&key, stream) in self.all.range(last + 1..).chain(self.all.range(..=last)) {
            match (stream.queue.front().filter(|_| !stream.held), stream.due) {
                (None, _) => {}
                (Some(Work::Wait(position)), _) if !self.has_reached(*position) => {}
                (_, Some(due)) if due > Instant::now() => {
                    soonest = Some(due.min(soonest.unwrap_or(due)));
                }
                (Some(work), _) => return Ok((key, *work)),
            }
        }
        Err(soonest)
    }

    pub fn stamp(&mut self, event: usize) {
        if let Ok(event) = self.event(event) {
            event.fired = Some(Instant::now());
        }
    }

    pub fn complete(&mut self, key: usize) {
        if let Some(stream) = self.all.get_mut(&key) {
            stream.queue.pop_front();
            stream.completed += 1;
            stream.due = None;
            self.forget_if_finished(key);
        }
    }

    fn forget_if_finished(&mut self, key: usize) {
        if self.all[&key].origin == Origin::Destroyed && self.all[&key].queue.is_empty() {
            self.all.remove(&key);
        }
    }

    pub fn discard_work(&mut self) {
        self.all
            .values_mut()
            .for_each(|stream| stream.queue.clear());
    }
}

impl State {
    fn add_stream(&mut self, device: usize, origin: Origin, blocking: bool) -> usize {
        let key = self.new_handle();
        let stream = Stream {
            device,
            origin,
            held: self.streams.hold_new,
            capture: None,
            blocking,
            queue: VecDeque::new(),
            completed: 0,
            due: None,
        };
        self.streams.all.insert(key, stream);
        key
    }

    /// The key of the stream that `handle` names on this thread, whose device `device` gives.
    pub(crate) fn stream_key(
        &mut self,
        handle: usize,
        device: impl FnOnce() -> Result<usize>,
    ) -> Result<usize> {
        let (origin, thread) = match handle {
            0 | 1 => (Origin::Default, 0),
            2 => (Origin::PerThread, thread_number()),
            _ => {
                let origin = self.streams.all.get(&handle).map(|stream| stream.origin);
                let is_live = matches!(origin, Some(Origin::Created { .. }));
                return require(is_live, Status::InvalidHandle).map(|()| handle);
            }
        };
        let device = device()?;
        if let Some(&key) = self.streams.implicit.get(&(thread, device)) {
            return Ok(key);
        }
        let key = self.add_stream(device, origin, true);
        self.streams.implicit.insert((thread, device), key);
        Ok(key)
    }

    /// Queues `work`, or adds it to the graph that the stream is being captured into.
    pub(crate) fn submit(&mut self, key: usize, work: Work) -> Result {
        require(!self.lost, Status::IllegalAddress)?;
        if let Some(capture) = self.streams.get(key).capture {
            return self.captures.add(capture, work);
        }
        if let Some(capture) = self.streams.implicit_capture(key) {
            return self.captures.invalidate(capture, Status::CaptureImplicit);
        }
        let waits = self.streams.implicit_waits(key).into_iter().map(Work::Wait);
        self.streams.get(key).queue.extend(waits.chain([work]));
        engine::wake();
        Ok(())
    }

    /// The end of the stream's work, which cannot be asked about during its capture.
    fn stream_end(&mut self, handle: usize) -> Result<Position> {
        let key = self.stream_key(handle, device::needed)?;
        match self.streams.get(key).capture {
            Some(capture) => self
                .captures
                .invalidate(capture, Status::CaptureUnsupported),
            None => Ok(self.streams.end_of(key)),
        }
    }

    /// The event, which cannot be asked about if it was recorded in a capture.
    fn real_event(&mut self, handle: usize) -> Result<Event> {
        let event = *self.streams.event(handle)?;
        let mut capture = event.capture;
        // From 6.2, HIP reads the capture status through the event's raw pointer to its stream.
        if let Some((key, _)) = event.position
            && is(Family::Hip)
            && device::version() >= 60_200_000
        {
            let stream = self.streams.all.get(&key);
            match stream.filter(|stream| stream.origin != Origin::Destroyed) {
                Some(stream) => capture = capture.or(stream.capture),
                None => self.violate("an event was used after its stream was destroyed".to_owned()),
            }
        }
        match capture {
            Some(capture) => self.captures.invalidate(capture, Status::CapturedEvent),
            None => Ok(event),
        }
    }

    fn has_fired(&self, event: Event) -> Result {
        let fired = event.position.is_none_or(|p| self.streams.has_reached(p));
        require(fired, Status::NotReady)
    }
}

/// The state, once no thread holds the event's lock.
fn lock_event(handle: usize) -> Guard {
    state::wait(state::lock(), |state| {
        (state.streams.events.get(&handle)).is_none_or(|event| event.lockers == 0)
    })
}

/// Creates a stream on the current device.
pub fn create(flags: u32) -> Result<usize> {
    let mut state = state::lock();
    let device = device::used(&mut state)?;
    let foreign = framework::is_calling();
    state.check_flags(flags, NON_BLOCKING)?;
    Ok(state.add_stream(device, Origin::Created { foreign }, flags == 0 && !foreign))
}

/// Creates a framework's stream that waits for the default one, and is waited for by it.
pub(crate) fn create_blocking() -> Result<usize> {
    let key = create(0)?;
    state::lock().streams.get(key).blocking = true;
    Ok(key)
}

/// Gives up a stream. Its work still runs, and HIP waits for it.
pub fn destroy(handle: usize) -> Result {
    let mut state = state::lock();
    let key = state.stream_key(handle, || Err(Status::InvalidHandle))?;
    if state.streams.get(key).origin == (Origin::Created { foreign: true }) {
        state.violate(format!("a framework's stream {handle:#x} was destroyed"));
    }
    state.streams.get(key).origin = Origin::Destroyed;
    let end = state.streams.end_of(key);
    state.streams.forget_if_finished(key);
    match is(Family::Hip) {
        true => engine::wait_for(state, &[end]).map(drop),
        false => Ok(()),
    }
}

/// Fails with `NotReady` while the stream has work.
pub fn query(handle: usize) -> Result {
    let mut state = state::lock();
    let end = state.stream_end(handle)?;
    require(state.streams.has_reached(end), Status::NotReady)
}

/// Waits for the stream's work.
pub fn synchronize(handle: usize) -> Result {
    let mut state = state::lock();
    let end = state.stream_end(handle)?;
    // CUDA would sleep only in a context that was made for that, which a primary one is not.
    let spins = matches!(profile().family, Family::Cuda | Family::Hip) && !framework::is_calling();
    state.count("spinning_waits", spins.into());
    engine::wait_for(state, &[end]).map(drop)
}

/// The device that the stream belongs to.
pub fn device_of(handle: usize) -> Result<usize> {
    let mut state = state::lock();
    let key = state.stream_key(handle, device::needed)?;
    Ok(state.streams.get(key).device)
}

/// Waits for every stream of the current device.
pub fn synchronize_device() -> Result {
    engine::wait_for_device(state::lock(), device::needed()?).map(drop)
}

/// Makes the stream's later work wait for the event.
pub fn wait_event(handle: usize, event: usize, flags: u32) -> Result {
    let mut state = state::lock();
    state.check_flags(flags, 0)?;
    let key = state.stream_key(handle, device::needed)?;
    let event = *state.streams.event(event)?;
    match (
        event.capture,
        state.streams.get(key).capture,
        event.position,
    ) {
        (Some(capture), ..) => {
            require(state.captures.is_open(capture), Status::InvalidValue)?;
            state.streams.get(key).capture = Some(capture);
            Ok(())
        }
        (None, _, None) => Ok(()),
        (None, Some(capture), _) => state.captures.invalidate(capture, Status::CaptureIsolation),
        (None, None, Some(position)) => state.submit(key, Work::Wait(position)),
    }
}

/// Creates an event on the current device.
pub fn create_event(flags: u32) -> Result<usize> {
    let mut state = state::lock();
    let device = device::used(&mut state)?;
    state.check_flags(flags, BLOCKING_SYNC | NO_TIMING)?;
    let handle = state.new_handle();
    let event = Event {
        device,
        flags,
        position: None,
        capture: None,
        fired: None,
        lockers: 0,
    };
    state.streams.events.insert(handle, event);
    Ok(handle)
}

/// Gives up an event.
pub fn destroy_event(handle: usize) -> Result {
    let removed = state::lock().streams.events.remove(&handle);
    removed.map(drop).ok_or(Status::InvalidHandle)
}

/// Makes the event stand for the stream's work so far. Both must be of one device.
pub fn record_event(handle: usize, stream: usize) -> Result {
    let mut state = state::lock();
    let key = state.stream_key(stream, device::needed)?;
    let (device, capture) = (
        state.streams.get(key).device,
        state.streams.get(key).capture,
    );
    require(
        state.streams.event(handle)?.device == device,
        Status::InvalidHandle,
    )?;
    state.submit(key, Work::Record(handle))?;
    let position = Some(state.streams.end_of(key));
    let event = state.streams.event(handle)?;
    (event.position, event.capture) = (position, capture);
    Ok(())
}

/// Fails with `NotReady` until the event's work has finished.
pub fn query_event(handle: usize) -> Result {
    let mut state = lock_event(handle);
    let event = state.real_event(handle)?;
    state.has_fired(event)
}

/// Waits for the event's work.
pub fn synchronize_event(handle: usize) -> Result {
    let mut state = state::lock();
    let event = state.real_event(handle)?;
    let sleeps = match is(Family::Hip) {
        // Older versions ignore the flag, and newer ones heed it only when it stands alone.
        true => device::version() >= 70_000_000 && event.flags == BLOCKING_SYNC,
        false => event.flags & BLOCKING_SYNC != 0,
    };
    state.count("spinning_waits", usize::from(!sleeps));
    let locks = usize::from(is(Family::Hip));
    state.streams.event(handle)?.lockers += locks;
    let waited = engine::wait_for(state, event.position.as_slice()).map(drop);
    if let Ok(event) = state::lock().streams.event(handle) {
        event.lockers -= locks;
    }
    state::notify();
    waited
}

/// The milliseconds between two events. It times the simulator, not a device.
pub fn elapsed(start: usize, end: usize) -> Result<f32> {
    let fired = |handle| {
        let mut state = lock_event(handle);
        // Here HIP looks at the events alone, and never at their streams.
        let event = match is(Family::Hip) {
            true => *state.streams.event(handle)?,
            false => state.real_event(handle)?,
        };
        require(event.flags & NO_TIMING == 0, Status::InvalidHandle)?;
        state.has_fired(event)?;
        event.fired.ok_or(Status::InvalidHandle)
    };
    Ok(fired(end)?.duration_since(fired(start)?).as_secs_f32() * 1000.0)
}
