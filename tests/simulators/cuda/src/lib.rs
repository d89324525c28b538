//! A stand-in for NVIDIA's `libcuda.so.1`, with what hostpin and cudarc's safe layer call.

mod lookup;

use std::ffi::c_char;

use simulator_core::copy::{self, Direction};
use simulator_core::memory::{self, Kind};
use simulator_core::{Attribute, Family, In, Out, Profile, Result, Status};
use simulator_core::{capture, device, managed, simulator, stream};

static CUDA: Profile = Profile {
    family: Family::Cuda,
    name: "cuda",
    version: 13020,
    success: c"CUDA_SUCCESS",
    statuses: &[
        (Status::InvalidValue, 1, c"CUDA_ERROR_INVALID_VALUE"),
        (Status::OutOfMemory, 2, c"CUDA_ERROR_OUT_OF_MEMORY"),
        (Status::NotInitialized, 3, c"CUDA_ERROR_NOT_INITIALIZED"),
        (Status::Deinitialized, 4, c"CUDA_ERROR_DEINITIALIZED"),
        (Status::NoDevice, 100, c"CUDA_ERROR_NO_DEVICE"),
        (Status::InvalidDevice, 101, c"CUDA_ERROR_INVALID_DEVICE"),
        (Status::InvalidContext, 201, c"CUDA_ERROR_INVALID_CONTEXT"),
        (Status::InvalidHandle, 400, c"CUDA_ERROR_INVALID_HANDLE"),
        (Status::NotReady, 600, c"CUDA_ERROR_NOT_READY"),
        (Status::IllegalAddress, 700, c"CUDA_ERROR_ILLEGAL_ADDRESS"),
        (
            Status::AlreadyRegistered,
            712,
            c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
        ),
        (
            Status::NotRegistered,
            713,
            c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
        ),
        (Status::NotPermitted, 800, c"CUDA_ERROR_NOT_PERMITTED"),
        (Status::NotSupported, 801, c"CUDA_ERROR_NOT_SUPPORTED"),
        (
            Status::InsufficientDriver,
            803,
            c"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        ),
        (
            Status::CaptureUnsupported,
            900,
            c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        ),
        (
            Status::CaptureInvalidated,
            901,
            c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
        ),
        (
            Status::CaptureIsolation,
            905,
            c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION",
        ),
        (
            Status::CaptureImplicit,
            906,
            c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
        ),
        (Status::CapturedEvent, 907, c"CUDA_ERROR_CAPTURED_EVENT"),
        (Status::Unknown, 999, c"CUDA_ERROR_UNKNOWN"),
    ],
};

simulator! { CUDA;
    init cuInit(flags: u32) => device::init(flags);
    init cuDriverGetVersion(out: Out<i32>) => out.set(device::version());
    info cuDeviceGetCount(out: Out<i32>) => out.set(device::count());
    info cuDeviceGet(out: Out<i32>, ordinal: i32) => out.set(device::checked(ordinal)? as i32);
    info cuDeviceGetName(out: Out<u8>, room: i32, dev: i32) =>
        out.set_text(room.max(0) as usize, &device::name(dev)?);
    info cuDeviceGetPCIBusId(out: Out<u8>, room: i32, dev: i32) =>
        out.set_text(room.max(0) as usize, &device::pci_id(dev)?);
    info cuDeviceTotalMem_v2(out: Out<usize>, dev: i32) => out.set(device::total_memory(dev)?);
    info cuDeviceGetAttribute(out: Out<i32>, which: u32, dev: i32) =>
        out.set(attribute(which, dev)?);
    info cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) => memory::info(free, total);

    context cuDevicePrimaryCtxRetain(out: Out<usize>, dev: i32) =>
        out.set(device::retain_context(dev)?);
    context cuDevicePrimaryCtxRelease_v2(dev: i32) => device::checked(dev).map(drop);
    context cuDevicePrimaryCtxGetState(dev: i32, flags: Out<u32>, active: Out<i32>) =>
        flags.set(0).and(active.set(device::has_context(dev)?.into()));
    context cuCtxGetCurrent(out: Out<usize>) => out.set(device::context());
    context cuCtxSetCurrent(context: usize) => device::set_context(context);
    context cuCtxPushCurrent_v2(context: usize) => device::push_context(context);
    context cuCtxPopCurrent_v2(out: Out<usize>) =>
        device::pop_context().map(|popped| out.set(popped).unwrap_or(()));
    context cuCtxGetDevice(out: Out<i32>) =>
        out.set(device::current().ok_or(Status::InvalidContext)? as i32);

    register cuMemHostRegister_v2(address: usize, len: usize, flags: u32) =>
        memory::register(address, len, flags);
    unregister cuMemHostUnregister(address: usize) => memory::unregister(address);
    device_pointer cuMemHostGetDevicePointer_v2(out: Out<usize>, address: usize, flags: u32) =>
        out.set(memory::device_pointer(address, flags)?);
    pointer_info cuPointerGetAttribute(out: Out<u8>, which: u32, address: usize) =>
        memory::lookup(address).ok_or(Status::InvalidValue)
            .and_then(|_| pointer_attribute(out, which, address));
    pointer_info cuPointerGetAttributes(count: u32, which: In<u32>, out: In<Out<u8>>, address: usize) =>
        (0..count as usize).try_for_each(|i| pointer_attribute(out.at(i)?, which.at(i)?, address));

    host_alloc cuMemHostAlloc(out: Out<usize>, len: usize, flags: u32) =>
        out.set(memory::allocate(Kind::Host, len, flags)?);
    host_free cuMemFreeHost(address: usize) => memory::free(address, &[Kind::Host]);
    device_alloc cuMemAlloc_v2(out: Out<usize>, len: usize) =>
        out.set(memory::allocate(Kind::Device, len, 0)?);
    device_free cuMemFree_v2(address: usize) =>
        memory::free(address, &[Kind::Device, Kind::Managed]);
    managed_alloc cuMemAllocManaged(out: Out<usize>, len: usize, flags: u32) =>
        out.set(memory::allocate(Kind::Managed, len, flags)?);
    advise cuMemAdvise(address: usize, len: usize, advice: u32, dev: i32) =>
        managed::advise(address, len, advice, dev);
    prefetch cuMemPrefetchAsync(address: usize, len: usize, dev: i32, on: usize) =>
        managed::prefetch(address, len, dev, on);

    copy cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, on: usize) =>
        copy::one(to, from, len, Direction::Upload, on);
    copy cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, on: usize) =>
        copy::one(to, from, len, Direction::Download, on);
    copy cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, on: usize) =>
        copy::one(to, from, len, Direction::OnDevice, on);
    copy cuMemcpyHtoD_v2(to: usize, from: usize, len: usize) =>
        copy::blocking(to, from, len, Direction::Upload);
    copy cuMemcpyDtoH_v2(to: usize, from: usize, len: usize) =>
        copy::blocking(to, from, len, Direction::Download);
    copy_batch cuMemcpyBatchAsync(
        to: In<usize>, from: In<usize>, lens: In<usize>, count: usize, attributes: In<[u32; 6]>,
        starts: In<usize>, groups: usize, failed: Out<usize>, on: usize
    ) => failed.set(usize::MAX).and_then(|()| {
        check_groups(attributes, starts, groups, count)?;
        batch([to, from, lens], count, on)
    });
    copy_batch cuMemcpyBatchAsync_v2(
        to: In<usize>, from: In<usize>, lens: In<usize>, count: usize, attributes: In<[u32; 6]>,
        starts: In<usize>, groups: usize, on: usize
    ) => check_groups(attributes, starts, groups, count)
        .and_then(|()| batch([to, from, lens], count, on));
    fill cuMemsetD8Async(address: usize, byte: u8, len: usize, on: usize) =>
        copy::fill(address, byte, len, on);
    fill cuMemsetD8_v2(address: usize, byte: u8, len: usize) => copy::fill(address, byte, len, 0);

    stream_create cuStreamCreate(out: Out<usize>, flags: u32) => out.set(stream::create(flags)?);
    stream_destroy cuStreamDestroy_v2(handle: usize) => stream::destroy(handle);
    stream_query cuStreamQuery(handle: usize) => stream::query(handle);
    stream_sync cuStreamSynchronize(handle: usize) => stream::synchronize(handle);
    stream_sync cuCtxSynchronize() => stream::synchronize_device();
    stream_wait cuStreamWaitEvent(handle: usize, event: usize, flags: u32) =>
        stream::wait_event(handle, event, flags);
    event_create cuEventCreate(out: Out<usize>, flags: u32) =>
        out.set(stream::create_event(flags)?);
    event_destroy cuEventDestroy_v2(event: usize) => stream::destroy_event(event);
    event_record cuEventRecord(event: usize, on: usize) => stream::record_event(event, on);
    event_query cuEventQuery(event: usize) => stream::query_event(event);
    event_sync cuEventSynchronize(event: usize) => stream::synchronize_event(event);
    event_elapsed cuEventElapsedTime(out: Out<f32>, start: usize, end: usize) =>
        out.set(stream::elapsed(start, end)?);
    event_elapsed cuEventElapsedTime_v2(out: Out<f32>, start: usize, end: usize) =>
        out.set(stream::elapsed(start, end)?);
    capture cuStreamIsCapturing(handle: usize, out: Out<u32>) => out.set(capture::status(handle)?);
    capture cuStreamBeginCapture_v2(handle: usize, mode: u32) => capture::begin_in_mode(handle, mode);
    capture cuStreamEndCapture(handle: usize, graph: Out<usize>) => graph.set(capture::end(handle)?);
    capture cuThreadExchangeStreamCaptureMode(mode: Out<u32>) => capture::exchange_mode(mode);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorName(code: i32, out: Out<*const c_char>) -> i32 {
    let name = CUDA.name_of(code);
    let stored = out.set(name.map_or(std::ptr::null(), |name| name.as_ptr()));
    i32::from(name.is_none() || stored.is_err())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetErrorString(code: i32, out: Out<*const c_char>) -> i32 {
    // SAFETY: the arguments are our caller's.
    unsafe { cuGetErrorName(code, out) }
}

fn attribute(which: u32, dev: i32) -> Result<i32> {
    let attribute = match which {
        19 => Attribute::MapHost,
        83 => Attribute::Managed,
        88 | 100 => Attribute::HostPageTables,
        89 => Attribute::ConcurrentManaged,
        91 => Attribute::SameAddress,
        99 => Attribute::Register,
        113 => Attribute::ReadOnlyRegister,
        // Unified addressing, and nothing else: no memory pools, for one.
        1..=160 => return device::checked(dev).map(|_| i32::from(which == 41)),
        _ => return Err(Status::InvalidValue),
    };
    device::attribute(dev, attribute)
}

/// Stores one fact about an address. An unknown address gives zeros.
fn pointer_attribute(out: Out<u8>, which: u32, address: usize) -> Result {
    let found = memory::lookup(address);
    let fact = |of: fn(memory::Region, usize) -> usize| found.map_or(0, |(r, at)| of(r, at));
    match which {
        2 => out.cast().set(fact(|r, _| match r.kind {
            Kind::Registered | Kind::Host => 1,
            Kind::Device | Kind::Managed => 2,
        }) as u32),
        3 => out.cast().set(fact(|r, at| r.device_address + at)),
        8 => out
            .cast()
            .set(fact(|r, _| (r.kind == Kind::Managed).into()) as u32),
        9 => out.cast().set(fact(|r, _| r.device) as u32),
        11 => out.cast().set(found.map_or(0, |(_, at)| address - at)),
        12 => out.cast().set(fact(|r, _| r.len)),
        _ => Err(Status::InvalidValue),
    }
}

/// Every copy of a batch must fall in a group whose attributes state a source access order.
fn check_groups(
    attributes: In<[u32; 6]>,
    starts: In<usize>,
    groups: usize,
    count: usize,
) -> Result {
    let mut valid = (1..=count).contains(&groups) && starts.at(0)? == 0;
    for group in 0..groups.min(count) {
        let [order, .., flags] = attributes.at(group)?;
        valid &= (1..=3).contains(&order) && flags <= 1 && starts.at(group)? < count;
    }
    if valid {
        Ok(())
    } else {
        Err(Status::InvalidValue)
    }
}

fn batch([to, from, lens]: [In<usize>; 3], count: usize, on: usize) -> Result {
    if on <= 1 {
        return Err(Status::InvalidValue);
    }
    if capture::status(on)? != 0 {
        return Err(Status::CaptureUnsupported);
    }
    let requests = (0..count).map(|i| Ok((to.at(i)?, from.at(i)?, lens.at(i)?)));
    copy::batch(&requests.collect::<Result<Vec<_>>>()?, on)
}
