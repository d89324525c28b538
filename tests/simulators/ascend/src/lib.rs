//! A stand-in for Huawei's `libascendcl.so`.
//!
//! Its version setting is that of the kernel driver, so 250500 stands for 25.5.0.

mod host;

use std::ffi::c_char;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use simulator_core::copy::{self, Direction};
use simulator_core::memory::{self, Kind};
use simulator_core::{Family, In, Out, Profile, Result, Status, require};
use simulator_core::{call, capture, device, simulator, stream, violate};

const REPEAT_INITIALIZE: Status = Status::Code(100_002);
const STREAM_CONTEXT: Status = Status::Code(107_003);
const EVENT_SYNC: u32 = 1;

static ASCEND: Profile = Profile {
    family: Family::Ascend,
    name: "npu",
    version: 250_500,
    success: c"",
    statuses: &[
        (Status::NotInitialized, 100_001, c"not initialized"),
        (Status::InvalidValue, 107_000, c"bad argument"),
        (Status::InvalidDevice, 107_001, c"bad device number"),
        (Status::InvalidContext, 107_002, c"no context"),
        (Status::InvalidHandle, 107_017, c"bad handle"),
        (Status::CaptureIsolation, 107_024, c"outside the capture"),
        (Status::CapturedEvent, 107_028, c"captured event"),
        (Status::CaptureUnsupported, 107_030, c"banned by a capture"),
        (Status::CaptureImplicit, 107_031, c"implicit capture"),
        (Status::NotSupported, 207_000, c"no such feature"),
        (Status::OutOfMemory, 207_001, c"memory ran out"),
        (Status::NoDevice, 207_004, c"no device"),
        (Status::NotPermitted, 207_006, c"no permission"),
        (Status::IllegalAddress, 507_010, c"the device is silent"),
        (Status::Unknown, 507_899, c"driver fault"),
        (Status::CaptureInvalidated, 507_903, c"spoiled capture"),
        (Status::AlreadyRegistered, 507_910, c"registered twice"),
        (Status::NotRegistered, 507_911, c"never registered"),
    ],
};

simulator! { ASCEND;
    init aclInit(_config: usize) => init();
    init aclsysGetCANNVersion(package: u32, out: Out<u8>) => version(package, out);
    info aclrtGetDeviceCount(out: Out<u32>) => out.set(device::count() as u32);
    info aclrtGetDeviceInfo(dev: i32, attribute: u32, out: Out<usize>) => {
        require(attribute == 301, Status::InvalidValue)?;
        out.set(device::total_memory(dev)?)
    };
    info aclrtDeviceGetPCIBusId(dev: i32, out: Out<u8>, room: i32) =>
        out.set_text(room.max(0) as usize, &device::pci_id(dev)?);
    context aclrtSetDevice(dev: i32) => device::set_context(device::retain_context(dev)?);
    context aclrtGetDevice(out: Out<i32>) => out.set(bound()? as i32);
    context aclrtGetCurrentContext(out: Out<usize>) => bound().and_then(|_| out.set(device::context()));
    // A thread that has a context cannot be left without one.
    context aclrtSetCurrentContext(context: usize) =>
        require(context != 0, Status::InvalidValue).and_then(|()| device::set_context(context));

    register aclrtHostRegisterV2(address: usize, len: usize, flags: u32) =>
        host::register(address, len, flags);
    register aclrtHostRegister(address: usize, len: usize, kind: u32, out: Out<usize>) => {
        require(kind == 0, Status::InvalidValue)?;
        host::register(address, len, host::MAPPED)?;
        out.set(memory::device_pointer(address, 0)?)
    };
    unregister aclrtHostUnregister(address: usize) => host::unregister(address);
    device_pointer aclrtHostGetDevicePointer(address: usize, out: Out<usize>, flags: u32) =>
        out.set(host::device_pointer(address, flags)?);
    pointer_info aclrtPointerGetAttributes(address: usize, out: Out<[u32; 7]>) =>
        out.set(host::attributes(address)?);
    host_alloc aclrtMallocHost(out: Out<usize>, len: usize) => out.set(host::allocate(len)?);
    host_free aclrtFreeHost(address: usize) => host::free(address);
    device_alloc aclrtMalloc(out: Out<usize>, len: usize, policy: u32) => {
        require(policy <= 2, Status::InvalidValue)?;
        out.set(memory::allocate(Kind::Device, len, 0)?)
    };
    device_free aclrtFree(address: usize) => memory::free(address, &[Kind::Device]);
    copy aclrtMemcpyAsync(to: usize, room: usize, from: usize, len: usize, kind: u32, on: usize) => {
        require(len <= room, Status::InvalidValue)?;
        copy::of_kind(to, from, len, kind, own(on)?)
    };
    copy_batch aclrtMemcpyBatchAsync(
        to: In<usize>, rooms: In<usize>, from: In<usize>, lens: In<usize>, count: usize,
        places: In<u32>, _starts: usize, _place_count: usize, failed: Out<usize>, on: usize
    ) => failed.set(usize::MAX).and_then(|()| batch([to, rooms, from, lens], count, places, on));
    copy_batch aclrtMemcpyBatchAsyncV2(
        to: In<usize>, rooms: In<usize>, from: In<usize>, lens: In<usize>, count: usize,
        places: In<u32>, _starts: usize, _place_count: usize, on: usize
    ) => batch([to, rooms, from, lens], count, places, on);

    // A stream waits for no other, not even the default one.
    stream_create aclrtCreateStream(out: Out<usize>) => out.set(stream::create(1)?);
    stream_destroy aclrtDestroyStream(handle: usize) => destroy_stream(own(handle)?);
    stream_query aclrtStreamQuery(handle: usize, out: Out<u32>) =>
        out.set(if finished(stream::query(own(handle)?))? { 0 } else { 1 });
    stream_sync aclrtSynchronizeStream(handle: usize) => stream::synchronize(own(handle)?);
    stream_wait aclrtStreamWaitEvent(handle: usize, event: usize) =>
        stream::wait_event(own(handle)?, event, 0);
    event_create aclrtCreateEventExWithFlag(out: Out<usize>, flags: u32) => {
        // No stream could wait for any other kind, so none is modelled.
        require(flags == EVENT_SYNC, Status::InvalidValue)?;
        out.set(stream::create_event(flags)?)
    };
    event_destroy aclrtDestroyEvent(event: usize) => stream::destroy_event(event);
    event_record aclrtRecordEvent(event: usize, on: usize) => stream::record_event(event, own(on)?);
    // The call succeeds either way, and its answers are the reverse of a stream's.
    event_query aclrtQueryEventStatus(event: usize, out: Out<u32>) =>
        out.set(if finished(stream::query_event(event))? { 1 } else { 0 });
    event_sync aclrtSynchronizeEvent(event: usize) => stream::synchronize_event(event);
    capture aclmdlRICaptureGetInfo(handle: usize, out: Out<u32>, _graph: usize) =>
        out.set(capture::status(own(handle)?)?);
    capture aclmdlRICaptureThreadExchangeMode(mode: Out<u32>) => capture::exchange_mode(mode);
}

fn init() -> Result {
    static STARTED: AtomicBool = AtomicBool::new(false);
    device::init(0)?;
    require(!STARTED.swap(true, Ordering::SeqCst), REPEAT_INITIALIZE)
}

/// Fills the first member of the answer, which is the whole version as text.
fn version(package: u32, out: Out<u8>) -> Result {
    const DRIVER: u32 = 7;
    require(package == DRIVER, Status::InvalidValue)?;
    let version = device::version();
    let [major, minor, patch] = [version / 10_000, version / 100 % 100, version % 100];
    out.set_text(128, &format!("{major}.{minor}.{patch}"))
}

/// The device of the thread's context.
fn bound() -> Result<usize> {
    device::current().ok_or(Status::InvalidContext)
}

/// `handle`, if that stream belongs to the thread's context.
fn own(handle: usize) -> Result<usize> {
    require(bound()? == stream::device_of(handle)?, STREAM_CONTEXT).map(|()| handle)
}

fn finished(asked: Result) -> Result<bool> {
    match asked {
        Err(Status::NotReady) => Ok(false),
        other => other.map(|()| true),
    }
}

fn destroy_stream(handle: usize) -> Result {
    if !finished(stream::query(handle))? {
        violate("a stream was destroyed before its work had finished".to_owned());
        stream::synchronize(handle)?;
    }
    stream::destroy(handle)
}

/// A batch has one direction, which the kind of its first destination gives.
fn batch(lists: [In<usize>; 4], count: usize, places: In<u32>, on: usize) -> Result {
    let [to, rooms, from, lens] = lists;
    let direction = match places.at(1)? {
        host::ON_DEVICE => Direction::Upload,
        _ => Direction::Download,
    };
    (0..count).try_for_each(|i| {
        require(lens.at(i)? <= rooms.at(i)?, Status::InvalidValue)?;
        copy::one(to.at(i)?, from.at(i)?, lens.at(i)?, direction, own(on)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetSocName() -> *const c_char {
    c"Simulated npu device".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    let text = ASCEND.name_of(call::peek_last_error());
    text.map_or(ptr::null(), |text| text.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetLastError(_level: u32) -> i32 {
    call::take_last_error()
}

#[unsafe(no_mangle)]
extern "C" fn aclrtPeekAtLastError(_level: u32) -> i32 {
    call::peek_last_error()
}
