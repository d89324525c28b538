//! Makes each check a test under `cargo test` and nextest. The test program is its own child.

use std::env;
use std::process::{Command, ExitCode};

use accelerator_api::Capabilities;
use accelerator_api::abi::Entry;
use accelerator_api::plugin::Plugin;
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::checks::FIRST;
use crate::suite::{DEFAULT_TIME_LIMIT, requirement};
use crate::supervise::supervise;
use crate::{CheckResult, Outcome, checks, run_child};

const CHILD: &str = "ACCELERATOR_CONTRACT_CHILD";
const DEVICE: &str = "ACCELERATOR_CONTRACT_DEVICE";
const REQUIRE: &str = "ACCELERATOR_CONTRACT_REQUIRE";

/// Makes a test file run the contract on the driver that a crate exports.
///
/// This is the whole of `tests/contract.rs`, whose `[[test]]` entry says `harness = false`:
///
/// ```text
/// accelerator_contract::contract!(accelerator_acme);
/// ```
///
/// Each check is a test. It is ignored if the device does not claim what it needs, or if the
/// vendor's library is not installed. `ACCELERATOR_CONTRACT_REQUIRE=register,copies` makes either
/// a failure, and `ACCELERATOR_CONTRACT_DEVICE` picks a device other than 0.
/// `ACCELERATOR_CONTRACT_SEED` and `ACCELERATOR_CONTRACT_PROGRAMS` choose the random programs.
///
/// To run once in each of several surroundings, give each a label and a function that prepares
/// the check's [`Command`]:
///
/// ```text
/// contract!(accelerator_acme, "v1" => |c| c.env("ACME_API", "1"), "v2" => |c| c.env("ACME_API", "2"));
/// ```
#[macro_export]
macro_rules! contract {
    ($driver:ident $(, $label:literal => $prepare:expr)* $(,)?) => {
        fn main() -> ::std::process::ExitCode {
            let variants: &[$crate::harness::Variant] = &[$(($label, $prepare)),*];
            // SAFETY: `entry` is the function that `export_driver!` defines.
            unsafe { $crate::harness::main(stringify!($driver), $driver::entry, variants) }
        }
    };
}

/// A label for a set of tests, and what prepares their processes.
pub type Variant = (&'static str, fn(&mut Command) -> &mut Command);

/// The `main` of a test program.
///
/// # Safety
///
/// As for [`Plugin::from_entry`].
pub unsafe fn main(name: &str, entry: Entry, variants: &[Variant]) -> ExitCode {
    let run = || -> Result<ExitCode, String> {
        let device = env::var(DEVICE).map_or(Ok(0), |text| text.trim().parse());
        let device = device.map_err(|why| format!("{DEVICE} is not a device's number: {why}"))?;
        if let Ok(check) = env::var(CHILD) {
            let name = name.trim_start_matches("accelerator_");
            // SAFETY: the caller vouches for the entry point.
            let plugin = unsafe { Plugin::from_entry(name, entry) };
            return Ok(run_child(
                &plugin.map_err(|why| why.to_string())?,
                device,
                &check,
            ));
        }
        let (arguments, required) = (Arguments::from_args(), required()?);
        let plain: &[Variant] = &[("", |command| command)];
        let variants = if variants.is_empty() { plain } else { variants };
        let tests = variants
            .iter()
            .flat_map(|&variant| trials(variant, required));
        Ok(libtest_mimic::run(&arguments, tests.collect()).exit_code())
    };
    run().unwrap_or_else(|why| {
        eprintln!("error: {why}");
        ExitCode::from(2)
    })
}

fn required() -> Result<Capabilities, String> {
    let names = env::var(REQUIRE).unwrap_or_default();
    let find = |name| {
        Capabilities::named(name).ok_or_else(|| format!("{REQUIRE}: {name} is not a capability"))
    };
    names
        .split(',')
        .filter(|it| !it.trim().is_empty())
        .map(find)
        .collect()
}

fn trials((label, prepare): Variant, required: Capabilities) -> Vec<Trial> {
    let run = move |check: &crate::Check| {
        let command = || {
            // This names the program even if Cargo has replaced its file meanwhile.
            let mut command = Command::new("/proc/self/exe");
            prepare(&mut command).env(CHILD, check.name());
            command
        };
        supervise(check, command, DEFAULT_TIME_LIMIT)
    };
    let full = |name: &str| match label {
        "" => name.to_owned(),
        _ => format!("{label}::{name}"),
    };

    let (first, told) = run(FIRST);
    let absent = told.absent && required.is_empty();
    let claimed = told.subject.map(|subject| subject.capabilities);
    if let (true, Outcome::Failed { actual, .. }) = (absent, &first.outcome) {
        eprintln!("nothing is verified, because the vendor's library is absent: {actual}");
    }
    let mut trials: Vec<_> = checks()
        .map(|check| {
            let ignored = match claimed {
                Some(claimed) => check.unmet_by(claimed).is_some(),
                None => absent || check.name() != FIRST.name(),
            };
            Trial::ignorable_test(full(check.name()), move || complete(&run(check).0))
                .with_ignored_flag(ignored)
        })
        .collect();
    trials.extend(required.iter().map(|capability| {
        let result = requirement(capability, claimed.unwrap_or_default());
        Trial::ignorable_test(full(&result.name), move || complete(&result))
    }));
    trials
}

fn complete(result: &CheckResult) -> Result<Completion, Failed> {
    let details = result.details();
    if result.outcome.is_failure() {
        return Err(details.into());
    }
    // The test runner has no place for what a test that passes has to say.
    for line in details.lines() {
        eprintln!("{}: {line}", result.name);
    }
    match &result.outcome {
        Outcome::Unsupported { reason } => Ok(Completion::ignored_with(reason)),
        _ => Ok(Completion::Completed),
    }
}
