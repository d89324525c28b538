//! Counts what a pool has mapped, for exactly as long as it is mapped.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::base::Gauge;
use crate::base::process;

/// What a pool has mapped. It has a lock of its own, since memory is unmapped on any thread.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Mapped {
    pub(super) all: Gauge,
    pub(super) pageable: Gauge,
}

/// Counts bytes as mapped until it is dropped with them.
#[derive(Debug)]
pub(super) struct Held {
    mapped: Arc<Mutex<Mapped>>,
    bytes: u64,
    pageable: u64,
}

impl Held {
    pub(super) fn new(mapped: &Arc<Mutex<Mapped>>, bytes: usize, pageable: bool) -> Self {
        let held = Self {
            mapped: Arc::clone(mapped),
            bytes: bytes as u64,
            pageable: if pageable { bytes as u64 } else { 0 },
        };
        let mut mapped = mapped.lock();
        mapped.all.add(held.bytes);
        mapped.pageable.add(held.pageable);
        held
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if !process::is_forked() {
            let mut mapped = self.mapped.lock();
            mapped.all.current -= self.bytes;
            mapped.pageable.current -= self.pageable;
        }
    }
}
