//! What happens on the way into and out of every exported function.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::profile::{profile, require};
use crate::{Family, Result, Status, capture, device, faults, lifecycle, state};

/// Exports a vendor's functions. Each line is `operation symbol(parameters) => result;`.
/// A prefix after the profile goes before every symbol.
#[macro_export]
macro_rules! simulator {
    ($profile:ident; $($lines:tt)*) => {
        $crate::simulator! { $profile, ""; $($lines)* }
    };
    ($profile:ident, $prefix:literal; $($operation:ident $name:ident($($arg:ident: $type:ty),*) => $body:expr;)*) => {
        #[allow(non_upper_case_globals)]
        mod calls {
            use $crate::call::Call;
            $(pub static $name: Call =
                Call::new(concat!($prefix, stringify!($name)), stringify!($operation));)*
            pub static ALL: &[&Call] = &[$(&$name),*];
        }

        $(
            #[unsafe(export_name = concat!($prefix, stringify!($name)))]
            #[allow(non_snake_case)]
            unsafe extern "C" fn $name($($arg: $type),*) -> i32 {
                calls::$name.run(|| $body)
            }
        )*

        #[used]
        #[unsafe(link_section = ".init_array")]
        static CONSTRUCTOR: extern "C" fn() = {
            extern "C" fn install() {
                $crate::install(&$profile, calls::ALL);
            }
            install
        };
    };
}

/// Operations that work before a device is usable, and after it is lost.
const NEED_NO_DEVICE: [&str; 4] = ["init", "info", "context", "capture"];

/// Operations that a capture bans unless the calling thread's mode is relaxed.
const UNSAFE_IN_CAPTURE: [&str; 11] = [
    "register",
    "unregister",
    "host_alloc",
    "host_free",
    "device_alloc",
    "device_free",
    "managed_alloc",
    "stream_query",
    "stream_sync",
    "event_query",
    "event_sync",
];

thread_local! {
    static LAST_ERROR: Cell<i32> = const { Cell::new(0) };
}

/// One exported function.
#[derive(Debug)]
pub struct Call {
    pub(crate) symbol: &'static str,
    operation: &'static str,
    pub(crate) count: AtomicUsize,
}

impl Call {
    /// A function that has not been called yet.
    pub const fn new(symbol: &'static str, operation: &'static str) -> Self {
        let count = AtomicUsize::new(0);
        Self {
            symbol,
            operation,
            count,
        }
    }

    pub(crate) fn matches(&self, pattern: &str) -> bool {
        [self.symbol, self.operation, "*"].contains(&pattern)
    }

    /// Runs `body` unless a rule or an injected fault stops it, and gives the vendor's status.
    pub fn run(&self, body: impl FnOnce() -> Result) -> i32 {
        if let Err(status) = lifecycle::check(self.symbol) {
            return profile().code(Err(status));
        }
        self.count.fetch_add(1, Ordering::Relaxed);
        finish(self.admit().and_then(|()| body()))
    }

    fn admit(&self) -> Result {
        faults::apply(self)?;
        let mut state = state::lock();
        if self.operation != "init" && !state.initialized {
            // The runtime APIs start themselves.
            require(!device::has_contexts(), Status::NotInitialized)?;
            device::start(&mut state)?;
        }
        if !NEED_NO_DEVICE.contains(&self.operation) {
            require(!state.lost, Status::IllegalAddress)?;
        }
        if UNSAFE_IN_CAPTURE.contains(&self.operation) {
            capture::check_unsafe_call(&mut state)?;
        }
        Ok(())
    }
}

/// Numbers a result, and leaves it in the thread's last-error slot as the vendor would.
pub(crate) fn finish(result: Result) -> i32 {
    let code = profile().code(result);
    let recorded = match profile().family {
        Family::Cuda | Family::LevelZero => false,
        // Asking for a context that the thread lacks is not recorded.
        Family::Ascend => code != 0 && result != Err(Status::InvalidContext),
        Family::Hip if device::version() < 70_000_000 => true,
        Family::Hip => code != 0 && result != Err(Status::NotReady),
        Family::Supa | Family::SupaLegacy | Family::Runtime => code != 0,
    };
    if recorded {
        LAST_ERROR.set(code);
    }
    code
}

/// The thread's last error, which stays.
pub fn peek_last_error() -> i32 {
    LAST_ERROR.get()
}

/// The thread's last error, which is cleared.
pub fn take_last_error() -> i32 {
    LAST_ERROR.replace(0)
}

/// Where a C caller wants a result. Only an exported function's parameter can be one.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Stores `value`. A null pointer is an invalid value.
    pub fn set(self, value: T) -> Result {
        self.set_at(0, value)
    }

    fn set_at(&self, index: usize, value: T) -> Result {
        require(!self.0.is_null(), Status::InvalidValue)?;
        // SAFETY: the C caller promised room for as many results as it asked for.
        unsafe { self.0.add(index).write_unaligned(value) };
        Ok(())
    }

    /// The same place, for a result whose type depends on another argument.
    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    /// Stores as much of `text` as fits in `room` bytes with its NUL.
    pub fn set_text(self, room: usize, text: &str) -> Result {
        let room = room.checked_sub(1).ok_or(Status::InvalidValue)?;
        let mut bytes = text.bytes().take(room).chain([0]).enumerate();
        bytes.try_for_each(|(index, byte)| self.set_at(index, byte))
    }
}

impl<T: Copy> Out<T> {
    /// What the caller left there, for an argument that goes both ways.
    pub fn get(self) -> Result<T> {
        In(self.0).at(0)
    }
}

/// An array that a C caller passed. Only an exported function's parameter can be one.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    /// The element at `index`, which is below the count that the caller gave.
    pub fn at(self, index: usize) -> Result<T> {
        require(!self.0.is_null(), Status::InvalidValue)?;
        // SAFETY: the C caller promised that many elements.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }
}

impl In<u8> {
    /// The text up to its NUL.
    pub fn text(self) -> String {
        let bytes = (0..).map_while(|index| self.at(index).ok().filter(|&byte| byte != 0));
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
    }
}
