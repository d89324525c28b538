//! Pins a region in steps while it is in use: in the background, in parts, or as it grows.
//!
//! The region's record claims all of its addresses at once, with a registration that has nothing in
//! it. Each step is paid for on the caller's thread, and then adds its chunks to that registration.
//! A copy asks what is there when it is queued, so it is right at any time.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use accelerator_api::{HostRange, Traits};
use rustix::io::Errno;

use super::budget::Charge;
use super::headroom::Headroom;
use super::job::name_memlock;
use super::pageable::{Pageable, PageableCause};
use super::registry::plan::{Piece, Plan};
use super::registry::{self, Entry, Segment};
use super::{Job, Pin, PinOptions, Pinned, Source};
use crate::base::os::populate::{Fill, Populating};
use crate::base::os::shared_pages::reserve_error;
use crate::base::os::{between, size};
use crate::base::{Error, ErrorKind, PinState, Policy, Reason, Result, interrupt, process};
use crate::lifetime::{Hold, Kind, Owned, Record};

/// How much a background region registers in a call, unless it is told. Other threads' calls to the
/// driver wait for as long as that takes.
const BACKGROUND_CHUNK: usize = 32 << 20;

/// What lies behind a region's addresses.
pub(crate) trait Pages: Send + Sync + 'static {
    fn source(&self) -> Source<'_>;
}

pub(crate) struct Stepwise {
    /// This is no hold. The record's release stops the steps, and waits for them.
    record: Arc<Record>,
    pages: Arc<dyn Pages>,
    options: PinOptions,
    /// How many bytes have been asked for, and how many are pinned from the front.
    wanted: AtomicUsize,
    ready: AtomicUsize,
    /// Why some of it was not pinned, and the error if the policy did not allow that.
    cause: OnceLock<PageableCause>,
    error: OnceLock<Error>,
}

/// One range of a step, which has been paid for.
struct Part {
    range: HostRange,
    pinning: Result<(Plan, Charge), PageableCause>,
    headroom: Option<Headroom>,
}

/// Ranges that the budget and the machine have agreed to, of which no page has been touched.
pub(crate) struct Step(Vec<Part>);

impl Stepwise {
    /// Claims all of `record`'s range, and gives its handle, which has no bytes yet.
    pub(crate) fn new(
        record: Hold,
        pages: Arc<dyn Pages>,
        writable: bool,
        options: &PinOptions,
    ) -> Result<(Arc<Self>, Pinned)> {
        let (device, mut options) = (record.device, options.clone());
        if options.background && options.chunk.is_none() {
            // Half of a device's registrations are left for others.
            let most = device.info().max_registration_count.unwrap_or(1 << 20) / 2;
            let least = record.capacity.div_ceil(most.max(1));
            options.chunk = Some(BACKGROUND_CHUNK.max(least.next_multiple_of(device.unit())));
        }
        let whole = between(record.start, record.range().end);
        // Flags that the device lacks are a failure of each step, on which the policy decides.
        let flags = Job::flags_for(device, writable, &options).unwrap_or(device.base_flags());
        let claim = registry::find(&record, whole, flags)?.exclusive()?;
        claim.finish_in_steps();
        let (pin, is_writable) = (
            Pin::Ours(Arc::clone(&record)),
            writable && !options.read_only,
        );
        let this = Self {
            record: Arc::clone(&record),
            pages,
            options,
            wanted: 0.into(),
            ready: 0.into(),
            cause: OnceLock::new(),
            error: OnceLock::new(),
        };
        let pinned = Pinned::of(record, pin, is_writable);
        pinned.set_len(0);
        Ok((Arc::new(this), pinned))
    }

    fn entry(&self) -> &Entry {
        Entry::of(&self.record).expect("the record was given a registration")
    }

    fn steps(&self) -> &registry::Steps {
        (self.entry().steps.as_ref()).expect("the registration is made in steps")
    }

    /// A job from the start of the first range to the end of the last, if there are any.
    fn job_around(&self, mut ranges: impl Iterator<Item = HostRange>) -> Result<Option<Job<'_>>> {
        let Some(first) = ranges.next() else {
            return Ok(None);
        };
        let around = between(first.start(), ranges.last().unwrap_or(first).end());
        let (device, source) = (self.record.device, self.pages.source());
        Job::new(device, Kind::Own, around, source, &self.options).map(Some)
    }

    /// Pays for `offsets`, which are in order, start on the device's units, and can be read.
    pub(crate) fn admit(&self, offsets: &[Range<usize>]) -> Result<Step> {
        let (start, device) = (self.record.start, self.record.device);
        let ranges = || (offsets.iter()).map(|it| between(start + it.start, start + it.end));
        let Some(job) = self.job_around(ranges())? else {
            return Ok(Step(Vec::new()));
        };
        let is_growing = self.wanted.load(Ordering::Relaxed) > 0;
        let admit = |range| {
            let job = job.part(range);
            let pay = || {
                let plan = job.plan()?;
                job.flags()?;
                job.check_limits(&plan)?;
                if is_growing && device.has(Traits::NO_SPLIT) {
                    let message = format!("{device} cannot split a buffer, as growing would");
                    return Err(Error::new(ErrorKind::Unsupported, message));
                }
                Ok((plan, job.pay()?))
            };
            let pinning = match (job.policy() != Policy::Never).then(pay) {
                Some(Ok(paid)) => Ok(paid),
                failed => Err(job.fall_back(failed.and_then(Result::err))?),
            };
            let headroom = (pinning.is_ok() || job.is_ours_to_fill()).then(|| job.promise());
            let headroom = (headroom.transpose()).map_err(|error| {
                error.context(format_args!("cannot allocate {}", size(range.len())))
            })?;
            Ok(Part {
                range,
                pinning,
                headroom: headroom.flatten(),
            })
        };
        // Nobody waits for a background step, so its users would learn of a full file system by a
        // signal. The space is read first, since other ranks may be taking it for these same pages.
        let space = match self.pages.source() {
            Source::Shared {
                fill: Fill::Reserve(file),
                ..
            } if self.options.background => file.space(),
            _ => None,
        };
        let parts: Vec<_> = ranges().map(admit).collect::<Result<_>>()?;
        let missing = (parts.iter().flat_map(|part| &part.headroom))
            .map(Headroom::bytes)
            .sum();
        match space {
            Some(space) if space < missing => Err(reserve_error(missing as usize, Errno::NOSPC)),
            _ => Ok(Step(parts)),
        }
    }

    /// Carries `step` out, here or in the background. After an error here it has been undone.
    ///
    /// # Safety
    ///
    /// The caller holds the record, the step lies after all earlier ones, and no other call runs.
    pub(crate) unsafe fn take(self: &Arc<Self>, step: Step) -> Result<()> {
        if self.steps().stop.load(Ordering::Relaxed) {
            let message = "the region is partly unregistered after a failure, so it cannot grow";
            return Err(Error::new(ErrorKind::InUse, message));
        }
        let bytes = step.0.iter().map(|part| part.range.len()).sum();
        if self.options.background {
            self.wanted.fetch_add(bytes, Ordering::Relaxed);
            let this = Arc::clone(self);
            self.steps()
                .queue
                .run(move || this.run_in_background(step, bytes));
            return Ok(());
        }
        // No copy may find a chunk that could still be undone.
        let (mut segments, mut charges) = (Vec::new(), Vec::new());
        let outcome = self.run(step, bytes, &mut charges, &mut |it| segments.push(it));
        if outcome.is_err() {
            // SAFETY: nobody has been told of these segments.
            let undo = |last: &mut Segment| unsafe { last.release() }.is_ok();
            while segments.pop_if(undo).is_some() {}
            if segments.is_empty() {
                return outcome.map(drop);
            }
            // The record's release will try again, and nothing may be registered over them.
            self.steps().stop.store(true, Ordering::Relaxed);
        }
        segments.into_iter().for_each(|it| self.add(it));
        charges
            .into_iter()
            .for_each(|it| self.record.add_charge(it));
        let cause = outcome?;
        self.wanted.fetch_add(bytes, Ordering::Relaxed);
        self.fall_short(cause);
        Ok(())
    }

    fn add(&self, segment: Segment) {
        self.entry().add(segment);
        if segment.range.start() == self.record.start + self.ready_bytes() {
            self.ready.fetch_add(segment.range.len(), Ordering::Release);
        }
    }

    fn run_in_background(&self, step: Step, bytes: usize) {
        let (mut charges, mut pinned) = (Vec::new(), 0);
        let outcome = self.run(step, bytes, &mut charges, &mut |segment| {
            pinned += segment.range.len();
            self.add(segment);
        });
        charges
            .into_iter()
            .for_each(|it| self.record.add_charge(it));
        let cause = outcome.unwrap_or_else(|error| {
            let cause = PageableCause::despite_the_policy(error.clone());
            // Whoever stopped it needs no warning.
            let counted = match error.kind() {
                ErrorKind::Cancelled | ErrorKind::Exiting => {
                    &PageableCause::without_error(cause.reason)
                }
                _ => &cause,
            };
            let left = Pageable::count(
                counted,
                bytes.saturating_sub(pinned),
                Some(self.options.tag),
            );
            self.record.add_charge(Box::new(left));
            self.error.get_or_init(|| error);
            Some(cause)
        });
        self.fall_short(cause);
    }

    /// Faults the step's `total` bytes in, and gives `keep` each chunk that it registers. It
    /// says why some of them are pageable, if that is so.
    fn run(
        &self,
        Step(parts): Step,
        total: usize,
        charges: &mut Vec<Owned>,
        keep: &mut dyn FnMut(Segment),
    ) -> Result<Option<PageableCause>> {
        let Some(around) = self.job_around(parts.iter().map(|part| part.range))? else {
            return Ok(None);
        };
        let (mut done, mut first_cause, mut pageable) = (0, None, Vec::<Owned>::new());
        let mut rest_until = Instant::now();
        for Part {
            range,
            pinning,
            headroom,
        } in parts
        {
            let mut job = around.part(range);
            (job.reported_as, job.stop) = ((done, total), Some(&self.steps().stop));
            done += range.len();
            let mut pinned = 0;
            let mut register = |piece: &Piece| {
                // The driver's lock is left to other threads for as long as the last call held it.
                std::thread::sleep(rest_until.saturating_duration_since(Instant::now()));
                let began = Instant::now();
                // SAFETY: the piece is whole units of the step, and the record is not yet released.
                let segment = unsafe {
                    self.entry()
                        .register(between(piece.range.start, piece.range.end))
                }?;
                if self.options.background {
                    rest_until = Instant::now() + began.elapsed();
                }
                pinned += piece.range.len();
                keep(segment);
                Ok(())
            };
            let (plan, mut charge) = match pinning {
                Ok((plan, charge)) => (Ok(plan), Some(charge)),
                Err(cause) => (Err(cause), None),
            };
            let mut lead = |pages: Option<&Populating<'_>>| {
                let cause = match plan
                    .as_ref()
                    .map(|plan| job.register(plan, pages, &mut register))
                {
                    Ok(Ok(())) => return Ok(None),
                    Ok(Err(error)) => job.fall_back(Some(name_memlock(error)))?,
                    Err(cause) => cause.clone(),
                };
                // Pageable memory is still RAM, and has been promised.
                job.wait_for(pages, range.end(), 0).map(|()| Some(cause))
            };
            let outcome = match &headroom {
                Some(headroom) => job.fault_in(headroom, |pages| lead(Some(pages))),
                None => lead(None),
            };
            if let Some(charge) = charge.as_mut().filter(|_| pinned > 0) {
                charges.push(Box::new(charge.split_off(pinned)));
                charges.extend(job.count_for_forks(pinned));
            }
            drop(charge);
            if let Some(cause) = outcome? {
                let left = range.len().saturating_sub(pinned);
                pageable.push(Box::new(Pageable::count(
                    &cause,
                    left,
                    Some(self.options.tag),
                )));
                first_cause.get_or_insert(cause);
            }
        }
        charges.extend(pageable);
        Ok(first_cause)
    }

    fn fall_short(&self, cause: Option<PageableCause>) {
        if let Some(cause) = cause {
            self.cause.get_or_init(|| cause);
        }
    }

    /// Stops the steps that are running, since the region's user has given it up.
    pub(crate) fn stop(&self) {
        self.steps().stop.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_working(&self) -> bool {
        !self.steps().queue.is_idle()
    }

    /// Waits for the steps so far, and says whether they pinned all that they were asked to.
    pub(crate) fn wait(&self) -> Result<bool> {
        (self.steps().queue).finish(|| process::check().and_then(|()| interrupt::check()))?;
        match self.error.get() {
            Some(error) => Err(error.clone()),
            None => Ok(self.cause.get().is_none()),
        }
    }

    pub(crate) fn ready_bytes(&self) -> usize {
        self.ready.load(Ordering::Acquire)
    }

    pub(crate) fn cause(&self) -> Option<&PageableCause> {
        self.cause.get()
    }

    /// The state of the region's first `len` bytes, taken together.
    pub(crate) fn state(&self, len: usize) -> PinState {
        match (self.entry().state(), self.cause()) {
            (state @ PinState::Pageable(_), _) => state,
            (_, Some(cause)) => PinState::Pageable(cause.reason),
            _ if len == 0 => PinState::Pageable(Reason::Empty),
            _ if self.ready_bytes() < len => PinState::Pageable(Reason::Partial),
            (state, _) => state,
        }
    }
}
