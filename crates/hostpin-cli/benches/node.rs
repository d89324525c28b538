//! Times pinning a slab with 256 processes in the node's ledger, beside a process without one, and
//! then `hostpin ps`. The ledger is the benchmark's own, and the limits are this machine's.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use hostpin::{Accelerator, Backing, PinOptions, Policy, Tag};

const PROCESSES: usize = 256;
const SLAB: usize = 2 << 20;
const ROUNDS: usize = 1001;

/// Holds a little, and answers each line with the microseconds that a pool took to pin a slab.
fn serve() -> hostpin::Result<()> {
    let host = Accelerator::open("host")?;
    let options = PinOptions::default()
        .policy(Policy::Require)
        .tag(Tag::new("cache")?);
    let _held = host.region(Backing::Anonymous(64 << 10), &options)?;
    println!("0");
    for _ in io::stdin().lines() {
        let started = Instant::now();
        let buffer = host.alloc::<u8>(SLAB)?;
        let micros = started.elapsed().as_secs_f64() * 1e6;
        drop(buffer);
        hostpin::trim()?;
        println!("{micros}");
    }
    Ok(())
}

struct Worker(Child, BufReader<ChildStdout>);

impl Worker {
    fn start(settings: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("serve").env("HOSTPIN_CONF", settings);
        let mut child = (command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()).unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut worker = Self(child, output);
        worker.answer();
        worker
    }

    fn answer(&mut self) -> f64 {
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        line.trim().parse().unwrap()
    }

    fn pin_a_slab(&mut self) -> f64 {
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
        self.answer()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> hostpin::Result<()> {
    if std::env::args().any(|argument| argument == "serve") {
        return serve();
    }
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    for name in ["proc", "sys"] {
        symlink(Path::new("/").join(name), root.path().join(name)).unwrap();
    }
    let settings = format!("sysroot:{},pin:require", root.path().display());
    let _others = Vec::from_iter((2..PROCESSES).map(|_| Worker::start(&settings)));
    let arms = ["ledger:off", "ledger:on", "node_budget:75%"];
    let mut workers = arms.map(|arm| Worker::start(&format!("{settings},{arm}")));
    // They take turns, so that other work on the machine slows all alike.
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| workers.each_mut().map(Worker::pin_a_slab)));
    for (index, arm) in arms.iter().enumerate() {
        let took = median(rounds.iter().map(|round| round[index]));
        let more = median(rounds.iter().map(|round| round[index] - round[0]));
        println!("a slab of 2 MiB with {arm}: {took:.0} µs, {more:+.0} µs");
    }

    let mut ps = Command::new(env!("CARGO_BIN_EXE_hostpin"));
    ps.args(["ps", "--json"]).env("HOSTPIN_CONF", &settings);
    let seconds = median((0..21).map(|_| {
        let (started, output) = (Instant::now(), ps.output().unwrap());
        let seconds = started.elapsed().as_secs_f64();
        let node: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(node["processes"].as_array().unwrap().len(), PROCESSES);
        seconds
    }));
    println!(
        "hostpin ps with {PROCESSES} processes: {:.1} ms",
        seconds * 1e3
    );
    Ok(())
}
