//! A range that is being registered, piece by piece.

use std::cell::RefCell;
use std::ops::Range;

use accelerator_api::{Capabilities, HostRange, RegisterFlags, Traits};

use super::entry::Steps;
use super::plan::{Piece, Plan};
use super::segment::Segment;
use super::{Entry, Found};
use crate::base::sync::per_thread;
use crate::base::{Error, ErrorKind, Result, os, process};
use crate::driver::Device;
use crate::lifetime::{Hold, Kind, Record, Registration};
use crate::pin::budget::Charge;

per_thread!(static CLAIMED: RefCell<Vec<*const Record>> = const { RefCell::new(Vec::new()) });

/// Whether this thread is registering `record`. A callback that waited for it would wait for ever.
pub(super) fn is_this_threads(record: &Record) -> bool {
    (CLAIMED.try_with(|it| it.borrow().contains(&(record as _)))).is_ok_and(|found| found)
}

/// The sole right to register a record's range. Dropping it unfinished undoes what it has done.
pub(crate) struct Claim<'a> {
    record: &'a Hold,
    range: HostRange,
    flags: RegisterFlags,
    /// What the driver is told, which may be less than what copies are allowed.
    driver_flags: RegisterFlags,
    segments: Vec<Segment>,
    /// This is set once all the segments are registered.
    chunks: Option<Vec<Range<usize>>>,
    charge: Option<Charge>,
    steps: Option<Steps>,
}

impl<'a> Claim<'a> {
    pub(super) fn new(record: &'a Hold, range: HostRange, flags: RegisterFlags) -> Self {
        record.begin_registering();
        let _ = CLAIMED.try_with(|it| it.borrow_mut().push(&***record));
        Self {
            record,
            range,
            flags,
            driver_flags: flags,
            segments: Vec::new(),
            chunks: None,
            charge: None,
            steps: None,
        }
    }

    /// Takes memory from the vendor's own pinned allocator, as long as `charge` pays for.
    pub(crate) fn allocate(
        kind: Kind,
        device: &'static Device,
        flags: RegisterFlags,
        charge: Charge,
    ) -> Result<Hold> {
        let segment = Segment::allocate(device, charge.bytes(), flags)?;
        let range = segment.range;
        let record = Hold::new(kind, device, range.start()..range.end(), Box::new(()));
        let found = super::find(&record, range, flags).and_then(Found::exclusive);
        let mut claim = found.inspect_err(|_| {
            // SAFETY: nobody has seen the allocation.
            let _ = unsafe { segment.release() };
        })?;
        claim.segments.push(segment);
        claim.pay_with(charge);
        claim.finish(vec![record.range()]);
        record.open(range.len(), true);
        Ok(record)
    }

    /// Whether someone else has pinned the whole range. It is an error if they have pinned a part.
    ///
    /// Some vendors accept an overlap and then lose track of it, so this is asked first.
    pub(crate) fn is_foreign(&self, plan: &Plan, one_mapping: bool) -> Result<bool> {
        let device = self.record.device;
        if let [only] = &plan.pieces[..]
            && one_mapping
            && device.has(Traits::LOCK_ONLY)
        {
            return Ok(super::is_foreign(device, only.range.start));
        }
        let (mut theirs, mut whole, mut collides) = (0, true, false);
        for Piece { range, edge } in &plan.pieces {
            for address in [range.start, range.end - 1] {
                let known = super::is_foreign(device, address);
                theirs += usize::from(known);
                whole &= known;
                collides |= known && !edge;
            }
        }
        if collides && !whole {
            let message = format!(
                "{} partly overlaps memory that someone else has pinned",
                self.range
            );
            return Err(Error::new(ErrorKind::Overlap, message));
        }
        Ok(whole && theirs > 0)
    }

    /// Has a driver that only locks pages lock them as they are. With no device on them, they can
    /// still be written, and only those that are get copied.
    pub(crate) fn lock_without_copying(&mut self) {
        if self.record.device.can(Capabilities::READ_ONLY) {
            self.driver_flags |= RegisterFlags::READ_ONLY;
        }
    }

    /// Gives the claim the budget's consent. The record keeps what its pieces turn out to cost.
    pub(crate) fn pay_with(&mut self, charge: Charge) {
        self.charge = Some(charge);
    }

    /// Registers the next piece of the plan, which has been paid for.
    ///
    /// # Safety
    ///
    /// The claimed range stays mapped until the record is released.
    pub(crate) unsafe fn register(&mut self, piece: &Piece) -> Result<()> {
        let start = std::ptr::with_exposed_provenance(piece.range.start);
        let (device, range) = (
            self.record.device,
            os::host_range(start, piece.range.len())?,
        );
        let segment = match &mut self.charge {
            // SAFETY: the unit lies in the claimed range's pages, so it is mapped as long.
            Some(charge) if piece.edge => unsafe {
                Segment::share_edge(device, range, self.driver_flags, charge)
            },
            // SAFETY: the piece keeps the driver's rules, and the claim keeps everyone else out.
            _ => unsafe { Segment::register(device, range, self.driver_flags) },
        };
        self.segments.push(segment?);
        Ok(())
    }

    /// Gives the record its registration.
    pub(crate) fn finish(mut self, chunks: Vec<Range<usize>>) {
        self.chunks = Some(chunks);
    }

    /// Gives the record a registration with nothing in it, which is added to in steps.
    pub(crate) fn finish_in_steps(mut self) {
        self.steps = Some(Steps::default());
        self.finish(Vec::new());
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if process::is_forked() {
            return;
        }
        let _ = CLAIMED.try_with(|it| it.borrow_mut().pop());
        let (device, finished) = (self.record.device, self.chunks.is_some());
        let entry = Entry {
            range: self.range,
            device,
            flags: self.flags,
            chunks: self.chunks.take().unwrap_or_default(),
            segments: std::mem::take(&mut self.segments).into(),
            steps: self.steps.take(),
            released: 0.into(),
            broken: (!finished).into(),
        };
        // The range stays busy meanwhile, so whoever waits for it never finds it half released.
        // SAFETY: nobody has been told of a registration that was not finished.
        let stands = finished || unsafe { entry.unregister() }.is_err();
        if let Some(mut charge) = self.charge.take().filter(|_| stands) {
            // An edge carries its own cost. Where there are none, the range costs its whole pages.
            let segments = entry.segments.read();
            let own = segments.iter().filter(|segment| !segment.is_edge());
            let cost = match device.info().alignment {
                1 if finished => usize::MAX,
                _ => own.map(|segment| segment.range.len()).sum(),
            };
            self.record.add_charge(Box::new(charge.split_off(cost)));
        }
        self.record.settle(stands.then(|| Box::new(entry) as _));
    }
}
