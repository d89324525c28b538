//! The thread that plays the device: it takes the streams in turn and runs their work.
//!
//! A copy reads and writes when it runs, not when it was queued. One whose memory has meanwhile
//! been unregistered, freed or unmapped is recorded as a violation and moves nothing more.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::memory::{self, Kind, Region};
use crate::profile::require;
use crate::state::{self, Guard, State};
use crate::stream::Position;
use crate::{Result, Status, pages};

/// How much is moved between two checks of a copy's memory.
const SLICE: usize = 4 << 20;

static WORK: Condvar = Condvar::new();
/// Held while bytes move, and taken only under the state's lock.
static BUS: Mutex<()> = Mutex::new(());
static THREAD: OnceLock<libc::pthread_t> = OnceLock::new();
static STOPPING: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub(crate) struct End {
    /// Where the bytes really are.
    pub address: usize,
    /// `None` for pageable memory.
    pub region: Option<Region>,
}

#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub to: End,
    /// The source, or else the byte to fill with.
    pub from: std::result::Result<End, u8>,
    pub len: usize,
}

impl Transfer {
    fn ends(&self) -> impl Iterator<Item = End> {
        [self.to].into_iter().chain(self.from)
    }

    pub fn is_pageable(&self) -> bool {
        self.ends().any(|end| end.region.is_none())
    }
}

#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "most work is copies")]
pub(crate) enum Work {
    Copy(Transfer),
    Record(usize),
    Wait(Position),
    /// A kernel that only takes time.
    Pause(Duration),
    Nothing,
}

/// Starts the thread, without `std::thread`, whose handle for the caller valgrind calls a leak.
pub(crate) fn start() -> Result {
    extern "C" fn main(_: *mut c_void) -> *mut c_void {
        run();
        ptr::null_mut()
    }
    let mut thread = 0;
    // SAFETY: `thread` is writable, and `main` ignores its argument.
    let failure = unsafe { libc::pthread_create(&mut thread, ptr::null(), main, ptr::null_mut()) };
    require(failure == 0, Status::OutOfMemory)?;
    THREAD.get_or_init(|| thread);
    Ok(())
}

pub(crate) fn stop() {
    let state = state::lock();
    STOPPING.store(true, Ordering::SeqCst);
    drop(state);
    wake();
    if let Some(&thread) = THREAD.get() {
        // SAFETY: the thread is joinable, and only the exit hook joins it.
        unsafe { libc::pthread_join(thread, ptr::null_mut()) };
    }
}

pub(crate) fn wake() {
    WORK.notify_one();
}

fn run() {
    let mut state = state::lock();
    let mut last = 0;
    while !STOPPING.load(Ordering::SeqCst) {
        let delay = state.settings.copy_delay;
        match state.streams.next_work(last, delay) {
            Ok((stream, work)) => {
                last = stream;
                match work {
                    Work::Copy(transfer) => {
                        state = perform(state, transfer).unwrap_or_else(|_| state::lock());
                    }
                    Work::Record(event) => state.streams.stamp(event),
                    Work::Wait(_) | Work::Pause(_) | Work::Nothing => {}
                }
                state.streams.complete(stream);
                state::notify();
            }
            Err(Some(due)) => {
                let waited = WORK.wait_timeout(state, due.duration_since(Instant::now()));
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
            }
            Err(None) => state = WORK.wait(state).unwrap_or_else(PoisonError::into_inner),
        }
    }
}

/// The rule that using `len` bytes at `offset` of `end` would break.
fn fault(state: &State, end: End, offset: usize, len: usize) -> Option<String> {
    let is_mapped = || pages::nonresident(end.address + offset, len).is_some();
    let Some(region) = end.region else {
        return (!is_mapped()).then(|| format!("a copy touched unmapped {:#x}", end.address));
    };
    if !state.memory.is_live(&region) {
        let (base, gone) = match region.kind {
            Kind::Registered => (region.host, "unregistered"),
            Kind::Device => (region.device_address, "freed"),
            Kind::Host | Kind::Managed => (region.host, "freed"),
        };
        return Some(format!(
            "a copy touched {base:#x}+{} after it was {gone}",
            region.len
        ));
    }
    (region.kind == Kind::Registered && !is_mapped()).then(|| memory::unmapped(&region))
}

/// Moves the bytes, letting go of the state's lock while they move.
pub(crate) fn perform(mut state: Guard, transfer: Transfer) -> Result<Guard> {
    for offset in (0..transfer.len).step_by(SLICE) {
        require(!state.lost, Status::IllegalAddress)?;
        let len = SLICE.min(transfer.len - offset);
        if let Some(rule) = transfer
            .ends()
            .find_map(|end| fault(&state, end, offset, len))
        {
            state.violate(rule);
            return Ok(state);
        }
        if state.settings.drop_copies {
            continue;
        }
        let corrupt = state.settings.corrupt_copies;
        let bus = BUS.lock();
        drop(state);
        let to = (transfer.to.address + offset) as *mut u8;
        // SAFETY: both ends were just found live, and none is released while the bus is held.
        unsafe {
            match transfer.from {
                Ok(from) => ptr::copy((from.address + offset) as *const u8, to, len),
                Err(byte) => ptr::write_bytes(to, byte, len),
            }
            if corrupt {
                *to.add(len - 1) = (*to.add(len - 1)).wrapping_add(1);
            }
        }
        drop(bus);
        state = state::lock();
    }
    state.count("copies", 1);
    state.count("copied_bytes", transfer.len);
    Ok(state)
}

/// Waits until no bytes that were moving are still moving.
pub(crate) fn wait_for_bus() {
    drop(BUS.lock());
}

/// Waits until the streams reach `positions`, or the device is lost.
pub(crate) fn wait_for(mut state: Guard, positions: &[Position]) -> Result<Guard> {
    let reached = |state: &State| positions.iter().all(|&p| state.streams.has_reached(p));
    state.streams.waiters += 1;
    let mut state = state::wait(state, |state| state.lost || reached(state));
    state.streams.waiters -= 1;
    require(!state.lost, Status::IllegalAddress)?;
    Ok(state)
}

/// Waits for what is now in every stream of `device`.
pub(crate) fn wait_for_device(state: Guard, device: usize) -> Result<Guard> {
    let ends = state.streams.busy_ends(|stream| stream.device == device);
    wait_for(state, &ends)
}

/// Drops all queued work. Nothing touches memory once this returns.
pub(crate) fn lose_device(state: &mut State) {
    state.lost = true;
    state.streams.discard_work();
    wait_for_bus();
}
