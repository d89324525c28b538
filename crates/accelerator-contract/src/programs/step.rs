//! The language of the random programs, and how it is printed.
//!
//! Buffers, streams and events are numbered within a script, and a number is never used twice.

use std::fmt;
use std::ops::Range;

use accelerator_api::{Advice, Direction, Location, RegisterFlags};

/// The device's default stream, which every script has if the device claims borrowed streams.
pub const DEFAULT_STREAM: usize = 0;
/// A stream that all the scripts of a program use at once.
pub const SHARED_STREAM: usize = 1;
/// Only the streams below this number can be stalled, because each needs device memory for that.
pub const STALLABLE: usize = 8;

/// Some bytes of a buffer, on the host or on the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub buffer: usize,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn of(buffer: usize, range: Range<usize>) -> Self {
        let (start, len) = (range.start, range.len());
        Self { buffer, start, len }
    }

    pub fn end(self) -> usize {
        self.start + self.len
    }

    pub fn range(self) -> Range<usize> {
        self.start..self.end()
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer && self.start < other.end() && other.start < self.end()
    }

    pub fn contains(self, other: Self) -> bool {
        self.buffer == other.buffer && self.start <= other.start && other.end() <= self.end()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Pageable,
    Pinned(RegisterFlags),
    Managed,
    Device,
    /// The largest device allocation. It is made once, and lent to one program after another.
    Largest,
}

impl Kind {
    pub fn is_host(self) -> bool {
        !matches!(self, Self::Device | Self::Largest)
    }
}

/// Two spans of one length, copied as `pieces` consecutive copies or entries of a batch.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    pub host: Span,
    pub device: Span,
    pub pieces: usize,
    /// The device's end is named by its address, and not by its allocation and an offset.
    pub by_address: bool,
}

impl Run {
    /// Its source and its destination.
    pub fn ends(&self, direction: Direction) -> (Span, Span) {
        match direction {
            Direction::Upload => (self.host, self.device),
            Direction::Download => (self.device, self.host),
        }
    }
}

#[derive(Debug, Clone)]
pub enum Call {
    /// Opens the device again, and compares its facts.
    Open,
    /// Asks for more device memory than there can be, which must fail and have no effect.
    AllocateTooMuch,
    /// Makes a whole buffer. One on the host is then filled with this pattern.
    Allocate(Span, Kind, usize),
    Free(usize),
    /// Puts new pages at a pageable buffer's addresses, and fills them with this pattern.
    Remap(usize, usize),
    /// The host writes this pattern.
    Write(Span, usize),
    /// The host compares a whole buffer with the model.
    Compare(usize),
    Register(Span, RegisterFlags),
    Unregister(Span),
    IsRegistered(Span),
    DevicePointer(Span),
    Advise(Span, Advice, Location),
    Prefetch {
        stream: usize,
        span: Span,
        to: Location,
    },
    CreateStream(usize),
    DestroyStream(usize),
    SynchronizeStream(usize),
    IsCapturing(usize),
    CreateEvent(usize),
    DestroyEvent(usize),
    Record {
        event: usize,
        stream: usize,
    },
    Wait {
        stream: usize,
        event: usize,
    },
    Query(usize),
    /// Queries an event until it has fired.
    Poll(usize),
    SynchronizeEvent(usize),
    /// Keeps a stream busy with uploads that nothing else depends on.
    Stall {
        stream: usize,
        copies: usize,
    },
    Copy {
        stream: usize,
        direction: Direction,
        batched: bool,
        runs: Vec<Run>,
    },
}

#[derive(Debug, Clone)]
pub struct Step {
    pub call: Call,
    /// How many new threads make the call, or 0 if the script's own does. The script waits for
    /// them. Only a call that waits or queries is made by several.
    pub threads: usize,
}

impl From<Call> for Step {
    fn from(call: Call) -> Self {
        Self { call, threads: 0 }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b{}[{:#x}..][..{}]", self.buffer, self.start, self.len)
    }
}

fn stream_name(stream: &usize) -> String {
    match *stream {
        DEFAULT_STREAM => "default_stream".into(),
        SHARED_STREAM => "shared_stream".into(),
        number => format!("s{number}"),
    }
}

fn flag_names(flags: &RegisterFlags) -> String {
    (flags.iter_names().flat_map(|(name, _)| [", ", name])).collect()
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let s = stream_name;
        match self {
            Self::Open => write!(f, "open()"),
            Self::AllocateTooMuch => write!(f, "alloc_device(1 << 60), which fails"),
            Self::Allocate(Span { buffer, len, .. }, kind, _) => match kind {
                Kind::Pageable => write!(f, "b{buffer} = mmap({len})"),
                Kind::Pinned(flags) => {
                    write!(f, "b{buffer} = alloc_host({len}{})", flag_names(flags))
                }
                Kind::Managed => write!(f, "b{buffer} = alloc_managed({len})"),
                Kind::Device | Kind::Largest => write!(f, "b{buffer} = alloc_device({len})"),
            },
            Self::Free(buffer) => write!(f, "free(b{buffer})"),
            Self::Remap(buffer, _) => write!(f, "map new pages over b{buffer}"),
            Self::Write(span, _) => write!(f, "write {span}"),
            Self::Compare(buffer) => write!(f, "read b{buffer}"),
            Self::Register(span, flags) => {
                write!(f, "register_host_memory({span}{})", flag_names(flags))
            }
            Self::Unregister(span) => write!(f, "unregister_host_memory({span})"),
            Self::IsRegistered(span) => write!(f, "is_registered({span})"),
            Self::DevicePointer(span) => write!(f, "device_pointer({span})"),
            Self::Advise(span, advice, location) => {
                write!(f, "advise({span}, {advice:?}, {location:?})")
            }
            Self::Prefetch { stream, span, to } => {
                write!(f, "prefetch({}, {span}, {to:?})", s(stream))
            }
            Self::CreateStream(stream) => write!(f, "{} = create_stream()", s(stream)),
            Self::DestroyStream(stream) => write!(f, "destroy_stream({})", s(stream)),
            Self::SynchronizeStream(stream) => write!(f, "synchronize_stream({})", s(stream)),
            Self::IsCapturing(stream) => write!(f, "is_capturing({})", s(stream)),
            Self::CreateEvent(event) => write!(f, "e{event} = create_event()"),
            Self::DestroyEvent(event) => write!(f, "destroy_event(e{event})"),
            Self::Record { event, stream } => write!(f, "record_event(e{event}, {})", s(stream)),
            Self::Wait { stream, event } => write!(f, "wait_event({}, e{event})", s(stream)),
            Self::Query(event) => write!(f, "query_event(e{event})"),
            Self::Poll(event) => write!(f, "query_event(e{event}), until it is true"),
            Self::SynchronizeEvent(event) => write!(f, "synchronize_event(e{event})"),
            Self::Stall { stream, copies } => {
                write!(f, "keep {} busy with {copies} uploads", s(stream))
            }
            Self::Copy {
                stream,
                direction,
                batched,
                runs,
            } => {
                let name = if *batched { "copy_batch" } else { "copy" };
                write!(f, "{name}({}, {direction:?}", s(stream))?;
                for run in runs {
                    let (from, to) = run.ends(*direction);
                    write!(f, ", {from} -> {to}")?;
                    if run.pieces > 1 {
                        write!(f, " in {} pieces", run.pieces)?;
                    }
                    if run.by_address {
                        write!(f, " by address")?;
                    }
                }
                write!(f, ")")
            }
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.threads {
            0 => write!(f, "{}", self.call),
            1 => write!(f, "{}, on a new thread", self.call),
            count => write!(f, "{}, on {count} threads at once", self.call),
        }
    }
}
