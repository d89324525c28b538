//! The OpenCL functions and constants that the driver uses, and its statuses as errors.

use std::ffi::c_void;

use accelerator_api::library::Library;
use accelerator_api::{Error, ErrorKind, Result};

/// Any OpenCL object. Each is a pointer, and the runtime lets any thread use it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Object(pub usize);

impl Object {
    pub const NULL: Self = Self(0);

    pub fn from_handle(handle: u64) -> Self {
        Self(handle as usize)
    }

    pub fn handle(self) -> u64 {
        self.0 as u64
    }
}

pub const DEVICE_TYPE_ALL: u64 = 0xffff_ffff;
pub const PLATFORM_VERSION: u32 = 0x0901;
pub const DEVICE_TYPE_CPU: u64 = 1 << 1;
pub const DEVICE_TYPE: u32 = 0x1000;
pub const DEVICE_MAX_MEM_ALLOC_SIZE: u32 = 0x1010;
pub const DEVICE_GLOBAL_MEM_SIZE: u32 = 0x101f;
pub const DEVICE_NAME: u32 = 0x102b;
pub const CONTEXT_PLATFORM: usize = 0x1084;
pub const EVENT_COMMAND_EXECUTION_STATUS: u32 = 0x11d3;
pub const COMPLETE: i32 = 0;
pub const MEM_READ_WRITE: u64 = 1;
pub const MEM_USE_HOST_PTR: u64 = 1 << 3;
pub const MEM_ALLOC_HOST_PTR: u64 = 1 << 4;
pub const MAP_READ_WRITE: u64 = 1 | 2;
pub const NON_BLOCKING: u32 = 0;
pub const BLOCKING: u32 = 1;

/// The shape of every `clGet…Info`.
pub type GetInfo = unsafe extern "C" fn(Object, u32, usize, *mut c_void, *mut usize) -> i32;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        /// The ICD loader's functions.
        #[derive(Debug)]
        #[expect(non_snake_case, reason = "the names are OpenCL's own")]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            pub fn load() -> Result<Self> {
                let file = std::env::var_os("HOSTPIN_OPENCL_LIBRARY").filter(|it| !it.is_empty());
                let file = file.unwrap_or("libOpenCL.so.1".into());
                // SAFETY: the file is the system's OpenCL, or the one that the user named.
                let library = unsafe { Library::open(&file) }?;
                let missing = |name| {
                    let why = format!("{} is not OpenCL 1.2: it lacks {name}", file.display());
                    Error::new(ErrorKind::Unavailable, "dlsym").with_message(why)
                };
                Ok(Self {
                    // SAFETY: the signatures are those of `CL/cl.h`.
                    $($name: unsafe { library.symbol(stringify!($name)) }
                        .ok_or_else(|| missing(stringify!($name)))?,)*
                })
            }
        }
    };
}

functions! {
    clGetPlatformIDs(u32, *mut Object, *mut u32) -> i32;
    clGetPlatformInfo(Object, u32, usize, *mut c_void, *mut usize) -> i32;
    clGetDeviceIDs(Object, u64, u32, *mut Object, *mut u32) -> i32;
    clGetDeviceInfo(Object, u32, usize, *mut c_void, *mut usize) -> i32;
    clCreateContext(*const usize, u32, *const Object, *const c_void, *mut c_void, *mut i32) -> Object;
    clReleaseContext(Object) -> i32;
    clCreateCommandQueue(Object, Object, u64, *mut i32) -> Object;
    clReleaseCommandQueue(Object) -> i32;
    clFlush(Object) -> i32;
    clFinish(Object) -> i32;
    clCreateBuffer(Object, u64, usize, *mut c_void, *mut i32) -> Object;
    clReleaseMemObject(Object) -> i32;
    clEnqueueMapBuffer(Object, Object, u32, u64, usize, usize, u32, *const Object, *mut Object, *mut i32) -> *mut c_void;
    clEnqueueUnmapMemObject(Object, Object, *mut c_void, u32, *const Object, *mut Object) -> i32;
    clEnqueueWriteBuffer(Object, Object, u32, usize, usize, *const c_void, u32, *const Object, *mut Object) -> i32;
    clEnqueueReadBuffer(Object, Object, u32, usize, usize, *mut c_void, u32, *const Object, *mut Object) -> i32;
    clEnqueueMarkerWithWaitList(Object, u32, *const Object, *mut Object) -> i32;
    clEnqueueBarrierWithWaitList(Object, u32, *const Object, *mut Object) -> i32;
    clGetEventInfo(Object, u32, usize, *mut c_void, *mut usize) -> i32;
    clWaitForEvents(u32, *const Object) -> i32;
    clReleaseEvent(Object) -> i32;
}

/// Calls a function that returns a status. With `new`, one that writes it through a last argument.
macro_rules! call {
    ($api:expr, new $name:ident($($argument:expr),*)) => {{
        let mut status = 0;
        let made = ($api.$name)($($argument,)* &mut status);
        $crate::api::check(stringify!($name), status).map(|()| made)
    }};
    ($api:expr, $name:ident($($argument:expr),*)) => {
        $crate::api::check(stringify!($name), ($api.$name)($($argument),*))
    };
}
pub(crate) use call;

pub fn check(call: &str, status: i32) -> Result<()> {
    let (kind, name) = match status {
        0 => return Ok(()),
        -1 => (ErrorKind::NoDevice, "CL_DEVICE_NOT_FOUND"),
        -2 => (ErrorKind::Unavailable, "CL_DEVICE_NOT_AVAILABLE"),
        -4 => (ErrorKind::OutOfMemory, "CL_MEM_OBJECT_ALLOCATION_FAILURE"),
        -5 => (ErrorKind::OutOfMemory, "CL_OUT_OF_RESOURCES"),
        -6 => (ErrorKind::OutOfMemory, "CL_OUT_OF_HOST_MEMORY"),
        -12 => (ErrorKind::Other, "CL_MAP_FAILURE"),
        -14 => (
            ErrorKind::Other,
            "CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST",
        ),
        -30 => (ErrorKind::InvalidValue, "CL_INVALID_VALUE"),
        -37 => (ErrorKind::InvalidValue, "CL_INVALID_HOST_PTR"),
        // A length of 0 never gets here, so the buffer is larger than the device allows.
        -61 => (ErrorKind::OutOfMemory, "CL_INVALID_BUFFER_SIZE"),
        // The ICD loader is installed, and no runtime is.
        -1001 => (ErrorKind::Absent, "CL_PLATFORM_NOT_FOUND_KHR"),
        _ => (ErrorKind::Other, ""),
    };
    Err(Error::new(kind, call).with_code(status, name))
}

/// The bytes of one fact about `object`.
///
/// # Safety
///
/// `object` is live, and of the kind that `get` describes.
pub unsafe fn info(get: GetInfo, call: &str, object: Object, key: u32) -> Result<Vec<u8>> {
    let (null, mut len) = (std::ptr::null_mut::<c_void>(), 0);
    // SAFETY: the first call only asks for the length, and the second gets that much room.
    unsafe {
        check(call, get(object, key, 0, null, &mut len))?;
        let mut bytes = vec![0_u8; len];
        check(
            call,
            get(object, key, len, bytes.as_mut_ptr().cast(), null.cast()),
        )?;
        Ok(bytes)
    }
}

/// Every object that a `clGet…IDs` lists, which `get` calls with a capacity, a list and a count.
pub fn list(get: impl Fn(u32, *mut Object, *mut u32) -> Result<()>) -> Result<Vec<Object>> {
    let mut count = 0;
    get(0, std::ptr::null_mut(), &mut count)?;
    let mut objects = vec![Object::NULL; count as usize];
    if count > 0 {
        get(count, objects.as_mut_ptr(), std::ptr::null_mut())?;
    }
    Ok(objects)
}
