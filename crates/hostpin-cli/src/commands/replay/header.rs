//! Finds a trace's columns by their names, and tells its rows from a program's other output.

use std::io::Read;
use std::ops::RangeInclusive;

use super::cells::{Splitter, is_digits};
use super::lines::Lines;

/// The header lies within this many bytes of the start, so a large file that is no trace is
/// refused without being read to its end.
const HEAD: u64 = 16 << 20;

/// The words of one format, in lower case.
struct Format {
    /// The columns of the action, the pointer and the size.
    needed: [&'static str; 3],
    /// The other columns that every whole row has.
    ignored: &'static [&'static str],
    events: &'static [(&'static str, Event)],
}

/// hostpin's format, which RMM has written since 0.13.
static CURRENT: Format = Format {
    needed: ["action", "pointer", "size"],
    ignored: &["thread", "time", "stream"],
    events: &[
        ("allocate", Event::Allocate),
        ("free", Event::Free),
        ("allocate failure", Event::Failure),
    ],
};

/// The log of RMM's memory manager, which went in 0.15.
static EARLY: Format = Format {
    needed: ["event type", "address", "size (bytes)"],
    ignored: &["device id", "stream", "free memory"],
    events: &[
        ("alloc", Event::Attempt),
        ("free", Event::Free),
        ("realloc", Event::Reallocate),
    ],
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Event {
    Allocate,
    Free,
    Failure,
    /// An allocation, which failed if its pointer is null.
    Attempt,
    /// An attempt that also frees a block. The row gives only the new pointer.
    Reallocate,
}

/// What a line below the header is.
pub(super) enum Line<'a> {
    Blank,
    /// The header again, as each run of a program writes it.
    Header,
    /// Something else that the program printed.
    Other,
    /// A row that has too few cells, and a sentence that says so.
    Partial(String),
    /// A row that cannot be read, and why.
    Bad(String),
    Row {
        event: Event,
        pointer: &'a str,
        size: &'a str,
    },
}

pub(super) struct Header {
    pub(super) delimiter: u8,
    /// How many lines above it are not blank.
    pub(super) lines_above: u64,
    format: &'static Format,
    /// Where the needed columns are.
    columns: [usize; 3],
    time: Option<usize>,
    /// A row with fewer cells was cut short, and one with more has a delimiter in a value.
    cells: RangeInclusive<usize>,
}

impl Header {
    /// Reads `lines` up to and including the header.
    pub(super) fn find(lines: &mut Lines<impl Read>) -> Result<Self, String> {
        let mut splitters = b",;\t|".map(|delimiter| (delimiter, Splitter::new(delimiter)));
        let (mut nearest, mut lines_above) = (CURRENT.needed.to_vec(), 0);
        while lines.offset < HEAD
            && let Some((_, line)) = lines.next()?
        {
            let line = str::from_utf8(line)
                .unwrap_or_default()
                .to_ascii_lowercase();
            for format in [&CURRENT, &EARLY] {
                if !format.needed.iter().any(|name| line.contains(name)) {
                    continue;
                }
                for (delimiter, splitter) in &mut splitters {
                    let (names, _) = splitter.split(line.as_bytes());
                    let mut missing = format.needed.to_vec();
                    missing.retain(|name| !names.contains(name));
                    if missing.is_empty() {
                        return Self::new(format, *delimiter, &names, lines_above);
                    }
                    nearest = std::cmp::min_by_key(nearest, missing, Vec::len);
                }
            }
            lines_above += u64::from(!line.trim().is_empty());
        }
        Err(format!(
            "no header in the first 16 MiB has the columns of a trace (missing: {}); \
             a trace is CSV that starts with Thread,Time,Action,Pointer,Size,Stream",
            nearest.join(", ")
        ))
    }

    fn new(
        format: &'static Format,
        delimiter: u8,
        names: &[&str],
        lines_above: u64,
    ) -> Result<Self, String> {
        let position = |wanted: &str| names.iter().position(|name| *name == wanted);
        let is_twice = |wanted: &&str| names.iter().filter(|name| *name == wanted).count() > 1;
        if let Some(twice) = format.needed.into_iter().find(is_twice) {
            return Err(format!("the header has two columns called {twice}"));
        }
        let known = format.needed.iter().chain(format.ignored);
        let last = known.filter_map(|name| position(name)).max().unwrap_or(0);
        Ok(Self {
            delimiter,
            lines_above,
            format,
            columns: format.needed.map(|name| position(name).unwrap_or(0)),
            time: position("time"),
            cells: last + 1..=names.len(),
        })
    }

    pub(super) fn classify<'a>(&self, cells: &[&'a str]) -> Line<'a> {
        if cells.iter().all(|cell| cell.is_empty()) {
            return Line::Blank;
        }
        // Counting from the action's cell lines a row up, whatever was printed before it.
        let first = self.columns[0];
        let found = self.moved_action(cells).unwrap_or(first);
        let cell = |column: usize| cells.get(column + found - first).copied();
        let [action, pointer, size] = self.columns.map(|column| cell(column).unwrap_or(""));
        let (has, wanted) = (cells.len() + first - found, *self.cells.end());
        let is_whole = has >= *self.cells.start();

        if action.eq_ignore_ascii_case(self.format.needed[0]) {
            return Line::Header;
        }
        // One sign is not enough, because a program may print "free" or an address of its own.
        let event = self.event(action);
        let is_row = match event {
            Some(_) => is_address(pointer) || cells.iter().any(|cell| is_digits(cell)),
            None if is_whole && is_address(pointer) && is_digits(size) => true,
            None => self.has_time(cells) && self.could_begin_an_action(action),
        };
        if !is_row {
            let has_action = cells.iter().any(|cell| self.event(cell).is_some());
            if has_action && cells.iter().any(|cell| is_address(cell)) {
                return Line::Bad("its cells are not in the header's columns".to_owned());
            }
            return Line::Other;
        }
        let miscounted = || format!("the header has {wanted} cells, and this row has {has}");
        if !is_whole {
            return Line::Partial(miscounted());
        }
        if (wanted..has).any(|column| cell(column) != Some("")) {
            return Line::Bad(miscounted());
        }
        let Some(event) = event else {
            let words: Vec<_> = self.format.events.iter().map(|(word, _)| *word).collect();
            let (action, words) = (super::cells::quoted(action), words.join(", "));
            return Line::Bad(format!("the action {action} is not one of: {words}"));
        };
        Line::Row {
            event,
            pointer,
            size,
        }
    }

    fn event(&self, cell: &str) -> Option<Event> {
        let mut events = self.format.events.iter();
        let (_, event) = events.find(|(word, _)| word.eq_ignore_ascii_case(cell))?;
        Some(*event)
    }

    fn could_begin_an_action(&self, cell: &str) -> bool {
        let start: String = cell.chars().take(3).collect();
        (self.format.events.iter()).any(|(word, _)| word.starts_with(&start))
    }

    /// Where the action is, if text without a line end, such as a progress bar, has put delimiters
    /// before this row or before the header.
    fn moved_action(&self, cells: &[&str]) -> Option<usize> {
        let [action, pointer, size] = self.columns;
        let in_place = cells.get(action).and_then(|cell| self.event(cell));
        // A size before the action could itself be what holds the extra delimiter.
        if in_place.is_some() || self.has_time(cells) || pointer < action || size < action {
            return None;
        }
        let mut pairs = cells.iter().zip(cells.iter().skip(pointer - action));
        pairs.position(|(action, pointer)| self.event(action).is_some() && is_address(pointer))
    }

    /// Whether the time is in its column, as `HH:MM:SS` and a fraction.
    fn has_time(&self, cells: &[&str]) -> bool {
        let time = self.time.and_then(|column| cells.get(column));
        time.is_some_and(|time| {
            let parts = time.split([':', '.']);
            parts.clone().count() == 4 && parts.into_iter().all(is_digits)
        })
    }
}

fn is_address(cell: &str) -> bool {
    cell.starts_with("0x") || cell.starts_with("0X") || cell == "(nil)"
}
