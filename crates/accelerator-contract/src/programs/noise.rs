//! The patterns that programs write.
//!
//! All are one endless sequence of random bytes, begun at different places: under pattern `p`, the
//! byte at offset `i` of a buffer is the sequence's byte `p + i`. So a pattern that has been copied
//! is again a pattern, and writing or comparing one is `memcpy` or `memcmp`.

use std::sync::LazyLock;

use crate::buffer::Buffer;

/// A prime, so that bytes that have moved by a power of two do not match.
pub const PERIOD: usize = 65_521;

/// Two periods, so that one can be taken from any place.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    fastrand::Rng::with_seed(0).fill(&mut period);
    period.repeat(2)
});

/// Cuts `buffer` into periods, each with its offset and the bytes that it has from `place` on.
fn periods(buffer: Buffer, place: usize) -> impl Iterator<Item = (usize, Buffer, &'static [u8])> {
    (0..buffer.len()).step_by(PERIOD).map(move |at| {
        let len = PERIOD.min(buffer.len() - at);
        (at, buffer.part(at, len), &NOISE[place % PERIOD..][..len])
    })
}

pub fn write(buffer: Buffer, place: usize) {
    periods(buffer, place).for_each(|(_, part, bytes)| part.write(bytes));
}

/// The offset of a byte that is not what [`write`] gives, or of a period that had one just now.
pub fn difference(buffer: Buffer, place: usize) -> Option<usize> {
    let (start, part, bytes) =
        periods(buffer, place).find(|(_, part, bytes)| !part.equals(bytes))?;
    let wrong = (0..bytes.len()).find(|&at| !part.part(at, 1).equals(&bytes[at..=at]));
    Some(start + wrong.unwrap_or(0))
}
