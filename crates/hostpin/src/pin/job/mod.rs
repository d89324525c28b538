//! The steps of pinning one range: look it up, pay for it, fault it in, and only then register it.
//!
//! Vendors take page faults under a lock that stalls the whole device, so the driver is never given
//! a page that is not in memory. Nothing is touched before the budget and the machine have agreed.

mod faulting;

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use accelerator_api::{Capabilities, HostRange, RegisterFlags, Traits};

use super::budget::{Charge, Demand};
use super::pageable::{Pageable, PageableCause};
use super::registry::plan::{Piece, Plan, Rules, plan};
use super::registry::{self, Entry, Found};
use super::{Pin, PinOptions, fork, pressure};
use crate::base::os::inspect::{self, InFile, Nature};
use crate::base::os::placement::OnFork;
use crate::base::os::populate::Fill;
use crate::base::os::{self, pages_of};
use crate::base::{Config, Error, ErrorKind, Policy, Result, Tag, config, process};
use crate::driver::Device;
use crate::lifetime::{Hold, Kind, Owned};

/// Where the range comes from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Source<'a> {
    /// We mapped it a moment ago, as anonymous memory.
    Fresh(OnFork),
    /// We mapped it a moment ago, from the kernel's reserve of huge pages.
    Reserved(OnFork),
    /// We mapped it a moment ago, from a file or shared memory.
    Shared { fill: Fill<'a>, writable: bool },
    /// The caller's, which may be anything.
    Existing(Nature),
}

pub(crate) struct Job<'a> {
    pub(super) range: HostRange,
    device: &'static Device,
    kind: Kind,
    source: Source<'a>,
    options: &'a PinOptions,
    config: Arc<Config>,
    in_file: Option<InFile>,
    /// The budget's consent, where it was needed to choose the size.
    pub(crate) charge: Cell<Option<Charge>>,
    /// Progress is reported as if this many bytes came before the range, and this many in all.
    pub(super) reported_as: (usize, usize),
    /// Setting this cancels the job.
    pub(super) stop: Option<&'a AtomicBool>,
}

impl Source<'_> {
    /// Fails unless all of `range` is mapped and readable.
    pub(crate) fn existing(range: HostRange) -> Result<Self> {
        inspect::nature(range).map(Self::Existing)
    }
}

impl<'a> Job<'a> {
    pub(crate) fn new(
        device: &'static Device,
        kind: Kind,
        range: HostRange,
        source: Source<'a>,
        options: &'a PinOptions,
    ) -> Result<Self> {
        process::check()?;
        let config = config::current()?;
        let in_file = match source {
            Source::Fresh(_) | Source::Reserved(_) => None,
            Source::Shared { .. } => inspect::nature(range)?.in_file,
            Source::Existing(nature) => nature.in_file,
        };
        Ok(Self {
            in_file,
            range,
            device,
            source,
            options,
            config,
            kind,
            charge: Cell::new(None),
            reported_as: (0, range.len()),
            stop: None,
        })
    }

    /// The same job for a `range` that lies in this one's.
    pub(super) fn part(&self, range: HostRange) -> Self {
        let offset = range.start() - self.range.start();
        Self {
            range,
            in_file: self.in_file.map(|start| start.after(offset)),
            config: Arc::clone(&self.config),
            charge: Cell::new(None),
            ..*self
        }
    }

    pub(super) fn policy(&self) -> Policy {
        self.options.policy.unwrap_or(self.config.pin)
    }

    /// A record for the job's range, which `owner` keeps mapped.
    pub(crate) fn new_record(&self, owner: Owned) -> Hold {
        Hold::new(
            self.kind,
            self.device,
            self.range.start()..self.range.end(),
            owner,
        )
    }

    /// A pool counts its own tags.
    fn tag(&self) -> Option<Tag> {
        (self.kind != Kind::Slab).then_some(self.options.tag)
    }

    /// A pool first tries its own free memory and a smaller slab, and so makes room itself.
    fn making_room<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        match self.kind {
            Kind::Slab => attempt(),
            _ => pressure::retrying(attempt),
        }
    }

    /// Whether copies may write to the range.
    pub(crate) fn is_writable(&self) -> bool {
        self.pages_are_writable() && !self.options.read_only
    }

    fn pages_are_writable(&self) -> bool {
        match self.source {
            Source::Fresh(_) | Source::Reserved(_) => true,
            Source::Shared { writable, .. } | Source::Existing(Nature { writable, .. }) => writable,
        }
    }

    /// Whether it is a file that is mapped privately, so that pinning it for writing copies it.
    fn is_in_private_file(&self) -> bool {
        let in_file = matches!(self.source, Source::Existing(it) if it.file && !it.shared);
        // A device that cannot pin for reading alone pins for writing.
        let only_reads = self.options.read_only && self.device.can(Capabilities::READ_ONLY);
        in_file && self.pages_are_writable() && !only_reads
    }

    /// Pins `record`'s range, or leaves it pageable, as the policy says. After an error the record
    /// keeps whatever could not be undone.
    ///
    /// # Safety
    ///
    /// The record is this job's, and the range stays mapped until it has been released.
    pub(crate) unsafe fn run(&self, record: &Hold) -> Result<Pin> {
        // SAFETY: the caller's promise is the same.
        let outcome = (self.policy() != Policy::Never).then(|| unsafe { self.pin(record) });
        self.conclude(record, outcome)
    }

    /// Applies the policy to the `outcome` of pinning, of which there is none if it says never.
    pub(super) fn conclude(&self, record: &Hold, outcome: Option<Result<Pin>>) -> Result<Pin> {
        let cause = match outcome {
            Some(Ok(pin)) => return Ok(pin),
            Some(Err(error)) if Entry::of(record).is_some() => return Err(self.cannot_pin(error)),
            failed => self.fall_back(failed.and_then(Result::err))?,
        };
        self.leave_pageable(record, cause)
    }

    /// Whether the range may be pageable, after an `error` or because the policy says never.
    pub(super) fn fall_back(&self, error: Option<Error>) -> Result<PageableCause> {
        match (error, self.options.mapped) {
            (None, true) => Err(Error::invalid(
                "mapped memory must be pinned, but the policy is never",
            )),
            (None, false) => Ok(PageableCause::POLICY),
            (Some(error), true) => Err(self.cannot_pin(error)),
            (Some(error), false) => PageableCause::after(error, self.range.len(), self.policy()),
        }
    }

    fn cannot_pin(&self, error: Error) -> Error {
        let len = os::size(self.range.len());
        pressure::naming_holders(error.context(format_args!("cannot pin {len}")))
    }

    /// Whether its pages are new, and not those of the caller or of a file on disk.
    pub(super) fn is_ours_to_fill(&self) -> bool {
        !matches!(
            self.source,
            Source::Existing(_)
                | Source::Shared {
                    fill: Fill::Read,
                    ..
                }
        )
    }

    /// Counts the range as pageable. Memory that we made is still brought in, since it is still RAM.
    pub(crate) fn leave_pageable(&self, record: &Hold, cause: PageableCause) -> Result<Pin> {
        if self.is_ours_to_fill() {
            let brought_in = self.bring_in(|pages| self.wait_for(pages, self.range.end(), 0));
            let tried = || {
                format!(
                    "cannot allocate {}, even as pageable memory",
                    os::size(self.range.len())
                )
            };
            brought_in.map_err(|error| pressure::naming_holders(error.context(tried())))?;
        }
        record.add_charge(Box::new(Pageable::count(
            &cause,
            self.range.len(),
            self.tag(),
        )));
        Ok(Pin::Pageable(cause))
    }

    /// Pins the range, whatever the policy.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    pub(crate) unsafe fn pin(&self, record: &Hold) -> Result<Pin> {
        let plan = self.plan()?;
        let flags = self.flags()?;
        let mut claim = match (registry::find(record, self.range, flags)?, self.source) {
            (Found::Shared(other), Source::Existing(_)) => {
                let pin = Pin::Ours(Arc::clone(&other));
                record.share(other);
                return Ok(pin);
            }
            (found, _) => found.exclusive()?,
        };
        if let Source::Existing(nature) = self.source
            && claim.is_foreign(&plan, nature.one_mapping)?
        {
            if self.options.mapped {
                let message = format!(
                    "someone else has pinned {}, so hostpin cannot map it",
                    self.range
                );
                return Err(Error::new(ErrorKind::Overlap, message));
            }
            return Ok(Pin::Foreign);
        }
        self.check_limits(&plan)?;
        if self.is_in_private_file() && self.device.has(Traits::LOCK_ONLY) {
            claim.lock_without_copying();
        }
        claim.pay_with(self.charge.take().map_or_else(|| self.pay(), Ok)?);
        // SAFETY: the caller keeps the range mapped.
        let mut register = |piece: &Piece| unsafe { claim.register(piece) };
        let Err(error) = self.bring_in(|pages| self.register(&plan, pages, &mut register)) else {
            claim.finish(plan.chunks);
            if let Some(count) = self.count_for_forks(self.range.len()) {
                record.add_charge(count);
            }
            return Ok(Pin::Ours(Arc::clone(record)));
        };
        drop(claim);
        if matches!(self.source, Source::Fresh(OnFork::Share))
            && error.driver_kind() == Some(accelerator_api::ErrorKind::Unsupported)
        {
            fork::stop_sharing(self.device);
        }
        Err(match Entry::of(record) {
            None => name_memlock(error),
            Some(_) => {
                error.and("undoing it failed too, so a part stays pinned until a trim succeeds")
            }
        })
    }

    /// Counts `bytes` of the range that have been registered, if a fork would copy them.
    pub(super) fn count_for_forks(&self, bytes: usize) -> Option<Owned> {
        let is_copied = match self.source {
            Source::Fresh(on_fork) | Source::Reserved(on_fork) => on_fork == OnFork::Copy,
            Source::Shared { .. } => false,
            Source::Existing(nature) => nature.writable && !nature.shared,
        };
        (is_copied && !self.device.has(Traits::LOCK_ONLY))
            .then(|| Box::new(fork::Copied::count(bytes, &self.config)) as _)
    }

    pub(super) fn plan(&self) -> Result<Plan> {
        plan(self.range.start()..self.padded_end(), &self.rules())
    }

    /// Where registering ends. Our own mappings reach the end of their last unit of alignment, so
    /// that unit needs no registration of its own.
    fn padded_end(&self) -> usize {
        match self.source {
            Source::Existing(_) => self.range.end(),
            _ => (self.range.end()).next_multiple_of(self.device.info().alignment),
        }
    }

    /// The pages that registering pins.
    fn pages(&self) -> Range<usize> {
        let (start, len) = pages_of(os::between(self.range.start(), self.padded_end()));
        start..start + len
    }

    /// Fails if the device cannot take the plan's pieces, however little else it has registered.
    pub(super) fn check_limits(&self, plan: &Plan) -> Result<()> {
        (self.device).require(Capabilities::REGISTER, "registering memory")?;
        let (info, pages, count) = (self.device.info(), self.pages(), plan.pieces.len());
        // Past its pages, the caller's memory may be another's, or not mapped at all.
        let sticks_out =
            |piece: &Piece| piece.range.start < pages.start || piece.range.end > pages.end;
        let why = if plan.pieces.iter().any(sticks_out) {
            let unit = os::size(info.alignment);
            format!("registers only ranges that start and end at multiples of {unit}")
        } else if count > 1 && self.device.has(Traits::NO_SPLIT) {
            format!(
                "cannot split a buffer, and its alignment or its largest registration would make \
                 {count} pieces of this one"
            )
        } else if let Some(most) = info.max_registration_count.filter(|&most| most < count) {
            format!("allows {most} registrations, and this would take {count}")
        } else {
            return Ok(());
        };
        let message = format!("{} {why}", self.device);
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    fn rules(&self) -> Rules {
        let info = self.device.info();
        // A chunk size of 0 is bad input on every device.
        let is_heeded = |&chunk: &usize| chunk == 0 || !self.device.has(Traits::NO_SPLIT);
        Rules {
            page: self.device.unit(),
            alignment: info.alignment,
            max: info.max_registration,
            chunk: self.options.chunk.filter(is_heeded),
            record: self.options.record,
            seams_matter: !self.device.has(Traits::LOCK_ONLY),
        }
    }

    pub(super) fn flags(&self) -> Result<RegisterFlags> {
        Self::flags_for(self.device, self.pages_are_writable(), self.options)
    }

    pub(super) fn flags_for(
        device: &Device,
        writable: bool,
        options: &PinOptions,
    ) -> Result<RegisterFlags> {
        let mut flags = device.base_flags();
        if options.mapped {
            device.require(Capabilities::DEVICE_POINTERS, "host-mapped memory")?;
            flags |= RegisterFlags::MAPPED;
        }
        if !writable {
            device.require(Capabilities::READ_ONLY, "pinning read-only memory")?;
        }
        let only_reads = !writable || options.read_only;
        flags.set(
            RegisterFlags::READ_ONLY,
            only_reads && device.can(Capabilities::READ_ONLY),
        );
        Ok(flags)
    }

    pub(super) fn pay(&self) -> Result<Charge> {
        // A rank's own part of shared memory is not divided among the ranks.
        let shared = self.options.only.is_none()
            && matches!(
                self.source,
                Source::Shared { .. } | Source::Existing(Nature { shared: true, .. })
            );
        let bytes = self.pages().len();
        let demand = Demand {
            least: bytes,
            most: bytes,
            shared,
            tag: self.tag(),
        };
        self.making_room(|| Charge::take_in(self.in_file, self.device, demand))
    }
}

/// Memory that others have locked counts against the limit too, and only the driver then sees it.
pub(super) fn name_memlock(error: Error) -> Error {
    match error.driver_error() {
        Some(theirs) if theirs.message().contains("RLIMIT_MEMLOCK") => {
            error.with_kind(ErrorKind::MemlockLimit)
        }
        _ => error,
    }
}
