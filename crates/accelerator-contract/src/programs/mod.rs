//! Random programs, run on the driver and compared with a model of the trait.
//!
//! A program is one or more scripts that run at once, each on a thread with buffers and events of
//! its own. They share the driver and two streams. `generate` makes a script from a seed, `model`
//! says what each step must find, and `run` makes the calls.
//!
//! The model refuses a step that the trait forbids, so whatever is left when parts of a script are
//! taken out is again a script that a right driver passes. That is how a failure is shrunk: the
//! suite starts a fresh process for each attempt, and names the parts to keep in [`REPLAY`].
//!
//! A run is a number of programs and not a time, so a slow machine checks as much as a quick one.

mod generate;
mod model;
mod noise;
mod run;
mod step;

use std::env;
use std::fmt::Write;
use std::str::FromStr;

use generate::{Limits, Theme, generate};
use model::{Expected, Model};
use run::{Fixtures, Runner};
use step::{Call, Step};

use crate::checks::on_threads;
use crate::child::{Announced, announce, note, withdraw};
use crate::rig::Rig;
use crate::verdict::{Stop, Verdict};

pub const SEED: &str = "ACCELERATOR_CONTRACT_SEED";
pub const PROGRAMS: &str = "ACCELERATOR_CONTRACT_PROGRAMS";
/// Names one program to run alone: `SEED/NUMBER`, or `SEED/NUMBER/PART,PART…` for some of it.
pub const REPLAY: &str = "ACCELERATOR_CONTRACT_REPLAY";

const DEFAULT_PROGRAMS: u64 = 128;
const MOST_SCRIPTS: usize = 3;
/// How often a replay runs its program, because a race is not lost every time.
const REPEATS: usize = 8;

/// Steps that the model accepts, each with what it must find.
type Script = Vec<(Step, Expected)>;

#[derive(Debug)]
pub struct Settings {
    seed: u64,
    programs: u64,
}

fn number<T: FromStr>(variable: &str, text: &str) -> Verdict<T> {
    let refuse = |_| {
        Stop::failed(
            format!("{variable} holds a whole number"),
            format!("it has {text:?}"),
        )
    };
    text.trim().parse().map_err(refuse)
}

impl Settings {
    pub fn from_environment() -> Verdict<Self> {
        let read =
            |variable, default| env::var(variable).map_or(Ok(default), |it| number(variable, &it));
        let (seed, programs) = (read(SEED, 0)?, read(PROGRAMS, DEFAULT_PROGRAMS)?);
        match programs {
            0 => Err(Stop::failed(format!("{PROGRAMS} is at least 1"), "it is 0")),
            _ => Ok(Self { seed, programs }),
        }
    }

    /// Whether the user has asked for more than the default.
    pub fn is_long_run(&self) -> bool {
        self.programs > DEFAULT_PROGRAMS
    }
}

#[derive(Debug, Default)]
struct Program {
    scripts: Vec<Script>,
    /// How many steps each script has before its clean-up.
    lengths: Vec<usize>,
    /// The numbers of the parts that it has. A part is a step, a run in a copy, or a step's threads.
    parts: Vec<usize>,
    demanding: bool,
}

impl Program {
    /// Takes those parts of a seed's program that `keep` and the model accept, and adds a clean-up.
    fn new(limits: &Limits, seed: u64, number: u64, keep: impl Fn(usize) -> bool) -> Self {
        let (mut program, mut next_part) = (Self::default(), 0);
        program.demanding = Theme::of(number).is_demanding();
        for steps in generate(limits, seed, number) {
            let (mut model, mut script) = (Model::new(), Script::new());
            for mut step in steps {
                let mut parts = Vec::new();
                let mut next_is_kept = || {
                    parts.extend(keep(next_part).then_some(next_part));
                    next_part += 1;
                    keep(next_part - 1)
                };
                let kept = next_is_kept();
                if step.threads > 0 && !next_is_kept() {
                    step.threads = 0;
                }
                if let Call::Copy {
                    runs,
                    batched: true,
                    ..
                } = &mut step.call
                {
                    runs.retain(|_| next_is_kept());
                }
                if let Some(expected) = kept.then(|| model.apply(&step.call)).flatten() {
                    script.push((step, expected));
                    program.parts.extend(parts);
                }
            }
            program.lengths.push(script.len());
            for call in model.clean_up() {
                let expected = model
                    .apply(&call)
                    .expect("the model allows its own clean-up");
                script.push((call.into(), expected));
            }
            program.scripts.push(script);
        }
        program
    }

    /// The scripts as text, with the waits of their clean-up, which can fail too.
    fn listing(&self) -> String {
        let mut text = String::new();
        let scripts = self
            .scripts
            .iter()
            .zip(&self.lengths)
            .filter(|(_, length)| **length > 0);
        let several = scripts.clone().count() > 1;
        for (number, (script, &length)) in scripts.enumerate() {
            let waits = |(step, _): &&(Step, _)| {
                matches!(
                    step.call,
                    Call::SynchronizeStream(_) | Call::SynchronizeEvent(_)
                )
            };
            // Writing to a string cannot fail.
            if several {
                let _ = writeln!(text, "thread {number}:");
            }
            for (step, _) in script[..length]
                .iter()
                .chain(script[length..].iter().take_while(waits))
            {
                let _ = writeln!(text, "  {step}");
            }
        }
        text
    }

    fn run(&self, rig: &Rig, fixtures: &Fixtures, shift: usize) -> Verdict {
        let run = |number: usize| {
            Runner::new(rig, fixtures, number, shift).run(&self.scripts[number], self.demanding)
        };
        match self.scripts.len() {
            1 => run(0),
            count => on_threads(count, run).map(drop),
        }
    }
}

pub fn check(rig: &Rig) -> Verdict {
    let Settings { seed, programs } = Settings::from_environment()?;
    let fixtures = Fixtures::new(rig)?;
    let limits = Limits::of(rig, &fixtures)?;
    if let Ok(name) = env::var(REPLAY) {
        return replay(rig, &fixtures, &limits, &name);
    }
    let (mut steps, mut cut_short, mut reason) = (0, 0, String::new());
    for number in 0..programs {
        let program = Program::new(&limits, seed, number, |_| true);
        let name = format!("{seed}/{number}");
        announce(&Announced {
            name,
            ..Announced::default()
        });
        match program.run(rig, &fixtures, 0) {
            Ok(()) => steps += program.scripts.iter().map(Vec::len).sum::<usize>(),
            Err(Stop::Unsupported(why)) => (cut_short, reason) = (cut_short + 1, why),
            Err(failure) => return Err(failure),
        }
    }
    withdraw();
    let mut summary = format!("seed {seed} gave {programs} programs with {steps} steps");
    if let Some((_, len)) = fixtures.largest {
        summary += &format!(", and device offsets up to {len}");
    }
    note(&summary);
    if cut_short > 0 {
        note(&format!(
            "{cut_short} of them ended early, the last because {reason}"
        ));
    }
    Ok(())
}

fn replay(rig: &Rig, fixtures: &Fixtures, limits: &Limits, name: &str) -> Verdict {
    let mut fields = name.splitn(3, '/');
    let mut field = || number(REPLAY, fields.next().unwrap_or_default());
    let (seed, index) = (field()?, field()?);
    let parts = fields
        .next()
        .map(|list| list.split(',').map(|it| number(REPLAY, it)).collect());
    let parts: Option<Vec<usize>> = parts.transpose()?;
    let keep = |part| parts.as_ref().is_none_or(|parts| parts.contains(&part));
    let program = Program::new(limits, seed, index, keep);
    let announced = Announced {
        name: format!("{seed}/{index}"),
        parts: program.parts.clone(),
        listing: program.listing(),
    };
    for repeat in 0..REPEATS {
        announce(&announced);
        program.run(rig, fixtures, repeat)?;
    }
    withdraw();
    note(&format!("only the program that {REPLAY} names was run"));
    Ok(())
}
