//! The project's chores: `cargo xtask --help` lists them.

mod artifacts;
mod c_api;
mod conformance;
mod contract;
mod cudarc;
mod frameworks;
mod hardware_kit;
mod layers;
mod loom;
mod machine;
mod new_driver;
mod no_drivers;
mod pool;
mod portable;
mod python;
mod release;
mod sanitize;
mod servers;
mod suites;
mod tools;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run test suites, installing what they need under target/
    Test(suites::Args),
    /// Test the Python package with many versions of PyTorch and DeepSpeed
    Matrix(frameworks::Args),
    /// Test the plugins inside the real LMCache and SGLang
    Servers(servers::Args),
    /// Build the vendor simulators into target/simulators
    Simulators,
    /// Build every driver as a plugin into target/plugins
    Plugins,
    /// Run the driver contract once per accelerator
    Contract(contract::Args),
    /// Start a new driver crate
    NewDriver(new_driver::Args),
    /// Install the command, its completions, and the C library with its headers under a prefix
    Install(c_api::Args),
    /// Build the Python wheel into target/wheels
    Wheel(python::Args),
    /// Put a debug build of the Python package in target/python
    Develop,
    /// Check all Python with ruff and mypy
    LintPython,
    /// Pack target/hardware-kit.tar.gz, which tests a real device with no Rust and no network
    HardwareKit(hardware_kit::Args),
    /// Measure the pool beside PyTorch's host cache
    BenchPool(pool::Args),
    /// Measure a pinned tensor's copy beside stock CUDA PyTorch, on the simulator
    BenchTorch,
    /// Run the unsafe code under sanitizers or valgrind
    Sanitize(sanitize::Args),
    /// Add what is new in the APIs, flags and JSON keys to records/, and refuse breaks
    Records(release::records::Args),
}

fn main() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(tools::root());
    match Task::parse() {
        Task::Test(args) => suites::run(&args),
        Task::Matrix(args) => frameworks::matrix(&sh, &args),
        Task::Servers(args) => servers::run(&sh, &args),
        Task::Simulators => artifacts::simulators(&sh),
        Task::Plugins => artifacts::plugins(&sh),
        Task::Contract(args) => contract::run(&sh, &args),
        Task::NewDriver(args) => new_driver::run(&sh, &args),
        Task::Install(args) => {
            release::install_command(&sh, &args.prefix, args.debug)?;
            c_api::install(&sh, &args)
        }
        Task::Wheel(args) => python::wheel(&sh, &args),
        Task::Develop => python::develop(&sh).map(drop),
        Task::LintPython => python::lint(&sh),
        Task::HardwareKit(args) => hardware_kit::build(&sh, &args),
        Task::BenchPool(args) => pool::bench(&sh, &args),
        Task::BenchTorch => frameworks::bench(&sh),
        Task::Sanitize(args) => sanitize::run(&sh, &args),
        Task::Records(args) => release::records::run(&sh, &Default::default(), &args),
    }
}
