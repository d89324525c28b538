//! The policy against the bounds and figures in `docs/pool.md`.

use crate::{Kind, Op, Pattern, held_by_powers_of_two, simulate, worst};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Checks the bounds that hold for every trace.
fn check_bounds(ops: &[Op], name: &str) {
    let (mut given_up, mut most_held, mut largest, mut held) = (0_usize, 0, 0, 0);
    for grown in simulate(ops).growths {
        let (block, peak) = (grown.block, grown.peak);
        let [ceiling, in_a_climb] = [peak / 2, peak / 2 + peak]
            .map(|forgiven| peak + (peak / 16).max(given_up.saturating_sub(forgiven) / 5));
        let least = block.max(peak / 128);
        let holds = [
            (block..=least.max(8 * block)).contains(&grown.slab),
            grown.held <= ceiling || grown.slab <= least,
            grown.held <= ceiling.max(peak + peak / 4) + least || grown.useless == 0,
            grown.released == 0 || held + block > in_a_climb,
        ];
        assert_eq!(holds, [true; 4], "{name}: {grown:?}, ceiling {ceiling}");

        (given_up, held) = (given_up + grown.released, grown.held);
        (most_held, largest) = (most_held.max(held), largest.max(block));
        let allowed = peak / 2 + peak + 5 * (most_held + largest - peak) + most_held;
        assert!(given_up <= allowed, "{name}: {given_up} went by {grown:?}");
    }
}

#[test]
fn the_bounds_hold_on_every_kind_on_random_patterns_and_on_those_that_a_search_finds() {
    for (kind, seed) in Kind::ALL
        .into_iter()
        .flat_map(|kind| [kind; 4].into_iter().zip(0..))
    {
        check_bounds(&kind.generate(seed), &format!("{kind:?} {seed}"));
    }
    let found = (0..2).map(|seed| worst(seed, 30, |outcome| outcome.pinned).0);
    for pattern in (0..60).map(Pattern::random).chain(found) {
        check_bounds(&pattern.generate(), &format!("{pattern:?}"));
    }
}

#[test]
fn most_traces_of_each_kind_hold_and_pin_little_and_less_than_powers_of_two() {
    const SEEDS: usize = 20;
    for kind in Kind::ALL {
        let (held, pinned, at_least) = match kind {
            Kind::OffloadFixed | Kind::Optimizer => (1.1, 1.1, SEEDS),
            Kind::OffloadVarlen => (1.1, 4.0, SEEDS * 9 / 10),
            Kind::KvSwap | Kind::Loader => (1.35, 4.0, SEEDS * 2 / 5),
            Kind::Phases => (2.2, 6.0, SEEDS * 4 / 5),
            _ => (1.6, 6.0, SEEDS * 4 / 5),
        };
        let within = (0..SEEDS as u64).filter(|&seed| {
            let ops = kind.generate(seed);
            let outcome = simulate(&ops);
            let theirs = held_by_powers_of_two(&ops).max(1.1);
            outcome.held <= theirs.min(held) && outcome.pinned <= pinned
        });
        let within = within.count();
        assert!(within >= at_least, "{kind:?}: only {within} of {SEEDS}");
    }
}

#[test]
fn a_step_in_which_no_slab_goes_or_is_opened_is_the_last_to_pin() {
    const STEPS: usize = 12;
    let mut warm_after_two = 0;
    for seed in 0..60 {
        let ops = Kind::RandomStep.generate(seed);
        let (mut pins, mut changes) = ([false; STEPS], [false; STEPS]);
        for grown in simulate(&ops).growths {
            let step = grown.op * STEPS / ops.len();
            pins[step] = true;
            changes[step] |= grown.released > 0 || grown.opened;
        }
        let settled = changes.iter().position(|changed| !changed).unwrap();
        assert!(
            !pins[settled + 1..].contains(&true),
            "seed {seed}: {pins:?}"
        );
        warm_after_two += usize::from(!pins[2..].contains(&true));
    }
    assert!(warm_after_two >= 54, "{warm_after_two} of 60");
}

#[test]
fn a_step_that_only_saves_pins_nothing_after_the_first() {
    for seed in 0..40 {
        let ops = Kind::OffloadFixed.generate(seed);
        let first_free = ops.iter().position(|op| matches!(op, Op::Free(_)));
        let last = simulate(&ops).growths.pop().map(|grown| grown.op);
        assert!(last < first_free, "seed {seed}");
    }
}

#[test]
fn a_climb_gives_up_an_idle_slab_that_was_made_for_a_much_larger_block() {
    let mut ops = vec![Op::Allocate(64 * MIB), Op::Free(0)];
    ops.extend([Op::Allocate(512 * KIB); 64]);
    assert_eq!(simulate(&ops).growths.pop().unwrap().held, 32 * MIB);
}

#[test]
fn a_large_block_that_comes_once_gets_no_more_than_it_needs() {
    let mut ops = Kind::FewBlocks.generate(0);
    ops.push(Op::Allocate(64 << 30));
    assert_eq!(simulate(&ops).growths.pop().unwrap().slab, 64 << 30);
}

#[test]
fn small_blocks_keep_out_of_a_large_slab_until_they_have_pinned_half_as_much() {
    let pinned = |count| {
        let mut ops = vec![Op::Allocate(64 * MIB), Op::Free(0)];
        // Every other block is freed, so that this is no climb.
        let small = Op::Allocate(512 * KIB);
        ops.extend((1..count).flat_map(|pair| [small, small, Op::Free(2 * pair)]));
        simulate(&ops).growths.pop().unwrap().held
    };
    assert_eq!([16, 64, 192].map(pinned), [72 * MIB, 96 * MIB, 96 * MIB]);
}
