//! The time to map, fault in and register fresh memory.

use std::fs::{self, File};
use std::ops::Range;
use std::time::Duration;

use hostpin::{AllocOptions, Error, ErrorKind, PinOptions, Policy, Region, Result};
use rustix::fs::{MemfdFlags, Mode, memfd_create};
use rustix::shm;
use rustix::thread::{disable_transparent_huge_pages, transparent_huge_pages_are_disabled};

use super::Bench;
use super::peers::{Pages, os_error};
use super::race::{Arm, Figure, Sample, Table, beside, time};

/// Large regions are registered this much at a time.
const CHUNK: usize = 256 << 20;

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub(super) enum Backing {
    Anonymous,
    HugePages,
    Memfd,
    Shared,
}

pub(super) fn fresh(bench: &Bench, bytes: usize) -> Result<Vec<Table>> {
    // The peers touch pages without asking whether the machine has them.
    drop(bench.region(hostpin::Backing::Anonymous(bytes), &bench.options)?);
    let race = |title| {
        let (raw, threads) = (&bench.raw, bench.threads);
        let ours = || {
            let before = bench.seconds_in_driver()?;
            let (sample, _region) =
                Sample::of(|| bench.region(hostpin::Backing::Anonymous(bytes), &bench.options))?;
            let share = (bench.seconds_in_driver()? - before) / sample.seconds;
            Ok(sample.with(Figure::DriverShare, share))
        };
        let deepspeed = || time(|| Pages::plain(bytes)?.pinned(raw));
        let pytorch = || time(|| Pages::plain(bytes)?.touched(threads).pinned(raw));
        let floor = || time(|| Pages::huge(bytes)?.populated(threads)?.pinned(raw));
        let arms = vec![
            Arm::new("hostpin", bytes, ours),
            Arm::new("DeepSpeed's recipe", bytes, deepspeed),
            Arm::new("PyTorch's recipe", bytes, pytorch),
            Arm::new("floor", bytes, floor),
        ];
        bench.race(title, arms)
    };
    let mut tables = vec![race("huge pages as the system has them")];
    let were_off = transparent_huge_pages_are_disabled().unwrap_or(false);
    match disable_transparent_huge_pages(true) {
        Ok(()) => {
            tables.push(race("huge pages off"));
            disable_transparent_huge_pages(were_off).map_err(|why| os_error("prctl", why))?;
        }
        Err(why) => log::warn!("huge pages cannot be turned off: prctl: {why}"),
    }
    Ok(tables)
}

pub(super) fn regions(bench: &Bench, bytes: usize) -> Result<Vec<Table>> {
    // The pool takes its slab first, and the check of available memory covers the floor too.
    allocate(bench)?;
    let options = bench.options.clone().chunk(CHUNK);
    drop(bench.region(hostpin::Backing::Anonymous(bytes), &options)?);
    let table = |&backing: &Backing| {
        let ours = || {
            busy(
                bench,
                bytes,
                || backing.region(bench, bytes, &options),
                |region| region.start,
            )
        };
        let floor = || {
            let pin = || {
                backing
                    .pages(bytes)?
                    .populated(bench.threads)?
                    .pinned(&bench.raw)
            };
            busy(bench, bytes, pin, |pinned| pinned.range.start())
        };
        let arms = vec![
            Arm::new("hostpin", bytes, ours),
            Arm::new("floor", bytes, floor),
        ];
        bench.race(backing.title(), arms)
    };
    Ok(bench.backings.iter().map(table).collect())
}

/// Times `pin` while another thread allocates from the pool every millisecond.
fn busy<T>(
    bench: &Bench,
    bytes: usize,
    pin: impl FnOnce() -> Result<T>,
    start: impl FnOnce(&T) -> usize,
) -> Result<Sample> {
    let step = || {
        std::thread::sleep(Duration::from_millis(1));
        allocate(bench)
    };
    let ((sample, pinned), count, longest) = beside(step, || Sample::of(pin))?;
    let start = start(&pinned);
    let smaps = fs::read("/proc/self/smaps").ok();
    let share =
        smaps.map(|smaps| huge_page_share(&String::from_utf8_lossy(&smaps), start..start + bytes));
    Ok(sample
        .with(Figure::HugePageShare, share)
        .with(Figure::Allocations, count as f64)
        .with(Figure::LongestAllocationSeconds, longest))
}

fn allocate(bench: &Bench) -> Result<f64> {
    let options = AllocOptions::default().policy(Policy::Require);
    Ok(time(|| bench.accelerator.alloc_with::<u8>(512 << 10, &options))?.seconds)
}

/// How much of `range` is in huge pages.
fn huge_page_share(smaps: &str, range: Range<usize>) -> f64 {
    const KEYS: [&str; 4] = [
        "AnonHugePages:",
        "ShmemPmdMapped:",
        "Private_Hugetlb:",
        "Shared_Hugetlb:",
    ];
    let address = |text| usize::from_str_radix(text, 16).ok();
    let (mut inside, mut kib) = (false, 0);
    for line in smaps.lines() {
        let mut words = line.split_ascii_whitespace();
        let first = words.next().unwrap_or_default();
        if let Some((start, end)) = first.split_once('-') {
            inside = address(start) < Some(range.end) && address(end) > Some(range.start);
        } else if inside && KEYS.contains(&first) {
            kib += words
                .next()
                .and_then(|value| value.parse().ok())
                .unwrap_or(0_u64);
        }
    }
    (kib as f64 * 1024.0 / range.len() as f64).min(1.0)
}

impl Backing {
    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Anonymous => "anonymous",
            Self::HugePages => "explicit huge pages",
            Self::Memfd => "memfd",
            Self::Shared => "POSIX shared memory",
        }
    }

    fn shared_name() -> String {
        format!("/hostpin-bench-{}", std::process::id())
    }

    pub(super) fn region(self, bench: &Bench, len: usize, options: &PinOptions) -> Result<Closing> {
        match self {
            Self::Anonymous => bench.region(hostpin::Backing::Anonymous(len), options),
            Self::Memfd => bench.region(hostpin::Backing::Memfd(len), options),
            Self::HugePages => {
                // Otherwise ordinary memory would stand in, and be timed under this name.
                drop(self.pages(len)?);
                bench.region(hostpin::Backing::HugePages(len), options)
            }
            Self::Shared => {
                let name = Self::shared_name();
                let region = bench.region(
                    hostpin::Backing::Shared {
                        name: name.clone(),
                        len,
                    },
                    options,
                )?;
                hostpin::unlink_shared(&name).map(|()| region)
            }
        }
    }

    fn pages(self, len: usize) -> Result<Pages> {
        match self {
            Self::Anonymous => Pages::huge(len),
            Self::HugePages => {
                let why = "vm.nr_hugepages reserves too few";
                Pages::reserved(len).map_err(|_| Error::new(ErrorKind::Unsupported, why))
            }
            Self::Memfd | Self::Shared => self.plain_shared_pages(len).map(Pages::advised),
        }
    }

    /// Shared memory of this kind, mapped with no advice.
    pub(super) fn plain_shared_pages(self, len: usize) -> Result<Pages> {
        let fd = match self {
            Self::Shared => {
                let (name, flags) = (
                    Self::shared_name(),
                    shm::OFlags::CREATE | shm::OFlags::EXCL | shm::OFlags::RDWR,
                );
                shm::open(&name, flags, Mode::RUSR | Mode::WUSR)
                    .and_then(|fd| shm::unlink(&name).map(|()| fd))
            }
            _ => memfd_create("floor", MemfdFlags::CLOEXEC),
        };
        Pages::shared(
            File::from(fd.map_err(|why| os_error(self.title(), why))?),
            len,
        )
    }
}

/// A region that is gone once dropped. A plain drop may leave that to another thread, which would
/// then run on the next arm's clock.
pub(super) struct Closing {
    start: usize,
    region: Option<Region>,
}

impl Closing {
    pub(super) fn get(&self) -> &Region {
        self.region.as_ref().expect("only dropping takes it")
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        if let Some(Err(why)) = self.region.take().map(Region::close) {
            log::warn!("{why}");
        }
    }
}

impl Bench {
    pub(super) fn region(
        &self,
        backing: hostpin::Backing,
        options: &PinOptions,
    ) -> Result<Closing> {
        let region = self.accelerator.region(backing, options)?;
        Ok(Closing {
            start: region.as_ptr().addr(),
            region: Some(region),
        })
    }

    pub(super) fn seconds_in_driver(&self) -> Result<f64> {
        let stats = hostpin::stats()?;
        Ok(stats
            .drivers
            .get(self.accelerator.driver())
            .map_or(0.0, |driver| driver.register_seconds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_pages_count_only_in_the_mappings_of_the_range() {
        let smaps = "\
            200000-600000 rw-p 00000000 00:00 0\nAnonHugePages: 4096 kB\n\
            600000-a00000 rw-s 00000000 00:01 7 /memfd:a-b\nRss: 4096 kB\nShmemPmdMapped: 2048 kB\n\
            a00000-e00000 rw-p 00000000 00:00 0\nAnonHugePages: 0 kB\n";
        assert_eq!(huge_page_share(smaps, 0x60_0000..0xe0_0000), 0.25);
    }
}
