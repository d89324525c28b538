//! `hostpin ps`: the node's ledger, as a table or as Prometheus's metrics.

use std::cmp::Reverse;
use std::fmt::Write;

use hostpin::{NodeStats, ProcessStats, format_size};

use crate::failure::{Failure, Result};
use crate::output::Output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Write metrics in the text format that node_exporter's textfile collector reads
    #[arg(long)]
    prometheus: bool,
}

pub(crate) fn run(args: Args, output: &Output) -> Result<()> {
    if args.prometheus && output.is_json() {
        return Err(Failure::input(
            "--prometheus and --json cannot be used together",
        ));
    }
    let node = hostpin::node_stats()?;
    if let Some(problem) = &node.ledger_problem {
        log::warn!("cannot read the node's ledger: {problem}");
    }
    output.report(
        &node,
        if args.prometheus {
            metrics(&node)
        } else {
            table(&node)
        },
    )
}

fn table(node: &NodeStats) -> String {
    let mut rows =
        vec![["PID", "DRIVER", "PINNED", "PAGEABLE", "TAGS", "COMMAND"].map(String::from)];
    rows.extend(node.processes.iter().map(row));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let [pids, drivers, pins, pages, tags] =
        [0, 1, 2, 3, 4].map(|column| width(column).unwrap_or(0));
    let mut text = String::new();
    for [pid, driver, pinned, pageable, tag, command] in &rows {
        let _ = writeln!(
            text,
            "{pid:>pids$}  {driver:drivers$}  {pinned:>pins$}  {pageable:>pages$}  {tag:tags$}  {command}"
        );
    }
    let (pinned, pageable) = (
        format_size(node.pinned_bytes),
        format_size(node.pageable_bytes),
    );
    let _ = write!(text, "\nNode:  {pinned} pinned, {pageable} pageable");
    if node.promised_bytes > 0 {
        let _ = write!(
            text,
            ", {} being faulted in",
            format_size(node.promised_bytes)
        );
    }
    text.extend(
        node.available_bytes
            .map(|it| format!(", {} available", format_size(it))),
    );
    match node.limit_bytes.zip(node.limit_source.as_deref()) {
        Some((bytes, source)) => {
            text + &format!("\nLimit: {} ({})", format_size(bytes), printable(source))
        }
        None => text + "\nLimit: none could be read",
    }
}

fn row(process: &ProcessStats) -> [String; 6] {
    const MOST_TAGS: usize = 3;
    let mut tags = Vec::from_iter(&process.tags);
    tags.sort_by_key(|(_, bytes)| Reverse(**bytes));
    let named =
        (tags.iter().take(MOST_TAGS)).map(|(tag, bytes)| format!("{tag} {}", format_size(**bytes)));
    let more = (tags.len() > MOST_TAGS).then(|| format!("{} more", tags.len() - MOST_TAGS));
    [
        process.pid.to_string(),
        process.drivers.join(","),
        format_size(process.pinned_bytes),
        format_size(process.pageable_bytes),
        Vec::from_iter(named.chain(more)).join(", "),
        process.command.clone(),
    ]
    .map(|cell| {
        if cell.is_empty() {
            "-".into()
        } else {
            printable(&cell)
        }
    })
}

/// Another process's text must not move the cursor, or start a row.
pub(super) fn printable(text: &str) -> String {
    let shown = |c: char| {
        if c.is_control() {
            c.escape_default().to_string()
        } else {
            c.into()
        }
    };
    text.chars().map(shown).collect()
}

/// A label's value. The format escapes three characters, and takes all others as they are.
fn quoted(text: &str) -> String {
    let text = text.replace('\\', "\\\\").replace('"', "\\\"");
    format!("\"{}\"", text.replace('\n', "\\n"))
}

fn metrics(node: &NodeStats) -> String {
    let mut text = String::new();
    let mut gauge = |name: &str, help: &str, samples: Vec<(String, u64)>| {
        let _ = writeln!(
            text,
            "# HELP hostpin_{name} {help}\n# TYPE hostpin_{name} gauge"
        );
        for (labels, value) in samples {
            let _ = writeln!(text, "hostpin_{name}{labels} {value}");
        }
    };
    for (name, help, value) in [
        (
            "ledger_up",
            "Whether the ledger could be read.",
            Some(node.ledger_problem.is_none().into()),
        ),
        (
            "node_pinned_bytes",
            "Pinned, with shared memory counted once.",
            Some(node.pinned_bytes),
        ),
        (
            "node_pageable_bytes",
            "Held and not pinned.",
            Some(node.pageable_bytes),
        ),
        (
            "node_promised_bytes",
            "Being faulted in.",
            Some(node.promised_bytes),
        ),
        (
            "node_limit_bytes",
            "What the node may pin.",
            node.limit_bytes,
        ),
        (
            "node_available_bytes",
            "Memory that could still be had.",
            node.available_bytes,
        ),
    ] {
        gauge(
            name,
            help,
            Vec::from_iter(value.map(|value| (String::new(), value))),
        );
    }
    // Two containers can have the same pid, and the collector refuses a file that repeats a series.
    let who = |it: &ProcessStats| format!("pid=\"{}\",slot=\"{}\"", it.pid, it.slot);
    let each = |bytes: fn(&ProcessStats) -> u64| {
        Vec::from_iter(node.processes.iter().map(|it| {
            let (command, driver) = (quoted(&it.command), quoted(&it.drivers.join(",")));
            (
                format!("{{{},command={command},driver={driver}}}", who(it)),
                bytes(it),
            )
        }))
    };
    gauge(
        "process_pinned_bytes",
        "Pinned by one process.",
        each(|it| it.pinned_bytes),
    );
    gauge(
        "process_pageable_bytes",
        "Held by one process and not pinned.",
        each(|it| it.pageable_bytes),
    );
    let tags = node.processes.iter().flat_map(|it| {
        (it.tags.iter())
            .map(move |(tag, bytes)| (format!("{{{},tag={}}}", who(it), quoted(tag)), *bytes))
    });
    gauge(
        "process_tag_bytes",
        "In use under one tag of one process.",
        tags.collect(),
    );
    text
}
