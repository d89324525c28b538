//! A range that is being registered, piece by piece.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use accelerator_api::{HostRange, RegisterFlags};

use super::plan::{Piece, Plan};
use super::segment::Segment;
use super::{Entry, Found, Lease, Live, Part, Registry};
use crate::base::{Error, ErrorKind, Result, os};
use crate::driver::Device;
use crate::pin::budget::Charge;

/// The sole right to register a range. Dropping it before anything is registered gives that up.
pub(crate) struct Claim {
    device: &'static Device,
    range: HostRange,
    flags: RegisterFlags,
    segments: Vec<Segment>,
    parts: Vec<Part>,
    finished: bool,
    pub(crate) raw: bool,
}

impl Claim {
    pub(super) fn new(device: &'static Device, range: HostRange, flags: RegisterFlags) -> Self {
        Self {
            device,
            range,
            flags,
            segments: Vec::new(),
            parts: Vec::new(),
            finished: false,
            raw: false,
        }
    }

    /// Takes memory from the vendor's own pinned allocator, as much as `charge` pays for.
    pub(crate) fn allocate(device: &'static Device, charge: Charge) -> Result<Lease> {
        let flags = device.base_flags();
        let segment = Segment::allocate(device, charge.bytes(), flags)?;
        let range = segment.range;
        let found = device
            .driver
            .registry
            .find(device, range, flags)
            .and_then(Found::exclusive);
        let mut claim = found.inspect_err(|_| {
            // SAFETY: nobody has seen the allocation.
            let _ = unsafe { segment.release() };
        })?;
        claim.segments.push(segment);
        claim.parts.push(Part::Whole {
            segment,
            _charge: charge,
        });
        Ok(claim.finish(std::iter::once(range.start()..range.end()).collect()))
    }

    /// Whether someone else has pinned the whole range. It is an error if they have pinned a part.
    ///
    /// Some vendors accept an overlap and then lose track of it, so this is asked first.
    pub(crate) fn is_foreign(&self, plan: &Plan) -> Result<bool> {
        let (mut theirs, mut whole, mut collides) = (0, true, false);
        for Piece { range, edge } in &plan.pieces {
            for address in [range.start, range.end - 1] {
                let known = self.registry().is_foreign(self.device, address);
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

    /// Registers the next piece of the plan, and moves its cost out of `charge`.
    ///
    /// # Safety
    ///
    /// The claimed range stays mapped until the lease that comes of this claim is released.
    pub(crate) unsafe fn register(
        &mut self,
        piece: &Piece,
        last: bool,
        charge: &mut Charge,
    ) -> Result<()> {
        let range = os::host_range(
            std::ptr::with_exposed_provenance(piece.range.start),
            piece.range.len(),
        )?;
        let (segment, part) = if piece.edge {
            // SAFETY: the unit shares a page with the claimed range, so it is mapped as long.
            let segment = unsafe {
                self.registry()
                    .edges
                    .acquire(self.device, range, self.flags, charge)
            }?;
            (segment, Part::Edge(range.start()))
        } else {
            // SAFETY: the piece keeps the driver's rules, and the claim keeps everyone else out.
            let segment = unsafe { Segment::register(self.device, range, self.flags) }?;
            // What rounding to pages added goes with the last piece.
            let cost = if last && self.device.info().alignment == 1 {
                usize::MAX
            } else {
                range.len()
            };
            (
                segment,
                Part::Whole {
                    segment,
                    _charge: charge.split_off(cost),
                },
            )
        };
        self.segments.push(segment);
        self.parts.push(part);
        Ok(())
    }

    /// Publishes the registration.
    pub(crate) fn finish(mut self, chunks: Vec<Range<usize>>) -> Lease {
        let (lease, live) = self.assemble(chunks, false);
        self.registry().finish(self.range, Some(live));
        lease
    }

    /// Unregisters what was registered. If that fails too, the lease holds what is left.
    pub(crate) fn roll_back(mut self) -> Option<Lease> {
        self.undo()
    }

    /// The range stays busy meanwhile, so whoever waits for it never finds it half released.
    fn undo(&mut self) -> Option<Lease> {
        let (mut lease, live) = self.assemble(Vec::new(), true);
        lease.unregister(live).err().map(|_| lease)
    }

    fn assemble(&mut self, chunks: Vec<Range<usize>>, broken: bool) -> (Lease, Live) {
        let entry = Arc::new(Entry {
            range: self.range,
            device: self.device,
            flags: self.flags,
            chunks,
            raw: self.raw,
            segments: std::mem::take(&mut self.segments),
            sharers: 0.into(),
            broken: broken.into(),
        });
        let live = Live {
            entry: Arc::clone(&entry),
            parts: std::mem::take(&mut self.parts),
            leases: 1,
            sharers: BTreeMap::new(),
            longest_sharer: 0,
            serial: 0,
            keep: Vec::new(),
        };
        self.finished = true;
        (Lease::new(entry, None), live)
    }

    fn registry(&self) -> &'static Registry {
        &self.device.driver.registry
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.finished && !crate::base::process::is_forked() {
            drop(self.undo());
        }
    }
}

impl Found {
    /// The claim, for memory that was mapped a moment ago and so can have no honest registration.
    pub(crate) fn exclusive(self) -> Result<Claim> {
        match self {
            Self::Free(claim) => Ok(claim),
            Self::Shared(lease) => Err(Error::new(
                ErrorKind::Overlap,
                format!(
                    "new memory lies in {}, which was unmapped while it was registered",
                    lease.entry().range
                ),
            )),
        }
    }
}
