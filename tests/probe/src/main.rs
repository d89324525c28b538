//! `hostpin-probe`: where does the vendor's library on this machine differ from our simulator?
//!
//! Each case runs twice, against the library and against the simulator, in a process of its own:
//! several misuse the library on purpose, and HIP answers one of them by aborting.

mod answer;
mod cases;
mod child;
mod report;
mod rig;
mod supervise;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use accelerator_cuda::vendor::Cuda;
use accelerator_rocm::vendor::Hip;
use accelerator_runtime::Vendor;
use accelerator_supa::vendor::Supa;
use clap::{Parser, ValueEnum};

use crate::answer::Subject;
use crate::cases::Case;
use crate::report::{Report, Row};
use crate::supervise::Runner;

/// Observes how a vendor's library behaves, and flags where it differs from hostpin's simulator.
///
/// A difference is a finding, and the exit status is still 0. It is 1 if no library or no
/// simulator can be used, and 2 for bad usage.
#[derive(Debug, Parser)]
#[command(version)]
struct Args {
    /// The folder that holds the simulators
    #[arg(long, value_name = "DIR", required_unless_present = "child")]
    simulators: Option<PathBuf>,
    /// Whose library to observe [default: the first that starts]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    driver: Option<Driver>,
    /// The device's number
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: u16,
    /// Observe only these cases
    #[arg(long, value_name = "CASE", value_delimiter = ',')]
    only: Vec<Case>,
    /// How long one observation may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u64).range(1..))]
    time_limit: u64,
    /// Print one JSON object instead of Markdown
    #[arg(long)]
    json: bool,
    /// Observe the case in this process, or without one describe the library
    #[arg(long, hide = true, requires = "driver")]
    child: bool,
}

/// In hostpin's order of preference.
#[derive(Debug, Clone, Copy, ValueEnum)]
enum Driver {
    Supa,
    Cuda,
    Rocm,
}

impl Driver {
    /// The variable that names its library.
    fn variable(self) -> &'static str {
        match self {
            Self::Supa => Supa::SEARCH.variable,
            Self::Cuda => Cuda::SEARCH.variable,
            Self::Rocm => Hip::SEARCH.variable,
        }
    }
}

/// What the command line calls a driver or a case.
fn name(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value();
    value.map(|it| it.get_name().to_owned()).unwrap_or_default()
}

/// The first of the wanted drivers whose library starts.
fn choose(args: &Args) -> Result<(Runner, Subject), String> {
    let named = args.driver.as_slice();
    let wanted = if named.is_empty() {
        Driver::value_variants()
    } else {
        named
    };
    let mut reasons = String::new();
    for &driver in wanted {
        let runner = Runner::new(driver, args.device, Duration::from_secs(args.time_limit));
        match runner.describe() {
            Ok(subject) => return Ok((runner, subject)),
            Err(why) => reasons += &format!("\n  {}: {why}", name(&driver)),
        }
    }
    Err(format!("no vendor library can be observed:{reasons}"))
}

fn compare(args: &Args) -> Result<(), String> {
    let (device, subject) = choose(args)?;
    let folder = args.simulators.clone().unwrap_or_default();
    // A bare file name would find the vendor's own library on the library path.
    let file = std::path::absolute(folder.join(&subject.simulator)).map_err(|it| it.to_string())?;
    let simulator = device.on_simulator(&file, &subject.simulator_settings);
    let model = (simulator.describe()).map_err(|why| format!("cannot use the simulator: {why}"))?;
    if !model.is_simulator {
        return Err(format!("{} is not a hostpin simulator", file.display()));
    }
    let wanted = |case: &&Case| args.only.is_empty() || args.only.contains(case);
    let print = |text: String| writeln!(std::io::stdout(), "{text}").map_err(|it| it.to_string());
    // Each row is printed as soon as it is known, so that a run which is killed keeps them.
    let markdown = |text| if args.json { Ok(()) } else { print(text) };
    let mut report = Report::new(name(&device.driver), args.device, subject);
    markdown(report.heading())?;
    for &case in Case::value_variants().iter().filter(wanted) {
        let row = Row::new(case, device.observe(case), simulator.observe(case));
        markdown(row.to_string())?;
        report.add(row);
    }
    print(match args.json {
        true => report.to_json(),
        false => report.totals(),
    })
}

fn main() -> ExitCode {
    let args = Args::parse();
    if let (true, Some(driver)) = (args.child, args.driver) {
        let run = match driver {
            Driver::Supa => child::run::<Supa>,
            Driver::Cuda => child::run::<Cuda>,
            Driver::Rocm => child::run::<Hip>,
        };
        run(driver, args.device, args.only.first().copied());
        return ExitCode::SUCCESS;
    }
    match compare(&args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            eprintln!("hostpin-probe: {why}");
            ExitCode::FAILURE
        }
    }
}
