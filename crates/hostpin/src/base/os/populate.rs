//! Faults pages in on several threads, in address order, so that the caller can register the
//! front of a range while its back is still arriving.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering};

use accelerator_api::HostRange;
use parking_lot::{Condvar, Mutex};

use super::inspect::missing_bytes;
use super::mapping::{Mapping, advise};
use super::shared_pages::{SharedFile, make_huge};
use super::{between, workers};
use crate::base::system::{huge_page_size, page_size};
use crate::base::{Error, Result};

/// Each call holds the process's mapping lock, so it covers only this much.
const PIECE: usize = 4 << 20;
/// Shared memory gets its huge pages the faster, the more are asked for at once. That request does
/// not hold the lock, so a large range is divided into pieces of up to this much.
const LARGEST_SHARED_PIECE: usize = 32 << 20;

/// How pages are brought in.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Fill<'a> {
    /// Our own private mapping, which nobody has used yet.
    Fresh,
    /// The caller's private memory, whose contents are not ours to write.
    Private,
    /// A private mapping of a file, each of whose pages is replaced by a copy.
    Copy,
    /// A file or read-only memory, which a write would dirty or duplicate.
    Read,
    /// The same as `Fresh`, but shared with forked children.
    FreshShared,
    /// Shared memory that others may be faulting in too. Space is reserved first, so a full file
    /// system is an error rather than a later SIGBUS.
    Reserve(SharedFile<'a>),
}

impl Fill<'_> {
    fn is_shared(self) -> bool {
        matches!(self, Self::FreshShared | Self::Reserve(_))
    }
}

/// A range that is being faulted in.
pub(crate) struct Populating<'a> {
    range: HostRange,
    fill: Fill<'a>,
    on_piece: &'a (dyn Fn(usize) + Sync),
    piece: usize,
    pieces: usize,
    next: AtomicUsize,
    arrived: Mutex<Arrived>,
    changed: Condvar,
    /// The pieces that were passed over because another process was faulting them in.
    passed_over: Mutex<BTreeSet<usize>>,
    gets_no_huge_pages: AtomicBool,
}

#[derive(Default)]
struct Arrived {
    /// Every piece before this one is in.
    prefix: usize,
    ahead: BTreeSet<usize>,
    error: Option<Error>,
}

/// Starts faulting `range` in on `threads` threads, this one included, and runs `lead`. Whatever
/// `lead` has not waited for may be left out. `on_piece` learns how much each piece brought in.
pub(crate) fn populate<R>(
    range: HostRange,
    fill: Fill<'_>,
    threads: usize,
    on_piece: &(dyn Fn(usize) + Sync),
    lead: impl FnOnce(&Populating<'_>) -> R,
) -> R {
    // The first answer maps a page, which would have to wait for every helper's piece.
    kernel_populates();
    let mut piece = piece_size(range, huge_page_size());
    if fill.is_shared() {
        // There are still enough pieces for all threads to end at about the same time.
        let share = (range.len() / (8 * threads.max(1))).next_power_of_two();
        piece = piece.max(share.min(LARGEST_SHARED_PIECE));
    }
    let pieces = range.end().div_ceil(piece) - range.start() / piece;
    let (next, arrived, changed, passed_over, gets_no_huge_pages) = Default::default();
    let work = Populating {
        range,
        fill,
        on_piece,
        piece,
        pieces,
        next,
        arrived,
        changed,
        passed_over,
        gets_no_huge_pages,
    };
    let helpers = threads.min(range.len().div_ceil(piece)).saturating_sub(1);
    workers::run(helpers, &|| while work.take_piece() {}, || {
        // A helper that was woken on this core cannot leave it until it has run. Once this thread
        // is faulting pages in, that can take ten milliseconds.
        if helpers > 0 {
            std::thread::yield_now();
        }
        let result = lead(&work);
        work.stop();
        result
    })
}

/// Starts the helpers for `len` bytes ahead of need. A new thread maps memory several times, and
/// each time would wait for a piece that is being faulted in.
pub(crate) fn start_helpers(len: usize, threads: usize) {
    workers::start(threads.min(len.div_ceil(PIECE)).saturating_sub(1));
}

/// No two threads should share a huge page. But one can be 512 MiB, so a range that holds none is
/// still divided.
fn piece_size(range: HostRange, huge: usize) -> usize {
    let holds_one = range.start().div_ceil(huge) < range.end() / huge;
    if holds_one { PIECE.max(huge) } else { PIECE }
}

impl Populating<'_> {
    /// Works until everything below `end` is in. `tick` is told how many bytes are, and may fail.
    pub(crate) fn wait_until(
        &self,
        end: usize,
        mut tick: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let mut more = true;
        loop {
            let mut arrived = self.arrived.lock();
            if !more {
                let pending = |arrived: &mut Arrived| {
                    arrived.error.is_none() && self.border(arrived.prefix) < end
                };
                self.changed.wait_while(&mut arrived, pending);
            }
            if let Some(error) = &arrived.error {
                return Err(error.clone());
            }
            let reached = self.border(arrived.prefix);
            drop(arrived);
            tick(reached - self.range.start())?;
            if reached >= end {
                return Ok(());
            }
            more = self.take_piece();
        }
    }

    /// Pieces lie on multiples of their size, so that no two threads share a huge page.
    fn border(&self, index: usize) -> usize {
        let aligned = (self.range.start() / self.piece + index) * self.piece;
        aligned.clamp(self.range.start(), self.range.end())
    }

    fn piece_at(&self, index: usize) -> HostRange {
        between(self.border(index), self.border(index + 1))
    }

    fn stop(&self) {
        self.next.fetch_max(self.pieces, Ordering::Relaxed);
        self.passed_over.lock().clear();
    }

    /// Brings in one piece, and says whether there was one to bring.
    fn take_piece(&self) -> bool {
        let new = || Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&it| it < self.pieces);
        let Fill::Reserve(file) = self.fill else {
            return new().map(|index| self.bring_in(index)).is_some();
        };
        // Processes that pin the same memory each take the pieces that no other is working on. One
        // that was passed over is tried again first, and at the end is brought in whoever has it.
        let oldest = self.passed_over.lock().pop_first();
        for index in oldest.into_iter().chain(std::iter::from_fn(new)) {
            if let Some(_claim) = file.claim(self.piece_at(index)) {
                self.bring_in(index);
                return true;
            }
            self.passed_over.lock().insert(index);
        }
        let left = self.passed_over.lock().pop_first();
        left.map(|index| self.bring_in(index)).is_some()
    }

    fn bring_in(&self, index: usize) {
        let piece = self.piece_at(index);
        let new = match self.fill {
            Fill::Private => missing_bytes(piece).unwrap_or(0),
            _ => piece.len(),
        };
        let result = self.fault_in(piece);
        (self.on_piece)(new);
        let arrived = &mut *self.arrived.lock();
        match result {
            Ok(()) => {
                arrived.ahead.insert(index);
                while arrived.ahead.remove(&arrived.prefix) {
                    arrived.prefix += 1;
                }
            }
            Err(error) => {
                arrived.error.get_or_insert(error);
                self.stop();
            }
        }
        self.changed.notify_all();
    }

    fn fault_in(&self, piece: HostRange) -> Result<()> {
        let file = match self.fill {
            Fill::Reserve(file) => Some(file),
            _ => None,
        };
        if self.fill.is_shared()
            && !self.gets_no_huge_pages.load(Ordering::Relaxed)
            && !make_huge(piece, file)
        {
            self.gets_no_huge_pages.store(true, Ordering::Relaxed);
        }
        // Reserving holds the file's lock, so threads take turns. It is spared where there is no size
        // to run out of: populating then allocates, and fails without a signal.
        if let Some(file) = file
            && (file.is_bounded() || !kernel_populates())
        {
            file.reserve(piece, self.range.len())?;
        }
        if !kernel_populates() {
            // Touching a file's page can raise a signal, so those are left to the driver.
            if let Fill::Fresh | Fill::FreshShared | Fill::Private = self.fill {
                touch(piece);
            }
            return Ok(());
        }
        let advice = match self.fill {
            Fill::Read => libc::MADV_POPULATE_READ,
            _ => libc::MADV_POPULATE_WRITE,
        };
        let mut starts = (piece.start()..piece.end()).step_by(PIECE);
        starts.try_for_each(|at| populate_with(advice, between(at, piece.end().min(at + PIECE))))
    }
}

fn populate_with(advice: libc::c_int, piece: HostRange) -> Result<()> {
    loop {
        // SAFETY: populating changes no byte.
        let Err(why) = (unsafe { advise(piece, advice) }) else {
            return Ok(());
        };
        return match why.raw_os_error() {
            Some(libc::EINTR | libc::EAGAIN) => continue,
            // A device's own memory has no pages to fault in; the driver may still take it.
            Some(libc::EINVAL) => Ok(()),
            Some(libc::EFAULT) => Err(Error::invalid(format!(
                "nothing backs {piece}: its file is too short, or its file system is full"
            ))),
            _ => Err(Error::os(
                format_args!("cannot fault in {piece}: madvise"),
                why,
            )),
        };
    }
}

/// Writes to each page of private memory without changing it. An untouched page holds zeros, so
/// exchanging zero for zero brings it in.
fn touch(piece: HostRange) {
    let later_pages = (piece.start() + 1).next_multiple_of(page_size())..piece.end();
    for address in std::iter::once(piece.start()).chain(later_pages.step_by(page_size())) {
        // SAFETY: the byte is mapped and writable, and one atomic step leaves it as it was.
        let byte = unsafe { AtomicU8::from_ptr(std::ptr::with_exposed_provenance_mut(address)) };
        let _ = byte.compare_exchange(0, 0, Ordering::Relaxed, Ordering::Relaxed);
    }
}

/// Whether the kernel has `MADV_POPULATE_WRITE`, which came with Linux 5.14.
fn kernel_populates() -> bool {
    static KNOWN: OnceLock<bool> = OnceLock::new();
    if let Some(&known) = KNOWN.get() {
        return known;
    }
    Mapping::anonymous(1, 1).is_ok_and(|scratch| {
        // SAFETY: populating changes no byte.
        *KNOWN.get_or_init(|| unsafe { advise(scratch.range(), libc::MADV_POPULATE_WRITE) }.is_ok())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_range_that_holds_a_huge_page_is_divided_into_huge_pages() {
        const HUGE: usize = 512 << 20;
        let piece = |start, end| piece_size(between(start, end), HUGE);
        assert_eq!(piece(HUGE, 2 * HUGE - 1), PIECE);
        assert_eq!(piece(HUGE + 1, 3 * HUGE - 1), PIECE);
        assert_eq!(piece(HUGE, 2 * HUGE), HUGE);
    }
}
