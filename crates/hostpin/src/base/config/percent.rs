//! A share of the machine's or container's memory, as people write it.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use super::invalid;
use crate::base::{Error, Result};

/// A share from `0%` to `100%`, to two decimal places. It is made by parsing, as from `12.5%`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Percent {
    hundredths: u16,
}

impl Percent {
    pub(crate) fn of(self, bytes: u64) -> u64 {
        (u128::from(bytes) * u128::from(self.hundredths) / 10_000) as u64
    }
}

impl FromStr for Percent {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = text
            .trim()
            .strip_suffix('%')
            .map(|it| it.trim().parse::<f64>());
        match number {
            Some(Ok(percent @ 0.0..=100.0)) => Ok(Self {
                hundredths: (percent * 100.0).round() as u16,
            }),
            _ => Err(invalid(format!("{text:?} is not a share from 0% to 100%"))),
        }
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", f64::from(self.hundredths) / 100.0)
    }
}

impl Serialize for Percent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
