//! Runs the library's tests under a checker of memory.
//!
//! valgrind takes the ordinary test binary. AddressSanitizer needs a nightly toolchain and a build
//! of its own.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use xshell::{Shell, cmd};

use crate::tools::{self, Unavailable};

/// Between them they reach every kind of memory and copy, in few processes: each costs valgrind
/// seconds to start.
const QUICK: &[&str] = &[
    "storms::nothing_is_corrupted_or_lost::on_host",
    "storms::nothing_is_corrupted_or_lost::on_rocm",
    "memory::unified::no_slice_exists_while_a_device_may_write",
    "memory::regions::a_region_lends_slices_only",
    "transfer::futures::a_future_is_woken_with_the_error",
    "transfer::ownership::a_callers_device_memory",
];

const THOROUGH: &[&str] = &[
    "memory::",
    "transfer::",
    "storms::nothing",
    "storms::losing",
];

/// These need the kernel itself: a system call filter, its limits, or a call that valgrind lacks.
const NEEDS_THE_KERNEL: &[&str] = &[
    "a_full_dev_shm",
    "a_container_that_forbids",
    "a_read_only_file",
    "absurd_sizes",
    "reading_a_file_that_was_shortened",
    // AddressSanitizer makes the C library's `mlock` do nothing.
    "a_driver_that_takes_only_whole_pages",
    "memory_that_others_have_locked",
    "someone_elses_registration",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Checker {
    /// valgrind's memcheck
    Valgrind,
    /// AddressSanitizer, through the nightly toolchain
    Address,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The checker
    #[arg(long, value_enum, default_value = "valgrind")]
    with: Checker,
    /// Run the tests whose names contain any of these, in place of the usual set
    tests: Vec<String>,
}

pub fn suite(sh: &Shell) -> Result<()> {
    let _short = sh.push_env("STORM_OPERATIONS", "600");
    check(sh, Checker::Valgrind, QUICK)
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    let named: Vec<_> = args.tests.iter().map(String::as_str).collect();
    let tests = if named.is_empty() { THOROUGH } else { &named };
    check(sh, args.with, tests)
}

fn check(sh: &Shell, checker: Checker, tests: &[&str]) -> Result<()> {
    // The tests would otherwise build these themselves, under the checker.
    hostpin_testkit::simulators_dir();
    hostpin_testkit::plugin("host");
    let binary = build(sh, checker)?;
    let command = match checker {
        Checker::Valgrind => {
            let valgrind = tools::program(sh, "valgrind")?;
            let ignored = tools::root().join("xtask/valgrind.supp");
            cmd!(
                sh,
                "{valgrind} -q --error-exitcode=99 --suppressions={ignored}"
            )
            .args(["--trace-children=yes", "--trace-children-skip=*cc,*cargo"])
            .args(["--fair-sched=yes", "--read-inline-info=no"])
            .arg(binary)
        }
        // Tests exit without unwinding, and their own checks of leaks are stricter.
        Checker::Address => cmd!(sh, "{binary}").env("ASAN_OPTIONS", "detect_leaks=0"),
    };
    let skips = NEEDS_THE_KERNEL.iter().flat_map(|test| ["--skip", test]);
    let report = command.args(tests).args(skips).ignore_status().output()?;
    let text = String::from_utf8_lossy(&report.stdout);
    print!("{text}{}", String::from_utf8_lossy(&report.stderr));
    ensure!(report.status.success(), "{checker:?} found a fault");
    let ran = |name: &&&str| (text.lines()).any(|line| line.contains(**name));
    match tests.iter().find(|name| !ran(name)) {
        Some(name) => bail!("no test's name contains {name}"),
        None => Ok(()),
    }
}

/// Builds the library's test binary, and gives its path.
fn build(sh: &Shell, checker: Checker) -> Result<PathBuf> {
    let cargo = match checker {
        // With the whole workspace's features, the `rust` suite has built it already.
        Checker::Valgrind => cmd!(sh, "cargo test --workspace"),
        Checker::Address => instrumented(sh)?,
    };
    let cargo = cargo.args(["--test", "library", "--no-run", "--locked"]);
    let messages = cargo
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    test_binary(&messages, "library").context("Cargo built no test binary")
}

/// The program called `name` that Cargo's JSON `messages` report.
pub fn test_binary(messages: &str, name: &str) -> Option<PathBuf> {
    messages.lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let path = message["executable"].as_str()?;
        (message["target"]["name"] == name).then(|| path.into())
    })
}

fn instrumented(sh: &Shell) -> Result<xshell::Cmd<'_>> {
    let host = cmd!(sh, "rustup run nightly rustc --print host-tuple").read();
    let host = host.map_err(|why| Unavailable(format!("no nightly toolchain: {why}")))?;
    let folder = tools::target().join("sanitize/address");
    let cargo = cmd!(
        sh,
        "rustup run nightly cargo test -p hostpin --target {host}"
    );
    let cargo = cargo.arg("--target-dir").arg(folder);
    Ok(cargo.env("RUSTFLAGS", "-Zsanitizer=address"))
}
