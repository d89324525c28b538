//! A device as the checks use it: every unsafe call on a driver is made here.
//!
//! The rig lists what a check has made, refuses a call on anything that is not in the list, and
//! releases the rest when the check has passed. After a failure it releases nothing, because a
//! copy may still be running; the process ends instead. What it cannot enforce, the checks keep:
//! they wait for a copy before they touch or release its memory.

use std::sync::{Mutex, MutexGuard, PoisonError};

use accelerator_api::ErrorKind::{InvalidValue, OutOfMemory};
use accelerator_api::plugin::{LoadedDriver, OpenDevice};
use accelerator_api::{
    Advice, Capabilities, CopyOp, DeviceInfo, Direction, EventHandle, Location, MemoryHandle,
    RegisterFlags, Result, StreamHandle, Token, Traits,
};

use crate::buffer::Buffer;
use crate::process::{locked_bytes, memlock_limit, page_size};
use crate::verdict::{Stop, Verdict};

/// Some of an allocation on the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Memory {
    pub handle: MemoryHandle,
    offset: usize,
    len: usize,
}

impl Memory {
    /// The bytes from `offset` on.
    pub fn at(self, offset: usize) -> Self {
        assert!(offset < self.len, "an offset lies within its allocation");
        Self {
            offset: self.offset + offset,
            len: self.len - offset,
            ..self
        }
    }

    /// The same bytes named by their address, as a framework would name them.
    pub fn by_address(self) -> Self {
        Self {
            handle: MemoryHandle(self.handle.0 + self.offset as u64),
            offset: 0,
            ..self
        }
    }

    fn op(self, host: Buffer) -> CopyOp {
        assert!(host.len() <= self.len, "a copy stays in bounds");
        CopyOp::new(host.range, host.token, self.handle, self.offset as u64)
    }
}

/// Something that must be given back to the driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Held {
    Registration(Buffer),
    Host(Buffer),
    Managed(Buffer),
    Memory(Memory),
    Stream(StreamHandle),
    Event(EventHandle),
}

#[derive(Debug)]
pub struct Rig {
    pub driver: LoadedDriver,
    pub device: OpenDevice,
    held: Mutex<Vec<Held>>,
    /// Held from counting the registrations to making one, if the device limits their number.
    counting: Mutex<()>,
}

impl Rig {
    pub fn open(driver: &LoadedDriver, ordinal: u32) -> Result<Self> {
        Ok(Self {
            driver: driver.clone(),
            device: driver.open(ordinal)?,
            held: Mutex::default(),
            counting: Mutex::default(),
        })
    }

    pub fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    pub fn claims(&self, capabilities: Capabilities) -> bool {
        self.info().capabilities.contains(capabilities)
    }

    pub fn has(&self, traits: Traits) -> bool {
        self.info().traits.contains(traits)
    }

    fn held(&self) -> MutexGuard<'_, Vec<Held>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep<T: Copy>(&self, kind: fn(T) -> Held, made: T) -> T {
        self.held().push(kind(made));
        made
    }

    fn live_stream(&self, stream: StreamHandle) -> StreamHandle {
        let default = stream.0 == 0 && self.claims(Capabilities::BORROWED_STREAMS);
        assert!(default || self.held().contains(&Held::Stream(stream)));
        stream
    }

    fn live_event(&self, event: EventHandle) -> EventHandle {
        assert!(self.held().contains(&Held::Event(event)));
        event
    }

    /// The page size, or the device's alignment where that is larger.
    pub fn unit(&self) -> usize {
        self.info().alignment.max(page_size())
    }

    /// Fresh memory of at least `len` bytes that can be registered whole. It touches no other, so
    /// that two of them never look like the pieces of one buffer.
    pub fn map(&self, len: usize) -> Verdict<Buffer> {
        let len = len.next_multiple_of(self.info().alignment);
        Ok(Buffer::map(len + self.unit())?.aligned(self.unit(), len))
    }

    /// How many more registrations the device allows.
    pub fn registrations_left(&self) -> usize {
        let is_one = |held: &&Held| matches!(held, Held::Registration(_));
        let left = |most: usize| most.saturating_sub(self.held().iter().filter(is_one).count());
        self.info().max_registration_count.map_or(usize::MAX, left)
    }

    /// How much more may be pinned, with a quarter of `RLIMIT_MEMLOCK` to spare where it applies.
    pub fn bytes_left(&self) -> Verdict<usize> {
        Ok(match self.has(Traits::MEMLOCK_APPLIES) {
            true => memlock_limit()?.saturating_sub(locked_bytes()?) / 4 * 3,
            false => usize::MAX,
        })
    }

    /// Registers `buffer`. The inner result is the driver's answer.
    pub fn try_register(&self, buffer: Buffer, flags: RegisterFlags) -> Verdict<Result<Buffer>> {
        let (range, info) = (buffer.range, self.info());
        if let Some(most) = info.max_registration.filter(|&most| most < range.len()) {
            let len = range.len();
            let reason = format!("it registers {len} bytes, and the device's limit is {most}");
            return Err(Stop::Unsupported(reason));
        }
        let _counting = info.max_registration_count.map(|_| self.counting.lock());
        if self.registrations_left() == 0 {
            let reason = "it needs more registrations at once than the device allows";
            return Err(Stop::Unsupported(reason.into()));
        }
        assert!((range.start() | range.len()).is_multiple_of(info.alignment));
        assert!(!self.held().iter().any(|held| matches!(held,
            Held::Registration(other)
                if other.range.start() < range.end() && range.start() < other.range.end())));
        // SAFETY: the range is aligned, within the limit, overlaps nothing, and stays mapped.
        let token = unsafe { self.device.register_host_memory(range, flags) };
        Ok(token.map(|token| self.keep(Held::Registration, Buffer { range, token })))
    }

    pub fn register_as(&self, buffer: Buffer, flags: RegisterFlags) -> Verdict<Buffer> {
        // The checks fit an ordinary user's limit, unless a coarse alignment enlarges them.
        if self.unit() > page_size() && buffer.len() > self.bytes_left()? {
            let reason = "at the device's alignment, it would pin too much for RLIMIT_MEMLOCK";
            return Err(Stop::Unsupported(reason.into()));
        }
        self.try_register(buffer, flags)?.map_err(|error| {
            let (len, start) = (buffer.len(), buffer.range.start());
            Stop::refused(format!("{len} bytes at {start:#x} are registered"), error)
        })
    }

    pub fn register(&self, buffer: Buffer) -> Verdict<Buffer> {
        self.register_as(buffer, RegisterFlags::empty())
    }

    pub fn unregister(&self, buffer: Buffer) -> Result<()> {
        self.release(Held::Registration(buffer))
    }

    /// Zeroed memory for copies, pinned in the best way that the device has.
    pub fn pinned(&self, len: usize) -> Verdict<Buffer> {
        let pages = self.map(len)?;
        let registered = self
            .claims(Capabilities::REGISTER)
            .then(|| self.register(pages));
        let host_alloc = self.claims(Capabilities::HOST_ALLOC);
        let buffer = match registered {
            Some(Err(Stop::Unsupported(_))) | None if host_alloc && len <= self.bytes_left()? => {
                self.alloc_host(len, RegisterFlags::empty())?
            }
            Some(Err(Stop::Unsupported(_))) | None => pages,
            Some(registered) => registered?.part(0, len),
        };
        buffer.part(0, len).write(&vec![0; len]);
        Ok(buffer.part(0, len))
    }

    /// Device memory of `len` bytes, which is much, unless the device has no room for it.
    pub fn alloc_if_room(&self, len: usize) -> Verdict<Option<Memory>> {
        let crowds = |total: u64| len as u64 > total - total / 8;
        if self.info().total_memory.is_some_and(crowds) {
            return Ok(None);
        }
        let memory = match self.alloc_device(len) {
            Err(error) if matches!(error.kind(), OutOfMemory | InvalidValue) => return Ok(None),
            memory => memory?,
        };
        if !self.claims(Capabilities::COPIES) {
            return Ok(Some(memory));
        }
        // Some vendors find that they have no room only when the memory is first used.
        let stream = self.stream()?;
        let used = self.upload(stream, Buffer::map(1)?, memory);
        let used = used.and_then(|()| self.synchronize(stream));
        self.release(Held::Stream(stream))?;
        if used.as_ref().is_err_and(|it| it.kind() == OutOfMemory) {
            self.release(Held::Memory(memory))?;
            return Ok(None);
        }
        Ok(used.map(|()| Some(memory))?)
    }

    pub fn device_pointer(&self, mapped: Buffer) -> Result<u64> {
        // SAFETY: the checks pass live memory that was pinned as mapped, with its token.
        unsafe { self.device.device_pointer(mapped.range, mapped.token) }
    }

    pub fn alloc_host(&self, len: usize, flags: RegisterFlags) -> Verdict<Buffer> {
        let (start, token) = self.device.alloc_host(len, flags)?;
        Ok(self.keep(Held::Host, Buffer::at(start.as_ptr(), len, token)?))
    }

    pub fn alloc_managed(&self, len: usize) -> Verdict<Buffer> {
        let start = self.device.alloc_managed(len)?;
        Ok(self.keep(Held::Managed, Buffer::at(start.as_ptr(), len, Token::NONE)?))
    }

    pub fn alloc_device(&self, len: usize) -> Result<Memory> {
        let (handle, offset) = (self.device.alloc_device(len)?, 0);
        let memory = Memory {
            handle,
            offset,
            len,
        };
        Ok(self.keep(Held::Memory, memory))
    }

    pub fn stream(&self) -> Result<StreamHandle> {
        Ok(self.keep(Held::Stream, self.device.create_stream()?))
    }

    pub fn event(&self) -> Result<EventHandle> {
        Ok(self.keep(Held::Event, self.device.create_event()?))
    }

    pub fn synchronize(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.device.synchronize_stream(self.live_stream(stream)) }
    }

    pub fn is_capturing(&self, stream: StreamHandle) -> Result<bool> {
        // SAFETY: the stream is live.
        unsafe { self.device.is_capturing(self.live_stream(stream)) }
    }

    pub fn record(&self, event: EventHandle, stream: StreamHandle) -> Result<()> {
        let (event, stream) = (self.live_event(event), self.live_stream(stream));
        // SAFETY: both are live, and no check shares an event while it records it.
        unsafe { self.device.record_event(event, stream) }
    }

    /// A new event that stands for the work now in `stream`.
    pub fn mark(&self, stream: StreamHandle) -> Result<EventHandle> {
        let event = self.event()?;
        self.record(event, stream).map(|()| event)
    }

    /// Asks after a recorded event until it has fired. The suite's time limit ends the wait.
    pub fn poll(&self, event: EventHandle) -> Result<()> {
        while !self.has_fired(event)? {
            std::thread::yield_now();
        }
        Ok(())
    }

    pub fn has_fired(&self, event: EventHandle) -> Result<bool> {
        // SAFETY: the event is live, and the checks record it first.
        unsafe { self.device.query_event(self.live_event(event)) }
    }

    pub fn sleep_on(&self, event: EventHandle) -> Result<()> {
        // SAFETY: the event is live, and the checks record it first.
        unsafe { self.device.synchronize_event(self.live_event(event)) }
    }

    pub fn wait_event(&self, stream: StreamHandle, event: EventHandle) -> Result<()> {
        let (event, stream) = (self.live_event(event), self.live_stream(stream));
        // SAFETY: both are live, and the checks record the event first.
        unsafe { self.device.wait_event(stream, event) }
    }

    pub fn upload(&self, stream: StreamHandle, from: Buffer, to: Memory) -> Result<()> {
        self.copy(stream, Direction::Upload, &to.op(from))
    }

    pub fn download(&self, stream: StreamHandle, from: Memory, to: Buffer) -> Result<()> {
        self.copy(stream, Direction::Download, &from.op(to))
    }

    fn copy(&self, stream: StreamHandle, direction: Direction, op: &CopyOp) -> Result<()> {
        // SAFETY: the stream is live, both ends are in bounds, and they outlive the copy.
        unsafe { self.device.copy(self.live_stream(stream), direction, op) }
    }

    /// Puts a copy between each pair of `ends` in `stream`, in one call or in a call for each.
    pub fn copy_all(
        &self,
        stream: StreamHandle,
        direction: Direction,
        batched: bool,
        ends: impl IntoIterator<Item = (Buffer, Memory)>,
    ) -> Result<()> {
        let mut ops = ends.into_iter().map(|(host, memory)| memory.op(host));
        if !batched {
            return ops.try_for_each(|op| self.copy(stream, direction, &op));
        }
        let ops: Vec<_> = ops.collect();
        let stream = self.live_stream(stream);
        // SAFETY: the stream is live, all ends are in bounds, and they outlive the copies.
        unsafe { self.device.copy_batch(stream, direction, &ops) }
    }

    /// Copies `from` to the device and back into `to`, waiting after each leg.
    pub fn round_trip(&self, from: Buffer, to: Buffer) -> Result<()> {
        let (stream, memory) = (self.stream()?, self.alloc_device(from.len())?);
        self.upload(stream, from, memory)?;
        self.synchronize(stream)?;
        self.download(stream, memory, to)?;
        self.synchronize(stream)?;
        self.release(Held::Memory(memory))?;
        self.release(Held::Stream(stream))
    }

    /// Fails unless copies, if the device has them, can read and write `buffer`.
    pub fn copies_reach(&self, buffer: Buffer) -> Verdict {
        if !self.claims(Capabilities::COPIES) {
            return Ok(());
        }
        let (len, other) = (buffer.len(), Buffer::map(buffer.len())?);
        self.round_trip(buffer.fill(101), other)?;
        other.holds_pattern(101, &format!("an upload reads these {len} bytes"))?;
        self.round_trip(other.fill(102), buffer)?;
        buffer.holds_pattern(102, &format!("a download writes these {len} bytes"))
    }

    pub fn advise(&self, managed: Buffer, advice: Advice, location: Location) -> Result<()> {
        // SAFETY: the checks pass part of a live managed allocation.
        unsafe { self.device.advise(managed.range, advice, location) }
    }

    pub fn prefetch(&self, stream: StreamHandle, managed: Buffer, to: Location) -> Result<()> {
        let stream = self.live_stream(stream);
        // SAFETY: the stream is live, and the checks pass part of a live managed allocation.
        unsafe { self.device.prefetch(stream, managed.range, to) }
    }

    /// Gives back something that no copy uses.
    pub fn release(&self, thing: Held) -> Result<()> {
        let mut held = self.held();
        let index = held.iter().rposition(|&known| known == thing);
        held.remove(index.expect("only what is held is released"));
        drop(held);
        let device = &self.device;
        // SAFETY: it was live until now, exactly so, and the checks wait for its copies first.
        unsafe {
            match thing {
                Held::Registration(it) => device.unregister_host_memory(it.range, it.token),
                Held::Host(it) => device.free_host(it.range, it.token),
                Held::Managed(it) => device.free_managed(it.range),
                Held::Memory(it) => device.free_device(it.handle),
                Held::Stream(it) => device.destroy_stream(it),
                Held::Event(it) => device.destroy_event(it),
            }
        }
    }

    /// Waits for every stream, then gives everything back.
    pub fn release_all(&self) -> Result<()> {
        let held = self.held().clone();
        for thing in &held {
            if let Held::Stream(stream) = thing {
                self.synchronize(*stream)?;
            }
        }
        held.into_iter().rev().try_for_each(|it| self.release(it))
    }
}
