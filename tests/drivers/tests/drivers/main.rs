//! Tests of the contract suite itself, and of the plugin ABI as C sees it.

mod broken;
mod header;
mod minimal;
mod reports;
mod subtle;

use std::process::Command;

use accelerator_contract::{Outcome, Report, Suite};
use hostpin_testkit::CommandExt;

/// The child for one check, with no more than an ordinary user's allowance of locked memory.
fn child(check: &str, device: u32) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_run-check"));
    command.args([check, &device.to_string()]).memlock(8 << 20);
    command
}

/// Runs `suite` on the model driver with `faults`.
fn run_model(faults: &str, suite: Suite) -> Report {
    suite.run(|check| {
        let mut command = child(check, 0);
        command.env("FAULT", faults);
        command
    })
}

fn model() -> Suite {
    Suite::new("model", 0)
}

#[track_caller]
fn outcome<'a>(report: &'a Report, check: &str) -> &'a Outcome {
    let result = report.results.iter().find(|result| result.name == check);
    &result
        .unwrap_or_else(|| panic!("no {check} in\n{report}"))
        .outcome
}

/// Runs the C compiler with warnings as errors.
#[track_caller]
fn cc(arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<(), String> {
    let mut command = Command::new(std::env::var_os("CC").unwrap_or("cc".into()));
    command.args(["-std=c11", "-Wall", "-Wpedantic", "-Werror"]);
    let output = arguments(&mut command)
        .output()
        .expect("run the C compiler");
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    output.status.success().then_some(()).ok_or(errors)
}
