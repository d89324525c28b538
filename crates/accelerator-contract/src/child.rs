//! The process that runs one check, and the lines in which it tells its parent.

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use accelerator_api::plugin::Plugin;
use accelerator_api::{Capabilities, ErrorKind};
use serde_json::{Value, json};

use crate::rig::Rig;
use crate::verdict::{Stop, Verdict};
use crate::{Outcome, Subject, checks, process};

/// Begins a line for the parent. All other output is the driver's.
pub(crate) const MARK: &str = "\u{1}accelerator-contract ";

/// Runs the check called `check` on a device, in a process that a [`Suite`](crate::Suite) started.
///
/// It writes the result to standard output, for the suite. Return its exit code from `main`, and
/// do nothing else in this process: a check may lower its limits and leave memory pinned.
pub fn run_child(plugin: &Plugin, device: u32, check: &str) -> ExitCode {
    process::die_with_parent();
    let outcome = run(plugin, device, check).map_or_else(Outcome::from, |()| Outcome::Passed);
    tell(&outcome.to_json());
    ExitCode::SUCCESS
}

fn run(plugin: &Plugin, device: u32, name: &str) -> Verdict {
    let check = checks().find(|check| check.name() == name);
    let check = check.ok_or_else(|| Stop::failed("the name of a check", name))?;
    let rig = plugin.load().and_then(|driver| Rig::open(&driver, device));
    let rig = rig.map_err(|error| {
        tell(&json!({ "absent": error.kind() == ErrorKind::Absent }));
        Stop::failed(format!("the driver loads and opens device {device}"), error)
    })?;
    tell(&json!({
        "device_name": rig.info().name,
        "library": rig.driver.describe(),
        "capabilities": rig.info().capabilities.bits(),
    }));
    check.run(&rig)
}

/// Adds a finding to the report, whatever the check's outcome.
pub(crate) fn note(text: &str) {
    tell(&json!({ "note": text }));
}

/// Says that the check is getting on, so that its time limit starts again after `extra`.
pub(crate) fn restart_clock(extra: Duration) {
    tell(&json!({ "extra_seconds": extra.as_secs() }));
}

/// Says which random program is about to run, so that the parent knows it even after a crash.
pub(crate) fn announce(program: &Announced) {
    let Announced {
        name,
        parts,
        listing,
    } = program;
    tell(&json!({ "program": name, "parts": parts, "listing": listing }));
}

/// Says that no random program is running any more.
pub(crate) fn withdraw() {
    tell(&json!({ "program": null }));
}

/// A random program. Only one that is run again on its own has its parts and its listing told.
#[derive(Debug, Default, Clone)]
pub(crate) struct Announced {
    /// Its seed and its number, as `SEED/NUMBER`.
    pub name: String,
    /// The numbers of those of its parts that are run.
    pub parts: Vec<usize>,
    pub listing: String,
}

fn tell(message: &Value) {
    // One write, so that the driver's threads cannot break into the line. If it fails, the parent
    // reports that it got no result.
    let _ = std::io::stdout().write_all(format!("{MARK}{message}\n").as_bytes());
}

/// What a child has told its parent.
#[derive(Debug, Default)]
pub(crate) struct Told {
    pub subject: Option<Subject>,
    pub outcome: Option<Outcome>,
    /// The vendor's library is not installed.
    pub absent: bool,
    pub notes: Vec<String>,
    /// When the time limit starts, if not when the process did.
    pub clock: Option<Instant>,
    pub program: Option<Announced>,
    /// The child ran out of time. It is the parent that finds this out.
    pub hung: bool,
}

impl Told {
    /// Takes in what followed a [`MARK`].
    pub fn hear(&mut self, line: &str) {
        let message: Value = serde_json::from_str(line).unwrap_or_default();
        let text = |key: &str| message[key].as_str().unwrap_or_default().to_owned();
        self.absent |= message["absent"] == true;
        self.notes
            .extend(message["note"].as_str().map(str::to_owned));
        if let Some(seconds) = message["extra_seconds"].as_u64() {
            self.clock = Instant::now().checked_add(Duration::from_secs(seconds));
        }
        if let Some(name) = message.get("program") {
            self.clock = Some(Instant::now());
            self.program = name.as_str().map(|name| Announced {
                name: name.to_owned(),
                parts: serde_json::from_value(message["parts"].clone()).unwrap_or_default(),
                listing: text("listing"),
            });
        }
        if let Some(bits) = message["capabilities"].as_u64() {
            self.subject = Some(Subject {
                device_name: text("device_name"),
                library: text("library"),
                capabilities: Capabilities::from_bits_truncate(bits),
            });
        }
        self.outcome = match message["outcome"].as_str() {
            Some("passed") => Some(Outcome::Passed),
            Some("unsupported") => Some(Stop::Unsupported(text("reason")).into()),
            Some(_) => Some(Stop::failed(text("expected"), text("actual")).into()),
            None => self.outcome.take(),
        };
    }
}
