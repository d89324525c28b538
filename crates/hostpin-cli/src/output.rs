//! Reports go to standard output, as text or as one JSON object. All else goes to standard error.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressStyle};
use log::{Level, LevelFilter};
use serde::Serialize;

use crate::failure::{Failure, Result};

pub(crate) struct Output {
    json: bool,
    reported: Cell<bool>,
}

impl Output {
    pub(crate) fn new(json: bool) -> Self {
        Self {
            json,
            reported: Cell::new(false),
        }
    }

    pub(crate) fn is_json(&self) -> bool {
        self.json
    }

    /// Writes the command's one report. A reader that has gone, such as `head`, is no failure.
    pub(crate) fn report(&self, json: &impl Serialize, text: impl Display) -> Result<()> {
        self.reported.set(true);
        let report = match self.json {
            true => serde_json::to_string(json).map_err(Failure::job)?,
            false => text.to_string(),
        };
        match writeln!(io::stdout().lock(), "{}", report.trim_end()) {
            Err(why) if why.kind() != io::ErrorKind::BrokenPipe => {
                Err(Failure::job(format!("cannot write the report: {why}")))
            }
            _ => Ok(()),
        }
    }

    /// Says why the command failed, and returns its exit status.
    pub(crate) fn fail(&self, failure: &Failure) -> u8 {
        let _ = writeln!(io::stderr(), "error: {}", failure.message);
        if self.json && !self.reported.get() {
            let _ = self.report(&serde_json::json!({ "error": failure.message }), "");
        }
        failure.status
    }
}

/// Shows a changing message on a terminal, until it is dropped.
pub(crate) fn spinner() -> ProgressBar {
    styled(ProgressBar::no_length(), "{spinner} {wide_msg}")
}

/// Shows progress through `len` bytes on a terminal, until it is dropped. Short work has none.
pub(crate) fn byte_bar(doing: &'static str, len: Option<u64>) -> ProgressBar {
    const SHORT: u64 = 128 << 20;
    let bar = match len {
        Some(..=SHORT) => ProgressBar::hidden(),
        Some(len) => styled(
            ProgressBar::new(len),
            "{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left",
        ),
        None => styled(ProgressBar::no_length(), "{msg} {bytes}, {bytes_per_sec}"),
    };
    bar.with_message(doing)
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    bar.with_style(
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
    )
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let label = match record.level() {
            Level::Error => "error",
            Level::Warn => "warning",
            _ => "note",
        };
        // The line may hold a progress bar, which will draw itself again below.
        let clear = if io::stderr().is_terminal() {
            "\r\x1b[K"
        } else {
            ""
        };
        let _ = writeln!(io::stderr(), "{clear}{label}: {}", record.args());
    }

    fn flush(&self) {}
}

/// A program that already has a logger keeps it.
pub(crate) fn start_logging(verbose: bool) {
    let _ = log::set_logger(&Logger);
    log::set_max_level(if verbose {
        LevelFilter::Debug
    } else {
        LevelFilter::Warn
    });
}
