//! How large the buffers are. This is arithmetic alone, once the limits have been read.

use hostpin::{Accelerator, MemoryKind, Result};

use crate::commands::MOST_MANAGED;

/// The most that one copy moves, and so all the device memory that a round trip needs.
const WINDOW: u64 = 64 << 20;
/// The least room that must be left for a window, or else pieces are quicker.
const SMALL_WINDOW: u64 = 1 << 20;
/// A multiple of every page size.
const GRAIN: u64 = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Layout {
    /// The buffer that the input is read into.
    pub(super) buffer: usize,
    /// The buffers that it passes through and comes back to.
    pub(super) window: usize,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Room {
    budget: u64,
    /// The budget, or `RLIMIT_MEMLOCK` where that is lower.
    pin_limit: u64,
    most_buffer: u64,
    most_window: u64,
    /// How many windows are in host memory.
    windows: u64,
}

impl Room {
    pub(super) fn of(accelerator: &Accelerator, kind: MemoryKind) -> Result<Self> {
        let (info, in_place) = (accelerator.info(), kind != MemoryKind::Pinned);
        // A device address covers one registration.
        let registration = info.max_registration.filter(|_| in_place);
        let mut most_buffer = registration.map_or(u64::MAX, |max| max as u64);
        if kind == MemoryKind::Managed {
            most_buffer = most_buffer.min(MOST_MANAGED);
        }
        let half_the_device = info
            .total_memory
            .map_or(WINDOW, |total| (total / 2).max(GRAIN));
        Ok(Self {
            budget: hostpin::stats()?.budget.limit_bytes,
            pin_limit: accelerator.pin_limit()?,
            most_buffer,
            most_window: WINDOW.min(half_the_device).min(most_buffer),
            windows: if in_place { 2 } else { 1 },
        })
    }

    /// One buffer of `len` bytes, if that can be pinned with room to spare for the windows.
    pub(super) fn whole(&self, len: u64) -> Option<Layout> {
        let left = self
            .pin_limit
            .checked_sub(len.checked_next_multiple_of(GRAIN)?)?;
        let each = left / self.windows / GRAIN * GRAIN;
        (each >= len.min(SMALL_WINDOW) && len <= self.most_buffer).then(|| Layout {
            buffer: len as usize,
            window: len.min(each).min(self.most_window) as usize,
        })
    }

    /// Pieces that fit the budget. They do not shrink to fit `RLIMIT_MEMLOCK`: the budget is a
    /// choice, but a limit too low for one piece is a fault of the machine's set-up, which the
    /// policy then reports as it would to any program.
    pub(super) fn pieces(&self, len: Option<u64>) -> Layout {
        let share = (self.budget / (1 + self.windows) / GRAIN * GRAIN).max(GRAIN);
        let piece = share.min(self.most_window).min(len.unwrap_or(u64::MAX)) as usize;
        Layout {
            buffer: piece,
            window: piece,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(budget: u64, windows: u64) -> Room {
        Room {
            budget,
            pin_limit: budget,
            most_buffer: u64::MAX,
            most_window: WINDOW,
            windows,
        }
    }

    #[test]
    fn every_layout_fits_the_budget_in_whole_pages() {
        for (budget, windows) in [(1 << 20, 1), (64_000_000, 1), (64 << 20, 2), (1 << 40, 2)] {
            let room = room(budget, windows);
            for len in [
                1,
                4097,
                budget / 2,
                budget - (1 << 20) + 1,
                budget,
                u64::MAX,
            ] {
                let Layout { buffer, window } = room.whole(len).unwrap_or(room.pieces(Some(len)));
                let pages = |len: usize| (len as u64).next_multiple_of(GRAIN);
                assert!(0 < window && window <= buffer && window as u64 <= WINDOW);
                assert!(
                    pages(buffer) + windows * pages(window) <= budget,
                    "{len} in {budget}"
                );
            }
        }
    }

    #[test]
    fn an_input_that_fits_gets_one_buffer_of_its_size() {
        let layout = room(9 << 30, 1).whole(8 << 30).unwrap();
        assert_eq!((layout.buffer, layout.window), (8 << 30, 64 << 20));
    }
}
