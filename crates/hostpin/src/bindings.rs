//! What the C API and the Python package need in order to name memory by its address.
//!
//! This module belongs to those bindings. It is hidden, and is no part of the promised API. Its
//! callers keep a forked child away, unless a function says that it does so itself.

use std::ops::Range;
use std::sync::Arc;

pub use accelerator_api::Direction;

pub use crate::base::interrupt::watch_for_interrupts;
use crate::base::os::{self, inspect, mapping};
use crate::base::{Failed, PinState, Reason, Result, process};
use crate::lifetime::{Fence, Hold, Kind, LastFence, Record, fence, index};
use crate::memory::Region;
use crate::pin::registry::Entry;
use crate::pool::{self, Buffer};
use crate::transfer::{DeviceMemory, Part, Stream, Transfer};

/// Whether this process was forked from one that had started a driver.
#[inline]
pub fn is_forked() -> bool {
    process::is_forked()
}

/// Lets the addresses of a buffer that has just been allocated find it, until it is dropped.
pub fn list(buffer: &mut Buffer<u8>) {
    buffer.make_findable();
}

/// Keeps a buffer that has just been allocated until [`free`], as a block of `len` bytes.
#[inline]
pub fn into_address(buffer: Buffer<u8>, len: usize) -> *mut u8 {
    buffer.into_address(len)
}

/// Undoes [`into_address`], and says whether `start` was such a block.
#[inline]
pub fn free(start: usize) -> bool {
    pool::free_at(start)
}

/// The range of the live block around `address`.
#[inline]
pub fn block_at(address: usize) -> Option<Range<usize>> {
    index::ask_blocks(address, |block| {
        Some(block.start..block.start + block.len_around(address)?)
    })
}

/// Whether the block that starts at `start` is pinned.
pub fn state_of_block(start: usize) -> PinState {
    let state = |record: &Arc<Record>| {
        Entry::of(record)
            .map(Entry::state)
            .or_else(|| record.pageable.get().copied().map(PinState::Pageable))
    };
    let around = index::at(start);
    let Some(slab) = around.iter().rposition(|it| it.kind == Kind::Slab) else {
        return PinState::Pageable(Reason::Policy);
    };
    // The slabs of a pool over a region are pinned by an older record, or by someone else.
    let mut outward = around[..=slab].iter().rev();
    outward.find_map(state).unwrap_or(PinState::Foreign)
}

/// Keeps `region` until the result is dropped. In a forked child it keeps nothing.
pub fn hold(region: &Region) -> impl Send + Sync + 'static + use<> {
    process::is_running().then(|| region.pinned.record.clone())
}

/// Keeps every block and region around `address` until a fence has passed. If none of them is still
/// its user's, this makes no fence, and gives `false`.
pub fn keep_until<F: Fence>(address: usize, fence: impl FnOnce() -> F) -> bool {
    let holds: Vec<_> = (index::at(address).iter())
        .filter(|it| !matches!(it.kind, Kind::Slab | Kind::Raw | Kind::Use))
        .filter_map(|it| it.hold_if(|used| used.contains(&address)))
        .collect();
    let wanted = holds.iter().any(|record| record.is_open());
    if wanted {
        Hold::keep_all_until(&holds, Arc::new(fence()));
    }
    wanted
}

/// Has the block around `address` kept, when it is freed, for the work that is then in `stream`. It
/// says whether there is such a block.
pub fn fence_at_free(address: usize, stream: Stream) -> bool {
    let name = (
        std::ptr::from_ref(stream.accelerator().0).addr(),
        stream.handle().0,
    );
    let make = || -> LastFence {
        let stream = stream.clone();
        Box::new(move || Arc::new(stream.fence_around_capture()))
    };
    let ask = |block: &Arc<Record>| {
        block.len_around(address)?;
        block.fence_at_free(name, make).then_some(())
    };
    index::ask_blocks(address, ask).is_some()
}

/// Has `hurry` called before each trim and in each shortage, under no lock. The first one stays.
pub fn hurry_fences_with(hurry: fn()) {
    fence::HURRY.get_or_init(|| hurry);
}

/// If the `len` bytes at `start` are a private mapping of a file, this asks the kernel to take them
/// out of RAM, and says so. They are read again if they are used.
pub fn page_out_of_file(start: *const u8, len: usize) -> bool {
    // The first question settles most cases, and the second takes a millisecond before Linux 6.11.
    let is_private_file = |&range: &_| {
        inspect::uncopied_bytes(range) > 0
            && inspect::nature(range).is_ok_and(|it| it.file && !it.shared)
    };
    let range = os::host_range(start, len).ok().filter(is_private_file);
    // SAFETY: the advice changes no byte. Where it is refused, the pages only stay in memory.
    range.is_some_and(|range| unsafe { mapping::advise(range, libc::MADV_PAGEOUT) }.is_ok())
}

/// Starts a copy to or from the `len` bytes at `host`. Every buffer and region of hostpin's that it
/// touches is given its fence, so the transfer owns only the device's end.
///
/// # Safety
///
/// As for [`borrow_host`](crate::Accelerator::borrow_host).
pub unsafe fn copy<D: DeviceMemory>(
    stream: &Stream,
    direction: Direction,
    host: *const u8,
    len: usize,
    memory: D,
    parts: Option<&[Part]>,
) -> Result<Transfer<D>, Failed<D>> {
    // SAFETY: the caller's promise is the same.
    match unsafe { stream.accelerator().borrow_host(host, len) } {
        Ok(host) => stream.copy_unowned(direction, host.0.span(), memory, parts),
        Err(error) => Err(Failed::new(error, memory)),
    }
}

/// Tells whether a region is in use, without holding it.
#[derive(Debug)]
pub struct Usage(Arc<Record>);

impl Usage {
    /// Starts to watch `region`.
    pub fn of(region: &Region) -> Self {
        Self(Arc::clone(&region.pinned.record))
    }

    /// Whether anything but its handle holds the region, or one of its fences has not been seen to
    /// pass. It polls no fence. In a forked child it takes no lock, and is `true`.
    pub fn is_in_use(&self) -> bool {
        !process::is_running() || self.0.is_in_use()
    }
}

/// Polling it forgets those of the region's fences that have passed, except in a forked child.
impl Fence for Usage {
    fn has_passed(&self) -> bool {
        process::is_running() && self.0.fences_have_passed()
    }
}
