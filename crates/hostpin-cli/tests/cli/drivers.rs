//! Finding and choosing drivers.
//!
//! The `plugins_only` tests hold in any build. `cargo xtask test no-drivers` runs them on one
//! with no driver compiled in.

use std::fs;
use std::path::Path;
use std::process::Command;

use hostpin_testkit::{CommandExt, Vendor, plugin, simulators_dir, workspace_root};
use serde_json::Value;

use crate::report;

/// The command, with no driver named and no vendor's library in sight.
fn bare(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hostpin"));
    command.clean_env().args(arguments);
    command
}

pub(crate) fn on_simulator(vendor: Vendor, arguments: &[&str]) -> Command {
    let mut command = bare(arguments);
    command
        .simulator(vendor)
        .env("HOSTPIN_DRIVER", vendor.driver());
    command
}

fn small_roundtrip() -> Command {
    bare(&["roundtrip", "--size", "1000003"])
}

/// The report of a verified round trip that wrote nothing else, not even a simulator's leaks.
#[track_caller]
fn verified(command: &mut Command) -> Value {
    let (json, errors) = report(command, 0);
    assert_eq!((&json["verified"], &*errors), (&true.into(), ""), "{json}");
    assert_eq!(json["bytes"], 1_000_003);
    json
}

/// Builds the driver in C as the plugin `name` in `folder`, after `edit` has changed its source.
pub(crate) fn build_minimal(folder: &Path, name: &str, edit: impl FnOnce(String) -> String) {
    let minimal = workspace_root().join("tests/drivers/minimal");
    let source = fs::read_to_string(minimal.join("minimal.c")).unwrap();
    let file = folder.join(format!("{name}.c"));
    fs::write(
        &file,
        edit(source.replace("ENTRY(minimal)", &format!("ENTRY({name})"))),
    )
    .unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-pthread", "-I"])
        .args([minimal, file]);
    cc.arg("-o")
        .arg(folder.join(format!("libaccelerator_{name}.so")));
    assert!(cc.status().unwrap().success());
}

#[test]
fn every_simulator_registers_and_verifies_and_is_called_a_simulator() {
    for vendor in Vendor::ALL.into_iter().chain([Vendor::Npu]) {
        let json = verified(small_roundtrip().simulator(vendor));
        assert_eq!(
            (&json["driver"], &json["state"]),
            (&vendor.driver().into(), &"registered".into())
        );
        assert_eq!(json["simulated"], true, "{vendor:?}");
    }
}

#[test]
fn musa_and_maca_say_why_they_are_absent_and_give_way_to_a_built_in_driver() {
    for vendor in [Vendor::Musa, Vendor::Maca] {
        let (name, folder) = (vendor.driver(), tempfile::tempdir().unwrap());
        let file = plugin(name);
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        let with_plugin = |mut command: Command| {
            command.env("HOSTPIN_DRIVER_PATH", folder.path());
            command
        };

        let mut doctor = with_plugin(bare(&["doctor"]));
        let (found, _) = report(doctor.env(vendor.variable(), "/absent/library.so"), 0);
        let mut drivers = found["drivers"].as_array().unwrap().iter();
        let reason = drivers.find(|it| it["name"] == name).unwrap()["reason"].to_string();
        assert!(
            reason.contains("/absent/library.so: no such file"),
            "{reason}"
        );

        let mut roundtrip = with_plugin(small_roundtrip());
        let json = verified(roundtrip.simulator(vendor));
        assert!(
            json["driver"] == name && json["state"] == "registered",
            "{json}"
        );
        let mut beside = with_plugin(small_roundtrip());
        beside.simulator(vendor).simulator(Vendor::Rocm);
        assert_eq!(verified(&mut beside)["driver"], "rocm");
    }
}

#[test]
fn the_automatic_choice_is_supa_then_cuda_then_rocm_then_host_without_noise() {
    let present = [Vendor::Supa, Vendor::Cuda, Vendor::Rocm];
    for (absent, expected) in ["supa", "cuda", "rocm", "host"].into_iter().enumerate() {
        let mut command = small_roundtrip();
        for &vendor in &present[absent..] {
            command.simulator(vendor);
        }
        assert_eq!(verified(&mut command)["driver"], expected);
    }
}

#[test]
fn the_option_beats_the_variable_which_beats_deepspeeds() {
    let run = |variables: &[(&str, &str)], arguments: &[&str]| {
        let mut command = small_roundtrip();
        command
            .simulator(Vendor::Rocm)
            .env("HOSTPIN_SIM", "devices:2");
        let json = verified(command.envs(variables.iter().copied()).args(arguments));
        format!("{}:{}", json["driver"].as_str().unwrap(), json["device"])
    };
    let both = [("DS_ACCELERATOR", "cpu"), ("HOSTPIN_DRIVER", "ROCm:1")];
    assert_eq!(run(&both[..1], &[]), "host:0");
    assert_eq!(run(&both, &[]), "rocm:1");
    assert_eq!(run(&both, &["--driver", "HOST"]), "host:0");
}

#[test]
fn a_named_driver_never_falls_back_and_says_what_was_tried() {
    for vendor in [Vendor::Cuda, Vendor::Rocm, Vendor::Supa] {
        let mut command = small_roundtrip();
        command
            .args(["--driver", vendor.driver()])
            .env(vendor.variable(), "/nowhere/lib.so");
        let (_, errors) = report(&mut command, 1);
        assert!(
            errors.contains("unavailable") && errors.contains("/nowhere/lib.so"),
            "{errors}"
        );
    }
    let (_, errors) = report(small_roundtrip().args(["--driver", "host:3"]), 1);
    assert!(errors.contains("no device 3"), "{errors}");
}

#[test]
fn a_vendor_library_that_is_present_but_fails_draws_a_warning() {
    for (settings, cause) in [
        ("devices:0", "device"),
        ("version:1", "old"),
        ("fail:init=12345", "12345"),
    ] {
        let mut command = small_roundtrip();
        let (json, errors) = report(
            command.simulator(Vendor::Cuda).env("HOSTPIN_SIM", settings),
            0,
        );
        assert_eq!(json["driver"], "host");
        assert!(
            errors.starts_with("warning: driver cuda") && errors.contains(cause),
            "{errors}"
        );
    }
}

#[test]
fn neither_the_program_nor_a_plugin_links_a_vendors_library() {
    let plugins = ["host", "cuda", "rocm", "supa", "npu", "xpu"].map(plugin);
    for file in plugins
        .into_iter()
        .chain([env!("CARGO_BIN_EXE_hostpin").into()])
    {
        let output = Command::new("ldd").arg(&file).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        let names: Vec<_> = text
            .lines()
            .filter_map(|line| line.split_whitespace().next())
            .collect();
        let system = [
            "linux-vdso",
            "ld-linux",
            "libc.",
            "libm.",
            "libgcc_s.",
            "libdl.",
            "libpthread.",
            "librt.",
        ];
        assert!(names.iter().any(|name| name.contains("libc.")), "{text}");
        assert!(
            names
                .iter()
                .all(|name| system.iter().any(|it| name.contains(it))),
            "{text}"
        );
    }
}

mod plugins_only {
    use super::*;

    fn folder_of(drivers: &[&str]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for file in drivers.iter().map(|name| plugin(name)) {
            std::os::unix::fs::symlink(&file, folder.path().join(file.file_name().unwrap()))
                .unwrap();
        }
        folder
    }

    #[test]
    #[cfg(not(any(
        feature = "host",
        feature = "cuda",
        feature = "rocm",
        feature = "supa",
        feature = "npu",
        feature = "xpu"
    )))]
    fn without_plugins_there_is_no_driver_and_the_error_says_where_they_go() {
        let (_, errors) = report(&mut small_roundtrip(), 1);
        assert!(
            errors.contains("none is compiled in") && errors.contains("HOSTPIN_DRIVER_PATH"),
            "{errors}"
        );
    }

    #[test]
    fn plugins_give_the_same_results_as_built_in_drivers() {
        let folder = folder_of(&["host", "cuda", "rocm", "supa"]);
        let roundtrip = || {
            let mut command = small_roundtrip();
            command.env("HOSTPIN_DRIVER_PATH", folder.path());
            command
        };
        let json = verified(&mut roundtrip());
        assert_eq!(
            (&json["driver"], &json["state"]),
            (&"host".into(), &"locked".into())
        );
        for vendor in Vendor::ALL {
            let json = verified(roundtrip().simulator(vendor));
            assert_eq!(
                (&json["driver"], &json["state"]),
                (&vendor.driver().into(), &"registered".into())
            );
        }
        let mut all = roundtrip();
        for vendor in Vendor::ALL {
            all.env_remove(vendor.variable());
        }
        assert_eq!(
            verified(all.env("LD_LIBRARY_PATH", simulators_dir()))["driver"],
            "supa"
        );
    }

    #[test]
    fn a_bad_plugin_is_named_with_its_fault_and_hides_no_other() {
        let folder = folder_of(&["host"]);
        let file = |name| folder.path().join(format!("libaccelerator_{name}.so"));
        let whole = fs::read(plugin("host")).unwrap();
        fs::write(file("cut"), &whole[..20_000]).unwrap();
        fs::write(file("empty"), "").unwrap();
        fs::write(file("text"), "This is no library. ".repeat(9)).unwrap();
        fs::write(file("renamed"), whole).unwrap();
        build_minimal(folder.path(), "newer", |source| {
            source.replace("ACCELERATOR_ABI_VERSION", "99")
        });

        let mut automatic = small_roundtrip();
        let (json, warnings) = report(automatic.env("HOSTPIN_DRIVER_PATH", folder.path()), 0);
        assert_eq!(
            (&json["driver"], &json["verified"]),
            (&"host".into(), &true.into())
        );
        for (name, fault) in [
            ("cut", "truncated"),
            ("empty", "ELF"),
            ("text", "ELF"),
            ("renamed", "accelerator_renamed_entry"),
            ("newer", "ABI version 99"),
        ] {
            let mut named = small_roundtrip();
            named
                .args(["--driver", name])
                .env("HOSTPIN_DRIVER_PATH", folder.path());
            let (_, errors) = report(&mut named, 1);
            let file = file(name).display().to_string();
            assert!(errors.contains(fault) && errors.contains(&file), "{errors}");
            assert!(warnings.contains(&file), "{warnings}");
        }
    }

    #[test]
    fn the_current_folder_is_not_searched() {
        let folder = tempfile::tempdir().unwrap();
        build_minimal(folder.path(), "here", |source| source);
        let mut command = small_roundtrip();
        command
            .args(["--driver", "here"])
            .current_dir(&folder)
            .env("HOSTPIN_DRIVER_PATH", ":");
        assert!(report(&mut command, 2).1.contains("unknown driver"));
    }
}
