//! Files as people save them read the same, and bad ones are refused with the place named.

use hostpin_plan::{Error, Graph, Options, Plan, limits, plan};

use crate::{assert_says, checked, data, shapes};

const CLEAN: &str = r#"{"name": "größe 😀",
"buffers": [{"name": "x", "bytes": 8, "kind": "input"},
  {"name": "a", "bytes": 4096, "kind": "intermediate"},
  {"name": "b", "bytes": 16, "kind": "output"}],
"nodes": [{"name": "first", "reads": ["x"], "writes": ["a"]},
  {"name": "second", "reads": ["a"], "writes": ["b"]}]}"#;

fn encodings(text: &str) -> [Vec<u8>; 5] {
    [
        text.as_bytes().to_vec(),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        text.chars()
            .flat_map(|c| u32::from(c).to_le_bytes())
            .collect(),
        text.chars()
            .flat_map(|c| u32::from(c).to_be_bytes())
            .collect(),
    ]
}

#[test]
fn encodings_marks_and_extra_keys_read_the_same() {
    let clean = Graph::from_json(CLEAN.as_bytes()).unwrap();
    for text in [
        CLEAN.to_owned(),
        format!("\u{feff}{CLEAN}"),
        format!("\r\n{}\r\n", CLEAN.replace('\n', "\r\n")),
        CLEAN.replace("{\"name\"", r#"{"extra": [{"]\"": null}, "[[["], "name""#),
        CLEAN.replacen('{', r#"{"format_version": 1, "source": null,"#, 1),
        CLEAN.replace(
            "\"kind\"",
            r#""reuse_key": null, "freed_bytes": null, "kind""#,
        ),
        CLEAN.replace("4096", "4.096e3"),
        CLEAN.replacen('{', r#"{"format_version": 1.0,"#, 1),
    ] {
        for bytes in encodings(&text) {
            assert_eq!(Graph::from_reader(&bytes[..]).unwrap(), clean, "{text}");
        }
    }
}

#[test]
fn a_position_written_as_a_float_reads_if_it_is_whole() {
    let read = |at: &str| {
        let text = CLEAN.replacen('{', &format!("{{\"backward_starts_at\": {at},"), 1);
        Graph::from_json(text.as_bytes()).map(|graph| graph.backward_starts_at)
    };
    assert_eq!([read("1.0"), read("null")], [Ok(Some(1)), Ok(None)]);
    assert_says(read("0.5").unwrap_err(), &["backward_starts_at", "whole"]);
}

#[test]
fn each_fault_is_named_with_its_place() {
    let cases: &[(&str, &str, &[&str])] = &[
        (
            r#"["x"]"#,
            r#"["b"]"#,
            &["cycle", r#""first" needs "second" needs "first""#],
        ),
        (r#"["x"]"#, r#"["a"]"#, &["cycle", "nodes[0]"]),
        (
            r#"["x"]"#,
            r#"[], "after": ["second"]"#,
            &["cycle", "second"],
        ),
        (
            r#"["x"]"#,
            r#"["y"]"#,
            &["nodes[0] \"first\"", "reads unknown buffer \"y\""],
        ),
        (
            r#"["b"]"#,
            r#"["c"]"#,
            &["nodes[1]", "writes unknown buffer \"c\""],
        ),
        (
            r#"["x"]"#,
            r#"[], "after": ["z"]"#,
            &["nodes[0]", "unknown node \"z\""],
        ),
        (
            r#""name": "b""#,
            r#""name": "a""#,
            &["buffers[2] \"a\"", "duplicate", "buffers[1]"],
        ),
        (
            "second",
            "first",
            &["nodes[1] \"first\"", "duplicate", "nodes[0]"],
        ),
        (
            r#"["b"]"#,
            r#"["b", "a"]"#,
            &["buffers[1] \"a\"", "two writers", "first", "second"],
        ),
        (
            r#"["b"]"#,
            r#"["x"]"#,
            &["buffers[0] \"x\"", "is an input", "second"],
        ),
        ("4096", "NaN", &["buffers[1].bytes", "before \"NaN, "]),
        (
            "\"nodes\"",
            "// steps\n\"nodes\"",
            &["line 5", "before \"// steps\""],
        ),
        ("4096", "-1", &["buffers[1] \"a\"", "negative"]),
        ("4096", "1.5", &["buffers[1] \"a\"", "whole number"]),
        ("4096", "\"4 KiB\"", &["buffers[1] \"a\"", "whole number"]),
        (
            "4096",
            "18446744073709551616",
            &["buffers[1] \"a\"", "too large"],
        ),
        (
            "4096",
            "18446744073709551615",
            &["buffers[1] \"a\"", "limit"],
        ),
        ("4096", "1152921504606846960", &["buffers[2] \"b\"", "sum"]),
        ("4096", "1e999", &["buffers[1].bytes", "line 3"]),
        (
            "4096",
            "1, \"freed_bytes\": -2",
            &["buffers[1] \"a\"", "freed_bytes is negative"],
        ),
        (
            "4096",
            "0, \"freed_bytes\": 2",
            &["buffers[1] \"a\"", "container"],
        ),
        (
            "4096",
            "1, \"bytes\": 2",
            &["buffers[1]", "duplicate field"],
        ),
        (
            "\"bytes\": 4096,",
            "",
            &["buffers[1]", "missing field `bytes`"],
        ),
        (
            "output",
            "outptu",
            &["buffers[2].kind", "line 4", "freeable_input"],
        ),
        (r#"["x"]"#, r#"[], "flops": -3"#, &["nodes[0]", "flops"]),
        (
            "\"nodes\"",
            "\"backward_starts_at\": 3, \"nodes\"",
            &["backward_starts_at", "2 nodes"],
        ),
        (
            "\"nodes\"",
            "\"format_version\": 2, \"nodes\"",
            &["format_version is 2"],
        ),
        (
            "\"nodes\"",
            "\"format_version\": 2, \"steps\"",
            &["format_version is 2"],
        ),
        ("]}]}", "]}]} {}", &["trailing", "line 6"]),
    ];
    for (from, to, parts) in cases {
        assert_says(
            Graph::from_json(CLEAN.replace(from, to).as_bytes()).expect_err(to),
            parts,
        );
    }
    assert_says(
        Graph::from_json(b"{\n\"gr\xf6\xdfe\": 1}").unwrap_err(),
        &["UTF-8", "line 2 column 4"],
    );
    assert_says(Graph::from_json(b" \n").unwrap_err(), &["empty"]);
}

#[test]
fn nodes_out_of_order_are_refused_until_sorted() {
    let mut graph = shapes::chain(3);
    graph.nodes.swap(1, 2);
    assert_says(
        plan(&graph, &Options::default()).unwrap_err(),
        &["nodes[1] \"op2\"", "buf1", "comes later"],
    );
    graph.sort_nodes().unwrap();
    assert_eq!(graph, shapes::chain(3));
}

#[test]
fn a_file_cut_anywhere_is_refused_with_a_position() {
    for bytes in encodings(CLEAN) {
        for length in 4..bytes.len() {
            assert_says(
                Graph::from_json(&bytes[..length]).unwrap_err(),
                &["line", "column"],
            );
        }
    }
    assert_says(
        Graph::from_json(&CLEAN.as_bytes()[..100]).unwrap_err(),
        &["cut short", "buffers[1]"],
    );
}

#[test]
fn input_past_a_limit_is_refused() {
    let refused_at = |bytes: &[u8]| match Graph::from_json(bytes) {
        Err(Error::Limit { limit, .. }) => limit,
        other => panic!("{other:?}"),
    };
    let nested = |depth| {
        CLEAN.replacen(
            '{',
            &format!("{{\"x\": {}{},", "[".repeat(depth), "]".repeat(depth)),
            1,
        )
    };
    assert!(Graph::from_json(nested(63).as_bytes()).is_ok());
    assert_eq!(refused_at(nested(64).as_bytes()), limits::NESTING);
    assert_eq!(
        refused_at(CLEAN.replace("first", &"n".repeat(65_537)).as_bytes()),
        limits::NAME_BYTES
    );
    assert_eq!(
        refused_at(&vec![0; limits::FILE_BYTES as usize + 1]),
        limits::FILE_BYTES
    );
    assert_eq!(
        refused_at(&vec![b','; limits::VALUES as usize + 1]),
        limits::VALUES
    );

    let mut graph = Graph::default();
    graph
        .nodes
        .resize(limits::NODES as usize + 1, Default::default());
    assert_says(
        graph.validate().unwrap_err(),
        &["number of nodes", "1000000"],
    );
}

fn mutate(rng: &mut fastrand::Rng, original: &[u8]) -> Vec<u8> {
    const WORDS: &[&str] = &[
        "0",
        "-",
        "9",
        "999999999999",
        "e30",
        "null",
        "\"",
        "[",
        "}",
        ",",
        "\\u0000",
        "\u{feff}",
        "é",
    ];
    let mut bytes = original.to_vec();
    for _ in 0..rng.usize(1..3) {
        let at = rng.usize(..bytes.len());
        let end = (at + rng.usize(..40)).min(bytes.len() - 1);
        match rng.u8(..8) {
            0 => bytes[at] = rng.u8(..),
            1 => drop(bytes.drain(at..end)),
            2 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            3 => drop(bytes.splice(at..at, WORDS[rng.usize(..WORDS.len())].bytes())),
            // Changing a digit keeps the syntax, and so reaches the checks behind the parser.
            _ => {
                if let Some(digit) = bytes[at..].iter_mut().find(|byte| byte.is_ascii_digit()) {
                    *digit = rng.u8(b'0'..=b'9');
                }
            }
        }
    }
    bytes
}

#[test]
fn mutated_graphs_are_planned_or_refused_but_never_panic() {
    let mut rng = fastrand::Rng::with_seed(7);
    let random = |seed| shapes::random(12, seed).to_json().into_bytes();
    let seeds = [
        data("reuse_trap_fwd"),
        random(3),
        random(4),
        random(5),
        encodings(CLEAN)[1].clone(),
    ];
    let (mut planned, mut refused) = (0, 0);
    for round in 0..4000 {
        let Ok(graph) = Graph::from_json(&mutate(&mut rng, &seeds[round % seeds.len()])) else {
            refused += 1;
            continue;
        };
        let options = Options::default().reorder(true).reuse(true);
        let Err(Error::Budget { lowest, .. }) = plan(&graph, &options.clone().budget(0)) else {
            panic!("round {round}: a budget of 0 was not refused");
        };
        let options = options.budget(lowest);
        let plan = plan(&graph, &options).unwrap();
        assert_eq!(plan.peak_bytes, lowest);
        plan.actions(&graph).unwrap();
        plan.summary(&graph, &options).unwrap();
        roxmltree::Document::parse(&plan.svg(&graph, &options).unwrap()).unwrap();
        planned += 1;
    }
    assert!(planned > 100 && refused > 1000, "{planned} {refused}");
}

#[test]
fn mutated_plans_never_panic() {
    let (graph, mut rng) = (shapes::training_step(30, 1), fastrand::Rng::with_seed(8));
    let saved = checked(&graph, &Options::default().reuse(true).budget(300 << 20)).to_json();
    let plans = (0..2000).filter_map(|_| Plan::from_json(&mutate(&mut rng, saved.as_bytes())).ok());
    assert!(plans.filter(|plan| plan.actions(&graph).is_err()).count() > 300);
}
