//! Gets memory for a pool from the system: pinned slabs, and pageable blocks. No lock is held here.

use std::sync::Arc;

use accelerator_api::{Capabilities, HostRange, Traits};

use super::Shared;
use super::mapped::Held;
use crate::base::os::mapping::Mapping;
use crate::base::os::round_up;
use crate::base::system::page_size;
use crate::base::{Config, ErrorKind, Result};
use crate::pin::PinOptions;
use crate::pin::budget::{Charge, Demand, Headroom};
use crate::pin::pageable::{Excuse, Pageable};
use crate::pin::registry::{Claim, Keep, Lease};
use crate::pin::{Job, Pin, Refusal, Source};

/// Up to this size a pageable block comes from the heap.
const LARGEST_ON_HEAP: usize = 128 << 10;

/// Pinned memory. Dropping it unregisters and unmaps it.
pub(super) struct Slab {
    pub(super) lease: Lease,
    pub(super) role: Role,
    /// Nobody has written to it, so it holds zeros.
    pub(super) zeroed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Ordinary,
    /// Asked for ahead of need, so growing does not release it.
    Reserved,
    /// It holds one block, and is released with it.
    Single,
}

impl Slab {
    pub(super) fn range(&self) -> HostRange {
        self.lease.entry().range
    }
}

pub(super) struct Loose {
    pub(super) start: usize,
    pub(super) pageable: Pageable,
    _memory: Keep,
    _held: Held,
}

impl Shared {
    fn pin_options(&self, config: &Config) -> PinOptions {
        self.options
            .pin
            .clone()
            .wipe_on_fork(self.options.wipe_on_fork.unwrap_or(config.wipe_on_fork))
    }

    /// A slab with room for `least` bytes at a multiple of `align`, and for `most` if the budget
    /// has as much.
    pub(super) fn pin_slab(
        &self,
        least: usize,
        most: usize,
        align: usize,
        role: Role,
        config: &Config,
    ) -> Result<Slab> {
        let device = self.device;
        let pay = |padding: usize| {
            let least = round_up(least.saturating_add(padding), page_size())?;
            let most = round_up(most, page_size())?.max(least);
            Charge::take(
                device,
                Demand {
                    least,
                    most,
                    shared: false,
                    tag: None,
                },
            )
        };
        let by_default = config.vendor_alloc || device.has(Traits::PREFER_HOST_ALLOC);
        let wanted =
            self.options.vendor_alloc.unwrap_or(by_default) || !device.can(Capabilities::REGISTER);
        let offered = device.can(Capabilities::HOST_ALLOC);
        if !(wanted && offered) {
            match self.register(pay(0)?, align, config) {
                Err(error) if offered && error.kind() == ErrorKind::Unsupported => {}
                lease => {
                    return Ok(Slab {
                        lease: lease?,
                        role,
                        zeroed: true,
                    });
                }
            }
        }
        // No vendor promises an alignment.
        let charge = pay(align - 1)?;
        let _headroom = Headroom::take(charge.bytes())?;
        let mut lease = Claim::allocate(device, charge)?;
        lease.keep(Box::new(Held::new(
            &self.mapped,
            lease.entry().range.len(),
            false,
        )));
        Ok(Slab {
            lease,
            role,
            zeroed: false,
        })
    }

    fn register(&self, charge: Charge, align: usize, config: &Config) -> Result<Lease> {
        let (options, mapping) = (
            self.pin_options(config),
            Mapping::anonymous(charge.bytes(), align)?,
        );
        mapping.place(&options.placement(self.device, config));
        let mut job = Job::new(self.device, mapping.range(), Source::Fresh, &options)?;
        job.tag = None;
        job.charge.set(Some(charge));
        // SAFETY: the mapping goes into whichever lease comes of this.
        let (mut lease, error) = match unsafe { job.pin() } {
            Ok(Pin::Ours(lease)) => (lease, None),
            Ok(_) => unreachable!("fresh memory is pinned by us or refused"),
            Err(Refusal {
                error,
                stuck: Some(lease),
            }) => (lease, Some(error)),
            Err(Refusal { error, stuck: None }) => return Err(error),
        };
        let held = Held::new(&self.mapped, mapping.range().len(), false);
        lease.keep(Box::new((mapping, held)));
        error.map_or(Ok(lease), Err)
    }

    /// `len` zeroed, pageable bytes at a multiple of `align`.
    pub(super) fn map_loose(
        &self,
        len: usize,
        align: usize,
        excuse: Excuse,
        config: &Config,
    ) -> Result<Loose> {
        if len.saturating_add(align) <= LARGEST_ON_HEAP {
            let mut bytes = vec![0_u8; len + align - 1];
            let start = bytes
                .as_mut_ptr()
                .expose_provenance()
                .next_multiple_of(align);
            let held = Held::new(&self.mapped, len, true);
            return Ok(Loose {
                start,
                pageable: Pageable::count(excuse, len, None),
                _memory: Box::new(bytes),
                _held: held,
            });
        }
        let (options, mapping) = (self.pin_options(config), Mapping::anonymous(len, align)?);
        mapping.place(&options.placement(self.device, config));
        let range = mapping.range();
        let mut job = Job::new(self.device, range, Source::Fresh, &options)?;
        job.tag = None;
        let pageable = job.leave_pageable(excuse)?;
        Ok(Loose {
            start: range.start(),
            pageable,
            _memory: Box::new(mapping),
            _held: Held::new(&self.mapped, range.len(), true),
        })
    }

    /// Drops what has left the pool, on another thread if that could wait for a stream.
    pub(super) fn release(self: &Arc<Self>, leaving: super::state::Leaving) {
        if !leaving.slabs.is_empty() {
            self.device.release(leaving.slabs);
        }
    }
}
