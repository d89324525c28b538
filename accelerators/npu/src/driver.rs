//! The driver's calls, each made in its device's default context.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use accelerator_api::{
    Capabilities, CopyOp, DeviceInfo, Direction, Driver, Error, ErrorKind, EventHandle, HostRange,
    MemoryHandle, RegisterFlags, Result, StreamHandle, Token, Traits,
};
use accelerator_runtime::{Event, Stream};

use crate::api::{Acl, Context, SEARCH, call, terminated};
use crate::host;
use crate::numbers::*;

/// One range of 200 to 250 GB was reported to fail, so this stays well below that.
const MAX_REGISTRATION: usize = 64 << 30;

/// CANN's runtime, loaded and started.
#[derive(Debug)]
pub(crate) struct Ascend {
    acl: Acl,
    description: String,
    /// The streams that were given up while they had work. Destroying such a stream would wait.
    retired: Mutex<Vec<(Context, Stream)>>,
}

/// Calls one of the library's functions in a device's context.
macro_rules! on {
    ($self:ident, $context:expr, $function:ident $arguments:tt) => {
        $self.acl.within(*$context, || call!($self.acl, $function $arguments))
    };
}

impl Ascend {
    fn retired(&self) -> MutexGuard<'_, Vec<(Context, Stream)>> {
        self.retired.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Destroys the stream unless it has work, and says whether it did.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of ours in `context`, and nothing else will use it.
    unsafe fn destroy_if_idle(&self, context: Context, stream: Stream) -> Result<bool> {
        // SAFETY: the caller's promise, and `status` is writable.
        self.acl.within(context, || unsafe {
            let mut status = ACL_STREAM_STATUS_NOT_READY;
            call!(self.acl, query_stream(stream, &mut status))?;
            match status {
                ACL_STREAM_STATUS_NOT_READY => Ok(false),
                _ => call!(self.acl, destroy_stream(stream)).map(|()| true),
            }
        })
    }

    /// Destroys the device's retired streams whose work has finished. Each call that releases
    /// something does this, because that is what follows finished work.
    fn destroy_retired(&self, context: &Context) {
        let is_ours = |entry: &mut (Context, Stream)| entry.0 == *context;
        let mut streams: Vec<_> = self.retired().extract_if(.., is_ours).collect();
        // SAFETY: their users gave them up, and no other thread has them now.
        streams.retain(|entry| unsafe { self.destroy_if_idle(entry.0, entry.1) } != Ok(true));
        self.retired().append(&mut streams);
    }

    /// # Safety
    ///
    /// `stream` is live, and its context is current.
    unsafe fn capturing(&self, stream: StreamHandle) -> Result<bool> {
        let mut status = ACL_MODEL_RI_CAPTURE_STATUS_NONE;
        // SAFETY: the caller's promise, and both results have a place.
        match unsafe {
            call!(
                self.acl,
                capture_info(Stream(stream.0), &mut status, &mut 0)
            )
        } {
            // A chip or a library that cannot capture refuses the question.
            Err(why) if why.kind() == ErrorKind::Unsupported => Ok(false),
            asked => asked.map(|()| status != ACL_MODEL_RI_CAPTURE_STATUS_NONE),
        }
    }
}

// SAFETY: each method passes its call to CANN's function with the same promises.
unsafe impl Driver for Ascend {
    const PRIORITY: i32 = 100;

    type Device = Context;

    fn load() -> Result<Self> {
        let (acl, description) = SEARCH.start(Acl::bind, Acl::start)?;
        Ok(Self {
            acl,
            description,
            retired: Mutex::default(),
        })
    }

    fn describe(&self) -> String {
        self.description.clone()
    }

    fn device_count(&self) -> Result<u32> {
        self.acl.count()
    }

    fn device_info(&self, ordinal: u32) -> Result<DeviceInfo> {
        use Capabilities as C;
        let acl = &self.acl;
        let mut offered = C::HOST_ALLOC | C::DEVICE_MEMORY | C::RAW_ADDRESSES | C::COPIES;
        offered |= C::STREAMS | C::BORROWED_STREAMS | C::EVENTS;
        offered.set(
            C::REGISTER,
            acl.register.exists() || acl.old_register.exists(),
        );
        offered.set(C::QUERY, acl.pointer_attributes.exists());
        offered.set(C::DEVICE_POINTERS, acl.device_pointer.exists());
        offered.set(C::CAPTURE, acl.capture_info.exists());
        let name = acl.chip().unwrap_or_else(|| format!("device {ordinal}"));
        let mut info = DeviceInfo::new(name, offered);
        info.traits.set(Traits::MEMLOCK_APPLIES, *host::MUST_LOCK);
        info.alignment = host::page_size();
        info.max_registration = Some(MAX_REGISTRATION);

        let (mut total, mut address) = (0, [0_u8; 32]);
        let (text, room) = (address.as_mut_ptr().cast(), address.len() as c_int - 1);
        // SAFETY: both results have a place, and the text's is longer than it is said to be.
        unsafe {
            let told = call!(
                acl,
                device_fact(ordinal, ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE, &mut total)
            );
            info.total_memory = told.ok().and_then(|()| total.try_into().ok());
            let told = call!(acl, pci_id(ordinal as c_int, text, room));
            // Sysfs spells addresses in lower case.
            info.pci_id = (told.ok().and(terminated(&address))).map(|it| it.to_ascii_lowercase());
        }
        Ok(info)
    }

    fn open(&self, ordinal: u32) -> Result<Context> {
        self.acl.open(ordinal)
    }

    unsafe fn register_host_memory(
        &self,
        device: &Context,
        range: HostRange,
        _: RegisterFlags,
    ) -> Result<Token> {
        // SAFETY: the caller keeps the range mapped.
        self.acl
            .within(*device, || unsafe { host::register(&self.acl, range) })
    }

    unsafe fn unregister_host_memory(
        &self,
        device: &Context,
        range: HostRange,
        _: Token,
    ) -> Result<()> {
        self.destroy_retired(device);
        // SAFETY: the caller gives a live registration that no copy uses.
        self.acl
            .within(*device, || unsafe { host::unregister(&self.acl, range) })
    }

    fn is_registered(&self, device: &Context, address: usize) -> Result<bool> {
        self.acl
            .within(*device, || host::is_registered(&self.acl, address))
    }

    unsafe fn device_pointer(
        &self,
        device: &Context,
        range: HostRange,
        token: Token,
    ) -> Result<u64> {
        self.acl
            .within(*device, || host::device_pointer(&self.acl, range, token))
    }

    fn alloc_host(
        &self,
        device: &Context,
        len: usize,
        flags: RegisterFlags,
    ) -> Result<(NonNull<u8>, Token)> {
        let mapped = flags.contains(RegisterFlags::MAPPED);
        self.acl
            .within(*device, || host::allocate(&self.acl, len, mapped))
    }

    unsafe fn free_host(&self, device: &Context, range: HostRange, token: Token) -> Result<()> {
        self.destroy_retired(device);
        // SAFETY: the caller gives a live allocation that nothing uses.
        self.acl
            .within(*device, || unsafe { host::free(&self.acl, range, token) })
    }

    fn alloc_device(&self, device: &Context, len: usize) -> Result<MemoryHandle> {
        let mut address = 0;
        // SAFETY: `address` is writable.
        unsafe {
            on!(
                self,
                device,
                alloc_device(&mut address, len, ACL_MEM_MALLOC_HUGE_FIRST)
            )
        }?;
        Ok(MemoryHandle(address))
    }

    unsafe fn free_device(&self, device: &Context, memory: MemoryHandle) -> Result<()> {
        self.destroy_retired(device);
        // SAFETY: the caller gives a live allocation that nothing uses.
        unsafe { on!(self, device, free_device(memory.0)) }
    }

    fn create_stream(&self, device: &Context) -> Result<StreamHandle> {
        // A device has a fixed number of streams, and the retired ones count.
        self.destroy_retired(device);
        let mut stream = Stream::default();
        // SAFETY: `stream` is writable.
        unsafe { on!(self, device, create_stream(&mut stream)) }?;
        Ok(StreamHandle(stream.0))
    }

    unsafe fn destroy_stream(&self, device: &Context, stream: StreamHandle) -> Result<()> {
        self.destroy_retired(device);
        // SAFETY: the caller gives up a live stream of ours.
        if !unsafe { self.destroy_if_idle(*device, Stream(stream.0)) }? {
            self.retired().push((*device, Stream(stream.0)));
        }
        Ok(())
    }

    unsafe fn synchronize_stream(&self, device: &Context, stream: StreamHandle) -> Result<()> {
        let acl = &self.acl;
        // SAFETY: the caller gives a live stream, and its context is current.
        acl.within(*device, || unsafe {
            // In any mode, waiting for a stream ruins that stream's own capture.
            if self.capturing(stream)? {
                return Err(Error::new(
                    ErrorKind::Capturing,
                    acl.synchronize_stream.name(),
                ));
            }
            call!(acl, synchronize_stream(Stream(stream.0)))
        })
    }

    unsafe fn is_capturing(&self, device: &Context, stream: StreamHandle) -> Result<bool> {
        // SAFETY: the caller gives a live stream, and its context is current.
        self.acl
            .within(*device, || unsafe { self.capturing(stream) })
    }

    fn create_event(&self, device: &Context) -> Result<EventHandle> {
        let mut event = Event::default();
        // SAFETY: `event` is writable.
        unsafe { on!(self, device, create_event(&mut event, ACL_EVENT_SYNC)) }?;
        Ok(EventHandle(event.0))
    }

    unsafe fn destroy_event(&self, device: &Context, event: EventHandle) -> Result<()> {
        self.destroy_retired(device);
        // SAFETY: the caller gives a live event.
        unsafe { on!(self, device, destroy_event(Event(event.0))) }
    }

    unsafe fn record_event(
        &self,
        device: &Context,
        event: EventHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        // SAFETY: the caller gives a live event and stream.
        unsafe { on!(self, device, record_event(Event(event.0), Stream(stream.0))) }
    }

    unsafe fn query_event(&self, device: &Context, event: EventHandle) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the caller gives a live event, and `status` is writable.
        unsafe { on!(self, device, query_event(Event(event.0), &mut status)) }?;
        Ok(status == ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }

    unsafe fn synchronize_event(&self, device: &Context, event: EventHandle) -> Result<()> {
        // SAFETY: the caller gives a live event.
        unsafe { on!(self, device, synchronize_event(Event(event.0))) }
    }

    unsafe fn wait_event(
        &self,
        device: &Context,
        stream: StreamHandle,
        event: EventHandle,
    ) -> Result<()> {
        // SAFETY: the caller gives a live stream and event.
        unsafe { on!(self, device, wait_event(Stream(stream.0), Event(event.0))) }
    }

    unsafe fn copy(
        &self,
        device: &Context,
        stream: StreamHandle,
        direction: Direction,
        op: &CopyOp,
    ) -> Result<()> {
        let (host, memory, len) = (
            op.host.start() as u64,
            op.memory.0 + op.offset,
            op.host.len(),
        );
        let (to, from, kind) = match direction {
            Direction::Upload => (memory, host, ACL_MEMCPY_HOST_TO_DEVICE),
            Direction::Download => (host, memory, ACL_MEMCPY_DEVICE_TO_HOST),
        };
        // SAFETY: the caller keeps both ends valid, so the destination has room for `len` bytes.
        unsafe {
            on!(
                self,
                device,
                copy(to, len, from, len, kind, Stream(stream.0))
            )
        }
    }
}
