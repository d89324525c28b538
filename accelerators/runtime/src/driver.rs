//! The driver for any [`Vendor`].
//!
//! Every call on a device runs with that device current and in relaxed capture mode, and puts both
//! back. So a framework on the same thread sees no change, and a capture on another stays valid.
//! Only recording an event and asking about a capture leave the mode alone, as no mode forbids them.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};

use accelerator_api::{
    Advice, CopyOp, DeviceInfo, Direction, Driver, Error, ErrorKind, EventHandle, HostRange,
    Location, MemoryHandle, RegisterFlags, Result, StreamHandle, Token,
};

use crate::{Device, Event, Stream, Vendor, call, lock, numbers};

/// A vendor's library, loaded and started.
#[derive(Debug)]
pub struct Runtime<V> {
    vendor: V,
    description: String,
    /// Streams that were given up while destroying them would have waited, with their devices.
    retired: Mutex<Vec<(c_int, Stream)>>,
}

/// Calls one of the vendor's [`Calls`](crate::Calls) on a device.
macro_rules! on {
    ($self:ident, $device:expr, $function:ident($($argument:expr),*)) => {
        on!($self.scoped, $device, $function($($argument),*))
    };
    ($self:ident.$scope:ident, $device:expr, $function:ident($($argument:expr),*)) => {
        $self.$scope($device, || {
            call!(&$self.vendor, $self.vendor.calls().$function $(, $argument)*)
        })
    };
}

impl<V: Vendor> Runtime<V> {
    fn scoped<T>(&self, device: &Device, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let vendor = &self.vendor;
        let exchange = &vendor.calls().exchange_capture_mode;
        // SAFETY: `mode` is readable and writable.
        let swap = |mode: &mut u32| unsafe { call!(vendor, exchange, mode) };
        vendor.on_device(device, || {
            let mut mode = numbers::CAPTURE_MODE_RELAXED;
            // A library that cannot relax is still usable whenever nothing is being captured.
            let relaxed = exchange.exists() && swap(&mut mode).is_ok();
            let result = work();
            if relaxed {
                vendor.restored(swap(&mut mode));
            }
            result
        })
    }

    fn in_any_mode<T>(&self, device: &Device, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.vendor.on_device(device, work)
    }

    /// The device must be current, and `stream` live.
    unsafe fn capturing(&self, stream: StreamHandle) -> Result<bool> {
        let (vendor, mut status) = (&self.vendor, numbers::CAPTURE_STATUS_NONE);
        // SAFETY: the caller's promise, and `status` is writable.
        unsafe {
            call!(
                vendor,
                vendor.calls().is_capturing,
                Stream(stream.0),
                &mut status
            )
        }?;
        Ok(status != numbers::CAPTURE_STATUS_NONE)
    }

    fn retired(&self) -> MutexGuard<'_, Vec<(c_int, Stream)>> {
        self.retired.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Destroys a stream unless that would wait, and says whether it did.
    ///
    /// The device must be current, and `stream` ours and no longer in use.
    unsafe fn try_destroy(&self, stream: Stream) -> Result<bool> {
        let vendor = &self.vendor;
        // SAFETY: the caller's promise.
        unsafe {
            if vendor.destroying_waits(stream)? {
                return Ok(false);
            }
            call!(vendor, vendor.calls().destroy_stream, stream).map(|()| true)
        }
    }

    /// Runs `work` on the device, and then destroys its retired streams that have become idle.
    /// The calls that make a stream or release something use this, so they do not pile up.
    fn tidying<T>(&self, device: &Device, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.scoped(device, || {
            let result = work();
            // The list is taken, so that no other thread waits for the vendor's calls.
            let mut retired = std::mem::take(&mut *self.retired());
            retired.retain(|&(id, stream)| {
                // SAFETY: the device is current, and only this list holds the stream.
                id != device.id || unsafe { self.try_destroy(stream) } != Ok(true)
            });
            self.retired().append(&mut retired);
            result
        })
    }

    fn start(vendor: &mut V) -> Result<String> {
        let version = vendor.start()?;
        match count(vendor)? {
            0 => Err(
                Error::new(ErrorKind::NoDevice, vendor.calls().device_count.name())
                    .with_message("no device found"),
            ),
            _ => Ok(version),
        }
    }
}

fn count(vendor: &impl Vendor) -> Result<u32> {
    let mut count = 0;
    // SAFETY: `count` is writable.
    unsafe { call!(vendor, vendor.calls().device_count, &mut count) }?;
    Ok(count.try_into().unwrap_or(0))
}

fn target(device: &Device, location: Location) -> Result<c_int> {
    match location {
        Location::Host => Ok(numbers::HOST_DEVICE),
        Location::Device => Ok(device.id),
        _ => Err(Error::unsupported("location")),
    }
}

fn allocated(address: *mut u8, call: &str) -> Result<NonNull<u8>> {
    NonNull::new(address).ok_or_else(|| Error::new(ErrorKind::OutOfMemory, call))
}

// SAFETY: each method passes its call to the vendor's function with the same promises.
unsafe impl<V: Vendor> Driver for Runtime<V> {
    const PRIORITY: i32 = V::PRIORITY;

    type Device = Device;

    fn load() -> Result<Self> {
        let (vendor, description) = V::SEARCH.start(V::bind, Self::start)?;
        Ok(Self {
            vendor,
            description,
            retired: Mutex::default(),
        })
    }

    fn describe(&self) -> String {
        self.description.clone()
    }

    fn device_count(&self) -> Result<u32> {
        count(&self.vendor)
    }

    fn device_info(&self, ordinal: u32) -> Result<DeviceInfo> {
        let mut info = self.vendor.device_info(ordinal as c_int)?;
        info.capabilities = self.vendor.calls().limit(info.capabilities);
        Ok(info)
    }

    fn open(&self, ordinal: u32) -> Result<Device> {
        let device = self.vendor.open(ordinal as c_int)?;
        self.scoped(&device, || {
            self.vendor.opened();
            Ok(())
        })?;
        Ok(device)
    }

    unsafe fn register_host_memory(
        &self,
        device: &Device,
        range: HostRange,
        wanted: RegisterFlags,
    ) -> Result<Token> {
        let (vendor, flags) = (&self.vendor, device.flags(V::FLAGS, wanted));
        self.scoped(device, || {
            vendor.check_range(range)?;
            // SAFETY: the caller keeps the range mapped.
            unsafe {
                call!(
                    vendor,
                    vendor.calls().register,
                    range.as_ptr().cast(),
                    range.len(),
                    flags
                )
            }
        })?;
        if device.leaves_unlocked {
            lock::lock(range);
        }
        Ok(Token::NONE)
    }

    unsafe fn unregister_host_memory(
        &self,
        device: &Device,
        range: HostRange,
        _: Token,
    ) -> Result<()> {
        // SAFETY: the caller gives a registration's exact base.
        unsafe { on!(self.tidying, device, unregister(range.as_ptr().cast())) }?;
        if device.leaves_unlocked {
            lock::unlock(range);
        }
        Ok(())
    }

    fn is_registered(&self, device: &Device, address: usize) -> Result<bool> {
        self.scoped(device, || self.vendor.is_registered(address))
    }

    unsafe fn device_pointer(&self, device: &Device, range: HostRange, _: Token) -> Result<u64> {
        let mut address = 0;
        // SAFETY: `address` is writable, and the range is only looked up.
        unsafe {
            on!(
                self,
                device,
                device_pointer(&mut address, range.as_ptr().cast(), 0)
            )
        }?;
        Ok(address)
    }

    fn alloc_host(
        &self,
        device: &Device,
        len: usize,
        wanted: RegisterFlags,
    ) -> Result<(NonNull<u8>, Token)> {
        let flags = device.flags(V::FLAGS, wanted - RegisterFlags::READ_ONLY);
        let mut address = ptr::null_mut();
        // SAFETY: `address` is writable.
        unsafe { on!(self, device, alloc_host(&mut address, len, flags)) }?;
        Ok((
            allocated(address.cast(), self.vendor.calls().alloc_host.name())?,
            Token::NONE,
        ))
    }

    unsafe fn free_host(&self, device: &Device, range: HostRange, _: Token) -> Result<()> {
        // SAFETY: the caller gives a live allocation that nothing uses.
        unsafe { on!(self.tidying, device, free_host(range.as_ptr().cast())) }
    }

    fn alloc_device(&self, device: &Device, len: usize) -> Result<MemoryHandle> {
        let mut address = 0;
        // SAFETY: `address` is writable.
        unsafe { on!(self, device, alloc_device(&mut address, len)) }?;
        Ok(MemoryHandle(address))
    }

    unsafe fn free_device(&self, device: &Device, memory: MemoryHandle) -> Result<()> {
        // SAFETY: the caller gives a live allocation that nothing uses.
        unsafe { on!(self.tidying, device, free_device(memory.0)) }
    }

    fn create_stream(&self, device: &Device) -> Result<StreamHandle> {
        let (mut stream, flags) = (Stream::default(), V::FLAGS.non_blocking);
        // SAFETY: `stream` is writable.
        unsafe { on!(self.tidying, device, create_stream(&mut stream, flags)) }?;
        Ok(StreamHandle(stream.0))
    }

    unsafe fn destroy_stream(&self, device: &Device, stream: StreamHandle) -> Result<()> {
        let stream = Stream(stream.0);
        self.tidying(device, || {
            // SAFETY: the caller gives a live stream of ours, and the device is current.
            if !unsafe { self.try_destroy(stream) }? {
                self.retired().push((device.id, stream));
            }
            Ok(())
        })
    }

    unsafe fn synchronize_stream(&self, device: &Device, stream: StreamHandle) -> Result<()> {
        let (vendor, calls) = (&self.vendor, self.vendor.calls());
        // SAFETY: the caller gives a live stream, and the device is current.
        self.scoped(device, || unsafe {
            // In any mode, waiting for a stream ruins that stream's own capture.
            if calls.is_capturing.exists() && self.capturing(stream)? {
                return Err(Error::new(
                    ErrorKind::Capturing,
                    calls.synchronize_stream.name(),
                ));
            }
            call!(vendor, calls.synchronize_stream, Stream(stream.0))
        })
    }

    unsafe fn is_capturing(&self, device: &Device, stream: StreamHandle) -> Result<bool> {
        // SAFETY: the caller gives a live stream, and the device is current.
        self.in_any_mode(device, || unsafe { self.capturing(stream) })
    }

    fn create_event(&self, device: &Device) -> Result<EventHandle> {
        let flags = V::FLAGS.blocking_sync | V::FLAGS.disable_timing;
        let mut event = Event::default();
        // SAFETY: `event` is writable.
        unsafe { on!(self, device, create_event(&mut event, flags)) }?;
        Ok(EventHandle(event.0))
    }

    unsafe fn destroy_event(&self, device: &Device, event: EventHandle) -> Result<()> {
        // SAFETY: the caller gives a live event.
        unsafe { on!(self.tidying, device, destroy_event(Event(event.0))) }
    }

    unsafe fn record_event(
        &self,
        device: &Device,
        event: EventHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        let (event, stream) = (Event(event.0), Stream(stream.0));
        // SAFETY: the caller gives a live event and stream.
        unsafe { on!(self.in_any_mode, device, record_event(event, stream)) }
    }

    unsafe fn query_event(&self, device: &Device, event: EventHandle) -> Result<bool> {
        // SAFETY: the caller gives a live event, and the device is current.
        self.scoped(device, || unsafe {
            self.vendor.query_event(Event(event.0))
        })
    }

    unsafe fn synchronize_event(&self, device: &Device, event: EventHandle) -> Result<()> {
        if self.vendor.calls().synchronize_event.exists() {
            // SAFETY: the caller gives a live event.
            return unsafe { on!(self, device, synchronize_event(Event(event.0))) };
        }
        // SAFETY: the caller gives a live event.
        crate::poll::until(|| unsafe { self.query_event(device, event) })
    }

    unsafe fn wait_event(
        &self,
        device: &Device,
        stream: StreamHandle,
        event: EventHandle,
    ) -> Result<()> {
        // SAFETY: the caller gives a live stream and event.
        unsafe {
            on!(
                self,
                device,
                wait_event(Stream(stream.0), Event(event.0), 0)
            )
        }
    }

    unsafe fn copy(
        &self,
        device: &Device,
        stream: StreamHandle,
        direction: Direction,
        op: &CopyOp,
    ) -> Result<()> {
        // SAFETY: the caller keeps both ends valid, and the device is current.
        self.scoped(device, || unsafe {
            self.vendor.copy_each(direction, &[*op], Stream(stream.0))
        })
    }

    unsafe fn copy_batch(
        &self,
        device: &Device,
        stream: StreamHandle,
        direction: Direction,
        ops: &[CopyOp],
    ) -> Result<()> {
        // SAFETY: the caller keeps all ends valid, and the device is current.
        self.scoped(device, || unsafe {
            // Single copies can always be captured.
            if self.capturing(stream)? {
                self.vendor.copy_each(direction, ops, Stream(stream.0))
            } else {
                self.vendor.copy_batch(direction, ops, Stream(stream.0))
            }
        })
    }

    fn alloc_managed(&self, device: &Device, len: usize) -> Result<NonNull<u8>> {
        let mut address = 0;
        // SAFETY: `address` is writable.
        unsafe {
            on!(
                self,
                device,
                alloc_managed(&mut address, len, numbers::ATTACH_GLOBAL)
            )
        }?;
        let address = ptr::with_exposed_provenance_mut(address as usize);
        allocated(address, self.vendor.calls().alloc_managed.name())
    }

    unsafe fn free_managed(&self, device: &Device, range: HostRange) -> Result<()> {
        // SAFETY: the caller gives a live allocation that nothing uses.
        unsafe { on!(self, device, free_device(range.start() as u64)) }
    }

    unsafe fn advise(
        &self,
        device: &Device,
        range: HostRange,
        advice: Advice,
        location: Location,
    ) -> Result<()> {
        let advice = match advice {
            Advice::SetReadMostly => numbers::SET_READ_MOSTLY,
            Advice::UnsetReadMostly => numbers::UNSET_READ_MOSTLY,
            Advice::SetPreferredLocation => numbers::SET_PREFERRED_LOCATION,
            Advice::UnsetPreferredLocation => numbers::UNSET_PREFERRED_LOCATION,
            Advice::SetAccessedBy => numbers::SET_ACCESSED_BY,
            Advice::UnsetAccessedBy => numbers::UNSET_ACCESSED_BY,
            _ => return Err(Error::unsupported("advise")),
        };
        let (start, target) = (range.start() as u64, target(device, location)?);
        // SAFETY: the caller gives part of a live managed allocation.
        unsafe { on!(self, device, advise(start, range.len(), advice, target)) }
    }

    unsafe fn prefetch(
        &self,
        device: &Device,
        stream: StreamHandle,
        range: HostRange,
        location: Location,
    ) -> Result<()> {
        let (start, target) = (range.start() as u64, target(device, location)?);
        // SAFETY: the caller gives a live stream and part of a live managed allocation.
        unsafe {
            on!(
                self,
                device,
                prefetch(start, range.len(), target, Stream(stream.0))
            )
        }
    }
}
