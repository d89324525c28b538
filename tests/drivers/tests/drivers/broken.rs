//! Each broken driver is caught by the check meant for it, and for the right reason.

use std::time::Duration;

use accelerator_api::Capabilities;
use accelerator_contract::{Outcome, Report, Suite, checks};

use crate::{model, outcome, run_model};

#[test]
fn every_check_is_passed_by_a_sound_driver() {
    let reports = [run_model("threads", model()), run_quickly("locks")];
    for report in &reports {
        assert!(report.is_success(), "{report}");
    }
    assert_eq!(reports[0].verified(), Capabilities::all());
    for name in checks().map(|check| check.name()) {
        let passed = |report| *outcome(report, name) == Outcome::Passed;
        assert!(reports.iter().any(passed), "{name} never ran");
    }
}

/// Runs all the checks but the two slowest, with one random program of each kind.
fn run_quickly(variant: &str) -> Report {
    let names = checks()
        .map(|check| check.name())
        .filter(|&name| name != "huge::copy" && name != "huge::reuse");
    run_model(variant, names.fold(model().programs(14), Suite::filter))
}

/// The model panics if it is taken past a limit that it states.
#[test]
fn a_devices_limits_are_respected() {
    for variant in [
        "small-limit",
        "few-registrations,no-split",
        "coarse-alignment",
    ] {
        let report = run_quickly(variant);
        assert!(report.is_success(), "{variant}: {report}");
        assert_eq!(report.verified(), Capabilities::all());
    }
}

#[track_caller]
fn assert_caught(faults: &str, check: &str, words: &str) {
    let report = run_model(faults, model().filter(check));
    let Outcome::Failed { expected, actual } = outcome(&report, check) else {
        panic!("{faults} was not caught:\n{report}");
    };
    assert!(format!("{expected}; {actual}").contains(words), "{report}");
}

macro_rules! caught {
    ($($test:ident $(+ $base:literal)?: $check:literal, $words:literal;)*) => {$(
        #[test]
        fn $test() {
            let faults = concat!(stringify!($test) $(, ",", $base)?).replace('_', "-");
            assert_caught(&faults, $check, $words);
        }
    )*};
}

caught! {
    crashes_at_exit: "driver::loads", "while exiting";
    absurd_alignment: "driver::states_its_facts", "it is 48";
    copies_without_events: "driver::claims_are_consistent", "does not claim events";
    register_does_nothing: "register::takes_effect", "is_registered is true";
    register_clears: "register::keeps_contents", "registering leaves the contents alone";
    needs_whole_words: "register::sizes", "1 bytes at";
    needs_alignment: "register::alignments", "the model refuses";
    fails_when_large: "register::large", "67108864 bytes";
    table_fills_up: "register::many_ranges", "the model refuses";
    hides_shared_pages + "locks": "register::neighbours", "it counts 0";
    keeps_old_pages: "register::remapped", "the pages that are mapped now";
    bound_to_thread: "register::any_thread", "modelUnpin";
    read_only_missing: "register::read_only", "the model refuses";
    everything_is_registered: "register::query", "is_registered is false";
    pointer_ignores_offset: "register::device_pointers", "lies that far after";
    allocations_alias: "memory::device", "do not overlap";
    host_alloc_is_pageable: "memory::host", "is_registered is true";
    managed_missing: "memory::managed", "not supported";
    advice_missing: "memory::advice", "not supported";
    prefetch_loses_data: "memory::prefetch", "keeps the contents";
    copy_drops_tail: "copy::round_trip", "come back as they went";
    copy_swaps_direction: "copy::round_trip", "leaves its source alone";
    upload_ignores_offset: "copy::upload_bounds", "the device's bytes";
    download_overruns: "copy::download_bounds", "the host's bytes";
    needs_pinned_memory: "copy::pageable", "modelCopy";
    batch_drops_last: "copy::batch", "5 of 196608 bytes differ";
    stream_reorders: "order::within_a_stream", "sees the upload before it";
    stream_returns_early: "order::stream_not_early", "synchronize_stream returns";
    event_fires_early: "order::query_not_early", "query_event says so";
    event_returns_early: "order::event_not_early", "synchronize_event returns";
    event_keeps_first_record: "order::recorded_again", "recorded again";
    wait_does_nothing: "order::across_streams", "the other stream's upload";
    wait_follows_event: "order::wait_outlives_event", "the other stream's upload";
    repeated_copy_is_skipped: "order::across_streams", "the other stream's upload";
    destroy_drops_work: "order::destroyed_stream", "after destroy_stream";
    no_default_stream: "order::default_stream", "modelSync";
    always_capturing: "order::not_capturing", "is_capturing is true";
    panics: "order::not_capturing", "the model's own panic";
    crashes: "order::not_capturing", "SIGABRT";
    exits: "order::not_capturing", "ended during the check";
    wrong_error_kind: "errors::device_memory", "Other";
    wedged_by_failure: "errors::device_memory", "a valid call succeeds";
    failure_stays_locked + "locks": "errors::inaccessible_page", "stay locked";
    unregister_leaks: "leaks::registrations", "is_registered is false";
    free_leaks: "leaks::device_memory", "resident bytes";
    length_cut_to_32_bits: "huge::copy", "Download of 4301258747 bytes";
    host_offset_cut_to_32_bits: "huge::registration", "an upload reads";
    registered_length_cut_to_32_bits: "huge::registration", "is_registered is true";
    batch_count_cut_to_16_bits: "huge::batch", "each of 66000 entries";
    stream_count_wraps: "huge::reuse", "record 64900 covers";
    record_count_sticks: "huge::reuse", "record 65600 covers";
    own_wait_locks_twice: "model::programs", "locked already";
    stream_leaks_a_thread: "leaks::streams_and_events", "threads and open files";
}

#[test]
fn a_driver_that_cannot_be_asked_is_caught_by_the_kernels_count() {
    assert_caught(
        "locks,register-does-nothing",
        "register::takes_effect",
        "it counts 0",
    );
    assert_caught(
        "locks,unregister-leaks",
        "leaks::registrations",
        "locked bytes",
    );
}

#[test]
fn a_leak_that_the_host_cannot_see_is_caught_when_the_device_fills() {
    assert_caught("free-leaks", "leaks::device_capacity", "freed 32 times");
}

#[test]
fn a_hang_or_a_crash_fails_one_check_and_the_rest_still_run() {
    for (fault, words) in [("hangs", "it hung"), ("crashes", "SIGABRT")] {
        let suite = model().filter("not_capturing").filter("errors::device");
        let report = run_model(fault, suite.time_limit(Duration::from_secs(5)));
        assert_eq!((report.passed(), report.failed()), (2, 1), "{report}");
        assert!(outcome(&report, "order::not_capturing").is_failure());
        assert!(report.to_string().contains(words), "{report}");
    }
}
