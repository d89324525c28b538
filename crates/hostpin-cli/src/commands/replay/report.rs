//! What a replay found.

use std::fmt;

use hostpin::format_size;
use serde::Serialize;

use super::trace::Skipped;
use crate::subject::Subject;

#[derive(Debug, Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) subject: Subject,
    pub(super) allocations: u64,
    pub(super) peak_live_bytes: u64,
    pub(super) peak_held_bytes: u64,
    pub(super) power_of_two_bytes: u64,
    pub(super) registered_bytes: u64,
    pub(super) register_calls: u64,
    pub(super) register_seconds: f64,
    /// The worst state of any block, or `None` if there was none or nothing was to be pinned.
    pub(super) state: Option<&'static str>,
    pub(super) pageable_allocations: u64,
    pub(super) why_pageable: Option<String>,
    #[serde(flatten)]
    pub(super) skipped: Skipped,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.subject)?;
        writeln!(f, "{:<20}{:>10}", "allocations", self.allocations)?;
        writeln!(
            f,
            "{:<20}{:>10}",
            "peak live",
            format_size(self.peak_live_bytes)
        )?;
        let rows = [
            ("peak held", self.peak_held_bytes),
            ("with powers of two", self.power_of_two_bytes),
            ("registered in all", self.registered_bytes),
        ];
        for (name, bytes) in rows {
            let ratio = bytes as f64 / self.peak_live_bytes.max(1) as f64;
            writeln!(
                f,
                "{name:<20}{:>10}  {ratio:.2} × peak live",
                format_size(bytes)
            )?;
        }
        writeln!(
            f,
            "{:<20}{:>10}  in {:.3} s",
            "calls to register", self.register_calls, self.register_seconds
        )?;
        let skipped = [
            ("recorded failures", self.skipped.failures),
            ("other lines", self.skipped.lines),
            ("rows cut short", self.skipped.partial_rows),
        ];
        for (name, count) in skipped.into_iter().filter(|&(_, count)| count > 0) {
            writeln!(f, "{name:<20}{count:>10}  skipped")?;
        }
        if let Some(why) = &self.why_pageable {
            writeln!(
                f,
                "\n{} of {} allocations were not pinned: {why}",
                self.pageable_allocations, self.allocations
            )?;
            writeln!(
                f,
                "Pageable blocks are not pooled, so these figures do not show what the pool would hold."
            )?;
        }
        Ok(())
    }
}

/// A cache that rounds to powers of two and never splits, merges or releases, as PyTorch's does.
pub(super) struct PowersOfTwo {
    free: [u64; 64],
    pub(super) held: u64,
}

impl PowersOfTwo {
    pub(super) const EMPTY: Self = Self {
        free: [0; 64],
        held: 0,
    };

    fn free_of(&mut self, size: u64) -> &mut u64 {
        &mut self.free[size.next_power_of_two().ilog2() as usize]
    }

    pub(super) fn allocate(&mut self, size: u64) {
        match self.free_of(size) {
            _ if size == 0 => {}
            0 => self.held += size.next_power_of_two(),
            free => *free -= 1,
        }
    }

    pub(super) fn free(&mut self, size: u64) {
        *self.free_of(size) += u64::from(size > 0);
    }
}
