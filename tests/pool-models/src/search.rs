//! Looks for the pattern on which the policy does worst, by changing one a little at a time.

use crate::workloads::Builder;
use crate::{Op, Outcome, simulate};

const ROUNDS: usize = 400;
const LEAST: usize = 68 << 10;
const MOST: usize = 256 << 20;

/// A program that makes blocks of a few sorts, in rounds.
#[derive(Debug, Clone)]
pub struct Pattern([Sort; 3]);

/// Blocks that one place in a program asks for.
#[derive(Debug, Clone, Copy)]
struct Sort {
    /// Their size goes from the one to the other, by the same factor in each round.
    first_size: usize,
    last_size: usize,
    /// A block is smaller than that by up to this many percent.
    spread: usize,
    /// This many are made at once, every so many rounds.
    count: usize,
    period: usize,
    /// A block is freed after up to this many rounds. After 0, it is freed in its own.
    lifetime: usize,
}

impl Sort {
    fn random(random: &mut Builder) -> Self {
        Self {
            first_size: random.any_scale(LEAST, MOST),
            last_size: random.any_scale(LEAST, MOST),
            spread: random.any_scale(1, 100) - 1,
            count: random.any_scale(1, 16),
            period: random.any_scale(1, 100),
            lifetime: random.any_scale(1, 2 * ROUNDS) - 1,
        }
    }
}

impl Pattern {
    /// The pattern that `seed` stands for.
    pub fn random(seed: u64) -> Self {
        let mut random = Builder::new(seed);
        Self([(); 3].map(|()| Sort::random(&mut random)))
    }

    /// Its trace, which frees all that it allocates.
    pub fn generate(&self) -> Vec<Op> {
        let (mut trace, mut due) = (Builder::new(0), vec![Vec::new(); ROUNDS]);
        for round in 0..ROUNDS {
            for sort in self.0.iter().filter(|sort| round % sort.period == 0) {
                let factor = sort.last_size as f64 / sort.first_size as f64;
                let size = sort.first_size as f64 * factor.powf(round as f64 / ROUNDS as f64);
                for _ in 0..sort.count {
                    let part = 1.0 - trace.uniform() * sort.spread as f64 / 100.0;
                    let block = trace.allocate(LEAST.max((size * part) as usize));
                    let end = round + trace.between(0, sort.lifetime);
                    due[end.min(ROUNDS - 1)].push(block);
                }
            }
            trace.free(std::mem::take(&mut due[round]));
        }
        trace.finish()
    }

    fn changed(&self, random: &mut Builder) -> Self {
        let (mut pattern, other) = (self.clone(), Sort::random(random));
        let sort = &mut pattern.0[random.between(0, 2)];
        match random.between(0, 5) {
            0 => sort.first_size = other.first_size,
            1 => sort.last_size = other.last_size,
            2 => sort.spread = other.spread,
            3 => sort.count = other.count,
            4 => sort.period = other.period,
            _ => sort.lifetime = other.lifetime,
        }
        pattern
    }
}

/// The pattern of the highest `cost` that `steps` changes to that of `seed` lead to.
pub fn worst(seed: u64, steps: usize, cost: impl Fn(&Outcome) -> f64) -> (Pattern, Outcome) {
    let run = |pattern: Pattern| {
        let outcome = simulate(&pattern.generate());
        (pattern, outcome)
    };
    let (mut random, mut worst) = (Builder::new(!seed), run(Pattern::random(seed)));
    for _ in 0..steps {
        let next = run(worst.0.changed(&mut random));
        if cost(&next.1) >= cost(&worst.1) {
            worst = next;
        }
    }
    worst
}
