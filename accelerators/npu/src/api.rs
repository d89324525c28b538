//! The functions of `libascendcl.so`, and the state that it keeps for each thread.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use accelerator_api::{Error, ErrorKind, Result};
use accelerator_runtime::{Event, Function, Search, Status, Stream, Symbols, function};

use crate::numbers::{self, *};

pub(crate) const SEARCH: Search = Search {
    variable: "HOSTPIN_NPU_LIBRARY",
    sonames: &["libascendcl.so"],
    bundled_as: &[],
    homes: &[("ASCEND_HOME_PATH", "lib64")],
    folders: &[
        "/usr/local/Ascend/ascend-toolkit/latest/lib64",
        "/usr/local/Ascend/cann/lib64",
    ],
};

/// Older kernel drivers register memory only through a lower layer, which has no public header.
const OLDEST_DRIVER: u32 = 25;

/// Calls one of the library's functions, and explains a failure.
macro_rules! call {
    ($acl:expr, $function:ident($($argument:expr),*)) => {
        $acl.$function.get().and_then(|function| {
            $acl.check($acl.$function.name(), function($($argument),*))
        })
    };
}
pub(crate) use call;

/// A device's default context, which is also the one that a framework uses.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Context(u64);

type Text = Function<unsafe extern "C" fn() -> *const c_char>;

/// The library's functions. The conformance suite checks each signature against its headers.
#[derive(Debug)]
pub struct Acl {
    init: function!(*const c_char),
    version: function!(u32, *mut PackageVersion),
    recent_message: Text,
    peek_at_last_error: function!(u32),
    get_last_error: function!(u32),
    set_device: function!(c_int),
    get_context: function!(*mut Context),
    set_context: function!(Context),
    exchange_capture_mode: function!(*mut u32),
    soc_name: Text,
    pub(crate) device_count: function!(*mut u32),
    pub(crate) device_fact: function!(u32, u32, *mut i64),
    pub(crate) pci_id: function!(c_int, *mut c_char, c_int),
    pub(crate) register: function!(*mut c_void, u64, u32),
    pub(crate) old_register: function!(*mut c_void, u64, u32, *mut u64),
    pub(crate) unregister: function!(*mut c_void),
    pub(crate) device_pointer: function!(u64, *mut u64, u32),
    pub(crate) pointer_attributes: function!(u64, *mut PointerAttributes),
    pub(crate) alloc_host: function!(*mut *mut c_void, usize),
    pub(crate) free_host: function!(u64),
    pub(crate) alloc_device: function!(*mut u64, usize, u32),
    pub(crate) free_device: function!(u64),
    pub(crate) copy: function!(u64, usize, u64, usize, u32, Stream),
    pub(crate) create_stream: function!(*mut Stream),
    pub(crate) destroy_stream: function!(Stream),
    pub(crate) query_stream: function!(Stream, *mut u32),
    pub(crate) synchronize_stream: function!(Stream),
    pub(crate) wait_event: function!(Stream, Event),
    pub(crate) create_event: function!(*mut Event, u32),
    pub(crate) destroy_event: function!(Event),
    pub(crate) record_event: function!(Event, Stream),
    pub(crate) query_event: function!(Event, *mut u32),
    pub(crate) synchronize_event: function!(Event),
    pub(crate) capture_info: function!(Stream, *mut u32, *mut u64),
}

impl Acl {
    /// Looks up the functions, and calls none.
    pub fn bind(symbols: &mut Symbols<'_>) -> Self {
        // SAFETY: each field's type is the signature that CANN's headers give that symbol.
        unsafe {
            Self {
                init: symbols.core("aclInit"),
                version: symbols.optional("aclsysGetCANNVersion"),
                recent_message: symbols.optional("aclGetRecentErrMsg"),
                peek_at_last_error: symbols.optional("aclrtPeekAtLastError"),
                get_last_error: symbols.optional("aclrtGetLastError"),
                set_device: symbols.core("aclrtSetDevice"),
                get_context: symbols.core("aclrtGetCurrentContext"),
                set_context: symbols.core("aclrtSetCurrentContext"),
                exchange_capture_mode: symbols.optional("aclmdlRICaptureThreadExchangeMode"),
                soc_name: symbols.optional("aclrtGetSocName"),
                device_count: symbols.core("aclrtGetDeviceCount"),
                device_fact: symbols.optional("aclrtGetDeviceInfo"),
                pci_id: symbols.optional("aclrtDeviceGetPCIBusId"),
                register: symbols.optional("aclrtHostRegisterV2"),
                old_register: symbols.optional("aclrtHostRegister"),
                unregister: symbols.core("aclrtHostUnregister"),
                device_pointer: symbols.optional("aclrtHostGetDevicePointer"),
                pointer_attributes: symbols.optional("aclrtPointerGetAttributes"),
                alloc_host: symbols.core("aclrtMallocHost"),
                free_host: symbols.core("aclrtFreeHost"),
                alloc_device: symbols.core("aclrtMalloc"),
                free_device: symbols.core("aclrtFree"),
                copy: symbols.core("aclrtMemcpyAsync"),
                create_stream: symbols.core("aclrtCreateStream"),
                destroy_stream: symbols.core("aclrtDestroyStream"),
                query_stream: symbols.core("aclrtStreamQuery"),
                synchronize_stream: symbols.core("aclrtSynchronizeStream"),
                wait_event: symbols.core("aclrtStreamWaitEvent"),
                create_event: symbols.core("aclrtCreateEventExWithFlag"),
                destroy_event: symbols.core("aclrtDestroyEvent"),
                record_event: symbols.core("aclrtRecordEvent"),
                query_event: symbols.core("aclrtQueryEventStatus"),
                synchronize_event: symbols.core("aclrtSynchronizeEvent"),
                capture_info: symbols.optional("aclmdlRICaptureGetInfo"),
            }
        }
    }

    /// Starts the library, refuses a kernel driver that is too old, and names its version.
    pub(crate) fn start(&mut self) -> Result<String> {
        let version = self.driver_version();
        let name = format!(
            "Ascend driver {}",
            version.as_deref().unwrap_or("of unknown version")
        );
        let major = version.and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        if major.is_some_and(|major| major < OLDEST_DRIVER) {
            let message = format!("{name} is too old; {OLDEST_DRIVER} or later is needed");
            return Err(Error::new(ErrorKind::Unavailable, "").with_message(message));
        }
        // SAFETY: null stands for no configuration file.
        match unsafe { call!(self, init(ptr::null())) } {
            // A framework has started it already.
            Err(why) if why.code() == ACL_ERROR_REPEAT_INITIALIZE => {}
            started => started?,
        }
        match self.count()? {
            0 => Err(Error::new(ErrorKind::NoDevice, self.device_count.name())),
            _ => Ok(name),
        }
    }

    fn driver_version(&self) -> Option<String> {
        let mut version = PackageVersion([0; _]);
        // SAFETY: `version` is writable.
        unsafe { call!(self, version(ACL_PKG_NAME_DRIVER, &mut version)) }.ok()?;
        terminated(&version.0)
    }

    pub(crate) fn count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        unsafe { call!(self, device_count(&mut count)) }?;
        Ok(count)
    }

    /// The name of the chip, which is the same for every device.
    pub(crate) fn chip(&self) -> Option<String> {
        text(&self.soc_name)
    }

    /// Creates the device's default context if need be. It is never released.
    pub(crate) fn open(&self, ordinal: u32) -> Result<Context> {
        let previous = self.current()?;
        // SAFETY: it takes only a number.
        unsafe { call!(self, set_device(ordinal as c_int)) }?;
        let opened = self.current();
        self.restore(previous);
        opened?.ok_or_else(|| Error::new(ErrorKind::Unavailable, self.get_context.name()))
    }

    /// Runs `work` in `context` and in relaxed capture mode, and puts both back. So a framework on
    /// this thread sees no change, and a capture on another stays valid.
    pub(crate) fn within<T>(
        &self,
        context: Context,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let previous = self.current()?;
        let switches = previous != Some(context);
        if switches {
            // SAFETY: only the library makes a `Context`, and ours are never released.
            unsafe { call!(self, set_context(context)) }?;
        }
        let mut mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is readable and writable.
        let mut swap = || unsafe { call!(self, exchange_capture_mode(&mut mode)) };
        // A library that cannot relax is still usable whenever nothing is being captured.
        let relaxed = self.exchange_capture_mode.exists() && swap().is_ok();
        let result = work();
        if relaxed {
            warn_if_failed(swap());
        }
        if switches {
            self.restore(previous);
        }
        result
    }

    fn current(&self) -> Result<Option<Context>> {
        let mut context = Context::default();
        // SAFETY: `context` is writable.
        match unsafe { self.get_context.get()?(&mut context) } {
            ACL_ERROR_RT_CONTEXT_NULL => Ok(None),
            status => (self.check(self.get_context.name(), status)).map(|()| Some(context)),
        }
    }

    /// No call takes a thread's context away, so a thread that had none keeps ours.
    fn restore(&self, previous: Option<Context>) {
        if let Some(previous) = previous {
            // SAFETY: the library has just given this context.
            warn_if_failed(unsafe { call!(self, set_context(previous)) });
        }
    }

    /// Turns the status that `call` returned into a result. A failure's text and number are taken
    /// out of the thread's slots, where a framework would mistake them for its own.
    pub(crate) fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let (kind, said) = (numbers::kind(status), text(&self.recent_message));
        if let (Ok(peek), Ok(take)) = (self.peek_at_last_error.get(), self.get_last_error.get()) {
            // SAFETY: each takes only a number.
            unsafe {
                if peek(ACL_RT_THREAD_LEVEL) == status {
                    take(ACL_RT_THREAD_LEVEL);
                }
            }
        }
        let message = said.map(|said| format!("{kind}: {said}"));
        let error = Error::new(kind, call).with_code(status, numbers::name(status));
        Err(error.with_message(message.unwrap_or_default()))
    }
}

/// The work has had its effect by now, so a failure to tidy up must not make it look undone.
fn warn_if_failed(result: Result<()>) {
    if let Err(why) = result {
        log::warn!("cannot restore the thread's state: {why}");
    }
}

fn text(function: &Text) -> Option<String> {
    // SAFETY: it takes no argument, and gives null or a text that lasts until its next call.
    let text = unsafe {
        let text = function.get().ok()?();
        (!text.is_null()).then(|| CStr::from_ptr(text))?
    };
    terminated(text.to_bytes_with_nul())
}

/// The text before the first NUL, on one line, unless there is none.
pub(crate) fn terminated(bytes: &[u8]) -> Option<String> {
    let text = CStr::from_bytes_until_nul(bytes).ok()?.to_string_lossy();
    let words: Vec<_> = text.split_whitespace().collect();
    (!words.is_empty()).then(|| words.join(" "))
}
