//! Cuts a file into lines of UTF-8, in bounded memory, and numbers them as an editor does.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

pub(super) const LONGEST_LINE: usize = 1 << 20;
/// The byte that begins a terminal's codes, such as those for colour.
const ESCAPE: u8 = 0x1b;

pub(super) struct Lines<R> {
    text: BufReader<DecodeReaderBytes<R, Vec<u8>>>,
    line: Vec<u8>,
    /// How many lines have ended so far.
    ended: usize,
    after_carriage_return: bool,
    /// How many bytes of text have been read.
    pub(super) offset: u64,
}

/// A file that was open when its machine stopped can hold zeros where text never arrived.
fn ends_a_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r' | 0)
}

impl<R: Read> Lines<R> {
    pub(super) fn new(file: R) -> Self {
        let text = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(file);
        Self {
            text: BufReader::new(text),
            line: Vec::new(),
            ended: 0,
            after_carriage_return: false,
            offset: 0,
        }
    }

    /// The next line's number, and its text without a terminal's codes. Most empty lines are
    /// passed over.
    pub(super) fn next(&mut self) -> Result<Option<(usize, &[u8])>, String> {
        let number = self.ended + 1;
        self.line.clear();
        loop {
            let buffer = self.text.fill_buf().map_err(|why| why.to_string())?;
            if buffer.is_empty() {
                if self.line.is_empty() {
                    return Ok(None);
                }
                break;
            }
            let len = buffer.iter().position(ends_a_line).unwrap_or(buffer.len());
            self.line.extend_from_slice(&buffer[..len]);
            if self.line.len() > LONGEST_LINE {
                return Err(format!(
                    "line {number}: it is longer than 1 MiB, the limit for a line"
                ));
            }
            self.after_carriage_return &= len == 0;
            let mut used = len;
            for &end in buffer[len..].iter().take_while(|byte| ends_a_line(byte)) {
                let is_new = end == b'\r' || end == b'\n' && !self.after_carriage_return;
                self.ended += usize::from(is_new);
                self.after_carriage_return = end == b'\r';
                used += 1;
            }
            self.text.consume(used);
            self.offset += used as u64;
            if used > len {
                break;
            }
        }
        if self.line.contains(&ESCAPE) {
            self.line = anstream::adapter::strip_bytes(&self.line).into_vec();
        }
        Ok(Some((number, &self.line)))
    }
}
