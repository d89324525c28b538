//! An engine's options, as code or a configuration file gives them.

use std::fmt;

use serde::de::{self, Deserializer, Visitor};
use serde::{Deserialize, Serialize};

/// How an [`Engine`](super::Engine) behaves.
///
/// When deserialised, missing keys take their defaults, and unknown ones are ignored so that a whole
/// section of a DeepSpeed configuration can be given. A size is a number or text such as `"64MiB"`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[must_use]
pub struct Options {
    /// Whether host buffers are pinned, under the [policy](crate::Config::pin) in force. On by
    /// default. Off, the engine pins nothing at all. DeepSpeed's `offload_activation_pin_memory`
    /// and `use_pin_memory` mean the same.
    #[serde(alias = "offload_activation_pin_memory", alias = "use_pin_memory")]
    pub pin_memory: bool,
    /// Smaller buffers stay on the device. 1024 by default. DeepSpeed's `min_offload_bytes` means
    /// the same.
    #[serde(alias = "min_offload_bytes", deserialize_with = "size")]
    pub min_bytes: u64,
    /// The most bytes being copied in each direction, 1 GiB by default. A call that would pass it
    /// waits for the oldest copies. A larger buffer goes alone.
    #[serde(deserialize_with = "size")]
    pub max_in_flight_bytes: u64,
    /// Whether a forked child sees zeros in place of the host buffers, which keeps forking cheap.
    /// On by default.
    pub wipe_on_fork: bool,
    /// The [tag](crate::Tag) of the host buffers, and the name of their pool. `offload` by default.
    pub tag: String,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            pin_memory: true,
            min_bytes: 1024,
            max_in_flight_bytes: 1 << 30,
            wipe_on_fork: true,
            tag: "offload".into(),
        }
    }
}

impl Options {
    /// Sets whether host buffers are pinned.
    pub fn pin_memory(self, pin_memory: bool) -> Self {
        Self { pin_memory, ..self }
    }

    /// Sets the size under which a buffer stays on the device.
    pub fn min_bytes(self, min_bytes: u64) -> Self {
        Self { min_bytes, ..self }
    }

    /// Sets the most bytes being copied in each direction.
    pub fn max_in_flight_bytes(self, max_in_flight_bytes: u64) -> Self {
        Self {
            max_in_flight_bytes,
            ..self
        }
    }

    /// Sets whether a forked child sees zeros in place of the host buffers.
    pub fn wipe_on_fork(self, wipe_on_fork: bool) -> Self {
        Self {
            wipe_on_fork,
            ..self
        }
    }

    /// Sets the tag of the host buffers.
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self {
            tag: tag.into(),
            ..self
        }
    }
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match deserializer.is_human_readable() {
        true => deserializer.deserialize_any(Size),
        false => deserializer.deserialize_u64(Size),
    }
}

struct Size;

impl Visitor<'_> for Size {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a size such as 4096 or \"64MiB\"")
    }

    fn visit_u64<E: de::Error>(self, bytes: u64) -> Result<u64, E> {
        Ok(bytes)
    }

    fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<u64, E> {
        u64::try_from(bytes).map_err(|_| E::invalid_value(de::Unexpected::Signed(bytes), &self))
    }

    /// DeepSpeed's configurations write sizes as `5e8`.
    fn visit_f64<E: de::Error>(self, bytes: f64) -> Result<u64, E> {
        match bytes.fract() == 0.0 && (0.0..u64::MAX as f64).contains(&bytes) {
            true => Ok(bytes as u64),
            false => Err(E::invalid_value(de::Unexpected::Float(bytes), &self)),
        }
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<u64, E> {
        crate::base::parse_size(text).map_err(E::custom)
    }
}
