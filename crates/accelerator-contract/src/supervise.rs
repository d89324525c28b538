//! Starts the process for one check, and judges it however it ends.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::child::{MARK, Told};
use crate::programs::REPLAY;
use crate::shrink::shrink;
use crate::verdict::Stop;
use crate::{Check, CheckResult};

/// How much of the end of a driver's output is kept.
const OUTPUT_KEPT: usize = 16 << 10;
/// How long to wait for a killed child, or for a pipe that the driver's own child keeps open.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
struct Heard {
    told: Told,
    output: String,
}

/// Runs `check` in a process that `child` describes, and in more of them to shrink a random
/// program that fails. Also returns what else the first process said.
pub fn supervise(
    check: &Check,
    mut child: impl FnMut() -> Command,
    limit: Duration,
) -> (CheckResult, Told) {
    let (mut result, told) = run_once(check, child(), limit, limit);
    if let (true, Some(program)) = (result.outcome.is_failure(), &told.program) {
        shrink(
            &mut result,
            &program.name,
            told.hung,
            limit,
            |replay, patience| {
                let mut command = child();
                command.env(REPLAY, replay);
                run_once(check, command, limit, patience)
            },
        );
    }
    (result, told)
}

/// The process has `limit`, except that it has `patience` for each random program.
fn run_once(
    check: &Check,
    command: Command,
    limit: Duration,
    patience: Duration,
) -> (CheckResult, Told) {
    let (began, heard) = (Instant::now(), Arc::new(Mutex::new(Heard::default())));
    let overdue = || {
        let told = &heard.lock().unwrap_or_else(PoisonError::into_inner).told;
        let limit = told.program.as_ref().map_or(limit, |_| patience);
        told.clock.unwrap_or(began).elapsed() > limit
    };
    let ending = watch(command, overdue, Arc::clone(&heard));
    let mut heard = heard.lock().unwrap_or_else(PoisonError::into_inner);
    let Heard { mut told, output } = std::mem::take(&mut *heard);

    let said = told.outcome.take();
    let when = match said {
        Some(_) => "while exiting, after the check",
        None => "during the check",
    };
    let outcome = match (ending, said) {
        (Ok(Some(status)), Some(outcome)) if status.success() => outcome,
        (_, Some(outcome)) if outcome.is_failure() => outcome,
        (Ok(Some(status)), _) => {
            let actual = format!("the process ended {when} ({status})");
            Stop::failed("the driver does not crash or exit", actual).into()
        }
        (Ok(None), _) => {
            told.hung = true;
            let actual = format!("it hung {when}, and was killed");
            Stop::failed(format!("the check ends within {limit:?}"), actual).into()
        }
        (Err(error), _) => Stop::failed("the check's process starts", error).into(),
    };
    let result = CheckResult {
        duration: began.elapsed(),
        output,
        notes: std::mem::take(&mut told.notes),
        ..CheckResult::new(check.name(), check.rule(), outcome)
    };
    (result, told)
}

/// The child's exit status, or `None` if it ran out of time.
fn watch(
    mut command: Command,
    overdue: impl Fn() -> bool,
    heard: Arc<Mutex<Heard>>,
) -> io::Result<Option<ExitStatus>> {
    let (reader, writer) = io::pipe()?;
    let listener = thread::Builder::new().spawn(move || listen(reader, &heard))?;
    command.stdin(Stdio::null());
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // The command holds the pipe's writing end, which must close for the listener to finish.
    drop(command);

    let ended = |child: &mut Child| !matches!(child.try_wait(), Ok(None));
    within(Duration::MAX, || ended(&mut child) || overdue());
    let status = if ended(&mut child) {
        Some(child.wait()?)
    } else {
        child.kill()?;
        // A process that is stuck in a kernel driver cannot be killed, and must not hold us up.
        within(GRACE, || ended(&mut child));
        None
    };
    within(GRACE, || listener.is_finished());
    Ok(status)
}

fn within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > limit {
            return false;
        }
        thread::sleep((began.elapsed() / 8).min(Duration::from_millis(20)));
    }
    true
}

fn listen(pipe: PipeReader, heard: &Mutex<Heard>) {
    const LONGEST_LINE: u64 = 1 << 20;
    let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
    while let Ok(1..) = (&mut pipe).take(LONGEST_LINE).read_until(b'\n', &mut line) {
        let text = String::from_utf8_lossy(&line);
        let mut heard = heard.lock().unwrap_or_else(PoisonError::into_inner);
        let (output, message) = text.split_once(MARK).unwrap_or((&text, ""));
        if !message.is_empty() {
            heard.told.hear(message);
        }
        heard.output.push_str(output);
        let mut excess = heard.output.len().saturating_sub(OUTPUT_KEPT);
        while !heard.output.is_char_boundary(excess) {
            excess += 1;
        }
        heard.output.drain(..excess);
        line.clear();
    }
}
