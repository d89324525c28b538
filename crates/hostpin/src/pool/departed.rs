//! Slabs that a pool has given up and the driver has not let go of yet.
//!
//! Where unregistering waits for the device's streams, a stalled stream keeps every such slab
//! pinned. The pool takes them back before it pins more. They are already on the release path, so
//! taking one back is only getting a new hold on its record.

use std::sync::{Arc, Weak};

use accelerator_api::Traits;

use super::Shared;
use super::slab::{Role, Slab};
use crate::lifetime::Record;
use crate::pin::registry::Entry;

#[derive(Default)]
pub(super) struct Departed(Vec<Weak<Record>>);

impl Departed {
    pub(super) fn note(&mut self, slab: &Slab) {
        if slab.record.device.has(Traits::UNREGISTER_WAITS) {
            self.0.retain(|record| record.strong_count() > 0);
            self.0.push(Arc::downgrade(&slab.record));
        }
    }

    /// Says whether `record` was listed, so that only one thread takes it back.
    fn claim(&mut self, record: &Arc<Record>) -> bool {
        let listed = (self.0.iter()).position(|it| it.as_ptr() == Arc::as_ptr(record));
        listed.map(|index| self.0.swap_remove(index)).is_some()
    }
}

impl Shared {
    fn departed(&self) -> Vec<Arc<Record>> {
        let state = self.state.lock();
        state.departed.0.iter().filter_map(Weak::upgrade).collect()
    }

    /// The bytes that wait to be unregistered.
    pub(super) fn departing_bytes(&self) -> usize {
        self.departed().iter().map(|record| record.capacity).sum()
    }

    /// The smallest such slab, of at most `most` bytes, that holds `len` at a multiple of `align`.
    pub(super) fn recall(&self, len: usize, align: usize, most: usize, role: Role) -> Option<Slab> {
        let largest = self.device.largest_registration();
        // A slab that was registered in pieces has seams, which only a block as large may cross.
        let most = if len > largest {
            most
        } else {
            most.min(largest)
        };
        let mut records = self.departed();
        records.retain(|it| {
            let padding = it.start.wrapping_neg() & (align - 1);
            (len.saturating_add(padding)..=most).contains(&it.capacity)
        });
        records.sort_by_key(|record| record.capacity);
        records.iter().find_map(|record| {
            let record = record.hold_if(|_| true)?;
            let whole = Entry::of(&record).is_some_and(|entry| !entry.is_broken());
            let ours = whole && self.state.lock().departed.claim(&record);
            ours.then_some(Slab {
                record,
                role,
                zeroed: false,
            })
        })
    }
}
