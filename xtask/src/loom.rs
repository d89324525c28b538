//! The `loom` suite: the library compiled with loom's locks, and the models that then run in it.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::sanitize::test_binary;

const LIBRARY: [&str; 8] = [
    "--locked",
    "-p",
    "hostpin",
    "--lib",
    "--profile=test",
    "--no-default-features",
    "--features",
    "host",
];

pub fn suite(sh: &Shell) -> Result<()> {
    // Only the library gets the flag, so its dependencies are not built again for it.
    let build = cmd!(
        sh,
        "cargo rustc {LIBRARY...} --message-format=json-render-diagnostics"
    );
    let messages = build.args(["--", "--cfg", "loom"]).read()?;
    let binary = test_binary(&messages, "hostpin").context("Cargo built no test binary")?;
    Ok(cmd!(sh, "{binary} interleavings::").run()?)
}
