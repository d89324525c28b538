//! `hostpin replay`, and the recording of a trace.

use std::fs;
use std::path::Path;
use std::process::Command;

use hostpin_testkit::{CommandExt, Isolated, Vendor};
use serde_json::Value;

use crate::{hostpin, report, stderr};

const CLEAN: &str = "Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.000000,allocate,0x100,1200128,0x0
2,00:00:00.000001,allocate,0xa00,4000,0x0
2,00:00:00.000002,free,0x100,1200128,0x0
1,00:00:00.000003,allocate,0x100,600000,0x0
1,00:00:00.000004,free,0xa00,4000,0x0
";

/// Replays a file that holds `text`, with whatever `adjust` adds.
#[track_caller]
fn replay(
    text: impl AsRef<[u8]>,
    status: i32,
    adjust: impl FnOnce(&mut Command) -> &mut Command,
) -> (Value, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    report(adjust(hostpin(&["replay"]).arg(file.path())), status)
}

#[track_caller]
fn figures(text: impl AsRef<[u8]>) -> Value {
    let (mut report, _) = replay(text, 0, |command| command);
    report["register_seconds"].take();
    report["skipped_lines"].take();
    report
}

#[test]
fn a_trace_is_reported_beside_powers_of_two() {
    let report = figures(CLEAN);
    assert_eq!(report["peak_live_bytes"], 1_204_128);
    assert_eq!(report["power_of_two_bytes"], (2 << 20) + 4096 + (1 << 20));
    let held = 1_200_128_usize.next_multiple_of(hostpin_testkit::page_size()) + (256 << 10);
    assert_eq!(report["peak_held_bytes"], held);
    assert_eq!(report["registered_bytes"], held);
    assert_eq!(report["register_calls"], 2);
    assert_eq!(report["state"], "locked");
}

#[test]
fn a_trace_runs_on_a_vendors_driver() {
    let (report, _) = replay(CLEAN, 0, |command| {
        command.simulator(Vendor::Rocm).args(["--driver", "rocm"])
    });
    assert!(
        report["state"] == "registered" && report["simulated"] == true,
        "{report}"
    );
}

#[test]
fn a_trace_saved_by_a_spreadsheet_replays_the_same() {
    let cells = |line: &'static str| line.split(',');
    let reordered = CLEAN
        .lines()
        .map(|line| cells(line).rev().collect::<Vec<_>>().join(";") + "\r\n;;;;;\r\n\r\n");
    let all_at_once = format!(
        "\u{feff}Pinned, \"night\" run;;;;;\r\n{}",
        reordered.collect::<String>().to_uppercase()
    );
    let wide: Vec<_> = format!("\u{feff}{}", CLEAN.replace(',', "\t"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let saved = [
        all_at_once,
        format!("\u{feff}{CLEAN}"),
        format!("sep=,\n{}", CLEAN.replace(',', " , ").replace('\n', ",,\r")),
        CLEAN
            .replace("1200128", "\"1,200,128\"")
            .replace("600000", "600000.00"),
        CLEAN
            .replace(',', ";")
            .replace("1200128", "1.200.128")
            .replace(";4000", ";4\u{a0}000,0"),
    ];
    let clean = figures(CLEAN);
    assert_eq!(figures(wide), clean);
    let big_endian = format!("\u{feff}{CLEAN}");
    let big_endian = big_endian.encode_utf16().flat_map(u16::to_be_bytes);
    assert_eq!(figures(big_endian.collect::<Vec<_>>()), clean);
    let latin = format!("Größe\n{}", CLEAN.replace(",4000", ",4\u{a0}000\u{a0}"));
    assert_eq!(
        figures(latin.chars().map(|c| c as u8).collect::<Vec<_>>()),
        clean
    );
    for text in saved {
        assert_eq!(figures(&text), clean, "{text}");
    }
}

#[test]
fn rmms_failures_and_empty_allocations_are_skipped() {
    let rows = "7,10:00:01:000002,allocate failure,(nil),99000000000000,0\n\
        7,10:00:01:000003,allocate,0x0,0,0\n7,10:00:01:000003,allocate,(nil),0,0\n7,10:00:01:000004,free,0x0,0,0\n";
    let report = figures(format!("{CLEAN}{rows}"));
    assert!(
        report["skipped_failures"] == 1 && report["allocations"] == 3,
        "{report}"
    );
}

#[test]
fn a_crashed_programs_output_replays_and_says_what_was_skipped() {
    let output = CLEAN.replace("0x0\n2,", "0x0\nstep 1, loss 0.5\n2,");
    let output = format!("starting\n{output}1,00:00:00.000005,allocate,0x200,70Killed\n");
    let (report, warning) = replay(&output, 0, |command| command);
    assert!(
        report["skipped_lines"] == 3 && report["skipped_partial_rows"] == 1,
        "{report}"
    );
    assert!(warning.contains("line 10: "), "{warning}");
    assert_eq!(report["peak_live_bytes"], 1_204_128);
    assert_eq!(report["allocations"], 3);
}

/// A trace whose small and large blocks come and go, some in sizes that repeat.
fn churn(seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut text, mut live) = ("Action,Pointer,Size\n".to_owned(), Vec::new());
    for pointer in 1..400 {
        let size = match random.u8(..4) {
            0 => random.usize(..70_000),
            1 => 1 << random.u32(6..19),
            _ => random.usize(60_000..60_000 + pointer * 1000),
        };
        text += &format!("allocate,{pointer:#x},{size}\n");
        live.push(pointer);
        while live.len() > random.usize(..24) {
            let freed = live.swap_remove(random.usize(..live.len()));
            text += &format!("free,{freed:#x},\n");
        }
    }
    text
}

#[test]
fn a_dry_run_gives_the_figures_of_a_real_one() {
    let settings = ["", "", "reserve:1MiB", "max_cached:200KiB"];
    for (seed, settings) in (0..).zip(settings) {
        let [real, dry] = [&[][..], &["--dry-run"]].map(|flags| {
            let (report, _) = replay(churn(seed), 0, |command| {
                command.args(flags).env("HOSTPIN_CONF", settings)
            });
            report
        });
        for key in [
            "allocations",
            "pageable_allocations",
            "peak_live_bytes",
            "peak_held_bytes",
            "power_of_two_bytes",
            "registered_bytes",
            "register_calls",
        ] {
            assert_eq!(dry[key].as_u64().unwrap(), real[key], "{key}, {settings}");
        }
        assert!(real["state"] == "locked" && dry["state"].is_null(), "{dry}");
    }
    let [real, dry] = [&[][..], &["--dry-run"]].map(|flags| {
        let (_, error) = replay(churn(9), 1, |command| {
            (command.args(flags)).env("HOSTPIN_CONF", "budget:2MiB,pin:require")
        });
        error.split_once(": line ").unwrap().1.to_owned()
    });
    assert!(dry.starts_with(real.trim_end()), "{dry}{real}");
}

#[test]
fn a_dry_run_needs_neither_memory_nor_leave_to_lock_it() {
    let rows = (1..=500).map(|pointer| format!("allocate,{pointer:#x},{}\n", 1 << 30));
    let trace = format!("Action,Pointer,Size\n{}", rows.collect::<String>());
    let (report, warning) = replay(&trace, 0, |command| command.arg("--dry-run").memlock(0));
    assert_eq!(report["peak_live_bytes"], 500_u64 << 30);
    assert!(report["peak_held_bytes"].as_u64() >= Some(500 << 30));
    assert_eq!(warning, "");
    // Going on with pageable blocks would take real memory.
    let (_, error) = replay(&trace, 1, |command| {
        command
            .arg("--dry-run")
            .env("HOSTPIN_CONF", "budget:100GiB,pin:prefer")
    });
    assert!(
        error.contains("line 102: ") && error.contains("budget"),
        "{error}"
    );
}

#[test]
fn a_broken_row_is_an_error_with_its_line_number() {
    let rows = [
        ("1,0,allocate,0x9,lots,0", "\"lots\" is not a whole number"),
        ("1,0,allocate,0x9,-5,0", "not a whole number"),
        ("1,0,allocate,0x9,3.15E+06,0", "written in full"),
        ("1,0,allocate,0x9,1099511627777,0", "limit of 1 TiB"),
        ("1,0,allocate,0x9,1,024,0", "this row has 7"),
        ("1,0,allocate,0x9,10\n1,0,free,0x9,10,0", "this row has 5"),
        (
            "1,0,allocate,0x9,1,\"0\n1,0,free,0x9,1,0",
            "quote is not closed",
        ),
        ("1,0,allocate,here,1,0", "not an address"),
        ("1,0,realloc,0x9,1,0", "\"realloc\""),
        ("1,0,allocate,0x100,1,0", "allocated on line 6"),
        ("1,0,free,0xa00,4000,0", "is not allocated"),
        ("1,0,free,0x100,5,0", "line 6 allocated 600000"),
    ];
    for ((row, cause), ending) in rows
        .into_iter()
        .zip(["\n", "\r\n", "\r"].into_iter().cycle())
    {
        let (_, error) = replay(
            format!("Title\n{CLEAN}\n\n{row}\n").replace('\n', ending),
            2,
            |command| command,
        );
        assert!(
            error.contains("line 10: ") && error.contains(cause),
            "{row}: {error}"
        );
    }
}

#[test]
fn what_is_no_trace_or_is_too_large_is_refused() {
    let (_, error) = replay(CLEAN.replace("Size", "Bytes"), 2, |command| command);
    assert!(error.contains("missing: size)"), "{error}");
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(513 << 20).unwrap();
    let files = [
        (sparse.path(), "512 MiB"),
        (Path::new("/dev/zero"), "no header"),
        (Path::new("absent.csv"), "absent.csv"),
    ];
    for (path, cause) in files {
        let (_, error) = report(hostpin(&["replay"]).arg(path), 2);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_replay_that_could_not_pin_says_so() {
    let (report, warning) = replay(CLEAN, 0, |command| command.memlock(1 << 20));
    assert!(
        report["state"] == "pageable" && report["pageable_allocations"] == 1,
        "{report}"
    );
    assert!(warning.contains("RLIMIT_MEMLOCK"), "{warning}");
    assert!(report["peak_held_bytes"].as_u64() >= report["peak_live_bytes"].as_u64());
    let (_, error) = replay(CLEAN, 1, |command| {
        command.memlock(1 << 20).env("HOSTPIN_CONF", "pin:require")
    });
    assert!(error.contains("line 2: cannot pin"), "{error}");
}

#[test]
fn the_picture_shows_the_peaks_and_keeps_the_files_name_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let (trace, svg) = (
        folder.path().join("<a>&b.csv"),
        folder.path().join("out.svg"),
    );
    fs::write(&trace, CLEAN).unwrap();
    let draw = |to: &Path| {
        hostpin(&["replay", "--svg"])
            .arg(to)
            .arg(&trace)
            .output()
            .unwrap()
    };
    assert!(
        String::from_utf8(draw(&svg).stdout)
            .unwrap()
            .contains("2.62 × peak live")
    );
    let picture = fs::read_to_string(&svg).unwrap();
    for words in [
        "&lt;a&gt;&amp;b.csv",
        "live, peak 1.1 MiB",
        "held, peak 1.4 MiB",
        "two, peak 3.0 MiB",
    ] {
        assert!(picture.contains(words), "{words}: {picture}");
    }
    assert!(stderr(&draw(&trace)).contains("would overwrite the trace"));
    assert_eq!(fs::read_to_string(&trace).unwrap(), CLEAN);
}

#[test]
fn a_recorded_process_replays_with_its_own_figures() {
    let folder = tempfile::tempdir().unwrap();
    let setting = |name: &Path| format!("trace:\"{}\"", folder.path().join(name).display());
    Isolated::new()
        .env("HOSTPIN_CONF", setting("run-%p.csv".as_ref()))
        .run(|| {
            let gpu = hostpin::Accelerator::open("host").unwrap();
            for _ in 0..3 {
                drop(gpu.alloc::<u8>(100).unwrap());
            }
            let fenced = gpu.alloc::<u8>(500_000).unwrap();
            fenced.keep_until(|| true);
            std::mem::forget(gpu.alloc::<u32>(1000).unwrap());
            std::thread::spawn(|| drop(fenced)).join().unwrap();
        });
    let trace = fs::read_dir(&folder)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let pid = trace
        .file_stem()
        .unwrap()
        .to_str()
        .unwrap()
        .strip_prefix("run-")
        .unwrap();
    assert!(pid.parse::<u32>().is_ok(), "{pid}");
    // The setting is still in force, and must not erase the trace.
    let (report, _) = report(
        hostpin(&["replay"])
            .arg(&trace)
            .env("HOSTPIN_CONF", setting(&trace)),
        0,
    );
    assert!(
        report["allocations"] == 5 && report["peak_live_bytes"] == 504_000,
        "{report}"
    );
    assert_eq!(fs::read_to_string(&trace).unwrap().lines().count(), 10);
}
