//! The `key:value,key:value` syntax, with no knowledge of the keys.

use super::invalid;
use crate::base::Result;

const LONGEST: usize = 32 << 10;
const QUOTES: [char; 2] = ['"', '\''];
/// The one key, PyTorch's, whose value may be a list in brackets. Elsewhere a bracket may begin a path.
const TAKES_A_LIST: &str = "roundup_power2_divisions";

/// A key or a value, without its quotes and the spaces around it.
pub(super) struct Word {
    pub(super) text: String,
    pub(super) quoted: bool,
}

/// Splits settings into keys, in lower case, and their values.
pub(super) fn pairs(text: &str) -> Result<Vec<(String, Word)>> {
    if text.len() > LONGEST {
        let len = text.len();
        return Err(invalid(format!(
            "settings are at most {LONGEST} bytes, and these are {len}"
        )));
    }
    let text = text.trim_start_matches('\u{feff}');
    // Files of variables, such as Docker's, pass on the quotes around the whole value.
    let whole = word(text, &[]).map(|(whole, _)| whole.text);
    let mut rest = whole.as_deref().unwrap_or(text);
    let mut pairs = Vec::new();
    loop {
        rest = rest.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
        if rest.is_empty() {
            return Ok(pairs);
        }
        let (key, after) = word(rest, &[':', ','])?;
        let Some(after) = after.strip_prefix(':') else {
            let key = key.text;
            return Err(invalid(format!(
                "{key:?} has no value; write key:value,key:value"
            )));
        };
        let key = key.text.to_ascii_lowercase();
        let (value, after) = match key == TAKES_A_LIST && after.trim_start().starts_with('[') {
            true => list(after)?,
            false => word(after, &[','])?,
        };
        pairs.push((key, value));
        rest = after;
    }
}

/// Takes a list such as `[256:1,>:4]`, whose commas do not end it.
fn list(text: &str) -> Result<(Word, &str)> {
    let end = text.find(']').ok_or_else(|| invalid("a [ is not closed"))?;
    let (text, rest) = text.split_at(end + 1);
    let (text, quoted) = (text.to_owned(), false);
    Ok((Word { text, quoted }, rest))
}

/// Takes one word, and leaves either nothing or text that begins with one of `ends`.
fn word<'a>(text: &'a str, ends: &[char]) -> Result<(Word, &'a str)> {
    let text = text.trim_start();
    let Some(quote) = text.chars().next().filter(|first| QUOTES.contains(first)) else {
        let (text, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
        let text = text.trim_end().to_owned();
        return Ok((
            Word {
                text,
                quoted: false,
            },
            rest,
        ));
    };
    let (mut text, mut rest) = (String::new(), text);
    while let Some(inside) = rest.strip_prefix(quote) {
        let closed = inside.split_once(quote);
        let (part, after) = closed.ok_or_else(|| invalid(format!("a {quote} is not closed")))?;
        text.push_str(part);
        if after.starts_with(quote) {
            text.push(quote);
        }
        rest = after;
    }
    let rest = rest.trim_start();
    if rest.is_empty() || rest.starts_with(ends) {
        Ok((Word { text, quoted: true }, rest))
    } else {
        Err(invalid(format!(
            "unexpected text after the quoted {text:?}"
        )))
    }
}

/// `text` as a word that reads back unchanged, whatever it holds.
pub(super) fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}
