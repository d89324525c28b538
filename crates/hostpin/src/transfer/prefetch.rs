//! Migrations of unified memory, which are put in a stream as copies are.

use std::sync::Arc;

use accelerator_api::{Capabilities, Location};

use super::Stream;
use crate::base::Result;
use crate::memory::Unified;

impl<T> Unified<T> {
    /// Puts a migration to the host, or to the stream's device, in `stream`. It does nothing for
    /// host-mapped memory, or where the device cannot prefetch.
    pub fn prefetch(&self, stream: &Stream, location: Location) -> Result<()> {
        let device = stream.accelerator().0;
        let Some(range) = self.shared.hintable(device, Capabilities::PREFETCH)? else {
            return Ok(());
        };
        // SAFETY: the stream is the device's, and the fence below keeps the allocation alive.
        device.call(|raw| unsafe { raw.prefetch(stream.handle(), range, location) })?;
        self.shared
            .pinned
            .record
            .keep_until(Arc::new(stream.fence()));
        Ok(())
    }
}
