//! 32 processes pin, free and fork under one `node_budget`, and are killed and stopped at random.
//!
//! `NODE_STORM_KILLS` makes it longer, and `STORM_SEED` picks another.

use std::time::Duration;
use std::{env, fs, thread};

use hostpin::{Accelerator, AllocOptions, Backing, ErrorKind, Policy};

use super::worker::fork_an_idler;
use super::{UNIT, Worker, on_a_node_for};
use crate::rig::required;

const WORKERS: usize = 32;
const CAP: u64 = 60 * UNIT;

/// What a worker's second thread does until it is killed.
pub fn churn(gpu: Accelerator, seed: u64) {
    let (mut random, mut held) = (fastrand::Rng::with_seed(seed), Vec::<Box<dyn Send>>::new());
    let strict = AllocOptions::default().policy(Policy::Require);
    loop {
        let len = random.usize(1..8 * UNIT as usize);
        let outcome = match random.u32(..200) {
            0 => {
                fork_an_idler(200);
                Ok(())
            }
            1..10 => gpu
                .alloc_with::<u8>(len, &strict)
                .map(|it| held.push(Box::new(it))),
            10..25 => gpu
                .region(Backing::Memfd(len), &required())
                .map(|it| held.push(Box::new(it))),
            25..90 => gpu
                .region(Backing::Anonymous(len), &required())
                .map(|it| held.push(Box::new(it))),
            _ => {
                held.pop();
                hostpin::trim()
            }
        };
        if outcome
            .as_ref()
            .is_err_and(|error| error.kind() != ErrorKind::OverBudget)
        {
            eprintln!("{outcome:?}");
            std::process::abort();
        }
        // The pause leaves the machine to other tests.
        thread::sleep(Duration::from_micros(random.u64(..8000)));
    }
}

/// What the kernel says that a worker has locked.
fn locked_by(worker: &Worker) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", worker.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmLck:"));
    line.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<u64>()
        .unwrap()
        * 1024
}

#[test]
fn the_total_never_passes_the_cap_nobody_hangs_and_the_ledger_ends_at_zero() {
    let number = |name, default| env::var(name).map_or(default, |it| it.parse().unwrap());
    let (kills, seed): (u64, u64) = (number("NODE_STORM_KILLS", 100), number("STORM_SEED", 1));
    on_a_node_for(Duration::from_secs(120 + kills), |node| {
        node.set_available(10_000);
        let mut random = fastrand::Rng::with_seed(seed);
        let start = |seed: u32| {
            let mut worker = node.worker(&format!("node_budget:{CAP}"));
            worker.tell(&format!("churn {seed}"));
            (worker, false)
        };
        let mut workers = Vec::from_iter((0..WORKERS).map(|_| start(random.u32(..))));
        let (mut killed, mut stops, mut audits, mut most) = (0, 0, 0, 0);
        while killed < kills {
            let chosen = &mut workers[random.usize(..WORKERS)];
            match (random.u32(..100), &mut *chosen) {
                (0..40, (worker, _)) => {
                    worker.kill();
                    (*chosen, killed) = (start(random.u32(..)), killed + 1);
                }
                (40..85, (worker, is_stopped)) => {
                    if *is_stopped {
                        worker.resume()
                    } else {
                        worker.stop()
                    }
                    (*is_stopped, stops) = (!*is_stopped, stops + u64::from(!*is_stopped));
                }
                // Whoever is stopped, and wherever, a running worker gets its answer.
                (85..95, (worker, false)) => {
                    let answer = worker.ask("pin 1");
                    assert!(
                        answer == "ok" || answer.contains("node's budget"),
                        "{answer}"
                    );
                    worker.does("free");
                    assert_eq!(worker.ask("warnings"), "0");
                }
                // With everyone stopped, the kernel's counts are those of one moment.
                _ => {
                    let running = || workers.iter().filter(|(_, is_stopped)| !is_stopped);
                    running().for_each(|(worker, _)| worker.stop());
                    let locked: u64 = workers.iter().map(|(worker, _)| locked_by(worker)).sum();
                    let listed = node.stats().pinned_bytes;
                    assert!(
                        locked <= listed && listed <= CAP,
                        "{locked} locked, {listed} listed"
                    );
                    running().for_each(|(worker, _)| worker.resume());
                    (audits, most) = (audits + 1, most.max(locked));
                }
            }
            let stats = node.stats();
            assert!(
                stats.pinned_bytes <= CAP && stats.ledger_problem.is_none(),
                "{stats:?}"
            );
        }
        println!(
            "{killed} kills, {stops} stops, {audits} audits; at most {most} of {CAP} bytes were locked"
        );
        assert!(most > CAP / 2, "the storm never came near the cap");
        workers.iter_mut().for_each(|(worker, _)| worker.kill());
        hostpin_testkit::wait_until("the ledger to be empty", || {
            node.stats().processes.is_empty()
        });
        node.worker(&format!("node_budget:{CAP}")).does("pin 60");
    });
}
