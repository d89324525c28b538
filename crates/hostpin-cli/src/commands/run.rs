//! `hostpin run`: starts a command whose Python processes adopt hostpin by themselves.
//!
//! All that this does is set variables, which reach every process below it. The Python package
//! acts on them, in `_hostpin_run`.

mod child;
mod summary;

use std::env;
use std::ffi::OsString;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path};
use std::process::Command;

use hostpin::Config;

use crate::failure::{Failure, Result};
use crate::output::Output;
use summary::Summary;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// At the end, write each process's peaks by tag, and what fell back, to standard error
    #[arg(long)]
    summary: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(args: Args, output: &Output) -> Result<()> {
    if output.is_json() {
        return Err(Failure::input(
            "run has no --json: standard output is the command's",
        ));
    }
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    command.env("HOSTPIN_RUN", "1");
    command.env("HOSTPIN_CONF", settings()?);
    command.envs(python_path().map(|path| ("PYTHONPATH", path)));
    let cannot_start = |why: io::Error| Failure {
        // These are a shell's statuses.
        status: match why.kind() {
            io::ErrorKind::NotFound => 127,
            _ => 126,
        },
        message: format!("cannot run {}: {why}", args.command[0].display()),
    };
    if !args.summary {
        return Err(cannot_start(command.exec()));
    }

    // The reports hold command lines, which are not for other users.
    let folder = tempfile::Builder::new()
        .prefix("hostpin-run-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir();
    let folder = folder.map_err(|why| {
        Failure::job(format!(
            "cannot make a folder for the summary: {why}; name another place in TMPDIR"
        ))
    })?;
    command.env("_HOSTPIN_SUMMARY", folder.path());
    let mut summary = Summary::default();
    let status = child::supervise(command, || summary.read_ledger()).map_err(cannot_start)?;
    summary.read_reports(folder.path());
    drop(folder);
    let _ = write!(io::stderr(), "{summary}");
    child::end_as(status)
}

/// The user's `HOSTPIN_CONF`, after the defaults that it may override.
fn settings() -> Result<String> {
    // This names the variable in its error.
    Config::from_env()?;
    let defaults = "node_budget:75%,share_on_fork:true";
    let theirs = env::var("HOSTPIN_CONF").unwrap_or_default();
    let mut wanted = Config::default();
    wanted.apply(defaults)?;
    wanted.apply(&theirs)?;
    // Text that is quoted as a whole cannot follow other text, and is spelled out.
    let (joined, mut read) = (format!("{defaults},{theirs}"), Config::default());
    Ok(match read.apply(&joined).is_ok() && read == wanted {
        true => joined,
        false => wanted.to_string(),
    })
}

/// If `PYTHONPATH` holds the package, that variable with the package's `sitecustomize` before it.
fn python_path() -> Option<OsString> {
    let folders = Vec::from_iter(env::split_paths(&env::var_os("PYTHONPATH")?));
    let hook = |folder: &Path| path::absolute(folder.join("_hostpin_run/path")).ok();
    let hook = (folders.iter().filter_map(|it| hook(it))).find(|hook| hook.is_dir())?;
    env::join_paths([hook].into_iter().chain(folders)).ok()
}
