//! The pool beside PyTorch's `CachingHostAllocatorImpl`, in one run. `cargo xtask bench-pool` builds
//! the peer and starts this.

mod first_pin;
mod peer;
mod speed;
mod waste;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use hostpin::Accelerator;

#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask bench-pool")]
struct Args {
    /// The library built from peer.cpp, beside the program built from first_pin.c
    #[arg(long, hide = true)]
    peer: PathBuf,
    /// Run one part
    #[arg(long)]
    only: Option<Part>,
    /// Traces to measure in place of the generated ones
    traces: Vec<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Speed,
    Scale,
    Fences,
    FirstPin,
    Waste,
    Policy,
}

fn main() -> Result<()> {
    let args = Args::parse();
    // A figure for pageable memory would be a figure for something else.
    let mut config = hostpin::config()?;
    config.pin = hostpin::Policy::Require;
    hostpin::configure(config)?;
    let (gpu, peer) = (Accelerator::auto()?, peer::Peer::load(&args.peer)?);
    println!("hostpin pins through {gpu}. PyTorch's cache runs over malloc, and pins nothing.");
    let wanted = |part| args.only.is_none_or(|only| only == part);
    if wanted(Part::Speed) {
        speed::hits(gpu, &peer)?;
    }
    if wanted(Part::Scale) {
        speed::scale(gpu, &peer)?;
    }
    if wanted(Part::Fences) {
        speed::fences(&peer);
    }
    if wanted(Part::FirstPin) {
        first_pin::race(&args.peer.with_file_name("first-pin"))?;
    }
    if wanted(Part::Waste) {
        waste::traces(gpu, &peer, &args.traces)?;
    }
    if wanted(Part::Policy) {
        waste::policy();
    }
    Ok(())
}
