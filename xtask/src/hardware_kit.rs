//! Packs the hardware kit, and tests it as its user would: unpacked elsewhere, with no Rust.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostpin_testkit::{CommandExt, Vendor};
use xshell::{Shell, cmd};

use crate::{portable, python, tools};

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
    let build = cmd!(
        sh,
        "cargo build --release --locked -p hostpin-cli -p hostpin-py -p hostpin-probe --bins"
    );
    portable::linking(sh, build)?.run()?;

    let scratch = sh.create_temp_dir()?;
    let kit = sh.create_dir(scratch.path().join(NAME))?;
    let bin = sh.create_dir(kit.join("bin"))?;
    pack_binary(sh, "hostpin", &bin)?;
    pack_binary(sh, "hostpin-probe", &bin)?;
    pack_drivers(sh, &kit)?;
    sh.write_file(kit.join("contract-groups"), contract_groups())?;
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

/// The crate of the vendor's driver, if that is not built in.
fn plugin(vendor: Vendor) -> Option<String> {
    (vendor.is_plugin()).then(|| format!("accelerator-{}", vendor.driver()))
}

fn pack_binary(sh: &Shell, name: &str, to: &Path) -> Result<()> {
    let built = tools::target().join("release").join(name);
    portable::check(sh, &built)?;
    Ok(sh.copy_file(built, to)?)
}

/// Every simulator and plugin, and the list from which the script learns of them.
fn pack_drivers(sh: &Shell, kit: &Path) -> Result<()> {
    let mut build = cmd!(sh, "cargo build --release --locked");
    for vendor in Vendor::EVERY {
        build = build.args(["-p", vendor.package()]);
        build = build.args(plugin(vendor).map(|name| format!("-p{name}")));
    }
    portable::linking(sh, build)?.run()?;

    let simulators = sh.create_dir(kit.join("simulators"))?;
    let plugins = sh.create_dir(kit.join("plugins"))?;
    let library = |package: &str| format!("lib{}.so", package.replace('-', "_"));
    let mut list = String::new();
    for vendor in Vendor::EVERY {
        let (driver, variable, file) = (vendor.driver(), vendor.variable(), vendor.soname());
        writeln!(list, "{driver} {variable} {file}")?;
        pack_binary(sh, &library(vendor.package()), &simulators.join(file))?;
        if let Some(package) = plugin(vendor) {
            pack_binary(sh, &library(&package), &plugins)?;
        }
    }
    Ok(sh.write_file(simulators.join("list"), list)?)
}

/// A filter for each group of the contract's checks, which the script runs one by one.
fn contract_groups() -> String {
    let names = accelerator_contract::checks().map(|check| check.name());
    let mut groups: Vec<_> = names.filter_map(|name| name.split("::").next()).collect();
    groups.dedup();
    groups.join(":: ") + "::\n"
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
    // Asking for more than a little managed memory is one of the simulator's violations.
    ensure!(
        !report.contains("violation:"),
        "a step broke a rule of the simulator's:\n{report}"
    );
    expect(
        &report,
        &[
            "**This ran on a simulator**",
            "the vendor's allocation",
            "the device gets the new bytes",
            "Different: 0.",
        ],
    )?;

    a_failure_stops_no_later_step(&folder)?;
    a_hang_costs_only_its_own_step(&folder)?;
    every_driver_is_named_as_a_simulator(&folder)?;

    let arguments = ["--steps", "roundtrip,probe"];
    expect(
        &run(&folder, &arguments, &[], 0)?,
        &[
            "**No accelerator was used.**",
            "| Round trip, managed | unsupported",
            "| Vendor behaviour | skipped",
        ],
    )
}

fn a_failure_stops_no_later_step(folder: &Path) -> Result<()> {
    let faults = [("PYTHON", "false"), ("HOSTPIN_SIM", "corrupt_copies")];
    let steps = "roundtrip,contract,plan,replay,pytorch";
    let arguments = ["--simulator", "rocm", "--steps", steps];
    expect(
        &run(folder, &arguments, &faults, 1)?,
        &[
            "| Contract | **FAILED**",
            "| Round trip, pinned | **FAILED**",
            "| Offload plan | **FAILED**",
            "| Replay | passed",
            "| PyTorch | skipped",
        ],
    )
}

/// The probe hangs in its batch, after the cases about forks.
fn a_hang_costs_only_its_own_step(folder: &Path) -> Result<()> {
    let hang = [("HOSTPIN_SIM", "block:copy_batch")];
    let arguments = "--simulator cuda --steps probe,doctor --time-limit 16";
    let report = run(folder, &Vec::from_iter(arguments.split(' ')), &hang, 1)?;
    let expected = [
        ("Vendor behaviour", "**STOPPED** before its end"),
        ("Doctor", "passed"),
    ];
    ensure!(summary(&report) == expected, "other results:\n{report}");
    expect(&report, &["| `fork-rewrite` |"])
}

fn every_driver_is_named_as_a_simulator(folder: &Path) -> Result<()> {
    for driver in Vendor::EVERY.map(Vendor::driver) {
        let report = run(
            folder,
            &["--simulator", driver, "--steps", "doctor"],
            &[],
            0,
        )?;
        expect(&report, &[&format!("on a simulator** of `{driver}`")])?;
    }
    Ok(())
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
        let mut cells = row.strip_prefix("| ")?.split(" | ");
        cells.next().zip(cells.next())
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
