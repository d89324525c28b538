//! The driver: a stream is an in-order command queue, and an event is a marker in one.
//!
//! Tokens and memory handles are `cl_mem`s, and stream handles are `cl_command_queue`s. OpenCL
//! cannot record an event twice, so an event handle points to a slot that holds the latest marker.

use std::ffi::c_void;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Mutex;

use accelerator_api::{
    Capabilities, CopyOp, DeviceInfo, Direction, Driver, Error, ErrorKind, EventHandle, HostRange,
    MemoryHandle, RegisterFlags, Result, StreamHandle, Token, Traits,
};

use crate::api::{self, Api, Object, call};

#[derive(Debug)]
pub struct OpenCl {
    api: Api,
    platforms: Vec<Object>,
    devices: Vec<Listed>,
}

#[derive(Debug)]
struct Listed {
    platform: Object,
    id: Object,
    /// Kept so that opening a device twice gives one context.
    opened: Mutex<Option<Device>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Device {
    id: Object,
    context: Object,
    /// For mapping and unmapping only, so that neither waits behind a copy.
    queue: Object,
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8_lossy(&bytes)
        .trim_end_matches('\0')
        .trim()
        .to_owned()
}

fn slot(event: EventHandle) -> *mut Object {
    std::ptr::with_exposed_provenance_mut(event.0 as usize)
}

impl OpenCl {
    /// Creates a buffer and maps the whole of it.
    ///
    /// # Safety
    ///
    /// `host` is null, or `len` bytes that outlive the buffer, as `flags` requires.
    unsafe fn create_mapped(
        &self,
        device: &Device,
        flags: u64,
        host: *mut c_void,
        len: usize,
    ) -> Result<(*mut c_void, Token)> {
        let (flags, access) = (flags | api::MEM_READ_WRITE, api::MAP_READ_WRITE);
        // SAFETY: the device's objects live for ever, and the caller vouches for `host`.
        unsafe {
            let buffer = call!(self.api, new clCreateBuffer(device.context, flags, len, host))?;
            let mapped = call!(self.api, new clEnqueueMapBuffer(
                device.queue, buffer, api::BLOCKING, access, 0, len, 0, null(), null_mut()
            ));
            if mapped.is_err() {
                (self.api.clReleaseMemObject)(buffer);
            }
            Ok((mapped?, Token(buffer.handle())))
        }
    }

    /// Undoes [`create_mapped`](Self::create_mapped).
    ///
    /// # Safety
    ///
    /// `range` and `token` are what it gave, and nothing uses them.
    unsafe fn release_mapped(&self, device: &Device, range: HostRange, token: Token) -> Result<()> {
        let (queue, buffer, start) = (device.queue, Object::from_handle(token.0), range.as_ptr());
        // SAFETY: the buffer is live, and mapped at that address.
        unsafe {
            call!(
                self.api,
                clEnqueueUnmapMemObject(queue, buffer, start.cast(), 0, null(), null_mut())
            )?;
            // Unmapping may read the host's memory, which is the caller's again once this returns.
            call!(self.api, clFinish(queue))?;
            call!(self.api, clReleaseMemObject(buffer))
        }
    }
}

// SAFETY: in-order queues run their commands in order, a marker completes after those before it,
// and a buffer is unmapped to the end before its memory is handed back.
unsafe impl Driver for OpenCl {
    const PRIORITY: i32 = -1;

    type Device = Device;

    fn load() -> Result<Self> {
        let api = Api::load()?;
        // SAFETY: `list` passes room for as many as it states.
        let platforms = api::list(|room, ids, count| unsafe {
            call!(api, clGetPlatformIDs(room, ids, count))
        })?;
        let mut devices = Vec::new();
        for &platform in &platforms {
            // SAFETY: as above, and the platform was just listed.
            let ids = api::list(|room, ids, count| unsafe {
                call!(
                    api,
                    clGetDeviceIDs(platform, api::DEVICE_TYPE_ALL, room, ids, count)
                )
            });
            let ids = match ids {
                Err(error) if error.kind() == ErrorKind::NoDevice => continue,
                ids => ids?,
            };
            devices.extend(ids.into_iter().map(|id| Listed {
                platform,
                id,
                opened: Mutex::new(None),
            }));
        }
        Ok(Self {
            api,
            platforms,
            devices,
        })
    }

    fn describe(&self) -> String {
        let (get, key) = (self.api.clGetPlatformInfo, api::PLATFORM_VERSION);
        // SAFETY: platforms live for ever.
        let version =
            |&platform| unsafe { api::info(get, "clGetPlatformInfo", platform, key) }.ok();
        let versions: Vec<_> = self
            .platforms
            .iter()
            .filter_map(version)
            .map(text)
            .collect();
        versions.join("; ")
    }

    fn device_count(&self) -> Result<u32> {
        Ok(self.devices.len() as u32)
    }

    fn device_info(&self, ordinal: u32) -> Result<DeviceInfo> {
        let id = self.devices[ordinal as usize].id;
        // SAFETY: listed devices live for ever.
        let fact = |key| unsafe { api::info(self.api.clGetDeviceInfo, "clGetDeviceInfo", id, key) };
        let size = |key| fact(key).map(|bytes| bytes.try_into().ok().map(u64::from_ne_bytes));
        let capabilities = Capabilities::REGISTER
            | Capabilities::HOST_ALLOC
            | Capabilities::DEVICE_MEMORY
            | Capabilities::STREAMS
            | Capabilities::EVENTS
            | Capabilities::COPIES;
        let mut info = DeviceInfo::new(text(fact(api::DEVICE_NAME)?), capabilities);
        info.total_memory = size(api::DEVICE_GLOBAL_MEM_SIZE)?;
        info.max_registration = size(api::DEVICE_MAX_MEM_ALLOC_SIZE)?.map(|bytes| bytes as usize);
        let is_cpu = size(api::DEVICE_TYPE)?.is_some_and(|kinds| kinds & api::DEVICE_TYPE_CPU != 0);
        info.traits.set(Traits::SOFTWARE, is_cpu);
        Ok(info)
    }

    fn open(&self, ordinal: u32) -> Result<Device> {
        let Listed {
            platform,
            id,
            opened,
        } = &self.devices[ordinal as usize];
        let mut opened = opened
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        if let Some(device) = *opened {
            return Ok(device);
        }
        let properties = [api::CONTEXT_PLATFORM, platform.0, 0];
        // SAFETY: the properties end with 0, and the list holds one listed device.
        unsafe {
            let context = call!(self.api, new clCreateContext(properties.as_ptr(), 1, id, null(), null_mut()))?;
            let queue = call!(self.api, new clCreateCommandQueue(context, *id, 0));
            if queue.is_err() {
                (self.api.clReleaseContext)(context);
            }
            Ok(*opened.insert(Device {
                id: *id,
                context,
                queue: queue?,
            }))
        }
    }

    unsafe fn register_host_memory(
        &self,
        device: &Device,
        range: HostRange,
        _: RegisterFlags,
    ) -> Result<Token> {
        let host = range.as_ptr().cast();
        // SAFETY: the range stays mapped until it is unregistered.
        Ok(unsafe { self.create_mapped(device, api::MEM_USE_HOST_PTR, host, range.len()) }?.1)
    }

    unsafe fn unregister_host_memory(
        &self,
        device: &Device,
        range: HostRange,
        token: Token,
    ) -> Result<()> {
        // SAFETY: OpenCL maps such a buffer at the address over which it was created.
        unsafe { self.release_mapped(device, range, token) }
    }

    fn alloc_host(
        &self,
        device: &Device,
        len: usize,
        _: RegisterFlags,
    ) -> Result<(NonNull<u8>, Token)> {
        // SAFETY: the runtime supplies the memory.
        let (start, token) =
            unsafe { self.create_mapped(device, api::MEM_ALLOC_HOST_PTR, null_mut(), len) }?;
        let null = || {
            Error::new(ErrorKind::Other, "clEnqueueMapBuffer")
                .with_message("it gave a null pointer")
        };
        Ok((NonNull::new(start.cast()).ok_or_else(null)?, token))
    }

    unsafe fn free_host(&self, device: &Device, range: HostRange, token: Token) -> Result<()> {
        // SAFETY: the caller passes exactly what `alloc_host` gave.
        unsafe { self.release_mapped(device, range, token) }
    }

    fn alloc_device(&self, device: &Device, len: usize) -> Result<MemoryHandle> {
        // SAFETY: the context lives for ever, and no host memory is named.
        let buffer = unsafe {
            call!(self.api, new clCreateBuffer(device.context, api::MEM_READ_WRITE, len, null_mut()))
        };
        Ok(MemoryHandle(buffer?.handle()))
    }

    unsafe fn free_device(&self, _: &Device, memory: MemoryHandle) -> Result<()> {
        // SAFETY: the caller passes a live buffer.
        unsafe { call!(self.api, clReleaseMemObject(Object::from_handle(memory.0))) }
    }

    fn create_stream(&self, device: &Device) -> Result<StreamHandle> {
        // SAFETY: the device's objects live for ever.
        let queue =
            unsafe { call!(self.api, new clCreateCommandQueue(device.context, device.id, 0)) };
        Ok(StreamHandle(queue?.handle()))
    }

    unsafe fn destroy_stream(&self, _: &Device, stream: StreamHandle) -> Result<()> {
        // SAFETY: the queue is live. OpenCL keeps it until its commands have finished.
        unsafe {
            call!(
                self.api,
                clReleaseCommandQueue(Object::from_handle(stream.0))
            )
        }
    }

    unsafe fn synchronize_stream(&self, _: &Device, stream: StreamHandle) -> Result<()> {
        // SAFETY: the queue is live.
        unsafe { call!(self.api, clFinish(Object::from_handle(stream.0))) }
    }

    fn create_event(&self, _: &Device) -> Result<EventHandle> {
        let slot = Box::into_raw(Box::new(Object::NULL));
        Ok(EventHandle(slot.expose_provenance() as u64))
    }

    unsafe fn destroy_event(&self, _: &Device, event: EventHandle) -> Result<()> {
        // SAFETY: the slot came from `create_event`, and is not used again.
        unsafe {
            if *slot(event) != Object::NULL {
                call!(self.api, clReleaseEvent(*slot(event)))?;
            }
            drop(Box::from_raw(slot(event)));
        }
        Ok(())
    }

    unsafe fn record_event(
        &self,
        _: &Device,
        event: EventHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        let (queue, mut marker) = (Object::from_handle(stream.0), Object::NULL);
        // SAFETY: the queue and the slot are live, and no other call is using the slot.
        unsafe {
            call!(
                self.api,
                clEnqueueMarkerWithWaitList(queue, 0, null(), &mut marker)
            )?;
            // Neither polling nor another queue's wait would start the work.
            let flushed = call!(self.api, clFlush(queue));
            let unwanted = match flushed {
                Ok(()) => slot(event).replace(marker),
                Err(_) => marker,
            };
            if unwanted != Object::NULL {
                (self.api.clReleaseEvent)(unwanted);
            }
            flushed
        }
    }

    unsafe fn query_event(&self, _: &Device, event: EventHandle) -> Result<bool> {
        let (key, mut state) = (api::EVENT_COMMAND_EXECUTION_STATUS, 0_i32);
        let (room, out) = (size_of_val(&state), (&raw mut state).cast());
        // SAFETY: the slot holds a live marker, and the result goes to a local of the stated size.
        unsafe {
            call!(
                self.api,
                clGetEventInfo(*slot(event), key, room, out, null_mut())
            )
        }?;
        // A negative state is the status with which the work failed.
        api::check("clGetEventInfo", state.min(0))?;
        Ok(state == api::COMPLETE)
    }

    unsafe fn synchronize_event(&self, _: &Device, event: EventHandle) -> Result<()> {
        // SAFETY: the slot holds a live marker.
        unsafe { call!(self.api, clWaitForEvents(1, slot(event))) }
    }

    unsafe fn wait_event(
        &self,
        _: &Device,
        stream: StreamHandle,
        event: EventHandle,
    ) -> Result<()> {
        let queue = Object::from_handle(stream.0);
        // SAFETY: the queue is live, and so is the marker, which the barrier retains.
        unsafe {
            call!(
                self.api,
                clEnqueueBarrierWithWaitList(queue, 1, slot(event), null_mut())
            )
        }
    }

    unsafe fn copy(
        &self,
        _: &Device,
        stream: StreamHandle,
        direction: Direction,
        op: &CopyOp,
    ) -> Result<()> {
        let (queue, buffer) = (
            Object::from_handle(stream.0),
            Object::from_handle(op.memory.0),
        );
        let (host, len, offset) = (
            op.host.as_ptr().cast::<c_void>(),
            op.host.len(),
            op.offset as usize,
        );
        let later = api::NON_BLOCKING;
        // SAFETY: the queue and buffer are live, and both ends stay valid until the copy ends.
        unsafe {
            match direction {
                Direction::Upload => call!(
                    self.api,
                    clEnqueueWriteBuffer(
                        queue,
                        buffer,
                        later,
                        offset,
                        len,
                        host,
                        0,
                        null(),
                        null_mut()
                    )
                ),
                Direction::Download => call!(
                    self.api,
                    clEnqueueReadBuffer(
                        queue,
                        buffer,
                        later,
                        offset,
                        len,
                        host,
                        0,
                        null(),
                        null_mut()
                    )
                ),
            }?;
            // The copy is queued, so this call must not fail now. The next wait flushes again.
            (self.api.clFlush)(queue);
        }
        Ok(())
    }
}
