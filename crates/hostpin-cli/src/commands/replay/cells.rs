//! Reads the cells of a trace, as a program writes them or as a spreadsheet shows them.

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};

/// The most bytes that one block may have.
const LARGEST_BLOCK: u64 = 1 << 40;

/// Splits one line at a time into cells, so that a stray quote spoils no other line.
pub(super) struct Splitter {
    parser: Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
}

impl Splitter {
    pub(super) fn new(delimiter: u8) -> Self {
        Self {
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            text: Vec::new(),
            ends: Vec::new(),
        }
    }

    /// The cells of `line` without their padding, and whether it ends inside a quote.
    pub(super) fn split(&mut self, line: &[u8]) -> (Vec<&str>, bool) {
        self.parser.reset();
        self.text.resize(line.len() + 2, 0);
        self.ends.resize(line.len() + 2, 0);
        let (mut len, mut count, mut is_open) = (0, 0, false);
        // A line end finishes the record, unless a quote is open. Then only the input's end does.
        for input in [line, b"\n", b""] {
            is_open = input.is_empty() && line.contains(&b'"');
            let (text, ends) = (&mut self.text[len..], &mut self.ends[count..]);
            let (result, _, written, ended) = self.parser.read_record(input, text, ends);
            (len, count) = (len + written, count + ended);
            if result != ReadRecordResult::InputEmpty {
                break;
            }
        }
        let mut start = 0;
        let cells = self.ends[..count].iter().map(|&end| {
            let cell = &self.text[std::mem::replace(&mut start, end)..end];
            str::from_utf8(cell)
                .unwrap_or_default()
                .trim_matches(is_padding)
        });
        (cells.collect(), is_open)
    }
}

/// Padding includes the marks that keep a spreadsheet from reading a number, and DOS's end of file.
fn is_padding(c: char) -> bool {
    is_space(c) || matches!(c, '"' | '\'' | '=' | '\u{feff}' | '\u{200b}' | '\x1a')
}

pub(super) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The no-break space of a Windows code page is not UTF-8, so it arrives as U+FFFD.
fn is_space(c: char) -> bool {
    c.is_whitespace() || c == char::REPLACEMENT_CHARACTER
}

/// A cell, short enough for a message.
pub(super) fn quoted(cell: &str) -> String {
    match cell.char_indices().nth(40) {
        Some((end, _)) => format!("{:?}…", &cell[..end]),
        None => format!("{cell:?}"),
    }
}

/// An address, which only serves to pair a free with its allocation.
pub(super) fn pointer(cell: &str) -> Result<u64, String> {
    let digits = cell.strip_prefix("0x").or(cell.strip_prefix("0X"));
    match digits.unwrap_or(cell) {
        "(nil)" => Ok(0),
        // A decimal address reads as another number, which pairs just as well.
        digits => u64::from_str_radix(digits, 16).or_else(|_| digits.parse()),
    }
    .map_err(|_| {
        format!(
            "the pointer {} is not an address, such as 0x7f00c0000000",
            quoted(cell)
        )
    })
}

/// Reads the sizes of one file, in which a point or a comma must keep one meaning.
#[derive(Default)]
pub(super) struct Sizes {
    groups: Option<char>,
    decimals: Option<char>,
}

impl Sizes {
    pub(super) fn read(&mut self, cell: &str) -> Result<u64, String> {
        let wrong = |why| format!("the size {} {why}", quoted(cell));
        let digits = self
            .digits(cell)
            .ok_or_else(|| wrong("is not a whole number of bytes, written in full"))?;
        if self.groups.is_some() && self.groups == self.decimals {
            return Err(wrong(
                "is unclear, since this file has one mark for both thousands and decimals",
            ));
        }
        let size = digits.parse().ok().filter(|&size| size <= LARGEST_BLOCK);
        size.ok_or_else(|| wrong("is above the limit of 1 TiB for one block"))
    }

    fn digits(&mut self, cell: &str) -> Option<String> {
        let mut whole = |text: &str| {
            let Some(mark) = text.chars().find(|c| !c.is_ascii_digit()) else {
                return is_digits(text).then(|| text.to_owned());
            };
            let mut groups = text.split(mark);
            let grouped = (is_space(mark) || ",.'’_".contains(mark))
                && groups.next().is_some_and(|first| {
                    is_digits(first) && first.len() <= 3 && !first.starts_with('0')
                })
                && groups.all(|group| is_digits(group) && group.len() == 3);
            grouped.then(|| {
                self.groups = Some(mark);
                text.replace(mark, "")
            })
        };
        let cell = cell.strip_prefix('+').unwrap_or(cell);
        whole(cell).or_else(|| {
            let before_zeros = cell.strip_suffix('0')?.trim_end_matches('0');
            let digits = whole(before_zeros.strip_suffix(['.', ','])?)?;
            self.decimals = before_zeros.chars().last();
            Some(digits)
        })
    }
}
