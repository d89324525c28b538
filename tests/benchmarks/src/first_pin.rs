//! A process's first pin, beside a bare C program. Every sample is a new process of `first_pin.c`.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

const TURNS: usize = 21;

fn milliseconds(program: &Path, arm: &str) -> Result<f64> {
    let output = Command::new(program).arg(arm).output()?;
    let why = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{arm} failed: {why}");
    Ok(String::from_utf8(output.stdout)?.trim().parse()?)
}

pub fn race(program: &Path) -> Result<()> {
    let (mut ours, mut bare) = (Vec::new(), Vec::new());
    for _ in 0..TURNS {
        ours.push(milliseconds(program, "hostpin")?);
        bare.push(milliseconds(program, "bare")?);
    }
    let [ours, bare] = [ours, bare].map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[TURNS / 2]
    });
    println!("\nA process's first pin of 1 GiB on the host driver, as the median of {TURNS}");
    println!(
        "hostpin {ours:.1} ms, bare C {bare:.1} ms: {:.2}×",
        ours / bare
    );
    Ok(())
}
