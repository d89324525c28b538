//! The device's end of a copy.

use std::fmt;
use std::marker::PhantomData;

use accelerator_api::{Capabilities, MemoryHandle};
use bytemuck::Pod;

use crate::base::os::background::TimeLimit;
use crate::base::os::{self, bytes_of};
use crate::base::{Error, ErrorKind, Result, process};
use crate::driver::Accelerator;
use crate::driver::Device;
use crate::lifetime::fence;
use crate::memory::DeviceView;

/// Device memory that a transfer can own.
///
/// # Safety
///
/// The span is the same on every call. It is allocated on its device for as long as the value
/// lives, wherever that is moved, and nothing that safe code can do meanwhile conflicts with a copy.
pub unsafe trait DeviceMemory: Send + 'static {
    /// Where it lies.
    fn span(&self) -> DeviceSpan;
}

/// Where some device memory lies. It grants no access.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceSpan {
    pub(super) device: &'static Device,
    pub(super) memory: MemoryHandle,
    pub(super) len: usize,
    pub(super) writable: bool,
}

impl DeviceSpan {
    /// The `len` bytes at `address` on a device whose memory has raw addresses.
    pub fn new(accelerator: &Accelerator, address: u64, len: usize) -> Result<Self> {
        accelerator
            .0
            .require(Capabilities::RAW_ADDRESSES, "a framework's device memory")?;
        if len > 0
            && (address == 0
                || address.checked_add(len as u64).is_none()
                || len > isize::MAX as usize)
        {
            return Err(Error::invalid(format!(
                "{len} bytes at {address:#x} are null or past the end of the device's addresses"
            )));
        }
        Ok(Self::of(accelerator.0, address, len, true))
    }

    pub(crate) fn of(device: &'static Device, memory: u64, len: usize, writable: bool) -> Self {
        Self {
            device,
            memory: MemoryHandle(memory),
            len,
            writable,
        }
    }

    /// Its device.
    pub fn accelerator(&self) -> Accelerator {
        Accelerator(self.device)
    }

    /// Its first address, unless the driver's memory has only opaque handles.
    pub fn address(&self) -> Option<u64> {
        self.device
            .can(Capabilities::RAW_ADDRESSES)
            .then_some(self.memory.0)
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// Elements in device memory that hostpin allocated. Dropping it frees them, which on some devices
/// waits for their streams.
pub struct DeviceBuffer<T> {
    span: DeviceSpan,
    len: usize,
    element: PhantomData<fn() -> T>,
}

/// A framework's device memory.
#[derive(Debug, Clone, Copy)]
pub struct BorrowedDevice(DeviceSpan);

impl Accelerator {
    /// Allocates `len` elements on the device. Their values are arbitrary.
    pub fn alloc_device<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        process::check()?;
        let bytes = os::round_up(bytes_of::<T>(len)?, 1)?;
        self.0
            .require(Capabilities::DEVICE_MEMORY, "device memory")?;
        let allocate = || self.0.call(|raw| raw.alloc_device(bytes));
        // Dropped transfers may still hold device memory.
        fence::sweep();
        let memory = match bytes {
            0 => Ok(MemoryHandle(0)),
            _ => allocate().or_else(|error| {
                if error.kind() != ErrorKind::OutOfMemory {
                    return Err(error);
                }
                self.0.janitor.settle(TimeLimit::for_allocating());
                allocate()
            }),
        };
        let memory = memory.map_err(|error| {
            error.context(format_args!(
                "cannot allocate {} on {self}",
                os::size(bytes)
            ))
        })?;
        Ok(DeviceBuffer {
            span: DeviceSpan::of(self.0, memory.0, bytes, true),
            len,
            element: PhantomData,
        })
    }

    /// Stands for the `len` bytes at `address` in a framework's device memory.
    ///
    /// # Safety
    ///
    /// They are allocated on this device until every copy that is given the result has ended, and
    /// nothing conflicts with those copies.
    pub unsafe fn borrow_device(&self, address: u64, len: usize) -> Result<BorrowedDevice> {
        DeviceSpan::new(self, address, len).map(BorrowedDevice)
    }
}

impl<T> DeviceBuffer<T> {
    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

// SAFETY: the buffer owns its allocation, and safe code reaches it only by giving it to a copy.
unsafe impl<T: 'static> DeviceMemory for DeviceBuffer<T> {
    fn span(&self) -> DeviceSpan {
        self.span
    }
}

// SAFETY: whoever borrowed it promised as much.
unsafe impl DeviceMemory for BorrowedDevice {
    fn span(&self) -> DeviceSpan {
        self.0
    }
}

// SAFETY: the view keeps the first chunk alive and mapped, and no slice of it can exist.
unsafe impl DeviceMemory for DeviceView {
    /// The first chunk, since no vendor's copy crosses from one registration to the next.
    fn span(&self) -> DeviceSpan {
        let device = self.record.device;
        let first = (self.chunks().first()).filter(|_| device.can(Capabilities::RAW_ADDRESSES));
        let (address, len) = first.map_or((0, 0), |chunk| {
            (chunk.device_address.unwrap_or(0), chunk.offsets.len())
        });
        DeviceSpan::of(device, address, len, self.writable)
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        let DeviceSpan {
            device,
            memory,
            len,
            ..
        } = self.span;
        if len > 0
            // SAFETY: the allocation is ours, and a copy that used it would own this value.
            && let Err(error) = device.call(|raw| unsafe { raw.free_device(memory) })
            && process::is_running()
        {
            log::warn!("{} on {device} are lost: {error}", os::size(len));
        }
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer")
            .field("len", &self.len)
            .field("device", &self.span.device)
            .finish()
    }
}
