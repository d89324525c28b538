//! Cuts a range into the pieces that the driver is given. This is arithmetic alone.

use std::ops::Range;

use crate::base::{Error, Result};

/// A guard against a chunk size typed in the wrong unit.
const MAX_CHUNKS: usize = 1 << 20;

/// What limits the pieces.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rules {
    /// The page size, or the driver's alignment where that is larger.
    pub(crate) page: usize,
    /// The driver's alignment: a power of two, at most `page`.
    pub(crate) alignment: usize,
    /// The driver's largest registration.
    pub(crate) max: Option<usize>,
    /// The size of chunk that the caller asked for.
    pub(crate) chunk: Option<usize>,
    /// Borders lie at multiples of this from the start.
    pub(crate) record: Option<usize>,
    /// Whether a border between registrations matters to copies, as it does not with `mlock`.
    pub(crate) seams_matter: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) range: Range<usize>,
    /// It is one unit of alignment that the range covers only in part, so a neighbour may share it.
    pub(crate) edge: bool,
}

#[derive(Debug)]
pub(crate) struct Plan {
    /// In address order, with no gap.
    pub(crate) pieces: Vec<Piece>,
    /// The chunks as the caller sees them: they cover exactly the range.
    pub(crate) chunks: Vec<Range<usize>>,
}

pub(crate) fn plan(range: Range<usize>, rules: &Rules) -> Result<Plan> {
    let Range { start, end } = range;
    let step = chunk_size(end - start, rules)?;
    if (end - start).div_ceil(step) > MAX_CHUNKS {
        return Err(Error::invalid(format!(
            "chunks of {step} bytes would make more than {MAX_CHUNKS} registrations"
        )));
    }
    let asked: Vec<_> = range
        .step_by(step)
        .map(|from| from..end.min(from.saturating_add(step)))
        .collect();

    let down = |address: usize| address & !(rules.alignment - 1);
    let up = |address: usize| address.next_multiple_of(rules.alignment);
    let mut borders = Vec::with_capacity(4 + asked.len());
    borders.extend([down(start), up(start), down(end), up(end)]);
    borders.extend(asked.iter().map(|chunk| down(chunk.start)));
    borders.sort_unstable();
    borders.dedup();
    let pieces: Vec<_> = borders
        .windows(2)
        .map(|pair| Piece {
            range: pair[0]..pair[1],
            edge: pair[0] < start || pair[1] > end,
        })
        .collect();
    if !rules.seams_matter {
        return Ok(Plan {
            pieces,
            chunks: asked,
        });
    }
    let chunks: Vec<_> = pieces
        .iter()
        .map(|piece| piece.range.start.max(start)..piece.range.end.min(end))
        .collect();
    if let Some(record) = rules.record
        && chunks
            .iter()
            .any(|chunk| (chunk.start - start) % record != 0)
    {
        return Err(Error::invalid(format!(
            "records of {record} bytes would be split: this driver needs the range to start and end \
             at multiples of {} bytes",
            rules.alignment
        )));
    }
    Ok(Plan { pieces, chunks })
}

/// The distance between borders: no more than was asked, unless one record needs more.
fn chunk_size(len: usize, rules: &Rules) -> Result<usize> {
    if rules.chunk == Some(0) || rules.record == Some(0) {
        return Err(Error::invalid("a chunk or record size must be more than 0"));
    }
    let max = rules.max.unwrap_or(usize::MAX);
    let wanted = rules.chunk.unwrap_or(max).min(max);
    if len <= wanted {
        return Ok(len);
    }
    let record = rules.record.unwrap_or(1);
    // Borders on pages are safest. Failing that, any that the driver's alignment allows will do.
    let on_pages =
        common_multiple(record, rules.page).filter(|&unit| unit <= wanted.max(rules.page));
    let unit = on_pages
        .or(common_multiple(record, rules.alignment))
        .filter(|&unit| unit.min(len) <= max);
    let unit = unit.ok_or_else(|| {
        Error::invalid(format!(
            "records of {record} bytes do not fit the driver's largest registration, {max} bytes"
        ))
    })?;
    Ok((wanted / unit).max(1) * unit)
}

/// The least common multiple of `number` and a power of two.
pub(crate) fn common_multiple(number: usize, power: usize) -> Option<usize> {
    number.checked_mul(power >> number.trailing_zeros().min(power.trailing_zeros()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const BYTES: Rules = Rules {
        page: 4096,
        alignment: 1,
        max: None,
        chunk: None,
        record: None,
        seams_matter: true,
    };

    #[test]
    fn two_tebibytes_are_cut_on_records_and_pages() {
        let (start, len, record) = (1 << 44, 2 << 40, 3 * 5 * 1024);
        let rules = Rules {
            max: Some(256 << 30),
            chunk: Some(1 << 30),
            record: Some(record),
            ..BYTES
        };
        let plan = plan(start..start + len, &rules).unwrap();
        assert_eq!(plan.chunks.len(), 2049);
        assert_eq!(plan.chunks.iter().map(Range::len).sum::<usize>(), len);
        for chunk in plan.chunks {
            assert!(chunk.len() <= 1 << 30);
            assert_eq!(((chunk.start - start) % record, chunk.start % 4096), (0, 0));
        }
    }

    #[test]
    fn a_range_is_whole_until_it_passes_the_drivers_limit() {
        let rules = Rules {
            max: Some(1 << 20),
            ..BYTES
        };
        let count = |len: usize| plan(4097..4097 + len, &rules).unwrap().pieces.len();
        assert_eq!((count(1 << 20), count((1 << 20) + 1)), (1, 2));
    }

    #[test]
    fn impossible_chunks_are_refused() {
        let refused = |rules| plan(4096..1 << 40, &rules).is_err();
        assert!(refused(Rules {
            chunk: Some(0),
            ..BYTES
        }));
        assert!(refused(Rules {
            chunk: Some(64),
            ..BYTES
        }));
        assert!(refused(Rules {
            max: Some(1 << 30),
            record: Some(2 << 30),
            ..BYTES
        }));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn pieces_cover_the_range_within_the_rules(
            start in 4096_usize..20_000,
            len in 1_usize..200_000,
            alignment in prop::sample::select(vec![1_usize, 64, 4096]),
            max in prop::option::of(4096_usize..100_000),
            chunk in prop::option::of(1_usize..100_000),
            record in prop::option::of(1_usize..3000),
        ) {
            let rules = Rules { alignment, max, chunk, record, ..BYTES };
            let Ok(plan) = plan(start..start + len, &rules) else {
                prop_assert!(record.is_some());
                return Ok(());
            };
            let mut at = start / alignment * alignment;
            for piece in &plan.pieces {
                prop_assert_eq!(piece.range.start, at);
                at = piece.range.end;
                prop_assert_eq!(at % alignment, 0);
                prop_assert!(piece.range.len() <= max.unwrap_or(usize::MAX));
                prop_assert!(!piece.edge || piece.range.len() == alignment);
                prop_assert_eq!(piece.edge, piece.range.start < start || at > start + len);
            }
            prop_assert_eq!(at, (start + len).next_multiple_of(alignment));
            prop_assert!(plan.chunks.iter().all(|chunk| (chunk.start - start) % record.unwrap_or(1) == 0));
        }
    }
}
