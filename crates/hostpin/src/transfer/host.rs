//! The host's end of a copy.

use std::sync::Arc;

use bytemuck::Pod;

use crate::base::os::host_range;
use crate::base::{Error, Result, process};
use crate::driver::Accelerator;
use crate::lifetime::{Fence, Hold, fence};
use crate::memory::{HostView, Owner, Region, Registered};
use crate::pin::{Borrowed, HostSpan};
use crate::pool::Buffer;

/// Host memory that a transfer can own: a [`Buffer`], a [`Region`], [`Registered`] memory, a
/// [`HostView`], a [`BorrowedHost`] or a plain `Vec`, which is staged. In an `Arc`, any of them can
/// be uploaded, and a region can also be downloaded into.
pub trait HostMemory: Span {}

/// Seals [`HostMemory`]. The span stays valid, and out of safe code's reach, while the value is held.
pub trait Span: Sized + Send + 'static {
    fn span(&self) -> HostSpan<'_>;

    /// Lets a download write to it. `shared` says that others have a reference to it. The hold, if
    /// there is one, must be given the download's fence.
    fn admit_download(&self, shared: bool) -> Result<Option<Hold>> {
        match shared {
            true => Err(Error::invalid("the copy's destination is read-only")),
            false => Ok(None),
        }
    }

    /// Drops it once `fence` has passed.
    fn drop_after(self, fence: Arc<dyn Fence>) {
        fence::after(vec![fence], || drop(self));
    }
}

/// A framework's host memory, or a part of ours that is named by its address.
#[derive(Debug)]
pub struct BorrowedHost(pub(crate) Borrowed);

impl Accelerator {
    /// Stands for the `len` bytes at `start`. If they are pinned they are copied directly, and
    /// otherwise staged.
    ///
    /// Where they lie in a buffer or region, that memory is neither reused nor freed while the
    /// result lives, even if its owner is dropped.
    ///
    /// # Safety
    ///
    /// Any other memory stays allocated, and as pinned as it is now, until every copy that is given
    /// the result has ended. Nothing conflicts with those copies, and a download's bytes are writable.
    pub unsafe fn borrow_host(&self, start: *const u8, len: usize) -> Result<BorrowedHost> {
        process::check()?;
        start.expose_provenance();
        Ok(BorrowedHost(match len {
            0 => Borrowed::default(),
            _ => Borrowed::new(self.0, host_range(start, len)?),
        }))
    }
}

// The holds do the work. The impl stays because a program may name it in a bound.
impl Drop for BorrowedHost {
    fn drop(&mut self) {}
}

impl HostMemory for BorrowedHost {}

impl Span for BorrowedHost {
    fn span(&self) -> HostSpan<'_> {
        self.0.span()
    }
}

impl<T: Pod + Send> HostMemory for Vec<T> {}

impl<T: Pod + Send> Span for Vec<T> {
    fn span(&self) -> HostSpan<'_> {
        HostSpan::staged(
            std::ptr::slice_from_raw_parts(self.as_ptr(), self.len()),
            true,
        )
    }
}

impl<T: Pod + Send> HostMemory for Buffer<T> {}

impl<T: Pod + Send> Span for Buffer<T> {
    fn span(&self) -> HostSpan<'_> {
        Buffer::span(self)
    }

    fn drop_after(self, fence: Arc<dyn Fence>) {
        self.keep_until_shared(fence);
    }
}

impl HostMemory for Region {}

impl Span for Region {
    fn span(&self) -> HostSpan<'_> {
        self.pinned.span()
    }

    fn admit_download(&self, shared: bool) -> Result<Option<Hold>> {
        if shared {
            self.admit_shared_download()
        } else {
            Ok(None)
        }
    }
}

impl<O: Owner> HostMemory for Registered<O> {}

impl<O: Owner> Span for Registered<O> {
    fn span(&self) -> HostSpan<'_> {
        self.pinned.span()
    }
}

impl<T: Pod + Send> HostMemory for HostView<T> {}

impl<T: Pod + Send> Span for HostView<T> {
    fn span(&self) -> HostSpan<'_> {
        self.memory.shared.pinned.span()
    }
}

impl<H: HostMemory + Sync> HostMemory for Arc<H> {}

impl<H: HostMemory + Sync> Span for Arc<H> {
    fn span(&self) -> HostSpan<'_> {
        H::span(self)
    }

    fn admit_download(&self, _: bool) -> Result<Option<Hold>> {
        H::admit_download(self, true)
    }
}
