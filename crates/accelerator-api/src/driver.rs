//! The trait that a vendor implements.

use std::ptr::NonNull;

use crate::{
    Advice, CopyOp, DeviceInfo, Direction, Error, EventHandle, HostRange, Location, MemoryHandle,
    RegisterFlags, Result, StreamHandle, Token,
};

/// The priority of a driver that states none. It is above every driver that hostpin ships.
pub const DEFAULT_PRIORITY: i32 = 1000;

/// A back end for one family of devices.
///
/// A driver is thin and trusts its caller: hostpin validates once, for all vendors. It has to list
/// devices and to register and unregister memory. Everything else is a
/// [capability](crate::Capabilities), whose calls are made only if the device claims it.
///
/// Every call may come from any thread, concurrently. None may change what the thread's other
/// users see of the vendor: its current device, its last error or a graph capture. A call that
/// fails has no effect.
///
/// # Safety
///
/// Safe code relies on these promises, all of which the contract suite checks:
///
/// - A copy touches exactly the bytes that it names, and a stream runs its work in order.
/// - An event or a stream is reported finished only after all work before it has stopped using
///   memory.
/// - Once unregistering succeeds, neither the driver nor the device uses the range.
/// - An allocation is at least as long as was asked, and shares no byte with another. Nothing is
///   promised of its alignment or its contents.
#[expect(unused_variables, reason = "the default bodies ignore their arguments")]
pub unsafe trait Driver: Sized + Send + Sync + 'static {
    /// Among the drivers that work, the highest is chosen. A negative one is chosen only by name,
    /// as is a driver without copies.
    const PRIORITY: i32 = DEFAULT_PRIORITY;

    /// An opened device. It is never closed.
    type Device: Send + Sync + 'static;

    /// Opens and starts the vendor's library. Fails with [`Absent`](crate::ErrorKind::Absent),
    /// naming the places tried, if it is not installed.
    fn load() -> Result<Self>;

    /// The vendor's library and its version, in a line for people.
    fn describe(&self) -> String {
        String::new()
    }

    /// How many devices there are. They are numbered from 0.
    fn device_count(&self) -> Result<u32>;

    /// The facts about a device, without creating a context on it.
    fn device_info(&self, ordinal: u32) -> Result<DeviceInfo>;

    /// Prepares a device for the calls below. `ordinal` is below the device count. A device may be
    /// opened more than once, from any thread.
    fn open(&self, ordinal: u32) -> Result<Self::Device>;

    /// Pins `range` and makes it known to the device, leaving its contents alone. A driver that
    /// cannot pin returns [`Error::unsupported`].
    ///
    /// # Safety
    ///
    /// `range` is mapped, meets the device's alignment and size limit, overlaps no registration
    /// made through this driver, and stays mapped until it is unregistered.
    unsafe fn register_host_memory(
        &self,
        device: &Self::Device,
        range: HostRange,
        flags: RegisterFlags,
    ) -> Result<Token>;

    /// Undoes a registration. If this fails, the registration stands and the call may be repeated.
    ///
    /// # Safety
    ///
    /// `device`, `range` and `token` are exactly those of a live registration that no copy uses.
    unsafe fn unregister_host_memory(
        &self,
        device: &Self::Device,
        range: HostRange,
        token: Token,
    ) -> Result<()>;

    /// Whether the byte at `address` is pinned for this driver, by anyone in the process.
    fn is_registered(&self, device: &Self::Device, address: usize) -> Result<bool> {
        Err(Error::unsupported("is_registered"))
    }

    /// The address at which `device`'s kernels find the start of `range`.
    ///
    /// # Safety
    ///
    /// `range` is all or part of live, mapped, pinned memory that serves `device`, and `token` is
    /// that memory's token.
    unsafe fn device_pointer(
        &self,
        device: &Self::Device,
        range: HostRange,
        token: Token,
    ) -> Result<u64> {
        Err(Error::unsupported("device_pointer"))
    }

    /// Allocates `len` bytes, not 0, with the vendor's own pinned allocator.
    fn alloc_host(
        &self,
        device: &Self::Device,
        len: usize,
        flags: RegisterFlags,
    ) -> Result<(NonNull<u8>, Token)> {
        Err(Error::unsupported("alloc_host"))
    }

    /// Frees what [`alloc_host`](Self::alloc_host) gave.
    ///
    /// # Safety
    ///
    /// `device`, `range` and `token` are exactly those of a live allocation that nothing uses.
    unsafe fn free_host(
        &self,
        device: &Self::Device,
        range: HostRange,
        token: Token,
    ) -> Result<()> {
        Err(Error::unsupported("free_host"))
    }

    /// Allocates `len` bytes, not 0, of device memory. Its contents are arbitrary.
    fn alloc_device(&self, device: &Self::Device, len: usize) -> Result<MemoryHandle> {
        Err(Error::unsupported("alloc_device"))
    }

    /// Frees device memory. It may wait for the device's streams.
    ///
    /// # Safety
    ///
    /// `memory` is a live allocation of `device` that no copy uses.
    unsafe fn free_device(&self, device: &Self::Device, memory: MemoryHandle) -> Result<()> {
        Err(Error::unsupported("free_device"))
    }

    /// Creates a stream that waits for no other.
    fn create_stream(&self, device: &Self::Device) -> Result<StreamHandle> {
        Err(Error::unsupported("create_stream"))
    }

    /// Gives up a stream without waiting. Its queued work still runs, and its events still fire.
    ///
    /// # Safety
    ///
    /// `stream` came from [`create_stream`](Self::create_stream) on `device`, and is not used again.
    unsafe fn destroy_stream(&self, device: &Self::Device, stream: StreamHandle) -> Result<()> {
        Err(Error::unsupported("destroy_stream"))
    }

    /// Waits for all the work now in `stream`.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `device`.
    unsafe fn synchronize_stream(&self, device: &Self::Device, stream: StreamHandle) -> Result<()> {
        Err(Error::unsupported("synchronize_stream"))
    }

    /// Whether work put in `stream` is being recorded into a graph instead of run.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `device`.
    unsafe fn is_capturing(&self, device: &Self::Device, stream: StreamHandle) -> Result<bool> {
        Err(Error::unsupported("is_capturing"))
    }

    /// Creates an event.
    fn create_event(&self, device: &Self::Device) -> Result<EventHandle> {
        Err(Error::unsupported("create_event"))
    }

    /// Gives up an event without waiting. Streams that wait for it are not affected.
    ///
    /// # Safety
    ///
    /// `event` is a live event of `device`, and is not used again.
    unsafe fn destroy_event(&self, device: &Self::Device, event: EventHandle) -> Result<()> {
        Err(Error::unsupported("destroy_event"))
    }

    /// Makes `event` stand for all the work now in `stream`, in place of whatever it stood for.
    ///
    /// # Safety
    ///
    /// Both are live and of `device`, and no other call is using `event`.
    unsafe fn record_event(
        &self,
        device: &Self::Device,
        event: EventHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        Err(Error::unsupported("record_event"))
    }

    /// Whether the work that `event` stands for has finished. Polling alone must see it finish.
    ///
    /// # Safety
    ///
    /// `event` is a live event of `device` that has been recorded.
    unsafe fn query_event(&self, device: &Self::Device, event: EventHandle) -> Result<bool> {
        Err(Error::unsupported("query_event"))
    }

    /// Sleeps until the work that `event` stands for has finished.
    ///
    /// # Safety
    ///
    /// `event` is a live event of `device` that has been recorded.
    unsafe fn synchronize_event(&self, device: &Self::Device, event: EventHandle) -> Result<()> {
        Err(Error::unsupported("synchronize_event"))
    }

    /// Makes later work in `stream` wait for the work that `event` stands for now. The wait is
    /// itself work in `stream`, so a later event in it, or a wait for it, covers that work too.
    ///
    /// # Safety
    ///
    /// Both are live and of `device`, and `event` has been recorded.
    unsafe fn wait_event(
        &self,
        device: &Self::Device,
        stream: StreamHandle,
        event: EventHandle,
    ) -> Result<()> {
        Err(Error::unsupported("wait_event"))
    }

    /// Puts a copy in `stream`. It may block if the host's end is not pinned.
    ///
    /// # Safety
    ///
    /// `stream` and `op.memory` are live and of `device`. Both ends are in bounds, and stay valid
    /// until the copy ends, with no access that conflicts. The host's end lies within one
    /// registration, or touches none.
    unsafe fn copy(
        &self,
        device: &Self::Device,
        stream: StreamHandle,
        direction: Direction,
        op: &CopyOp,
    ) -> Result<()> {
        Err(Error::unsupported("copy"))
    }

    /// Puts one or more copies in `stream`, to run in any order among themselves. Unlike other
    /// calls, it may have started some of them when it fails.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for each of `ops`.
    unsafe fn copy_batch(
        &self,
        device: &Self::Device,
        stream: StreamHandle,
        direction: Direction,
        ops: &[CopyOp],
    ) -> Result<()> {
        Err(Error::unsupported("copy_batch"))
    }

    /// Allocates `len` bytes, not 0, that the host and every device use at one address.
    fn alloc_managed(&self, device: &Self::Device, len: usize) -> Result<NonNull<u8>> {
        Err(Error::unsupported("alloc_managed"))
    }

    /// Frees managed memory. It may wait for the device's streams.
    ///
    /// # Safety
    ///
    /// `range` is exactly a live managed allocation of `device` that nothing uses.
    unsafe fn free_managed(&self, device: &Self::Device, range: HostRange) -> Result<()> {
        Err(Error::unsupported("free_managed"))
    }

    /// Tells the vendor how `range` will be used.
    ///
    /// # Safety
    ///
    /// `range` lies within a live managed allocation.
    unsafe fn advise(
        &self,
        device: &Self::Device,
        range: HostRange,
        advice: Advice,
        location: Location,
    ) -> Result<()> {
        Err(Error::unsupported("advise"))
    }

    /// Puts a migration of `range` to `location` in `stream`.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of `device`, and `range` lies within a managed allocation that
    /// lives until the migration ends.
    unsafe fn prefetch(
        &self,
        device: &Self::Device,
        stream: StreamHandle,
        range: HostRange,
        location: Location,
    ) -> Result<()> {
        Err(Error::unsupported("prefetch"))
    }
}
