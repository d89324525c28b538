//! The list of test suites, and the runner that reports each as passed, failed or skipped.

use std::fs::{self, File};
use std::panic::resume_unwind;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::tools::{self, Unavailable};
use crate::{
    c_api, conformance, contract, cudarc, frameworks, hardware_kit, layers, loom, machine,
    new_driver, no_drivers, python, release, sanitize,
};

type Suite = (&'static str, fn(&Shell) -> Result<()>);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The suites to run. By default, those that need only Rust, C and C++, git and Python
    suites: Vec<String>,
    /// Run all the others, which need micromamba and download several gigabytes
    #[arg(long, conflicts_with = "suites")]
    rest: bool,
}

/// What plain `cargo xtask test` runs.
const FIRST_TIER: [&str; 4] = ["layers", "rust", "machine", "python"];

/// Those that build with features of their own come last, since they make later builds stale.
const ON_THE_DEBUG_BUILD: &[Suite] = &[
    ("layers", layers::suite),
    ("rust", rust),
    ("machine", machine::suite),
    ("python", python::suite),
    ("sanitize", sanitize::suite),
    ("c", c_api::suite),
    ("cudarc", cudarc::suite),
    ("new-driver", new_driver::suite),
    ("conformance", conformance::suite),
    ("contract", contract::suite),
    ("loom", loom::suite),
    ("no-drivers", no_drivers::suite),
    ("release", release::suite),
];

/// These share no build with the others, and mostly use one core, so they run beside them.
const ON_THE_WHEEL: &[Suite] = &[
    ("wheel", python::wheel_suite),
    ("torch-cuda", frameworks::cuda_suite),
    ("frameworks", frameworks::cpu_suite),
    ("hardware-kit", hardware_kit::suite),
];

fn rust(sh: &Shell) -> Result<()> {
    Ok(cmd!(sh, "cargo test --workspace --locked --no-fail-fast").run()?)
}

/// Runs the suites that are named, or else a whole tier.
pub fn run(args: &Args) -> Result<()> {
    let names = &args.suites;
    let lanes = [ON_THE_DEBUG_BUILD, ON_THE_WHEEL];
    let known: Vec<_> = lanes.concat().iter().map(|(name, _)| *name).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        bail!("no suite is called {name}; there are {}", known.join(", "));
    }
    let wanted = |(name, _): &&Suite| match names.is_empty() {
        true => FIRST_TIER.contains(name) != args.rest,
        false => names.iter().any(|it| it == name),
    };
    let [first, second] = lanes.map(|lane| lane.iter().filter(wanted).collect::<Vec<_>>());
    let rows: Vec<_> = if first.is_empty() || second.is_empty() {
        first.into_iter().chain(second).map(run_here).collect()
    } else {
        side_by_side(&first, &second)?
    };
    let count = |outcome: &str| rows.iter().filter(|row| row.contains(outcome)).count();
    let (failed, skipped) = (count(" s  FAILED: "), count(" s  skipped: "));
    let passed = rows.len() - failed - skipped;
    println!("\n{}", rows.join("\n"));
    println!("suites: {passed} passed, {failed} failed, {skipped} skipped");
    ensure!(failed == 0, "a suite failed");
    // CI must be able to install every tool, but it cannot change the machine.
    ensure!(
        skipped == count(hostpin_testkit::CANNOT_RUN) || std::env::var_os("CI").is_none(),
        "a suite lacks a tool, and CI is set"
    );
    Ok(())
}

/// Runs a suite, and gives its row of the report.
fn run_here((name, suite): &Suite) -> String {
    println!("=== {name}");
    let started = Instant::now();
    let result = Shell::new().map_err(Into::into).and_then(|sh| {
        sh.change_dir(tools::root());
        suite(&sh)
    });
    let outcome = match result {
        Ok(()) => "passed".to_owned(),
        Err(why) if why.is::<Unavailable>() => format!("skipped: {why:#}"),
        Err(why) => format!("FAILED: {why:#}"),
    };
    format!("{name:<14}{:>5} s  {outcome}", started.elapsed().as_secs())
}

/// Runs `second` in other processes, and prints their output afterwards so that none is mixed.
fn side_by_side(first: &[&Suite], second: &[&Suite]) -> Result<Vec<String>> {
    let folder = tools::target().join("suites");
    fs::create_dir_all(&folder)?;
    let log = |name: &str| folder.join(format!("{name}.log"));
    let (mut rows, later) = thread::scope(|scope| {
        let apart = |(name, _): &&Suite| run_apart(name, &log(name));
        let beside = scope.spawn(move || second.iter().map(apart).collect::<Result<Vec<_>>>());
        let rows: Vec<_> = first.iter().copied().map(run_here).collect();
        println!("=== the other suites write to {}", folder.display());
        (rows, beside.join().unwrap_or_else(|why| resume_unwind(why)))
    });
    for (output, row) in later? {
        print!("{output}");
        rows.push(row);
    }
    Ok(rows)
}

/// Gives a suite's output and its row.
fn run_apart(name: &str, log: &Path) -> Result<(String, String)> {
    let file = File::create(log)?;
    // This names the running program even after a build has replaced its file.
    let mut child = Command::new("/proc/self/exe");
    child.args(["test", name]).stdout(file.try_clone()?);
    let status = child.stderr(file).status().context("start a suite")?;
    let output = String::from_utf8_lossy(&fs::read(log)?).into_owned();
    let start = format!("{name:<14}");
    let row = output
        .lines()
        .rfind(|line| line.starts_with(&start) && line.contains(" s  "));
    let row = row.map_or_else(
        || format!("{start}    ? s  FAILED: {status}"),
        str::to_owned,
    );
    Ok((output, row))
}
