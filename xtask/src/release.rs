//! The `release` suite: the packages work as users get them, and no recorded promise is broken.

mod c_headers;
mod command;
mod json_keys;
mod oldest;
mod packages;
pub mod records;
mod rust_api;

use std::cell::OnceCell;
use std::fs;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use crate::{portable, tools};
use packages::Packages;
use records::Subject;

/// Each shell, and where it looks for a command's completions.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/hostpin"),
    ("fish", "share/fish/vendor_completions.d/hostpin.fish"),
    ("zsh", "share/zsh/site-functions/_hostpin"),
];

pub fn suite(sh: &Shell) -> Result<()> {
    // Each half leaves a core idle for much of its time, and they share no target folder.
    let beside = sh.clone();
    thread::scope(|scope| {
        let sources = scope.spawn(move || check_sources(&beside));
        let products = check_products(sh);
        let sources = sources.join().unwrap_or_else(|why| resume_unwind(why));
        // A missing tool must not hide a failure.
        products.and(sources)
    })
}

fn check_sources(sh: &Shell) -> Result<()> {
    oldest::check(sh)?;
    records::check(sh, &Products::default(), &[Subject::Rust])?;
    let deny = tools::conda(sh, "cargo-deny", &["--no-deps", "cargo-deny=0.19"])?;
    let check = cmd!(sh, "{deny}/bin/cargo-deny --locked check");
    Ok(check.args(["licenses", "bans", "sources"]).run()?)
}

fn check_products(sh: &Shell) -> Result<()> {
    let products = Products::default();
    packages::round_trip(sh, products.command(sh)?)?;
    let prefix = sh.create_temp_dir()?;
    ship(sh, products.command(sh)?, prefix.path())?;
    for (shell, file) in COMPLETIONS {
        let script = sh.read_file(prefix.path().join(file))?;
        ensure!(script.contains("roundtrip"), "{shell} completes no command");
    }
    products.packages(sh)?.run_readme(sh)?;
    // The reader's build makes every published crate, linked as `install` and the kit link them.
    let built = products.reader(sh)?;
    for file in ["hostpin", "libhostpin_c.so", "libaccelerator_musa.so"] {
        portable::check(sh, &built.with_file_name(file))?;
    }
    let mut subjects = Subject::value_variants().to_vec();
    subjects.retain(|it| *it != Subject::Rust);
    records::check(sh, &products, &subjects)
}

/// Installs the command and its completion scripts under `prefix`.
pub fn install_command(sh: &Shell, prefix: &Path, debug: bool) -> Result<()> {
    match debug {
        true => cmd!(sh, "cargo build -p hostpin-cli").run()?,
        false => portable::build_to_install(sh, "hostpin-cli", "hostpin")?,
    }
    let built = tools::target().join(if debug { "debug" } else { "release" });
    ship(sh, &built.join("hostpin"), &std::path::absolute(prefix)?)
}

fn ship(sh: &Shell, hostpin: &Path, prefix: &Path) -> Result<()> {
    // The old file may be running.
    let staged = sh.create_dir(prefix.join("bin"))?.join("hostpin.part");
    sh.copy_file(hostpin, &staged)?;
    fs::rename(&staged, staged.with_extension(""))?;
    for (shell, file) in COMPLETIONS {
        let script = cmd!(sh, "{hostpin} completions {shell}").read()?;
        sh.write_file(prefix.join(file), script + "\n")?;
    }
    Ok(())
}

/// What several checks use, each built when the first of them asks.
#[derive(Default)]
pub struct Products {
    command: OnceCell<PathBuf>,
    packages: OnceCell<Packages>,
    reader: OnceCell<PathBuf>,
}

impl Products {
    fn command(&self, sh: &Shell) -> Result<&Path> {
        Ok(once(&self.command, || packages::install_from_git(sh))?)
    }

    fn packages(&self, sh: &Shell) -> Result<&Packages> {
        once(&self.packages, || Packages::unpack(sh))
    }

    fn reader(&self, sh: &Shell) -> Result<&Path> {
        let build = || self.packages(sh)?.build_with_reader(sh);
        Ok(once(&self.reader, build)?)
    }
}

fn once<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(made) => Ok(made),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}

fn folder() -> PathBuf {
    tools::target().join("packaging")
}

/// Makes `cargo` build as little as it can, into the target folder called `name`.
fn cheaply<'a>(cargo: Cmd<'a>, name: &str) -> Cmd<'a> {
    cargo
        .env("CARGO_TARGET_DIR", folder().join(name))
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("CARGO_INCREMENTAL", "0")
}

/// The names of the crates that do not say `publish = false`.
fn published(sh: &Shell) -> Result<Vec<String>> {
    let metadata = cmd!(sh, "cargo metadata --no-deps --format-version 1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("no packages")?;
    let published = packages.iter().filter(|it| it["publish"].is_null());
    Ok(published
        .filter_map(|it| Some(it["name"].as_str()?.to_owned()))
        .collect())
}
