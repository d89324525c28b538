//! The command, run as a user runs it.

mod bench;
mod check;
mod doctor;
mod drivers;
mod plan;
mod ps;
mod replay;
mod roundtrip;
mod usage;

use std::process::{Command, Output};

use serde_json::Value;

/// The command, with none of the caller's settings, on the host driver unless told otherwise.
fn hostpin(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hostpin"));
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("HOSTPIN_") || name == "DS_ACCELERATOR" {
            command.env_remove(name);
        }
    }
    command.env("HOSTPIN_DRIVER", "host").args(arguments);
    command
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Runs `command` with `--json`, expects `status`, and gives its report and its standard error.
#[track_caller]
fn report(command: &mut Command, status: i32) -> (Value, String) {
    let output = command.arg("--json").output().expect("run hostpin");
    assert_eq!(output.status.code(), Some(status), "{}", stderr(&output));
    (
        serde_json::from_slice(&output.stdout).expect("one JSON object"),
        stderr(&output),
    )
}
