//! The typed face of a block.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, ptr, slice};

use bytemuck::Pod;

use super::block::Block;
use crate::base::{Error, PinState, Reason, process};
use crate::lifetime::Fence;
use crate::pin::registry::Entry;
use crate::pin::{HostSpan, Route};

/// Elements from a [`Pool`](crate::Pool). It derefs to a slice, and goes back to the pool when it
/// is dropped, on any thread.
pub struct Buffer<T> {
    /// `None` if it has no bytes.
    block: Option<Box<Block>>,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Buffer<T> {
    /// `block` is aligned for `T`, and holds `len` of them.
    #[inline]
    pub(super) fn new(block: Option<Box<Block>>, len: usize) -> Self {
        Self {
            block,
            len,
            element: PhantomData,
        }
    }

    /// Whether it is pinned.
    pub fn state(&self) -> PinState {
        match self.block.as_ref().and_then(|block| block.outer_pin()) {
            Some(pin) => pin.state(),
            None => self
                .entry()
                .map_or(PinState::Pageable(Reason::Empty), Entry::state),
        }
    }

    /// The failure that left it pageable.
    pub fn why_pageable(&self) -> Option<&Error> {
        self.block.as_ref()?.outer_pin()?.why_pageable()
    }

    /// Its first address, without making a slice, for a copy that someone else runs.
    #[inline]
    pub fn as_raw(&self) -> *mut T {
        self.block.as_ref().map_or(ptr::dangling_mut(), |block| {
            ptr::with_exposed_provenance_mut(block.start)
        })
    }

    /// Keeps its memory from being reused, once it is dropped, until `fence` has passed.
    ///
    /// This is for copies that hostpin does not run: see [`Stream::fence`](crate::Stream::fence).
    /// It does not keep slices away from such a copy.
    pub fn keep_until(&self, fence: impl Fence) {
        self.keep_until_shared(Arc::new(fence));
    }

    /// Whether every fence that it was given has passed.
    pub fn fences_have_passed(&mut self) -> bool {
        let record = self.block.as_ref().and_then(|block| block.record.get());
        record.is_none_or(|record| process::is_running() && record.fences_have_passed())
    }

    /// Shortens it to at most `len` elements. It keeps all its memory.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The same bytes as elements of `U`, if they are aligned for it and make a whole number.
    pub fn cast<U: Pod>(mut self) -> Result<Buffer<U>, Self>
    where
        T: Pod,
    {
        let bytes = self.len * size_of::<T>();
        let aligned = self.block.is_none() || self.as_raw().cast::<U>().is_aligned();
        match bytes.checked_rem(size_of::<U>()) {
            Some(0) if aligned => Ok(Buffer::new(self.block.take(), bytes / size_of::<U>())),
            _ => Err(self),
        }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the block is this buffer's alone, aligned and long enough, and any bytes are valid.
        unsafe { slice::from_raw_parts(self.as_raw(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and the buffer is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.as_raw(), self.len) }
    }
}

impl<T: Pod> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> Drop for Buffer<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            block.free();
        }
    }
}

impl<T> Buffer<T> {
    pub(crate) fn span(&self) -> HostSpan<'_> {
        HostSpan {
            start: self.as_raw().addr(),
            len: self.len * size_of::<T>(),
            writable: true,
            route: match self.block.as_ref().and_then(|it| it.pool.region.as_ref()) {
                Some(region) => region.pin.route(),
                // A block is pageable because nothing more may be pinned, and that includes a ring.
                None => self.entry().map_or(Route::Direct, Route::Pinned),
            },
            owned: None,
        }
    }

    pub(crate) fn keep_until_shared(&self, fence: Arc<dyn Fence>) {
        match &self.block {
            _ if !process::is_running() => std::mem::forget(fence),
            Some(block) => block.record().keep_until(fence),
            None => {}
        }
    }

    fn entry(&self) -> Option<&Entry> {
        Entry::of(self.block.as_ref()?.slab())
    }
}

impl Buffer<u8> {
    /// Lets its addresses find a buffer that has just been allocated.
    pub(crate) fn make_findable(&mut self) {
        if let Some(block) = &mut self.block {
            block.indexed_record().open(self.len, true);
        }
    }

    /// Leaves a buffer that has just been allocated with its own record, until [`free_at`](super::free_at).
    /// It counts as `len` bytes long.
    #[inline]
    pub(crate) fn into_address(mut self, len: usize) -> *mut u8 {
        let start = self.as_raw();
        if let Some(block) = self.block.take() {
            block.deposit(len);
        }
        // It is empty now, and its destructor would only find that out.
        std::mem::forget(self);
        start
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("state", &self.state())
            .finish()
    }
}
