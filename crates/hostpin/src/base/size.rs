//! Sizes as people type and read them.

use bytesize::ByteSize;

use crate::base::{Error, Result};

const LONGEST: usize = 64;

/// Reads a size such as `4096`, `64MiB` or `1.5 GB`, in any letter case.
///
/// `KiB`, `MiB` and so on are powers of 1024; `KB`, `MB`, `K` and `M` are powers of 1000.
///
/// ```
/// assert_eq!(hostpin::parse_size("64MiB")?, 64 << 20);
/// assert_eq!(hostpin::parse_size("1.5 gb")?, 1_500_000_000);
/// # Ok::<(), hostpin::Error>(())
/// ```
///
/// # Errors
///
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) for anything else: a negative number, a size
/// that does not fit in 64 bits, or more than 64 bytes of text.
pub fn parse_size(text: &str) -> Result<u64> {
    let text = text.trim();
    if text.len() > LONGEST {
        let len = text.len();
        return Err(Error::invalid(format!(
            "a size is at most {LONGEST} bytes of text, and this is {len}"
        )));
    }
    let too_large = || Error::invalid(format!("{text:?} is too large: a size is under 16 EiB"));
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        return text.parse().map_err(|_| too_large());
    }
    match text.parse() {
        // `ByteSize` saturates where it overflows.
        Ok(ByteSize(u64::MAX)) => Err(too_large()),
        Ok(ByteSize(bytes)) => Ok(bytes),
        Err(_) => Err(Error::invalid(format!(
            "{text:?} is not a size; write one like 4096, 64MiB or 1.5 GB"
        ))),
    }
}

/// Writes a size for people, to one decimal place: `512 B`, `2.0 GiB`.
pub fn format_size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ErrorKind;

    #[test]
    fn sizes_read_as_typed() {
        for (text, bytes) in [
            ("0", 0),
            (" 4096\r\n", 4096),
            ("64MiB", 64 << 20),
            ("64 mib", 64 << 20),
            ("1.5 GB", 1_500_000_000),
            ("0.5KIB", 512),
            ("9007199254740993", (1 << 53) + 1),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused_with_the_cause() {
        let long = "0".repeat(1 << 20);
        for (cause, texts) in [
            (
                "not a size",
                &[
                    "", "-1", "-1MiB", "NaN", "inf", "1e9", "MiB", "1.2.3K", "4 cats",
                ][..],
            ),
            (
                "too large",
                &["18446744073709551616", "16EiB", "99999999999.5 PB"],
            ),
            ("at most 64", &[&long]),
        ] {
            for text in texts {
                let error = parse_size(text).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::InvalidInput);
                assert!(error.to_string().contains(cause), "{error}");
            }
        }
    }

    #[test]
    fn sizes_are_written_in_binary_units() {
        assert_eq!(format_size(512), "512 B");
        assert_eq!(format_size(2 << 30), "2.0 GiB");
        assert_eq!(format_size(u64::MAX), "16.0 EiB");
    }
}
