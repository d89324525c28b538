//! `hostpin doctor`: prints the library's report.

use hostpin::doctor::{Options, examine};

use crate::failure::{Failure, Result};
use crate::output::Output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    driver: super::DriverArg,
    /// Exit with 1 unless each rank can pin this much, given as 4096, 64MiB or 1.5GB
    #[arg(long, value_name = "N", value_parser = hostpin::parse_size)]
    need: Option<u64>,
    /// How many ranks share this node [default: as HOSTPIN_CONF or the launcher says, or 1]
    #[arg(long, value_name = "R", value_parser = clap::value_parser!(u32).range(1..))]
    ranks: Option<u32>,
    /// Exit with 1 unless this driver is usable, named as for --driver
    #[arg(long, value_name = "DRIVER")]
    require: Option<String>,
}

pub(crate) fn run(args: Args, output: &Output) -> Result<()> {
    let mut options = Options::default().need(args.need).ranks(args.ranks);
    if let Some(driver) = args.require {
        options = options.require(driver);
    }
    if let Some(driver) = args.driver.driver {
        options = options.driver(driver);
    }
    let report = examine(&options)?;
    output.report(&report, &report)?;
    match report.is_satisfied() {
        true => Ok(()),
        false => Err(Failure::job(report.unmet().join("; "))),
    }
}
