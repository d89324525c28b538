//! A server's cache: how quickly shared memory is pinned, and how soon a background region serves.

use std::cell::RefCell;

use hostpin::{Part, Result};

use super::copying::{Link, lend};
use super::pinning::Backing;
use super::race::{Arm, Figure, Sample, Table, time};
use super::stall::longest_copy;
use super::{Bench, GRAIN};

pub(super) fn of_servers(bench: &Bench, bytes: usize) -> Result<Vec<Table>> {
    // The peer touches pages without asking whether the machine has them.
    drop(Backing::Anonymous.region(bench, bytes, &bench.options)?);
    let mut tables =
        Vec::from([Backing::Memfd, Backing::Shared].map(|it| shared(bench, it, bytes)));
    tables.push(first_copy(bench, bytes)?);
    tables.push(stall(bench, bytes)?);
    Ok(tables)
}

fn shared(bench: &Bench, backing: Backing, bytes: usize) -> Table {
    let ours = |backing: Backing| time(|| backing.region(bench, bytes, &bench.options));
    let by_hand = || time(|| backing.plain_shared_pages(bytes)?.pinned(&bench.raw));
    let arms = vec![
        Arm::new("hostpin", bytes, || ours(backing)),
        Arm::new("mmap and one call", bytes, by_hand),
        Arm::new("private memory", bytes, || ours(Backing::Anonymous)),
    ];
    bench.race(backing.title(), arms)
}

/// The copy is of the region's last bytes, which are pinned last.
fn first_copy(bench: &Bench, bytes: usize) -> Result<Table> {
    let (gpu, len) = (bench.accelerator, GRAIN as usize);
    let (stream, device) = (
        gpu.stream()?,
        RefCell::new(Some(gpu.alloc_device::<u8>(len)?)),
    );
    let until_copied = |background| {
        let options = bench.options.clone().background(background);
        let mut region = None;
        let sample = time(|| {
            lend(&mut device.borrow_mut(), |device| {
                let host = gpu.region(hostpin::Backing::Memfd(bytes), &options)?;
                let part = [Part::new(bytes - len, 0, len)];
                let (host, device) = stream.upload_parts(host, device, &part)?.wait()?;
                region = Some(host);
                Ok(device)
            })
        })?;
        let region = region.expect("the copy gave it back");
        let rest = time(|| region.wait_ready())?;
        region.close()?;
        let in_all = sample.seconds + rest.seconds;
        Ok(sample.with(Figure::PinSeconds, in_all))
    };
    let arms = vec![
        Arm::new("in the background", 0, || until_copied(true)),
        Arm::new("pinned whole first", 0, || until_copied(false)),
    ];
    Ok(bench.race("until a memfd's first upload of 64 KiB has ended", arms))
}

fn stall(bench: &Bench, bytes: usize) -> Result<Table> {
    let link = RefCell::new(Link::new(bench, GRAIN as usize)?);
    let pin = |background| {
        let region =
            Backing::Memfd.region(bench, bytes, &bench.options.clone().background(background))?;
        region.get().wait_ready().map(|_| region)
    };
    let while_pinning = |background| {
        let (sample, seconds) = longest_copy(&link, || pin(background))?;
        Ok(sample.with(Figure::PinSeconds, seconds))
    };
    let one_chunk = || {
        let before = bench.seconds_in_driver()?;
        let chunks = pin(true)?.get().chunks()?.len();
        Ok(Sample::lasting(
            (bench.seconds_in_driver()? - before) / chunks as f64,
        ))
    };
    let arms = vec![
        Arm::new("in the background", 0, || while_pinning(true)),
        Arm::new("pinned whole", 0, || while_pinning(false)),
        Arm::new("one chunk's call", 0, one_chunk),
    ];
    Ok(bench.race("the longest of another thread's uploads of 64 KiB", arms))
}
