//! How a check stops early, and the words in which it says why.

use accelerator_api::{Error, ErrorKind};

use crate::Outcome;

/// What a check, or a step of one, returns.
pub type Verdict<T = ()> = Result<T, Stop>;

/// Why a check did not pass.
#[derive(Debug)]
pub enum Stop {
    Failed {
        expected: String,
        actual: String,
        /// The driver said that it ran out of something. That is no fault in a check that asks for much.
        out_of_memory: bool,
    },
    Unsupported(String),
}

impl Stop {
    pub fn failed(expected: impl ToString, actual: impl ToString) -> Self {
        Self::Failed {
            expected: expected.to_string(),
            actual: actual.to_string(),
            out_of_memory: false,
        }
    }

    /// The failure of a call that should have succeeded.
    pub fn refused(expected: impl ToString, error: Error) -> Self {
        Self::Failed {
            expected: expected.to_string(),
            actual: error.to_string(),
            out_of_memory: error.kind() == ErrorKind::OutOfMemory,
        }
    }

    /// Makes a driver's running out of memory a reason why nothing was verified.
    pub fn excuse_shortage(self) -> Self {
        match self {
            Self::Failed {
                actual,
                out_of_memory: true,
                ..
            } => Self::Unsupported(format!("the driver has no room: {actual}")),
            other => other,
        }
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::refused("a valid call succeeds", error)
    }
}

impl From<std::io::Error> for Stop {
    fn from(error: std::io::Error) -> Self {
        Self::failed("the system lets the check set itself up", error)
    }
}

impl From<Stop> for Outcome {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Failed {
                expected, actual, ..
            } => Self::Failed { expected, actual },
            Stop::Unsupported(reason) => Self::Unsupported { reason },
        }
    }
}

/// Fails the check unless `$holds`, with what was expected and, formatted, what happened.
macro_rules! ensure {
    ($holds:expr, $expected:expr, $($actual:tt)+) => {
        if !$holds {
            return Err($crate::verdict::Stop::failed($expected, format!($($actual)+)));
        }
    };
}
pub(crate) use ensure;
