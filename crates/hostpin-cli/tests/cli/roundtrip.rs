//! `hostpin roundtrip`: its inputs, its limits, and that it can fail.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt as _;
use std::process::{Command, Stdio};

use hostpin_testkit::{CommandExt, Vendor, isolated};
use serde_json::Value;

use crate::drivers::on_simulator;
use crate::{hostpin, report, stderr};

const MIB: usize = 1 << 20;

fn roundtrip(arguments: &[&str]) -> Command {
    let mut command = hostpin(&["roundtrip"]);
    command.args(arguments);
    command
}

/// The report of a round trip of `bytes` that verified without a warning.
#[track_caller]
fn quiet(command: &mut Command, bytes: usize) -> Value {
    let (json, errors) = report(command, 0);
    assert_eq!(
        (&json["verified"], &json["bytes"]),
        (&true.into(), &bytes.into()),
        "{json}"
    );
    assert_eq!(errors, "");
    json
}

#[test]
fn a_file_is_pinned_whole_and_every_stage_is_timed() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("my \"weights\" é.bin");
    fs::write(&file, b"0123456".repeat(100_001)).unwrap();
    let json = quiet(roundtrip(&[]).arg(&file), 700_007);
    assert_eq!(
        (&json["driver"], &json["state"]),
        (&"host".into(), &"locked".into())
    );
    assert_eq!(
        (&json["buffer_bytes"], &json["pieces"]),
        (&700_007.into(), &1.into())
    );
    assert_eq!(json["input"], file.to_str().unwrap());
    for stage in ["pin", "read", "upload", "download", "verify"] {
        assert!(
            json[format!("{stage}_seconds")].as_f64() > Some(0.0),
            "{stage}"
        );
    }
}

#[test]
fn with_no_input_it_generates_some_and_says_that_there_is_no_accelerator() {
    let output = roundtrip(&[]).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    let text = String::from_utf8(output.stdout).unwrap();
    for expected in [
        "no accelerator",
        "upload",
        "GB/s",
        "verified  all 67108864 bytes",
    ] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn a_pipe_is_read_to_its_end() {
    for (name, len) in [
        ("-", 0),
        ("-", 1000),
        ("-", 2 * MIB),
        ("/dev/stdin", 5 * MIB + 3),
    ] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        let feeding = std::thread::spawn(move || writer.write_all(&vec![7; len]));
        quiet(
            roundtrip(&[name])
                .env("HOSTPIN_CONF", "budget:4MiB")
                .stdin(reader),
            len,
        );
        feeding.join().unwrap().unwrap();
    }
}

#[test]
fn a_file_that_states_no_length_is_read_all_the_same() {
    quiet(
        &mut roundtrip(&["/proc/version"]),
        fs::read("/proc/version").unwrap().len(),
    );
}

#[test]
fn no_bytes_need_no_driver_call() {
    let empty = tempfile::NamedTempFile::new().unwrap();
    let faults = "fail:register=out_of_memory,fail:device_alloc=out_of_memory,\
                  fail:stream_create=out_of_memory,fail:copy=out_of_memory";
    for input in [&["--size", "0"][..], &[empty.path().to_str().unwrap()]] {
        let mut command = on_simulator(Vendor::Cuda, &["roundtrip", "--pin", "require"]);
        let json = quiet(command.args(input).env("HOSTPIN_SIM", faults), 0);
        assert_eq!(json["reason"], "empty");
    }
}

#[test]
fn a_file_beyond_the_budget_goes_in_pinned_pieces_and_little_memory() {
    // Only in a process of its own is the largest child ours.
    isolated(|| {
        let (file, len) = (tempfile::NamedTempFile::new().unwrap(), 256 * MIB + 1);
        file.as_file().set_len(len as u64).unwrap();
        let mut command = roundtrip(&["--pin", "require"]);
        let json = quiet(
            command.arg(file.path()).env("HOSTPIN_CONF", "budget:4MiB"),
            len,
        );
        assert_eq!(
            (&json["state"], &json["pieces"]),
            (&"locked".into(), &129.into())
        );
        // SAFETY: the struct holds only integers, and the kernel fills it.
        let resident = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
            usage.ru_maxrss as usize * 1024
        };
        assert!((4 * MIB..48 * MIB).contains(&resident), "{resident}");
    });
}

#[test]
fn a_file_larger_than_the_device_passes_through_it() {
    let mut command = on_simulator(Vendor::Cuda, &["roundtrip", "--size", "5MB"]);
    let json = quiet(command.env("HOSTPIN_SIM", "device_memory:2MiB"), 5_000_000);
    assert_eq!(json["pieces"], 1);
}

fn holds_under_memlock(hostpin: impl Fn() -> Command) {
    let run = |arguments: &[&str], status| {
        report(
            hostpin()
                .args(["roundtrip", "--driver", "host"])
                .args(arguments),
            status,
        )
    };
    let (json, errors) = run(&["--size", "12MiB"], 0);
    assert_eq!(
        (&json["verified"], &json["state"]),
        (&true.into(), &"pageable".into())
    );
    assert_eq!(json["reason"], "memlock");
    assert_eq!(errors.lines().count(), 1, "{errors}");
    assert!(
        errors.starts_with("warning: ") && errors.contains("RLIMIT_MEMLOCK"),
        "{errors}"
    );

    let (json, errors) = run(&["--size", "12MiB", "--pin", "require"], 1);
    assert!(
        errors.contains("RLIMIT_MEMLOCK is 8.0 MiB") && errors.contains("ulimit -l"),
        "{errors}"
    );
    assert!(json["error"].is_string());

    let (json, errors) = run(&["--size", "6MiB", "--pin", "require"], 0);
    assert_eq!((&json["state"], &*errors), (&"locked".into(), ""));
}

#[test]
fn the_usual_memlock_limit_draws_one_warning_or_an_error_with_the_cure() {
    holds_under_memlock(|| {
        let mut command = hostpin(&[]);
        command.memlock(8 * MIB);
        command
    });
}

#[test]
fn an_ordinary_user_meets_the_memlock_limit_in_the_same_way() {
    const NOBODY: u32 = 65534;
    // The checkout may be closed to that user. A copy that this process wrote could not be
    // executed while another test's child had the descriptor.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let program = folder.path().join("hostpin");
    let mut install = Command::new("install");
    assert!(
        install
            .arg(env!("CARGO_BIN_EXE_hostpin"))
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    // Whoever cannot change user is an ordinary one already.
    let can_change = Command::new(&program).uid(NOBODY).output().is_ok();
    holds_under_memlock(|| {
        let mut command = Command::new(&program);
        command.clean_env().memlock(8 * MIB);
        if can_change {
            command.uid(NOBODY);
        }
        command
    });
}

#[test]
fn with_no_room_to_pin_at_all_it_still_verifies_and_warns_once() {
    for (memlock, budget, reason) in [
        (0, "budget:auto", "memlock"),
        (8 * MIB, "budget:0", "budget"),
    ] {
        let mut command = roundtrip(&["--size", "1MB"]);
        let (json, errors) = report(command.env("HOSTPIN_CONF", budget).memlock(memlock), 0);
        assert_eq!(
            (&json["verified"], &json["reason"]),
            (&true.into(), &reason.into())
        );
        assert_eq!(errors.lines().count(), 1, "{errors}");
    }
}

#[test]
fn the_option_overrides_the_policy_of_the_environment() {
    let mut command = on_simulator(
        Vendor::Cuda,
        &["roundtrip", "--size", "1MB", "--pin", "never"],
    );
    command
        .env("HOSTPIN_CONF", "pin:require")
        .env("HOSTPIN_SIM", "fail:register=out_of_memory");
    let json = quiet(&mut command, 1_000_000);
    assert_eq!(
        (&json["state"], &json["reason"]),
        (&"pageable".into(), &"policy".into())
    );
}

#[test]
fn unified_memory_verifies_whole_and_in_pieces() {
    for vendor in [Vendor::Cuda, Vendor::Rocm] {
        for (memory, state) in [("host-mapped", "registered"), ("managed", "pageable")] {
            for (budget, pieces) in [("budget:1GiB", 1), ("budget:3MiB", 3)] {
                let mut command =
                    on_simulator(vendor, &["roundtrip", "--size", "3MB", "--memory", memory]);
                let json = quiet(command.env("HOSTPIN_CONF", budget), 3_000_000);
                assert_eq!(
                    (&json["memory"], &json["state"]),
                    (&memory.into(), &state.into())
                );
                assert_eq!(json["pieces"], pieces);
            }
        }
    }
}

#[test]
fn managed_memory_stays_small_whatever_the_input() {
    let arguments = ["roundtrip", "--size", "70MB", "--memory", "managed"];
    let json = quiet(&mut on_simulator(Vendor::Cuda, &arguments), 70_000_000);
    assert_eq!(json["pieces"], 5);
}

#[test]
fn a_driver_without_a_kind_of_memory_refuses_it() {
    for memory in ["host-mapped", "managed"] {
        let (_, errors) = report(&mut roundtrip(&["--size", "1MB", "--memory", memory]), 1);
        assert!(
            errors.contains(&format!("does not support {memory} memory")),
            "{errors}"
        );
    }
}

#[test]
fn a_driver_that_changes_or_drops_bytes_fails_even_on_a_file_of_zeros() {
    let zeros = tempfile::NamedTempFile::new().unwrap();
    zeros.as_file().set_len(100_000).unwrap();
    for fault in ["corrupt_copies", "drop_copies"] {
        for memory in ["pinned", "host-mapped", "managed"] {
            let mut command = on_simulator(Vendor::Rocm, &["roundtrip", "--memory", memory]);
            let (json, errors) = report(command.arg(zeros.path()).env("HOSTPIN_SIM", fault), 1);
            assert_eq!(json["verified"], false, "{fault} {memory}");
            let byte = if fault == "drop_copies" { 0 } else { 99_999 };
            assert!(
                errors.contains(&format!("byte {byte} was 0x00")),
                "{errors}"
            );
        }
    }
}

#[test]
fn a_failing_call_is_an_error_that_leaves_nothing_registered() {
    for call in [
        "register@2",
        "device_alloc",
        "stream_create",
        "copy@1",
        "copy@4",
    ] {
        let mut command = on_simulator(
            Vendor::Cuda,
            &["roundtrip", "--size", "1MB", "--pin", "require"],
        );
        let (_, errors) = report(command.env("HOSTPIN_SIM", format!("fail:{call}=999")), 1);
        // The simulator would add a line for what was left.
        assert_eq!(errors.lines().count(), 1, "{call}: {errors}");
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let unreadable = || File::create("/dev/null").map(Stdio::from).unwrap();
    for (arguments, cause) in [
        (&["no such file"][..], "no such file"),
        (&["/"], "directory"),
        (&["-"], "standard input"),
        (&["--size", "1000TiB"], "more than this machine's memory"),
        (
            &["--size", "18446744073709551615"],
            "more than this machine's memory",
        ),
        (&["--size", "18446744073709551616"], "too large"),
        (&["--size", "lots"], "not a size"),
        (&["--size", "1", "/dev/null"], "cannot be used with"),
        (&["--pin", "maybe"], "require, prefer, never"),
        (
            &[
                "--memory",
                "host-mapped",
                "--pin",
                "never",
                "--driver",
                "cuda",
            ],
            "must be pinned",
        ),
    ] {
        let mut command = roundtrip(arguments);
        let output = command
            .simulator(Vendor::Cuda)
            .stdin(unreadable())
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2), "{arguments:?}");
        assert!(stderr(&output).contains(cause), "{}", stderr(&output));
    }
}
