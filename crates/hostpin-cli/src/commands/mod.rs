//! The subcommands, and the arguments that several of them take.

mod bench;
mod check;
mod completions;
mod doctor;
mod plan;
mod ps;
mod replay;
mod roundtrip;
mod run;

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use hostpin::Accelerator;

use crate::failure::{Failure, Result};
use crate::output::Output;

/// The largest buffer of managed memory that a subcommand asks for, whatever size it is given.
/// None holds more than three. The budget does not cover such memory, and too much can hang a GPU.
const MOST_MANAGED: u64 = 16 << 20;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Run a command, with the PyTorch and DeepSpeed in it pinning through hostpin
    Run(run::Args),
    /// Pin a file's bytes, copy them to the device and back, and verify them
    Roundtrip(roundtrip::Args),
    /// Show the drivers, devices and limits here, and try to pin
    Doctor(doctor::Args),
    /// Show which processes pin memory on this node
    Ps(ps::Args),
    /// Run the driver contract on one driver
    Check(check::Args),
    /// Run a trace of allocations through the pool
    Replay(replay::Args),
    /// Estimate a graph's peak memory, and plan reuse and offloads
    Plan(plan::Args),
    /// Measure pinning and copying beside their peers
    Bench(bench::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
    #[command(name = check::CHILD, hide = true)]
    CheckChild(check::ChildArgs),
}

impl Command {
    pub(crate) fn run(self, output: &Output, this_program: &[OsString]) -> Result<()> {
        match self {
            Self::Run(args) => run::run(args, output),
            Self::Roundtrip(args) => roundtrip::run(args, output),
            Self::Doctor(args) => doctor::run(args, output),
            Self::Ps(args) => ps::run(args, output),
            Self::Check(args) => check::run(args, output, this_program),
            Self::Replay(args) => replay::run(args, output),
            Self::Plan(args) => plan::run(args, output),
            Self::Bench(args) => bench::run(args, output),
            Self::Completions(args) => completions::run(args, output),
            Self::CheckChild(args) => check::run_child(args),
        }
    }
}

#[derive(Debug, clap::Args)]
struct DriverArg {
    /// The driver, as NAME, NAME:NUMBER or NAME:PCI_ADDRESS [default: HOSTPIN_DRIVER, or the best that works]
    #[arg(long)]
    driver: Option<String>,
}

impl DriverArg {
    fn open(&self) -> Result<Accelerator> {
        // A bad setting is bad input, whichever call would have met it first.
        hostpin::config()?;
        Ok(self
            .driver
            .as_deref()
            .map_or_else(Accelerator::auto, Accelerator::open)?)
    }
}

/// Writes the picture for `--svg`, unless that names the command's `input`, which is a `noun`.
fn draw(path: &Path, input: &Path, noun: &str, picture: &str) -> Result<()> {
    let shown = path.display();
    if fs::canonicalize(path).is_ok_and(|path| fs::canonicalize(input).is_ok_and(|it| it == path)) {
        return Err(Failure::input(format!(
            "--svg {shown} would overwrite the {noun}"
        )));
    }
    fs::write(path, picture).map_err(|why| Failure::job(format!("cannot write {shown}: {why}")))
}
