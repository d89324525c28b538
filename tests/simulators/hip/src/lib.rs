//! A stand-in for AMD's `libamdhip64.so.6`. The `version` setting makes it behave as ROCm 5 or 7.

use std::ffi::c_char;

use simulator_core::memory::{self, Kind};
use simulator_core::{Attribute, Family, Out, Profile, Result, Status};
use simulator_core::{call, capture, copy, device, managed, simulator, stream};

static HIP: Profile = Profile {
    family: Family::Hip,
    name: "rocm",
    version: 60_342_134,
    success: c"hipSuccess",
    statuses: &[
        (Status::InvalidValue, 1, c"hipErrorInvalidValue"),
        (Status::OutOfMemory, 2, c"hipErrorOutOfMemory"),
        (Status::NotInitialized, 3, c"hipErrorNotInitialized"),
        (Status::Deinitialized, 4, c"hipErrorDeinitialized"),
        (
            Status::InsufficientDriver,
            35,
            c"hipErrorInsufficientDriver",
        ),
        (Status::NoDevice, 100, c"hipErrorNoDevice"),
        (Status::InvalidDevice, 101, c"hipErrorInvalidDevice"),
        (Status::InvalidContext, 201, c"hipErrorInvalidContext"),
        (Status::InvalidHandle, 400, c"hipErrorInvalidHandle"),
        (Status::NotReady, 600, c"hipErrorNotReady"),
        (Status::IllegalAddress, 700, c"hipErrorIllegalAddress"),
        (
            Status::AlreadyRegistered,
            712,
            c"hipErrorHostMemoryAlreadyRegistered",
        ),
        (
            Status::NotRegistered,
            713,
            c"hipErrorHostMemoryNotRegistered",
        ),
        (Status::NotSupported, 801, c"hipErrorNotSupported"),
        (
            Status::CaptureUnsupported,
            900,
            c"hipErrorStreamCaptureUnsupported",
        ),
        (
            Status::CaptureInvalidated,
            901,
            c"hipErrorStreamCaptureInvalidated",
        ),
        (
            Status::CaptureIsolation,
            905,
            c"hipErrorStreamCaptureIsolation",
        ),
        (
            Status::CaptureImplicit,
            906,
            c"hipErrorStreamCaptureImplicit",
        ),
        (Status::CapturedEvent, 907, c"hipErrorCapturedEvent"),
        (Status::Unknown, 999, c"hipErrorUnknown"),
    ],
};

simulator! { HIP;
    init hipInit(flags: u32) => device::init(flags);
    init hipDriverGetVersion(out: Out<i32>) => out.set(device::version());
    init hipRuntimeGetVersion(out: Out<i32>) => out.set(device::version());
    info hipGetDeviceCount(out: Out<i32>) => out.set(device::count());
    info hipDeviceGetName(out: Out<u8>, room: i32, dev: i32) =>
        out.set_text(room.max(0) as usize, &device::name(dev)?);
    info hipDeviceGetPCIBusId(out: Out<u8>, room: i32, dev: i32) =>
        out.set_text(room.max(0) as usize, &device::pci_id(dev)?.to_lowercase());
    info hipDeviceTotalMem(out: Out<usize>, dev: i32) => out.set(device::total_memory(dev)?);
    info hipDeviceGetAttribute(out: Out<i32>, which: u32, dev: i32) =>
        out.set(attribute(which, dev)?);
    info hipMemGetInfo(free: Out<usize>, total: Out<usize>) => memory::info(free, total);
    context hipGetDevice(out: Out<i32>) => out.set(device::get());
    context hipSetDevice(dev: i32) => device::set(dev);

    register hipHostRegister(address: usize, len: usize, flags: u32) =>
        memory::register(address, len, flags);
    unregister hipHostUnregister(address: usize) => memory::unregister(address);
    device_pointer hipHostGetDevicePointer(out: Out<usize>, address: usize, flags: u32) =>
        out.set(memory::device_pointer(address, flags)?);
    pointer_info hipPointerGetAttributes(out: Out<PointerFacts>, address: usize) =>
        out.set(pointer_facts(address)?);

    host_alloc hipHostMalloc(out: Out<usize>, len: usize, flags: u32) =>
        out.set(memory::allocate(Kind::Host, len, flags)?);
    host_free hipHostFree(address: usize) => memory::free(address, &[Kind::Host]);
    device_alloc hipMalloc(out: Out<usize>, len: usize) =>
        out.set(memory::allocate(Kind::Device, len, 0)?);
    device_free hipFree(address: usize) => memory::free(address, &[Kind::Device, Kind::Managed]);
    managed_alloc hipMallocManaged(out: Out<usize>, len: usize, flags: u32) =>
        out.set(memory::allocate(Kind::Managed, len, flags)?);
    advise hipMemAdvise(address: usize, len: usize, advice: u32, dev: i32) =>
        managed::advise(address, len, advice, dev);
    prefetch hipMemPrefetchAsync(address: usize, len: usize, dev: i32, on: usize) =>
        managed::prefetch(address, len, dev, on);
    copy hipMemcpyAsync(to: usize, from: usize, len: usize, kind: u32, on: usize) =>
        copy::of_kind(to, from, len, kind, on);

    stream_create hipStreamCreateWithFlags(out: Out<usize>, flags: u32) =>
        out.set(stream::create(flags)?);
    stream_destroy hipStreamDestroy(handle: usize) => stream::destroy(handle);
    stream_query hipStreamQuery(handle: usize) => stream::query(handle);
    stream_sync hipStreamSynchronize(handle: usize) => stream::synchronize(handle);
    stream_sync hipDeviceSynchronize() => stream::synchronize_device();
    stream_wait hipStreamWaitEvent(handle: usize, event: usize, flags: u32) =>
        stream::wait_event(handle, event, flags);
    event_create hipEventCreateWithFlags(out: Out<usize>, flags: u32) =>
        out.set(stream::create_event(flags)?);
    event_destroy hipEventDestroy(event: usize) => stream::destroy_event(event);
    event_record hipEventRecord(event: usize, on: usize) => stream::record_event(event, on);
    event_query hipEventQuery(event: usize) => stream::query_event(event);
    event_sync hipEventSynchronize(event: usize) => stream::synchronize_event(event);
    event_query hipEventElapsedTime(out: Out<f32>, start: usize, end: usize) =>
        out.set(stream::elapsed(start, end)?);
    capture hipStreamIsCapturing(handle: usize, out: Out<u32>) => out.set(capture::status(handle)?);
    capture hipStreamBeginCapture(handle: usize, mode: u32) => capture::begin_in_mode(handle, mode);
    capture hipStreamEndCapture(handle: usize, graph: Out<usize>) => graph.set(capture::end(handle)?);
    capture hipThreadExchangeStreamCaptureMode(mode: Out<u32>) => capture::exchange_mode(mode);
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(code: i32) -> *const c_char {
    HIP.name_or(code, c"hipErrorUnknown")
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(code: i32) -> *const c_char {
    hipGetErrorName(code)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> i32 {
    call::take_last_error()
}

#[unsafe(no_mangle)]
extern "C" fn hipPeekAtLastError() -> i32 {
    call::peek_last_error()
}

fn is_rocm_5() -> bool {
    device::version() < 60_000_000
}

fn attribute(which: u32, dev: i32) -> Result<i32> {
    let attribute = match which {
        3 => Attribute::MapHost,
        4 => Attribute::SameAddress,
        9 => Attribute::ConcurrentManaged,
        24 => Attribute::Managed,
        65 | 66 => Attribute::HostPageTables,
        90 if !is_rocm_5() => Attribute::Register,
        0..90 => return device::checked(dev).map(|_| i32::from(which == 85)),
        _ => return Err(Status::InvalidValue),
    };
    device::attribute(dev, attribute)
}

#[derive(Default)]
#[repr(C)]
struct PointerFacts {
    memory_type: u32,
    device: i32,
    device_address: usize,
    host_address: usize,
    managed: i32,
    flags: u32,
}

fn pointer_facts(address: usize) -> Result<PointerFacts> {
    let Some((region, offset)) = memory::lookup(address) else {
        return if is_rocm_5() {
            Err(Status::InvalidValue)
        } else {
            Ok(PointerFacts::default())
        };
    };
    let (in_5, since_6) = match region.kind {
        Kind::Registered | Kind::Host => (0, 1),
        Kind::Device => (1, 2),
        // ROCm 5 calls managed memory host memory, and sets the flag.
        Kind::Managed => (0, 3),
    };
    Ok(PointerFacts {
        memory_type: if is_rocm_5() { in_5 } else { since_6 },
        device: region.device as i32,
        device_address: region.device_address + offset,
        host_address: if region.kind == Kind::Device {
            0
        } else {
            region.host + offset
        },
        managed: (region.kind == Kind::Managed).into(),
        flags: region.flags,
    })
}
