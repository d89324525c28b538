//! Lengths and counts that do not fit in 32 or 16 bits, at little cost in memory.
//!
//! A check of a length begins with a smaller case, which shows how much time and memory the large one will
//! take on this device. Only the bytes around a few landmarks are compared.

use std::time::{Duration, Instant};

use accelerator_api::{Capabilities, Direction, RegisterFlags};

use super::errors::CANNOT_PIN;
use super::register::{lies_at, reported};
use crate::alias;
use crate::buffer::{Buffer, GIB, KIB, MIB};
use crate::child::{note, restart_clock};
use crate::process::{peak_bytes, resident_bytes};
use crate::programs::Settings;
use crate::rig::{Held, Memory, Rig};
use crate::verdict::{Stop, Verdict};

group! { huge:
    copy [COPIES] "One copy, or one entry of a batch, can be longer than 4 GiB.",
    registration [REGISTER] "One registration can be longer than 4 GiB, and all of it can be used.",
    batch [COPIES BATCH_COPIES] "A batch can have more than 65,536 entries.",
    reuse [COPIES] "One stream can run more than 65,536 copies, and one event be recorded as often.",
}

const LONG: usize = 66 * MIB;
const HUGE: usize = 4 * GIB + 6 * MIB;
const LANDMARK: usize = 4 * KIB;

/// Where the landmarks begin in `len` bytes: at both ends, and on each side of 2 GiB and 4 GiB.
fn landmarks(len: usize) -> Vec<usize> {
    let borders = [2 * GIB, 4 * GIB].into_iter().filter(|&at| at < len);
    let around = borders.flat_map(|at| [at - LANDMARK, at]);
    around.chain([0, len - LANDMARK]).collect()
}

/// Runs `small`, and allows the rest of the check ample time for `times` as much work.
fn timed<T>(times: usize, small: impl FnOnce() -> Verdict<T>) -> Verdict<T> {
    let began = Instant::now();
    let result = small();
    restart_clock(began.elapsed() * 4 * times as u32);
    result
}

/// Makes a copy of `len` pageable bytes, alone and in a batch, and compares the landmarks.
fn long_copy(rig: &Rig, memory: Memory, len: usize, direction: Direction) -> Verdict {
    let (stream, marks) = (rig.stream()?, landmarks(len));
    let (host, other) = (alias::map(len, &marks)?, Buffer::map(LANDMARK)?);
    let carry = |direction, batched, host, memory| -> Verdict {
        rig.copy_all(stream, direction, batched, [(host, memory)])?;
        Ok(rig.synchronize(stream)?)
    };
    let ways = 1 + usize::from(rig.claims(Capabilities::BATCH_COPIES));
    for batched in [false, true].into_iter().take(ways) {
        let first_seed = 1 + 10 * usize::from(batched) + 20 * direction as usize;
        let seeded = || marks.iter().copied().zip(first_seed..);
        for (at, seed) in seeded() {
            match direction {
                Direction::Upload => _ = host.part(at, LANDMARK).fill(seed),
                Direction::Download => {
                    carry(Direction::Upload, false, other.fill(seed), memory.at(at))?
                }
            }
        }
        alias::uncounted(host, &marks, || carry(direction, batched, host, memory))?;
        for (at, seed) in seeded() {
            let arrived = match direction {
                Direction::Upload => {
                    carry(Direction::Download, false, other, memory.at(at)).map(|()| other)?
                }
                Direction::Download => host.part(at, LANDMARK),
            };
            let how = if batched { "in a batch" } else { "alone" };
            let expected = format!("{direction:?} of {len} bytes, {how}, moves those from {at} on");
            arrived.holds_pattern(seed, &expected)?;
        }
    }
    host.unmap()
}

/// Ends a check that would make the process hold 4 GiB, or seem to, unless the run is a long one.
fn only_in_a_long_run() -> Verdict {
    let reason =
        "the process would count 4 GiB as resident, so it is left to a run with more programs";
    let long = Settings::from_environment()?.is_long_run();
    long.then_some(())
        .ok_or_else(|| Stop::Unsupported(reason.into()))
}

fn copy(rig: &Rig) -> Verdict {
    long_copies(rig).map_err(Stop::excuse_shortage)
}

fn long_copies(rig: &Rig) -> Verdict {
    let no_room = |len| Stop::Unsupported(format!("the device has no room for {len} bytes"));
    let before = peak_bytes()?;
    let memory = rig.alloc_if_room(LONG)?.ok_or_else(|| no_room(LONG))?;
    // The host's end counts as resident once. Anything near twice is the driver's doing.
    let takes_ram = |direction| -> Verdict<bool> {
        timed(HUGE / LONG, || long_copy(rig, memory, LONG - 5, direction))?;
        Ok(peak_bytes()? > before + LONG + LONG / 2)
    };
    let downloads_take_ram = takes_ram(Direction::Download)?;
    let uploads_take_ram = takes_ram(Direction::Upload)?;
    rig.release(Held::Memory(memory))?;
    if downloads_take_ram {
        only_in_a_long_run()?;
    }

    let memory = rig.alloc_if_room(HUGE)?.ok_or_else(|| no_room(HUGE))?;
    long_copy(rig, memory, HUGE - 5, Direction::Download)?;
    if uploads_take_ram {
        note("no upload past 4 GiB was made, because it would take that much of the host's memory");
        return Ok(());
    }
    long_copy(rig, memory, HUGE - 5, Direction::Upload)
}

/// Registers `len` bytes and uses their landmarks. Returns whether that made them resident.
fn long_registration(rig: &Rig, len: usize) -> Verdict<bool> {
    let skip = |why: String| Stop::Unsupported(format!("it registers {len} bytes, and {why}"));
    if len > rig.bytes_left()? {
        return Err(skip("RLIMIT_MEMLOCK is too low".into()));
    }
    let (marks, mapped) = (landmarks(len), rig.claims(Capabilities::DEVICE_POINTERS));
    let flags = if mapped {
        RegisterFlags::MAPPED
    } else {
        RegisterFlags::empty()
    };
    let (pages, before) = (alias::map(len, &marks)?, resident_bytes()?);
    let pinned = match rig.try_register(pages, flags)? {
        Err(error) if CANNOT_PIN.contains(&error.kind()) => {
            return Err(skip(format!("the driver refuses: {error}")));
        }
        pinned => pinned?,
    };
    let resident = resident_bytes()? > before + len / 2;
    for at in marks {
        let part = pinned.part(at, LANDMARK);
        reported(rig, part, true)?;
        rig.copies_reach(part)?;
        if mapped {
            lies_at(rig, part, rig.device_pointer(pinned)?, at)?;
        }
    }
    rig.unregister(pinned)?;
    reported(rig, pinned, false)?;
    Ok(resident)
}

fn registration(rig: &Rig) -> Verdict {
    if timed(HUGE / LONG, || long_registration(rig, LONG))? {
        only_in_a_long_run()?;
    }
    long_registration(rig, HUGE).map(drop)
}

/// Sends `count` bytes to the device in as many entries, and fetches them in the same way.
fn many_entries(rig: &Rig, count: usize) -> Verdict {
    let (stream, memory) = (rig.stream()?, rig.alloc_device(count)?);
    let (from, to) = (rig.pinned(count)?.fill(count), rig.pinned(count)?);
    for (direction, host) in [(Direction::Upload, from), (Direction::Download, to)] {
        // Reversed, the entries cannot be joined into one copy.
        let ends = (0..count).map(|at| (host.part(at, 1), memory.at(count - 1 - at)));
        rig.copy_all(stream, direction, true, ends)?;
    }
    rig.synchronize(stream)?;
    to.holds_pattern(count, &format!("each of {count} entries is copied"))
}

fn batch(rig: &Rig) -> Verdict {
    timed(64, || many_entries(rig, 1100))?;
    many_entries(rig, 66_000).map_err(Stop::excuse_shortage)
}

/// Takes a driver's counters and rings past their ends, with little work queued at any time.
fn reuse(rig: &Rig) -> Verdict {
    const ROUND: usize = 100;
    let (stream, event, memory) = (rig.stream()?, rig.event()?, rig.alloc_device(ROUND)?);
    let (from, to) = (rig.pinned(ROUND)?, rig.pinned(ROUND)?);
    for round in 0..660 {
        restart_clock(Duration::ZERO);
        rig.upload(stream, from.fill(round), memory)?;
        for at in 0..ROUND {
            rig.download(stream, memory.at(at), to.part(at, 1))?;
            rig.record(event, stream)?;
        }
        rig.sleep_on(event)?;
        let count = (round + 1) * ROUND;
        to.holds_pattern(round, &format!("record {count} covers its downloads"))?;
    }
    Ok(())
}
