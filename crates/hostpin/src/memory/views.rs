//! The two ways to reach unified memory, which exclude each other.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fmt, slice};

use bytemuck::Pod;

use super::Unified;
use super::unified::Shared;
use crate::base::os::background::TimeLimit;
use crate::base::{Error, ErrorKind, MemoryKind, Result, process};
use crate::driver::Accelerator;
use crate::lifetime::{Fence, Hold, Kind, fence};
use crate::pin::Chunk;

const HOST: isize = -1;

/// The host's sole access to [`Unified`] memory. It derefs to a slice and keeps the memory alive.
pub struct HostView<T> {
    pub(crate) memory: Unified<T>,
    /// The view lends out elements, so it may cross threads only as they may.
    element: std::marker::PhantomData<T>,
}

/// One device's access to [`Unified`] memory. It keeps the memory alive and host views away.
///
/// Hold it while kernels use its addresses, or give it their fence. It can be the device's end of
/// a transfer. Like kernels, copies through two views are ordered only by their streams, and leave
/// a mix of bytes if they race.
pub struct DeviceView {
    /// The record is that of the view's own use, and is the device's. It owns a `CountedView`.
    pub(crate) record: Hold,
    chunks: Vec<Chunk>,
    pub(crate) writable: bool,
}

// The hold does the work. The impl stays because a program may name it in a bound.
impl Drop for DeviceView {
    fn drop(&mut self) {}
}

/// Counts as one device view until it is dropped.
struct CountedView(Arc<Shared>);

impl Drop for CountedView {
    fn drop(&mut self) {
        self.0.views.fetch_sub(1, Ordering::Release);
    }
}

impl<T: Pod> Unified<T> {
    /// Fails with [`InUse`](ErrorKind::InUse) while there is any other view, or a dropped device
    /// view's fence has not passed.
    pub fn host_view(&self) -> Result<HostView<T>> {
        process::check()?;
        fence::sweep();
        let Shared { views, pinned, .. } = &*self.shared;
        let take = || views.compare_exchange(0, HOST, Ordering::Acquire, Ordering::Relaxed);
        let take_later = |_| {
            // A dropped transfer's device view is let go of in the background.
            pinned
                .record
                .device
                .janitor
                .settle(TimeLimit::for_allocating());
            take()
        };
        match take().or_else(take_later) {
            Ok(_) => Ok(HostView {
                memory: self.clone(),
                element: std::marker::PhantomData,
            }),
            Err(views) => Err(in_use(views)),
        }
    }

    /// A view for any device of the same driver. Fails with [`InUse`](ErrorKind::InUse) while
    /// there is a host view.
    pub fn device_view(&self, accelerator: &Accelerator) -> Result<DeviceView> {
        let shared = &self.shared;
        shared.check_driver(accelerator.0)?;
        fence::sweep();
        let mut chunks = shared.pinned.chunks(accelerator.0)?;
        if shared.kind == MemoryKind::Managed {
            chunks
                .iter_mut()
                .for_each(|chunk| chunk.device_address = Some(chunk.host_address as u64));
        }
        let one_more = |views| (views != HOST).then_some(views + 1);
        shared
            .views
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, one_more)
            .map_err(in_use)?;
        let counted = Box::new(CountedView(Arc::clone(shared)));
        Ok(DeviceView {
            record: Hold::new(
                Kind::Use,
                accelerator.0,
                shared.pinned.record.range(),
                counted,
            ),
            chunks,
            writable: shared.pinned.is_writable(),
        })
    }
}

fn in_use(views: isize) -> Error {
    let holder = if views == HOST {
        "a host view"
    } else {
        "a device view, or its fence"
    };
    Error::new(
        ErrorKind::InUse,
        format!("the unified memory is held by {holder}"),
    )
}

impl<T: Pod> Deref for HostView<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is alive, aligned and initialised, and this is its only view.
        unsafe { slice::from_raw_parts(self.memory.as_ptr(), self.memory.len) }
    }
}

impl<T: Pod> DerefMut for HostView<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and the view is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.memory.as_ptr(), self.memory.len) }
    }
}

impl<T> Drop for HostView<T> {
    fn drop(&mut self) {
        self.memory.shared.views.store(0, Ordering::Release);
    }
}

impl<T> fmt::Debug for HostView<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostView").field(&self.memory).finish()
    }
}

impl DeviceView {
    /// Each chunk's place in the memory and its address on the device. There is one, unless chunks
    /// were asked for or the driver needs them.
    pub fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }

    /// The device's address of the byte at `offset`, if there is such a byte.
    pub fn address(&self, offset: usize) -> Option<u64> {
        let chunk = self.chunks.get(
            self.chunks
                .partition_point(|chunk| chunk.offsets.end <= offset),
        )?;
        Some(chunk.device_address? + (offset - chunk.offsets.start) as u64)
    }

    /// Keeps the view in force, once dropped, until `fence` has passed.
    pub fn keep_until(&self, fence: impl Fence) {
        self.record.keep_until(Arc::new(fence));
    }
}

impl fmt::Debug for DeviceView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceView")
            .field("chunks", &self.chunks)
            .finish_non_exhaustive()
    }
}
