//! `hostpin bench` runs its arms and tells the truth about them. No test here judges a speed.

use hostpin_testkit::{CommandExt, Vendor};
use serde_json::Value;

use crate::drivers::on_simulator;
use crate::{hostpin, report, stderr};

const SMALL: [&str; 5] = ["bench", "--repeats", "1", "--size", "1MiB"];

fn list(value: &Value) -> &[Value] {
    value.as_array().expect("a list")
}

fn arms(result: &Value) -> impl Iterator<Item = &Value> {
    list(&result["tables"])
        .iter()
        .flat_map(|table| list(&table["arms"]))
}

#[test]
fn every_arm_runs_on_a_simulator_and_leaves_nothing_behind() {
    for vendor in [Vendor::Cuda, Vendor::Rocm] {
        let mut command = on_simulator(vendor, &SMALL);
        let (json, errors) = report(command.args(["--backing", "anonymous,memfd,shared"]), 0);
        assert_eq!(errors, "");
        assert!(json["caveat"].as_str().unwrap().contains("simulator"));
        assert_eq!(list(&json["results"]).len(), 8);
        for result in list(&json["results"]) {
            assert!(arms(result).count() >= 2, "{result}");
            assert!(
                arms(result)
                    .all(|arm| arm["seconds"].as_f64() > Some(0.0) && arm["ratio"].is_f64()),
                "{result}"
            );
        }
    }
}

#[test]
fn no_size_makes_it_ask_for_much_managed_memory() {
    let arguments = ["bench", "unified", "--repeats", "1", "--size", "1GiB"];
    let mut command = on_simulator(Vendor::Cuda, &arguments);
    let (json, errors) = report(command.env("HOSTPIN_CONF", "budget:1GiB"), 0);
    assert_eq!(errors, "", "the simulator counts a violation past 64 MiB");
    let result = &json["results"][0];
    assert_eq!(result["bytes"], 16 << 20);
    assert!(result["note"].as_str().unwrap().contains("managed memory"));
}

#[test]
fn time_in_the_driver_is_on_every_arms_clock() {
    let mut command = on_simulator(Vendor::Cuda, &SMALL);
    let (json, _) = report(
        command.arg("pin").env("HOSTPIN_SIM", "delay:register=10ms"),
        0,
    );
    let pin = &json["results"][0];
    let names: Vec<_> = arms(pin).map(|arm| arm["name"].as_str().unwrap()).collect();
    assert_eq!(
        names,
        ["hostpin", "DeepSpeed's recipe", "PyTorch's recipe", "floor"].repeat(2)
    );
    assert!(
        arms(pin).all(|arm| arm["seconds"].as_f64() >= Some(0.01)),
        "{pin}"
    );
    let ours = |key: &str| pin["tables"][0]["arms"][0][key].as_f64().unwrap();
    assert!(
        ours("driver_share") <= 1.0 && ours("driver_share") * ours("seconds") >= 0.01,
        "{pin}"
    );
}

#[test]
fn it_shrinks_to_the_limit_that_binds_and_says_so() {
    for (budget, limit) in [
        ("budget:auto", "RLIMIT_MEMLOCK is 8.0 MiB"),
        ("budget:4MiB", "the budget is 4.0 MiB"),
    ] {
        let mut command = hostpin(&["bench", "--repeats", "1", "--size", "12MiB"]);
        let (json, errors) = report(command.memlock(8 << 20).env("HOSTPIN_CONF", budget), 0);
        assert_eq!(errors, "");
        for result in list(&json["results"])
            .iter()
            .filter(|it| it["group"] != "staging")
        {
            assert!(result["note"].as_str().unwrap().contains(limit), "{result}");
            let measured = arms(result).any(|arm| arm["seconds"].is_f64());
            assert_eq!(measured, result["group"] != "unified", "{result}");
        }
    }
}

#[test]
fn the_text_says_that_there_is_no_accelerator_and_what_was_skipped() {
    let output = hostpin(&SMALL)
        .args(["unified", "staging"])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    for expected in [
        "there is no accelerator",
        "skipped: host:0 does not support",
        "memcpy",
    ] {
        assert!(text.contains(expected), "{text}{}", stderr(&output));
    }
}

#[test]
fn a_failing_driver_fails_the_run_after_the_other_groups() {
    let mut command = on_simulator(Vendor::Cuda, &SMALL);
    let (json, _) = report(
        command
            .args(["bandwidth", "pin"])
            .env("HOSTPIN_SIM", "fail:copy=999"),
        1,
    );
    assert!(
        arms(&json["results"][0]).all(|arm| arm["failed"].is_string()),
        "{json}"
    );
    assert!(
        arms(&json["results"][1]).all(|arm| arm["seconds"].is_f64()),
        "{json}"
    );
}
