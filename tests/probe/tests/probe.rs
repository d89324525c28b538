//! The probe, with a simulator standing where the vendor's library would.

use std::process::{Command, Output};

use hostpin_testkit::{CommandExt, SIM_VARIABLE, Vendor, simulators_dir};
use serde_json::Value;

fn probe() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hostpin-probe"));
    command.clean_env().memlock(8 << 20);
    command
}

fn observe(vendor: Vendor, settings: &str, arguments: &[&str]) -> String {
    let mut command = probe();
    command.simulator(vendor).env(SIM_VARIABLE, settings);
    command.arg("--simulators").arg(simulators_dir());
    let output = command.args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn json(vendor: Vendor, settings: &str, arguments: &[&str]) -> Value {
    serde_json::from_str(&observe(
        vendor,
        settings,
        &[arguments, &["--json"]].concat(),
    ))
    .unwrap()
}

fn names(report: &Value, wanted: impl Fn(&Value) -> bool) -> Vec<&str> {
    let cases = report["cases"].as_array().unwrap().iter();
    cases
        .filter(|case| wanted(case))
        .map(|case| case["name"].as_str().unwrap())
        .collect()
}

fn with_outcome<'a>(report: &'a Value, outcome: &str) -> Vec<&'a str> {
    names(report, |case| case["observed"]["outcome"] == outcome)
}

/// Also checks that the cases tell vendors apart, or agreeing would prove nothing.
fn agrees_with_itself(vendor: Vendor, expected: &[(&str, &[&str])]) {
    // Managed memory can hang a GPU, so a case that asked for any would hang here, and differ.
    let report = json(vendor, "block:managed_alloc", &[]);
    assert_eq!(report["differences"], 0, "{report:#}");
    assert_eq!(report["driver"], vendor.driver());
    assert_eq!(report["simulator"], vendor.soname());
    assert_eq!(report["is_simulator"], true);
    for (outcome, cases) in expected {
        assert_eq!(
            with_outcome(&report, outcome),
            *cases,
            "{outcome}: {report:#}"
        );
    }
}

#[test]
fn the_cuda_simulator_does_not_differ_from_itself() {
    agrees_with_itself(
        Vendor::Cuda,
        &[
            ("not observed", &["select-device", "last-error"]),
            ("waits", &[]),
            ("every byte arrives", &["batch"]),
            ("the child reads the parent's bytes", &["fork-read"]),
            ("accepted; the pages are copied", &["private-file"]),
            ("not counted", &["accounting"]),
            ("sleeps", &["event-wait"]),
            ("spins", &["stream-wait"]),
            ("answers", &["query-while-waiting"]),
            (
                "refused: forbidden during graph capture; the capture survives",
                &["capture-default-stream"],
            ),
            ("refused: already registered", &["overlap"]),
            ("the host's address", &["device-pointer"]),
            (
                "accepted; the capture survives",
                &[
                    "capture-relaxed",
                    "capture-earlier-event",
                    "capture-driver-query",
                ],
            ),
            ("refused: unavailable", &["fork"]),
            ("refused: shutting down", &["exit"]),
        ],
    );
}

#[test]
fn the_hip_simulator_does_not_differ_from_itself() {
    let spoiled = "refused: forbidden during graph capture; the capture is spoiled";
    agrees_with_itself(
        Vendor::Rocm,
        &[
            (
                "not observed",
                &["batch", "read-only-flag", "select-device"],
            ),
            ("aborts", &["unregister-interior"]),
            (
                "waits",
                &[
                    "unregister-waits",
                    "free-host-waits",
                    "free-device-waits",
                    "destroy-stream-waits",
                ],
            ),
            ("spins", &["event-wait", "stream-wait"]),
            ("blocks", &["query-while-waiting"]),
            (
                "accepted; the capture survives",
                &["capture-relaxed", "capture-driver-query"],
            ),
            ("accepted; one unregistering removes it", &["repeat"]),
            (
                spoiled,
                &[
                    "capture-register",
                    "capture-unregister",
                    "capture-earlier-event",
                ],
            ),
            ("the success replaces it", &["last-error"]),
        ],
    );
}

#[test]
fn neither_supa_simulator_differs_from_itself() {
    let stays: (&str, &[&str]) = ("the failure stays", &["last-error"]);
    agrees_with_itself(
        Vendor::Supa,
        &[
            stays,
            ("waits", &[]),
            ("makes a context", &["select-device"]),
        ],
    );
    agrees_with_itself(Vendor::SupaLegacy, &[stays, ("does not wait", &[])]);
}

#[test]
fn exactly_the_cases_in_which_a_library_behaves_differently_are_flagged() {
    let settings = "attribute:same_address=0,max_registration:1MiB,abort_after_fork";
    let only = ["--only", "overlap,memlock,device-pointer,zero-size,fork"];
    let report = json(Vendor::Cuda, settings, &only);
    let flagged = names(&report, |case| case["differs"] == true);
    assert_eq!(flagged, ["memlock", "device-pointer", "fork"]);
    assert_eq!([&report["differences"], &report["same"]], [3, 2]);

    let table = observe(Vendor::Cuda, settings, &only);
    assert!(
        table.contains("| another address | the host's address | **differs** |"),
        "{table}"
    );
    assert_eq!(table.matches("**differs**").count(), 3, "{table}");
    assert!(table.contains("No hardware was observed"), "{table}");
}

#[test]
fn a_device_that_is_left_on_the_old_pages_by_a_fork_is_caught() {
    let only = ["--only", "fork-rewrite,fork-rewrite-shared"];
    let report = json(Vendor::Cuda, "stale_after_fork", &only);
    let stale = with_outcome(&report, "the device gets stale bytes");
    assert_eq!(stale, ["fork-rewrite"]);
    assert_eq!([&report["differences"], &report["same"]], [1, 1]);
}

#[test]
fn the_simulator_plays_the_version_of_hip_that_is_observed() {
    let report = json(Vendor::Rocm, "version:70000000", &["--only", "last-error"]);
    assert_eq!(with_outcome(&report, "the failure stays"), ["last-error"]);
    assert_eq!(report["differences"], 0);
}

#[test]
fn a_hang_is_an_answer_and_the_next_case_still_runs() {
    let arguments = [
        "--only",
        "unregister-unknown,copy-across",
        "--time-limit",
        "5",
    ];
    let report = json(Vendor::Cuda, "block:unregister", &arguments);
    assert_eq!(with_outcome(&report, "hangs"), ["unregister-unknown"]);
    assert_eq!([&report["differences"], &report["same"]], [1, 1]);
}

#[test]
fn a_case_that_cannot_be_set_up_is_not_counted_as_agreement() {
    let report = json(
        Vendor::Cuda,
        "fail:host_alloc=out_of_memory",
        &["--only", "unregister-allocation"],
    );
    assert_eq!([&report["not_observed"], &report["same"]], [1, 0]);
}

#[test]
fn a_missing_library_device_or_simulator_is_an_error_with_the_reason() {
    let refusal = |command: &mut Command, reason: &str| {
        let Output {
            status,
            stdout,
            stderr,
        } = command.output().unwrap();
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(
            status.code() == Some(1) && stdout.is_empty() && stderr.contains(reason),
            "{status}: {stderr}"
        );
    };
    let empty = tempfile::tempdir().unwrap();
    let on_cuda = || {
        let mut command = probe();
        command
            .simulator(Vendor::Cuda)
            .arg("--simulators")
            .arg(empty.path());
        command
    };
    refusal(on_cuda().args(["--driver", "ROCm"]), "rocm: turned off");
    refusal(on_cuda().args(["--device", "3"]), "there is no device 3");
    refusal(&mut on_cuda(), "libcuda.so.1: no such file");
}
