//! Runs the checks for one device, each in its own process.

use std::process::Command;
use std::time::Duration;

use accelerator_api::Capabilities;

use crate::checks::{FIRST, list};
use crate::programs::{PROGRAMS, SEED};
use crate::supervise::supervise;
use crate::verdict::Stop;
use crate::{Check, CheckResult, Outcome, Report, checks};

pub(crate) const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);

/// A run of the contract on one device. It never loads the driver in the calling process.
#[derive(Debug, Clone)]
#[must_use = "nothing happens until `run`"]
pub struct Suite {
    driver: String,
    device: u32,
    filters: Vec<String>,
    required: Capabilities,
    time_limit: Duration,
    seed: Option<u64>,
    programs: Option<u64>,
}

impl Suite {
    /// Every check, with a minute for each. `driver` and `device` label the report.
    pub fn new(driver: impl Into<String>, device: u32) -> Self {
        Self {
            driver: driver.into(),
            device,
            filters: Vec::new(),
            required: Capabilities::empty(),
            time_limit: DEFAULT_TIME_LIMIT,
            seed: None,
            programs: None,
        }
    }

    /// Runs only the checks whose names contain `text`, or the text of another such call.
    /// `driver::loads` always runs. A filter that matches no check fails the run.
    pub fn filter(mut self, text: impl Into<String>) -> Self {
        self.filters.push(text.into());
        self
    }

    /// Adds a result `require::NAME` for each capability, which fails if it is not claimed.
    pub fn require(mut self, capabilities: Capabilities) -> Self {
        self.required |= capabilities;
        self
    }

    /// How long one check's process may take before it is killed and the check fails. The
    /// random programs have that long each.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// The seed from which `model::programs` makes its programs. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// How many programs `model::programs` runs. The default is 128.
    pub fn programs(mut self, count: u64) -> Self {
        self.programs = Some(count);
        self
    }

    /// Runs the checks one after another. If the driver does not load, that is the only result.
    ///
    /// `child` gets a check's name, and gives a command that will call
    /// [`run_child`](crate::run_child) with it. The suite sets the command's standard streams, and
    /// adds to its environment. It asks again for a check whose failure it shrinks.
    pub fn run(&self, mut child: impl FnMut(&str) -> Command) -> Report {
        let mut run = |check: &Check| {
            let command = || {
                let mut command = child(check.name());
                command.envs(self.seed.map(|seed| (SEED, seed.to_string())));
                command.envs(self.programs.map(|count| (PROGRAMS, count.to_string())));
                command
            };
            supervise(check, command, self.time_limit)
        };
        let (first, told) = run(FIRST);
        let mut results = vec![first];
        if let Some(subject) = &told.subject {
            let claimed = subject.capabilities;
            let wanted = |name: &str| {
                self.filters.is_empty() || self.filters.iter().any(|text| name.contains(text))
            };
            for check in checks().skip(1).filter(|check| wanted(check.name())) {
                results.push(match check.unmet_by(claimed) {
                    Some(reason) => {
                        let outcome = Outcome::Unsupported { reason };
                        CheckResult::new(check.name(), check.rule(), outcome)
                    }
                    None => run(check).0,
                });
            }
            results.extend(self.required.iter().map(|it| requirement(it, claimed)));
            results.extend(self.filters.iter().filter_map(|text| unmatched(text)));
        }
        Report {
            driver: self.driver.clone(),
            device: self.device,
            subject: told.subject,
            results,
        }
    }
}

pub(crate) fn requirement(capability: Capabilities, claimed: Capabilities) -> CheckResult {
    let name = list(capability);
    let outcome = match claimed.contains(capability) {
        true => Outcome::Passed,
        false => Stop::failed(format!("the device claims {name}"), "it is unsupported").into(),
    };
    let rule = "The device has every capability that the run requires.";
    CheckResult::new(&format!("require::{name}"), rule, outcome)
}

fn unmatched(filter: &str) -> Option<CheckResult> {
    checks().all(|it| !it.name().contains(filter)).then(|| {
        let stop = Stop::failed(format!("a check's name contains {filter:?}"), "none does");
        CheckResult::new("filter", "A filter selects some check.", stop.into())
    })
}
