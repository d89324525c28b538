//! Gets memory for a pool from the system: pinned slabs, and pageable blocks. No lock is held here.

use std::sync::atomic::Ordering;

use accelerator_api::{Capabilities, HostRange, Traits};

use super::Shared;
use super::mapped::Held;
use crate::base::os::mapping::{READ_WRITE, check_address_space};
use crate::base::os::placement::OnFork;
use crate::base::os::{between, round_up};
use crate::base::system::page_size;
use crate::base::{Config, Error, ErrorKind, Policy, Result, interrupt};
use crate::lifetime::{Hold, Kind};
use crate::pin::budget::{Charge, Demand};
use crate::pin::headroom::Headroom;
use crate::pin::pageable::{Pageable, PageableCause};
use crate::pin::registry::Claim;
use crate::pin::{Fresh, Job, Pin, PinOptions, Pinned, Source};

/// Up to this size a pageable block comes from the heap.
const LARGEST_ON_HEAP: usize = 128 << 10;

/// Pinned memory. Dropping it unregisters and unmaps it.
pub(super) struct Slab {
    pub(super) record: Hold,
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
        between(self.record.start, self.record.range().end)
    }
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
            let least = round_up(least.saturating_add(padding), device.unit())?;
            let most = round_up(most, device.unit())?.max(least);
            let mut share = self.cap.take(least, most, device.unit())?;
            let charge = Charge::take(
                device,
                Demand {
                    least,
                    most: share.bytes,
                    shared: false,
                    tag: None,
                },
            )?;
            share.shrink(charge.bytes());
            Ok::<_, Error>((charge, share))
        };
        let by_default = config.vendor_alloc || device.has(Traits::PREFER_HOST_ALLOC);
        let wanted =
            self.options.vendor_alloc.unwrap_or(by_default) || !device.can(Capabilities::REGISTER);
        let offered = device.can(Capabilities::HOST_ALLOC);
        let options = self.pin_options(config).policy(Policy::Require);
        let mut registers = !(wanted && offered);
        while registers {
            let ((charge, share), on_fork) = (pay(0)?, options.on_fork(device, config, false));
            match self.register(charge, align, &options, on_fork, config) {
                // Private pages are tried after shared ones, and the vendor's allocator after both.
                Err(_) if options.on_fork(device, config, false) != on_fork => {}
                Err(error) if offered && error.kind() == ErrorKind::Unsupported => {
                    registers = false
                }
                record => {
                    let record = record?;
                    record.add_charge(Box::new(share));
                    return Ok(Slab {
                        record,
                        role,
                        zeroed: true,
                    });
                }
            }
        }
        // No vendor promises an alignment, but a slab is padded only once this one has missed it.
        let record = loop {
            let padded = align > page_size() || self.misaligns.load(Ordering::Relaxed);
            let (charge, share) = pay(if padded { align - 1 } else { 0 })?;
            let _headroom = Headroom::take(charge.bytes())?;
            interrupt::check()?;
            let record = Claim::allocate(Kind::Slab, device, device.base_flags(), charge)?;
            interrupt::check()?;
            record.add_charge(Box::new(share));
            if padded || record.start.next_multiple_of(align) + least <= record.range().end {
                break record;
            }
            self.misaligns.store(true, Ordering::Relaxed);
        };
        record.add_charge(Box::new(Held::new(&self.mapped, record.capacity, false)));
        Ok(Slab {
            record,
            role,
            zeroed: false,
        })
    }

    fn register(
        &self,
        charge: Charge,
        align: usize,
        options: &PinOptions,
        on_fork: OnFork,
        config: &Config,
    ) -> Result<Hold> {
        let len = charge.bytes();
        let pin = |job: Job<'_>, record: &Hold| {
            job.charge.set(Some(charge));
            // SAFETY: the record owns the mapping.
            unsafe { job.pin(record) }
        };
        let (record, _) = self.map(
            Fresh {
                device: self.device,
                len,
                align,
                options,
            },
            on_fork,
            config,
            pin,
        )?;
        record.open(len, true);
        Ok(record)
    }

    /// `len` zeroed, pageable bytes at a multiple of `align`.
    pub(super) fn map_pageable(
        &self,
        len: usize,
        align: usize,
        cause: PageableCause,
        config: &Config,
    ) -> Result<Pinned> {
        if len.saturating_add(align) > LARGEST_ON_HEAP {
            let (device, options) = (self.device, &self.pin_options(config).policy(Policy::Never));
            let fresh = Fresh {
                device,
                len,
                align,
                options,
            };
            let on_fork = options.on_fork(device, config, false);
            let (record, pin) = self.map(fresh, on_fork, config, |job, record| {
                job.leave_pageable(record, cause)
            })?;
            return Ok(Pinned::of(record, pin, true));
        }
        check_address_space(len + align)?;
        let mut bytes = vec![0_u8; len + align - 1];
        let start = bytes
            .as_mut_ptr()
            .expose_provenance()
            .next_multiple_of(align);
        let owner = Box::new((bytes, Held::new(&self.mapped, len, true)));
        let record = Hold::new(Kind::Slab, self.device, start..start + len, owner);
        record.add_charge(Box::new(Pageable::count(&cause, len, None)));
        Ok(Pinned::of(record, Pin::Pageable(cause), true))
    }

    /// Maps fresh memory, has `prepare` pin it or fault it in, and then counts it as held.
    fn map(
        &self,
        fresh: Fresh<'_>,
        on_fork: OnFork,
        config: &Config,
        prepare: impl FnOnce(Job<'_>, &Hold) -> Result<Pin>,
    ) -> Result<(Hold, Pin)> {
        let (mapping, _notes) = fresh.map(READ_WRITE, on_fork, config)?;
        let (range, source) = (mapping.range(), Source::Fresh(on_fork));
        let job = Job::new(self.device, Kind::Slab, range, source, fresh.options)?;
        let record = job.new_record(Box::new(mapping));
        let pin = prepare(job, &record)?;
        record.add_charge(Box::new(Held::new(
            &self.mapped,
            record.capacity,
            matches!(pin, Pin::Pageable(_)),
        )));
        Ok((record, pin))
    }
}
