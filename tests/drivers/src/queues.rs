//! The model's streams and events, and the faults in their order.
//!
//! Work runs as late as the rules allow: only when something waits for it or polls it. So a driver
//! that reports work finished early is caught every time, whatever the machine's load. Under
//! `FAULT=threads` each stream has a thread that runs its work at once, as most drivers' have.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::fault;

/// A stream, and how many pieces of its work come before the point.
type Point = (u64, usize);

static QUEUES: LazyLock<Mutex<Queues>> = LazyLock::new(Mutex::default);
/// A stream's thread has finished a piece of work.
static PROGRESS: Condvar = Condvar::new();

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Transfer {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

impl Transfer {
    pub fn run(self) {
        // SAFETY: the caller of `copy` keeps both ends valid until the copy has run.
        unsafe { std::ptr::copy(self.from as *const u8, self.to as *mut u8, self.len) };
    }

    /// Makes the transfer read a copy of what its source holds now. The copy is never freed.
    pub fn snapshot(self) -> Self {
        let (to, len) = (vec![0_u8; self.len].leak().as_mut_ptr() as usize, self.len);
        Self { to, len, ..self }.run();
        Self { from: to, ..self }
    }
}

#[derive(Debug, Clone, Copy)]
enum Work {
    Copy(Transfer),
    WaitFor(Point),
    /// The mistake of looking an event up when the wait runs, not when it is queued.
    WaitForEvent(u64),
    Nothing,
}

#[derive(Debug, Default)]
struct Stream {
    pending: VecDeque<Work>,
    done: usize,
    /// Wakes the stream's thread, once it has one.
    wake: Option<Arc<Condvar>>,
    destroyed: bool,
    // The rest serves only the faults.
    postponed_waits: Vec<Point>,
    batched_at_end: usize,
    end_by_thread: Vec<(ThreadId, usize)>,
    last_copy: Option<Transfer>,
}

impl Stream {
    /// Makes one of the mistakes of a driver that merges copies, and says whether `next` is done with.
    fn merge(&mut self, next: Transfer) -> bool {
        if self.last_copy.replace(next) == Some(next) && fault("repeated-copy-is-skipped") {
            return true;
        }
        let mut queued = self.pending.iter_mut().rev();
        let last = match fault("copies-join-across-waits") {
            true => queued.find(|work| matches!(work, Work::Copy(_))),
            false => queued.next(),
        };
        let Some(Work::Copy(last)) = last else {
            return false;
        };
        // A small gap keeps the longer copy within its buffers, so nothing crashes.
        let gap = next.from.wrapping_sub(last.from + last.len);
        let joins = next.to == last.to + last.len
            && ((fault("copies-join-across-waits") && gap == 0)
                || (fault("copies-join-by-destination") && gap < 4096));
        last.len += if joins { next.len } else { 0 };
        joins
    }
}

#[derive(Debug, Default)]
struct Queues {
    streams: BTreeMap<u64, Stream>,
    events: BTreeMap<u64, Point>,
    // The rest serves only the faults.
    awaited_events: Vec<u64>,
    last_destroyed_event: Option<Point>,
    last_destroyed_stream: Option<u64>,
    consumed_events: Vec<u64>,
    record_counts: BTreeMap<u64, u16>,
}

type Guard = MutexGuard<'static, Queues>;

fn lock() -> Guard {
    QUEUES.lock().expect("no earlier call panicked")
}

/// Where an event's point is kept.
fn slot(event: u64) -> u64 {
    match fault("events-share-slots") {
        true => event % 64,
        false => event,
    }
}

impl Queues {
    fn stream(&mut self, stream: u64) -> &mut Stream {
        self.streams.entry(stream).or_default()
    }

    fn end(&mut self, stream: u64) -> Point {
        let queue = self.stream(stream);
        (stream, queue.done + queue.pending.len())
    }

    fn left_before(&mut self, (stream, count): Point) -> usize {
        count.saturating_sub(self.stream(stream).done)
    }

    fn push(&mut self, stream: u64, work: Work) {
        let queue = self.stream(stream);
        queue.pending.push_back(work);
        queue.batched_at_end = 0;
        if fault("synchronize-misses-other-threads") {
            let end = queue.done + queue.pending.len();
            queue.end_by_thread.push((thread::current().id(), end));
        }
        if fault("threads") {
            let start = || {
                thread::spawn(move || serve(stream));
                Arc::default()
            };
            queue.wake.get_or_insert_with(start).notify_one();
        }
    }

    fn run_to(&mut self, point: Point) {
        while self.left_before(point) > 0 {
            let queue = self.stream(point.0);
            queue.done += 1;
            let next = match fault("stream-reorders") {
                true => queue.pending.pop_back(),
                false => queue.pending.pop_front(),
            };
            match next {
                Some(Work::Copy(transfer)) => transfer.run(),
                Some(Work::WaitFor(point)) => self.run_to(point),
                Some(Work::WaitForEvent(event)) => self.run_to(self.events[&slot(event)]),
                Some(Work::Nothing) | None => {}
            }
        }
    }

    fn discard(&mut self, stream: u64) {
        (self.stream(stream).pending.iter_mut()).for_each(|work| *work = Work::Nothing);
    }
}

/// Returns once the work before `point` has run.
fn reach(mut queues: Guard, point: Point) -> Guard {
    if !fault("threads") {
        queues.run_to(point);
    }
    (PROGRESS.wait_while(queues, |it| it.left_before(point) > 0)).expect("no call panicked")
}

/// A stream's thread.
fn serve(stream: u64) {
    let mut queues = lock();
    loop {
        let queue = queues.stream(stream);
        match queue.pending.front().copied() {
            None if queue.destroyed => return,
            None => {
                let wake = queue.wake.clone().expect("the stream has a thread");
                queues = wake.wait(queues).expect("no call panicked");
                continue;
            }
            Some(Work::Copy(transfer)) => {
                drop(queues);
                transfer.run();
                queues = lock();
            }
            Some(Work::WaitFor(point)) => queues = reach(queues, point),
            Some(Work::WaitForEvent(event)) => {
                // The event may stand for later work of this very stream. Giving up on it makes
                // the fault show in wrong bytes alone, which is harder to catch than a hang.
                let (point, limit) = (queues.events[&slot(event)], Duration::from_millis(50));
                let pending = |it: &mut Queues| it.left_before(point) > 0;
                let waited = PROGRESS.wait_timeout_while(queues, limit, pending);
                queues = waited.expect("no call panicked").0;
            }
            Some(Work::Nothing) => {}
        }
        let queue = queues.stream(stream);
        queue.pending.pop_front();
        queue.done += 1;
        PROGRESS.notify_all();
    }
}

pub fn submit(stream: u64, transfers: &[Transfer], batched: bool) {
    let mut queues = lock();
    for point in std::mem::take(&mut queues.stream(stream).postponed_waits) {
        queues.push(stream, Work::WaitFor(point));
    }
    let queue = queues.stream(stream);
    if fault("full-queue-drops-copies") && !batched && queue.pending.len() >= 256 {
        return;
    }
    if !batched && queue.merge(transfers[0]) {
        return;
    }
    let earlier = queue.batched_at_end;
    for &transfer in transfers {
        queues.push(stream, Work::Copy(transfer));
    }
    if batched && fault("events-miss-batches") {
        queues.stream(stream).batched_at_end = earlier + transfers.len();
    }
}

pub fn create_stream() {
    let mut queues = lock();
    if let Some(old) = queues.last_destroyed_stream.take() {
        queues.discard(old);
    }
}

pub fn destroy_stream(stream: u64) {
    let mut queues = lock();
    if fault("destroy-drops-work") {
        queues.discard(stream);
    }
    queues.last_destroyed_stream = fault("new-stream-drops-old-work").then_some(stream);
    let queue = queues.stream(stream);
    queue.destroyed = true;
    queue.wake.iter().for_each(|wake| wake.notify_one());
}

pub fn synchronize_stream(stream: u64) {
    let mut queues = lock();
    let (_, mut count) = queues.end(stream);
    if fault("synchronize-misses-other-threads") {
        let mut ends = queues.stream(stream).end_by_thread.iter();
        let own = ends.rfind(|(thread, _)| *thread == thread::current().id());
        count = own.map_or(0, |&(_, end)| end);
    }
    let left_out = usize::from(fault("stream-returns-early"));
    drop(reach(queues, (stream, count.saturating_sub(left_out))));
}

pub fn synchronize_event(event: u64) {
    let mut queues = lock();
    let point = queues.events[&slot(event)];
    if fault("second-waiter-returns-early") && queues.left_before(point) > 0 {
        if queues.awaited_events.contains(&event) {
            return;
        }
        queues.awaited_events.push(event);
        drop(queues);
        // This stands for the time that the device takes.
        thread::sleep(Duration::from_millis(2));
        queues = lock();
    }
    (reach(queues, point).awaited_events).retain(|&other| other != event);
}

/// Without threads, each poll runs half of the work that is left.
pub fn poll(event: u64) -> bool {
    let mut queues = lock();
    let (stream, count) = queues.events[&slot(event)];
    let left = queues.left_before((stream, count));
    if !fault("threads") {
        queues.run_to((stream, count - left / 2));
    }
    left == 0
}

pub fn record(event: u64, stream: u64) {
    let mut queues = lock();
    let (_, end) = queues.end(stream);
    let mut point = (stream, end - queues.stream(stream).batched_at_end);
    if fault("stream-count-wraps") {
        point.1 = usize::from(point.1 as u16);
    }
    if fault("record-count-sticks") {
        let count = queues.record_counts.entry(event).or_default();
        if *count == u16::MAX {
            return;
        }
        *count += 1;
    }
    queues.consumed_events.retain(|&other| other != event);
    match queues.events.get(&slot(event)).copied() {
        Some(_) if fault("event-keeps-first-record") => return,
        Some(old) if fault("pending-event-ignores-record") && queues.left_before(old) > 0 => return,
        Some(_) => {}
        None => {
            let old = queues.last_destroyed_event.take();
            point = (old.filter(|&old| queues.left_before(old) > 0)).unwrap_or(point);
        }
    }
    queues.events.insert(slot(event), point);
}

pub fn destroy_event(event: u64) {
    let mut queues = lock();
    if fault("new-event-fires-with-old-work") {
        queues.last_destroyed_event = queues.events.get(&event).copied();
    }
}

pub fn wait(stream: u64, event: u64) {
    let mut queues = lock();
    let point = queues.events[&slot(event)];
    let is_own = point.0 == stream && fault("own-wait-locks-twice");
    assert!(!is_own, "the stream is locked already");
    if fault("wait-consumes-event") {
        if queues.consumed_events.contains(&event) {
            return;
        }
        queues.consumed_events.push(event);
    }
    if fault("wait-fires-event") {
        queues.events.insert(event, (point.0, 0));
    }
    let is_orphan = queues.stream(point.0).destroyed;
    let queue = queues.stream(stream);
    let busy = !queue.pending.is_empty();
    let queued = queue.pending.iter().rev();
    let waits = queued
        .take_while(|it| matches!(it, Work::WaitFor(_)))
        .count();
    match queue.pending.back_mut() {
        _ if fault("wait-does-nothing") => {}
        _ if fault("wait-skips-destroyed-streams") && is_orphan => {}
        _ if fault("wait-list-holds-eight") && waits >= 8 => {}
        _ if fault("default-stream-ignores-waits") && stream == 0 => {}
        _ if fault("wait-holds-only-copies") => queue.postponed_waits.push(point),
        Some(Work::WaitFor(old)) if fault("second-wait-replaces-first") => *old = point,
        _ if fault("wait-follows-event") || (fault("wait-takes-effect-late") && busy) => {
            queues.push(stream, Work::WaitForEvent(event));
        }
        _ => queues.push(stream, Work::WaitFor(point)),
    }
}

pub fn discard_all() {
    let mut queues = lock();
    for stream in Vec::from_iter(queues.streams.keys().copied()) {
        queues.discard(stream);
    }
}

/// Whether a copy that has yet to finish names any of `start..end`.
pub fn uses(start: usize, end: usize) -> bool {
    let queues = lock();
    let mut pending = queues.streams.values().flat_map(|stream| &stream.pending);
    pending.any(|work| match *work {
        Work::Copy(Transfer { from, to, len }) => {
            (from < end && start < from + len) || (to < end && start < to + len)
        }
        _ => false,
    })
}
