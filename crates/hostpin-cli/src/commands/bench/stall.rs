//! How long pinning holds up another thread's copies. Vendors register under a lock that copies
//! need too, so what counts is the longest single call.

use std::cell::RefCell;
use std::time::Duration;

use accelerator_api::Direction;
use hostpin::{Backing, Result};

use super::copying::Link;
use super::peers::Pages;
use super::race::{Arm, Figure, Sample, Table, beside, time};
use super::{Bench, GRAIN};

const CHUNKS: usize = 16;
const IDLE: Duration = Duration::from_millis(20);

pub(super) fn while_pinning(bench: &Bench, bytes: usize) -> Result<Vec<Table>> {
    let link = RefCell::new(Link::new(bench, GRAIN as usize)?);
    let chunked = bench
        .options
        .clone()
        .chunk((bytes / CHUNKS).next_multiple_of(GRAIN as usize));
    let ours = |options| {
        let (sample, seconds) =
            longest_copy(&link, || bench.region(Backing::Anonymous(bytes), options))?;
        Ok(sample.with(Figure::PinSeconds, seconds))
    };
    // The peer touches pages without asking whether the machine has them.
    ours(&bench.options)?;
    let deepspeed = || {
        let (sample, seconds) = longest_copy(&link, || Pages::plain(bytes)?.pinned(&bench.raw))?;
        Ok(sample.with(Figure::PinSeconds, seconds))
    };
    let idle = || {
        let wait = || {
            std::thread::sleep(IDLE);
            Ok(())
        };
        Ok(longest_copy(&link, wait)?.0)
    };
    let arms = vec![
        Arm::new("hostpin, whole", 0, || ours(&bench.options)),
        Arm::new("hostpin, in 16 chunks", 0, || ours(&chunked)),
        Arm::new("DeepSpeed's recipe", 0, deepspeed),
        Arm::new("nothing is pinned", 0, idle),
    ];
    Ok(vec![bench.race(
        "the longest of another thread's uploads of 64 KiB",
        arms,
    )])
}

/// The longest copy while `pin` ran, and how long `pin` took.
pub(super) fn longest_copy<T>(
    link: &RefCell<Link>,
    pin: impl FnOnce() -> Result<T>,
) -> Result<(Sample, f64)> {
    let link = &mut *link.borrow_mut();
    let copy = || Ok(time(|| link.copy(Direction::Upload))?.seconds);
    let ((pinning, _pinned), _, longest) = beside(copy, || Sample::of(pin))?;
    Ok((Sample::lasting(longest), pinning.seconds))
}
