//! Plays a framework that shares the vendor's library with hostpin.
//!
//! These calls are not counted and take no injected fault, and what they make is not a leak.
//! Handles and addresses are plain numbers.

use std::ffi::c_int;

use crate::Sim;

/// Work that was captured from a stream and can be replayed.
#[derive(Clone, Copy, Debug)]
pub struct Graph(usize);

/// Calls `hostpin_sim_NAME`, whose parameters are all `size_t`.
macro_rules! call {
    ($sim:expr, $name:literal($($argument:expr),*) -> $result:ty) => {{
        type Function = unsafe extern "C" fn($(call!(@word $argument)),*) -> $result;
        // SAFETY: this is the function's type. Those that touch memory are `unsafe` to our caller.
        unsafe { $sim.symbol::<Function>(concat!("hostpin_sim_", $name))($($argument),*) }
    }};
    (@word $argument:expr) => { usize };
}

fn checked(status: c_int) -> Result<(), i32> {
    if status == 0 { Ok(()) } else { Err(status) }
}

impl Sim {
    /// The handle that names a different stream on each thread.
    pub const PER_THREAD_STREAM: usize = 2;

    /// Makes `device` current on this thread, creating its context.
    #[track_caller]
    pub fn use_device(&self, device: usize) {
        checked(call!(self, "use_device"(device) -> c_int)).expect("an existing device");
    }

    /// This thread's current device. On CUDA a new thread has none; elsewhere it has 0.
    pub fn current_device(&self) -> Option<usize> {
        self.figure("current_device").try_into().ok()
    }

    /// This thread's last-error slot, which reading here does not clear. Always 0 on CUDA.
    pub fn last_error(&self) -> i32 {
        self.figure("last_error") as i32
    }

    /// This thread's capture mode: 0 global, 1 thread-local, 2 relaxed.
    pub fn capture_mode(&self) -> usize {
        self.get("capture_mode")
    }

    /// A new stream on the current device, or on device 0.
    pub fn create_stream(&self) -> usize {
        call!(self, "create_stream"() -> usize)
    }

    /// A new stream that waits for the default one, and is waited for by it.
    pub fn create_blocking_stream(&self) -> usize {
        call!(self, "create_blocking_stream"() -> usize)
    }

    /// Waits for what is queued on `stream`.
    #[track_caller]
    pub fn synchronize(&self, stream: usize) {
        checked(call!(self, "synchronize"(stream) -> c_int)).expect("synchronize a stream");
    }

    /// The address of new device memory, which the host cannot dereference.
    pub fn alloc_device(&self, len: usize) -> usize {
        call!(self, "alloc_device"(len) -> usize)
    }

    /// What the device sees at `address` now, whatever is queued.
    #[track_caller]
    pub fn read_device(&self, address: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0_u8; len];
        let into = bytes.as_mut_ptr() as usize;
        checked(call!(self, "read_device"(into, address, len) -> c_int)).expect("a device range");
        bytes
    }

    /// Writes at a device address now, as a kernel would.
    ///
    /// # Safety
    /// If the address is that of mapped or managed memory, nothing else may be using the range.
    #[track_caller]
    pub unsafe fn write_device(&self, address: usize, bytes: &[u8]) {
        let (from, len) = (bytes.as_ptr() as usize, bytes.len());
        checked(call!(self, "write_device"(address, from, len) -> c_int)).expect("a device range");
    }

    /// Queues a copy to the device, under the vendor's rules. An error is the vendor's status.
    ///
    /// # Safety
    /// The host range must be readable now. If it is pinned, it is read when the copy runs.
    pub unsafe fn upload(
        &self,
        device: usize,
        host: usize,
        len: usize,
        stream: usize,
    ) -> Result<(), i32> {
        checked(call!(self, "upload"(device, host, len, stream) -> c_int))
    }

    /// Queues a copy from the device, under the vendor's rules. An error is the vendor's status.
    ///
    /// # Safety
    /// The host range must be writable, and otherwise unused, until the copy has run.
    pub unsafe fn download(
        &self,
        host: usize,
        device: usize,
        len: usize,
        stream: usize,
    ) -> Result<(), i32> {
        checked(call!(self, "download"(host, device, len, stream) -> c_int))
    }

    /// Registers a range as someone other than hostpin. An error is the vendor's status.
    pub fn register_foreign(&self, address: usize, len: usize) -> Result<(), i32> {
        checked(call!(self, "register"(address, len) -> c_int))
    }

    /// Undoes [`register_foreign`](Self::register_foreign).
    pub fn unregister_foreign(&self, address: usize) -> Result<(), i32> {
        checked(call!(self, "unregister"(address) -> c_int))
    }

    /// Starts capturing `stream` in global mode, which bans unsafe calls on every thread.
    #[track_caller]
    pub fn begin_capture(&self, stream: usize) {
        checked(call!(self, "begin_capture"(stream) -> c_int)).expect("begin a capture");
    }

    /// Ends the capture. `None` means that some call invalidated it.
    pub fn end_capture(&self, stream: usize) -> Option<Graph> {
        let graph = call!(self, "end_capture"(stream) -> usize);
        (graph != 0).then_some(Graph(graph))
    }

    /// Queues the captured copies again. One whose memory is no longer pinned is a violation.
    ///
    /// # Safety
    /// As for the copies that were captured.
    #[track_caller]
    pub unsafe fn replay(&self, graph: Graph, stream: usize) {
        checked(call!(self, "replay"(graph.0, stream) -> c_int)).expect("replay a graph");
    }
}
