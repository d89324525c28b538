//! New anonymous memory: mapped here and registered, or taken from the vendor's own allocator.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use accelerator_api::{Capabilities, RegisterFlags};
use rustix::mm::ProtFlags;

use super::budget::{Charge, Demand};
use super::headroom::Headroom;
use super::registry::{Claim, Entry};
use super::{Job, Pin, PinOptions, Pinned, Source, pressure};
use crate::base::os::mapping::{Mapping, READ_WRITE};
use crate::base::os::placement::OnFork;
use crate::base::os::{between, round_up, size};
use crate::base::{Config, Error, ErrorKind, Policy, Result, config, interrupt};
use crate::driver::{Device, PerDevice};
use crate::lifetime::{Hold, Kind, fence};

/// Between pieces of this size, the caller may be interrupted.
const ZEROED_AT_ONCE: usize = 64 << 20;

/// A wish for new memory that holds zeros.
pub(crate) struct Fresh<'a> {
    pub(crate) device: &'static Device,
    /// This is not 0.
    pub(crate) len: usize,
    pub(crate) align: usize,
    pub(crate) options: &'a PinOptions,
}

impl Fresh<'_> {
    /// Maps it in whole units of the device, and gives the notes of its placement.
    pub(crate) fn map(
        &self,
        access: ProtFlags,
        on_fork: OnFork,
        config: &Config,
    ) -> Result<(Mapping, Vec<String>)> {
        let unit = self.device.unit();
        let mut mapping =
            Mapping::aligned(round_up(self.len, unit)?, self.align.max(unit), access)?;
        if on_fork == OnFork::Share {
            mapping = mapping.into_shared(None, usize::MAX, access)?;
        }
        let notes = mapping.place(&self.options.placement(self.device, config, on_fork));
        Ok((mapping, notes))
    }

    /// Pins it, or leaves it pageable, as the policy says. `charge` pays for it, if there is one.
    /// The notes say what was asked for and not had.
    pub(crate) fn pin(&self, mut charge: Option<Charge>) -> Result<(Pinned, Vec<String>)> {
        fence::sweep_briefly();
        let (device, options, config) = (self.device, self.options, config::current()?);
        let pins = options.policy.unwrap_or(config.pin) != Policy::Never;
        let offered = pins && device.can(Capabilities::HOST_ALLOC);
        let mut from_vendor =
            offered && (options.vendor_alloc || !device.can(Capabilities::REGISTER));
        loop {
            let mut failure = None;
            if from_vendor {
                match self.allocate(charge.take()) {
                    Ok(pinned) => return Ok((pinned, self.notes_on_the_vendor())),
                    Err(error) => failure = Some(error),
                }
            }
            let on_fork = options.on_fork(device, &config, false);
            let (mapping, mut notes) =
                pressure::retrying(|| self.map(READ_WRITE, on_fork, &config))?;
            let start = mapping.range().start();
            let range = between(start, start + self.len);
            let job = Job::new(device, Kind::Own, range, Source::Fresh(on_fork), options)?;
            job.charge.set(charge.take());
            let record = job.new_record(Box::new(mapping));
            // SAFETY: the record owns the mapping.
            let outcome = failure
                .map(Err)
                .or_else(|| pins.then(|| unsafe { job.pin(&record) }));
            let is_refused = matches!(&outcome, Some(Err(it)) if it.driver_kind() == Some(accelerator_api::ErrorKind::Unsupported));
            if is_refused && !from_vendor && Entry::of(&record).is_none() {
                // Private pages are tried after shared ones, and the vendor's allocator after both.
                if options.on_fork(device, &config, false) != on_fork {
                    continue;
                }
                if offered {
                    from_vendor = true;
                    continue;
                }
            }
            let pin = job.conclude(&record, outcome)?;
            if options.vendor_alloc && pins && !offered {
                notes.push(format!("{device} has no pinned allocator of its own"));
            }
            return Ok((Pinned::of(record, pin, job.is_writable()), notes));
        }
    }

    /// What a forked child gets of memory that cannot be mapped again if the driver refuses shared
    /// pages. The driver is asked once, with one unit.
    pub(crate) fn settled_on_fork(&self, config: &Config, explicit_huge_pages: bool) -> OnFork {
        static HAS_BEEN_ASKED: PerDevice<AtomicBool> = PerDevice::new();
        let on_fork = || (self.options).on_fork(self.device, config, explicit_huge_pages);
        let asked = HAS_BEEN_ASKED.of_driver(self.device);
        if on_fork() == OnFork::Share && !asked.load(Relaxed) {
            let options = &PinOptions::default()
                .policy(Policy::Require)
                .share_on_fork(true);
            let trial = Fresh {
                len: 1,
                options,
                ..*self
            }
            .pin(None);
            asked.store(trial.is_ok(), Relaxed);
        }
        on_fork()
    }

    fn allocate(&self, mut charge: Option<Charge>) -> Result<Pinned> {
        let (device, options) = (self.device, self.options);
        let flags = Job::flags_for(device, true, options)? - RegisterFlags::READ_ONLY;
        let bytes = round_up(self.len, device.unit())?;
        let demand = Demand {
            least: bytes,
            most: bytes,
            shared: false,
            tag: Some(options.tag),
        };
        let record: Hold = pressure::retrying(|| {
            let charge = charge
                .take()
                .map_or_else(|| Charge::take(device, demand), Ok)?;
            let _headroom = Headroom::take(bytes)?;
            interrupt::check()?;
            Claim::allocate(Kind::Own, device, flags, charge)
        })?;
        if !record.start.is_multiple_of(self.align) {
            let message = format!(
                "{device}'s allocator does not align to {}",
                size(self.align)
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let start = std::ptr::with_exposed_provenance_mut::<u8>(record.start);
        for offset in (0..self.len).step_by(ZEROED_AT_ONCE) {
            interrupt::check()?;
            // SAFETY: the allocation is at least this long, and nobody else has seen it.
            unsafe {
                start
                    .add(offset)
                    .write_bytes(0, ZEROED_AT_ONCE.min(self.len - offset))
            };
        }
        let pin = Pin::Ours(std::sync::Arc::clone(&record));
        let pinned = Pinned::of(record, pin, !options.read_only);
        pinned.set_len(self.len);
        Ok(pinned)
    }

    fn notes_on_the_vendor(&self) -> Vec<String> {
        let (device, options) = (self.device, self.options);
        let unasked = format!(
            "{device} refuses to register memory, so this comes from its own allocator; shared \
             memory, files and the caller's own memory cannot be pinned"
        );
        let places = options.numa.is_some() || options.huge_pages.is_some() || options.dont_dump;
        let forks = options.wipe_on_fork || options.share_on_fork.is_some();
        let unheeded =
            "the vendor's allocator decides on huge pages, NUMA nodes, forks and core dumps";
        let notes = [
            (!options.vendor_alloc, unasked),
            (places || forks, unheeded.into()),
        ];
        (notes
            .into_iter()
            .filter_map(|(applies, note)| applies.then_some(note)))
        .collect()
    }
}
