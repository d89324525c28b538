//! The form that every count of bytes takes in the statistics.

use serde::Serialize;

/// A number of bytes, now and at its highest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize)]
#[non_exhaustive]
pub struct Gauge {
    /// Now.
    pub current: u64,
    /// The highest since the start or [`reset_peaks`](crate::reset_peaks).
    pub peak: u64,
}

impl Gauge {
    pub(crate) const ZERO: Self = Self {
        current: 0,
        peak: 0,
    };

    pub(crate) fn add(&mut self, bytes: u64) {
        self.current += bytes;
        self.peak = self.peak.max(self.current);
    }

    pub(crate) fn reset_peak(&mut self) {
        self.peak = self.current;
    }
}
