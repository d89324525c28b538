//! One pool's cap on what it pins. A slab counts from before it is pinned until it is unmapped.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::base::os::size;
use crate::base::{Error, ErrorKind, Result, Shortfall};

pub(super) struct Cap {
    pub(super) limit: usize,
    used: Arc<AtomicUsize>,
}

/// A part of a cap, which is given back when this is dropped.
pub(super) struct Share {
    pub(super) bytes: usize,
    used: Arc<AtomicUsize>,
}

impl Cap {
    pub(super) fn new(limit: Option<u64>) -> Self {
        Self {
            limit: limit.map_or(usize::MAX, |it| it.try_into().unwrap_or(usize::MAX)),
            used: Arc::default(),
        }
    }

    /// Grants from `least` up to `most` bytes, in multiples of `unit` as both are.
    pub(super) fn take(&self, least: usize, most: usize, unit: usize) -> Result<Share> {
        let grant = |used: usize| most.min((self.limit - used) / unit * unit);
        let add = |used| (grant(used) >= least).then(|| used + grant(used));
        match self.used.fetch_update(Relaxed, Relaxed, add) {
            Ok(used) => Ok(Share {
                bytes: grant(used),
                used: Arc::clone(&self.used),
            }),
            Err(used) => {
                let (limit, lacking) = (size(self.limit), least - (self.limit - used));
                let message = format!(
                    "the pool has pinned {} and its max_pinned is {limit}; drop some of its \
                     blocks, or raise that",
                    size(used)
                );
                let error = Error::new(ErrorKind::OverBudget, message);
                Err(error.short_by(Shortfall::InPool(lacking)))
            }
        }
    }
}

impl Share {
    /// Gives back what it has beyond `bytes`.
    pub(super) fn shrink(&mut self, bytes: usize) {
        let spare = self.bytes.saturating_sub(bytes);
        self.used.fetch_sub(spare, Relaxed);
        self.bytes -= spare;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink(0);
    }
}
