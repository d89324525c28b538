//! Phrases that copy, and the choice of their ends.

use accelerator_api::{Capabilities as C, Direction};
use rangemap::RangeSet;

use super::{Theme, Writer};
use crate::programs::step::{Call, Kind, Run, SHARED_STREAM, Span};

/// About the most pieces in one run. `huge::batch` goes further.
const MOST_PIECES: usize = 2100;

impl Writer {
    /// What queued work uses on the host, or else on the device, oldest first.
    pub(super) fn in_use(&self, on_host: bool) -> Vec<Span> {
        let on_device = |span: &Span| self.windows.iter().any(|it| it.buffer == span.buffer);
        let spans = self.model.pending.iter().map(|access| access.span);
        spans.filter(|span| on_device(span) != on_host).collect()
    }

    /// The stretches of host memory that a copy may lie within.
    fn host_stretches(&mut self) -> Vec<Span> {
        let mut stretches = self.buffers(|kind| kind == Kind::Managed);
        stretches.extend(self.model.pinned.iter().map(|&(span, _)| span));
        if stretches.is_empty() || self.chance(self.pageable) {
            let pageable = self.buffers(|kind| kind == Kind::Pageable);
            stretches.extend(pageable.into_iter().flat_map(|whole| self.gaps(whole)));
        }
        stretches
    }

    /// At most `len` bytes within one of `stretches`. They begin where `previous` ends, or among
    /// bytes that are in use, or anywhere.
    fn end(
        &mut self,
        stretches: &[Span],
        on_host: bool,
        previous: Option<Span>,
        len: usize,
    ) -> Option<Span> {
        let near = match previous {
            Some(it) if self.chance(50) => Some(Span::of(it.buffer, it.end()..it.end() + len)),
            _ if self.chance(if on_host { 35 } else { 70 }) => {
                let used = self.pick_recent(&self.in_use(on_host));
                used.map(|used| Span {
                    len,
                    ..self.part_of(used, len)
                })
            }
            _ => None,
        };
        let around = |near: Span| {
            stretches
                .iter()
                .find(|it| it.contains(Span { len: 1, ..near }))
        };
        match near.and_then(|near| Some((near, around(near)?))) {
            Some((near, stretch)) => Some(Span::of(
                near.buffer,
                near.start..near.end().min(stretch.end()),
            )),
            None => self
                .pick(stretches)
                .map(|stretch| self.part_of(stretch, len)),
        }
    }

    fn run(&mut self, stretches: &[Span], previous: Option<Run>) -> Option<Run> {
        let crowded = self.theme == Theme::Pieces && self.chance(3);
        let len = match crowded || self.theme == Theme::Lengths {
            true => self.scale - self.size(self.scale / 8),
            false => self.size(self.scale),
        };
        let mut device = self.end(
            &self.windows.clone(),
            false,
            previous.map(|it| it.device),
            len,
        )?;
        let host = self.end(stretches, true, previous.map(|it| it.host), device.len)?;
        device.len = host.len;
        let pieces = match crowded {
            true => 1 + (MOST_PIECES >> self.rng.usize(..3)),
            false if self.chance(5) => self.size(32),
            false => 1,
        };
        let by_address = self.claims(C::RAW_ADDRESSES) && self.chance(10);
        Some(Run {
            host,
            device,
            pieces: pieces.min(host.len),
            by_address,
        })
    }

    pub(super) fn copy(&mut self) -> Option<()> {
        // A copy that carries on from the last one tempts a driver to merge the two.
        let last = self.last_copy;
        let last = last.filter(|it| self.streams.contains(&it.0) && self.chance(25));
        let (stream, stretches) = (self.any_stream()?, self.host_stretches());
        let unwritten = |it: &Span| self.model.buffers[&it.buffer].contents.is_empty();
        let direction = match self.windows.iter().all(unwritten) || self.chance(50) {
            true => Direction::Upload,
            false => Direction::Download,
        };
        let (stream, direction) = last.map_or((stream, direction), |it| (it.0, it.1));
        let batched = self.claims(C::BATCH_COPIES) && self.chance(self.batches);
        let mut runs: Vec<Run> = Vec::new();
        for _ in 0..if batched { self.size(8) } else { 1 } {
            let run = self.run(&stretches, runs.last().copied().or(last.map(|it| it.2)))?;
            let (_, to) = run.ends(direction);
            if self.model.is_writable(to)
                && !runs.iter().any(|it| it.ends(direction).1.overlaps(to))
            {
                runs.push(run);
            }
        }

        let idle = !self
            .model
            .pending
            .iter()
            .any(|access| access.stream == stream);
        for (from, to) in runs.iter().map(|run| run.ends(direction)) {
            self.clear(from, false, Some(stream))?;
            self.clear(to, true, Some(stream))?;
        }
        // Threads take a while to start, so a copy that several will wait for needs a long stall.
        let awaited = direction == Direction::Download && self.chance(2);
        match awaited {
            true => self.stall(stream, 100, 64),
            false => self.stall(stream, if idle { 30 } else { 8 }, 16),
        }
        self.last_copy = runs.last().map(|&run| (stream, direction, run));
        self.emit(Call::Copy {
            stream,
            direction,
            batched,
            runs,
        })?;
        if awaited {
            return self.wait_together(stream);
        }
        if self.theme == Theme::Handles && direction == Direction::Download && self.chance(15) {
            return self.crowd_event(stream);
        }
        self.chance(20).then(|| self.record(stream)).map(drop)
    }

    /// Copies a run in two halves. Between them, the stream waits for another that writes where the
    /// second half goes, so the halves cannot be merged.
    pub(super) fn copy_around_a_wait(&mut self) -> Option<()> {
        let (stream, other) = (self.any_stream()?, self.any_stream()?);
        let (stretches, upload) = (self.host_stretches(), self.chance(50));
        let run = self.run(&stretches, None).filter(|it| it.host.len > 1)?;
        let len = run.host.len / 2;
        let halves = |it: Span| [it.start, it.start + len].map(|start| Span { start, len, ..it });
        let (host, device) = (halves(run.host), halves(run.device));
        for (stream, from, to) in [(stream, 0, 0), (other, 0, 1), (stream, 1, 1)] {
            let (direction, host, device) = match upload {
                true => (Direction::Upload, host[from], device[to]),
                false => (Direction::Download, host[to], device[from]),
            };
            self.clear(host, !upload, Some(stream))?;
            self.clear(device, upload, Some(stream))?;
            self.plain_copy(stream, direction, host, device);
        }
        Some(())
    }

    fn plain_copy(&mut self, stream: usize, direction: Direction, host: Span, device: Span) {
        let (pieces, by_address, batched) = (1, false, false);
        let runs = vec![Run {
            host,
            device,
            pieces,
            by_address,
        }];
        self.emit(Call::Copy {
            stream,
            direction,
            batched,
            runs,
        });
    }

    /// Gives `window` known contents, so that a stray write to it shows.
    pub(super) fn fill(&mut self, window: Span) {
        if self.claims(C::COPIES)
            && self.theme != Theme::Lengths
            && self.clear(window, true, None).is_some()
        {
            let source = self.allocate(Kind::Pageable, window.len);
            self.plain_copy(SHARED_STREAM, Direction::Upload, source, window);
            self.emit(Call::SynchronizeStream(SHARED_STREAM));
            self.emit(Call::Free(source.buffer));
        }
    }

    /// Waits for all work, and compares every byte that the model knows, on both sides.
    pub(super) fn compare_everything(&mut self) {
        for call in self.model.waits() {
            self.emit(call);
        }
        for whole in self.buffers(Kind::is_host) {
            self.emit(Call::Compare(whole.buffer));
        }
        for whole in self.buffers(|kind| !kind.is_host()) {
            let contents = self.model.buffers[&whole.buffer].contents.iter();
            for range in RangeSet::from_iter(contents.map(|(range, _)| range.clone())) {
                let host = self.allocate(Kind::Pageable, range.len());
                let device = Span::of(whole.buffer, range);
                self.plain_copy(SHARED_STREAM, Direction::Download, host, device);
                self.emit(Call::SynchronizeStream(SHARED_STREAM));
            }
        }
    }
}
