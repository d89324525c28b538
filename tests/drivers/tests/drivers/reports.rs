//! What a run reports, in each format.

use std::process::Command;

use accelerator_api::Capabilities;
use accelerator_contract::Outcome;
use serde_json::Value;

use crate::{model, outcome, run_model};

#[test]
fn a_failure_states_the_rule_what_was_expected_and_what_happened() {
    let report = run_model("copy-drops-tail", model().filter("copy::round_trip"));
    let text = report.to_string();
    for line in [
        "FAILED       copy::round_trip",
        "rule:     Bytes of any length reach the device",
        "expected: 1 bytes come back as they went",
        "happened: 1 of 1 bytes differ; at offset 0",
        "1 passed, 1 failed, 0 unsupported",
    ] {
        assert!(text.contains(line), "no {line:?} in\n{text}");
    }
    assert!(!report.verified().contains(Capabilities::COPIES));
}

#[test]
fn a_drivers_text_stays_text_in_every_format() {
    let suite = model().filter("register::sizes").filter("memlock");
    let report = run_model("hostile-text", suite);
    let said = "<b a=\"1\">&amp; ]]> ";
    assert!(!report.to_string().contains('\u{1b}'));

    let json: Value = serde_json::from_str(&report.to_json()).unwrap();
    let counts = ["passed", "failed", "unsupported"].map(|key| json[key].as_u64());
    assert_eq!(counts, [Some(1); 3]);
    for text in [&json["device_name"], &json["checks"][1]["output"]] {
        assert_eq!(*text, format!("{said}\u{1b}[2J \u{ffff} caf\u{e9}"));
    }

    let xml = report.to_junit();
    let xml = roxmltree::Document::parse(&xml).unwrap();
    let all = |tag| xml.descendants().filter(move |node| node.has_tag_name(tag));
    assert_eq!(
        ["testcase", "skipped", "b"].map(|tag| all(tag).count()),
        [3, 1, 0]
    );
    let failure = all("failure").next().unwrap();
    assert!(failure.attribute("message").unwrap().contains(said));
    assert!(failure.text().unwrap().contains("caf\u{e9}"));
    assert_eq!(
        failure.parent().unwrap().attribute("name"),
        Some("register::sizes")
    );
}

#[test]
fn what_a_driver_prints_during_a_passing_check_is_shown() {
    let report = run_model("complains", model().filter("register::takes_effect"));
    let text = report.to_string();
    assert!(report.is_success() && !text.contains('\u{1b}'), "{text}");
    assert!(
        text.contains("register::takes_effect\n    output:   <b a="),
        "{text}"
    );
    let xml = report.to_junit();
    let xml = roxmltree::Document::parse(&xml).unwrap();
    let output = xml.descendants().find(|it| it.has_tag_name("system-out"));
    assert!(output.unwrap().text().unwrap().contains("<b a=\"1\">&amp;"));
}

#[test]
fn the_report_says_what_a_forked_child_sees() {
    for (fault, note) in [
        (
            "",
            "in registered memory, a forked child sees the bytes from before the fork",
        ),
        (
            "child-sees-zeros",
            "in registered memory, a forked child sees zeros",
        ),
        (
            "child-loses-pages",
            "in registered memory, a forked child does not have the pages",
        ),
        (
            "child-loses-pages",
            "once it is unregistered, a forked child does not have the pages",
        ),
    ] {
        let report = run_model(fault, model().filter("register::fork"));
        assert!(report.is_success(), "{report}");
        for text in [report.to_string(), report.to_json(), report.to_junit()] {
            assert!(text.contains(note), "{text}");
        }
    }
}

#[test]
fn a_required_capability_fails_the_run_only_if_it_is_unsupported() {
    let suite = model().filter("register::query");
    let report = run_model("locks", suite.clone());
    assert_eq!((report.failed(), report.unsupported()), (0, 1));

    let report = run_model(
        "locks",
        suite.require(Capabilities::QUERY | Capabilities::COPIES),
    );
    assert!(outcome(&report, "require::query").is_failure());
    assert_eq!(*outcome(&report, "require::copies"), Outcome::Passed);
}

#[test]
fn a_driver_that_does_not_load_fails_once_with_the_reason() {
    let report = run_model("absent", model());
    assert_eq!((report.results.len(), report.failed()), (1, 1));
    assert!(report.to_string().contains("no libmodel.so"), "{report}");
}

#[test]
fn a_filter_that_selects_nothing_fails_the_run() {
    assert!(outcome(&run_model("", model().filter("cpoy")), "filter").is_failure());
}

#[test]
fn a_child_that_checks_nothing_is_not_a_pass() {
    for program in ["true", "/no/such/program"] {
        let report = model().run(|_| Command::new(program));
        assert_eq!((report.passed(), report.failed()), (0, 1), "{report}");
    }
}
