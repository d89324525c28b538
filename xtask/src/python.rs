//! The Python package: its wheel, its lints, and the suites that need no framework.
//!
//! To work on it, `cargo xtask develop` puts a debug build in `target/python`, where the Python
//! files are links to the sources. Run it again after changing Rust or adding a top-level module.
//!
//! ```sh
//! cargo xtask develop
//! PYTHONPATH=$PWD/target/python target/tools/frameworks/bin/python -m pytest crates/hostpin-py/tests/torch
//! ```
//!
//! `target/tools/python` and `target/tools/frameworks` are made by the suites of those names, and
//! `target/tools/pytorch-VERSION` by `torch-cuda`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{portable, tools};

pub const PYTEST: &[&str] = &["pytest==9.2.0", "pytest-timeout==2.4.0"];
pub const MATURIN: &str = "maturin==1.16.0";
const TOOLS: &[&str] = &[MATURIN, "mypy==2.5.0", "ruff==0.17.8", "numpy"];
const CRATE: &str = "crates/hostpin-py";

#[derive(Debug, clap::Args)]
pub struct Args {}

fn environment(sh: &Shell) -> Result<PathBuf> {
    tools::venv(sh, "python", &[PYTEST, TOOLS].concat())
}

/// Makes `target/python`, from which a debug build can be imported, and returns it.
pub fn develop(sh: &Shell) -> Result<PathBuf> {
    tools::build_workspace(sh)?;
    let folder = tools::target().join("python");
    let package = folder.join("hostpin");
    fs::create_dir_all(&package)?;
    for entry in fs::read_dir(tools::root().join(CRATE).join("python/hostpin"))? {
        let entry = entry?;
        let link = package.join(entry.file_name());
        if entry.file_name() != "__pycache__" && !link.exists() {
            symlink(entry.path(), link)?;
        }
    }
    let hook = folder.join("_hostpin_run");
    if !hook.exists() {
        symlink(tools::root().join(CRATE).join("python/_hostpin_run"), hook)?;
    }
    // Writing over a library would crash a process that has it loaded.
    let fresh = package.join("_native.new");
    fs::copy(tools::target().join("debug/libhostpin_py.so"), &fresh)?;
    fs::rename(fresh, package.join("_native.abi3.so"))?;
    Ok(folder)
}

/// Builds the wheel, and returns a folder from which it can be imported.
pub fn unpacked_wheel(sh: &Shell) -> Result<PathBuf> {
    let (wheel, package) = (build_wheel(sh)?, tools::target().join("unpacked-wheel"));
    sh.remove_path(&package)?;
    cmd!(sh, "python3 -m zipfile -e {wheel} {package}").run()?;
    Ok(package)
}

/// Runs each of `tests` on `package`, in a process of its own, with the Python in `prefix`.
pub fn pytest(sh: &Shell, prefix: &Path, package: &Path, tests: &[&str]) -> Result<()> {
    hostpin_testkit::simulators_dir();
    let mut failed = tests.to_vec();
    failed.retain(|name| {
        let pytest = cmd!(sh, "{prefix}/bin/python -m pytest -q {CRATE}/tests/{name}");
        // Packages are installed without bytecode, so each new process would compile them again.
        let pytest = pytest.env_remove("PYTHONDONTWRITEBYTECODE");
        pytest.env("PYTHONPATH", package).run().is_err()
    });
    ensure!(failed.is_empty(), "tests failed in {}", failed.join(", "));
    Ok(())
}

/// The `python` suite. A debug build adds little to what `cargo test` has built.
pub fn suite(sh: &Shell) -> Result<()> {
    pytest(sh, &environment(sh)?, &develop(sh)?, &["core"])
}

/// The `wheel` suite: the package as pip installs it.
pub fn wheel_suite(sh: &Shell) -> Result<()> {
    let tests = ["packaging/test_without_pytorch.py"];
    pytest(sh, &environment(sh)?, &unpacked_wheel(sh)?, &tests)
}

/// Checks all of the repository's Python.
pub fn lint(sh: &Shell) -> Result<()> {
    let prefix = environment(sh)?;
    cmd!(sh, "{prefix}/bin/ruff check").run()?;
    cmd!(sh, "{prefix}/bin/ruff format --check").run()?;
    Ok(cmd!(sh, "{prefix}/bin/mypy").run()?)
}

pub fn wheel(sh: &Shell, _: &Args) -> Result<()> {
    println!("{}", build_wheel(sh)?.display());
    Ok(())
}

/// Builds the wheel, as the only file in `target/wheels`, and returns its path.
pub fn build_wheel(sh: &Shell) -> Result<PathBuf> {
    let prefix = environment(sh)?;
    let out = tools::target().join("wheels");
    sh.remove_path(&out)?;
    let tag = format!("manylinux_{}_{}", portable::GLIBC[0], portable::GLIBC[1]);
    let build = cmd!(sh, "{prefix}/bin/maturin build --release --locked -o {out}");
    portable::linking(sh, build.args(["--compatibility", &tag]))?.run()?;
    portable::check(sh, &tools::target().join("release/libhostpin_py.so"))?;
    sh.read_dir(&out)?.pop().context("maturin made no wheel")
}
