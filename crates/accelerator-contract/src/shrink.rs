//! Cuts a failing random program down, by running parts of it in fresh processes.
//!
//! A driver that has failed cannot be trusted with another attempt, and may have crashed or hung.

use std::time::{Duration, Instant};

use crate::CheckResult;
use crate::child::{Announced, Told};
use crate::programs::REPLAY;

/// How long shrinking may take, unless a check's own limit is lower.
const TIME: Duration = Duration::from_secs(30);
/// How long an attempt's program may take before it is taken to hang.
const PATIENCE: Duration = Duration::from_secs(2);

fn replay_of(name: &str, parts: &[usize]) -> String {
    let parts: Vec<_> = parts.iter().map(usize::to_string).collect();
    format!("{name}/{}", parts.join(","))
}

/// Adds the program called `name` to `result`, which is its failure, in the shortest form found.
///
/// `attempt` runs the check with this value of [`REPLAY`], and this long for a program.
pub fn shrink(
    result: &mut CheckResult,
    name: &str,
    hung: bool,
    limit: Duration,
    mut attempt: impl FnMut(&str, Duration) -> (CheckResult, Told),
) {
    let began = Instant::now();
    // An attempt may only be slow, so a hang counts only where the failure was one.
    let mut fails = |replay: &str| {
        let (tried, told) = attempt(replay, PATIENCE.min(limit));
        let program = told.program?;
        (tried.outcome.is_failure() && (hung || !told.hung)).then_some((tried, program))
    };
    let (seed, number) = name.split_once('/').unwrap_or_default();
    let Some(mut best) = (0..3).find_map(|_| fails(name)) else {
        result.program = Some(format!(
            "number {number} of seed {seed}. It passes alone, so it needs the earlier ones or rare timing"
        ));
        return;
    };

    // Each pass tries to drop every stretch of `width` parts, from the end. Passes of single parts
    // are repeated while they succeed.
    let mut width = best.1.parts.len().div_ceil(2);
    while width > 0 {
        let (before, mut end) = (best.1.parts.len(), best.1.parts.len());
        while end > 0 && began.elapsed() < TIME.min(limit) {
            let (parts, start) = (&best.1.parts, end.saturating_sub(width));
            let rest = [&parts[..start], &parts[end.min(parts.len())..]].concat();
            if let Some(shorter) = fails(&replay_of(name, &rest)) {
                best = shorter;
            }
            end = start.min(best.1.parts.len());
        }
        if width > 1 || best.1.parts.len() == before {
            width /= 2;
        }
    }

    let (tried, Announced { parts, listing, .. }) = best;
    let replay = replay_of(name, &parts);
    result.program = Some(format!(
        "number {number} of seed {seed}, shrunk. {REPLAY}={replay} runs it alone\n{listing}"
    ));
    if !hung {
        (result.outcome, result.output) = (tried.outcome, tried.output);
    }
}
