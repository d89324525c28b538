//! Exported functions through which a test plays a framework that shares the library.
//!
//! They are the same for every vendor and keep its rules, but are not counted, take no injected
//! fault, and make nothing that is reported as a leak. Those that return `int` give the vendor's
//! status; those that return a handle give 0 on failure.

use std::cell::Cell;
use std::time::Duration;

use crate::copy::{self, Direction};
use crate::engine::{self, End, Transfer, Work};
use crate::memory::{self, Kind};
use crate::{Result, call, capture, device, state, stream};

thread_local! {
    static CALLING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn is_calling() -> bool {
    CALLING.get()
}

fn play<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    CALLING.set(true);
    let result = device::init(0).and_then(|()| body());
    CALLING.set(false);
    result
}

macro_rules! exports {
    ($convert:expr, $result:ty; $($name:ident($($arg:ident),*) => $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: usize),*) -> $result {
            $convert(play(|| $body))
        }
    )*};
}

exports! { call::finish, i32;
    hostpin_sim_use_device(ordinal) =>
        device::retain_context(ordinal as i32).and_then(device::set_context);
    hostpin_sim_register(address, len) => memory::register(address, len, 0);
    hostpin_sim_unregister(address) => memory::unregister(address);
    hostpin_sim_upload(to, from, len, on) => copy::one(to, from, len, Direction::Upload, on);
    hostpin_sim_download(to, from, len, on) => copy::one(to, from, len, Direction::Download, on);
    hostpin_sim_read_device(to, from, len) => access(from, to, len, Direction::Download);
    hostpin_sim_write_device(to, from, len) => access(to, from, len, Direction::Upload);
    hostpin_sim_synchronize(handle) => stream::synchronize(handle);
    hostpin_sim_begin_capture(handle) => capture::begin(handle);
    hostpin_sim_replay(graph, handle) => capture::replay(graph, handle);
    hostpin_sim_occupy(handle, microseconds) => occupy(handle, microseconds);
}

exports! { Result::unwrap_or_default, usize;
    hostpin_sim_create_stream() => stream::create(0);
    hostpin_sim_create_blocking_stream() => stream::create_blocking();
    hostpin_sim_alloc_device(len) => memory::allocate(Kind::Device, len, 0);
    hostpin_sim_end_capture(handle) => capture::end(handle);
    hostpin_sim_capture_of(handle) => capture_of(handle);
}

/// Queues a kernel that keeps the stream busy, and does nothing else.
fn occupy(stream: usize, microseconds: usize) -> Result {
    let mut state = state::lock();
    let key = state.stream_key(stream, device::needed)?;
    state.submit(key, Work::Pause(Duration::from_micros(microseconds as u64)))
}

/// The handle of the capture that the stream began or joined, or 0.
fn capture_of(stream: usize) -> Result<usize> {
    let mut state = state::lock();
    let key = state.stream_key(stream, device::needed)?;
    Ok(state.streams.get(key).capture.unwrap_or(0))
}

/// Reads or writes at a device address at once, as a kernel would.
fn access(on_device: usize, address: usize, len: usize, direction: Direction) -> Result {
    let state = state::lock();
    let (device, host) = (
        copy::device_end(&state, on_device, len)?,
        End {
            address,
            region: None,
        },
    );
    let (to, from) = if direction == Direction::Upload {
        (device, host)
    } else {
        (host, device)
    };
    engine::perform(
        state,
        Transfer {
            to,
            from: Ok(from),
            len,
        },
    )
    .map(drop)
}
