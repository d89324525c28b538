//! Starts a driver crate from the templates, and tests the path that an outside vendor takes.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use hostpin_testkit::CommandExt;
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{contract, tools};

/// Each file of a new crate, and its template.
macro_rules! templates {
    ($($file:literal: $template:literal,)*) => {
        &[$(($file, include_str!(concat!("templates/", $template)))),*]
    };
}

const PLAIN: &[(&str, &str)] = templates! {
    "Cargo.toml": "Cargo.toml.in",
    "src/lib.rs": "lib.rs.in",
    "tests/contract.rs": "contract.rs.in",
};

const ON_A_TABLE: &[(&str, &str)] = templates! {
    "Cargo.toml": "Cargo.toml.in",
    "src/lib.rs": "runtime/lib.rs.in",
    "tests/contract.rs": "runtime/contract.rs.in",
    "simulator/Cargo.toml": "runtime/simulator.toml.in",
    "simulator/src/lib.rs": "runtime/simulator.rs.in",
};

const AS_MEMBER: &str = "version.workspace = true
edition.workspace = true
rust-version.workspace = true
license.workspace = true
publish = false

[lints]
workspace = true";

const STANDING_ALONE: &str = "version = \"0.1.0\"
edition = \"2024\"

[workspace]";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The driver's name: lower-case letters, digits and underscores
    name: String,
    /// Make a crate that stands alone in this new folder, instead of accelerators/NAME
    #[arg(long, value_name = "FOLDER")]
    path: Option<PathBuf>,
    /// Start from a table for a runtime shaped like CUDA's, with a simulator of that shape
    #[arg(long)]
    runtime: bool,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let (name, outside) = (&args.name, args.path.as_deref());
    let folder = generate(sh, name, outside, args.runtime)?;
    println!("Created {}. To run the contract on it:", folder.display());
    match outside {
        Some(_) => println!(
            "  cargo test --manifest-path {:?}",
            folder.join("Cargo.toml")
        ),
        None => println!("  cargo test -p accelerator-{name}"),
    }
    println!("docs/writing-a-driver.md has the next steps.");
    Ok(())
}

fn generate(sh: &Shell, name: &str, outside: Option<&Path>, runtime: bool) -> Result<PathBuf> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    ensure!(
        name.starts_with(|c: char| c.is_ascii_lowercase()) && name.chars().all(allowed),
        "{name:?} cannot be part of a symbol: use a lower-case letter, then those, digits or _"
    );
    let crates = tools::root().join("crates");
    ensure!(
        name != "runtime" && !crates.join(format!("accelerator-{name}")).exists(),
        "accelerator-{name} is one of hostpin's own crates: choose another name"
    );
    let folder = match outside {
        Some(folder) => std::path::absolute(folder)?,
        None => tools::root().join("accelerators").join(name),
    };
    ensure!(!folder.exists(), "{} already exists", folder.display());

    let root = tools::root();
    // A JSON string is also a TOML string.
    let at = |package: &str, path: &Path| {
        let path = Value::from(path.to_string_lossy());
        format!("{package} = {{ path = {path} }}")
    };
    let ours = |package: &str, folder: &str| match outside {
        Some(_) => at(package, &root.join(folder)),
        None => format!("{package}.workspace = true"),
    };
    let checkout = outside.map_or(Path::new("../../.."), |_| &root);
    let core = at("simulator-core", &checkout.join("tests/simulators"));
    let mut tests = ours("accelerator-contract", "crates/accelerator-contract");
    let (files, library) = if runtime {
        tests += &format!("\n{name}-simulator = {{ path = \"simulator\" }}");
        (
            ON_A_TABLE,
            ours("accelerator-runtime", "accelerators/runtime"),
        )
    } else {
        (PLAIN, "libc = \"0.2\"".to_owned())
    };
    for (file, template) in files {
        let text = template
            .replace("__name__", name)
            .replace("__NAME__", &name.to_ascii_uppercase())
            .replace("__package__", outside.map_or(AS_MEMBER, |_| STANDING_ALONE))
            .replace(
                "__api__",
                &ours("accelerator-api", "crates/accelerator-api"),
            )
            .replace("__library__", &library)
            .replace("__tests__", &tests)
            .replace("__core__", &core);
        sh.write_file(folder.join(file), text)?;
    }
    Ok(folder)
}

/// The generated drivers and the C one pass the contract, and OpenCL makes a round trip.
pub fn suite(sh: &Shell) -> Result<()> {
    let scratch = sh.create_temp_dir()?;
    let plugins = sh.create_dir(scratch.path().join("plugins"))?;
    build_generated(sh, &scratch.path().join("a vendor's crate"), &plugins)?;
    let minimal = plugins.join("libaccelerator_minimal.so");
    cmd!(
        sh,
        "cc -shared -fPIC -pthread tests/drivers/minimal/minimal.c -o {minimal}"
    )
    .run()?;

    tools::build_workspace(sh)?;
    for driver in ["acme", "minimal"] {
        let check = |required| {
            run_json(hostpin(&plugins).args(["check", "--driver", driver, "--require", required]))
        };
        let (code, report) = check("register")?;
        ensure!(
            code == Some(0) && report["failed"] == 0 && report["passed"].as_u64() > Some(10),
            "{driver} does not pass: {report:#}"
        );
        ensure!(
            report.to_string().contains("no copy was verified"),
            "the report on {driver} does not say that no copy was verified"
        );
        let (passed, unsupported) = (&report["passed"], &report["unsupported"]);
        println!("{driver}: {passed} checks pass, {unsupported} are unsupported");
        let (code, report) = check("copies")?;
        ensure!(
            code == Some(1),
            "{driver} meets --require copies: {report:#}"
        );
    }

    on_a_table(sh, &scratch.path().join("a table"), &plugins)?;

    let opencl = hostpin_testkit::plugin("opencl");
    let mut roundtrip = hostpin(opencl.parent().context("the plugins' folder")?);
    roundtrip.envs(contract::pocl(sh)?);
    let (code, report) =
        run_json(roundtrip.args(["roundtrip", "--size", "8MiB", "--driver", "opencl"]))?;
    ensure!(
        code == Some(0) && report["verified"] == true && report["state"] == "registered",
        "the round trip through OpenCL failed: {report:#}"
    );
    println!("opencl: {} bytes made the round trip", report["bytes"]);
    Ok(())
}

/// Generates `acme` in `folder`, runs its own tests, and puts its plugin in `plugins`.
fn build_generated(sh: &Shell, folder: &Path, plugins: &Path) -> Result<()> {
    for name in ["", "Acme", "a-b", "../acme", "9", "api", "runtime"] {
        ensure!(
            generate(sh, name, Some(folder), false).is_err(),
            "{name:?} was accepted"
        );
    }
    generate(sh, "acme", Some(folder), false)?;
    ensure!(
        generate(sh, "acme", Some(folder), false).is_err(),
        "a crate was overwritten"
    );
    let lines = sh.read_file(folder.join("src/lib.rs"))?.lines().count();
    ensure!(lines < 60, "a registration-only driver takes {lines} lines");
    println!("a registration-only driver takes {lines} lines");
    test_and_build(sh, folder, "", "register")?;
    Ok(sh.copy_file(
        tools::target().join("debug/libaccelerator_acme.so"),
        plugins,
    )?)
}

/// A driver that starts from a table passes its own tests, and makes a round trip on its simulator.
fn on_a_table(sh: &Shell, folder: &Path, plugins: &Path) -> Result<()> {
    generate(sh, "zenith", Some(folder), true)?;
    test_and_build(sh, folder, "simulator::", "register,copies,device-pointers")?;
    let built = tools::target().join("debug");
    sh.copy_file(built.join("libaccelerator_zenith.so"), plugins)?;
    let mut roundtrip = hostpin(plugins);
    roundtrip.env(
        "HOSTPIN_ZENITH_LIBRARY",
        built.join("deps/libzenith_simulator.so"),
    );
    let (code, report) = run_json(roundtrip.args(["roundtrip", "--size", "1MiB"]))?;
    ensure!(
        code == Some(0) && report["driver"] == "zenith" && report["simulated"] == true,
        "the round trip through a generated table failed: {report:#}"
    );
    Ok(())
}

/// Runs the tests that match `filter` in a generated crate, and builds its plugin.
fn test_and_build(sh: &Shell, folder: &Path, filter: &str, required: &str) -> Result<()> {
    // The workspace's versions, profile and target folder spare building the dependencies again.
    sh.copy_file("Cargo.lock", folder)?;
    let target = tools::target();
    let profile = [
        "--config=profile.dev.debug='line-tables-only'",
        "--config=profile.dev.package.'*'.debug=false",
    ];
    let _inside = sh.push_dir(folder);
    cmd!(
        sh,
        "cargo test --test contract --target-dir {target} {profile...} -- {filter}"
    )
    .env("ACCELERATOR_CONTRACT_REQUIRE", required)
    .run()?;
    Ok(cmd!(sh, "cargo build --target-dir {target} {profile...}").run()?)
}

fn hostpin(plugins: &Path) -> Command {
    let mut command = Command::new(tools::target().join("debug/hostpin"));
    command.clean_env().env("HOSTPIN_DRIVER_PATH", plugins);
    command
}

/// The exit status of a `hostpin` command, and what it prints with `--json`.
fn run_json(command: &mut Command) -> Result<(Option<i32>, Value)> {
    let output = command.arg("--json").output()?;
    let report = serde_json::from_slice(&output.stdout).with_context(|| {
        format!(
            "{command:?} printed no JSON: {}",
            String::from_utf8_lossy(&output.stderr)
        )
    })?;
    Ok((output.status.code(), report))
}
