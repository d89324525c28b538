//! Reads a trace: CSV with the columns of RMM's allocation log, as written, as a spreadsheet saves
//! it, or amid a program's other output. The whole file is checked before anything is allocated.
//!
//! A line that is no row is skipped and counted, and so is the unfinished row that a crash leaves
//! at the end. Any other row that cannot be read is an error, since the figures would be wrong
//! without it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::cells::Splitter;
use super::header::{Header, Line};
use super::lines::{LONGEST_LINE, Lines};
use super::trace::{Builder, Trace};

const LARGEST_FILE: u64 = 512 << 20;

pub(super) fn read(path: &Path) -> Result<Trace, String> {
    let too_large = || "it is larger than 512 MiB, the limit for a trace".to_owned();
    let file = File::open(path).map_err(|why| why.to_string())?;
    if file.metadata().is_ok_and(|it| it.len() > LARGEST_FILE) {
        return Err(too_large());
    }
    // A pipe has no length, so it is measured as it is read.
    let mut file = file.take(LARGEST_FILE + 1);
    let trace = parse(&mut file);
    match file.limit() {
        0 => Err(too_large()),
        _ => trace,
    }
}

fn parse(file: impl Read) -> Result<Trace, String> {
    let mut lines = Lines::new(file);
    let header = Header::find(&mut lines)?;
    let mut reader = Reader {
        splitter: Splitter::new(header.delimiter),
        builder: Builder::default(),
        open: None,
        partial: None,
        header,
    };
    reader.builder.trace.skipped.lines = reader.header.lines_above;
    while let Some((number, text)) = lines.next()? {
        reader.add_line(number, text)?;
    }
    reader.close_quote()?;
    reader.end_run();
    Ok(reader.builder.trace)
}

struct Reader {
    header: Header,
    splitter: Splitter,
    builder: Builder,
    open: Option<OpenQuote>,
    /// The error for a row with too few cells, which stands only if another row follows.
    partial: Option<String>,
}

/// Lines that end inside a quote. They begin a spreadsheet's row with a line break in a cell, or
/// are a program's output with a stray quote, which must not take in the rows below it.
struct OpenQuote {
    number: usize,
    lines: u64,
    text: Vec<u8>,
}

impl Reader {
    fn add_line(&mut self, number: usize, text: &[u8]) -> Result<(), String> {
        if let Some(open) = &mut self.open {
            let line = self.header.classify(&self.splitter.split(text).0);
            let closes = text.iter().filter(|&&byte| byte == b'"').count() % 2 == 1;
            let continues = match line {
                Line::Blank | Line::Other => true,
                Line::Partial(_) | Line::Bad(_) => closes,
                Line::Header | Line::Row { .. } => false,
            };
            if continues && open.text.len() < LONGEST_LINE {
                open.lines += u64::from(!matches!(line, Line::Blank));
                open.text.push(b'\n');
                open.text.extend_from_slice(text);
                return if closes { self.close_quote() } else { Ok(()) };
            }
            let above = self.header.classify(&self.splitter.split(&open.text).0);
            if matches!(above, Line::Row { .. } | Line::Bad(_)) {
                return Err(format!("line {}: a quote is not closed", open.number));
            }
            self.close_quote()?;
        }
        self.add(number, text, None)
    }

    fn close_quote(&mut self) -> Result<(), String> {
        let open = self.open.take();
        open.map_or(Ok(()), |it| self.add(it.number, &it.text, Some(it.lines)))
    }

    /// Takes in one line, or as many as were `joined` for the sake of a quote.
    fn add(&mut self, number: usize, text: &[u8], joined: Option<u64>) -> Result<(), String> {
        let (cells, is_open) = self.splitter.split(text);
        if is_open && joined.is_none() {
            self.open = Some(OpenQuote {
                number,
                lines: 1,
                text: text.to_vec(),
            });
            return Ok(());
        }
        let here = |why| format!("line {number}: {why}");
        match (self.header.classify(&cells), &self.partial) {
            (Line::Blank, _) => {}
            (Line::Other, _) => self.builder.trace.skipped.lines += joined.unwrap_or(1),
            (Line::Header, _) => {
                self.builder.latest_header = number;
                self.end_run();
            }
            (_, Some(why)) => return Err(format!("{why}; only the last row may be cut short")),
            (Line::Partial(why), _) => self.partial = Some(here(why)),
            (Line::Bad(why), _) => return Err(here(why)),
            (
                Line::Row {
                    event,
                    pointer,
                    size,
                },
                _,
            ) => (self.builder.add(event, pointer, size, number)).map_err(here)?,
        }
        Ok(())
    }

    fn end_run(&mut self) {
        if let Some(why) = self.partial.take() {
            log::warn!("{why}; it was cut short, and is skipped");
            self.builder.trace.skipped.partial_rows += 1;
        }
    }
}

#[cfg(test)]
mod tests;
