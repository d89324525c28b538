//! What sets HIP apart: three major versions, registrations that it lets overlap, and events that
//! are tied to their streams.

#![allow(
    non_upper_case_globals,
    reason = "the constants keep their names in HIP"
)]

use std::ffi::c_int;

use accelerator_api::{
    Capabilities, DeviceInfo, Direction, Error, ErrorKind, HostRange, Result, Traits,
};
use accelerator_runtime::{
    Calls, Device, Flags, Search, Status, Stream, Symbols, ThreadCalls, Vendor,
};
use accelerator_runtime::{Event, Function, call, function};

use crate::numbers::*;

const OLDEST_MAJOR: c_int = 5;

/// AMD's HIP runtime.
#[derive(Debug)]
pub struct Hip {
    calls: Calls,
    thread: ThreadCalls,
    version: function!(*mut c_int),
    pointer_attributes: function!(*mut PointerAttributes, u64),
    copy: function!(u64, u64, usize, u32, Stream),
    query_stream: function!(Stream),
    elapsed_time: function!(*mut f32, Event, Event),
    major: c_int,
}

// SAFETY: the conformance suite checks each signature against HIP's headers.
unsafe impl Vendor for Hip {
    const PRIORITY: i32 = 200;
    const SEARCH: Search = Search {
        variable: "HOSTPIN_ROCM_LIBRARY",
        sonames: &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"],
        bundled_as: &["libamdhip64.so"],
        homes: &[("ROCM_PATH", "lib"), ("HIP_PATH", "lib")],
        folders: &["/opt/rocm/lib"],
    };
    // Events keep their timing, which `query_event` needs. HIP takes the time in any case.
    const FLAGS: Flags = {
        let mut flags = Flags::USUAL;
        (flags.blocking_sync, flags.disable_timing) = (0, 0);
        flags
    };

    fn bind(symbols: &mut Symbols<'_>) -> Self {
        // SAFETY: as for the implementation.
        unsafe {
            Self {
                calls: Calls {
                    device_count: symbols.core("hipGetDeviceCount"),
                    device_name: symbols.optional("hipDeviceGetName"),
                    pci_id: symbols.optional("hipDeviceGetPCIBusId"),
                    total_memory: symbols.optional("hipDeviceTotalMem"),
                    attribute: symbols.core("hipDeviceGetAttribute"),
                    register: symbols.core("hipHostRegister"),
                    unregister: symbols.core("hipHostUnregister"),
                    device_pointer: symbols.optional("hipHostGetDevicePointer"),
                    alloc_host: symbols.optional("hipHostMalloc"),
                    free_host: symbols.optional("hipHostFree"),
                    alloc_device: symbols.optional("hipMalloc"),
                    free_device: symbols.optional("hipFree"),
                    alloc_managed: symbols.optional("hipMallocManaged"),
                    advise: symbols.optional("hipMemAdvise"),
                    prefetch: symbols.optional("hipMemPrefetchAsync"),
                    create_stream: symbols.optional("hipStreamCreateWithFlags"),
                    destroy_stream: symbols.optional("hipStreamDestroy"),
                    synchronize_stream: symbols.optional("hipStreamSynchronize"),
                    wait_event: symbols.optional("hipStreamWaitEvent"),
                    create_event: symbols.optional("hipEventCreateWithFlags"),
                    destroy_event: symbols.optional("hipEventDestroy"),
                    record_event: symbols.optional("hipEventRecord"),
                    query_event: symbols.optional("hipEventQuery"),
                    // `hipEventSynchronize` spins, under a lock that asking about the event needs.
                    synchronize_event: Function::NONE,
                    is_capturing: symbols.optional("hipStreamIsCapturing"),
                    exchange_capture_mode: symbols.optional("hipThreadExchangeStreamCaptureMode"),
                },
                thread: ThreadCalls {
                    get_device: symbols.core("hipGetDevice"),
                    set_device: symbols.core("hipSetDevice"),
                    get_error_name: symbols.optional("hipGetErrorName"),
                    get_last_error: symbols.core("hipGetLastError"),
                    peek_at_last_error: symbols.core("hipPeekAtLastError"),
                },
                version: symbols.core("hipRuntimeGetVersion"),
                pointer_attributes: symbols.core("hipPointerGetAttributes"),
                copy: symbols.optional("hipMemcpyAsync"),
                query_stream: symbols.optional("hipStreamQuery"),
                elapsed_time: symbols.optional("hipEventElapsedTime"),
                major: 0,
            }
        }
    }

    fn calls(&self) -> &Calls {
        &self.calls
    }

    // Counting the devices starts the runtime, and tells the truth where `hipInit` on ROCm 5
    // would blame an invalid device for there being none.
    fn start(&mut self) -> Result<String> {
        let mut version = 0;
        // SAFETY: `version` is writable.
        unsafe { call!(self, self.version, &mut version) }?;
        self.major = version / 10_000_000;
        let name = format!("HIP {}.{}", self.major, version / 100_000 % 100);
        if self.major < OLDEST_MAJOR {
            let message = format!("{name} is too old; ROCm {OLDEST_MAJOR} or later is needed");
            return Err(Error::new(ErrorKind::Unavailable, "").with_message(message));
        }
        Ok(name)
    }

    fn device_info(&self, id: c_int) -> Result<DeviceInfo> {
        use Capabilities as C;
        let has = |attribute| {
            self.attribute(id, attribute)
                .map(|value| value == Some(true))
        };
        // ROCm 5 can register, but has no attribute that says so.
        let registers = self.attribute(id, hipDeviceAttributeHostRegisterSupported)? != Some(false);
        let mut info = self.basic_info(
            id,
            &[
                (C::REGISTER, registers),
                // HIP's read-only flag really selects coarse-grained coherence.
                (C::READ_ONLY | C::BATCH_COPIES, false),
                (C::DEVICE_POINTERS, has(hipDeviceAttributeCanMapHostMemory)?),
                (C::STREAMS, self.query_stream.exists()),
                (C::EVENTS, self.elapsed_time.exists()),
                (C::COPIES, self.copy.exists()),
                (C::MANAGED, has(hipDeviceAttributeManagedMemory)?),
                (
                    C::ADVICE | C::PREFETCH,
                    has(hipDeviceAttributeConcurrentManagedAccess)?,
                ),
            ],
        );
        info.traits = Traits::PORTABLE | Traits::UNREGISTER_WAITS;
        Ok(info)
    }

    fn on_device<T>(&self, device: &Device, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.thread.on_device(self, device, work)
    }

    fn status_name(&self, status: Status) -> &'static str {
        self.thread.status_name(status)
    }

    fn kind(&self, status: Status) -> ErrorKind {
        match status {
            hipErrorInsufficientDriver => ErrorKind::Unavailable,
            _ => accelerator_runtime::numbers::kind(status),
        }
    }

    fn forget(&self, status: Status) {
        self.thread.forget(status);
    }

    fn is_registered(&self, address: usize) -> Result<bool> {
        let mut facts = PointerAttributes::default();
        let host = if self.major == 5 {
            MEMORY_TYPE_HOST_IN_5
        } else {
            MEMORY_TYPE_HOST_SINCE_6
        };
        // SAFETY: `facts` is writable, and the address is only looked up.
        match unsafe { call!(self, self.pointer_attributes, &mut facts, address as u64) } {
            Ok(()) => Ok(facts.memory_type == host && facts.is_managed == 0),
            // How ROCm 5 says that it does not know the address.
            Err(why) if why.kind() == ErrorKind::InvalidValue => Ok(false),
            Err(why) => Err(why),
        }
    }

    /// HIP would accept the overlap, and our unregistering could then remove the other party's
    /// entry. A registration wholly inside the range cannot be seen, but keeps its own entry.
    fn check_range(&self, range: HostRange) -> Result<()> {
        if self.is_registered(range.start())? || self.is_registered(range.end() - 1)? {
            return Err(Error::new(
                ErrorKind::AlreadyRegistered,
                self.calls.register.name(),
            ));
        }
        Ok(())
    }

    /// From 6.2, `hipEventQuery` follows the event's raw pointer to its stream, which may be gone,
    /// and spoils a capture that the stream has begun since. The time from an event to itself is
    /// ready exactly when the event is, and HIP finds it without looking at the stream.
    unsafe fn query_event(&self, event: Event) -> Result<bool> {
        let (query, elapsed) = (&self.calls.query_event, &self.elapsed_time);
        // SAFETY: the caller gives a live event, and the result is writable.
        unsafe {
            match self.major {
                5 => self.is_ready(query.name(), query.get()?(event)),
                _ => self.is_ready(elapsed.name(), elapsed.get()?(&mut 0.0, event, event)),
            }
        }
    }

    unsafe fn destroying_waits(&self, stream: Stream) -> Result<bool> {
        let query = &self.query_stream;
        // SAFETY: the caller gives a live stream.
        Ok(!self.is_ready(query.name(), unsafe { query.get()?(stream) })?)
    }

    unsafe fn copy(
        &self,
        direction: Direction,
        to: u64,
        from: u64,
        len: usize,
        stream: Stream,
    ) -> Result<()> {
        let kind = match direction {
            Direction::Upload => hipMemcpyHostToDevice,
            Direction::Download => hipMemcpyDeviceToHost,
        };
        // SAFETY: the caller keeps both ends valid.
        unsafe { call!(self, self.copy, to, from, len, kind, stream) }
    }
}
