//! `hostpin doctor`. The findings themselves are tested with the library.

use hostpin_testkit::{CommandExt, Vendor};

use crate::{hostpin, report, stderr};

#[test]
fn the_report_has_the_fixed_keys() {
    let (found, _) = report(hostpin(&["doctor"]).clean_env().memlock(1 << 20), 0);
    assert_eq!(found["selected"], "host");
    assert_eq!(found["budget_bytes"], 1 << 20);
    let drivers = found["drivers"].as_array().unwrap();
    let names: Vec<_> = drivers.iter().map(|driver| &driver["name"]).collect();
    assert_eq!(names, ["supa", "cuda", "rocm", "npu", "host", "xpu"]);
    for driver in drivers {
        assert_eq!(driver["available"], driver["name"] == "host");
        assert_eq!(driver["source"], "built-in");
        assert!(!driver["reason"].as_str().unwrap().is_empty());
    }
}

#[test]
fn ascend_and_level_zero_are_each_given_their_reason() {
    for (vendor, without_device, working) in [
        (Vendor::Npu, "ACL_ERROR_RT_NO_DEVICE", "selected"),
        (Vendor::Xpu, "no device found", "chosen only by name"),
    ] {
        let reason = |variables: &[(&str, &str)]| {
            let mut command = hostpin(&["doctor"]);
            command
                .clean_env()
                .env_remove("HOSTPIN_DRIVER")
                .simulator(vendor);
            let (found, _) = report(command.envs(variables.iter().copied()), 0);
            let mut drivers = found["drivers"].as_array().unwrap().iter();
            let driver = drivers.find(|it| it["name"] == vendor.driver()).unwrap();
            driver["reason"].as_str().unwrap().to_owned()
        };
        assert_eq!(reason(&[]), working);
        assert!(reason(&[("HOSTPIN_SIM", "devices:0")]).contains(without_device));
        let absent = reason(&[(vendor.variable(), "/absent/library.so")]);
        assert!(
            absent.contains("/absent/library.so: no such file"),
            "{absent}"
        );
    }
}

#[test]
fn a_need_that_does_not_fit_exits_1_after_the_report() {
    let ask = |need| {
        let mut command = hostpin(&["doctor", "--need", need, "--ranks", "2"]);
        command.memlock(1 << 20);
        command
    };
    assert_eq!(report(&mut ask("1MiB"), 0).0["need"]["fits"], true);
    let output = ask("2 MiB").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stdout).contains("ulimit -l 2048"));
    assert!(stderr(&output).contains("2.0 MiB for each of 2 ranks does not fit"));
}

#[test]
fn a_required_driver_decides_the_exit_status() {
    let require = || {
        let mut command = hostpin(&["doctor", "--require", "cuda"]);
        command.env_remove("HOSTPIN_DRIVER");
        command
    };
    let (found, said) = report(require().clean_env(), 1);
    assert_eq!(found["required"]["usable"], false);
    assert!(said.contains("driver cuda is unusable"), "{said}");
    let (found, _) = report(require().clean_env().simulator(Vendor::Cuda), 0);
    assert_eq!(found["selected"], "cuda");
}

#[test]
fn the_driver_flag_selects_the_device_that_is_examined() {
    let examine = |arguments: &[&str], status| {
        let mut command = hostpin(&["doctor"]);
        command.args(arguments).clean_env().simulator(Vendor::Cuda);
        command.env("HOSTPIN_DRIVER", "host");
        report(command.env("HOSTPIN_SIM", "devices:2"), status).0
    };
    let second = "cuda:feed:3c:00.0";
    let found = examine(&["--driver", second, "--require", second], 0);
    assert_eq!(found["device"], "cuda:1");
    assert_eq!(found["trial"]["state"], "registered");
    let found = examine(&["--driver", "rocm", "--require", "cuda:feed:3d:00.0"], 1);
    assert!(found["selected"].is_null());
    assert!(found["selected_reason"].as_str().unwrap().contains("rocm"));
    assert_eq!(found["required"]["usable"], false);
}

#[test]
fn a_broken_choice_of_driver_is_reported_not_fatal() {
    let mut command = hostpin(&["doctor"]);
    let (found, _) = report(command.clean_env().env("HOSTPIN_DRIVER", "rocm"), 0);
    assert!(found["selected"].is_null());
    assert!(found["selected_reason"].as_str().unwrap().contains("rocm"));
}

#[test]
fn bad_arguments_and_settings_exit_2() {
    for arguments in [
        ["--need", "lots"],
        ["--ranks", "0"],
        ["--require", "cuda:x"],
        ["--driver", "cuda:x"],
    ] {
        let output = hostpin(&["doctor"]).args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{arguments:?}");
    }
    let (_, said) = report(hostpin(&["doctor"]).env("HOSTPIN_CONF", "bugdet:1"), 2);
    assert!(said.contains("bugdet"), "{said}");
}
