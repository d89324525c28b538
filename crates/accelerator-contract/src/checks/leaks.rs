//! That what is released is really given back, as far as the process can see.
//!
//! Each check measures after a first round, because vendors set things up on first use.

use std::time::{Duration, Instant};
use std::{io, thread};

use accelerator_api::{Capabilities, ErrorKind, RegisterFlags};

use super::register::reported;
use crate::buffer::{KIB, MIB};
use crate::process::{locked_bytes, resident_bytes, threads_and_files};
use crate::rig::{Held, Rig};
use crate::verdict::{Stop, Verdict, ensure};

group! { leaks:
    registrations [REGISTER] "Unregistering unpins: the driver forgets the range, and the kernel counts none of it.",
    host_memory [HOST_ALLOC] "Freeing pinned memory gives it back.",
    device_memory [COPIES] "Freeing device memory gives back the host memory that stood behind it.",
    device_capacity [DEVICE_MEMORY] "Device memory that was freed can be allocated again, past the device's total.",
    managed_memory [MANAGED] "Freeing managed memory gives it back.",
    streams_and_events [STREAMS] "Destroying streams and events leaves no threads or open files behind.",
}

const ROUNDS: usize = 48;
/// How long a figure may stand still before the driver is taken not to be releasing it any more.
const PATIENCE: Duration = Duration::from_secs(3);

/// Fails if `measure` ends more than `allowed` higher after many rounds than after the first.
fn stays_level(
    (what, measure): (&str, fn() -> io::Result<usize>),
    allowed: usize,
    round: impl Fn() -> Verdict,
) -> Verdict {
    round()?;
    let before = measure()?;
    (0..ROUNDS).try_for_each(|_| round())?;
    let (mut lowest, mut since) = (usize::MAX, Instant::now());
    loop {
        let grown = measure()?.saturating_sub(before);
        if grown <= allowed {
            return Ok(());
        }
        if grown < lowest {
            (lowest, since) = (grown, Instant::now());
        }
        ensure!(
            since.elapsed() < PATIENCE,
            format!("after {ROUNDS} rounds, {what} have grown by at most {allowed}"),
            "they have grown by {grown}"
        );
        thread::sleep(Duration::from_millis(2));
    }
}

/// For rounds that each touch and free 1 MiB. A driver may keep half of it all for reuse.
fn memory_returns(round: impl Fn() -> Verdict) -> Verdict {
    stays_level(("resident bytes", resident_bytes), ROUNDS * MIB / 2, round)
}

fn registrations(rig: &Rig) -> Verdict {
    stays_level(("locked bytes", locked_bytes), 0, || {
        let pinned = rig.register(rig.map(64 * KIB)?)?;
        rig.unregister(pinned)?;
        reported(rig, pinned, false)
    })
}

fn host_memory(rig: &Rig) -> Verdict {
    memory_returns(|| {
        let pinned = rig.alloc_host(MIB, RegisterFlags::empty())?.fill(1);
        Ok(rig.release(Held::Host(pinned))?)
    })
}

fn device_memory(rig: &Rig) -> Verdict {
    let (stream, host) = (rig.stream()?, rig.pinned(MIB)?.fill(1));
    memory_returns(|| {
        let memory = rig.alloc_device(MIB)?;
        rig.upload(stream, host, memory)?;
        rig.synchronize(stream)?;
        Ok(rig.release(Held::Memory(memory))?)
    })
}

fn device_capacity(rig: &Rig) -> Verdict {
    let skip = |why: &str| Stop::Unsupported(why.into());
    let total = rig.info().total_memory;
    let total = total.ok_or_else(|| skip("the device does not state its memory"))?;
    // A small share, untouched, leaves a device that others use its room.
    let share = (total / 32).max(1) as usize;
    for round in 0..ROUNDS {
        let memory = rig.alloc_device(share).map_err(|error| match round {
            0 if error.kind() == ErrorKind::OutOfMemory => skip("the device is nearly full"),
            _ => Stop::failed(
                format!("{share} bytes fit, after being freed {round} times"),
                error,
            ),
        })?;
        rig.release(Held::Memory(memory))?;
    }
    Ok(())
}

fn managed_memory(rig: &Rig) -> Verdict {
    memory_returns(|| Ok(rig.release(Held::Managed(rig.alloc_managed(MIB)?.fill(1)))?))
}

fn streams_and_events(rig: &Rig) -> Verdict {
    stays_level(
        ("threads and open files", threads_and_files),
        ROUNDS / 2,
        || {
            let stream = rig.stream()?;
            if rig.claims(Capabilities::EVENTS) {
                rig.sleep_on(rig.mark(stream)?)?;
            }
            Ok(rig.release_all()?)
        },
    )
}
