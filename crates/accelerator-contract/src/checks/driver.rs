//! Loading a driver, and what it says about its devices.

use accelerator_api::{Capabilities as C, ErrorKind, RegisterFlags};

use super::{list, on_threads};
use crate::buffer::MIB;
use crate::process::page_size;
use crate::rig::Rig;
use crate::verdict::{Verdict, ensure};

group! { driver:
    loads [] "The driver loads, lists the device and opens it, and the process can then exit.",
    states_its_facts [] "A device has a name, and an alignment, limit and PCI address that make sense.",
    claims_are_consistent [] "A capability comes with those that it needs, and a driver that cannot pin says so.",
    facts_are_stable [] "Every thread is told the same facts, before and after the device is opened again.",
}

fn loads(rig: &Rig) -> Verdict {
    let (count, ordinal) = (rig.driver.device_count()?, rig.device.ordinal());
    ensure!(
        ordinal < count,
        "an open device stays listed",
        "there are now {count} devices"
    );
    Ok(())
}

pub fn states_its_facts(rig: &Rig) -> Verdict {
    let info = rig.info();
    ensure!(
        !info.name.trim().is_empty(),
        "the device has a name",
        "it is empty"
    );
    ensure!(
        info.alignment.is_power_of_two() && info.alignment <= 2 * MIB,
        "the alignment is a power of two, at most 2 MiB",
        "it is {}",
        info.alignment
    );
    if let Some(most) = info.max_registration {
        ensure!(
            most >= rig.unit(),
            "a registration can hold a page, at the device's alignment",
            "the limit is {most} bytes"
        );
    }
    if let Some(id) = &info.pci_id {
        let hex = |part: &str| u32::from_str_radix(part, 16).is_ok();
        let parts: Vec<_> = id.split([':', '.']).collect();
        ensure!(
            parts.len() == 4 && parts.into_iter().all(hex),
            "a PCI address such as 0000:3b:00.0",
            "it is {id:?}"
        );
    }
    Ok(())
}

fn claims_are_consistent(rig: &Rig) -> Verdict {
    for (capability, needs) in [
        (C::READ_ONLY, C::REGISTER),
        (C::RAW_ADDRESSES, C::DEVICE_MEMORY),
        (C::BORROWED_STREAMS, C::STREAMS),
        (C::EVENTS, C::STREAMS),
        (C::COPIES, C::DEVICE_MEMORY | C::STREAMS | C::EVENTS),
        (C::BATCH_COPIES, C::COPIES),
        (C::CAPTURE, C::STREAMS),
        (C::ADVICE, C::MANAGED),
        (C::PREFETCH, C::MANAGED | C::STREAMS),
    ] {
        ensure!(
            !rig.claims(capability) || rig.claims(needs),
            format!("{} comes with {}", list(capability), list(needs)),
            "the device does not claim {}",
            list(needs - rig.info().capabilities)
        );
    }
    if !rig.claims(C::REGISTER) {
        states_its_facts(rig)?;
        let answer = rig.try_register(rig.map(page_size())?, RegisterFlags::empty())?;
        let answer = answer.map(drop).map_err(|error| error.kind());
        ensure!(
            answer == Err(ErrorKind::Unsupported),
            "registering is unsupported, since it is not claimed",
            "it gave {answer:?}"
        );
    }
    Ok(())
}

fn facts_are_stable(rig: &Rig) -> Verdict {
    let (first, ordinal) = (rig.info(), rig.device.ordinal());
    let mut later = on_threads(4, |_| Ok(rig.driver.open(ordinal)?.info().clone()))?;
    later.push(rig.driver.device_info(ordinal)?);
    for info in later {
        ensure!(info == *first, format!("{first:?}"), "{info:?}");
    }
    Ok(())
}
