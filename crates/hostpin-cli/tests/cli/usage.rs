//! What all commands share: help, exit statuses and settings.

use std::fs::File;

use crate::{hostpin, report, stderr};

const COMMANDS: [&str; 8] = [
    "run",
    "roundtrip",
    "doctor",
    "check",
    "replay",
    "plan",
    "bench",
    "completions",
];

fn stdout_of(arguments: &[&str]) -> String {
    let output = hostpin(arguments).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_help_and_the_manual_name_every_command_and_its_options() {
    let (help, manual) = (
        stdout_of(&["--help"]),
        include_str!("../../../../docs/cli.md"),
    );
    for command in COMMANDS {
        assert!(
            help.contains(command) && manual.contains(&format!("hostpin {command}")),
            "{command}"
        );
    }
    for command in ["run", "roundtrip", "check", "bench"] {
        let help = stdout_of(&[command, "-h"]);
        for option in help
            .split_whitespace()
            .filter(|word| word.starts_with("--"))
        {
            assert!(manual.contains(option), "{command} {option}");
        }
    }
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish"] {
        let script = stdout_of(&["completions", shell]);
        assert!(
            script.contains("roundtrip") && script.contains("host-mapped"),
            "{shell}"
        );
    }
}

#[test]
fn bad_usage_exits_with_2() {
    for arguments in [
        &[][..],
        &["frobnicate"],
        &["roundtrip", "--frobnicate"],
        &["completions", "cmd"],
    ] {
        let output = hostpin(arguments).output().unwrap();
        assert_eq!(
            (output.status.code(), output.stdout.len()),
            (Some(2), 0),
            "{arguments:?}"
        );
    }
}

#[test]
fn an_unknown_setting_or_driver_is_bad_input_and_still_one_json_object() {
    for command in ["roundtrip", "check", "bench"] {
        for (variable, value, cause) in [
            ("HOSTPIN_CONF", "bugdet:1GiB", "bugdet"),
            ("HOSTPIN_CONF", "threads:many", "many"),
            ("HOSTPIN_DRIVER", "acme", "unknown driver"),
        ] {
            let (json, errors) = report(hostpin(&[command]).env(variable, value), 2);
            assert!(
                errors.contains(cause) && json["error"].as_str().unwrap().contains(cause),
                "{errors}"
            );
        }
    }
}

#[test]
fn a_reader_that_has_gone_is_no_failure_but_a_full_disk_is() {
    let roundtrip = || hostpin(&["roundtrip", "--size", "1"]);
    let output = roundtrip()
        .stdout(std::io::pipe().unwrap().1)
        .output()
        .unwrap();
    assert_eq!((output.status.code(), &*stderr(&output)), (Some(0), ""));
    let output = roundtrip()
        .stdout(File::create("/dev/full").unwrap())
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(stderr(&output).contains("cannot write the report"));
}
