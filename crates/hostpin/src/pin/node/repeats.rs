//! Spares the ledger a process that registers and releases one small range in a tight loop.
//!
//! Two writes would be half of what hostpin adds to each turn of such a loop. So once it has gone
//! on for a while, a grant is written only with the next change, and not at all if that change is
//! its release. The ledger is then at most one small range behind, and never where another process
//! has a say in the request.

/// The most bytes that may go unwritten.
const SMALL: u64 = 256 << 10;
/// How many turns make a loop.
const TURNS: u32 = 100;

#[derive(Debug, Default)]
pub(super) struct Repeats {
    /// The size of the last change, and whether it was a grant.
    last: (u64, bool),
    turns: u32,
}

impl Repeats {
    /// Notes a change, and says whether it continues a loop.
    pub(super) fn continues(&mut self, bytes: u64, is_grant: bool) -> bool {
        let undoes_the_last = bytes <= SMALL && self.last == (bytes, !is_grant);
        self.last = (bytes, is_grant);
        self.turns = match undoes_the_last {
            true => self.turns.saturating_add(is_grant.into()),
            false => 0,
        };
        self.turns > TURNS
    }

    /// Notes a pause. A loop that the scheduler has interrupted resumes after a few turns, and one
    /// that pauses at every turn never counts as tight.
    pub(super) fn pause(&mut self) {
        self.turns = self.turns.min(TURNS - 4);
    }

    /// Ends any loop, so that the next change is written.
    pub(super) fn end(&mut self) {
        self.turns = 0;
    }
}
