//! Compares what the project offers with what `records/` says that it has promised.
//!
//! A record is a set of lines, each a fact that a user may rely on. A line that is no longer true
//! is a break. A new line is an addition, which only needs recording.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::Shell;

use super::{Products, c_headers, command, json_keys, rust_api};

pub type Facts = BTreeSet<String>;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Which records [default: all]
    subjects: Vec<Subject>,
    /// Change nothing, and fail if a record is out of date
    #[arg(long)]
    check: bool,
    /// Also drop lines that no longer hold: for what was never released, or was only reworded
    #[arg(long, conflicts_with = "check")]
    allow_breaks: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Subject {
    C,
    Python,
    Rust,
    Command,
    Json,
    Formats,
}

impl Subject {
    /// Each record's name, and what is true now.
    fn observe(self, sh: &Shell, products: &Products) -> Result<Vec<(String, Facts)>> {
        let one = |name: &str, facts| Ok(vec![(name.to_owned(), facts)]);
        match self {
            Self::C => c_headers::facts(sh),
            Self::Python => one("python", python(sh)?),
            Self::Rust => rust_api::facts(sh),
            Self::Command => one("command", command::surface(products.command(sh)?)?),
            Self::Json => one("json", json_keys::facts(sh, products, &read(sh, "json")?)?),
            Self::Formats => one("formats", command::formats(sh, products)?),
        }
    }
}

fn python(sh: &Shell) -> Result<Facts> {
    let script = "xtask/src/release/python_api.py";
    let text = xshell::cmd!(sh, "python3 {script} crates/hostpin-py/python").read()?;
    Ok(lines(&text))
}

pub fn lines(text: &str) -> Facts {
    text.lines().map(str::to_owned).collect()
}

fn path(name: &str) -> String {
    format!("records/{name}.txt")
}

fn read(sh: &Shell, name: &str) -> Result<Facts> {
    if !sh.path_exists(path(name)) {
        return Ok(Facts::new());
    }
    Ok(lines(&sh.read_file(path(name))?))
}

pub fn check(sh: &Shell, products: &Products, subjects: &[Subject]) -> Result<()> {
    let args = Args {
        subjects: subjects.to_vec(),
        check: true,
        allow_breaks: false,
    };
    run(sh, products, &args)
}

pub fn run(sh: &Shell, products: &Products, args: &Args) -> Result<()> {
    let (mut broken, mut stale) = (Vec::new(), Vec::new());
    for subject in Subject::value_variants() {
        if !args.subjects.is_empty() && !args.subjects.contains(subject) {
            continue;
        }
        let observed = subject.observe(sh, products);
        for (name, now) in observed.with_context(|| format!("the {subject:?} records"))? {
            let (before, path) = (read(sh, &name)?, path(&name));
            let now = match subject {
                Subject::Rust => rust_api::spelled_as(&before, now, &name),
                _ => now,
            };
            if before == now {
                continue;
            }
            println!("{path}");
            before.difference(&now).for_each(|it| println!("  - {it}"));
            if !before.is_empty() {
                now.difference(&before).for_each(|it| println!("  + {it}"));
            }
            if !before.is_subset(&now) && !args.allow_breaks {
                broken.push(path);
            } else if args.check {
                stale.push(path);
            } else if now.is_empty() {
                sh.remove_path(path)?;
            } else {
                sh.write_file(path, Vec::from_iter(now).join("\n") + "\n")?;
            }
        }
    }
    ensure!(
        broken.is_empty(),
        "a break: the lines marked - in {} no longer hold; see docs/compatibility.md",
        broken.join(", ")
    );
    ensure!(
        stale.is_empty(),
        "nothing is broken, but the additions are not in {}; run cargo xtask records",
        stale.join(", ")
    );
    Ok(())
}
