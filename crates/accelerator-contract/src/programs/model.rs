//! What the trait promises of a script: which calls are allowed, and what each must then see.
//!
//! The model knows of order only what the trait states, and keeps it in vector clocks. It refuses a
//! step that would race with work that may be running. So a script that it accepts has one outcome
//! on every right driver, however early or late that runs its work: the outcome of taking the steps
//! one after another. It touches no memory. A buffer's contents are a map from ranges to patterns.

use std::collections::BTreeMap;

use accelerator_api::{Direction, RegisterFlags};
use rangemap::RangeMap;

use super::noise::PERIOD;
use super::step::{Call, Kind, Run, SHARED_STREAM, Span};
use crate::process::page_size;

/// For each stream, how many pieces of its work come before some moment.
#[derive(Debug, Clone, Default)]
pub struct Clock(Vec<usize>);

impl Clock {
    pub fn at(&self, stream: usize) -> usize {
        if stream < self.0.len() {
            self.0[stream]
        } else {
            0
        }
    }

    pub fn includes(&self, access: &Access) -> bool {
        self.at(access.stream) >= access.position
    }

    fn raise(&mut self, stream: usize, count: usize) {
        if stream >= self.0.len() {
            self.0.resize(stream + 1, 0);
        }
        self.0[stream] = self.0[stream].max(count);
    }

    fn join(&mut self, other: &Self) {
        (other.0.iter().enumerate()).for_each(|(stream, &count)| self.raise(stream, count));
    }
}

/// Queued work's use of some bytes.
#[derive(Debug, Clone, Copy)]
pub struct Access {
    pub span: Span,
    pub writes: bool,
    pub stream: usize,
    /// The work's place in its stream, from 1.
    pub position: usize,
}

#[derive(Debug)]
pub struct Allocation {
    pub kind: Kind,
    pub whole: Span,
    /// The pattern that each range holds. Nothing is promised of the rest.
    pub contents: RangeMap<usize, usize>,
}

#[derive(Debug, Clone)]
pub struct Record {
    pub clock: Clock,
    stream: usize,
    /// A wait for this very event or its stream has returned, so a query must say that it fired.
    fired: bool,
}

/// What a step must find.
#[derive(Debug, Default)]
pub struct Expected {
    /// Host bytes and their patterns. For a query, they are due only if it answers true.
    pub bytes: Vec<(Span, usize)>,
    /// What a question's answer must be, if that is known.
    pub answer: Option<bool>,
}

#[derive(Debug, Default)]
pub struct Model {
    pub buffers: BTreeMap<usize, Allocation>,
    /// Registrations, and the vendor's pinned allocations.
    pub pinned: Vec<(Span, RegisterFlags)>,
    /// What comes before the end of each live stream.
    pub streams: BTreeMap<usize, Clock>,
    pub events: BTreeMap<usize, Option<Record>>,
    /// The accesses that the host does not know to have finished, oldest first.
    pub pending: Vec<Access>,
    /// Each destroyed stream, and how much work it had.
    destroyed: Vec<(usize, usize)>,
    /// What the host knows to have finished.
    finished: Clock,
}

/// `None` refuses a step.
fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

impl Model {
    /// A model in which the streams that outlive a program exist. A script names them only if the
    /// device has them.
    pub fn new() -> Self {
        let streams = (0..=SHARED_STREAM).map(|stream| (stream, Clock::default()));
        Self {
            streams: streams.collect(),
            ..Self::default()
        }
    }

    /// Takes a step, or returns `None` and changes nothing if the trait does not allow it here.
    pub fn apply(&mut self, call: &Call) -> Option<Expected> {
        let mut expected = Expected::default();
        match *call {
            Call::Open | Call::AllocateTooMuch => {}
            Call::Allocate(whole, kind, pattern) => {
                let mut contents = RangeMap::new();
                if kind.is_host() {
                    contents.insert(whole.range(), pattern);
                }
                if let Kind::Pinned(flags) = kind {
                    self.pinned.push((whole, flags));
                }
                self.buffers.insert(
                    whole.buffer,
                    Allocation {
                        kind,
                        whole,
                        contents,
                    },
                );
            }
            Call::Free(buffer) => {
                self.unused(buffer)?;
                self.buffers.remove(&buffer);
                self.pinned.retain(|(span, _)| span.buffer != buffer);
            }
            Call::Remap(buffer, pattern) => self.write(self.unused(buffer)?, pattern)?,
            Call::Write(span, pattern) => self.write(span, pattern)?,
            Call::Compare(buffer) => {
                let whole = self.buffers.get(&buffer)?.whole;
                self.idle(whole, false)?;
                expected.bytes = self.contents(whole);
            }
            Call::Register(span, flags) => {
                self.idle(span, true)?;
                require(!self.touches_pinned(span))?;
                self.pinned.push((span, flags));
            }
            Call::Unregister(span) => {
                self.idle(span, true)?;
                let index = self.pinned.iter().position(|(known, _)| *known == span)?;
                self.pinned.remove(index);
            }
            Call::IsRegistered(span) => {
                let pinned = self.holder(span).is_some();
                if !pinned {
                    // A driver may count whole pages, and may pin pages while it copies them.
                    let page = page_size();
                    let pages = span.start / page * page..span.end().next_multiple_of(page);
                    let pages = Span::of(span.buffer, pages);
                    self.idle(pages, true)?;
                    require(!self.touches_pinned(pages))?;
                }
                expected.answer = Some(pinned);
            }
            Call::DevicePointer(span) => {
                require(self.holder(span)?.1.contains(RegisterFlags::MAPPED))?
            }
            Call::Advise(span, ..) => require(self.buffers.contains_key(&span.buffer))?,
            Call::Prefetch { stream, span, .. } => self.enqueue(stream, &[(span, true)])?,
            Call::CreateStream(stream) => _ = self.streams.insert(stream, Clock::default()),
            Call::DestroyStream(stream) => {
                // The host could never learn that work has finished for which no event stands.
                let end = self.streams.get(&stream)?.at(stream);
                let mut records = self.events.values().flatten();
                require(
                    self.finished.at(stream) >= end || records.any(|it| it.clock.at(stream) >= end),
                )?;
                self.streams.remove(&stream);
                self.destroyed.push((stream, end));
            }
            Call::SynchronizeStream(stream) => {
                expected.bytes = self.finish(&self.streams.get(&stream)?.clone());
                let records = self.events.values_mut().flatten();
                records.for_each(|record| record.fired |= record.stream == stream);
            }
            Call::IsCapturing(stream) => {
                self.streams.get(&stream)?;
                expected.answer = Some(false);
            }
            Call::CreateEvent(event) => _ = self.events.insert(event, None),
            Call::DestroyEvent(event) => {
                self.dispensable(event)?;
                self.events.remove(&event);
            }
            Call::Record { event, stream } => {
                self.dispensable(event)?;
                let (clock, fired) = (self.streams.get(&stream)?.clone(), false);
                self.events.insert(
                    event,
                    Some(Record {
                        clock,
                        stream,
                        fired,
                    }),
                );
            }
            Call::Wait { stream, event } => {
                let record = self.events.get(&event)?.as_ref()?;
                self.streams.get_mut(&stream)?.join(&record.clock);
            }
            Call::Query(event) => {
                let record = self.events.get(&event)?.as_ref()?;
                expected.bytes = self.arrivals(&record.clock);
                expected.answer = record.fired.then_some(true);
            }
            Call::Poll(event) | Call::SynchronizeEvent(event) => {
                let record = self.events.get_mut(&event)?.as_mut()?;
                record.fired = true;
                let clock = record.clock.clone();
                expected.bytes = self.finish(&clock);
            }
            Call::Stall { stream, .. } => self.enqueue(stream, &[])?,
            Call::Copy {
                stream,
                direction,
                ref runs,
                ..
            } => self.copy(stream, direction, runs)?,
        }
        Some(expected)
    }

    /// The calls after which all work has finished.
    pub fn waits(&self) -> Vec<Call> {
        let busy =
            |&(&stream, clock): &(&usize, &Clock)| clock.at(stream) > self.finished.at(stream);
        let streams = self
            .streams
            .iter()
            .filter(busy)
            .map(|(&it, _)| Call::SynchronizeStream(it));
        let events = self
            .events
            .keys()
            .filter(|&&it| self.dispensable(it).is_none());
        streams
            .chain(events.map(|&it| Call::SynchronizeEvent(it)))
            .collect()
    }

    /// The calls that wait for all work and then give everything back.
    pub fn clean_up(&self) -> Vec<Call> {
        let mut calls = self.waits();
        calls.extend(self.registrations().map(Call::Unregister));
        calls.extend(self.buffers.keys().copied().map(Call::Free));
        calls.extend(self.events.keys().copied().map(Call::DestroyEvent));
        calls.extend(
            self.streams
                .range(SHARED_STREAM + 1..)
                .map(|(&it, _)| Call::DestroyStream(it)),
        );
        calls
    }

    pub fn registrations(&self) -> impl Iterator<Item = Span> {
        let spans = self.pinned.iter().map(|&(span, _)| span);
        spans.filter(|span| self.buffers[&span.buffer].kind == Kind::Pageable)
    }

    /// The latest access that a use of `span` would race with, in `stream` or else on the host.
    pub fn race(&self, span: Span, writes: bool, stream: Option<usize>) -> Option<Access> {
        let before = stream.and_then(|stream| self.streams.get(&stream));
        let races = |it: &&Access| {
            (writes || it.writes)
                && it.span.overlaps(span)
                && !before.is_some_and(|clock| clock.includes(it))
        };
        self.pending.iter().rfind(races).copied()
    }

    /// The pinned memory that holds all of `span`.
    pub fn holder(&self, span: Span) -> Option<(Span, RegisterFlags)> {
        self.pinned
            .iter()
            .find(|(whole, _)| whole.contains(span))
            .copied()
    }

    fn touches_pinned(&self, span: Span) -> bool {
        self.pinned.iter().any(|(whole, _)| whole.overlaps(span))
    }

    pub fn is_writable(&self, span: Span) -> bool {
        let forbids = |(whole, flags): &(Span, RegisterFlags)| {
            flags.contains(RegisterFlags::READ_ONLY) && whole.overlaps(span)
        };
        !self.pinned.iter().any(forbids)
    }

    fn idle(&self, span: Span, writes: bool) -> Option<()> {
        require(self.buffers.contains_key(&span.buffer) && self.race(span, writes, None).is_none())
    }

    /// All of `buffer`, if no work and no registration uses it.
    fn unused(&self, buffer: usize) -> Option<Span> {
        let whole = self.buffers.get(&buffer)?.whole;
        self.idle(whole, true)?;
        (self.registrations().all(|span| span.buffer != buffer)).then_some(whole)
    }

    /// Refuses an event that may be the host's only way to wait for a destroyed stream.
    fn dispensable(&self, event: usize) -> Option<()> {
        let needed = |record: &Record| {
            let mut ends = self.destroyed.iter();
            ends.any(|&(stream, end)| {
                self.finished.at(stream) < end && record.clock.at(stream) >= end
            })
        };
        require(!self.events.get(&event)?.as_ref().is_some_and(needed))
    }

    fn contents(&self, span: Span) -> Vec<(Span, usize)> {
        let known = self.buffers[&span.buffer]
            .contents
            .overlapping(span.range());
        known
            .map(|(range, &pattern)| {
                let range = range.start.max(span.start)..range.end.min(span.end());
                (Span::of(span.buffer, range), pattern)
            })
            .collect()
    }

    fn write(&mut self, span: Span, pattern: usize) -> Option<()> {
        self.idle(span, true)?;
        require(self.is_writable(span))?;
        (self.buffers.get_mut(&span.buffer)?.contents).insert(span.range(), pattern);
        Some(())
    }

    /// Adds one piece of work that reads these spans, or writes those that are paired with true.
    fn enqueue(&mut self, stream: usize, uses: &[(Span, bool)]) -> Option<()> {
        for (index, &(span, writes)) in uses.iter().enumerate() {
            require(self.buffers.contains_key(&span.buffer))?;
            require(self.race(span, writes, Some(stream)).is_none())?;
            let clashes = |&(other, also): &(Span, bool)| (writes || also) && other.overlaps(span);
            require(!uses[..index].iter().any(clashes))?;
        }
        let clock = self.streams.get_mut(&stream)?;
        let position = clock.at(stream) + 1;
        clock.raise(stream, position);
        let access = |&(span, writes): &(Span, bool)| Access {
            span,
            writes,
            stream,
            position,
        };
        self.pending.extend(uses.iter().map(access));
        Some(())
    }

    fn copy(&mut self, stream: usize, direction: Direction, runs: &[Run]) -> Option<()> {
        let mut uses = Vec::new();
        for run in runs {
            let (from, to) = run.ends(direction);
            require(self.holder(run.host).is_some() || !self.touches_pinned(run.host))?;
            require(self.is_writable(to))?;
            uses.extend([(from, false), (to, true)]);
        }
        require(!runs.is_empty())?;
        self.enqueue(stream, &uses)?;
        for (from, to) in runs.iter().map(|run| run.ends(direction)) {
            let moved = self.contents(from);
            let contents = &mut self.buffers.get_mut(&to.buffer)?.contents;
            contents.remove(to.range());
            for (part, pattern) in moved {
                let start = to.start + (part.start - from.start);
                let pattern = (pattern + part.start + PERIOD - start % PERIOD) % PERIOD;
                contents.insert(start..start + part.len, pattern);
            }
        }
        Some(())
    }

    /// The host bytes that become safe to read once the work before `clock` has finished. The
    /// latest come first, because they are the likeliest to be missing.
    fn arrivals(&self, clock: &Clock) -> Vec<(Span, usize)> {
        let to_host = |it: &&Access| it.writes && self.buffers[&it.span.buffer].kind.is_host();
        let writes = self.pending.iter().rev().filter(to_host);
        let (ended, running): (Vec<&Access>, _) = writes.partition(|it| clock.includes(it));
        let settled = |it: &&Access| !running.iter().any(|other| other.span.overlaps(it.span));
        (ended
            .into_iter()
            .filter(settled)
            .flat_map(|it| self.contents(it.span)))
        .collect()
    }

    fn finish(&mut self, clock: &Clock) -> Vec<(Span, usize)> {
        let arrivals = self.arrivals(clock);
        self.pending.retain(|access| !clock.includes(access));
        self.finished.join(clock);
        arrivals
    }
}
