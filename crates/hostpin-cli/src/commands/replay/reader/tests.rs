use std::io::{self, Read};

use super::parse;
use crate::commands::replay::trace::Action;

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const ROWS: [&str; 4] = [
    "71,09:30:00.000001,allocate,0x7f10,1000,0\n",
    "72,09:30:00.000002,allocate,0x7f20,200,0\n",
    "72,09:30:00.000003,free,0x7f10,1000,0\n",
    "71,09:30:00.000004,allocate,0x7f10,3000,0x55d0\n",
];
const SIZES: [i64; 4] = [1000, 200, -1000, 3000];

/// The sizes of the rows, negative for a free, and the skipped failures, lines and partial rows.
#[track_caller]
fn read(text: &str) -> (Vec<i64>, [u64; 3]) {
    let trace = parse(text.as_bytes()).unwrap_or_else(|why| panic!("{why}:\n{text}"));
    let sizes = trace.rows.iter().map(|row| match row.action {
        Action::Allocate => row.size as i64,
        Action::Free => -(row.size as i64),
    });
    let skipped = trace.skipped;
    (
        sizes.collect(),
        [skipped.failures, skipped.lines, skipped.partial_rows],
    )
}

#[track_caller]
fn assert_refused(text: &str, cause: &str) {
    let why = parse(text.as_bytes()).expect_err(text);
    assert!(why.contains(cause), "{why}:\n{text}");
}

#[test]
fn each_spelling_of_rmms_log_reads_the_same_in_colour_too() {
    let failures = "7,09:30:01.000000,allocate failure,(nil),9,0\n\
        7,09:30:01.000000,allocate failure,0x0,18446744073709551615,0x0\n";
    let log = format!("{HEADER}{}{failures}", ROWS.concat());
    let each_cell = |change: fn(&str) -> String| {
        let line = |line: &str| line.split(',').map(change).collect::<Vec<_>>().join(",") + "\n";
        log.lines().map(line).collect::<String>()
    };
    let threadless = log
        .split_inclusive('\n')
        .map(|line| line.split_once(',').unwrap().1);
    for text in [
        log.clone(),
        log.replace('.', ":"),
        log.replace(',', ", "),
        each_cell(|cell| format!("\"{cell}\"")),
        each_cell(|cell| format!(" \"{cell}\"")),
        each_cell(|cell| format!("\x1b[01;31m\x1b[K{cell}\x1b[m")),
        threadless.collect(),
    ] {
        assert_eq!(read(&text), (SIZES.to_vec(), [2, 0, 0]), "{text}");
    }
}

#[test]
fn the_log_of_rmms_memory_manager_reads() {
    let row = |(event, address, size)| {
        format!("{event},0,{address},0,{size},0,0,1,0.5,0.5,2.1e-05,/src/join.cu:88\n")
    };
    let rows = [
        ("Alloc", "0x10", 1000),
        ("Alloc", "0", 0),
        ("Alloc", "0", 1_u64 << 50),
        ("Realloc", "0x10", 50),
        ("Realloc", "0x20", 70),
        ("Alloc", "0x10", 5),
        ("Free", "0x20", 0),
        ("Free", "0", 0),
    ];
    let log = format!(
        "Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,\
         Current Allocs,Start,End,Elapsed,Location\n{}",
        rows.map(row).concat()
    );
    let sizes = vec![1000, -1000, 50, 70, -50, 5, -70];
    assert_eq!(read(&format!("{log}Alloc,0,0x30,0,12")), (sizes, [1, 0, 1]));
    assert_refused(&(log + &row(("Alloc", "0x10", 1))), "has not been freed");
}

#[test]
fn a_programs_other_output_is_skipped_and_counted() {
    let output = [
        "[  4242][09:30:00:000123][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----",
        "[  4242][09:30:00:000124][error ] [A][Stream 0x1][Upstream 512B][FAILURE maximum pool size exceeded]",
        "Memory: total, used, free, shared, cache, available",
        "epoch 3, loss 0.25, allocate more workers, 0x7f10",
        "3,0.25,0.91,100,200,7",
        "3,09:30:00.000005,0.25",
        "\"a quote that never closes, 1, 2",
        "  File \"train.py\", line 3, in <module>",
        "{\"step\": 1,\"action\": \"free\",\"size\": 3}",
        "\x1b[32mfree\x1b[0m",
        "# allocate",
    ];
    for line in output {
        let mixed = [HEADER].into_iter().chain(ROWS);
        let mixed: String = mixed.map(|row| format!("{line}\n\n{row}")).collect();
        assert_eq!(read(&(mixed + line)), (SIZES.to_vec(), [0, 6, 0]), "{line}");
    }
    let chatter = output.join("\n") + "\n";
    let late = format!("{}{HEADER}{}{chatter}", chatter.repeat(200), ROWS.concat());
    assert_eq!(read(&late), (SIZES.to_vec(), [0, 201 * 11, 0]));
}

#[test]
fn a_row_is_found_behind_text_that_did_not_end_its_line() {
    for before in [
        "[rank0]: ",
        "\r 40%|██  | 2/5 [00:01<00:02, 1.5it/s, loss=0.3]",
    ] {
        for places in 0..32 {
            let lines = [HEADER].into_iter().chain(ROWS).enumerate();
            let text: String = lines
                .flat_map(|(at, line)| [if places >> at & 1 == 1 { before } else { "" }, line])
                .collect();
            assert_eq!(read(&text), (SIZES.to_vec(), [0; 3]), "{text}");
        }
    }
    assert_refused("Size,Action,Pointer\n1,024,allocate,0x10\n", "line 2: ");
}

#[test]
fn a_cell_may_hold_a_line_break() {
    for column in 0..=3 {
        let line = |mut cells: Vec<&'static str>, note| {
            cells.insert(column, note);
            cells.join(",") + "\n"
        };
        let note = "\"first, of all\n\nthe \"\"big\"\" one\nends\"";
        let text = line(vec!["Size", "Action", "Pointer"], "Note")
            + &line(vec!["8", "allocate", "0x10"], note)
            + &line(vec!["8", "free", "0x10"], note);
        assert_eq!(read(&text).0, [8, -8], "{text}");
    }
}

#[test]
fn a_log_cut_anywhere_in_its_last_row_keeps_the_whole_rows() {
    let whole = format!("{HEADER}{}", ROWS[..3].concat());
    let zeros = "\0".repeat(20_000);
    for end in 1..ROWS[3].len() {
        let cut = &ROWS[3][..end];
        for after in ["", "\n", "Killed\n", "\nAborted (core dumped)\n", &zeros] {
            let (sizes, [_, lines, partial]) = read(&format!("{whole}{cut}{after}"));
            // A row is used only if its size is known to be complete.
            let rows = if cut.contains("3000,") { 4 } else { 3 };
            assert_eq!(sizes, SIZES[..rows], "{cut}{after}");
            let skipped = (4 - rows) as u64 + u64::from(after.contains("Aborted"));
            assert_eq!(lines + partial, skipped, "{cut}{after}");
            assert!(rows == 4 || partial == 1 || !cut.contains("allocate,"));
        }
    }
}

#[test]
fn a_row_that_is_cut_short_above_other_rows_is_an_error() {
    for torn in [
        "71,09:30:00.000001,allo",
        "71,09:30:00.000001,allocate,0x7f10,10",
    ] {
        for between in ["", "\n", "warning: slow\n", "\0\0\0"] {
            if !(torn.ends_with("allo") && between.starts_with('w')) {
                assert_refused(&format!("{HEADER}{torn}{between}{}", ROWS[1]), "line 2: ");
            }
        }
    }
    let rerun = format!("{HEADER}{}7,09:30:00.000002,free,0x7\n{HEADER}", ROWS[0]);
    assert_eq!(
        read(&format!("{rerun}{}", ROWS[1])),
        (vec![1000, 200], [0, 0, 1])
    );
    assert_refused(&(rerun + ROWS[0]), "another run starts on line 4");
}

#[test]
fn a_whole_last_row_with_a_bad_value_is_an_error_even_without_its_line_end() {
    for row in [
        "1,0,allocate,0x9,lots,0",
        "1,0,allocate,,,0",
        "1,0,alocate,0x9,1,0",
    ] {
        assert_refused(&format!("{HEADER}starting\n{row}"), "line 3: ");
    }
}

#[test]
fn an_endless_line_is_refused_after_its_first_mebibyte() {
    for start in ["", HEADER] {
        let mut file = start.as_bytes().chain(io::repeat(b',')).take(50_000_000);
        let why = parse(&mut file).unwrap_err();
        assert!(why.contains("longer than 1 MiB"), "{why}");
        assert!(file.limit() > 48_000_000);
    }
}

const SAMPLE: &str = "A title\nThread,Time,Action,Pointer,Size,Stream\r\n1,0,allocate,0x10,\"1,024\",0\n\
        2,0,allocate,0x20,77.0,0\n\n1,0,allocate failure,(nil),9,0\n2,0,free,0x10,1024,0\n\
        1,0,allocate,0x10,5,0\n1,0,free,0x20,77,0\n";

#[test]
fn a_damaged_trace_is_refused_or_frees_only_what_it_allocated() {
    let mut random = fastrand::Rng::with_seed(5);
    let (mut read, mut refused) = (0, 0);
    for _ in 0..1500 {
        let mut bytes = SAMPLE.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let (at, from) = (
                random.usize(..bytes.len()),
                random.usize(..SAMPLE.len() - 30),
            );
            let put = match random.u8(..4) {
                0 => vec![random.u8(..)],
                1 => random.choice(*b"\",;.\r\n#0").into_iter().collect(),
                2 => SAMPLE.as_bytes()[from..][..random.usize(..30)].to_vec(),
                _ => random
                    .choice([&b"\xff\xfe"[..], b"99999999999999999999", "’".as_bytes()])
                    .unwrap()
                    .to_vec(),
            };
            bytes.splice(at..bytes.len().min(at + random.usize(..3)), put);
        }
        match parse(&bytes[..]) {
            Ok(trace) => {
                let mut slots = vec![None; trace.slots];
                for row in trace.rows {
                    let allocates = row.action == Action::Allocate;
                    let before =
                        std::mem::replace(&mut slots[row.slot], allocates.then_some(row.size));
                    assert_eq!(before, (!allocates).then_some(row.size));
                }
                read += 1;
            }
            Err(why) => {
                assert!(why.starts_with("line ") || why.contains("header"), "{why}");
                refused += 1;
            }
        }
    }
    assert!(
        read > 100 && refused > 100,
        "{read} read, {refused} refused"
    );
}
