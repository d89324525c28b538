//! Phrases about streams and events, and the ways to put one thing after another.

use accelerator_api::Capabilities as C;

use super::{Theme, Writer};
use crate::programs::model::{Access, Record};
use crate::programs::step::{Call, DEFAULT_STREAM, SHARED_STREAM, STALLABLE, Span};

/// A script adds no crowd of events beyond this many.
const MOST_EVENTS: usize = 400;
/// A row of needless waits is shorter than this.
const MOST_WAITS: usize = 40;

impl Writer {
    pub(super) fn add_first_streams(&mut self) {
        if !self.claims(C::STREAMS) {
            return;
        }
        if self.claims(C::BORROWED_STREAMS) && self.chance(30) {
            self.streams.push(DEFAULT_STREAM);
        }
        if self.theme == Theme::Threads || self.chance(20) {
            self.streams.push(SHARED_STREAM);
        }
        let count = match self.theme {
            Theme::Handles => self.rng.usize(8..40),
            _ => self.rng.usize(1..=4),
        };
        (0..count).for_each(|_| self.add_stream());
    }

    fn add_stream(&mut self) {
        self.last_stream += 1;
        self.emit(Call::CreateStream(self.last_stream));
        self.streams.push(self.last_stream);
    }

    pub(super) fn any_stream(&mut self) -> Option<usize> {
        self.rng.choice(&self.streams).copied()
    }

    fn any_event(&mut self) -> Option<usize> {
        self.rng.choice(self.model.events.keys()).copied()
    }

    /// With this chance, makes `stream` fall behind the host.
    pub(super) fn stall(&mut self, stream: usize, percent: usize, most_copies: usize) {
        if self.claims(C::COPIES) && stream < STALLABLE && self.chance(percent) {
            let copies = self.rng.usize(most_copies.div_ceil(4)..=most_copies);
            self.emit(Call::Stall { stream, copies });
        }
    }

    /// Records an event in `stream`: a new one, or one that may still stand for other work.
    pub(super) fn record(&mut self, stream: usize) -> Option<usize> {
        if self.theme != Theme::Handles && self.chance(50) {
            let reused = self.any_event();
            if reused
                .and_then(|event| self.emit(Call::Record { event, stream }))
                .is_some()
            {
                return reused;
            }
        }
        self.last_event += 1;
        let event = self.last_event;
        self.emit(Call::CreateEvent(event));
        self.emit(Call::Record { event, stream }).map(|()| event)
    }

    /// An event that stands for `access`, and for as little else as can be had.
    fn event_after(&mut self, access: Access) -> Option<usize> {
        let records = self
            .model
            .events
            .iter()
            .filter_map(|(&event, it)| Some((event, it.as_ref()?)));
        let covering = records.filter(|(_, record)| record.clock.includes(&access));
        let earliest = covering.min_by_key(|(_, record)| record.clock.at(access.stream));
        let earliest = earliest.map(|(event, _)| event);
        match self.model.streams.contains_key(&access.stream) {
            true if earliest.is_none() || self.chance(30) => self.record(access.stream),
            _ => earliest,
        }
    }

    /// Makes `stream` wait for `access`. The event may then be put to another use, which must not
    /// affect the wait, even if the stream has yet to get to it.
    fn wait_in(&mut self, stream: usize, access: Access) -> Option<()> {
        let (event, meddles) = (self.event_after(access)?, self.chance(40));
        self.stall(stream, if meddles { 60 } else { 5 }, 3);
        self.wait_needlessly(stream, access);
        self.emit(Call::Wait { stream, event })?;
        self.wait_needlessly(stream, access);
        if meddles {
            match self
                .any_stream()
                .filter(|&other| other != stream && other != access.stream)
            {
                Some(stream) if self.chance(80) => self.emit(Call::Record { event, stream }),
                _ => self.emit(Call::DestroyEvent(event)),
            };
        }
        Some(())
    }

    /// Now and then gives `stream` a row of waits, none of which stands for `access`. The one that
    /// does is then among many.
    fn wait_needlessly(&mut self, stream: usize, access: Access) {
        if !self.chance(8) {
            return;
        }
        let is_needless = |it: &Record| !it.clock.includes(&access);
        let events = (self.model.events.iter())
            .filter(|(_, record)| record.as_ref().is_some_and(is_needless));
        let events: Vec<_> = events.map(|(&event, _)| event).collect();
        for _ in 0..self.rng.usize(..MOST_WAITS) {
            if let Some(event) = self.pick(&events) {
                self.emit(Call::Wait { stream, event });
            }
        }
    }

    /// Puts what comes next in `stream`, or else on the host, after `access`.
    fn follow(&mut self, mut access: Access, stream: Option<usize>) -> Option<()> {
        if !self.claims(C::EVENTS) {
            return self.emit(Call::SynchronizeStream(access.stream));
        }
        let relay = self
            .any_stream()
            .filter(|&it| it != access.stream && Some(it) != stream);
        let mut event = None;
        if let Some(relay) = relay.filter(|_| self.chance(20)) {
            // The order passes through a third stream, which may have no work of its own.
            self.wait_in(relay, access)?;
            (access.stream, event) = (relay, self.record(relay));
        }
        match (stream, event) {
            (Some(stream), Some(event)) => return self.emit(Call::Wait { stream, event }),
            (Some(stream), None) if self.chance(85) => return self.wait_in(stream, access),
            _ => {}
        }
        if self.chance(35) && self.emit(Call::SynchronizeStream(access.stream)).is_some() {
            return Some(());
        }
        let event = event.or_else(|| self.event_after(access))?;
        let wait = if self.chance(50) {
            Call::Poll
        } else {
            Call::SynchronizeEvent
        };
        self.emit(wait(event))
    }

    /// Waits for whatever stands in the way of using `span` in `stream`, or else on the host.
    pub(super) fn clear(&mut self, span: Span, writes: bool, stream: Option<usize>) -> Option<()> {
        while let Some(access) = self.model.race(span, writes, stream) {
            self.follow(access, stream)?;
        }
        Some(())
    }

    /// The host waits for a recent download, which it then compares.
    pub(super) fn settle(&mut self) -> Option<()> {
        let to_host = |it: &Access| it.writes && self.model.buffers[&it.span.buffer].kind.is_host();
        let downloads: Vec<_> = self.model.pending.iter().copied().filter(to_host).collect();
        let access = self.pick_recent(&downloads)?;
        self.follow(access, None)
    }

    /// Records an event in `stream`, and many more in another before it waits for the first.
    pub(super) fn crowd_event(&mut self, stream: usize) -> Option<()> {
        let (event, other) = (self.record(stream)?, self.any_stream()?);
        let room = MOST_EVENTS.saturating_sub(self.model.events.len());
        for _ in 0..room.min(70 << self.rng.usize(..3)) {
            self.record(other);
        }
        self.emit(Call::SynchronizeEvent(event))
    }

    /// Several threads wait at once for what is now in `stream`.
    pub(super) fn wait_together(&mut self, stream: usize) -> Option<()> {
        let wait = match self.chance(60) {
            true => Call::SynchronizeEvent(self.record(stream)?),
            false => Call::SynchronizeStream(stream),
        };
        self.emit(wait)?;
        self.steps.last_mut()?.threads = 3;
        Some(())
    }

    pub(super) fn query(&mut self) -> Option<()> {
        let event = self.any_event()?;
        self.emit(Call::Query(event))
    }

    pub(super) fn record_anywhere(&mut self) -> Option<()> {
        let stream = self.any_stream()?;
        self.record(stream).map(drop)
    }

    pub(super) fn destroy_event(&mut self) -> Option<()> {
        let event = self.any_event()?;
        self.emit(Call::DestroyEvent(event))
    }

    /// Destroys a stream, with whatever work it has, and makes another.
    pub(super) fn replace_stream(&mut self) -> Option<()> {
        let stream = self.any_stream().filter(|&it| it > SHARED_STREAM)?;
        match self.claims(C::EVENTS) {
            true => self.record(stream).map(drop),
            false => self.emit(Call::SynchronizeStream(stream)),
        };
        self.emit(Call::DestroyStream(stream))?;
        self.streams.retain(|&it| it != stream);
        self.add_stream();
        Some(())
    }

    pub(super) fn ask_about_stream(&mut self) -> Option<()> {
        let stream = self.any_stream()?;
        match self.claims(C::CAPTURE) && self.chance(70) {
            true => self.emit(Call::IsCapturing(stream)),
            false => self.emit(Call::SynchronizeStream(stream)),
        }
    }
}
