//! What each cache holds at its peak, and pins in all, as multiples of a trace's peak of live bytes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hostpin::{Accelerator, PoolOptions};
use hostpin_pool_models::{Kind, Op, Outcome, held_by_powers_of_two, simulate, worst};

use crate::peer::Peer;

/// The policy's rules were chosen on seeds below these.
const SEEDS: std::ops::Range<u64> = 1000..1200;

/// Reads a trace just as it was recorded.
fn read(path: &Path) -> Result<Vec<Op>> {
    let (mut numbers, mut next, mut ops) = (HashMap::new(), 0.., Vec::new());
    for row in csv::Reader::from_path(path)?.deserialize() {
        let (_, _, action, pointer, size, _): (String, String, String, String, usize, String) =
            row?;
        if action == "allocate" {
            numbers.insert(pointer, next.next());
            ops.push(Op::Allocate(size));
        } else if action == "free" {
            let number = numbers.remove(&pointer).flatten();
            ops.push(Op::Free(
                number.with_context(|| format!("{pointer} is not allocated"))?,
            ));
        }
    }
    Ok(ops)
}

fn run<B>(ops: &[Op], alloc: impl Fn(usize) -> hostpin::Result<B>) -> Result<()> {
    let mut blocks = Vec::new();
    for &op in ops {
        match op {
            Op::Allocate(len) => blocks.push(Some(alloc(len)?)),
            Op::Free(number) => blocks[number] = None,
        }
    }
    Ok(())
}

pub fn traces(gpu: Accelerator, peer: &Peer, files: &[PathBuf]) -> Result<()> {
    let mut traces = Vec::new();
    for path in files {
        let name = path.file_stem().unwrap_or_default().display().to_string();
        traces.push((
            name,
            read(path).with_context(|| path.display().to_string())?,
        ));
    }
    if files.is_empty() {
        traces.extend(Kind::ALL.map(|kind| (format!("{kind:?}"), kind.generate(SEEDS.start))));
    }
    let registered = || hostpin::stats().map(|stats| stats.drivers[gpu.driver()].registered_bytes);
    println!("\nTraces, as multiples of the peak of live bytes");
    println!(
        "{:<24}{:>12}{:>14}{:>14}{:>16}",
        "", "peak live", "PyTorch held", "hostpin held", "hostpin pinned"
    );
    for (name, ops) in traces {
        hostpin::trim()?;
        let (pool, cache, before) = (
            gpu.new_pool(PoolOptions::default())?,
            peer.cache(),
            registered()?,
        );
        run(&ops, |len| Ok(cache.alloc(len)))?;
        run(&ops, |len| pool.alloc::<u8>(len))?;
        let stats = pool.stats()?;
        let live = hostpin::format_size(stats.requested.peak);
        let [theirs, ours, pinned] = [
            cache.peak_held() as u64,
            stats.held.peak,
            registered()? - before,
        ]
        .map(|bytes| bytes as f64 / stats.requested.peak as f64);
        println!("{name:<24}{live:>12}{theirs:>14.3}{ours:>14.3}{pinned:>16.2}");
    }
    Ok(())
}

/// How many searches look for the worst pattern, and how many changes each tries.
const SEARCHES: u64 = 20;
const CHANGES: usize = 1000;

pub fn policy() {
    let count = SEEDS.count();
    println!("\nThe policy alone, with no memory behind it, on {count} traces of each kind");
    println!("Each figure is the median, the 90th percentile and the worst");
    println!(
        "{:<24}{:>20}{:>20}{:>20}",
        "", "held", "pinned", "powers of two hold"
    );
    for kind in Kind::ALL {
        let costs = SEEDS.map(|seed| {
            let ops = kind.generate(seed);
            let outcome = simulate(&ops);
            [outcome.held, outcome.pinned, held_by_powers_of_two(&ops)]
        });
        let mut costs: Vec<_> = costs.collect();
        let [held, pinned, theirs] = [0, 1, 2].map(|column| {
            costs.sort_by(|a, b| a[column].total_cmp(&b[column]));
            let ranks = [count / 2, count * 9 / 10, count - 1];
            ranks
                .map(|rank| format!("{:.2}", costs[rank][column]))
                .join(" ")
        });
        println!(
            "{:<24}{held:>20}{pinned:>20}{theirs:>20}",
            format!("{kind:?}")
        );
    }
    search("holds", |outcome| outcome.held);
    search("pins", |outcome| outcome.pinned);
}

fn search(verb: &str, cost: fn(&Outcome) -> f64) {
    let found = (0..SEARCHES).map(|seed| worst(seed, CHANGES, cost));
    if let Some((pattern, outcome)) = found.max_by(|a, b| cost(&a.1).total_cmp(&cost(&b.1))) {
        let (held, pinned) = (outcome.held, outcome.pinned);
        let theirs = held_by_powers_of_two(&pattern.generate());
        println!("\nThe pattern found that {verb} most: {pattern:?}");
        println!("It holds {held:.2} and pins {pinned:.2}; powers of two hold {theirs:.2}");
    }
}
