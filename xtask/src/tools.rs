//! Installs what a suite needs under `target/tools`, without root.
//!
//! Every function is cheap when its work is already done. A tool that cannot be had is an
//! [`Unavailable`] error, which the test runner reports as a skipped suite.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

/// Something that a suite needs could not be installed.
#[derive(Debug)]
pub struct Unavailable(pub String);

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unavailable {}

/// The root of the checkout.
pub fn root() -> PathBuf {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask).to_owned()
}

/// Where build products go.
pub fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Builds the libraries, the command and the examples for a suite. Selecting the whole workspace
/// gives every dependency the features that `cargo test` built it with, so nothing is built twice.
pub fn build_workspace(sh: &Shell) -> Result<()> {
    let build = cmd!(sh, "cargo build --workspace --locked --lib --examples");
    Ok(build.args(["--bin", "hostpin"]).run()?)
}

/// A conda-forge environment holding `specs`. Returns its prefix.
pub fn conda(sh: &Shell, name: &str, specs: &[&str]) -> Result<PathBuf> {
    install(name, specs, |prefix| {
        let cache = target().join("tools/mamba");
        let create = cmd!(sh, "micromamba create -q -y -r {cache} -p {prefix}");
        Ok(create.args(["-c", "conda-forge"]).args(specs).run()?)
    })
}

/// The machine's own program `name`, or else conda-forge's.
pub fn program(sh: &Shell, name: &str) -> Result<PathBuf> {
    match cmd!(sh, "{name} --version").quiet().output() {
        Ok(_) => Ok(name.into()),
        Err(_) => Ok(conda(sh, name, &[name])?.join("bin").join(name)),
    }
}

/// A Python virtual environment holding `specs`. Returns its prefix.
pub fn venv(sh: &Shell, name: &str, specs: &[&str]) -> Result<PathBuf> {
    install(name, specs, |prefix| {
        cmd!(sh, "python3 -m venv {prefix}").run()?;
        // A cache would keep gigabytes twice, and few of the files are ever imported.
        let install = cmd!(
            sh,
            "{prefix}/bin/pip install -q --no-cache-dir --no-compile"
        );
        Ok(install.args(specs).run()?)
    })
}

/// Runs `work` on an empty `target/tools/NAME`, unless it has succeeded for the same `specs`.
pub fn install(
    name: &str,
    specs: &[&str],
    work: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let tools = target().join("tools");
    fs::create_dir_all(&tools)?;
    let lock = File::create(tools.join(format!("{name}.lock")))?;
    lock.lock()?;

    let prefix = tools.join(name);
    let stamp = prefix.join(".installed");
    let wanted = specs.join(" ");
    if fs::read_to_string(&stamp).is_ok_and(|have| have == wanted) {
        return Ok(prefix);
    }
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    work(&prefix).map_err(|why| Unavailable(format!("cannot install {wanted}: {why:#}")))?;
    fs::create_dir_all(&prefix)?;
    fs::write(stamp, wanted)?;
    Ok(prefix)
}

/// PyTorch for the CPU with its headers, shared by the benchmarks and the `frameworks` suite.
pub fn pytorch(sh: &Shell) -> Result<PathBuf> {
    let specs = ["python=3.11", "pytorch-cpu=2.13", "numpy", "ninja", "pip"];
    conda(sh, "pytorch", &specs)
}
