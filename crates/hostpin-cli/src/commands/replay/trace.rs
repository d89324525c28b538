//! Reads a trace: CSV with the columns of RMM's allocation log, as written or as a spreadsheet
//! saves it. The whole file is checked before anything is allocated.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use csv::{ByteRecord, Reader, ReaderBuilder};
use encoding_rs::UTF_8;

use super::cells::{self, Sizes, quoted};

const LARGEST_FILE: u64 = 512 << 20;
/// The header lies within this many bytes of the start.
const HEAD: u64 = 64 << 10;
const NEEDED: [&str; 3] = ["action", "pointer", "size"];
const IGNORED: [&str; 3] = ["thread", "time", "stream"];

#[derive(Debug, Default)]
pub(super) struct Trace {
    pub(super) rows: Vec<Row>,
    /// The most blocks that are live at once. Each has a slot below this.
    pub(super) slots: usize,
    /// Allocations that failed when the trace was recorded.
    pub(super) failures: u64,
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

struct Header {
    delimiter: u8,
    /// The offset of the first row.
    end: usize,
    /// Where the needed columns are.
    columns: [usize; 3],
    /// A row with fewer cells was cut short, and one with more has a delimiter in a value.
    cells: std::ops::RangeInclusive<usize>,
}

fn records(text: &[u8], delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(text)
}

impl Header {
    fn find(text: &[u8]) -> Result<Self, String> {
        let mut nearest = NEEDED.to_vec();
        let mut end = 0;
        for line in
            text[..text.len().min(HEAD as usize)].split_inclusive(|byte| b"\r\n".contains(byte))
        {
            end += line.len();
            for delimiter in b",;\t|"
                .iter()
                .copied()
                .filter(|delimiter| line.contains(delimiter))
            {
                let record = records(line, delimiter)
                    .into_byte_records()
                    .flatten()
                    .next()
                    .unwrap_or_default();
                let names: Vec<_> = record
                    .iter()
                    .map(|cell| cells::text(cell).to_lowercase())
                    .collect();
                let position = |wanted: &str| names.iter().position(|name| name == wanted);
                let [Some(action), Some(pointer), Some(size)] = NEEDED.map(position) else {
                    let missing: Vec<_> = NEEDED
                        .into_iter()
                        .filter(|name| position(name).is_none())
                        .collect();
                    nearest = std::cmp::min_by_key(nearest, missing, Vec::len);
                    continue;
                };
                if let Some(twice) = NEEDED
                    .iter()
                    .find(|wanted| names.iter().filter(|name| name == wanted).count() > 1)
                {
                    return Err(format!("the header has two columns called {twice}"));
                }
                let last = NEEDED
                    .into_iter()
                    .chain(IGNORED)
                    .filter_map(position)
                    .max()
                    .unwrap_or(0);
                return Ok(Self {
                    delimiter,
                    end,
                    columns: [action, pointer, size],
                    cells: last + 1..=names.len(),
                });
            }
        }
        Err(format!(
            "no header in the first 64 KiB has the columns of a trace (missing: {}); \
             a trace is CSV that starts with Thread,Time,Action,Pointer,Size,Stream",
            nearest.join(", ")
        ))
    }
}

/// Counts lines as an editor does, whichever way they end.
struct Lines<'a> {
    text: &'a [u8],
    offset: usize,
    line: usize,
}

impl Lines<'_> {
    /// The line of the first record at or after `offset`, which never goes back.
    fn at(&mut self, offset: usize) -> usize {
        while let Some(&byte) = self.text.get(self.offset)
            && (self.offset < offset || byte == b'\r' || byte == b'\n')
        {
            self.offset += 1;
            self.line += usize::from(
                byte == b'\n' || byte == b'\r' && self.text.get(self.offset) != Some(&b'\n'),
            );
        }
        self.line
    }
}

#[derive(Default)]
struct Builder {
    trace: Trace,
    sizes: Sizes,
    /// The row that allocated each live pointer.
    live: HashMap<u64, Row>,
    vacant: Vec<usize>,
}

impl Trace {
    pub(super) fn read(path: &Path) -> Result<Self, String> {
        let too_large = || "it is larger than 512 MiB, the limit for a trace".to_owned();
        let file = File::open(path).map_err(|why| why.to_string())?;
        if file.metadata().is_ok_and(|it| it.len() > LARGEST_FILE) {
            return Err(too_large());
        }
        let read = |bytes: &mut Vec<u8>, most| {
            (&file)
                .take(most)
                .read_to_end(bytes)
                .map_err(|why| why.to_string())
        };
        // A pipe has no length, so what is no trace at all is refused by its start.
        let mut bytes = Vec::new();
        read(&mut bytes, HEAD)?;
        Header::find(UTF_8.decode(&bytes).0.as_bytes())?;
        read(&mut bytes, LARGEST_FILE)?;
        if bytes.len() as u64 > LARGEST_FILE {
            return Err(too_large());
        }
        Self::parse(UTF_8.decode(&bytes).0.as_bytes())
    }

    fn parse(text: &[u8]) -> Result<Self, String> {
        let header = Header::find(text)?;
        let mut reader = records(&text[header.end..], header.delimiter);
        let mut lines = Lines {
            text,
            offset: 0,
            line: 1,
        };
        let (mut builder, mut record) = (Builder::default(), ByteRecord::new());
        loop {
            let line = lines.at(header.end + reader.position().byte() as usize);
            let added = match reader.read_byte_record(&mut record) {
                Ok(true) => builder.add(&header, &record, line),
                Ok(false) => return Ok(builder.trace),
                Err(why) => Err(why.to_string()),
            };
            added.map_err(|why| format!("line {line}: {why}"))?;
        }
    }
}

impl Builder {
    fn add(&mut self, header: &Header, record: &ByteRecord, line: usize) -> Result<(), String> {
        let filled = |cell: &[u8]| !cells::text(cell).trim_matches('\x1a').is_empty();
        let [action, pointer, size] = header
            .columns
            .map(|column| cells::text(record.get(column).unwrap_or_default()));
        let is_comment = record.get(0).is_some_and(|first| first.starts_with(b"#"))
            && header
                .columns
                .iter()
                .all(|&column| column == 0 || !record.get(column).is_some_and(filled));
        if is_comment || action.eq_ignore_ascii_case("action") || !record.iter().any(filled) {
            return Ok(());
        }
        // A quote that is never closed takes in the rows below it.
        let swallows = |cell: &[u8]| {
            cell.contains(&header.delimiter) && cell.iter().any(|byte| b"\r\n".contains(byte))
        };
        if record.iter().take(*header.cells.start()).any(swallows) {
            return Err("a quote is not closed".to_owned());
        }
        let (has, wanted) = (record.len(), *header.cells.end());
        if has < *header.cells.start() || record.iter().skip(wanted).any(filled) {
            return Err(format!(
                "the header has {wanted} cells, and this row has {has}"
            ));
        }
        match &*action.to_lowercase() {
            "allocate" => {
                let size = self.sizes.read(&size)?;
                self.allocate(&pointer, size, line)
            }
            "free" => {
                let size = if size.is_empty() {
                    0
                } else {
                    self.sizes.read(&size)?
                };
                self.free(&pointer, size, line)
            }
            "allocate failure" => {
                self.trace.failures += 1;
                Ok(())
            }
            _ => Err(format!(
                "the action {} is not allocate, free or allocate failure",
                quoted(&action)
            )),
        }
    }

    fn allocate(&mut self, pointer: &str, size: u64, line: usize) -> Result<(), String> {
        let address = cells::pointer(pointer)?;
        // RMM gives every empty allocation the null pointer.
        if (address, size) == (0, 0) {
            return Ok(());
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
        match self.live.insert(address, row) {
            Some(earlier) => Err(format!(
                "{} was allocated on line {} and has not been freed",
                quoted(pointer),
                earlier.line
            )),
            None => Ok(()),
        }
    }

    fn free(&mut self, pointer: &str, size: u64, line: usize) -> Result<(), String> {
        let address = cells::pointer(pointer)?;
        match self.live.remove(&address) {
            Some(row) if size != 0 && size != row.size => Err(format!(
                "{} is freed with {size} bytes, but line {} allocated {}",
                quoted(pointer),
                row.line,
                row.size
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
            None => Err(format!(
                "{} is freed, but is not allocated",
                quoted(pointer)
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "A title\nThread,Time,Action,Pointer,Size,Stream\r\n1,0,allocate,0x10,\"1,024\",0\n\
        2,0,allocate,0x20,77.0,0\n\n1,0,allocate failure,(nil),9,0\n2,0,free,0x10,1024,0\n\
        1,0,allocate,0x10,5,0\n1,0,free,0x20,77,0\n";

    #[test]
    fn a_damaged_trace_is_refused_or_frees_only_what_it_allocated() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut read, mut refused) = (0, 0);
        for _ in 0..1500 {
            let mut bytes = SAMPLE.as_bytes().to_vec();
            for _ in 0..random.usize(1..4) {
                let (at, from) = (
                    random.usize(..bytes.len()),
                    random.usize(..SAMPLE.len() - 30),
                );
                let put = match random.u8(..4) {
                    0 => vec![random.u8(..)],
                    1 => random.choice(*b"\",;.\r\n#0").into_iter().collect(),
                    2 => SAMPLE.as_bytes()[from..][..random.usize(..30)].to_vec(),
                    _ => random
                        .choice([&b"\xff\xfe"[..], b"99999999999999999999", "’".as_bytes()])
                        .unwrap()
                        .to_vec(),
                };
                bytes.splice(at..bytes.len().min(at + random.usize(..3)), put);
            }
            match Trace::parse(UTF_8.decode(&bytes).0.as_bytes()) {
                Ok(trace) => {
                    let mut slots = vec![None; trace.slots];
                    for row in trace.rows {
                        let allocates = row.action == Action::Allocate;
                        let before =
                            std::mem::replace(&mut slots[row.slot], allocates.then_some(row.size));
                        assert_eq!(before, (!allocates).then_some(row.size));
                    }
                    read += 1;
                }
                Err(why) => {
                    assert!(why.starts_with("line ") || why.contains("header"), "{why}");
                    refused += 1;
                }
            }
        }
        assert!(
            read > 100 && refused > 100,
            "{read} read, {refused} refused"
        );
    }
}
