//! The host's end of a copy.

use std::sync::Arc;

use accelerator_api::RegisterFlags;
use bytemuck::Pod;

use crate::base::os::host_range;
use crate::base::{Result, process};
use crate::driver::Accelerator;
use crate::lifetime::{Fence, fence};
use crate::pin::registry::{Entry, Lease};

/// Host memory that a transfer can own: a [`Buffer`](crate::Buffer), a [`Region`](crate::Region),
/// [`Registered`](crate::Registered) memory, a [`HostView`](crate::HostView), a [`BorrowedHost`]
/// or a plain `Vec`, which is staged. In an `Arc`, any of them can be uploaded but not written.
pub trait HostMemory: Span {}

/// Seals [`HostMemory`]. The span stays valid, and out of safe code's reach, while the value is held.
pub trait Span: Sized + Send + 'static {
    fn span(&self) -> HostSpan<'_>;

    /// Drops it once `fence` has passed.
    fn drop_after(self, fence: Arc<dyn Fence>) {
        fence::after(vec![fence], || drop(self));
    }
}

#[derive(Debug, Clone, Copy)]
pub struct HostSpan<'a> {
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) writable: bool,
    pub(crate) route: Route<'a>,
}

/// How bytes get to the driver.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Route<'a> {
    /// As they are, cut at this entry's borders.
    Pinned(&'a Entry),
    /// As they are: someone else pinned them, or nothing is to be pinned on their behalf.
    Direct,
    /// Through a ring of pinned buffers.
    Staged,
}

impl<T: Pod + Send> HostMemory for Vec<T> {}

impl<T: Pod + Send> Span for Vec<T> {
    fn span(&self) -> HostSpan<'_> {
        let len = self.len() * size_of::<T>();
        HostSpan {
            start: self.as_ptr().expose_provenance(),
            len,
            writable: true,
            route: Route::Staged,
        }
    }
}

impl<H: HostMemory + Sync> HostMemory for Arc<H> {}

impl<H: HostMemory + Sync> Span for Arc<H> {
    fn span(&self) -> HostSpan<'_> {
        HostSpan {
            writable: false,
            ..H::span(self)
        }
    }
}

/// A framework's host memory, or a part of ours that is named by its address.
#[derive(Debug)]
pub struct BorrowedHost {
    start: usize,
    len: usize,
    entry: Option<Arc<Entry>>,
    lease: Option<Lease>,
    foreign: bool,
}

impl Accelerator {
    /// Stands for the `len` bytes at `start`. If they are pinned they are copied directly, and
    /// otherwise staged.
    ///
    /// Where they lie in a pinned buffer or region, that memory is neither reused nor freed while
    /// the result lives, even if its owner is dropped.
    ///
    /// # Safety
    ///
    /// Any other memory stays allocated, and as pinned as it is now, until every copy that is given
    /// the result has ended. Nothing conflicts with those copies, and a download's bytes are writable.
    pub unsafe fn borrow_host(&self, start: *const u8, len: usize) -> Result<BorrowedHost> {
        process::check()?;
        let mut borrowed = BorrowedHost {
            start: start.expose_provenance(),
            len,
            entry: None,
            lease: None,
            foreign: false,
        };
        if len == 0 {
            return Ok(borrowed);
        }
        let (registry, range) = (&self.0.driver.registry, host_range(start, len)?);
        match registry.share(self.0, range) {
            Ok(Some(lease)) => {
                borrowed.entry = Some(Arc::clone(lease.entry()));
                // A lease would put off the raw pair's unregistering past the caller's `munmap`.
                borrowed.lease = (!lease.entry().raw).then_some(lease);
            }
            Ok(None) => {
                let theirs = |address| registry.is_foreign(self.0, address);
                borrowed.foreign = theirs(range.start()) && theirs(range.end() - 1);
            }
            // It is pinned in part or for another device, and staging suits any memory.
            Err(_) => {}
        }
        Ok(borrowed)
    }
}

impl HostMemory for BorrowedHost {}

impl Span for BorrowedHost {
    fn span(&self) -> HostSpan<'_> {
        let (route, writable) = match &self.entry {
            Some(entry) => (
                Route::Pinned(entry),
                !entry.flags.contains(RegisterFlags::READ_ONLY),
            ),
            None if self.foreign => (Route::Direct, true),
            None => (Route::Staged, true),
        };
        HostSpan {
            start: self.start,
            len: self.len,
            writable,
            route,
        }
    }
}

impl Drop for BorrowedHost {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.drop_without_waiting();
        }
    }
}
