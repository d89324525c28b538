//! One direction's stream, and the copies in it, whose bytes are bounded.
//!
//! No lock is held while the driver is called or the caller's memory is dropped.

use std::collections::VecDeque;
use std::sync::Weak;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::CopyStats;
use super::memory::Source;
use crate::base::Result;
use crate::lifetime::Fence;
use crate::transfer::{Stream, StreamFence};

pub(super) struct Lane {
    pub(super) stream: Stream,
    bound: u64,
    progress: Mutex<Progress>,
    /// Signalled when a [`Room`] is filled or given up.
    room_settled: Condvar,
}

#[derive(Default)]
struct Progress {
    /// Oldest first.
    flights: VecDeque<Flight>,
    stats: CopyStats,
}

#[derive(Clone)]
struct Flight {
    number: u64,
    bytes: u64,
    end: StreamFence,
    /// The device memory that an offload frees.
    source: Option<Weak<dyn Source>>,
}

/// Bytes that count as in flight while their copy is being started.
pub(super) struct Room<'a> {
    lane: &'a Lane,
    bytes: u64,
}

impl Lane {
    pub(super) fn new(stream: Stream, bound: u64) -> Self {
        Self {
            stream,
            bound,
            progress: Mutex::default(),
            room_settled: Condvar::new(),
        }
    }

    /// Waits for the oldest copies until `len` more bytes are within the bound, or are alone.
    pub(super) fn admit(&self, len: usize) -> Result<Room<'_>> {
        let bytes = len as u64;
        let mut progress = self.progress.lock();
        loop {
            let in_flight = progress.stats.in_flight.current;
            if in_flight == 0 || in_flight.saturating_add(bytes) <= self.bound {
                progress.stats.in_flight.add(bytes);
                return Ok(Room { lane: self, bytes });
            }
            match progress.flights.front().cloned() {
                Some(oldest) => MutexGuard::unlocked(&mut progress, || self.finish(&oldest))?,
                None => self.room_settled.wait(&mut progress),
            }
        }
    }

    /// Makes the lane's later copies wait for the work now in `stream`.
    pub(super) fn follow(&self, stream: &Stream) -> Result<()> {
        let ordered = stream.record().and_then(|now| self.stream.wait_for(&now));
        self.counting_failure(ordered)
    }

    /// Lands the copies that have ended.
    pub(super) fn collect(&self) {
        while let Some(oldest) = self.oldest().filter(|oldest| oldest.end.has_passed()) {
            self.land(&oldest);
        }
    }

    /// Waits for the copies started so far, and lands them.
    pub(super) fn drain(&self) -> Result<()> {
        let started = self.stats().count;
        while let Some(oldest) = self.oldest().filter(|oldest| oldest.number < started) {
            self.finish(&oldest)?;
        }
        Ok(())
    }

    /// Sleeps until one of the lane's copies has ended.
    pub(super) fn wait(&self, end: &StreamFence) -> Result<()> {
        let since = Instant::now();
        let ended = end.wait();
        self.progress.lock().stats.wait_seconds += since.elapsed().as_secs_f64();
        self.counting_failure(ended)
            .map_err(|error| error.context("cannot tell whether a copy has ended"))
    }

    pub(super) fn counting_failure<T, E>(&self, result: Result<T, E>) -> Result<T, E> {
        result.inspect_err(|_| self.progress.lock().stats.failures += 1)
    }

    pub(super) fn stats(&self) -> CopyStats {
        self.progress.lock().stats
    }

    fn oldest(&self) -> Option<Flight> {
        self.progress.lock().flights.front().cloned()
    }

    fn finish(&self, flight: &Flight) -> Result<()> {
        self.wait(&flight.end).inspect_err(|_| {
            if let Some(source) = flight.source.as_ref().and_then(Weak::upgrade) {
                source.keep();
            }
        })?;
        self.land(flight);
        Ok(())
    }

    /// `flight` has ended. Another thread may have seen that first.
    fn land(&self, flight: &Flight) {
        let mut progress = self.progress.lock();
        if (progress.flights.front()).is_some_and(|oldest| oldest.number == flight.number) {
            progress.flights.pop_front();
            progress.stats.in_flight.current -= flight.bytes;
        }
        drop(progress);
        if let Some(source) = flight.source.as_ref().and_then(Weak::upgrade) {
            source.release();
        }
    }
}

impl Room<'_> {
    /// The copy has started, and ends at `end`.
    pub(super) fn fill(mut self, end: StreamFence, source: Option<Weak<dyn Source>>) {
        let bytes = std::mem::take(&mut self.bytes);
        let mut progress = self.lane.progress.lock();
        let number = progress.stats.count;
        progress.stats.count += 1;
        progress.stats.bytes += bytes;
        progress.flights.push_back(Flight {
            number,
            bytes,
            end,
            source,
        });
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.lane.progress.lock().stats.in_flight.current -= self.bytes;
        self.lane.room_settled.notify_all();
    }
}
