//! What copies move, and what they leave alone.

use accelerator_api::Direction;

use super::on_threads;
use crate::buffer::{Buffer, KIB, MIB, pattern};
use crate::rig::Rig;
use crate::verdict::Verdict;

group! { copy:
    round_trip [COPIES] "Bytes of any length reach the device and come back, and the source is unchanged.",
    upload_bounds [COPIES] "An upload writes exactly the device bytes that it names, at any offset.",
    download_bounds [COPIES] "A download writes exactly the host bytes that it names, at any offset.",
    pageable [COPIES] "Memory that is not pinned can be copied both ways.",
    batch [COPIES BATCH_COPIES] "A batch makes every one of its copies and no other, in both directions.",
    concurrently [COPIES] "Threads can copy at the same time, in their own streams or in a shared one.",
}

const AREA: usize = 192 * KIB;
/// An offset on the host, an offset on the device, and a length. No two overlap on either side.
const PIECES: [(usize, usize, usize); 5] = [
    (0, 9, 1),
    (3, 4090, 13),
    (4095, 8 * KIB, 4098),
    (64 * KIB + 1, 32 * KIB + 7, 64 * KIB + 1),
    (AREA - 5, AREA - 5, 5),
];

fn round_trip(rig: &Rig) -> Verdict {
    let (from, to) = (rig.pinned(MIB + 1)?, rig.pinned(MIB + 1)?);
    for (seed, len) in [1, 7, 4 * KIB, 4 * KIB + 1, MIB + 1]
        .into_iter()
        .enumerate()
    {
        let (from, to) = (from.part(0, len).fill(seed), to.part(0, len).fill(100));
        rig.round_trip(from, to)?;
        from.holds_pattern(seed, "an upload leaves its source alone")?;
        to.holds_pattern(seed, &format!("{len} bytes come back as they went"))?;
    }
    Ok(())
}

/// Copies [`PIECES`] between two areas with known contents, and compares all of both afterwards.
fn pieces(rig: &Rig, direction: Direction, batched: bool) -> Verdict {
    let (stream, memory) = (rig.stream()?, rig.alloc_device(AREA)?);
    let (host, mirror) = (rig.pinned(AREA)?.fill(1), rig.pinned(AREA)?.fill(2));
    let (mut on_host, mut on_device) = (pattern(1, AREA), pattern(2, AREA));
    rig.upload(stream, mirror, memory)?;
    rig.synchronize(stream)?;

    let ends = PIECES.map(|(here, there, len)| (host.part(here, len), memory.at(there)));
    rig.copy_all(stream, direction, batched, ends)?;
    rig.synchronize(stream)?;
    for (here, there, len) in PIECES {
        let (here, there) = (&mut on_host[here..][..len], &mut on_device[there..][..len]);
        match direction {
            Direction::Upload => there.copy_from_slice(here),
            Direction::Download => here.copy_from_slice(there),
        }
    }

    rig.download(stream, memory, mirror.fill(3))?;
    rig.synchronize(stream)?;
    let expected = |side| format!("{direction:?} changes only what it names: the {side}'s bytes");
    host.holds(&on_host, &expected("host"))?;
    mirror.holds(&on_device, &expected("device"))
}

fn upload_bounds(rig: &Rig) -> Verdict {
    pieces(rig, Direction::Upload, false)
}

fn download_bounds(rig: &Rig) -> Verdict {
    pieces(rig, Direction::Download, false)
}

fn batch(rig: &Rig) -> Verdict {
    pieces(rig, Direction::Upload, true)?;
    pieces(rig, Direction::Download, true)
}

fn pageable(rig: &Rig) -> Verdict {
    let pages = Buffer::map(2 * MIB)?;
    rig.copies_reach(pages.part(1, 1))?;
    rig.copies_reach(pages.part(3, MIB + 5))
}

fn concurrently(rig: &Rig) -> Verdict {
    const LEN: usize = 64 * KIB;
    let shared = rig.stream()?;
    on_threads(4, |number| {
        let stream = if number < 2 { shared } else { rig.stream()? };
        let (from, to, memory) = (rig.pinned(LEN)?, rig.pinned(LEN)?, rig.alloc_device(LEN)?);
        let event = rig.event()?;
        for seed in (number * 20..).take(20) {
            rig.upload(stream, from.fill(seed), memory)?;
            rig.download(stream, memory, to)?;
            rig.record(event, stream)?;
            rig.sleep_on(event)?;
            to.holds_pattern(seed, "each thread gets its own bytes back")?;
        }
        Ok(())
    })
    .map(drop)
}
