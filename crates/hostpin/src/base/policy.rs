//! What happens when memory cannot be pinned.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::base::{Error, ErrorKind, Result};

/// What happens when memory cannot be pinned.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Policy {
    /// The call fails.
    Require,
    /// The memory is pageable. This is counted, and draws one warning.
    #[default]
    Prefer,
    /// Nothing is pinned, even where it could be.
    Never,
}

impl Policy {
    fn name(self) -> &'static str {
        match self {
            Self::Require => "require",
            Self::Prefer => "prefer",
            Self::Never => "never",
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all = [Self::Require, Self::Prefer, Self::Never].into_iter();
        let found = all.find(|policy| text.trim().eq_ignore_ascii_case(policy.name()));
        found.ok_or_else(|| {
            let message = format!("{text:?} is not require, prefer or never");
            Error::new(ErrorKind::InvalidSetting, message)
        })
    }
}
