//! Registering and unregistering. At an alignment up to a page, only `large` pins more than 4 MiB.

use accelerator_api::{Capabilities, RegisterFlags, Traits};

use super::fork::fork;
use super::{on_new_thread, on_threads};
use crate::buffer::{Buffer, KIB, MIB, disjoint};
use crate::process::{locked_bytes, page_size};
use crate::rig::Rig;
use crate::verdict::{Stop, Verdict, ensure};

group! { register:
    takes_effect [REGISTER] "Registering pins the range: the driver says so, or the kernel counts it as locked.",
    keeps_contents [REGISTER] "Registering and unregistering change no byte, and the host can still write.",
    sizes [REGISTER] "Any length that meets the alignment can be registered, from the least upwards.",
    alignments [REGISTER] "Any start that meets the stated alignment can be registered.",
    large [REGISTER] "One registration can hold 64 MiB, or what the device's and the system's limits allow.",
    many_ranges [REGISTER] "Hundreds of ranges can be registered at once, and released in any order.",
    neighbours [REGISTER] "Ranges may touch or share a page, and releasing one leaves the others pinned.",
    again [REGISTER] "Addresses that were unregistered can be registered again, with any bounds.",
    remapped [REGISTER COPIES] "Unregistering forgets the pages: new ones at the same address are the ones copied.",
    any_thread [REGISTER] "One thread can use and unregister what another, now ended, registered.",
    concurrently [REGISTER] "Threads can register and unregister at the same time.",
    read_only [REGISTER READ_ONLY] "Memory that is not writable can be registered as read-only, and uploaded.",
    portable [REGISTER] "A portable registration serves every device of the driver.",
    query [QUERY] "Only the bytes of a live registration are reported as registered.",
    fork [REGISTER] "A fork leaves the parent's registered memory as it was. The report says what the child sees.",
    device_pointers [DEVICE_POINTERS] "Mapped ranges have device addresses that are stable, contiguous and apart.",
}

/// Fails if the driver can be asked, and disagrees about either end of `buffer`.
pub fn reported(rig: &Rig, buffer: Buffer, registered: bool) -> Verdict {
    if rig.claims(Capabilities::QUERY) {
        let range = buffer.range;
        for address in [range.start(), range.end() - 1] {
            let answer = rig.device.is_registered(address)?;
            ensure!(
                answer == registered,
                format!("is_registered is {registered} throughout {range}"),
                "it is {answer} at {address:#x}"
            );
        }
    }
    Ok(())
}

/// Fails unless the device finds `part` at `offset` from the device address `start`.
pub fn lies_at(rig: &Rig, part: Buffer, start: u64, offset: usize) -> Verdict {
    let found = rig.device_pointer(part)?;
    ensure!(
        found.wrapping_sub(start) == offset as u64,
        format!("byte {offset} lies that far after {start:#x}"),
        "it is at {found:#x}"
    );
    Ok(())
}

/// Registers `buffer`, uses it in every way that the device has, and unregisters it.
pub fn cycle(rig: &Rig, buffer: Buffer) -> Verdict {
    let pinned = rig.register(buffer)?;
    reported(rig, pinned, true)?;
    rig.copies_reach(pinned)?;
    rig.unregister(pinned)?;
    reported(rig, pinned, false)
}

/// Fails if the driver only locks pages, and the kernel counts fewer than `len` above `before`.
fn locked(rig: &Rig, before: usize, len: usize) -> Verdict {
    let grown = locked_bytes()?.saturating_sub(before);
    ensure!(
        !rig.has(Traits::LOCK_ONLY) || grown >= len,
        format!("the kernel counts {len} more bytes as locked"),
        "it counts {grown}"
    );
    Ok(())
}

fn takes_effect(rig: &Rig) -> Verdict {
    let before = locked_bytes()?;
    let pinned = rig.register(rig.map(256 * KIB)?)?;
    reported(rig, pinned, true)?;
    locked(rig, before, pinned.len())?;
    let seen = rig.claims(Capabilities::QUERY) || locked_bytes()? >= before + pinned.len();
    let reason = "the device does not claim query, and the kernel does not count its pins";
    seen.then_some(())
        .ok_or_else(|| Stop::Unsupported(reason.into()))
}

fn keeps_contents(rig: &Rig) -> Verdict {
    let pinned = rig.register(rig.map(256 * KIB)?.fill(1))?;
    pinned.holds_pattern(1, "registering leaves the contents alone")?;
    rig.unregister(pinned.fill(2))?;
    pinned.holds_pattern(2, "unregistering leaves the contents alone")
}

fn sizes(rig: &Rig) -> Verdict {
    let (page, info) = (rig.unit(), rig.info());
    let lengths = [1, 2, 63, page - 1, page, page + 1, 3 * page + 5, MIB + 1];
    (lengths.into_iter())
        .map(|len| len.next_multiple_of(info.alignment))
        .filter(|&len| info.max_registration.is_none_or(|most| len <= most))
        .try_for_each(|len| cycle(rig, rig.map(len)?))
}

fn alignments(rig: &Rig) -> Verdict {
    let (page, unit) = (rig.unit(), rig.info().alignment);
    let pages = rig.map(8 * page)?;
    for offset in [unit, 3 * unit, page - unit, page + unit] {
        cycle(rig, pages.part(offset, unit))?;
        cycle(rig, pages.part(offset, page + unit))?;
    }
    Ok(())
}

fn large(rig: &Rig) -> Verdict {
    let page = rig.unit();
    let len = (64 * MIB).min(rig.info().max_registration.unwrap_or(usize::MAX));
    let len = len.min(rig.bytes_left()?);
    let (len, before) = ((len / page * page).max(page), locked_bytes()?);
    let pinned = rig.register(rig.map(len)?)?;
    reported(rig, pinned, true)?;
    locked(rig, before, len)?;
    rig.copies_reach(pinned.part(len - page, page))
}

fn many_ranges(rig: &Rig) -> Verdict {
    let page = rig.unit();
    let count = (4 * MIB / page).min(512).min(rig.registrations_left());
    let register = |_| rig.register(rig.map(page)?);
    let pinned = (0..count).map(register).collect::<Verdict<Vec<_>>>()?;
    // The stride is a prime above the count, so it visits every range once.
    for step in 0..count {
        let buffer = pinned[step * 541 % count];
        reported(rig, buffer, true)?;
        if step % 128 == 0 {
            rig.copies_reach(buffer)?;
        }
        rig.unregister(buffer)?;
        reported(rig, buffer, false)?;
    }
    Ok(())
}

fn neighbours(rig: &Rig) -> Verdict {
    if rig.has(Traits::NO_SPLIT) {
        let reason = "the device's buffers must not be split";
        return Err(Stop::Unsupported(reason.into()));
    }
    let page = rig.unit();
    for len in [page, rig.info().alignment.max(64)] {
        let (pages, before) = (rig.map(3 * page)?, locked_bytes()?);
        let register = |index| rig.register(pages.part(index * len, len));
        let (left, middle, right) = (register(0)?, register(1)?, register(2)?);
        rig.unregister(middle)?;
        for kept in [left, right] {
            locked(rig, before, page)?;
            reported(rig, kept, true)?;
            rig.copies_reach(kept)?;
            rig.unregister(kept)?;
        }
    }
    Ok(())
}

fn again(rig: &Rig) -> Verdict {
    let page = rig.unit();
    let pages = rig.map(4 * page)?;
    [(0, 2), (0, 2), (0, 4), (1, 2), (0, 1), (0, 2)]
        .into_iter()
        .try_for_each(|(first, count)| cycle(rig, pages.part(first * page, count * page)))
}

fn remapped(rig: &Rig) -> Verdict {
    let (pages, back) = (rig.map(64 * KIB)?, Buffer::map(64 * KIB)?);
    for seed in 0..3 {
        let pinned = rig.register(pages.remap()?.fill(seed))?;
        rig.round_trip(pinned.part(0, back.len()), back)?;
        back.holds_pattern(seed, "an upload reads the pages that are mapped now")?;
        rig.unregister(pinned)?;
    }
    Ok(())
}

fn any_thread(rig: &Rig) -> Verdict {
    let pinned = on_new_thread(|| rig.register(rig.map(64 * KIB)?))?;
    on_new_thread(|| reported(rig, pinned, true))?;
    on_new_thread(|| rig.copies_reach(pinned))?;
    on_new_thread(|| Ok(rig.unregister(pinned)?))?;
    reported(rig, pinned, false)
}

fn concurrently(rig: &Rig) -> Verdict {
    let page = rig.unit();
    let threads = (4 * MIB / page).min(8).min(rig.registrations_left());
    let pages = rig.map(threads * page)?;
    on_threads(threads, |number| {
        let mine = match rig.has(Traits::NO_SPLIT) {
            true => rig.map(page)?.fill(number),
            false => pages.part(number * page, page).fill(number),
        };
        for _ in 0..50 {
            let pinned = rig.register(mine)?;
            reported(rig, pinned, true)?;
            rig.unregister(pinned)?;
            reported(rig, pinned, false)?;
        }
        mine.holds_pattern(number, "registering leaves the contents alone")
    })
    .map(drop)
}

fn read_only(rig: &Rig) -> Verdict {
    let pages = rig.map(64 * KIB)?.fill(1);
    pages.protect(libc::PROT_READ)?;
    let pinned = rig.register_as(pages, RegisterFlags::READ_ONLY)?;
    reported(rig, pinned, true)?;
    if rig.claims(Capabilities::COPIES) {
        let back = rig.pinned(pinned.len())?;
        rig.round_trip(pinned, back)?;
        back.holds_pattern(1, "an upload reads read-only memory")?;
    }
    Ok(())
}

fn portable(rig: &Rig) -> Verdict {
    if !rig.has(Traits::PORTABLE) {
        let reason = "the device's registrations are not portable";
        return Err(Stop::Unsupported(reason.into()));
    }
    let pinned = rig.register_as(rig.map(64 * KIB)?, RegisterFlags::PORTABLE)?;
    let (count, own) = (rig.driver.device_count()?, rig.device.ordinal());
    // One other device shows it, and spares the rest a context.
    let other = Rig::open(&rig.driver, (own + 1) % count.max(1))?;
    [rig, &other].into_iter().try_for_each(|rig| {
        reported(rig, pinned, true)?;
        rig.copies_reach(pinned)
    })
}

fn query(rig: &Rig) -> Verdict {
    let page = rig.unit();
    let pages = rig.map(5 * page)?.fill(1);
    reported(rig, pages, false)?;
    if rig.claims(Capabilities::REGISTER) {
        let pinned = rig.register(pages.part(page, 3 * page))?;
        reported(rig, pinned, true)?;
        reported(rig, pinned.part(page + 1, 7), true)?;
        reported(rig, pages.part(0, page), false)?;
        reported(rig, pages.part(4 * page, page), false)?;
    }
    Ok(())
}

fn device_pointers(rig: &Rig) -> Verdict {
    let (page, mut mapped) = (page_size(), Vec::new());
    for _ in 0..2 {
        if rig.claims(Capabilities::REGISTER) && rig.registrations_left() > 0 {
            mapped.push(rig.register_as(rig.map(2 * page)?, RegisterFlags::MAPPED)?);
        }
        if rig.claims(Capabilities::HOST_ALLOC) {
            mapped.push(rig.alloc_host(2 * page, RegisterFlags::MAPPED)?);
        }
    }
    ensure!(
        !mapped.is_empty(),
        "a way to pin mapped memory",
        "the device claims none"
    );
    let mut addresses = Vec::new();
    for buffer in mapped {
        let start = rig.device_pointer(buffer)?;
        ensure!(start != 0, "a device address", "it is null");
        for offset in [0, page + 8] {
            lies_at(rig, buffer.part(offset, 8), start, offset)?;
        }
        rig.copies_reach(buffer)?;
        addresses.push((start, buffer.len()));
    }
    disjoint(addresses, "the device addresses of separate ranges")
}
