//! Puts copies in a stream.

use std::sync::Arc;

use accelerator_api::{Capabilities, CopyOp, Direction, HostRange, RegisterFlags, Token};
use bytemuck::Pod;

use super::parts::tidy;
use super::pending::Park;
use super::{DeviceMemory, DeviceSpan, HostMemory, Part, Stream, StreamFence, Transfer};
use crate::base::os::between;
use crate::base::{Error, Failed, Result, config, process};
use crate::driver::Device;
use crate::lifetime::{Fence, Hold, Kind, Record, fence, index};
use crate::pin::registry::Entry;
use crate::pin::{HostSpan, Route};

type Started<T> = Result<Transfer<T>, Failed<T>>;

/// Copies between host and device. Each takes its source and then its destination, and gives them
/// back in that order.
///
/// Pinned memory is copied asynchronously. Other memory is staged through a ring of pinned
/// buffers: an upload then returns once the source has been read, and a download once it has ended.
impl Stream {
    /// Copies all of `from` to `to`, which is as long in bytes.
    pub fn upload<H: HostMemory, D: DeviceMemory>(&self, from: H, to: D) -> Started<(H, D)> {
        self.start_upload(from, to, None)
    }

    /// Copies all of `from` to `to`, which is as long in bytes.
    pub fn download<D: DeviceMemory, H: HostMemory>(&self, from: D, to: H) -> Started<(D, H)> {
        self.start_download(from, to, None)
    }

    /// Copies any number of parts, in no order among themselves, with one fence. Neighbours are
    /// merged, and the vendor's batch call is used where there is one.
    pub fn upload_parts<H: HostMemory, D: DeviceMemory>(
        &self,
        from: H,
        to: D,
        parts: &[Part],
    ) -> Started<(H, D)> {
        self.start_upload(from, to, Some(parts))
    }

    /// As [`upload_parts`](Self::upload_parts), the other way.
    pub fn download_parts<D: DeviceMemory, H: HostMemory>(
        &self,
        from: D,
        to: H,
        parts: &[Part],
    ) -> Started<(D, H)> {
        self.start_download(from, to, Some(parts))
    }

    /// Stages any slice to `offset` bytes into `to`, and returns once the slice has been read.
    pub fn upload_slice<T: Pod, D: DeviceMemory>(
        &self,
        from: &[T],
        to: D,
        offset: usize,
    ) -> Started<D> {
        let host = HostSpan::staged(from, false);
        self.copy_unowned(
            Direction::Upload,
            host,
            to,
            Some(&[Part::new(0, offset, host.len)]),
        )
    }

    /// Fills any slice from `offset` bytes into `from`, and returns when that is done.
    pub fn download_slice<D: DeviceMemory, T: Pod>(
        &self,
        from: D,
        offset: usize,
        to: &mut [T],
    ) -> Result<D, Failed<D>> {
        let host = HostSpan::staged(std::ptr::from_mut(to), true);
        let part = Part::new(0, offset, host.len);
        self.copy_unowned(Direction::Download, host, from, Some(&[part]))?
            .wait()
    }

    /// Starts a copy whose transfer owns only the device's end. The host's end is either staged, and
    /// so done with when this returns, or kept by the records that lie under it.
    pub(crate) fn copy_unowned<D: DeviceMemory>(
        &self,
        direction: Direction,
        host: HostSpan<'_>,
        memory: D,
        parts: Option<&[Part]>,
    ) -> Started<D> {
        let outcome = self.submit(direction, host, memory.span(), parts);
        self.conclude(memory, outcome, park_device)
    }

    fn start_upload<H: HostMemory, D: DeviceMemory>(
        &self,
        from: H,
        to: D,
        parts: Option<&[Part]>,
    ) -> Started<(H, D)> {
        let outcome = self.submit(Direction::Upload, from.span(), to.span(), parts);
        self.conclude((from, to), outcome, |(host, memory), fence, device| {
            park_both(host, memory, fence, device)
        })
    }

    fn start_download<D: DeviceMemory, H: HostMemory>(
        &self,
        from: D,
        to: H,
        parts: Option<&[Part]>,
    ) -> Started<(D, H)> {
        let admitted = match to.admit_download(false) {
            Ok(admitted) => admitted,
            Err(error) => return Err(Failed::new(error, (from, to))),
        };
        let (mut copies, result) = self.submit(Direction::Download, to.span(), from.span(), parts);
        copies.holds.extend(admitted);
        self.conclude(
            (from, to),
            (copies, result),
            |(memory, host), fence, device| park_both(host, memory, fence, device),
        )
    }

    fn submit(
        &self,
        direction: Direction,
        host: HostSpan<'_>,
        memory: DeviceSpan,
        parts: Option<&[Part]>,
    ) -> (Copies<'_>, Result<()>) {
        let mut copies = Copies {
            stream: self,
            direction,
            memory,
            started: false,
            holds: Vec::new(),
        };
        let result = copies
            .check(host, parts)
            .and_then(|parts| copies.queue(host, &parts));
        (copies, result)
    }

    fn conclude<T: Send + 'static>(
        &self,
        held: T,
        (copies, result): (Copies<'_>, Result<()>),
        park: Park<T>,
    ) -> Started<T> {
        if !copies.started {
            return match result {
                Ok(()) => Ok(Transfer::new(held, StreamFence::PASSED, self, park)),
                Err(error) => Err(Failed::new(error, held)),
            };
        }
        let end = self.mark();
        let error = result
            .err()
            .or_else(|| Some(end.error()?.clone().context("cannot mark the copy's end")));
        let transfer = Transfer::new(held, end, self, park);
        if !copies.holds.is_empty() {
            Hold::keep_all_until(&copies.holds, Arc::new(transfer.fence()));
        }
        // Here a program that only ever drops its transfers gets their memory back.
        fence::sweep_briefly();
        match error {
            None => Ok(transfer),
            Some(error) => Err(transfer.fail(error)),
        }
    }
}

fn park_both<H: HostMemory, D: DeviceMemory>(
    host: H,
    memory: D,
    fence: Arc<dyn Fence>,
    device: &'static Device,
) {
    // The host's end goes last, since it may poll the caller's fences, and one may panic.
    park_device(memory, Arc::clone(&fence), device);
    host.drop_after(fence);
}

/// Freeing device memory may wait for streams, which whoever sweeps the fences must not.
fn park_device<D: DeviceMemory>(memory: D, fence: Arc<dyn Fence>, device: &'static Device) {
    if std::mem::needs_drop::<D>() {
        fence::after(vec![fence], move || device.janitor.run(|| drop(memory)));
    }
}

/// Holds every buffer and region among those `found` that `parts` touch, except the one that the
/// transfer owns.
fn hold_records_under(host: HostSpan<'_>, parts: &[Part], found: &[Arc<Record>]) -> Vec<Hold> {
    // A slab's blocks are held one by one, and the raw pair's caller answers for its own copies.
    let found = Vec::from_iter(found.iter().filter(|it| {
        !matches!(it.kind, Kind::Slab | Kind::Raw)
            && host.owned.is_none_or(|owned| !std::ptr::eq(owned, &***it))
    }));
    if found.is_empty() {
        return Vec::new();
    }
    // Each entry is a part's start, and the furthest end of the parts that start no later.
    let mut reach: Vec<_> = parts
        .iter()
        .map(|it| (host.start + it.host_offset, it.len))
        .collect();
    reach.sort_unstable();
    reach.iter_mut().fold(0, |furthest, (start, len)| {
        *len = furthest.max(*start + *len);
        *len
    });
    let touched = |theirs: std::ops::Range<usize>| {
        let before = reach.partition_point(|(start, _)| *start < theirs.end);
        reach[..before]
            .last()
            .is_some_and(|(_, end)| *end > theirs.start)
    };
    found
        .iter()
        .filter_map(|record| record.hold_if(touched))
        .collect()
}

fn range_of(host: usize, part: &Part) -> HostRange {
    between(host + part.host_offset, host + part.host_offset + part.len)
}

/// The copies of one call. Whoever makes it holds both ends until they are known to have ended.
pub(super) struct Copies<'a> {
    pub(super) stream: &'a Stream,
    pub(super) direction: Direction,
    memory: DeviceSpan,
    /// The driver has been given a copy that may not have ended.
    pub(super) started: bool,
    /// These records must be given the copy's fence.
    holds: Vec<Hold>,
}

impl Copies<'_> {
    pub(super) fn device(&self) -> &'static Device {
        self.stream.accelerator().0
    }

    fn check(&self, host: HostSpan<'_>, parts: Option<&[Part]>) -> Result<Vec<Part>> {
        process::check()?;
        let (device, memory) = (self.device(), self.memory);
        device.require(Capabilities::COPIES, "copies")?;
        if memory.device != device {
            return Err(Error::invalid(format!(
                "a stream of {device} cannot copy memory of {}",
                memory.device
            )));
        }
        let writable = match self.direction {
            Direction::Upload => memory.writable,
            Direction::Download => host.writable,
        };
        if !writable {
            return Err(Error::invalid("the copy's destination is read-only"));
        }
        if parts.is_none() && host.len != memory.len {
            let message = format!(
                "the host's end has {} bytes and the device's {}; copy a part",
                host.len, memory.len
            );
            return Err(Error::invalid(message));
        }
        tidy(
            parts.unwrap_or(&[Part::new(0, 0, host.len)]),
            self.direction,
            host.len,
            memory.len,
        )
    }

    fn queue(&mut self, host: HostSpan<'_>, parts: &[Part]) -> Result<()> {
        if parts.is_empty() {
            return Ok(());
        }
        self.stream.refuse_capture("start a transfer")?;
        let found = index::overlapping(host.start..host.start + host.len);
        let holds = hold_records_under(host, parts, &found);
        match host.route {
            Route::Staged => self.stage(host.start, parts),
            Route::Pinned(entry) if !self.can_use(entry) => self.stage(host.start, parts),
            Route::ByPart => {
                let raw = (found.iter()).filter(|it| it.kind == Kind::Raw && it.is_settled());
                let records = raw.chain(holds.iter().map(|hold| &**hold)).map(|it| &**it);
                let (ops, staged) = self.divide(host.start, parts, records.chain(host.owned));
                if !staged.is_empty() {
                    self.stage(host.start, &staged)?;
                }
                if !ops.is_empty() {
                    self.holds = holds;
                }
                self.issue(&ops, true)
            }
            _ => {
                self.holds = holds;
                self.send(host, parts)
            }
        }
    }

    fn can_use(&self, entry: &Entry) -> bool {
        let forbidden =
            self.direction == Direction::Download && entry.flags.contains(RegisterFlags::READ_ONLY);
        !forbidden && !entry.is_broken() && entry.device.serves(self.device())
    }

    /// The copies for what the registrations of `records` cover of `parts`, and the gaps.
    ///
    /// Pinned bytes are never staged, since an earlier download may still be on its way to them.
    fn divide<'r>(
        &self,
        host: usize,
        parts: &[Part],
        records: impl Iterator<Item = &'r Record>,
    ) -> (Vec<CopyOp>, Vec<Part>) {
        let mut entries =
            Vec::from_iter(records.filter_map(Entry::of).filter(|it| self.can_use(it)));
        entries.sort_unstable_by_key(|entry| entry.range.start());
        let (mut ops, mut others) = (Vec::with_capacity(parts.len()), Vec::new());
        for part in parts {
            let (range, mut reached) = (range_of(host, part), part.host_offset);
            let gap = |from: usize, to: usize| {
                let device_offset = part.device_offset + (from - part.host_offset);
                (from < to).then(|| Part::new(from, device_offset, to - from))
            };
            let first = entries.partition_point(|entry| entry.range.end() <= range.start());
            let touched = entries[first..].iter();
            for entry in touched.take_while(|entry| entry.range.start() < range.end()) {
                entry.split(range, |piece, token| {
                    others.extend(gap(reached, piece.start() - host));
                    ops.push(self.op(host, part, piece, token));
                    reached = piece.end() - host;
                });
            }
            others.extend(gap(reached, part.host_offset + part.len));
        }
        (ops, others)
    }

    /// The copy of a `piece` of `part`.
    fn op(&self, host: usize, part: &Part, piece: HostRange, token: Token) -> CopyOp {
        let offset = part.device_offset + (piece.start() - host - part.host_offset);
        CopyOp::new(piece, token, self.memory.memory, offset as u64)
    }

    /// Gives the driver `parts`, which fit both ends and are not empty.
    pub(super) fn send(&mut self, host: HostSpan<'_>, parts: &[Part]) -> Result<()> {
        let mut ops = Vec::with_capacity(parts.len());
        for part in parts {
            let range = range_of(host.start, part);
            let mut push = |piece, token| ops.push(self.op(host.start, part, piece, token));
            match host.route {
                Route::Pinned(entry) => entry.split(range, push),
                _ => push(range, Token::NONE),
            }
        }
        self.issue(&ops, matches!(host.route, Route::Pinned(_)))
    }

    fn issue(&mut self, ops: &[CopyOp], are_pinned: bool) -> Result<()> {
        let (device, stream, direction) = (self.device(), self.stream.handle(), self.direction);
        // A vendor's batch call may not take pageable memory.
        if ops.len() > 1
            && device.can(Capabilities::BATCH_COPIES)
            && are_pinned
            && let most @ 2.. = config::current()?.max_batch
        {
            self.started = true;
            return ops.chunks(most).try_for_each(|batch| {
                // SAFETY: each lies within both ends and one registration, and the ends are held.
                device.call(|raw| unsafe { raw.copy_batch(stream, direction, batch) })
            });
        }
        for op in ops {
            // SAFETY: as above.
            device.call(|raw| unsafe { raw.copy(stream, direction, op) })?;
            self.started = true;
        }
        Ok(())
    }
}
