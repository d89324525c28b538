//! What each vendor supplies to [`Runtime`](crate::Runtime).

use std::ffi::{CStr, c_char, c_int, c_void};

use accelerator_api::{
    Capabilities, CopyOp, DeviceInfo, Direction, Error, ErrorKind, HostRange, RegisterFlags, Result,
};

use crate::{Event, Flags, Search, Status, Stream, Symbols, call, function, numbers};

/// Every capability up to the last that [`Runtime`](crate::Runtime) has the calls for.
const IMPLEMENTED: Capabilities =
    Capabilities::from_bits_truncate((Capabilities::PREFETCH.bits() << 1) - 1);

/// The functions that take the same arguments in every vendor's library.
#[derive(Debug)]
#[allow(missing_docs, reason = "each is the vendor's function for that job")]
pub struct Calls {
    pub device_count: function!(*mut c_int),
    pub device_name: function!(*mut c_char, c_int, c_int),
    pub pci_id: function!(*mut c_char, c_int, c_int),
    pub total_memory: function!(*mut usize, c_int),
    pub attribute: function!(*mut c_int, u32, c_int),
    pub register: function!(*mut c_void, usize, u32),
    pub unregister: function!(*mut c_void),
    pub device_pointer: function!(*mut u64, *mut c_void, u32),
    pub alloc_host: function!(*mut *mut c_void, usize, u32),
    pub free_host: function!(*mut c_void),
    pub alloc_device: function!(*mut u64, usize),
    pub free_device: function!(u64),
    pub alloc_managed: function!(*mut u64, usize, u32),
    pub advise: function!(u64, usize, u32, c_int),
    pub prefetch: function!(u64, usize, c_int, Stream),
    pub create_stream: function!(*mut Stream, u32),
    pub destroy_stream: function!(Stream),
    pub synchronize_stream: function!(Stream),
    pub wait_event: function!(Stream, Event, u32),
    pub create_event: function!(*mut Event, u32),
    pub destroy_event: function!(Event),
    pub record_event: function!(Event, Stream),
    pub query_event: function!(Event),
    /// Left out where it would spin, or keep others from asking about the event. Waits then poll.
    pub synchronize_event: function!(Event),
    pub is_capturing: function!(Stream, *mut u32),
    pub exchange_capture_mode: function!(*mut u32),
}

impl Calls {
    /// Those of `wanted` whose functions all exist, and whose prerequisites do.
    pub(crate) fn limit(&self, wanted: Capabilities) -> Capabilities {
        use Capabilities as C;
        macro_rules! exist {
            ($($function:ident),*) => { $(self.$function.exists())&&* };
        }
        let none = C::empty();
        let rules = [
            (C::READ_ONLY, C::REGISTER, true),
            (C::DEVICE_POINTERS, none, exist!(device_pointer)),
            (C::HOST_ALLOC, none, exist!(alloc_host, free_host)),
            (C::DEVICE_MEMORY, none, exist!(alloc_device, free_device)),
            (C::RAW_ADDRESSES, C::DEVICE_MEMORY, true),
            (
                C::STREAMS,
                none,
                exist!(create_stream, destroy_stream, synchronize_stream),
            ),
            (C::BORROWED_STREAMS, C::STREAMS, true),
            (C::CAPTURE, C::STREAMS, exist!(is_capturing)),
            (
                C::EVENTS,
                C::STREAMS,
                exist!(create_event, destroy_event, record_event),
            ),
            (C::EVENTS, none, exist!(query_event, wait_event)),
            (C::COPIES, C::DEVICE_MEMORY | C::EVENTS, true),
            (C::BATCH_COPIES, C::COPIES | C::CAPTURE, true),
            (C::MANAGED, none, exist!(alloc_managed, free_device)),
            (C::ADVICE, C::MANAGED, exist!(advise)),
            (C::PREFETCH, C::MANAGED | C::STREAMS, exist!(prefetch)),
        ];
        rules
            .into_iter()
            .fold(wanted, |left, (capability, needs, exists)| {
                if exists && left.contains(needs) {
                    left
                } else {
                    left - capability
                }
            })
    }
}

/// An opened device. Safe calls give its context to the vendor, so safe code cannot set that:
///
/// ```compile_fail,E0616
/// accelerator_runtime::Device::default().context = 1;
/// ```
#[derive(Debug, Default)]
pub struct Device {
    /// The vendor's number for it.
    pub id: c_int,
    context: u64,
    /// The vendor's flag for registering read-only memory, where only some devices have it.
    pub read_only_flag: u32,
    /// Whether registering leaves pages unlocked, so that the driver has to lock them.
    pub leaves_unlocked: bool,
}

/// One vendor's library.
///
/// # Safety
///
/// [`bind`](Self::bind) gives every function its true signature, and the methods that copy keep
/// the promises of [`Driver`](accelerator_api::Driver).
#[expect(unused_variables, reason = "the default bodies ignore their arguments")]
pub unsafe trait Vendor: Sized + Send + Sync + 'static {
    /// See [`Driver::PRIORITY`](accelerator_api::Driver::PRIORITY).
    const PRIORITY: i32;
    /// Where its library may be.
    const SEARCH: Search;
    /// The values of its flags.
    const FLAGS: Flags = Flags::USUAL;

    /// Looks up its functions, and calls none.
    fn bind(symbols: &mut Symbols<'_>) -> Self;

    /// The functions that all vendors have in the same form.
    fn calls(&self) -> &Calls;

    /// Starts the library, refuses one that is too old, and gives its name and version.
    fn start(&mut self) -> Result<String>;

    /// What a device would offer if every function in [`Calls`] existed.
    fn device_info(&self, ordinal: c_int) -> Result<DeviceInfo>;

    /// Prepares a device.
    fn open(&self, ordinal: c_int) -> Result<Device> {
        Ok(Device {
            id: ordinal,
            ..Device::default()
        })
    }

    /// Runs once a device is open, with that device current.
    fn opened(&self) {}

    /// Runs `work` with `device` current, and leaves the thread's own choice as it was.
    fn on_device<T>(&self, device: &Device, work: impl FnOnce() -> Result<T>) -> Result<T>;

    /// The vendor's name for a status, or nothing.
    fn status_name(&self, status: Status) -> &'static str;

    /// What a status means.
    fn kind(&self, status: Status) -> ErrorKind;

    /// Whether a status only means that work has not finished.
    fn is_not_ready(&self, status: Status) -> bool {
        status == numbers::NOT_READY
    }

    /// Takes our own failure out of the thread's last-error slot, if there is one.
    fn forget(&self, status: Status) {}

    /// Whether the byte at `address` is pinned. The device is current.
    fn is_registered(&self, address: usize) -> Result<bool> {
        Err(Error::unsupported("is_registered"))
    }

    /// Refuses a range that the vendor would accept and then mishandle. The device is current.
    fn check_range(&self, range: HostRange) -> Result<()> {
        Ok(())
    }

    /// Whether an event's work has finished. The device is current.
    ///
    /// # Safety
    ///
    /// As for [`Driver::query_event`](accelerator_api::Driver::query_event).
    unsafe fn query_event(&self, event: Event) -> Result<bool> {
        let query = &self.calls().query_event;
        // SAFETY: the caller's promise.
        self.is_ready(query.name(), unsafe { query.get()?(event) })
    }

    /// Whether destroying a stream now would wait for its work. If so, it is destroyed later. The
    /// device is current.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    unsafe fn destroying_waits(&self, stream: Stream) -> Result<bool> {
        Ok(false)
    }

    /// Queues a copy. The device is current.
    ///
    /// # Safety
    ///
    /// As for [`Driver::copy`](accelerator_api::Driver::copy). The ends are given as addresses.
    unsafe fn copy(
        &self,
        direction: Direction,
        to: u64,
        from: u64,
        len: usize,
        stream: Stream,
    ) -> Result<()>;

    /// Queues several copies, on a stream that is not being captured. The device is current.
    ///
    /// # Safety
    ///
    /// As for [`Driver::copy_batch`](accelerator_api::Driver::copy_batch).
    unsafe fn copy_batch(
        &self,
        direction: Direction,
        ops: &[CopyOp],
        stream: Stream,
    ) -> Result<()> {
        Err(Error::unsupported("copy_batch"))
    }

    /// Queues copies one by one. The device is current.
    ///
    /// # Safety
    ///
    /// As for [`Driver::copy_batch`](accelerator_api::Driver::copy_batch).
    unsafe fn copy_each(&self, direction: Direction, ops: &[CopyOp], stream: Stream) -> Result<()> {
        ops.iter().try_for_each(|op| {
            let (to, from) = Self::ends(direction, op);
            // SAFETY: the caller's promise.
            unsafe { self.copy(direction, to, from, op.host.len(), stream) }
        })
    }

    /// A copy's destination and source, as addresses.
    fn ends(direction: Direction, op: &CopyOp) -> (u64, u64) {
        let (host, device) = (op.host.start() as u64, op.memory.0 + op.offset);
        match direction {
            Direction::Upload => (device, host),
            Direction::Download => (host, device),
        }
    }

    /// Turns the status that `call` returned into a result.
    fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        self.forget(status);
        Err(Error::new(self.kind(status), call).with_code(status, self.status_name(status)))
    }

    /// As [`check`](Self::check), for a call that asks whether work has finished.
    fn is_ready(&self, call: &str, status: Status) -> Result<bool> {
        if status != 0 && self.is_not_ready(status) {
            self.forget(status);
            return Ok(false);
        }
        self.check(call, status).map(|()| true)
    }

    /// Takes the result of putting the thread's state back. The work has had its effect by then,
    /// so a failure here must not make it look undone.
    fn restored(&self, result: Result<()>) {
        if let Err(why) = result {
            log::warn!("cannot restore the thread's state: {why}");
        }
    }

    /// Whether a device has an attribute, or `None` if this version does not know it.
    fn attribute(&self, id: c_int, attribute: u32) -> Result<Option<bool>> {
        let mut value = 0;
        // SAFETY: `value` is writable.
        match unsafe { call!(self, self.calls().attribute, &mut value, attribute, id) } {
            Ok(()) => Ok(Some(value != 0)),
            Err(why) if why.kind() == ErrorKind::InvalidValue => Ok(None),
            Err(why) => Err(why),
        }
    }

    /// A device's name, PCI address and size, each where the library tells. It has every
    /// capability of this driver's but those whose condition is false.
    fn basic_info(&self, id: c_int, conditions: &[(Capabilities, bool)]) -> DeviceInfo {
        let calls = self.calls();
        let text = |function: &function!(*mut c_char, c_int, c_int)| {
            let mut bytes = [0_u8; 256];
            let (start, room) = (bytes.as_mut_ptr().cast(), bytes.len() as c_int - 1);
            // SAFETY: the buffer is longer than it is said to be.
            unsafe { call!(self, function, start, room, id) }.ok()?;
            let text = CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy();
            Some(text.into_owned()).filter(|text| !text.is_empty())
        };
        let name = text(&calls.device_name).unwrap_or_else(|| format!("device {id}"));
        let mut info = DeviceInfo::new(name, IMPLEMENTED);
        for &(capability, holds) in conditions {
            info.capabilities.set(capability, holds);
        }
        // Sysfs spells addresses in lower case.
        info.pci_id = text(&calls.pci_id).map(|address| address.to_ascii_lowercase());
        let mut total = 0;
        // SAFETY: `total` is writable.
        let told = unsafe { call!(self, calls.total_memory, &mut total, id) };
        info.total_memory = told.ok().map(|()| total as u64);
        info
    }
}

impl Device {
    /// A device of a vendor that has contexts.
    ///
    /// # Safety
    ///
    /// `context` is the vendor's context for the device, and is never released.
    pub unsafe fn with_context(id: c_int, context: u64, read_only_flag: u32) -> Self {
        Self {
            id,
            context,
            read_only_flag,
            leaves_unlocked: false,
        }
    }

    /// Its context, or 0 where the vendor has none.
    pub fn context(&self) -> u64 {
        self.context
    }

    /// The vendor's flags for registering or allocating pinned memory on this device.
    pub(crate) fn flags(&self, values: Flags, flags: RegisterFlags) -> u32 {
        let known = [
            (RegisterFlags::PORTABLE, values.portable),
            (RegisterFlags::MAPPED, values.mapped),
            (
                RegisterFlags::READ_ONLY,
                values.read_only | self.read_only_flag,
            ),
        ];
        let set = known.into_iter().filter(|(flag, _)| flags.contains(*flag));
        set.fold(0, |all, (_, bit)| all | bit)
    }
}
