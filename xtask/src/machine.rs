//! The `machine` suite: the Rust tests that only some machines can run.
//!
//! Rust's test runner cannot skip a test that has started. So these are ignored by `cargo test`,
//! and say with `hostpin_testkit::require` what they need. Where that is missing, this is skipped.

use anyhow::{Result, ensure};
use hostpin_testkit::CANNOT_RUN;
use xshell::{Cmd, Shell, cmd};

use crate::tools::Unavailable;

/// The name of each such test has this in it.
const NAMED: &str = "where_possible";

pub fn suite(sh: &Shell) -> Result<()> {
    let test = cmd!(sh, "cargo test --workspace --locked --tests --no-fail-fast");
    run(test.args(["--", "--ignored", NAMED]))
}

/// Runs `cargo test`, and reports a skip if the only tests that failed are those that cannot run.
pub fn run(test: Cmd<'_>) -> Result<()> {
    eprintln!("$ {test}");
    let ended = test.ignore_status().output()?;
    let report = String::from_utf8_lossy(&ended.stdout);
    print!("{}{report}", String::from_utf8_lossy(&ended.stderr));
    verdict(ended.status.success(), &report)
}

fn verdict(success: bool, report: &str) -> Result<()> {
    let count = |end| report.lines().filter(|it| it.ends_with(end)).count();
    let (passed, failed) = (count("... ok"), count("... FAILED"));
    let missing: Vec<_> = report
        .lines()
        .filter(|it| it.starts_with(CANNOT_RUN))
        .collect();
    ensure!(passed + failed > 0, "no test ran");
    if success {
        return Ok(());
    }
    ensure!(failed > 0 && failed == missing.len(), "a test failed");
    Err(Unavailable(missing.join("; ")).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unmet_need_is_a_skip_and_hides_no_failure() {
        let skipped = format!("test a ... ok\ntest b ... FAILED\n{CANNOT_RUN}no room\n");
        let is_skip = |report: &str| verdict(false, report).unwrap_err().is::<Unavailable>();
        assert!(is_skip(&skipped));
        assert!(!is_skip(&format!("{skipped}test c ... FAILED\n")));
        assert!(verdict(true, "test a ... ok\n").is_ok() && verdict(true, "").is_err());
    }
}
