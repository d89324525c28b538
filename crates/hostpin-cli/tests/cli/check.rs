//! `hostpin check`. The contract's own tests show that its checks bite.

use std::fs;

use hostpin_testkit::Vendor;

use crate::drivers::{build_minimal, on_simulator};
use crate::{hostpin, report, stderr};

#[test]
fn the_counts_agree_in_json_and_junit() {
    let xml = tempfile::NamedTempFile::new().unwrap();
    let mut command = hostpin(&["check", "--programs", "1"]);
    command.args(["--require", "register,Copies", "--junit"]);
    let (json, _) = report(command.arg(xml.path()), 0);
    assert!(
        json["passed"].as_u64() > Some(30) && json["unsupported"].as_u64() > Some(0),
        "{json}"
    );
    let counts = format!(
        r#"failures="0" errors="0" skipped="{}""#,
        json["unsupported"]
    );
    assert!(fs::read_to_string(xml).unwrap().contains(&counts));
}

#[test]
fn the_seed_and_the_number_of_programs_can_be_chosen() {
    let arguments = [
        "check",
        "--filter",
        "model",
        "--seed",
        "9",
        "--programs",
        "2",
    ];
    let (json, _) = report(&mut hostpin(&arguments), 0);
    let note = json["notes"][0].as_str().unwrap();
    assert!(note.starts_with("seed 9 gave 2 programs"), "{note}");
}

#[test]
fn a_required_capability_that_is_unsupported_fails_the_run() {
    let mut command = hostpin(&["check", "--filter", "driver::", "--require", "managed"]);
    let (json, _) = report(&mut command, 1);
    assert_eq!(json["failed"], 1);
    assert!(json.to_string().contains("require::managed"));
}

#[test]
fn a_driver_that_corrupts_copies_fails_on_the_device_that_was_named() {
    let mut command = on_simulator(
        Vendor::Cuda,
        &["check", "--filter", "copy::", "--driver", "CUDA:1"],
    );
    let (json, _) = report(command.env("HOSTPIN_SIM", "devices:2,corrupt_copies"), 1);
    assert!(json["failed"].as_u64() > Some(1), "{json}");
    assert!(
        json["device_name"].as_str().unwrap().ends_with("device 1"),
        "{json}"
    );
}

#[test]
fn a_driver_that_crashes_or_hangs_on_opening_fails_a_check_and_not_the_command() {
    for (name, fault) in [("crashing", "abort();"), ("hanging", "for (;;) {}")] {
        let folder = tempfile::tempdir().unwrap();
        build_minimal(folder.path(), name, |source| {
            let function = source.find("open_device(").unwrap();
            let body = function + source[function..].find('{').unwrap() + 1;
            [&source[..body], fault, &source[body..]].concat()
        });
        let mut command = hostpin(&["check", "--time-limit", "1"]);
        command
            .env("HOSTPIN_DRIVER", name)
            .env("HOSTPIN_DRIVER_PATH", folder.path());
        let (json, _) = report(&mut command, 1);
        assert_eq!((&json["passed"], &json["failed"]), (&0.into(), &1.into()));
    }
}

#[test]
fn a_driver_that_only_registers_passes_with_a_caveat_and_cannot_round_trip() {
    let folder = tempfile::tempdir().unwrap();
    build_minimal(folder.path(), "minimal", |source| source);
    let run = |command, status| {
        let mut command = hostpin(&[command, "--driver", "minimal"]);
        report(command.env("HOSTPIN_DRIVER_PATH", folder.path()), status)
    };
    assert!(
        run("check", 0).0["notes"]
            .to_string()
            .contains("no copy was verified")
    );
    assert!(run("roundtrip", 1).1.contains("minimal:0 does not support"));
}

#[test]
fn bad_usage_is_refused_before_any_check_runs() {
    for (arguments, cause) in [
        (["--require", "teleport"], "device-pointers"),
        (["--driver", "acme"], "unknown driver"),
        (["--driver", "host:first"], "names no device"),
        (["--junit", "/nowhere/report.xml"], "cannot create"),
    ] {
        let output = hostpin(&["check"]).args(arguments).output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
        assert!(stderr(&output).contains(cause), "{}", stderr(&output));
    }
}
