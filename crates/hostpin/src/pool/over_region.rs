//! Pools that cut their blocks from a caller's region, and never pin or release anything.
//!
//! Each of the region's registrations becomes a slab, so no block crosses from one to the next.
//! A slab's record lies within the region's, which is all that keeps the region for the blocks.

use std::sync::Arc;

use parking_lot::Mutex;

use super::class::Size;
use super::mapped::Held;
use super::slab::{Role, Slab};
use super::{Pool, PoolOptions};
use crate::base::os::size;
use crate::base::{Error, ErrorKind, Result};
use crate::lifetime::{Hold, Kind, index};
use crate::pin::{Chunk, Pin, Pinned};

/// What a pool knows of its region.
pub(super) struct OverRegion {
    pub(super) pin: Pin,
    /// The length of its longest slab.
    pub(super) longest: usize,
}

impl OverRegion {
    /// Says why there is no block of `len` bytes.
    pub(super) fn refusal(&self, len: usize) -> Error {
        let why = match len > self.longest {
            true => format!("its largest chunk has {}", size(self.longest)),
            false => "no range that long is free; drop some blocks, or wait for them".to_owned(),
        };
        let message = format!("cannot take {} from the pool's region: {why}", size(len));
        Error::new(ErrorKind::OutOfMemory, message)
    }
}

impl Pool {
    /// A pool over the `chunks` of `region`, all of which `pin` stands for.
    ///
    /// # Safety
    ///
    /// As for [`Region::new_pool`](crate::Region::new_pool).
    pub(crate) unsafe fn over(
        region: &Pinned,
        pin: Pin,
        chunks: Vec<Chunk>,
        options: PoolOptions,
    ) -> Result<Self> {
        /// This keeps two threads from both finding that a region has no pool.
        static MAKING: Mutex<()> = Mutex::new(());
        let (record, refuse) = (&region.record, |why| Err(Error::invalid(why)));
        let Some(longest) = chunks.iter().map(|chunk| chunk.offsets.len()).max() else {
            return refuse("an empty region cannot have a pool");
        };
        if !region.is_writable() {
            return refuse("a read-only region cannot have a pool");
        }
        if options.max_pinned.is_some() {
            return refuse("a pool over a region pins nothing, so it takes no max_pinned");
        }
        let pageable = match &pin {
            Pin::Pageable(cause) => Some(cause.reason),
            _ => None,
        };
        let pool = Self::new(record.device, options, Some(OverRegion { pin, longest }))?;

        let _making = MAKING.lock();
        let around = index::overlapping(record.range());
        let mut newer = around.iter().skip_while(|it| !Arc::ptr_eq(it, record));
        if newer.any(|it| it.kind == Kind::Slab) {
            let message = "the region has a pool already, or blocks of one";
            return Err(Error::new(ErrorKind::InUse, message));
        }
        for chunk in chunks {
            let (start, len) = (chunk.host_address, chunk.offsets.len());
            let held = Held::new(&pool.shared.mapped, len, pageable.is_some());
            let slab = Hold::new(
                Kind::Slab,
                record.device,
                start..start + len,
                Box::new(held),
            );
            pageable.inspect(|&reason| _ = slab.pageable.set(reason));
            slab.lie_within(record.clone());
            slab.open(len, true);
            let slab = Slab {
                record: slab,
                role: Role::Reserved,
                zeroed: false,
            };
            let mut state = pool.shared.state.lock();
            state.add(Size::Large, slab, 0);
            state.count_idle();
        }
        Ok(pool)
    }
}
