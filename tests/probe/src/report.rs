//! The comparison, as Markdown and as JSON.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use crate::answer::{Answer, Subject};
use crate::cases::Case;
use crate::name;

#[derive(Debug, Serialize)]
pub struct Row {
    name: String,
    case: String,
    observed: Answer,
    simulated: Answer,
    differs: bool,
}

impl Row {
    pub fn new(case: Case, observed: Answer, simulated: Answer) -> Self {
        let help = case
            .to_possible_value()
            .and_then(|it| it.get_help().map(ToString::to_string));
        Self {
            name: name(&case),
            case: help.unwrap_or_default(),
            differs: observed.is_observed() && observed.outcome != simulated.outcome,
            observed,
            simulated,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    driver: String,
    device: u16,
    #[serde(flatten)]
    subject: Subject,
    same: usize,
    differences: usize,
    not_observed: usize,
    cases: Vec<Row>,
}

impl Report {
    pub fn new(driver: String, device: u16, subject: Subject) -> Self {
        Self {
            driver,
            device,
            subject,
            same: 0,
            differences: 0,
            not_observed: 0,
            cases: Vec::new(),
        }
    }

    pub fn add(&mut self, row: Row) {
        match (row.differs, row.observed.is_observed()) {
            (true, _) => self.differences += 1,
            (false, true) => self.same += 1,
            (false, false) => self.not_observed += 1,
        }
        self.cases.push(row);
    }

    /// The Markdown above the rows.
    pub fn heading(&self) -> String {
        let (library, name) = (text(&self.subject.library), text(&self.subject.device_name));
        let notice = match self.subject.is_simulator {
            true => "**That library is itself a simulator. No hardware was observed.**\n\n",
            false => "",
        };
        format!(
            "Observed: `{}:{}`, {name}, through {library}.\n\n{notice}\
             | Name | Case | Observed | Simulator | Verdict |\n|---|---|---|---|---|",
            self.driver, self.device
        )
    }

    /// The Markdown below the rows.
    pub fn totals(&self) -> String {
        format!(
            "\nDifferent: {}. Same: {}. Not observed: {}. \
             Never tried: exhausting memory, and faults on the device.",
            self.differences, self.same, self.not_observed
        )
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default()
    }
}

/// Keeps a vendor's or a user's text from being read as Markdown.
fn text(words: &str) -> String {
    let escape = |c: char| match c {
        _ if c.is_control() => " ".to_owned(),
        '\\' | '|' | '`' | '*' | '<' | '[' | '&' => format!("\\{c}"),
        _ => c.to_string(),
    };
    words.chars().map(escape).collect()
}

fn cell(answer: &Answer) -> String {
    match answer.detail.trim() {
        "" => text(&answer.outcome),
        detail => text(&format!("{} ({detail})", answer.outcome)),
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match (self.differs, self.observed.is_observed()) {
            (true, _) => "**differs**",
            (false, true) => "same",
            (false, false) => "–",
        };
        let (observed, simulated) = (cell(&self.observed), cell(&self.simulated));
        let Self { name, case, .. } = self;
        write!(
            f,
            "| `{name}` | {case} | {observed} | {simulated} | {verdict} |"
        )
    }
}
