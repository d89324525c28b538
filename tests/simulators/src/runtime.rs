//! The exports and statuses that every runtime shaped like CUDA's has under its own prefix.

use std::ffi::CStr;

/// Exports a runtime shaped like CUDA's, with `$prefix` before each name.
///
/// Vendors differ most in how they pin, so the caller gives the lines for `HostRegister` and the
/// pinned allocator, and any others, as [`simulator!`](crate::simulator) takes them.
#[macro_export]
macro_rules! runtime {
    ($profile:ident, $prefix:literal; $($own:tt)*) => {
        use $crate::memory::{self, Kind};
        use $crate::{Out, capture, copy, device, stream};

        $crate::simulator! { $profile, $prefix;
            init DriverGetVersion(out: Out<i32>) => out.set(device::version());
            info GetDeviceCount(out: Out<i32>) => out.set(device::count());
            info DeviceGetPCIBusId(out: Out<u8>, room: i32, dev: i32) =>
                out.set_text(room.max(0) as usize, &device::pci_id(dev)?);
            info MemGetInfo(free: Out<usize>, total: Out<usize>) => memory::info(free, total);
            context GetDevice(out: Out<i32>) => out.set(device::get());
            context SetDevice(dev: i32) => device::set(dev);

            $($own)*
            unregister HostUnregister(address: usize) => memory::unregister(address);
            device_pointer HostGetDevicePointer(out: Out<usize>, address: usize, flags: u32) =>
                out.set(memory::device_pointer(address, flags)?);
            host_free FreeHost(address: usize) => memory::free(address, &[Kind::Host]);
            device_alloc Malloc(out: Out<usize>, len: usize) =>
                out.set(memory::allocate(Kind::Device, len, 0)?);
            device_free Free(address: usize) => memory::free(address, &[Kind::Device]);
            copy MemcpyAsync(to: usize, from: usize, len: usize, kind: u32, on: usize) =>
                copy::of_kind(to, from, len, kind, on);

            stream_create StreamCreateWithFlags(out: Out<usize>, flags: u32) =>
                out.set(stream::create(flags)?);
            stream_destroy StreamDestroy(handle: usize) => stream::destroy(handle);
            stream_query StreamQuery(handle: usize) => stream::query(handle);
            stream_sync StreamSynchronize(handle: usize) => stream::synchronize(handle);
            stream_wait StreamWaitEvent(handle: usize, event: usize, flags: u32) =>
                stream::wait_event(handle, event, flags);
            event_create EventCreateWithFlags(out: Out<usize>, flags: u32) =>
                out.set(stream::create_event(flags)?);
            event_destroy EventDestroy(event: usize) => stream::destroy_event(event);
            event_record EventRecord(event: usize, on: usize) => stream::record_event(event, on);
            event_query EventQuery(event: usize) => stream::query_event(event);
            event_sync EventSynchronize(event: usize) => stream::synchronize_event(event);
            event_elapsed EventElapsedTime(out: Out<f32>, start: usize, end: usize) =>
                out.set(stream::elapsed(start, end)?);
            capture StreamIsCapturing(handle: usize, out: Out<u32>) =>
                out.set(capture::status(handle)?);
            capture ThreadExchangeStreamCaptureMode(mode: Out<u32>) => capture::exchange_mode(mode);
        }

        #[unsafe(export_name = concat!($prefix, "GetErrorName"))]
        extern "C" fn error_name(code: i32) -> *const ::std::ffi::c_char {
            $profile.name_or(code, c"unrecognized error code")
        }

        #[unsafe(export_name = concat!($prefix, "GetErrorString"))]
        extern "C" fn error_string(code: i32) -> *const ::std::ffi::c_char {
            error_name(code)
        }

        #[unsafe(export_name = concat!($prefix, "GetLastError"))]
        extern "C" fn take_last_error() -> i32 {
            $crate::call::take_last_error()
        }

        #[unsafe(export_name = concat!($prefix, "PeekAtLastError"))]
        extern "C" fn peek_at_last_error() -> i32 {
            $crate::call::peek_last_error()
        }
    };
}

/// The [`Profile`](crate::Profile) of a runtime that has CUDA's statuses, under `$prefix`.
///
/// `$unloading` is the vendor's name for the status of a runtime that is shutting down.
#[macro_export]
macro_rules! runtime_profile {
    ($name:literal, $prefix:literal, $version:expr, $unloading:literal) => {
        $crate::runtime_profile! { @ $name, $prefix, $version;
            InvalidValue 1 "InvalidValue"
            OutOfMemory 2 "MemoryAllocation"
            NotInitialized 3 "InitializationError"
            Deinitialized 4 $unloading
            InsufficientDriver 35 "InsufficientDriver"
            NoDevice 100 "NoDevice"
            InvalidDevice 101 "InvalidDevice"
            InvalidHandle 400 "InvalidResourceHandle"
            NotReady 600 "NotReady"
            IllegalAddress 700 "IllegalAddress"
            AlreadyRegistered 712 "HostMemoryAlreadyRegistered"
            NotRegistered 713 "HostMemoryNotRegistered"
            NotPermitted 800 "NotPermitted"
            NotSupported 801 "NotSupported"
            CaptureUnsupported 900 "StreamCaptureUnsupported"
            CaptureInvalidated 901 "StreamCaptureInvalidated"
            CaptureIsolation 905 "StreamCaptureIsolation"
            CapturedEvent 907 "CapturedEvent"
            Unknown 999 "Unknown"
        }
    };
    (@ $name:literal, $prefix:literal, $version:expr; $($status:ident $code:literal $text:literal)*) => {
        $crate::Profile {
            family: $crate::Family::Runtime,
            name: $name,
            version: $version,
            success: $crate::runtime::terminated(concat!($prefix, "Success\0")),
            statuses: &[$((
                $crate::Status::$status,
                $code,
                $crate::runtime::terminated(concat!($prefix, "Error", $text, "\0")),
            )),*],
        }
    };
}

/// `text`, which ends with a zero byte, as a C string.
pub const fn terminated(text: &str) -> &CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the text must end with its only zero byte"),
    }
}
