//! The results of a run.

use std::time::Duration;

use accelerator_api::Capabilities;

use crate::checks;

/// How a check ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The driver kept the rule.
    Passed,
    /// The driver broke the rule, crashed or hung.
    Failed {
        /// What should have happened.
        expected: String,
        /// What did.
        actual: String,
    },
    /// The rule does not apply to this device, so nothing was verified.
    Unsupported {
        /// Why it does not.
        reason: String,
    },
}

impl Outcome {
    /// Whether this is [`Failed`](Self::Failed).
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed { .. })
    }
}

/// One line of a report.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CheckResult {
    /// The check's name.
    pub name: String,
    /// The promise that it checks.
    pub rule: &'static str,
    /// How it ended.
    pub outcome: Outcome,
    /// How long its process ran.
    pub duration: Duration,
    /// The last 16 KiB that the driver wrote to standard output and standard error.
    pub output: String,
    /// What the check found out besides its outcome, such as what a forked child sees.
    pub notes: Vec<String>,
    /// The random program that failed, shrunk as far as it still failed, with its seed.
    pub program: Option<String>,
}

impl CheckResult {
    pub(crate) fn new(name: &str, rule: &'static str, outcome: Outcome) -> Self {
        Self {
            name: name.to_owned(),
            rule,
            outcome,
            duration: Duration::ZERO,
            output: String::new(),
            notes: Vec::new(),
            program: None,
        }
    }
}

/// What was checked, in the driver's own words.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Subject {
    /// The device's name.
    pub device_name: String,
    /// The vendor's library and its version, or nothing.
    pub library: String,
    /// What the device claims.
    pub capabilities: Capabilities,
}

/// The results of a [`Suite`](crate::Suite). It displays as text for people.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Report {
    /// The driver's name.
    pub driver: String,
    /// The device's number.
    pub device: u32,
    /// The device, if it could be opened.
    pub subject: Option<Subject>,
    /// Every result, in order.
    pub results: Vec<CheckResult>,
}

impl Report {
    fn count(&self, wanted: impl Fn(&Outcome) -> bool) -> usize {
        self.results.iter().filter(|it| wanted(&it.outcome)).count()
    }

    /// How many checks passed.
    pub fn passed(&self) -> usize {
        self.count(|outcome| *outcome == Outcome::Passed)
    }

    /// How many checks failed.
    pub fn failed(&self) -> usize {
        self.count(Outcome::is_failure)
    }

    /// How many checks do not apply to the device.
    pub fn unsupported(&self) -> usize {
        self.count(|outcome| matches!(outcome, Outcome::Unsupported { .. }))
    }

    /// Whether nothing failed.
    pub fn is_success(&self) -> bool {
        self.failed() == 0
    }

    /// The capabilities for which some check that needs them passed, and none failed.
    pub fn verified(&self) -> Capabilities {
        let (mut passed, mut failed) = (Capabilities::empty(), Capabilities::empty());
        for result in &self.results {
            let check = checks().find(|check| check.name() == result.name);
            let needs = check.map(|check| check.needs()).unwrap_or_default();
            match result.outcome {
                Outcome::Passed => passed |= needs,
                Outcome::Failed { .. } => failed |= needs,
                Outcome::Unsupported { .. } => {}
            }
        }
        passed - failed
    }

    /// What a reader must not take a run without failures to mean.
    pub(crate) fn caveat(&self) -> Option<&'static str> {
        let claimed = self.subject.as_ref()?.capabilities;
        (!claimed.contains(Capabilities::COPIES))
            .then_some("no copy was verified: the device does not claim copies")
    }
}
