//! Memory that both the host and kernels use in place: host-mapped or managed, behind one type.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicIsize;

use accelerator_api::{Advice, Capabilities, HostRange, Location};
use bytemuck::Pod;

use super::registered::pin_in_place;
use super::{Owner, managed};
use crate::base::os::bytes_of;
use crate::base::{Error, Failed, MemoryKind, PinState, Result, process};
use crate::driver::{Accelerator, Device};
use crate::lifetime::Kind;
use crate::pin::{Fresh, PinOptions, Pinned};

/// Memory that kernels address in place. Clones share it, and it lives until the last clone or
/// view is gone.
///
/// It is reached through one [host view](Self::host_view) or any number of
/// [device views](Self::device_view), never both, so no slice exists while a kernel may write.
pub struct Unified<T> {
    pub(crate) shared: Arc<Shared>,
    pub(super) len: usize,
    element: PhantomData<fn() -> T>,
}

pub(crate) struct Shared {
    pub(crate) pinned: Pinned,
    pub(super) kind: MemoryKind,
    /// How many device views there are, or -1 for a host view.
    pub(super) views: AtomicIsize,
}

impl Accelerator {
    /// Allocates `len` zeroed elements of the kind [`HostMapped`](MemoryKind::HostMapped) or
    /// [`Managed`](MemoryKind::Managed). Which is faster depends on the platform.
    ///
    /// Managed memory is told to prefer the host and to be accessed by this device. It is not
    /// pinned, so of the options only the tag applies.
    pub fn alloc_unified<T: Pod>(
        &self,
        len: usize,
        kind: MemoryKind,
        options: &PinOptions,
    ) -> Result<Unified<T>> {
        process::check()?;
        options.refuse_those_of_regions()?;
        let bytes = bytes_of::<T>(len)?;
        let needs = match kind {
            MemoryKind::HostMapped => Capabilities::DEVICE_POINTERS,
            MemoryKind::Managed => Capabilities::MANAGED,
            _ => return Err(Error::invalid("unified memory is host-mapped or managed")),
        };
        self.0.require(needs, &format!("{kind} memory"))?;
        let pinned = match kind {
            _ if bytes == 0 => Pinned::empty(
                Kind::Own,
                self.0,
                std::ptr::dangling::<T>().cast(),
                Box::new(()),
            ),
            MemoryKind::Managed => managed::allocate(self.0, bytes, align_of::<T>(), options)?,
            _ => {
                let (device, align, options) =
                    (self.0, align_of::<T>(), &options.clone().mapped(true));
                Fresh {
                    device,
                    len: bytes,
                    align,
                    options,
                }
                .pin(None)?
                .0
            }
        };
        Ok(Unified::new(pinned, len, kind))
    }

    /// Pins `owner`'s elements where they lie, as host-mapped memory.
    pub fn map<O: Owner>(
        &self,
        owner: O,
        options: &PinOptions,
    ) -> Result<Unified<O::Element>, Failed<O>> {
        let (pinned, len) = pin_in_place(*self, owner, &options.clone().mapped(true))?;
        Ok(Unified::new(pinned, len, MemoryKind::HostMapped))
    }
}

impl<T> Unified<T> {
    fn new(pinned: Pinned, len: usize, kind: MemoryKind) -> Self {
        Self {
            shared: Arc::new(Shared {
                pinned,
                kind,
                views: 0.into(),
            }),
            len,
            element: PhantomData,
        }
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first address on the host.
    pub fn as_ptr(&self) -> *mut T {
        self.shared.pinned.as_ptr().cast()
    }

    /// Host-mapped or managed.
    pub fn kind(&self) -> MemoryKind {
        self.shared.kind
    }

    /// Whether it is pinned, as host-mapped memory is and managed memory is not.
    pub fn state(&self) -> PinState {
        self.shared.pinned.state()
    }

    /// Tells the vendor how managed memory will be used, with `accelerator` as the
    /// [`Device`](Location::Device). It does nothing for host-mapped memory, or where the device
    /// takes no advice.
    pub fn advise(
        &self,
        accelerator: &Accelerator,
        advice: Advice,
        location: Location,
    ) -> Result<()> {
        let Some(range) = self.shared.hintable(accelerator.0, Capabilities::ADVICE)? else {
            return Ok(());
        };
        // SAFETY: the range is a live managed allocation of this driver.
        accelerator
            .0
            .call(|raw| unsafe { raw.advise(range, advice, location) })
    }

    /// Leaves its pages out of forked children (`MADV_DONTFORK`). Some vendors otherwise drop the
    /// parent's own mappings of managed memory at a fork.
    ///
    /// # Safety
    ///
    /// No child uses a view or pointer from before the fork, or other data on the same pages.
    pub unsafe fn dont_fork(&self) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.shared.pinned.dont_fork() }
    }
}

impl Shared {
    pub(super) fn check_driver(&self, device: &Device) -> Result<()> {
        process::check()?;
        let ours = self.pinned.record.device;
        match ours.shares_driver(device) {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "unified memory of {ours} cannot be used by {device}"
            ))),
        }
    }

    /// The range that advice or a prefetch applies to, if `device` has the capability for it.
    pub(crate) fn hintable(
        &self,
        device: &Device,
        needs: Capabilities,
    ) -> Result<Option<HostRange>> {
        self.check_driver(device)?;
        Ok(self
            .pinned
            .range()
            .filter(|_| self.kind == MemoryKind::Managed && device.can(needs)))
    }
}

impl<T> Clone for Unified<T> {
    fn clone(&self) -> Self {
        Self {
            shared: Arc::clone(&self.shared),
            len: self.len,
            element: PhantomData,
        }
    }
}

impl<T> fmt::Debug for Unified<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unified")
            .field("len", &self.len)
            .field("kind", &self.kind())
            .finish()
    }
}
