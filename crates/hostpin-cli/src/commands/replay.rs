//! `hostpin replay`: runs a trace through the real pool and driver, in the order of its rows.

mod cells;
mod dry_run;
mod header;
mod lines;
mod picture;
mod reader;
mod report;
mod trace;

use std::path::PathBuf;

use hostpin::{Accelerator, Buffer};
use picture::Picture;
use report::{PowersOfTwo, Report};
use trace::{Action, Trace};

use super::{DriverArg, draw};
use crate::failure::{Failure, Result};
use crate::output::{self, Output};
use crate::subject::Subject;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A CSV file from HOSTPIN_CONF=trace:FILE, or RMM's allocation log
    trace: PathBuf,
    #[command(flatten)]
    driver: DriverArg,
    /// Pin nothing and use no memory for the blocks, for a trace too large for this machine
    #[arg(long, conflicts_with = "driver")]
    dry_run: bool,
    /// Draw held and live bytes over the run
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub(crate) fn run(args: Args, output: &Output) -> Result<()> {
    let in_the_trace = |why: String| format!("{}: {why}", args.trace.display());
    let trace = reader::read(&args.trace)
        .map_err(in_the_trace)
        .map_err(Failure::input)?;
    // The setting that recorded this trace may still be set, and would write over it.
    let mut config = hostpin::config()?;
    config.trace = None;
    let accelerator = if args.dry_run {
        dry_run::open(config)?
    } else {
        hostpin::configure(config)?;
        args.driver.open()?
    };
    let mut picture = args.svg.is_some().then(|| Picture::new(trace.rows.len()));
    let note = match args.dry_run {
        true => "; a dry run always has the policy pin:require",
        false => "",
    };
    let mut report = replay(&trace, accelerator, picture.as_mut())
        .map_err(|failure| Failure::job(in_the_trace(failure.message) + note))?;
    if args.dry_run {
        report.state = None;
        report.subject.caveat =
            Some("this is a dry run: nothing is pinned, so its timing says nothing");
    }
    if let Some((path, picture)) = args.svg.as_deref().zip(picture) {
        let name = args.trace.file_name().unwrap_or_default().to_string_lossy();
        draw(path, &args.trace, "trace", &picture.svg(&name))?;
    }
    output.report(&report, &report)
}

fn replay(
    trace: &Trace,
    accelerator: Accelerator,
    mut picture: Option<&mut Picture>,
) -> Result<Report> {
    let pool = accelerator.pool()?;
    let mut blocks: Vec<Option<Buffer<u8>>> = (0..trace.slots).map(|_| None).collect();
    let (mut rounded, mut allocations, mut pageable_allocations) = (PowersOfTwo::EMPTY, 0, 0);
    let (mut state, mut why_pageable) = (None, None);
    let progress = output::spinner();
    for (index, row) in trace.rows.iter().enumerate() {
        if index % 256 == 0 {
            progress.set_message(format!("replaying line {}", row.line));
        }
        if row.action == Action::Free {
            blocks[row.slot] = None;
            rounded.free(row.size);
        } else {
            let block = pool.alloc(row.size as usize);
            let block =
                block.map_err(|error| Failure::job(format!("line {}: {error}", row.line)))?;
            if block.state().is_pinned() {
                state.get_or_insert(block.state().name());
            } else if row.size > 0 {
                state = Some(block.state().name());
                pageable_allocations += 1;
                why_pageable.get_or_insert_with(|| {
                    block
                        .why_pageable()
                        .map_or("the policy is pin:never".to_owned(), ToString::to_string)
                });
            }
            blocks[row.slot] = Some(block);
            allocations += 1;
            rounded.allocate(row.size);
        }
        if let Some(picture) = &mut picture {
            let now = pool.stats()?;
            picture.add(index, rounded.held, now.held.current, now.requested.current);
        }
    }
    progress.finish_and_clear();
    let (pooled, driver) = (
        pool.stats()?,
        hostpin::stats()?.drivers[accelerator.driver()],
    );
    Ok(Report {
        subject: Subject::of(&accelerator),
        allocations,
        peak_live_bytes: pooled.requested.peak,
        peak_held_bytes: pooled.held.peak,
        power_of_two_bytes: rounded.held,
        registered_bytes: driver.registered_bytes,
        register_calls: driver.register_calls,
        register_seconds: driver.register_seconds,
        state,
        pageable_allocations,
        why_pageable,
        skipped: trace.skipped,
    })
}
