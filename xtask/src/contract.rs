//! Runs the contract once per accelerator, and keeps `docs/contract.md` true to the results.
//!
//! Each driver is loaded as a plugin, with an ordinary user's 8 MiB of locked memory. Reports go
//! to `target/contract`, as JSON and JUnit XML.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use hostpin_testkit::{CommandExt, SIM_VARIABLE, Vendor};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::tools;

const DOC: &str = "docs/contract.md";
const WORKFLOW: &str = ".github/workflows/ci.yml";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The accelerators to check, such as cuda or supa-legacy [default: all]
    accelerators: Vec<String>,
    /// Rewrite the tables in docs/contract.md from the results
    #[arg(long, conflicts_with = "accelerators")]
    update: bool,
    /// Run only the random programs, once for each seed below N
    #[arg(long, value_name = "N", conflicts_with = "update")]
    seeds: Option<u64>,
}

/// What stands behind a driver while it is checked.
#[derive(Debug, Clone, Copy)]
enum Backing {
    Machine,
    Simulator(Vendor),
    Pocl,
}

#[derive(Debug)]
struct Accelerator {
    name: String,
    driver: String,
    backing: Backing,
}

/// The accelerators that need a stand-in, and every other plugin crate as it is.
fn accelerators(sh: &Shell) -> Result<Vec<Accelerator>> {
    let entry = |name: &str, driver: &str, backing| Accelerator {
        name: name.to_owned(),
        driver: driver.to_owned(),
        backing,
    };
    let mut all = vec![
        entry("host", "host", Backing::Machine),
        entry("cuda", "cuda", Backing::Simulator(Vendor::Cuda)),
        entry("rocm", "rocm", Backing::Simulator(Vendor::Rocm)),
        entry("supa", "supa", Backing::Simulator(Vendor::Supa)),
        entry(
            "supa-legacy",
            "supa",
            Backing::Simulator(Vendor::SupaLegacy),
        ),
        entry("npu", "npu", Backing::Simulator(Vendor::Npu)),
        entry("xpu", "xpu", Backing::Simulator(Vendor::Xpu)),
        entry("musa", "musa", Backing::Simulator(Vendor::Musa)),
        entry("maca", "maca", Backing::Simulator(Vendor::Maca)),
        entry("opencl", "opencl", Backing::Pocl),
    ];
    for folder in sh.read_dir("accelerators")? {
        let manifest = sh.read_file(folder.join("Cargo.toml")).unwrap_or_default();
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        if manifest.contains("\"cdylib\"") && all.iter().all(|known| known.driver != name) {
            all.push(entry(&name, &name, Backing::Machine));
        }
    }
    Ok(all)
}

/// Installs PoCL, and gives the variables that make it the only OpenCL runtime.
pub fn pocl(sh: &Shell) -> Result<[(&'static str, PathBuf); 3]> {
    let prefix = tools::conda(sh, "pocl", &["pocl-cpu"])?;
    Ok([
        ("HOSTPIN_OPENCL_LIBRARY", prefix.join("lib/libOpenCL.so.1")),
        ("OCL_ICD_VENDORS", prefix.join("etc/OpenCL/vendors")),
        ("POCL_CACHE_DIR", prefix.join("cache")),
    ])
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let mut chosen = accelerators(sh)?;
    let known: Vec<_> = chosen.iter().map(|it| it.name.clone()).collect();
    if let Some(name) = args.accelerators.iter().find(|name| !known.contains(name)) {
        bail!(
            "no accelerator is called {name}; there are {}",
            known.join(", ")
        );
    }
    chosen.retain(|it| args.accelerators.is_empty() || args.accelerators.contains(&it.name));

    if let Some(seeds) = args.seeds {
        return run_seeds(sh, &chosen, seeds);
    }
    let checker = checker(sh, "dev")?;
    let (mut reports, mut failures) = (Vec::new(), Vec::new());
    for accelerator in &chosen {
        println!("--- {}", accelerator.name);
        reports.push(check(sh, accelerator, Command::new(&checker), &[])?);
    }
    for (accelerator, report) in chosen.iter().zip(&reports) {
        let [passed, failed, unsupported] =
            ["passed", "failed", "unsupported"].map(|key| &report[key]);
        let name = &accelerator.name;
        println!("{name:<12} {passed} checks pass, {failed} fail, {unsupported} are unsupported");
        failures.extend(broken_rules(name, report));
    }
    ensure!(
        failures.is_empty(),
        "the contract is broken:\n{}",
        failures.join("\n")
    );

    if args.accelerators.is_empty() {
        let old = sh.read_file(DOC)?;
        let new = replace_table(&old, "capabilities", &capability_table(&chosen, &reports))?;
        let new = replace_table(&new, "checks", &check_table(&reports[0]))?;
        if new != old {
            ensure!(
                args.update,
                "{DOC} is stale: run `cargo xtask contract --update`"
            );
            sh.write_file(DOC, new)?;
        }
    }
    Ok(())
}

/// Builds the program that checks a plugin.
fn checker(sh: &Shell, profile: &str) -> Result<PathBuf> {
    cmd!(
        sh,
        "cargo build -p accelerator-contract --example check_plugin --no-default-features --profile {profile}"
    )
    .run()?;
    let folder = profile.replace("dev", "debug");
    Ok(tools::target().join(folder).join("examples/check_plugin"))
}

/// The checks that failed, and those at whose end a simulator reported a broken rule or a leak.
fn broken_rules(name: &str, report: &Value) -> Vec<String> {
    let broken = list(&report["checks"]).iter().filter(|check| {
        check["outcome"] == "failed" || text(&check["output"]).contains(" simulator: ")
    });
    let describe = |check: &Value| {
        let parts = ["name", "actual", "program", "output"].map(|key| text(&check[key]).trim());
        format!("{name}: {}", parts.join(" ").trim())
    };
    broken.map(describe).collect()
}

/// Runs the random programs of each seed. The checker is optimised, because
/// making the programs is otherwise most of the work.
fn run_seeds(sh: &Shell, accelerators: &[Accelerator], seeds: u64) -> Result<()> {
    let checker = checker(sh, "release")?;
    for accelerator in accelerators {
        for seed in 0..seeds {
            let mut command = Command::new(&checker);
            command.env("ACCELERATOR_CONTRACT_SEED", seed.to_string());
            command.stdout(Stdio::null());
            let report = check(sh, accelerator, command, &["model::programs"])?;
            let failures = broken_rules(&accelerator.name, &report).join("\n");
            ensure!(failures.is_empty(), "with seed {seed}, {failures}");
        }
        println!("{:<12} passes on {seeds} seeds", accelerator.name);
    }
    Ok(())
}

fn check(
    sh: &Shell,
    accelerator: &Accelerator,
    mut command: Command,
    filters: &[&str],
) -> Result<Value> {
    let name = &accelerator.name;
    let stem = sh.create_dir(tools::target().join("contract"))?.join(name);
    let json = stem.with_extension("json");
    sh.remove_path(&json)?;

    command
        .arg(hostpin_testkit::plugin(&accelerator.driver))
        .arg(&stem)
        .args(filters);
    command.clean_env().memlock(8 << 20);
    match accelerator.backing {
        Backing::Machine => &mut command,
        Backing::Simulator(vendor) => command
            .simulator(vendor)
            .env(SIM_VARIABLE, "devices:2,report_leaks:1"),
        Backing::Pocl => command.envs(pocl(sh)?),
    };
    let status = command.status()?;
    let report = sh
        .read_file(json)
        .with_context(|| format!("no report on {name} ({status})"))?;
    Ok(serde_json::from_str(&report)?)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn row<T: AsRef<str>>(first: &str, rest: impl IntoIterator<Item = T>) -> String {
    let cells = rest.into_iter().map(|cell| format!(" {} |", cell.as_ref()));
    format!("| {first} |{}\n", cells.collect::<String>())
}

fn capability_table(accelerators: &[Accelerator], reports: &[Value]) -> String {
    let mut capabilities: Vec<_> = reports
        .iter()
        .flat_map(|it| list(&it["verified"]))
        .collect();
    capabilities.sort_by_key(|name| text(name));
    capabilities.dedup();

    let backing = |it: &Accelerator| match it.backing {
        Backing::Machine => "Linux",
        Backing::Simulator(_) => "simulator",
        Backing::Pocl => "PoCL",
    };
    let mut table = row("Capability", accelerators.iter().map(|it| &it.name));
    table += &row("---", accelerators.iter().map(|_| "---"));
    table += &row("*Verified against*", accelerators.iter().map(backing));
    for name in capabilities {
        let cell = |report: &Value| {
            if list(&report["verified"]).contains(name) {
                "yes"
            } else {
                "–"
            }
        };
        table += &row(&format!("`{}`", text(name)), reports.iter().map(cell));
    }
    table
}

fn check_table(report: &Value) -> String {
    let line = |check: &Value| {
        row(
            &format!("`{}`", text(&check["name"])),
            [text(&check["rule"])],
        )
    };
    let rows: String = list(&report["checks"]).iter().map(line).collect();
    row("Check", ["Rule"]) + &row("---", ["---"]) + &rows
}

/// Puts `table` between the document's two comments for `name`.
fn replace_table(document: &str, name: &str, table: &str) -> Result<String> {
    let (begin, end) = (format!("<!-- generated: {name} -->\n"), "<!-- end -->");
    let lost = || format!("{DOC} has lost its comments around the {name}");
    let (before, rest) = document.split_once(&begin).with_context(lost)?;
    let (_, after) = rest.split_once(end).with_context(lost)?;
    Ok(format!("{before}{begin}\n{table}\n{end}{after}"))
}

/// Every accelerator passes, the docs agree, and the workflow is valid and leaves none out.
pub fn suite(sh: &Shell) -> Result<()> {
    run(
        sh,
        &Args {
            accelerators: Vec::new(),
            update: false,
            seeds: None,
        },
    )?;
    absent_library_is_ignored_unless_required(sh)?;

    let names: Vec<_> = accelerators(sh)?.into_iter().map(|it| it.name).collect();
    let matrix = format!("accelerator: [{}]", names.join(", "));
    ensure!(
        sh.read_file(WORKFLOW)?.contains(&matrix),
        "{WORKFLOW} should have the matrix `{matrix}`"
    );
    let actionlint = tools::conda(sh, "actionlint", &["actionlint"])?.join("bin/actionlint");
    Ok(cmd!(sh, "{actionlint} {WORKFLOW}").run()?)
}

/// The one-line test file, with and without its vendor's library.
fn absent_library_is_ignored_unless_required(sh: &Shell) -> Result<()> {
    let installed = pocl(sh)?;
    let absent = [("HOSTPIN_OPENCL_LIBRARY", "/absent/libOpenCL.so".into())];
    for (library, required, test, result) in [
        (&installed[..], "copies", "copy::round_trip", "ok"),
        (&installed, "managed", "require::managed", "FAILED"),
        (&absent, "", "copy::round_trip", "ignored"),
        (&absent, "copies", "driver::loads", "FAILED"),
    ] {
        let output = cmd!(
            sh,
            "cargo test -p accelerator-opencl --test contract -- {test}"
        )
        .envs(library.iter().cloned())
        .env("ACCELERATOR_CONTRACT_REQUIRE", required)
        .ignore_status()
        .output()?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        ensure!(
            stdout.contains(&format!("test {test} ... {result}"))
                && output.status.success() == (result != "FAILED"),
            "{test} should be {result} when {required:?} is required:\n{stdout}{stderr}"
        );
    }
    Ok(())
}
