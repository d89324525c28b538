//! Makes a script's calls on the driver, and compares what they give with the model.
//!
//! The model has worked everything out beforehand, so the calls follow each other closely and the
//! device stays behind the host.

use std::collections::BTreeMap;

use accelerator_api::{Capabilities, ErrorKind, EventHandle, StreamHandle};

use super::model::{Expected, Model};
use super::noise;
use super::step::{Call, DEFAULT_STREAM, Kind, Run, SHARED_STREAM, STALLABLE, Span, Step};
use super::{MOST_SCRIPTS, Script};
use crate::buffer::{Buffer, GIB, MIB};
use crate::checks::{IMPOSSIBLE, lies_at, on_new_thread, on_threads, refused, reported};
use crate::rig::{Held, Memory, Rig};
use crate::verdict::{Stop, Verdict, ensure};

/// What is made once, and serves every program.
#[derive(Debug)]
pub struct Fixtures {
    shared_stream: Option<StreamHandle>,
    /// The source of the uploads that stall a stream, and a place for each such stream's to go.
    ballast: Option<(Buffer, Memory)>,
    /// The largest allocation, and its length.
    pub largest: Option<(Memory, usize)>,
}

impl Fixtures {
    pub fn new(rig: &Rig) -> Verdict<Self> {
        let shared_stream = rig
            .claims(Capabilities::STREAMS)
            .then(|| rig.stream())
            .transpose()?;
        let (mut ballast, mut largest) = (None, None);
        if rig.claims(Capabilities::COPIES) {
            let len = rig
                .info()
                .total_memory
                .map_or(MIB, |total| MIB.min(total as usize / 256));
            ballast = Some((
                rig.pinned(len)?,
                rig.alloc_device(MOST_SCRIPTS * STALLABLE * len)?,
            ));
            let mut len = 4 * GIB + 16 * MIB;
            while largest.is_none() && len > 64 * MIB {
                largest = rig.alloc_if_room(len)?.map(|memory| (memory, len));
                len /= 2;
            }
        }
        Ok(Self {
            shared_stream,
            ballast,
            largest,
        })
    }
}

/// A registration or a pinned allocation, and its device address once that has been asked for.
struct Pinned {
    span: Span,
    buffer: Buffer,
    address: Option<u64>,
}

/// The driver's objects that a script's numbers stand for.
pub struct Runner<'a> {
    rig: &'a Rig,
    fixtures: &'a Fixtures,
    /// The script's number in its program.
    number: usize,
    /// Shifts every pattern, so that what an earlier run left in memory cannot pass for this one's.
    shift: usize,
    hosts: BTreeMap<usize, Buffer>,
    devices: BTreeMap<usize, Memory>,
    /// How each buffer is freed. A pageable one is only unmapped.
    held: BTreeMap<usize, Held>,
    mappings: BTreeMap<usize, Buffer>,
    pinned: Vec<Pinned>,
    streams: BTreeMap<usize, StreamHandle>,
    events: BTreeMap<usize, EventHandle>,
}

impl<'a> Runner<'a> {
    pub fn new(rig: &'a Rig, fixtures: &'a Fixtures, number: usize, shift: usize) -> Self {
        let mut streams = BTreeMap::from([(DEFAULT_STREAM, StreamHandle(0))]);
        streams.extend(fixtures.shared_stream.map(|it| (SHARED_STREAM, it)));
        Self {
            rig,
            fixtures,
            number,
            shift,
            hosts: BTreeMap::new(),
            devices: BTreeMap::new(),
            held: BTreeMap::new(),
            mappings: BTreeMap::new(),
            pinned: Vec::new(),
            streams,
            events: BTreeMap::new(),
        }
    }

    /// A script that is `demanding` ends early as unsupported if the driver runs out of memory.
    pub fn run(mut self, script: &Script, demanding: bool) -> Verdict {
        for (done, (step, expected)) in script.iter().enumerate() {
            let Err(mut stop) = self.take(step, expected) else {
                continue;
            };
            if let Stop::Failed { actual, .. } = &mut stop {
                *actual = format!("at `{step}`, {actual}");
            }
            if demanding {
                stop = stop.excuse_shortage();
            }
            if let Stop::Unsupported(_) = stop {
                self.abandon(&script[..done], step)?;
            }
            return Err(stop);
        }
        Ok(())
    }

    /// Gives back what the steps that were `taken` made. Some of `failed` may have been queued.
    fn abandon(&mut self, taken: &[(Step, Expected)], failed: &Step) -> Verdict {
        let mut model = Model::new();
        taken
            .iter()
            .for_each(|(step, _)| _ = model.apply(&step.call));
        if let Call::Copy { .. } | Call::Stall { .. } = failed.call {
            model.apply(&failed.call);
        }
        (model.clean_up().iter()).try_for_each(|call| self.change(call, &Expected::default()))
    }

    fn take(&mut self, Step { call, threads }: &Step, expected: &Expected) -> Verdict {
        match threads {
            0 => self.change(call, expected),
            1 => on_new_thread(|| self.change(call, expected)),
            _ => on_threads(*threads, |_| self.ask(call, expected)).map(drop),
        }
    }

    /// `span` with the token of what pins it.
    fn host(&self, span: Span) -> Buffer {
        match self.pinned.iter().find(|it| it.span.contains(span)) {
            Some(it) => it.buffer.part(span.start - it.span.start, span.len),
            None => self.hosts[&span.buffer].part(span.start, span.len),
        }
    }

    fn write(&self, span: Span, pattern: usize) {
        noise::write(self.host(span), self.shift + pattern + span.start);
    }

    fn pin(&mut self, span: Span, buffer: Buffer) {
        self.pinned.push(Pinned {
            span,
            buffer,
            address: None,
        });
    }

    fn allocate(&mut self, whole: Span, kind: Kind, pattern: usize) -> Verdict {
        let (
            rig,
            Span {
                buffer: number,
                len,
                ..
            },
        ) = (self.rig, whole);
        let host = match kind {
            Kind::Pageable => {
                let mapping = Buffer::map(len + rig.unit())?;
                self.mappings.insert(number, mapping);
                mapping.aligned(rig.unit(), len)
            }
            Kind::Pinned(flags) => {
                let buffer = rig.alloc_host(len, flags)?;
                self.held.insert(number, Held::Host(buffer));
                self.pin(whole, buffer);
                buffer
            }
            Kind::Managed => {
                let buffer = rig.alloc_managed(len)?;
                self.held.insert(number, Held::Managed(buffer));
                buffer
            }
            Kind::Device => {
                let memory = rig.alloc_device(len)?;
                self.held.insert(number, Held::Memory(memory));
                self.devices.insert(number, memory);
                return Ok(());
            }
            Kind::Largest => {
                self.devices
                    .extend(self.fixtures.largest.map(|(memory, _)| (number, memory)));
                return Ok(());
            }
        };
        self.hosts.insert(number, host);
        self.write(whole, pattern);
        Ok(())
    }

    fn pieces(&self, run: &Run) -> impl Iterator<Item = (Buffer, Memory)> + use<> {
        let (
            host,
            Run {
                pieces, by_address, ..
            },
        ) = (self.host(run.host), *run);
        let memory = self.devices[&run.device.buffer].at(run.device.start);
        let memory = if by_address {
            memory.by_address()
        } else {
            memory
        };
        (0..pieces).map(move |piece| {
            let (start, end) = (
                host.len() * piece / pieces,
                host.len() * (piece + 1) / pieces,
            );
            (host.part(start, end - start), memory.at(start))
        })
    }

    /// Makes any call.
    fn change(&mut self, call: &Call, expected: &Expected) -> Verdict {
        let rig = self.rig;
        match *call {
            Call::Open => {
                let again = rig.driver.open(rig.device.ordinal())?;
                let (first, info) = (rig.info(), again.info());
                ensure!(info == first, format!("{first:?}"), "{info:?}");
            }
            Call::AllocateTooMuch => refused(
                rig.device.alloc_device(IMPOSSIBLE),
                &[ErrorKind::OutOfMemory],
            )?,
            Call::Allocate(whole, kind, pattern) => self.allocate(whole, kind, pattern)?,
            Call::Free(buffer) => {
                self.pinned.retain(|it| it.span.buffer != buffer);
                self.held
                    .remove(&buffer)
                    .map_or(Ok(()), |it| rig.release(it))?;
                self.mappings
                    .remove(&buffer)
                    .map_or(Ok(()), Buffer::unmap)?;
            }
            Call::Remap(buffer, pattern) => {
                let len = self.hosts[&buffer].remap()?.len();
                self.write(Span::of(buffer, 0..len), pattern);
            }
            Call::Write(span, pattern) => self.write(span, pattern),
            Call::Register(span, flags) => self.pin(span, rig.register_as(self.host(span), flags)?),
            Call::Unregister(span) => {
                rig.unregister(self.host(span))?;
                self.pinned.retain(|it| it.span != span);
            }
            Call::DevicePointer(span) => {
                let part = self.host(span);
                let whole = self.pinned.iter_mut().find(|it| it.span.contains(span));
                let whole = whole.expect("the model asks only about pinned memory");
                let start = whole
                    .address
                    .map_or_else(|| rig.device_pointer(whole.buffer), Ok)?;
                whole.address = Some(start);
                lies_at(rig, part, start, span.start - whole.span.start)?;
            }
            Call::Advise(span, advice, location) => {
                rig.advise(self.host(span), advice, location)?
            }
            Call::Prefetch { stream, span, to } => {
                rig.prefetch(self.streams[&stream], self.host(span), to)?
            }
            Call::CreateStream(stream) => _ = self.streams.insert(stream, rig.stream()?),
            Call::DestroyStream(stream) => rig.release(Held::Stream(self.streams[&stream]))?,
            Call::CreateEvent(event) => _ = self.events.insert(event, rig.event()?),
            Call::DestroyEvent(event) => rig.release(Held::Event(self.events[&event]))?,
            Call::Record { event, stream } => {
                rig.record(self.events[&event], self.streams[&stream])?
            }
            Call::Wait { stream, event } => {
                rig.wait_event(self.streams[&stream], self.events[&event])?
            }
            Call::Stall { stream, copies } => {
                let (from, memory) = self.fixtures.ballast.expect("the device claims copies");
                let to = memory.at((self.number * STALLABLE + stream) * from.len());
                (0..copies).try_for_each(|_| rig.upload(self.streams[&stream], from, to))?;
            }
            Call::Copy {
                stream,
                direction,
                batched,
                ref runs,
            } => {
                let ends = runs.iter().flat_map(|run| self.pieces(run));
                rig.copy_all(self.streams[&stream], direction, batched, ends)?;
            }
            _ => self.ask(call, expected)?,
        }
        Ok(())
    }

    /// Makes a call that waits or asks, which several threads may make at once.
    fn ask(&self, call: &Call, expected: &Expected) -> Verdict {
        let (rig, mut answer) = (self.rig, None);
        match *call {
            Call::IsRegistered(span) => {
                reported(rig, self.host(span), expected.answer == Some(true))?
            }
            Call::IsCapturing(stream) => answer = Some(rig.is_capturing(self.streams[&stream])?),
            Call::Query(event) => answer = Some(rig.has_fired(self.events[&event])?),
            Call::Poll(event) => rig.poll(self.events[&event])?,
            Call::SynchronizeEvent(event) => rig.sleep_on(self.events[&event])?,
            Call::SynchronizeStream(stream) => rig.synchronize(self.streams[&stream])?,
            Call::Compare(_) => {}
            _ => unreachable!("`{call}` changes something"),
        }
        if let Some((answer, due)) = answer.zip(expected.answer) {
            ensure!(
                answer == due,
                format!("the answer is {due}"),
                "it is {answer}"
            );
        }
        for &(span, pattern) in expected.bytes.iter().filter(|_| answer != Some(false)) {
            let bytes = self.hosts[&span.buffer].part(span.start, span.len);
            if let Some(at) = noise::difference(bytes, self.shift + pattern + span.start) {
                return Err(Stop::failed(
                    "memory holds what the finished work put there, taken in order",
                    format!("byte {at} of {span} is wrong"),
                ));
            }
        }
        Ok(())
    }
}
