//! The ledger's bytes, in the machine's own byte order.
//!
//! | Offset | What |
//! |---|---|
//! | 0 | The header: [`MAGIC`] and the version, 8 bytes each. Every version begins so |
//! | [`notes_offset`] | A slot's notes: a checksum, a count of words, and those words |
//! | [`entry_offset`] | A slot's entry: 16 words, of which the first is a checksum |
//!
//! The entries come last, so that one read gets all that have ever been used and no more. The file
//! is sparse. A word is 8 bytes. Any change but words added to the notes' end takes a new [`VERSION`].

use crate::base::os::inspect::InFile;
use crate::base::system::Place;

pub(super) const MAGIC: [u8; 8] = *b"hostpin\n";
pub(super) const VERSION: u64 = 1;
pub(super) const SLOTS: usize = 1024;
pub(super) const NOTES_LEN: usize = 16 << 10;

pub(super) type Words = [u64; 16];

pub(super) const fn notes_offset(slot: usize) -> u64 {
    ((1 + slot) * NOTES_LEN) as u64
}

pub(super) const fn entry_offset(slot: usize) -> u64 {
    notes_offset(SLOTS) + (slot * size_of::<Words>()) as u64
}

/// What some bytes are to the node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(crate) enum Kind {
    #[default]
    Pinned,
    /// They are about to be faulted in, so the kernel does not count them yet.
    Promised,
    Pageable,
}

/// A process's totals. The arrays are indexed by [`Kind`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(super) struct Entry {
    /// This is only a label, since containers number their processes apart.
    pub(super) pid: u32,
    /// The length of the process's lock, which tells it from the slot's earlier and later holders.
    /// It is 0 in a slot that has never been used.
    pub(super) token: u32,
    /// This grows with each write, so an entry that reads the same has not changed in between.
    pub(super) serial: u32,
    pub(super) private: [u64; 3],
    /// The sums of the notes' granted rows. Pageable memory is never among them.
    pub(super) shared: [u64; 2],
    pub(super) ask: Ask,
    /// The tag that changed last and its bytes, which override the notes'. So a process that keeps
    /// to one tag need not rewrite those.
    pub(super) tag: u16,
    pub(super) tag_bytes: u64,
    /// When it was last refused for what others hold, in nanoseconds since 1970.
    pub(super) short_at: u64,
    pub(super) place: Place,
}

/// What a process is asking for and has not yet been granted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(super) struct Ask {
    pub(super) bytes: u64,
    pub(super) kind: Kind,
    /// Whether it is a row of the notes too.
    pub(super) shared: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub(super) struct Notes {
    pub(super) token: u32,
    pub(super) command: String,
    pub(super) drivers: Vec<String>,
    /// Each tag's number in its process, its name and its bytes.
    pub(super) tags: Vec<(u16, String, u64)>,
    pub(super) rows: Vec<Row>,
}

/// Bytes of a file that other processes may map too.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Row {
    pub(super) kind: Kind,
    pub(super) at: InFile,
    pub(super) bytes: u64,
    pub(super) only_asked: bool,
}

impl Entry {
    pub(super) fn bytes(&self, kind: Kind) -> u64 {
        self.private[kind as usize].saturating_add(self.shared_bytes(kind))
    }

    pub(super) fn shared_bytes(&self, kind: Kind) -> u64 {
        self.shared.get(kind as usize).copied().unwrap_or(0)
    }

    pub(super) fn encode(&self) -> Words {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let flags = u32::from(self.ask.kind == Kind::Promised) | u32::from(self.ask.shared) << 1;
        let mut words = Words::default();
        words[1] = pair(self.pid, self.token);
        words[2] = pair(self.serial, u32::from(self.tag) | flags << 16);
        words[3..6].copy_from_slice(&self.private);
        words[6..8].copy_from_slice(&self.shared);
        words[8..12].copy_from_slice(&[
            self.ask.bytes,
            self.tag_bytes,
            self.short_at,
            self.place.nodes,
        ]);
        words[12..].copy_from_slice(&bytemuck::cast::<_, [u64; 4]>(self.place.groups));
        words[0] = checksum(words[1..].iter().copied());
        words
    }

    /// This is false for an entry that is damaged, or was read while it was being written.
    pub(super) fn is_whole(words: &Words) -> bool {
        words[0] == checksum(words[1..].iter().copied())
    }

    pub(super) fn decode(words: &Words) -> Self {
        let is_set = |flag: u32| words[2] >> (48 + flag) & 1 == 1;
        Self {
            pid: words[1] as u32,
            token: (words[1] >> 32) as u32,
            serial: words[2] as u32,
            tag: (words[2] >> 32) as u16,
            private: [words[3], words[4], words[5]],
            shared: [words[6], words[7]],
            ask: Ask {
                bytes: words[8],
                kind: if is_set(0) {
                    Kind::Promised
                } else {
                    Kind::Pinned
                },
                shared: is_set(1),
            },
            tag_bytes: words[9],
            short_at: words[10],
            place: Place {
                nodes: words[11],
                groups: bytemuck::cast([words[12], words[13], words[14], words[15]]),
            },
        }
    }
}

impl Notes {
    /// Notes are read after their entry, and may be newer. This leaves out the shared bytes that
    /// `entry` did not have yet, which another process may still have had then.
    pub(super) fn cut_to(mut self, entry: &Entry) -> Self {
        let mut left = [entry.shared[0], entry.shared[1], 0];
        for row in self.rows.iter_mut().filter(|row| !row.only_asked) {
            row.bytes = row.bytes.min(left[row.kind as usize]);
            left[row.kind as usize] -= row.bytes;
        }
        self
    }

    /// A list or a text is its length and then its contents. The last tags are left out until the
    /// rest fit.
    pub(super) fn encode(mut self) -> Vec<u64> {
        fn push_text(words: &mut Vec<u64>, text: &str) {
            words.push(text.len() as u64);
            let start = words.len();
            words.resize(start + text.len().div_ceil(8), 0);
            bytemuck::cast_slice_mut(&mut words[start..])[..text.len()]
                .copy_from_slice(text.as_bytes());
        }
        let mut words = vec![0, 0, self.token.into()];
        push_text(&mut words, &self.command);
        words.push(self.drivers.len() as u64);
        (self.drivers.iter()).for_each(|driver| push_text(&mut words, driver));
        words.push(self.rows.len() as u64);
        for Row {
            kind,
            at,
            bytes,
            only_asked,
        } in &self.rows
        {
            words.extend([
                *kind as u64,
                at.file.0,
                at.file.1,
                at.offset,
                *bytes,
                (*only_asked).into(),
            ]);
        }
        words.push(self.tags.len() as u64);
        for (tag, name, bytes) in &self.tags {
            words.push((*tag).into());
            push_text(&mut words, name);
            words.push(*bytes);
        }
        if size_of_val(&words[..]) <= NOTES_LEN {
            (words[0], words[1]) = (checksum(words[2..].iter().copied()), words.len() as u64 - 2);
            words
        } else if self.tags.is_empty() {
            vec![0, 0]
        } else {
            self.tags.truncate(self.tags.len() * 3 / 4);
            self.encode()
        }
    }

    pub(super) fn decode(sum: u64, words: &[u64]) -> Option<Self> {
        let words = &mut (sum == checksum(words.iter().copied())).then_some(Reader(words))?;
        Some(Self {
            token: words.word()? as u32,
            command: words.text()?,
            drivers: words.list(Reader::text)?,
            rows: words.list(|it| {
                let kind = *[Kind::Pinned, Kind::Promised].get(it.word()? as usize)?;
                let (file, offset) = ((it.word()?, it.word()?), it.word()?);
                let (at, bytes, only_asked) =
                    (InFile { file, offset }, it.word()?, it.word()? != 0);
                Some(Row {
                    kind,
                    at,
                    bytes,
                    only_asked,
                })
            })?,
            tags: words.list(|it| Some((it.word()? as u16, it.text()?, it.word()?)))?,
        })
    }
}

/// The words of some notes that have not been read yet.
struct Reader<'a>(&'a [u64]);

impl Reader<'_> {
    fn word(&mut self) -> Option<u64> {
        self.0.split_off_first().copied()
    }

    fn text(&mut self) -> Option<String> {
        let len = self.word()? as usize;
        let bytes = bytemuck::cast_slice(self.0.split_off(..len.div_ceil(8))?);
        Some(String::from_utf8_lossy(&bytes[..len]).into_owned())
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.word()?).map(|_| item(self)).collect()
    }
}

/// Zeros have the sum 0, so a slot that was never written is a valid and empty one.
pub(super) fn checksum(words: impl Iterator<Item = u64>) -> u64 {
    words.fold(0, |sum, word| {
        (sum ^ word)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_reads_back_unless_any_bit_has_changed() {
        let entry = Entry {
            pid: 1,
            token: 2,
            serial: 3,
            private: [4, 5, 6],
            shared: [7, 8],
            ask: Ask {
                bytes: 9,
                kind: Kind::Promised,
                shared: true,
            },
            tag: u16::MAX,
            tag_bytes: 10,
            short_at: 11,
            place: Place {
                nodes: 12,
                groups: [13, 14, 15, 16, 17, 18, 19, 20],
            },
        };
        assert!(Entry::is_whole(&entry.encode()));
        assert_eq!(Entry::decode(&entry.encode()), entry);
        assert_eq!(
            entry.encode()[1..12],
            [
                2 << 32 | 1,
                0x3_ffff_0000_0003,
                4,
                5,
                6,
                7,
                8,
                9,
                10,
                11,
                12
            ]
        );
        for bit in 0..16 * 64 {
            let mut words = entry.encode();
            words[bit / 64] ^= 1 << (bit % 64);
            assert!(!Entry::is_whole(&words));
        }
    }

    #[test]
    fn notes_keep_their_first_tags_and_no_word_can_make_reading_them_panic() {
        let (kind, at) = (
            Kind::Promised,
            InFile {
                file: (1, 2),
                offset: 3,
            },
        );
        let notes = Notes {
            token: 7,
            command: "python é".into(),
            drivers: vec!["cuda".into(), String::new()],
            tags: (0..1024).map(|index| (index, "x".repeat(255), 9)).collect(),
            rows: vec![Row {
                kind,
                at,
                bytes: 4,
                only_asked: true,
            }],
        };
        let words = notes.clone().encode();
        let read = Notes::decode(words[0], &words[2..]).unwrap();
        assert!(words.len() * 8 <= NOTES_LEN && read.tags.len() > 32);
        assert_eq!(
            read,
            Notes {
                tags: notes.tags[..read.tags.len()].into(),
                ..notes
            }
        );
        for (index, value) in (0..24).flat_map(|index| [(index, 1 << 40), (index, u64::MAX)]) {
            let mut body = words[2..].to_vec();
            body[index] = value;
            assert_eq!(Notes::decode(words[0], &body), None);
            let summed_again = Notes::decode(checksum(body.iter().copied()), &body);
            assert!(summed_again.is_none_or(|notes| notes.tags.len() == read.tags.len()));
        }
    }
}
