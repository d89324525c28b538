//! The steps of pinning one range: look it up, pay for it, fault it in, and only then register it.
//!
//! Vendors take page faults under a lock that stalls the whole device, so the driver is never given
//! a page that is not in memory. Nothing is touched before the budget and the machine have agreed.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use accelerator_api::{Capabilities, HostRange, RegisterFlags, Traits};

use super::{Pin, PinOptions, Progress};
use crate::base::os::inspect::{self, Nature};
use crate::base::os::mapping::advise;
use crate::base::os::populate::{Fill, Populating, populate};
use crate::base::os::{self, pages_of};
use crate::base::system::{huge_page_size, page_size};
use crate::base::{Config, Error, ErrorKind, Policy, Result, Tag, config, process};
use crate::driver::Device;
use crate::pin::budget::{self, Charge, Demand, Headroom};
use crate::pin::pageable::{Excuse, Pageable};
use crate::pin::pressure;
use crate::pin::registry::plan::{Plan, Rules, plan};
use crate::pin::registry::{Claim, Found, Lease};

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
    pub(crate) range: HostRange,
    device: &'static Device,
    source: Source<'a>,
    options: &'a PinOptions,
    config: Arc<Config>,
    /// `None` in a pool, which keeps its own books.
    pub(crate) tag: Option<Tag>,
    /// It comes through the raw pair.
    pub(crate) raw: bool,
    /// The budget's consent, where it was needed to choose the size.
    pub(crate) charge: Cell<Option<Charge>>,
}

/// A failure to pin.
pub(crate) struct Refusal {
    pub(crate) error: Error,
    /// What could not be undone. The memory must outlive it.
    pub(crate) stuck: Option<Lease>,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, stuck: None }
    }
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
        range: HostRange,
        source: Source<'a>,
        options: &'a PinOptions,
    ) -> Result<Self> {
        process::check()?;
        let config = config::current()?;
        Ok(Self {
            range,
            device,
            source,
            options,
            config,
            tag: Some(options.tag),
            raw: false,
            charge: Cell::new(None),
        })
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

    /// Pins the range, or leaves it pageable, as the policy says.
    ///
    /// # Safety
    ///
    /// The range stays mapped until the pin, or a refusal's lease, has been released.
    pub(crate) unsafe fn run(&self) -> Result<Pin, Refusal> {
        let policy = self.options.policy.unwrap_or(self.config.pin);
        let len = self.range.len();
        let excuse = match policy {
            Policy::Never if self.options.mapped => {
                return Err(Error::invalid(
                    "mapped memory must be pinned, but the policy is never",
                )
                .into());
            }
            Policy::Never => Excuse::POLICY,
            // SAFETY: the caller keeps the range mapped.
            _ => match unsafe { self.pin() } {
                Err(Refusal { error, stuck: None }) if !self.options.mapped => {
                    Excuse::after(error, len, policy)?
                }
                Err(Refusal { error, stuck }) => {
                    let error = pressure::naming_holders(
                        error.context(format_args!("cannot pin {}", os::size(len))),
                    );
                    return Err(Refusal { error, stuck });
                }
                pinned => return pinned,
            },
        };
        Ok(Pin::Pageable(self.leave_pageable(excuse)?))
    }

    /// Counts the range as pageable. Memory that we made is still brought in, since it is still RAM.
    pub(crate) fn leave_pageable(&self, excuse: Excuse) -> Result<Pageable> {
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
        Ok(Pageable::count(excuse, self.range.len(), self.tag))
    }

    /// Pins the range, whatever the policy.
    ///
    /// # Safety
    ///
    /// As for [`run`](Self::run).
    pub(crate) unsafe fn pin(&self) -> Result<Pin, Refusal> {
        let plan = plan(self.range.start()..self.range.end(), &self.rules())?;
        let flags = self.flags()?;
        let found = self
            .device
            .driver
            .registry
            .find(self.device, self.range, flags)?;
        let mut claim = match (found, self.source) {
            (Found::Shared(lease), Source::Existing(_)) => return Ok(Pin::Ours(lease)),
            (found, _) => found.exclusive()?,
        };
        claim.raw = self.raw;
        if matches!(self.source, Source::Existing(_)) && claim.is_foreign(&plan)? {
            if self.options.mapped {
                let message = format!(
                    "someone else has pinned {}, so hostpin cannot map it",
                    self.range
                );
                return Err(Error::new(ErrorKind::Overlap, message).into());
            }
            return Ok(Pin::Foreign);
        }
        self.device
            .require(Capabilities::REGISTER, "registering memory")?;
        let mut charge = self.charge.take().map_or_else(|| self.pay(), Ok)?;
        // SAFETY: the caller keeps the range mapped.
        match self.bring_in(|pages| unsafe { self.register(&mut claim, &plan, &mut charge, pages) })
        {
            Ok(()) => Ok(Pin::Ours(claim.finish(plan.chunks))),
            Err(error) => Err(match claim.roll_back() {
                None => name_memlock(error).into(),
                stuck => Refusal {
                    error: error
                        .and("undoing it failed too, so a part stays pinned until a trim succeeds"),
                    stuck,
                },
            }),
        }
    }

    fn rules(&self) -> Rules {
        let info = self.device.info();
        Rules {
            page: page_size(),
            alignment: info.alignment,
            max: info.max_registration,
            chunk: self.options.chunk,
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
        let bytes = pages_of(self.range).1;
        let take = || {
            Charge::take(
                self.device,
                Demand {
                    least: bytes,
                    most: bytes,
                    shared,
                    tag: self.tag,
                },
            )
        };
        let could_fit = shared || bytes as u64 <= budget::limit_for(self.device)?;
        if could_fit {
            pressure::retrying(take)
        } else {
            take()
        }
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
                    pressure::retrying(|| Headroom::take(lacks))?;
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
        let headroom = pressure::retrying(|| Headroom::take(missing))?;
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
        claim: &mut Claim,
        plan: &Plan,
        charge: &mut Charge,
        pages: Option<&Populating<'_>>,
    ) -> Result<()> {
        let mut registered = 0;
        for (index, piece) in plan.pieces.iter().enumerate() {
            let end = piece.range.end.min(self.range.end());
            self.wait_for(pages, end, registered)?;
            let last = index + 1 == plan.pieces.len();
            // SAFETY: the caller keeps the range mapped.
            pressure::retrying(|| unsafe { claim.register(piece, last, charge) })?;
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
