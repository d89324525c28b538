//! Answers what is known about an address, and how much could be pinned.

use std::ops::Range;

use accelerator_api::RegisterFlags;

use super::budget;
use super::registry::{self, Entry};
use crate::base::os::between;
use crate::base::{MemoryKind, PinState, Reason, Result, process};
use crate::driver::Accelerator;
use crate::lifetime::{Kind, index};

/// What is known about an address in host memory.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct AddressInfo {
    /// Whether it is pinned for the device that was asked.
    pub state: PinState,
    /// How the device reaches it, or `None` for ordinary memory.
    pub kind: Option<MemoryKind>,
    /// The whole registration or managed allocation around it, if hostpin made one.
    pub range: Option<Range<usize>>,
}

impl Accelerator {
    /// The most bytes that could be pinned through this device: the budget, or `RLIMIT_MEMLOCK`
    /// where that applies and is lower. What the process might borrow is not counted.
    pub fn pin_limit(&self) -> Result<u64> {
        process::check()?;
        budget::most_for(self.0, false)
    }

    /// Looks up any host address. It is never read.
    pub fn query(&self, address: *const u8) -> Result<AddressInfo> {
        process::check()?;
        let address = address.addr();
        let info = |state, kind, range| Ok(AddressInfo { state, kind, range });
        let ordinary = PinState::Pageable(Reason::Policy);
        let mut ours = index::at(address);
        ours.retain(|record| record.device.shares_driver(self.0) && record.is_settled());
        if let Some(entry) = ours.iter().find_map(|record| Entry::of(record)) {
            let range = Some(entry.range.start()..entry.range.end());
            if !entry.covers(between(address, address + 1)) {
                return info(PinState::Pageable(Reason::Partial), None, None);
            }
            if !entry.device.serves(self.0) {
                return info(ordinary, None, range);
            }
            let kind = match entry.flags.contains(RegisterFlags::MAPPED) {
                true => MemoryKind::HostMapped,
                false => MemoryKind::Pinned,
            };
            return info(entry.state(), Some(kind), range);
        }
        if let Some(managed) = ours
            .iter()
            .find(|it| it.kind == Kind::Managed && it.is_open())
        {
            let state = PinState::Pageable(Reason::Managed);
            return info(state, Some(MemoryKind::Managed), Some(managed.range()));
        }
        if address != 0 && registry::is_foreign(self.0, address) {
            return info(PinState::Foreign, Some(MemoryKind::Pinned), None);
        }
        info(ordinary, None, None)
    }
}
