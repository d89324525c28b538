//! A trace in memory, in which each free has been paired with its allocation.

use std::collections::HashMap;

use serde::Serialize;

use super::cells::{self, Sizes, quoted};
use super::header::Event;

#[derive(Debug, Default)]
pub(super) struct Trace {
    pub(super) rows: Vec<Row>,
    /// The most blocks that are live at once. Each has a slot below this.
    pub(super) slots: usize,
    pub(super) skipped: Skipped,
}

/// What the file holds and the replay leaves out.
#[derive(Debug, Default, Clone, Copy, Serialize)]
pub(super) struct Skipped {
    /// Allocations that failed when the trace was recorded.
    #[serde(rename = "skipped_failures")]
    pub(super) failures: u64,
    /// Lines that are not blank, a header or a row.
    #[serde(rename = "skipped_lines")]
    pub(super) lines: u64,
    #[serde(rename = "skipped_partial_rows")]
    pub(super) partial_rows: u64,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Row {
    pub(super) line: usize,
    pub(super) action: Action,
    pub(super) slot: usize,
    pub(super) size: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Allocate,
    Free,
}

#[derive(Default)]
pub(super) struct Builder {
    pub(super) trace: Trace,
    /// The line on which the header was last repeated, or 0.
    pub(super) latest_header: usize,
    sizes: Sizes,
    /// The row that allocated each live pointer.
    live: HashMap<u64, Row>,
    vacant: Vec<usize>,
    /// How many of the live blocks a reallocation has freed without naming them. Such a block is
    /// known only when its address is given out again.
    moved: usize,
}

impl Builder {
    pub(super) fn add(
        &mut self,
        event: Event,
        pointer: &str,
        size: &str,
        line: usize,
    ) -> Result<(), String> {
        if event == Event::Failure {
            self.trace.skipped.failures += 1;
            return Ok(());
        }
        let address = cells::pointer(pointer)?;
        if address == 0 && matches!(event, Event::Attempt | Event::Reallocate) {
            self.trace.skipped.failures += u64::from(size != "0");
            return Ok(());
        }
        let size = match size {
            "" if event == Event::Free => 0,
            size => self.sizes.read(size)?,
        };
        self.moved += usize::from(event == Event::Reallocate);
        match event {
            Event::Free => self.free(address, size, line),
            _ => self.allocate(address, size, line),
        }
        .map_err(|why| format!("{} {why}", quoted(pointer)))
    }

    fn allocate(&mut self, address: u64, size: u64, line: usize) -> Result<(), String> {
        // RMM gives every empty allocation the null pointer.
        if (address, size) == (0, 0) {
            return Ok(());
        }
        if let Some(earlier) = self.live.get(&address).map(|row| row.line) {
            if self.moved == 0 {
                let mut why = format!("was allocated on line {earlier} and has not been freed");
                if earlier < self.latest_header {
                    let second = self.latest_header;
                    why += &format!("; if another run starts on line {second}, replay it alone");
                }
                return Err(why);
            }
            self.moved -= 1;
            self.free(address, 0, line)?;
        }
        let slot = self.vacant.pop().unwrap_or(self.trace.slots);
        self.trace.slots = self.trace.slots.max(slot + 1);
        let row = Row {
            line,
            action: Action::Allocate,
            slot,
            size,
        };
        self.trace.rows.push(row);
        self.live.insert(address, row);
        Ok(())
    }

    fn free(&mut self, address: u64, size: u64, line: usize) -> Result<(), String> {
        match self.live.remove(&address) {
            Some(row) if size != 0 && size != row.size => Err(format!(
                "is freed with {size} bytes, but line {} allocated {}",
                row.line, row.size
            )),
            Some(row) => {
                self.vacant.push(row.slot);
                self.trace.rows.push(Row {
                    line,
                    action: Action::Free,
                    ..row
                });
                Ok(())
            }
            None if address == 0 => Ok(()),
            None => Err("is freed, but is not allocated".to_owned()),
        }
    }
}
