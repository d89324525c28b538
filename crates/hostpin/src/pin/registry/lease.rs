//! One holder's right to a registration. The last to go unregisters it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Entry, Live, Part, Registry};
use crate::base::process::{self, lock};
use crate::base::{Error, ErrorKind, Result, os};

/// Whatever owns the registered memory. It is dropped only once the driver has let go.
pub(crate) type Keep = Box<dyn Send + Sync>;

pub(crate) struct Lease {
    entry: Arc<Entry>,
    /// The key of this sharer, or `None` for the lease that made the registration.
    sharer: Option<(usize, u64)>,
    keep: Vec<Keep>,
    released: bool,
    warned: bool,
}

impl Lease {
    pub(super) fn new(entry: Arc<Entry>, sharer: Option<(usize, u64)>) -> Self {
        Self {
            entry,
            sharer,
            keep: Vec::new(),
            released: false,
            warned: false,
        }
    }

    pub(crate) fn entry(&self) -> &Arc<Entry> {
        &self.entry
    }

    pub(crate) fn keep(&mut self, memory: Keep) {
        self.keep.push(memory);
    }

    /// Gives up the lease, whose copies have ended. After an error it still stands.
    pub(crate) fn release(&mut self) -> Result<()> {
        process::check()?;
        self.leave(true)
            .map_or(Ok(()), |live| self.unregister(live))
    }

    /// Like [`release`](Self::release), for an owner who wants the memory back now.
    pub(crate) fn release_alone(&mut self) -> Result<()> {
        if self.sharer.is_none() && self.entry.has_sharers() {
            let message = format!(
                "a part of {} is still registered or being copied",
                self.entry.range
            );
            return Err(Error::new(ErrorKind::InUse, message));
        }
        self.release()
    }

    /// Drops the lease, on another thread if that could wait for a stream.
    pub(crate) fn drop_without_waiting(mut self) {
        if !process::is_running() {
            return;
        }
        self.leave(false);
        if !self.released {
            self.entry.device.release(self);
        }
    }

    /// Steps out if others remain. The last holder instead marks the range busy and gets its state,
    /// if it is `ready` to unregister.
    fn leave(&mut self, ready: bool) -> Option<Live> {
        if self.released {
            return None;
        }
        let mut table = lock(&self.registry().table);
        let slot = table.get_mut(&self.entry.range.start())?;
        let Some(live) = slot.live.as_mut().filter(|live| live.leases > 1) else {
            return slot.live.take_if(|_| ready);
        };
        live.leases -= 1;
        self.released = true;
        let sharer = self.sharer.and_then(|key| live.sharers.remove(&key));
        match sharer {
            Some(_) => _ = self.entry.sharers.fetch_sub(1, Ordering::Release),
            None => live.keep.append(&mut self.keep),
        }
        // What the sharer held goes back to its pool, which takes locks of its own.
        drop(table);
        drop(sharer);
        None
    }

    pub(super) fn unregister(&mut self, mut live: Live) -> Result<()> {
        let (registry, range) = (self.registry(), self.entry.range);
        while let Some(part) = live.parts.last() {
            // SAFETY: this was the last lease, and whatever copies memory holds one until it ends.
            let released = unsafe {
                match part {
                    Part::Whole { segment, .. } => segment.release(),
                    Part::Edge(start) => registry.edges.release(*start),
                }
            };
            if let Err(error) = released {
                registry.finish(range, Some(live));
                return Err(error.context(format_args!("cannot unregister {range}")));
            }
            self.entry.broken.store(true, Ordering::Relaxed);
            live.parts.pop();
        }
        self.released = true;
        // The table must forget the range before its memory goes, or the next mapping would collide.
        registry.finish(range, None);
        drop(live);
        Ok(())
    }

    fn registry(&self) -> &'static Registry {
        &self.entry.device.driver.registry
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.released {
            return;
        }
        let Err(error) = self.release() else {
            return;
        };
        let keep = std::mem::take(&mut self.keep);
        if !process::is_running() {
            return std::mem::forget(keep);
        }
        if !self.warned {
            log::warn!(
                "{error}; {} stay mapped and charged until a trim succeeds",
                os::size(self.entry.range.len())
            );
        }
        let stuck = Self {
            entry: Arc::clone(&self.entry),
            sharer: self.sharer,
            keep,
            released: false,
            warned: true,
        };
        lock(&self.registry().stuck).push(stuck);
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({})", self.entry.range)
    }
}
