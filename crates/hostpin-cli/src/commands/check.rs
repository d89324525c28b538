//! `hostpin check`: runs the driver contract, each check in a process of its own.
//!
//! A driver that is named is not started in this process, so its crash cannot end the run. Only
//! finding a PCI address starts it.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use accelerator_contract::Suite;
use hostpin::{Capabilities, DriverInfo};

use super::DriverArg;
use crate::failure::{Failure, Result};
use crate::output::Output;

/// The hidden subcommand that runs one check.
pub(super) const CHILD: &str = "run-one-check";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    driver: DriverArg,
    /// Fail unless the device has these capabilities, such as register,copies
    #[arg(long, value_name = "CAPABILITY,...", value_delimiter = ',', value_parser = capability)]
    require: Vec<Capabilities>,
    /// Run only the checks whose names contain this text. May be repeated
    #[arg(long, value_name = "TEXT")]
    filter: Vec<String>,
    /// Also write the results to this file as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// How long one check, or one random program, may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    time_limit: u32,
    /// The seed of the random programs [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many random programs to run [default: 128]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    programs: Option<u64>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct ChildArgs {
    driver: String,
    device: u32,
    check: String,
}

fn capability(name: &str) -> Result<Capabilities, String> {
    Capabilities::named(name).ok_or_else(|| {
        let known: Vec<_> = Capabilities::all().names().collect();
        format!("the capabilities are {}", known.join(", "))
    })
}

pub(crate) fn run(args: Args, output: &Output, this_program: &[OsString]) -> Result<()> {
    let (driver, device) = choose(&args.driver)?;
    let (program, prefix) = this_program
        .split_first()
        .ok_or_else(|| Failure::job("there is no command line that starts hostpin again"))?;
    // A bad path is refused before the run, not after it.
    let junit = args.junit.map(|path| match File::create(&path) {
        Ok(file) => Ok((file, path)),
        Err(why) => Err(Failure::input(format!(
            "cannot create {}: {why}",
            path.display()
        ))),
    });
    let junit = junit.transpose()?;

    let suite = Suite::new(driver, device)
        .require(args.require.into_iter().collect())
        .time_limit(Duration::from_secs(args.time_limit.into()));
    let suite = args.seed.into_iter().fold(suite, Suite::seed);
    let suite = args.programs.into_iter().fold(suite, Suite::programs);
    let progress = crate::output::spinner();
    let report = args
        .filter
        .into_iter()
        .fold(suite, Suite::filter)
        .run(|check| {
            progress.set_message(check.to_owned());
            let mut command = Command::new(program);
            command.args(prefix);
            command.args([CHILD, driver, &device.to_string(), check]);
            command
        });
    drop(progress);

    let json: serde_json::Value = serde_json::from_str(&report.to_json()).map_err(Failure::job)?;
    output.report(&json, &report)?;
    if let Some((mut file, path)) = junit {
        file.write_all(report.to_junit().as_bytes())
            .map_err(|why| Failure::job(format!("cannot write {}: {why}", path.display())))?;
    }
    match report.failed() {
        0 => Ok(()),
        failed => Err(Failure::job(format!(
            "{driver}:{device} failed {failed} of its checks"
        ))),
    }
}

/// The driver's name and the device's number.
fn choose(argument: &DriverArg) -> Result<(&'static str, u32)> {
    hostpin::config()?;
    let variable = std::env::var("HOSTPIN_DRIVER").ok();
    let variable = variable.filter(|choice| !choice.trim().is_empty());
    let Some(choice) = argument.driver.clone().or(variable) else {
        let accelerator = argument.open()?;
        return Ok((accelerator.driver(), accelerator.ordinal()));
    };
    let (name, device) = choice.split_once(':').unwrap_or((&choice, "0"));
    let device = match device.trim().parse() {
        Ok(number) => number,
        Err(_) => hostpin::Accelerator::open(&choice)?.ordinal(),
    };
    Ok((DriverInfo::named(name)?.name(), device))
}

pub(crate) fn run_child(args: ChildArgs) -> Result<()> {
    let plugin = DriverInfo::named(&args.driver)?.plugin()?;
    // The outcome goes to the parent on standard output, not in the exit status.
    let _ = accelerator_contract::run_child(plugin, args.device, &args.check);
    Ok(())
}
