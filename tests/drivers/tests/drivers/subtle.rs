//! Drivers with bugs that no short fixed script catches, and the random programs that do.

use std::process::Command;
use std::time::Duration;

use accelerator_contract::{CheckResult, Outcome, Report, Suite};

use crate::{child, model, run_model};

const PROGRAMS: &str = "model::programs";

fn programs() -> Suite {
    model().filter(PROGRAMS)
}

fn result(report: &Report) -> &CheckResult {
    assert_eq!(report.results[1].name, PROGRAMS, "{report}");
    &report.results[1]
}

/// The default seed and number of programs find wrong bytes. Shrinking is cut short to save time.
#[track_caller]
fn assert_caught(faults: &str) {
    let mut processes = 0;
    let report = programs().run(|check| {
        processes += 1;
        let mut command = match processes {
            ..=2 => child(check, 0),
            _ => Command::new("true"),
        };
        command.env("FAULT", faults);
        command
    });
    let wrong = |actual: &str| actual.ends_with("is wrong");
    assert!(
        matches!(&result(&report).outcome, Outcome::Failed { actual, .. } if wrong(actual)),
        "{report}"
    );
}

macro_rules! caught {
    ($($test:ident)*) => {$(
        #[test]
        fn $test() {
            assert_caught(&stringify!($test).replace('_', "-"));
        }
    )*};
}

caught! {
    wait_takes_effect_late
    batch_uses_first_token
    small_copies_jump_the_queue
    offset_cut_to_32_bits
    wait_holds_only_copies
    second_wait_replaces_first
    default_stream_ignores_waits
    pending_event_ignores_record
    new_event_fires_with_old_work
    events_share_slots
    events_miss_batches
    second_waiter_returns_early
    synchronize_misses_other_threads
    new_stream_drops_old_work
    full_queue_drops_copies
    failure_drops_queued_work
    opening_again_resets_streams
    pageable_copies_jump_the_queue
    small_uploads_read_at_once
    uploads_share_a_bounce_buffer
    long_copy_drops_last_chunk
    batch_jumps_the_queue
    batch_stops_at_1024
    batch_uses_first_allocation
    batch_joins_host_neighbours
    read_only_sticks
    read_mostly_goes_stale
    prefetch_moves_old_bytes
    wait_consumes_event
    wait_fires_event
    wait_skips_destroyed_streams
    wait_list_holds_eight
    copies_join_across_waits
    copies_join_by_destination
}

#[test]
fn faults_of_order_are_caught_when_streams_run_on_threads() {
    for fault in ["wait-takes-effect-late", "small-copies-jump-the-queue"] {
        assert_caught(&format!("threads,{fault}"));
    }
}

/// The lines of the shrunk program, after the one that names it.
fn listing(report: &Report) -> Vec<&str> {
    let program = result(report).program.as_deref();
    program.expect("a program").lines().skip(1).collect()
}

#[test]
fn a_failure_is_shrunk_and_can_be_run_again_alone() {
    let fault = "small-copies-jump-the-queue";
    let report = run_model(fault, programs().seed(7));
    let (text, lines) = (report.to_string(), listing(&report));
    assert!(
        text.contains("of seed 7, shrunk") && lines.len() <= 16,
        "{text}"
    );
    assert!(lines.iter().any(|line| line.contains("copy(")), "{text}");
    assert!(report.to_json().contains("of seed 7") && report.to_junit().contains("of seed 7"));

    let setting = text.split(' ').find_map(|word| word.split_once("_REPLAY="));
    for (faults, fails) in [(fault, true), ("", false)] {
        let again = programs().run(|check| {
            let mut command = child(check, 0);
            command.env("FAULT", faults);
            command.env("ACCELERATOR_CONTRACT_REPLAY", setting.unwrap().1);
            command
        });
        assert_eq!(result(&again).outcome.is_failure(), fails, "{again}");
    }
}

#[test]
fn a_crash_is_shrunk_too() {
    let report = run_model("crashes", programs());
    assert!(report.to_string().contains("SIGABRT"), "{report}");
    let lines = listing(&report);
    assert!(
        lines.len() <= 2 && lines[lines.len() - 1].contains("is_capturing"),
        "{report}"
    );
}

#[test]
fn a_hang_names_its_program() {
    let report = run_model("hangs", programs().time_limit(Duration::from_secs(3)));
    let text = report.to_string();
    assert!(
        text.contains("it hung") && text.contains("is_capturing("),
        "{text}"
    );
}

#[test]
fn a_seed_and_a_count_decide_the_programs() {
    let summary = |seed| {
        let report = run_model("", programs().seed(seed).programs(3));
        assert!(report.is_success(), "{report}");
        result(&report).notes[0]
            .split_once(" gave ")
            .unwrap()
            .1
            .to_owned()
    };
    assert!(summary(1).starts_with("3 programs"));
    assert_eq!(summary(1), summary(1));
    assert_ne!(summary(1), summary(2));
    assert!(!run_model("", programs().programs(0)).is_success());
}

#[test]
fn running_out_of_events_ends_one_program_and_fails_none() {
    let report = run_model("few-handles", programs().programs(32));
    assert!(report.is_success(), "{report}");
    assert!(result(&report).notes[1].contains("modelEvent"), "{report}");
}
