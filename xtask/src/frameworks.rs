//! The Python package with real PyTorch, DeepSpeed and `transformers`: two suites, and the matrix of versions.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{python, tools};

const DEEPSPEED: &str = "deepspeed==0.20.3";
const TRANSFORMERS: &[&str] = &["transformers==5.23.0", "accelerate==1.15.0"];
/// The oldest PyTorch on which `install()` works.
const CUDA_PYTORCH: &str = "2.11.0";

/// docs/pytorch.md and docs/deepspeed.md list the versions that have passed.
const MATRIX: &[&str] = &[
    "2.6.0",
    "2.8.0+0.18.0",
    "2.10.0",
    "2.11.0+0.19.9",
    "2.12.1",
    "2.13.0",
    "2.14.1",
    "2.15.0",
    "2.16.0+0.20.3",
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A version of PyTorch, and optionally one of DeepSpeed to test on it
    #[arg(value_name = "PYTORCH[+DEEPSPEED]", default_values = MATRIX)]
    rows: Vec<String>,
}

/// PyTorch for the CPU with pytest and `packages` on top. Returns its prefix.
fn cpu_environment(sh: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    let pytorch = tools::pytorch(sh)?;
    let specs = [python::PYTEST, packages].concat();
    tools::install(name, &specs, |prefix| {
        let venv = cmd!(sh, "{pytorch}/bin/python -m venv --system-site-packages");
        venv.arg("--without-pip").arg(prefix).run()?;
        add_beside_pytorch(sh, prefix, &specs)
    })
}

/// DeepSpeed's setup imports PyTorch, so it is built in the environment itself.
fn add_beside_pytorch(sh: &Shell, prefix: &Path, specs: &[&str]) -> Result<()> {
    let install = cmd!(sh, "{prefix}/bin/python -m pip install -q --no-compile");
    Ok(install.arg("--no-build-isolation").args(specs).run()?)
}

/// PyPI's CUDA build of PyTorch, which takes 5 to 7 GB, with pytest. Returns its prefix.
pub fn cuda_environment(sh: &Shell, version: &str) -> Result<PathBuf> {
    let torch = format!("torch=={version}");
    let specs = [&[&torch, "numpy", "ninja"], python::PYTEST].concat();
    tools::venv(sh, &format!("pytorch-{version}"), &specs)
}

/// A command that takes Python's arguments, and has CUDA PyTorch on the simulator.
pub fn simulated_python(sh: &Shell, folder: &Path) -> Result<PathBuf> {
    let prefix = cuda_environment(sh, CUDA_PYTORCH)?;
    let script = tools::root().join("crates/hostpin-py/tests/torch_cuda/simulated.py");
    let command = folder.join("simulated-python");
    let (prefix, script) = (prefix.display(), script.display());
    let text = format!(
        "#!/bin/sh\nexport TORCH_EXTENSIONS_DIR='{prefix}/extensions'\n\
         unset PYTHONDONTWRITEBYTECODE\n\
         exec '{prefix}/bin/python' '{script}' \"$@\"\n"
    );
    sh.write_file(&command, text)?;
    cmd!(sh, "chmod +x {command}").quiet().run()?;
    Ok(command)
}

/// Runs `tests` with the Python in `prefix`, and with ninja, which PyTorch looks for on PATH.
/// The environment `pytorch` holds ninja, and keeps what is compiled against its PyTorch.
fn test(sh: &Shell, prefix: &Path, pytorch: &Path, package: &Path, tests: &[&str]) -> Result<()> {
    let inherited = sh.var_os("PATH").unwrap_or_default();
    let path = [prefix.join("bin"), pytorch.join("bin")].into_iter();
    let path = std::env::join_paths(path.chain(std::env::split_paths(&inherited)))?;
    let _path = sh.push_env("PATH", path);
    let _builds = sh.push_env("TORCH_EXTENSIONS_DIR", pytorch.join("extensions"));
    python::pytest(sh, prefix, package, tests)
}

/// The `frameworks` suite, on PyTorch for the CPU.
pub fn cpu_suite(sh: &Shell) -> Result<()> {
    let prefix = cpu_environment(sh, "frameworks", &[DEEPSPEED])?;
    let (pytorch, wheel) = (tools::pytorch(sh)?, python::unpacked_wheel(sh)?);
    let installed = "packaging/test_with_pytorch.py";
    let tests = ["torch", "deepspeed", "guides", installed];
    let with_deepspeed = test(sh, &prefix, &pytorch, &wheel, &tests);
    let prefix = cpu_environment(sh, "transformers", TRANSFORMERS)?;
    with_deepspeed.and(test(sh, &prefix, &pytorch, &wheel, &["transformers"]))
}

/// The `torch-cuda` suite, on PyTorch's CUDA build and the simulator.
pub fn cuda_suite(sh: &Shell) -> Result<()> {
    let prefix = cuda_environment(sh, CUDA_PYTORCH)?;
    let wheel = python::unpacked_wheel(sh)?;
    test(sh, &prefix, &prefix, &wheel, &["torch_cuda"])
}

/// Times `install()` beside stock PyTorch, with a release build, on a device whose copies are free.
pub fn bench(sh: &Shell) -> Result<()> {
    let (scratch, wheel) = (sh.create_temp_dir()?, python::unpacked_wheel(sh)?);
    let python = simulated_python(sh, scratch.path())?;
    hostpin_testkit::simulators_dir();
    // A script that comes after `--` runs without the dispatch mode that does arithmetic.
    let bench = cmd!(sh, "{python} -- crates/hostpin-py/benches/torch_copy.py");
    let bench = bench.env("HOSTPIN_SIM", "drop_copies");
    Ok(bench.env("PYTHONPATH", wheel).run()?)
}

/// Tests a debug build with each of the versions.
pub fn matrix(sh: &Shell, args: &Args) -> Result<()> {
    let package = python::develop(sh)?;
    let outcomes: Vec<_> = args.rows.iter().map(|it| row(sh, it, &package)).collect();
    for (versions, outcome) in args.rows.iter().zip(&outcomes) {
        match outcome {
            Ok(()) => println!("{versions:<16}passed"),
            Err(why) => println!("{versions:<16}FAILED: {why:#}"),
        }
    }
    ensure!(outcomes.iter().all(Result::is_ok), "a version failed");
    Ok(())
}

fn row(sh: &Shell, versions: &str, package: &Path) -> Result<()> {
    println!("=== {versions}");
    let (pytorch, deepspeed) = versions.split_once('+').unwrap_or((versions, ""));
    let prefix = cuda_environment(sh, pytorch)?;
    let mut tests = vec!["torch", "torch_cuda"];
    // DeepSpeed's setup needs the first. One test needs the second, which comes with DeepSpeed.
    add_beside_pytorch(sh, &prefix, &["wheel", "hjson"])?;
    if !deepspeed.is_empty() {
        add_beside_pytorch(sh, &prefix, &[&format!("deepspeed=={deepspeed}")])?;
        tests.extend(["deepspeed", "guides"]);
    }
    test(sh, &prefix, &prefix, package, &tests)?;
    // They would not all fit on a disk. One that has failed stays, so that it can be looked into.
    if pytorch != CUDA_PYTORCH {
        sh.remove_path(prefix)?;
    }
    Ok(())
}
