//! The arena against a list of its blocks.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use crate::arena::{Arena, Taken};
use crate::growth::any_fit;

#[derive(Debug, Clone)]
enum Step {
    Add(usize),
    Take { len: usize, align: usize },
    Give(usize),
    Halve(usize),
    RemoveIdle,
}

/// The free ranges of `slabs`, which touch, if ranges merge within a slab and never across two.
fn gaps(slabs: &[(usize, usize)], live: &[(Taken, usize)]) -> Vec<(usize, usize)> {
    let mut blocks: Vec<_> = live
        .iter()
        .map(|(taken, len)| (taken.start, *len))
        .collect();
    blocks.sort_unstable();
    let mut gaps = Vec::new();
    for &(mut from, end) in slabs {
        let inside = from..end;
        for &(start, len) in blocks.iter().filter(|block| inside.contains(&block.0)) {
            gaps.push((from, start));
            from = start + len;
        }
        gaps.push((from, end));
    }
    gaps
}

fn check_arena(steps: Vec<Step>) {
    let (mut arena, mut slabs, mut top) = (Arena::default(), Vec::new(), 64);
    let mut live: Vec<(Taken, usize)> = Vec::new();
    for step in steps {
        let free = gaps(&slabs, &live);
        match step {
            Step::Add(len) => {
                arena.add(top, len, 0, top);
                slabs.push((top, top + len));
                top += len;
            }
            Step::Take { len, align } => {
                let holds = |gap: &&(usize, usize)| gap.0.next_multiple_of(align) + len <= gap.1;
                let (idle, busy): (Vec<_>, Vec<_>) = free
                    .iter()
                    .filter(holds)
                    .partition(|gap| slabs.contains(gap));
                let size = |gap: &(usize, usize)| gap.1 - gap.0;
                let expected = busy.iter().map(size).min().or(idle.first().map(size));
                let gap = any_fit(&arena, len, align, true);
                assert_eq!(gap.map(|gap| gap.len), expected);
                if let Some(gap) = gap {
                    let taken = arena.take(gap, len, align);
                    assert!(taken.start.is_multiple_of(align));
                    assert!(
                        free.iter()
                            .any(|gap| gap.0 <= taken.start && taken.start + len <= gap.1)
                    );
                    live.push((taken, len));
                }
            }
            Step::Give(_) | Step::Halve(_) if live.is_empty() => {}
            Step::Halve(which) => {
                let which = which % live.len();
                let (taken, len) = &mut live[which];
                if *len > 64 {
                    *len = (*len / 2).next_multiple_of(64);
                    arena.shrink(taken.id, *len);
                }
            }
            Step::Give(which) => {
                let (taken, _) = live.swap_remove(which % live.len());
                let alone = live.iter().all(|(other, _)| other.slab != taken.slab);
                assert_eq!(arena.give(taken.id).is_some(), alone);
            }
            Step::RemoveIdle => {
                let idle: Vec<_> = arena.idle().collect();
                let removed: Vec<_> = idle.into_iter().map(|gap| arena.remove(gap)).collect();
                let expected = slabs.extract_if(.., |slab| free.contains(slab));
                assert_eq!(removed, expected.map(|slab| slab.0).collect::<Vec<_>>());
            }
        }
        assert_eq!(
            arena.held,
            slabs.iter().map(|slab| slab.1 - slab.0).sum::<usize>()
        );
        assert_eq!(arena.taken, live.iter().map(|(_, len)| len).sum::<usize>());
    }
}

#[test]
fn the_arena_fits_best_never_overlaps_and_merges_only_within_a_slab() {
    let step = prop_oneof![
        2 => (1..400_usize).prop_map(|units| Step::Add(units * 64)),
        20 => (1..100_usize, 6..12_u32).prop_map(|(units, shift)| Step::Take { len: units * 64, align: 1 << shift }),
        14 => any::<usize>().prop_map(Step::Give),
        2 => any::<usize>().prop_map(Step::Halve),
        1 => Just(Step::RemoveIdle),
    ];
    let config = Config {
        failure_persistence: None,
        ..Config::with_cases(200)
    };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha))
        .run(&prop::collection::vec(step, 1..200), |steps| {
            check_arena(steps);
            Ok(())
        })
        .unwrap();
}
