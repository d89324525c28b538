//! Packs the hardware kit, and tests it as its user would: unpacked elsewhere, with no Rust.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostpin_testkit::{CommandExt, Vendor};
use xshell::{Shell, cmd};

use crate::{python, tools};

const NAME: &str = "hardware-kit";
const LARGEST: u64 = 40 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {}

pub fn build(sh: &Shell, _: &Args) -> Result<()> {
    println!("{}", pack(sh)?.display());
    Ok(())
}

fn pack(sh: &Shell) -> Result<PathBuf> {
    let (target, wheel) = (tools::target(), python::build_wheel(sh)?);
    // Selecting the wheel's crate too gives every dependency the features that it was just built with.
    cmd!(
        sh,
        "cargo build --release --locked -p hostpin-cli -p hostpin-py -p hostpin-probe --bins"
    )
    .run()?;

    let scratch = sh.create_temp_dir()?;
    let kit = sh.create_dir(scratch.path().join(NAME))?;
    let (bin, simulators) = (
        sh.create_dir(kit.join("bin"))?,
        sh.create_dir(kit.join("simulators"))?,
    );
    sh.copy_file(target.join("release/hostpin"), &bin)?;
    sh.copy_file(target.join("release/hostpin-probe"), &bin)?;
    for vendor in Vendor::ALL {
        sh.copy_file(vendor.library(), &simulators)?;
    }
    sh.copy_file(wheel, &kit)?;
    for file in [
        "xtask/hardware-kit/run.sh",
        "crates/hostpin-py/kit/torch_check.py",
        "LICENSE-APACHE",
        "LICENSE-MIT",
    ] {
        sh.copy_file(file, &kit)?;
    }
    sh.copy_file(
        "crates/hostpin-plan/tests/data/mlp_step.json",
        kit.join("graph.json"),
    )?;
    sh.write_file(kit.join("trace.csv"), trace()?)?;

    let (archive, folder) = (target.join(format!("{NAME}.tar.gz")), scratch.path());
    cmd!(
        sh,
        "tar czf {archive} --owner=0 --group=0 --numeric-owner -C {folder} {NAME}"
    )
    .run()?;
    let size = archive.metadata()?.len();
    ensure!(
        size < LARGEST,
        "the kit is {size} bytes, and may be under {LARGEST}"
    );
    Ok(archive)
}

/// A made-up loader: batches of 1 to 16 MiB, of which four are alive at a time.
fn trace() -> Result<String> {
    const BATCHES: usize = 200;
    const ALIVE: usize = 4;
    let size = |batch: usize| (1 << 20) + batch * 7_919_017 % (15 << 20);
    let mut csv = "Action,Pointer,Size\n".to_owned();
    for step in 0..BATCHES + ALIVE {
        let freed = step.checked_sub(ALIVE).map(|batch| ("free", batch));
        for (action, batch) in freed
            .into_iter()
            .chain((step < BATCHES).then_some(("allocate", step)))
        {
            writeln!(csv, "{action},{:#x},{}", batch + 1, size(batch))?;
        }
    }
    Ok(csv)
}

pub fn suite(sh: &Shell) -> Result<()> {
    let (archive, scratch) = (pack(sh)?, sh.create_temp_dir()?);
    let python = crate::frameworks::simulated_python(sh, scratch.path())?;
    let folder = sh.create_dir(scratch.path().join("a user's folder"))?;
    cmd!(sh, "tar xzf {archive} -C {folder}").run()?;

    let report = run(
        &folder,
        &["--simulator", "cuda"],
        &[("PYTHON", &python.to_string_lossy())],
        0,
    )?;
    let results = summary(&report);
    ensure!(
        results.len() == 11 && results.iter().all(|(_, result)| *result == "passed"),
        "not every step passed on a simulator:\n{report}"
    );
    expect(
        &report,
        &[
            "**This ran on a simulator**",
            "the vendor's allocation",
            "Different: 0.",
        ],
    )?;

    // A device that corrupts copies fails the steps that copy, and the later ones still run.
    let faults = [("PYTHON", "false"), ("HOSTPIN_SIM", "corrupt_copies")];
    let report = run(&folder, &["--simulator", "rocm"], &faults, 1)?;
    expect(
        &report,
        &[
            "| Contract | **FAILED**",
            "| Round trip, pinned | **FAILED**",
            "| Offload plan | **FAILED**",
            "| Replay | passed",
            "| PyTorch | skipped",
        ],
    )?;

    let report = run(&folder, &[], &[("PYTHON", "false")], 0)?;
    expect(
        &report,
        &[
            "**No accelerator was used.**",
            "| Round trip, managed | unsupported",
        ],
    )
}

/// Runs the kit's script with only the system's own programs in reach, and returns its report.
fn run(
    folder: &Path,
    arguments: &[&str],
    variables: &[(&str, &str)],
    status: i32,
) -> Result<String> {
    let mut script = Command::new(folder.join(NAME).join("run.sh"));
    script
        .clean_env()
        .env("PATH", "/usr/bin:/bin")
        .envs(variables.iter().copied());
    let ended = script
        .current_dir(folder)
        .arg("--quick")
        .args(arguments)
        .status()?;
    let report = std::fs::read_to_string(folder.join("hostpin-report.md")).context("no report")?;
    ensure!(
        ended.code() == Some(status),
        "the kit ended with {ended}:\n{report}"
    );
    Ok(report)
}

/// The steps and their results, from the report's first table.
fn summary(report: &str) -> Vec<(&str, &str)> {
    let rows = report
        .lines()
        .skip_while(|line| !line.starts_with("|---"))
        .skip(1);
    rows.map_while(|row| {
        row.strip_prefix("| ")?
            .strip_suffix(" |")?
            .split_once(" | ")
    })
    .collect()
}

fn expect(report: &str, texts: &[&str]) -> Result<()> {
    for text in texts {
        ensure!(
            report.contains(text),
            "the report lacks {text:?}:\n{report}"
        );
    }
    Ok(())
}
