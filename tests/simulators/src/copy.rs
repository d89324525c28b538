//! Checks a copy against the vendor's rules and queues it.

use crate::engine::{self, End, Transfer, Work};
use crate::memory::{Kind, Region};
use crate::profile::{is, require};
use crate::state::{self, State};
use crate::{Family, Result, Status, device, pages, stream};

/// Which ends of a copy are the device's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The destination.
    Upload,
    /// The source.
    Download,
    /// Both.
    OnDevice,
    /// Whichever the addresses say.
    Inferred,
}

impl Direction {
    /// What a runtime API's copy kind means.
    pub fn from_kind(kind: u32) -> Result<Self> {
        // Biren's other kinds are not known, so a driver must not lean on them.
        let has_more = is(Family::Hip);
        match kind {
            1 => Ok(Self::Upload),
            2 => Ok(Self::Download),
            3 if has_more => Ok(Self::OnDevice),
            4 if has_more => Ok(Self::Inferred),
            _ => Err(Status::InvalidValue),
        }
    }
}

/// The length of a batch on which NVIDIA's driver 580 is reported to crash.
const CRASHING_BATCH: usize = 51_828;

/// One copy: destination, source and length.
pub type Request = (usize, usize, usize);

pub(crate) fn device_end(state: &State, address: usize, len: usize) -> Result<End> {
    let region = state
        .memory
        .at_device(address)
        .ok_or(Status::InvalidValue)?;
    let offset = address - region.device_address;
    require(len <= region.len - offset, Status::InvalidValue)?;
    Ok(End {
        address: region.host + offset,
        region: Some(region),
    })
}

fn host_end(state: &State, address: usize, len: usize, device: usize) -> Result<End> {
    require(
        address.checked_add(len).is_some_and(|end| end < 1 << 55),
        Status::InvalidValue,
    )?;
    let region = state.memory.at_host(address);
    let allowed = match region {
        Some(region) => address + len <= region.host + region.len,
        // HIP looks only at the first byte, and takes the rest for pageable.
        None => {
            (is(Family::Hip) || !state.memory.overlaps(address, len))
                && pages::nonresident(address, len).is_some()
        }
    };
    require(allowed, Status::InvalidValue)?;
    let region = region.filter(|region| region.serves(device));
    let stale = |region: Region| {
        let pages = state.memory.old_pages.get(&region.id)?;
        Some(pages.as_ptr() as usize + (address - region.host))
    };
    Ok(End {
        address: region.and_then(stale).unwrap_or(address),
        region,
    })
}

fn resolve(state: &State, request: Request, direction: Direction, on: usize) -> Result<Transfer> {
    let (to, from, len) = request;
    let end = |address, host_when| {
        let inferred_host = direction == Direction::Inferred
            && (state.memory.at_device(address)).is_none_or(|r| r.host == address);
        if direction == host_when || inferred_host {
            host_end(state, address, len, on)
        } else {
            device_end(state, address, len)
        }
    };
    let (to, from) = (end(to, Direction::Download)?, end(from, Direction::Upload)?);
    require(
        !to.region.is_some_and(|r| r.is_read_only()),
        Status::InvalidValue,
    )?;
    Ok(Transfer {
        to,
        from: Ok(from),
        len,
    })
}

/// Queues one copy. If the host's end is pageable, waits for it.
pub fn one(to: usize, from: usize, len: usize, direction: Direction, stream: usize) -> Result {
    many(&[(to, from, len)], direction, stream)
}

/// As [`one`], with a runtime API's copy kind.
pub fn of_kind(to: usize, from: usize, len: usize, kind: u32, stream: usize) -> Result {
    one(to, from, len, Direction::from_kind(kind)?, stream)
}

/// Copies on the default stream and waits.
pub fn blocking(to: usize, from: usize, len: usize, direction: Direction) -> Result {
    one(to, from, len, direction, 0).and_then(|()| stream::synchronize(0))
}

/// Queues a batch. The device takes its addresses as they are, so one that only the host knows is
/// a fault, after which the device is lost.
pub fn batch(requests: &[Request], stream: usize) -> Result {
    let mut state = state::lock();
    let largest = state.counters.entry("largest_batch").or_default();
    *largest = requests.len().max(*largest);
    if requests.len() >= CRASHING_BATCH {
        state.violate(format!("a batch had {} copies", requests.len()));
    }
    let mut ends = requests.iter().flat_map(|request| [request.0, request.1]);
    if ends.any(|at| (state.memory.at_host(at)).is_some_and(|r| r.device_address != r.host)) {
        engine::lose_device(&mut state);
        state::notify();
        return Ok(());
    }
    drop(state);
    many(requests, Direction::Inferred, stream)
}

/// Queues all the copies or none.
pub fn many(requests: &[Request], direction: Direction, stream: usize) -> Result {
    state::with_driver_lock(|| ());
    let mut state = state::lock();
    device::used(&mut state)?;
    let stream = state.stream_key(stream, device::needed)?;
    let device = state.streams.get(stream).device;
    let transfers = (requests.iter().filter(|request| request.2 != 0))
        .map(|&request| resolve(&state, request, direction, device))
        .collect::<Result<Vec<_>>>()?;
    let pageable = transfers.iter().filter(|t| t.is_pageable()).count();
    state.count("pageable_copies", pageable);

    let capturing = state.streams.get(stream).capture.is_some();
    if pageable == transfers.len() && !capturing && state.streams.is_idle(stream) {
        // The calling thread stages pageable memory itself, so holding a stream does not stop it.
        return (transfers.into_iter())
            .try_fold(state, |s, t| engine::perform(s, t))
            .map(drop);
    }
    for transfer in transfers {
        state.submit(stream, Work::Copy(transfer))?;
    }
    if pageable > 0 && !capturing {
        let end = state.streams.end_of(stream);
        return engine::wait_for(state, &[end]).map(drop);
    }
    Ok(())
}

/// Queues filling device memory with `byte`.
pub fn fill(address: usize, byte: u8, len: usize, stream: usize) -> Result {
    let mut state = state::lock();
    let stream = state.stream_key(stream, device::needed)?;
    let to = device_end(&state, address, len)?;
    require(
        to.region.is_some_and(|r| r.kind != Kind::Registered),
        Status::InvalidValue,
    )?;
    state.submit(
        stream,
        Work::Copy(Transfer {
            to,
            from: Err(byte),
            len,
        }),
    )
}
