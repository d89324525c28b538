//! Graph capture: work is recorded instead of run, and unsafe calls spoil the capture.

use std::cell::Cell;
use std::collections::BTreeMap;

use crate::engine::Work;
use crate::profile::{is, require};
use crate::state::{self, State};
use crate::{Family, Out, Result, Status, device};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    pub(crate) static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

struct Capture {
    stream: usize,
    thread: usize,
    valid: bool,
    work: Vec<Work>,
}

/// Captures and the graphs that they become share their handles.
pub(crate) struct Captures {
    open: BTreeMap<usize, Capture>,
    graphs: BTreeMap<usize, Vec<Work>>,
}

impl Captures {
    pub const fn new() -> Self {
        Self {
            open: BTreeMap::new(),
            graphs: BTreeMap::new(),
        }
    }

    pub fn is_open(&self, handle: usize) -> bool {
        self.open.contains_key(&handle)
    }

    pub fn add(&mut self, handle: usize, work: Work) -> Result {
        let capture = self.open.get_mut(&handle).filter(|capture| capture.valid);
        let capture = capture.ok_or(Status::CaptureInvalidated)?;
        if matches!(work, Work::Copy(_)) {
            capture.work.push(work);
        }
        Ok(())
    }

    /// Spoils the capture, if it is still open, and fails with `status`.
    pub fn invalidate<T>(&mut self, handle: usize, status: Status) -> Result<T> {
        if let Some(capture) = self.open.get_mut(&handle) {
            capture.valid = false;
        }
        Err(status)
    }
}

/// Fails, and spoils every capture that bans it, if the thread may not make an unsafe call now.
pub(crate) fn check_unsafe_call(state: &mut State) -> Result {
    let mut result = Ok(());
    for capture in state.captures.open.values_mut() {
        let own = capture.thread == crate::stream::thread_number();
        if MODE.get() == GLOBAL || (MODE.get() != RELAXED && own) {
            capture.valid = false;
            result = Err(Status::CaptureUnsupported);
        }
    }
    result
}

/// Swaps the thread's capture mode with the one at `mode`.
pub fn exchange_mode(mode: Out<u32>) -> Result {
    let wanted = mode.get()?;
    require(wanted <= RELAXED, Status::InvalidValue)?;
    mode.set(MODE.replace(wanted))
}

/// 0 if the stream is not being captured, 1 if it is, and 2 if its capture is spoiled.
pub fn status(stream: usize) -> Result<u32> {
    let mut state = state::lock();
    let key = state.stream_key(stream, device::needed)?;
    let implicit = state.streams.implicit_capture(key);
    require(implicit.is_none(), Status::CaptureImplicit)?;
    let capture = state.streams.get(key).capture;
    let capture = capture.and_then(|handle| state.captures.open.get(&handle));
    Ok(capture.map_or(0, |capture| if capture.valid { 1 } else { 2 }))
}

/// Starts a capture. Only global mode is modelled.
pub fn begin_in_mode(stream: usize, mode: u32) -> Result {
    require(mode == GLOBAL, Status::NotSupported).and_then(|()| begin(stream))
}

/// Starts a capture in global mode.
pub(crate) fn begin(stream: usize) -> Result {
    require(!is(Family::SupaLegacy), Status::NotSupported)?;
    require(
        stream > 1 && status(stream)? == 0,
        Status::CaptureUnsupported,
    )?;
    let mut state = state::lock();
    let stream = state.stream_key(stream, device::needed)?;
    let (handle, thread) = (state.new_handle(), crate::stream::thread_number());
    let capture = Capture {
        stream,
        thread,
        valid: true,
        work: Vec::new(),
    };
    state.captures.open.insert(handle, capture);
    state.streams.get(stream).capture = Some(handle);
    Ok(())
}

/// Ends the capture that began on `stream`, and gives the graph.
pub fn end(stream: usize) -> Result<usize> {
    let mut state = state::lock();
    let key = state.stream_key(stream, device::needed)?;
    let began_here = state.captures.open.iter().find(|(_, c)| c.stream == key);
    let handle = *began_here.ok_or(Status::InvalidValue)?.0;
    for stream in state.streams.all.values_mut() {
        stream.capture.take_if(|capture| *capture == handle);
    }
    let capture = state.captures.open.remove(&handle).filter(|c| c.valid);
    let work = capture.ok_or(Status::CaptureInvalidated)?.work;
    state.captures.graphs.insert(handle, work);
    Ok(handle)
}

/// Queues a graph's copies.
pub(crate) fn replay(graph: usize, stream: usize) -> Result {
    let mut state = state::lock();
    let key = state.stream_key(stream, device::needed)?;
    let work = state.captures.graphs.get(&graph).cloned();
    (work.ok_or(Status::InvalidHandle)?.into_iter()).try_for_each(|work| state.submit(key, work))
}
