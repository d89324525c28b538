//! Checks, orders and merges the parts of a batched copy. This is arithmetic alone.

use accelerator_api::Direction;

use crate::base::{Error, Result};

/// One block of a batched copy, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Part {
    /// Where it begins in the host's memory.
    pub host_offset: usize,
    /// Where it begins in the device's memory.
    pub device_offset: usize,
    /// How long it is.
    pub len: usize,
}

impl Part {
    /// `len` bytes, at these offsets.
    pub const fn new(host_offset: usize, device_offset: usize, len: usize) -> Self {
        Self {
            host_offset,
            device_offset,
            len,
        }
    }
}

/// The same bytes as `parts` in as few parts as may be, none empty, in the destination's order.
///
/// Parts run in any order, so two that write the same byte are refused.
pub(super) fn tidy(
    parts: &[Part],
    direction: Direction,
    host_len: usize,
    device_len: usize,
) -> Result<Vec<Part>> {
    let mut tidied = Vec::with_capacity(parts.len());
    for (index, part) in parts.iter().enumerate() {
        for (side, offset, room) in [
            ("host", part.host_offset, host_len),
            ("device", part.device_offset, device_len),
        ] {
            if offset.checked_add(part.len).is_none_or(|end| end > room) {
                let len = part.len;
                return Err(Error::invalid(format!(
                    "part {index}: {len} bytes at offset {offset} do not fit the {side}'s {room} bytes"
                )));
            }
        }
        tidied.extend((part.len > 0).then_some(*part));
    }
    let destination = |part: &Part| match direction {
        Direction::Upload => part.device_offset,
        Direction::Download => part.host_offset,
    };
    tidied.sort_unstable_by_key(destination);
    if let Some(pair) = tidied
        .windows(2)
        .find(|pair| destination(&pair[0]) + pair[0].len > destination(&pair[1]))
    {
        return Err(Error::invalid(format!(
            "two parts write to offset {}",
            destination(&pair[1])
        )));
    }
    tidied.dedup_by(|next, last| {
        let follows = last.host_offset + last.len == next.host_offset
            && last.device_offset + last.len == next.device_offset;
        last.len += if follows { next.len } else { 0 };
        follows
    });
    Ok(tidied)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_merge_only_where_both_ends_follow() {
        let parts = [
            Part::new(8, 108, 8),
            Part::new(50, 116, 4),
            Part::new(0, 100, 8),
            Part::new(3, 3, 0),
        ];
        let tidied = tidy(&parts, Direction::Upload, 64, 128).unwrap();
        assert_eq!(tidied, [Part::new(0, 100, 16), Part::new(50, 116, 4)]);
    }

    #[test]
    fn a_source_may_repeat_but_a_destination_may_not() {
        let parts = [Part::new(0, 0, 8), Part::new(4, 16, 8)];
        assert_eq!(tidy(&parts, Direction::Upload, 64, 64).unwrap().len(), 2);
        assert_eq!(
            tidy(&parts, Direction::Download, 64, 64)
                .unwrap_err()
                .to_string(),
            "two parts write to offset 4"
        );
    }

    #[test]
    fn a_part_past_either_end_is_named() {
        let error = |part| {
            tidy(&[Part::new(0, 0, 1), part], Direction::Upload, 64, 32)
                .unwrap_err()
                .to_string()
        };
        assert!(
            error(Part::new(0, 31, 2))
                .starts_with("part 1: 2 bytes at offset 31 do not fit the device's")
        );
        assert!(error(Part::new(usize::MAX, 1, 2)).contains("the host's 64 bytes"));
    }
}
