//! The peaks of the processes below `hostpin run --summary`.
//!
//! A Python process reports its exact peaks as it exits, and its warnings as they come. Readings of
//! the node's ledger cover the others: those that are killed, and programs in other languages.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::{fmt, fs, iter, process};

use hostpin::format_size;
use serde::Deserialize;

use crate::commands::ps::printable;

#[derive(Debug, Default)]
pub(super) struct Summary(BTreeMap<u32, Peaks>);

/// What is known of one process. It is also one line of a report, which `_summary.py` writes.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Peaks {
    command: String,
    pinned: u64,
    pageable: u64,
    tags: BTreeMap<String, u64>,
    /// The pageable bytes for each reason.
    reasons: BTreeMap<String, u64>,
    warnings: Vec<String>,
}

impl Summary {
    pub(super) fn read_ledger(&mut self) {
        let processes = hostpin::node_stats().map_or(Vec::new(), |node| node.processes);
        for it in processes.into_iter().filter(|it| is_below_us(it.pid)) {
            self.0.entry(it.pid).or_default().raise_to(Peaks {
                command: it.command,
                pinned: it.pinned_bytes,
                pageable: it.pageable_bytes,
                tags: it.tags,
                ..Peaks::default()
            });
        }
    }

    pub(super) fn read_reports(&mut self, folder: &Path) {
        for file in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(pid) = file.file_name().to_string_lossy().parse() else {
                continue;
            };
            let text = fs::read_to_string(file.path()).unwrap_or_default();
            // A process may have been killed in the middle of a line.
            for peaks in text.lines().flat_map(serde_json::from_str) {
                self.0.entry(pid).or_default().raise_to(peaks);
            }
        }
    }
}

fn is_below_us(pid: u32) -> bool {
    let parent = |pid: &u32| {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let line = status.lines().find_map(|it| it.strip_prefix("PPid:"))?;
        line.trim().parse().ok()
    };
    iter::successors(parent(&pid), parent).any(|pid| pid == process::id())
}

impl Peaks {
    fn raise_to(&mut self, other: Self) {
        self.command = other.command;
        self.pinned = self.pinned.max(other.pinned);
        self.pageable = self.pageable.max(other.pageable);
        for (ours, theirs) in [
            (&mut self.tags, other.tags),
            (&mut self.reasons, other.reasons),
        ] {
            for (name, bytes) in theirs.into_iter().filter(|(_, bytes)| *bytes > 0) {
                let peak = ours.entry(name).or_default();
                *peak = bytes.max(*peak);
            }
        }
        self.warnings.extend(other.warnings);
    }

    fn lines(&self) -> Vec<String> {
        let list = |peaks: &BTreeMap<String, u64>| {
            let mut peaks = Vec::from_iter(peaks);
            peaks.sort_by_key(|(_, bytes)| Reverse(**bytes));
            let each =
                (peaks.iter()).map(|(name, bytes)| format!("{name} {}", format_size(**bytes)));
            (!peaks.is_empty()).then(|| Vec::from_iter(each).join(", "))
        };
        let size = |bytes| (bytes > 0).then(|| format_size(bytes));
        let figures = [
            ("pinned", size(self.pinned)),
            ("by tag", list(&self.tags)),
            ("pageable", list(&self.reasons).or(size(self.pageable))),
        ];
        let warnings = (self.warnings.iter()).map(|it| ("warning", Some(it.clone())));
        (figures.into_iter().chain(warnings))
            .filter_map(|(label, text)| Some(format!("  {label:<10}{}", printable(&text?))))
            .collect()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = (self.0.iter()).map(|(pid, peaks)| (pid, &peaks.command, peaks.lines()));
        let mut shown = all.filter(|(.., lines)| !lines.is_empty()).peekable();
        if shown.peek().is_none() {
            return writeln!(f, "hostpin: no process was seen to use hostpin's memory");
        }
        writeln!(f, "hostpin: the peaks of each process")?;
        shown.try_for_each(|(pid, command, lines)| {
            writeln!(f, "{pid}  {}\n{}", printable(command), lines.join("\n"))
        })
    }
}
