//! Reading and writing graphs and plans as JSON: encodings, limits, versions, and errors that
//! give the key's path with the line and column.

use std::borrow::Cow;
use std::io::Read;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{Place, shorten};
use crate::{Buffer, Error, FORMAT_VERSION, Graph, Kind, Node, Plan, Result, limits};

impl Graph {
    /// Reads and validates a graph. The text is UTF-8, UTF-16 or UTF-32, with or without a
    /// byte-order mark. Unknown keys are ignored.
    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        let file: GraphFile = parse(bytes, "graph")?;
        check_version(file.format_version)?;
        let buffers = file
            .buffers
            .into_iter()
            .enumerate()
            .map(|(at, entry)| entry.resolve(at));
        let graph = Self {
            name: file.name.unwrap_or_default(),
            source: file.source.unwrap_or_default(),
            backward_starts_at: (file.backward_starts_at.as_ref())
                .map(|at| whole(at, "it", "backward_starts_at"))
                .transpose()?
                .map(|at| at as usize),
            buffers: buffers.collect::<Result<_>>()?,
            nodes: file.nodes.into_iter().map(NodeEntry::resolve).collect(),
        };
        graph.validate()?;
        Ok(graph)
    }

    /// As [`Graph::from_json`], but stops reading as soon as the input exceeds
    /// [`limits::FILE_BYTES`].
    pub fn from_reader(reader: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        reader
            .take(limits::FILE_BYTES + 1)
            .read_to_end(&mut bytes)
            .map_err(|error| Error::Format(format!("cannot read the graph: {error}")))?;
        Self::from_json(&bytes)
    }

    /// The graph as one line of JSON, with the format's version.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Versioned<'a> {
            format_version: u32,
            #[serde(flatten)]
            graph: &'a Graph,
        }
        write(&Versioned {
            format_version: FORMAT_VERSION,
            graph: self,
        })
    }
}

impl Plan {
    /// Reads a saved plan, as tolerantly as [`Graph::from_json`]. Whether it fits a given graph is
    /// checked when the two are used together.
    pub fn from_json(bytes: &[u8]) -> Result<Self> {
        let plan: Self = parse(bytes, "plan")?;
        check_version(Some(plan.format_version.into()))?;
        Ok(plan)
    }

    /// The plan as one line of JSON.
    pub fn to_json(&self) -> String {
        write(self)
    }
}

fn write(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("structs of strings, numbers and lists always serialise")
}

#[derive(Deserialize)]
#[serde(expecting = "an object with \"buffers\" and \"nodes\"")]
struct GraphFile {
    format_version: Option<Value>,
    name: Option<String>,
    source: Option<String>,
    backward_starts_at: Option<Value>,
    buffers: Vec<BufferEntry>,
    nodes: Vec<NodeEntry>,
}

/// Sizes are taken as any value, so that a bad one is reported under its buffer's name.
#[derive(Deserialize)]
#[serde(expecting = "an object with \"name\", \"bytes\" and \"kind\"")]
struct BufferEntry {
    name: String,
    bytes: Value,
    freed_bytes: Option<Value>,
    kind: Kind,
    reuse_key: Option<String>,
}

impl BufferEntry {
    fn resolve(self, at: usize) -> Result<Buffer> {
        let place = Place("buffers", at, &self.name);
        Ok(Buffer {
            bytes: whole(&self.bytes, "bytes", place)?,
            freed_bytes: self
                .freed_bytes
                .map(|v| whole(&v, "freed_bytes", place))
                .transpose()?,
            kind: self.kind,
            reuse_key: self.reuse_key,
            name: self.name,
        })
    }
}

/// Scripts that computed a size in floating point write `4096.0` or `1e6`, which are exact.
fn whole(value: &Value, key: &str, place: impl std::fmt::Display) -> Result<u64> {
    const LARGEST_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let problem = match (value.as_u64(), value.as_f64()) {
        (Some(bytes), _) => return Ok(bytes),
        (_, Some(bytes)) if bytes < 0.0 => "is negative",
        (_, Some(bytes)) if bytes > LARGEST_EXACT => "is too large",
        (_, Some(bytes)) if bytes.fract() == 0.0 => return Ok(bytes as u64),
        _ => "is not a whole number",
    };
    Err(Error::invalid(
        place,
        format!("{key} {problem}: {}", shorten(&value.to_string(), 40)),
    ))
}

#[derive(Deserialize)]
#[serde(expecting = "an object with \"name\", \"reads\" and \"writes\"")]
struct NodeEntry {
    name: String,
    reads: Option<Vec<String>>,
    writes: Option<Vec<String>>,
    after: Option<Vec<String>>,
    flops: Option<f64>,
}

impl NodeEntry {
    fn resolve(self) -> Node {
        Node {
            name: self.name,
            reads: self.reads.unwrap_or_default(),
            writes: self.writes.unwrap_or_default(),
            after: self.after.unwrap_or_default(),
            flops: self.flops.unwrap_or_default(),
        }
    }
}

fn check_version(version: Option<Value>) -> Result<()> {
    match version.map_or(Ok(1), |it| whole(&it, "it", "format_version"))? {
        known if (1..=FORMAT_VERSION.into()).contains(&known) => Ok(()),
        other => Err(Error::Format(format!(
            "format_version is {other}, but this release reads only version {FORMAT_VERSION}"
        ))),
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format_version: Option<Value>,
    }

    limits::check(bytes.len(), limits::FILE_BYTES, || {
        format!("the {what}'s size in bytes")
    })?;
    let text = decode(bytes)?;
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Err(Error::Format(format!("the {what} file is empty")));
    }
    check_shape(text)?;
    let error = match serde_json::from_str(text) {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    // A newer format explains any other complaint.
    if let Ok(header) = serde_json::from_str::<Header>(text) {
        check_version(header.format_version)?;
    }
    // Tracking the path costs time, so only a failed file is read this way.
    let path =
        serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(text))
            .err()
            .filter(|error| error.path().iter().next().is_some())
            .map(|error| shorten(error.path().to_string().trim_end_matches(['?', '.']), 200))
            .filter(|path| !path.is_empty())
            .map_or_else(String::new, |path| format!(" in {}", path.escape_debug()));
    let verdict = if error.is_eof() {
        "is cut short"
    } else {
        "is not valid"
    };
    let position = format!(" at line {} column {}", error.line(), error.column());
    let cause = shorten(error.to_string().trim_end_matches(&position), 300);
    let mut cause = cause.replace(char::is_control, " ");
    // "Expected value" alone does not tell the reader that a comment or a NaN is the cause.
    if error.is_syntax()
        && let Some(line) = text.split('\n').nth(error.line().saturating_sub(1))
        && let Some(rest) = line.get(error.column().saturating_sub(1)..)
    {
        cause += &format!(", before {:?}", shorten(rest, 20));
    }
    Err(Error::Format(format!(
        "the {what} {verdict}{path}{position}: {cause}"
    )))
}

/// JSON starts with an ASCII character, so its zero bytes give away an unmarked encoding.
///
/// Stored graphs may be UTF-32, or UTF-16 without a mark. `encoding_rs` reads neither.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (width, little) = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [1..=0x7f, 0, 0, 0, ..] => (4, true),
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, 1..=0x7f, ..] => (4, false),
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => (2, true),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => (2, false),
        _ => {
            return str::from_utf8(bytes).map(Cow::Borrowed).map_err(|error| {
                let before = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
                bad_text(8, &before, error.error_len().is_none())
            });
        }
    };
    let push = |unit: u32, &byte: &u8| unit << 8 | u32::from(byte);
    let units = bytes.chunks_exact(width).map(|unit| {
        if little {
            unit.iter().rev().fold(0, push)
        } else {
            unit.iter().fold(0, push)
        }
    });
    let chars: &mut dyn Iterator<Item = Option<char>> = if width == 4 {
        &mut units.map(char::from_u32)
    } else {
        &mut char::decode_utf16(units.map(|unit| unit as u16)).map(|decoded| decoded.ok())
    };
    let mut text = String::with_capacity(bytes.len() / width);
    for decoded in chars {
        text.push(decoded.ok_or_else(|| bad_text(width * 8, &text, false))?);
    }
    if !bytes.len().is_multiple_of(width) {
        return Err(bad_text(width * 8, &text, true));
    }
    Ok(Cow::Owned(text))
}

fn bad_text(bits: usize, before: &str, cut: bool) -> Error {
    let position = position_after(before);
    Error::Format(if cut {
        format!("the file is cut short inside a character at {position}")
    } else {
        format!("the file is not UTF-{bits} text at {position}; save it as UTF-8")
    })
}

fn position_after(before: &str) -> String {
    let line = before.matches('\n').count() + 1;
    let column = before.len() - before.rfind('\n').map_or(0, |at| at + 1) + 1;
    format!("line {line} column {column}")
}

/// Bounds depth and count before anything is allocated. The parser skips unknown keys to any
/// depth, and a file of tiny values takes many times its size once parsed.
fn check_shape(text: &str) -> Result<()> {
    let (mut depth, mut values) = (0usize, 0);
    let mut bytes = text.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'"' => {
                while let Some((_, byte)) = bytes.next().filter(|&(_, byte)| byte != b'"') {
                    if byte == b'\\' {
                        bytes.next();
                    }
                }
            }
            b'[' | b'{' => {
                depth += 1;
                values += 1;
                limits::check(depth, limits::NESTING, || {
                    format!("the nesting at {}", position_after(&text[..at]))
                })?;
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
    }
    limits::check(values, limits::VALUES, || {
        "the number of JSON values".into()
    })
}
