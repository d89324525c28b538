//! The steps of pinning one range: look it up, pay for it, fault it in, and only then register it.
//!
//! Vendors take page faults under a lock that stalls the whole device, so the driver is never given
//! a page that is not in memory. Nothing is touched before the budget and the machine have agreed.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use accelerator_api::{Capabilities, HostRange, RegisterFlags, Traits};

use super::budget::{Charge, Demand};
use super::headroom::Headroom;
use super::pageable::{Pageable, PageableCause};
use super::registry::plan::{Piece, Plan, Rules, plan};
use super::registry::{self, Claim, Entry, Found};
use super::{Pin, PinOptions, Progress, pressure};
use crate::base::os::inspect::{self, InFile, Nature};
use crate::base::os::mapping::advise;
use crate::base::os::populate::{Fill, Populating, populate, start_helpers};
use crate::base::os::{self, pages_of};
use crate::base::system::{huge_page_size, page_size};
use crate::base::{Config, Error, ErrorKind, Policy, Result, Tag, config, process};
use crate::driver::Device;
use crate::lifetime::{Hold, Kind, Owned};

/// Where the range comes from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Source<'a> {
    /// We mapped it a moment ago, as private memory.
    Fresh,
    /// We mapped it a moment ago, from the kernel's reserve of huge pages.
    Reserved,
    /// We mapped it a moment ago, from a file or shared memory.
    Shared { fill: Fill<'a>, writable: bool },
    /// The caller's, which may be anything.
    Existing(Nature),
}

pub(crate) struct Job<'a> {
    range: HostRange,
    device: &'static Device,
    kind: Kind,
    source: Source<'a>,
    options: &'a PinOptions,
    config: Arc<Config>,
    in_file: Option<InFile>,
    /// The budget's consent, where it was needed to choose the size.
    pub(crate) charge: Cell<Option<Charge>>,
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
            Source::Fresh | Source::Reserved => None,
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
        })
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
            Source::Fresh | Source::Reserved => true,
            Source::Shared { writable, .. } | Source::Existing(Nature { writable, .. }) => writable,
        }
    }

    /// Pins `record`'s range, or leaves it pageable, as the policy says. After an error the record
    /// keeps whatever could not be undone.
    ///
    /// # Safety
    ///
    /// The record is this job's, and the range stays mapped until it has been released.
    pub(crate) unsafe fn run(&self, record: &Hold) -> Result<Pin> {
        let policy = self.options.policy.unwrap_or(self.config.pin);
        let len = self.range.len();
        let cause = match policy {
            Policy::Never if self.options.mapped => {
                return Err(Error::invalid(
                    "mapped memory must be pinned, but the policy is never",
                ));
            }
            Policy::Never => PageableCause::POLICY,
            // SAFETY: the caller's promise is the same.
            _ => match unsafe { self.pin(record) } {
                Err(error) if self.options.mapped || Entry::of(record).is_some() => {
                    let error = error.context(format_args!("cannot pin {}", os::size(len)));
                    return Err(pressure::naming_holders(error));
                }
                Err(error) => PageableCause::after(error, len, policy)?,
                pinned => return pinned,
            },
        };
        self.leave_pageable(record, cause)
    }

    /// Counts the range as pageable. Memory that we made is still brought in, since it is still RAM.
    pub(crate) fn leave_pageable(&self, record: &Hold, cause: PageableCause) -> Result<Pin> {
        if !matches!(
            self.source,
            Source::Existing(_)
                | Source::Shared {
                    fill: Fill::Read,
                    ..
                }
        ) {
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
        let plan = plan(self.range.start()..self.padded_end(), &self.rules())?;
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
        self.device
            .require(Capabilities::REGISTER, "registering memory")?;
        self.check_limits(&plan)?;
        claim.pay_with(self.charge.take().map_or_else(|| self.pay(), Ok)?);
        // SAFETY: the caller keeps the range mapped.
        let Err(error) = self.bring_in(|pages| unsafe { self.register(&mut claim, &plan, pages) })
        else {
            claim.finish(plan.chunks);
            return Ok(Pin::Ours(Arc::clone(record)));
        };
        drop(claim);
        Err(match Entry::of(record) {
            None => name_memlock(error),
            Some(_) => {
                error.and("undoing it failed too, so a part stays pinned until a trim succeeds")
            }
        })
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
    fn check_limits(&self, plan: &Plan) -> Result<()> {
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

    fn flags(&self) -> Result<RegisterFlags> {
        let mut flags = self.device.base_flags();
        if self.options.mapped {
            self.device
                .require(Capabilities::DEVICE_POINTERS, "host-mapped memory")?;
            flags |= RegisterFlags::MAPPED;
        }
        if !self.pages_are_writable() {
            self.device
                .require(Capabilities::READ_ONLY, "pinning read-only memory")?;
        }
        flags.set(
            RegisterFlags::READ_ONLY,
            !self.is_writable() && self.device.can(Capabilities::READ_ONLY),
        );
        Ok(flags)
    }

    fn pay(&self) -> Result<Charge> {
        let shared = matches!(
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

    /// Runs `lead` while the missing pages are faulted in. It gets `None` if there are none.
    fn bring_in(&self, lead: impl FnOnce(Option<&Populating<'_>>) -> Result<()>) -> Result<()> {
        let (missing, fill) = match self.source {
            Source::Fresh => (self.range.len(), Fill::Fresh),
            Source::Reserved => (0, Fill::Fresh),
            Source::Shared { fill, .. } => {
                // Asking page by page would take minutes to refuse an absurd size.
                if let Fill::Reserve(file) = fill {
                    let has = rustix::fs::fstat(file).map_or(0, |stat| stat.st_blocks as usize);
                    let lacks = self.range.len().saturating_sub(has * 512);
                    self.making_room(|| Headroom::take_in(self.in_file, lacks))?;
                }
                (inspect::missing_bytes(self.range)?, fill)
            }
            Source::Existing(nature) => {
                let missing = inspect::missing_bytes(self.range)?;
                match nature.writable && !nature.file {
                    true if inspect::hides_residency() => {
                        (inspect::least_missing_bytes(self.range), Fill::Private)
                    }
                    true if missing == 0 => return lead(None),
                    true => (missing, Fill::Private),
                    false => (missing, Fill::Read),
                }
            }
        };
        start_helpers(self.range.len(), self.config.thread_count());
        let headroom = self.making_room(|| Headroom::take_in(self.in_file, missing))?;
        if matches!(fill, Fill::Private) && missing > self.range.len() / 2 {
            self.ask_for_huge_pages();
        }
        let arrived = |bytes| headroom.arrived(bytes);
        populate(
            self.range,
            fill,
            self.config.thread_count(),
            &arrived,
            |pages| lead(Some(pages)),
        )
    }

    /// The caller's memory is mostly untouched, so it faults in as fast as ours with this advice.
    fn ask_for_huge_pages(&self) {
        let huge = huge_page_size();
        let (start, end) = (
            self.range.start().next_multiple_of(huge),
            self.range.end() / huge * huge,
        );
        if start < end && self.options.huge_pages.unwrap_or(self.config.huge_pages) {
            // SAFETY: the advice changes no byte. Without it the pages only come more slowly.
            let _ = unsafe { advise(os::between(start, end), libc::MADV_HUGEPAGE) };
        }
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run).
    unsafe fn register(
        &self,
        claim: &mut Claim<'_>,
        plan: &Plan,
        pages: Option<&Populating<'_>>,
    ) -> Result<()> {
        let (padding, end) = (
            self.range.end().next_multiple_of(page_size()),
            self.pages().end,
        );
        if padding < end {
            // SAFETY: the padding is ours and unused. If this fails, the driver faults it in.
            let _ = unsafe { advise(os::between(padding, end), libc::MADV_POPULATE_WRITE) };
        }
        let mut registered = 0;
        for piece in &plan.pieces {
            let end = piece.range.end.min(self.range.end());
            self.wait_for(pages, end, registered)?;
            // SAFETY: the caller keeps the range mapped.
            self.making_room(|| unsafe { claim.register(piece) })?;
            registered = end - self.range.start();
        }
        self.report(registered, registered)
    }

    fn wait_for(
        &self,
        pages: Option<&Populating<'_>>,
        end: usize,
        registered: usize,
    ) -> Result<()> {
        match pages {
            Some(pages) => pages.wait_until(end, |faulted_in| self.report(faulted_in, registered)),
            None => self.report(self.range.len(), registered),
        }
    }

    fn report(&self, faulted_in: usize, registered: usize) -> Result<()> {
        process::check()?;
        let progress = Progress {
            total: self.range.len(),
            faulted_in,
            registered,
        };
        let Some(observer) = &self.options.progress else {
            return Ok(());
        };
        let why = match catch_unwind(AssertUnwindSafe(|| observer(progress))) {
            Ok(flow) if flow.is_continue() => return Ok(()),
            Ok(_) => "it was cancelled",
            Err(_) => "the progress callback panicked",
        };
        Err(Error::new(ErrorKind::Cancelled, why))
    }
}

/// Memory that others have locked counts against the limit too, and only the driver then sees it.
fn name_memlock(error: Error) -> Error {
    match error.driver_error() {
        Some(theirs) if theirs.message().contains("RLIMIT_MEMLOCK") => {
            error.with_kind(ErrorKind::MemlockLimit)
        }
        _ => error,
    }
}
