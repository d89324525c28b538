//! `hostpin bench`: measures pinning and copying beside their peers, in one run.

mod caches;
mod copying;
mod peers;
mod pinning;
mod race;
mod report;
mod stall;
mod unified;

use std::num::NonZero;

use accelerator_api::plugin::OpenDevice;
use clap::ValueEnum;
use hostpin::{Accelerator, DriverInfo, PinOptions, Policy, format_size};
use indicatif::ProgressBar;
use pinning::Backing;
use race::Table;
use report::{Measured, Report};
use serde::Serialize;

use super::{DriverArg, MOST_MANAGED};
use crate::failure::{Failure, Result};
use crate::output::{self, Output};
use crate::subject::Subject;

/// Sizes are multiples of this, and so of every page size.
const GRAIN: u64 = 64 << 10;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// What to measure [default: everything]
    #[arg(value_name = "GROUP", ignore_case = true)]
    groups: Vec<Group>,
    /// The sizes to measure at, in place of each group's own
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = size)]
    size: Vec<u64>,
    /// The backings that the regions group measures [default: all]
    #[arg(
        long,
        value_name = "BACKING,...",
        value_delimiter = ',',
        ignore_case = true
    )]
    backing: Vec<Backing>,
    /// How many timed runs each arm gets. Their median is reported
    #[arg(long, value_name = "N", default_value_t = 3)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
    repeats: u16,
    #[command(flatten)]
    driver: DriverArg,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Group {
    /// Pinning fresh memory, beside DeepSpeed's recipe, PyTorch's and the floor
    Pin,
    /// Pinning a region of each backing, while another thread allocates
    Regions,
    /// Uploading pageable memory through the staging ring, beside memcpy
    Staging,
    /// Many small blocks in one call, beside a transfer for each
    Batch,
    /// Host-mapped memory beside managed memory
    Unified,
    /// Copies both ways, for each kind of host memory
    Bandwidth,
    /// How long pinning holds up another thread's copies
    Stall,
    /// Pinning a server's cache: shared, and in the background
    Caches,
}

fn size(text: &str) -> Result<u64, String> {
    match hostpin::parse_size(text).map_err(|why| why.to_string())? {
        ..GRAIN => Err(format!("the least is {}", format_size(GRAIN))),
        bytes => Ok(bytes),
    }
}

/// What every group needs.
struct Bench {
    accelerator: Accelerator,
    /// The same device, reached without hostpin, for the peers.
    raw: OpenDevice,
    threads: usize,
    repeats: usize,
    backings: Vec<Backing>,
    /// A benchmark of pinning must not fall back to pageable memory.
    options: PinOptions,
    progress: ProgressBar,
}

impl Group {
    fn default_size(self) -> u64 {
        match self {
            Self::Pin | Self::Regions | Self::Caches => 128 << 20,
            Self::Staging | Self::Stall => 256 << 20,
            Self::Batch => 10_000 * copying::BLOCK as u64,
            Self::Unified => 16 << 20,
            Self::Bandwidth => 64 << 20,
        }
    }

    /// The largest size that fits the limits, and the name of the one that binds.
    fn room(self, accelerator: &Accelerator) -> Result<(u64, String)> {
        let budget = hostpin::stats()?.budget.limit_bytes;
        // Staging pins only its ring, but three buffers of the size must fit in memory.
        let (limit, buffers) = match self {
            Self::Pin => (accelerator.pin_limit()?, 1),
            Self::Regions | Self::Batch | Self::Stall | Self::Caches => {
                (accelerator.pin_limit()?, 2)
            }
            Self::Unified | Self::Bandwidth => (accelerator.pin_limit()?, 4),
            Self::Staging => (budget, 4),
        };
        if self == Self::Unified && limit / buffers > MOST_MANAGED {
            return Ok((MOST_MANAGED, "more managed memory can hang a GPU".into()));
        }
        let name = if limit < budget {
            "RLIMIT_MEMLOCK"
        } else {
            "the budget"
        };
        Ok((limit / buffers, format!("{name} is {}", format_size(limit))))
    }

    fn measure(self, bench: &Bench, bytes: usize) -> hostpin::Result<Vec<Table>> {
        match self {
            Self::Pin => pinning::fresh(bench, bytes),
            Self::Regions => pinning::regions(bench, bytes),
            Self::Staging => copying::staging(bench, bytes),
            Self::Batch => copying::batch(bench, bytes),
            Self::Unified => unified::compare(bench, bytes),
            Self::Bandwidth => copying::bandwidth(bench, bytes),
            Self::Stall => stall::while_pinning(bench, bytes),
            Self::Caches => caches::of_servers(bench, bytes),
        }
    }

    fn run(self, bench: &Bench, wanted: u64) -> Result<Measured> {
        let (room, limit) = self.room(&bench.accelerator)?;
        let bytes = wanted.min(room) / GRAIN * GRAIN;
        let tables = match bytes {
            0 => Err(hostpin::Error::new(hostpin::ErrorKind::OverBudget, &limit)),
            _ => self.measure(bench, bytes as usize),
        };
        // What one group keeps pinned would take room from the next.
        hostpin::trim()?;
        let note = (0 < bytes && room < wanted)
            .then(|| format!("reduced from {}, because {limit}", format_size(wanted)));
        Ok(Measured::new(self, bytes, note, tables))
    }
}

fn or_all<T: ValueEnum>(chosen: Vec<T>) -> Vec<T> {
    match chosen.is_empty() {
        true => T::value_variants().to_vec(),
        false => chosen,
    }
}

pub(crate) fn run(args: Args, output: &Output) -> Result<()> {
    let accelerator = args.driver.open()?;
    let plugin = DriverInfo::named(accelerator.driver())?.plugin()?;
    let raw = plugin
        .load()
        .and_then(|driver| driver.open(accelerator.ordinal()));
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let bench = Bench {
        accelerator,
        raw: raw.map_err(Failure::job)?,
        threads: hostpin::config()?.threads.unwrap_or(cores),
        repeats: args.repeats.into(),
        backings: or_all(args.backing),
        options: PinOptions::default().policy(Policy::Require),
        progress: output::spinner(),
    };
    let mut report = Report {
        subject: Subject::of(&accelerator),
        threads: bench.threads,
        repeats: bench.repeats,
        optimized: !cfg!(debug_assertions),
        results: Vec::new(),
    };
    for group in or_all(args.groups) {
        let own = args.size.is_empty().then(|| group.default_size());
        for bytes in args.size.iter().copied().chain(own) {
            report.results.push(group.run(&bench, bytes)?);
        }
    }
    drop(bench);
    output.report(&report, &report)?;
    report
        .failure()
        .map_or(Ok(()), |why| Err(Failure::job(why)))
}
