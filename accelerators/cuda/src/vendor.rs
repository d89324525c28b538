//! What sets CUDA apart: contexts, its copy functions, and a start that may be tried only once.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;
use std::{process, ptr};

use accelerator_api::{
    Capabilities, CopyOp, DeviceInfo, Direction, Error, ErrorKind, Result, Traits,
};
use accelerator_runtime::{Calls, Device, Search, Status, Stream, Symbols, Vendor};
use accelerator_runtime::{call, function, static_text};

use crate::numbers::*;

/// CUDA 11.0.
const OLDEST: c_int = 11_000;

/// Driver 580 is reported to crash on a batch of 51,828 copies, so a longer list is split.
const LONGEST_BATCH: usize = 4096;

/// The process in which `cuInit` failed, and how. Calling it again in a forked child crashes.
static FAILED_START: OnceLock<(u32, Error)> = OnceLock::new();

/// NVIDIA's driver API.
#[derive(Debug)]
pub struct Cuda {
    calls: Calls,
    init: function!(u32),
    version: function!(*mut c_int),
    error_name: function!(Status, *mut *const c_char),
    device: function!(*mut c_int, c_int),
    retain_context: function!(*mut Context, c_int),
    current_context: function!(*mut Context),
    push_context: function!(Context),
    pop_context: function!(*mut Context),
    pointer_attributes: function!(u32, *mut u32, *mut *mut c_void, u64),
    upload: function!(u64, u64, usize, Stream),
    download: function!(u64, u64, usize, Stream),
    batch_12_8: function!(
        *mut u64,
        *mut u64,
        *mut usize,
        usize,
        *mut CopyAttributes,
        *mut usize,
        usize,
        *mut usize,
        Stream
    ),
    batch_13: function!(
        *mut u64,
        *mut u64,
        *mut usize,
        usize,
        *mut CopyAttributes,
        *mut usize,
        usize,
        Stream
    ),
}

impl Cuda {
    fn id(&self, ordinal: c_int) -> Result<c_int> {
        let mut id = 0;
        // SAFETY: `id` is writable.
        unsafe { call!(self, self.device, &mut id, ordinal) }?;
        Ok(id)
    }

    fn has(&self, id: c_int, attribute: u32) -> Result<bool> {
        Ok(self.attribute(id, attribute)? == Some(true))
    }

    fn init(&self) -> Result<()> {
        if let Some((_, why)) = FAILED_START.get().filter(|(pid, _)| *pid != process::id()) {
            return Err(why.clone());
        }
        // SAFETY: it takes only a number.
        unsafe { call!(self, self.init, 0) }.inspect_err(|why| {
            FAILED_START.get_or_init(|| (process::id(), why.clone()));
        })
    }
}

/// Adds the cause of the failures to start that have a known one.
fn explain(why: Error) -> Error {
    let cause = match why.code() {
        CUDA_ERROR_STUB_LIBRARY => "it is the toolkit's stub, which is only for linking",
        CUDA_ERROR_SYSTEM_NOT_READY => "the system is not ready; is the fabric manager running?",
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => "it does not match the kernel module's version",
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => "this GPU cannot use a compatibility library",
        _ => return why,
    };
    why.with_message(cause)
}

// SAFETY: the conformance suite checks each signature against `cuda.h`.
unsafe impl Vendor for Cuda {
    const PRIORITY: i32 = 300;
    const SEARCH: Search = Search {
        variable: "HOSTPIN_CUDA_LIBRARY",
        // Never `libcuda.so`, which is often the toolkit's stub.
        sonames: &["libcuda.so.1"],
        bundled_as: &[],
        homes: &[],
        folders: &[
            "/usr/lib/wsl/lib",
            "/usr/local/nvidia/lib64",
            "/run/opengl-driver/lib",
        ],
    };

    fn bind(symbols: &mut Symbols<'_>) -> Self {
        // SAFETY: as for the implementation.
        unsafe {
            Self {
                calls: Calls {
                    device_count: symbols.core("cuDeviceGetCount"),
                    device_name: symbols.optional("cuDeviceGetName"),
                    pci_id: symbols.optional("cuDeviceGetPCIBusId"),
                    total_memory: symbols.optional("cuDeviceTotalMem_v2"),
                    attribute: symbols.core("cuDeviceGetAttribute"),
                    register: symbols.core("cuMemHostRegister_v2"),
                    unregister: symbols.core("cuMemHostUnregister"),
                    device_pointer: symbols.optional("cuMemHostGetDevicePointer_v2"),
                    alloc_host: symbols.optional("cuMemHostAlloc"),
                    free_host: symbols.optional("cuMemFreeHost"),
                    alloc_device: symbols.optional("cuMemAlloc_v2"),
                    free_device: symbols.optional("cuMemFree_v2"),
                    alloc_managed: symbols.optional("cuMemAllocManaged"),
                    advise: symbols.optional("cuMemAdvise"),
                    prefetch: symbols.optional("cuMemPrefetchAsync"),
                    create_stream: symbols.optional("cuStreamCreate"),
                    destroy_stream: symbols.optional("cuStreamDestroy_v2"),
                    synchronize_stream: symbols.optional("cuStreamSynchronize"),
                    wait_event: symbols.optional("cuStreamWaitEvent"),
                    create_event: symbols.optional("cuEventCreate"),
                    destroy_event: symbols.optional("cuEventDestroy_v2"),
                    record_event: symbols.optional("cuEventRecord"),
                    query_event: symbols.optional("cuEventQuery"),
                    synchronize_event: symbols.optional("cuEventSynchronize"),
                    is_capturing: symbols.optional("cuStreamIsCapturing"),
                    exchange_capture_mode: symbols.optional("cuThreadExchangeStreamCaptureMode"),
                },
                init: symbols.core("cuInit"),
                version: symbols.core("cuDriverGetVersion"),
                error_name: symbols.optional("cuGetErrorName"),
                device: symbols.core("cuDeviceGet"),
                retain_context: symbols.core("cuDevicePrimaryCtxRetain"),
                current_context: symbols.core("cuCtxGetCurrent"),
                push_context: symbols.core("cuCtxPushCurrent_v2"),
                pop_context: symbols.core("cuCtxPopCurrent_v2"),
                pointer_attributes: symbols.optional("cuPointerGetAttributes"),
                upload: symbols.optional("cuMemcpyHtoDAsync_v2"),
                download: symbols.optional("cuMemcpyDtoHAsync_v2"),
                batch_12_8: symbols.optional("cuMemcpyBatchAsync"),
                batch_13: symbols.optional("cuMemcpyBatchAsync_v2"),
            }
        }
    }

    fn calls(&self) -> &Calls {
        &self.calls
    }

    fn start(&mut self) -> Result<String> {
        let mut version = 0;
        // SAFETY: `version` is writable.
        unsafe { call!(self, self.version, &mut version) }.map_err(explain)?;
        let name = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
        if version < OLDEST {
            let message = format!("{name} is too old; 11.0 or later is needed");
            return Err(Error::new(ErrorKind::Unavailable, "").with_message(message));
        }
        self.init().map_err(explain)?;
        Ok(name)
    }

    fn device_info(&self, ordinal: c_int) -> Result<DeviceInfo> {
        use Capabilities as C;
        let id = self.id(ordinal)?;
        let has = |attribute| self.has(id, attribute);
        let read_only = has(CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)?
            || has(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES)?;
        // Without this, as on WSL2, only a single copy may name registered memory by the host's
        // address. A batch or a kernel that does so faults, and the device is lost.
        let same_address = has(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)?;
        let mut info = self.basic_info(
            id,
            &[
                (
                    C::REGISTER,
                    has(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)?,
                ),
                (C::READ_ONLY, read_only),
                (C::QUERY, self.pointer_attributes.exists()),
                (
                    C::DEVICE_POINTERS,
                    has(CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY)?,
                ),
                (C::COPIES, self.upload.exists() && self.download.exists()),
                (
                    C::BATCH_COPIES,
                    same_address && (self.batch_13.exists() || self.batch_12_8.exists()),
                ),
                (C::MANAGED, has(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY)?),
                (
                    C::ADVICE | C::PREFETCH,
                    has(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?,
                ),
            ],
        );
        info.traits = Traits::PORTABLE | Traits::UNREGISTER_WAITS;
        info.traits.set(Traits::PREFER_HOST_ALLOC, !same_address);
        // Users report that one registration of 512 GiB or more fails, with memory to spare.
        info.max_registration = Some(511 << 30);
        Ok(info)
    }

    fn open(&self, ordinal: c_int) -> Result<Device> {
        let id = self.id(ordinal)?;
        let takes_flag = self.has(id, CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)?;
        let walks_page_tables = self.has(
            id,
            CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
        )?;
        let mut context = Context::default();
        // SAFETY: `context` is writable. It is never released, as the device is never closed.
        unsafe { call!(self, self.retain_context, &mut context, id) }?;
        let read_only_flag = match takes_flag {
            true => CU_MEMHOSTREGISTER_READ_ONLY,
            false => 0,
        };
        // SAFETY: the context is this device's, and has just been retained for ever.
        let mut device = unsafe { Device::with_context(id, context.0, read_only_flag) };
        device.leaves_unlocked = walks_page_tables;
        Ok(device)
    }

    fn on_device<T>(&self, device: &Device, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (ours, mut current) = (Context(device.context()), Context::default());
        // SAFETY: `current` is writable.
        unsafe { call!(self, self.current_context, &mut current) }?;
        if current == ours {
            return work();
        }
        // SAFETY: the context is retained for ever.
        unsafe { call!(self, self.push_context, ours) }?;
        let result = work();
        // SAFETY: `current` is writable.
        self.restored(unsafe { call!(self, self.pop_context, &mut current) });
        result
    }

    fn status_name(&self, status: Status) -> &'static str {
        // The stub fails without writing the name.
        let mut name = ptr::null();
        // SAFETY: `name` is writable, and is null or static afterwards.
        unsafe {
            if let Ok(error_name) = self.error_name.get() {
                error_name(status, &mut name);
            }
            static_text(name)
        }
    }

    fn kind(&self, status: Status) -> ErrorKind {
        match status {
            CUDA_ERROR_STUB_LIBRARY
            | CUDA_ERROR_DEVICE_UNAVAILABLE
            | CUDA_ERROR_SYSTEM_NOT_READY..=CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
                ErrorKind::Unavailable
            }
            CUDA_ERROR_CONTAINED
            | CUDA_ERROR_HARDWARE_STACK_ERROR..=CUDA_ERROR_INVALID_PC
            | CUDA_ERROR_TENSOR_MEMORY_LEAK
            | CUDA_ERROR_MPS_CLIENT_TERMINATED
            | CUDA_ERROR_EXTERNAL_DEVICE => ErrorKind::DeviceLost,
            CUDA_ERROR_NOT_PERMITTED => ErrorKind::NotPermitted,
            _ => accelerator_runtime::numbers::kind(status),
        }
    }

    fn is_registered(&self, address: usize) -> Result<bool> {
        let (mut attribute, mut memory_type) = (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0_u32);
        let mut result = (&raw mut memory_type).cast();
        // SAFETY: one attribute is asked for, with room for it. The plural form takes any address.
        unsafe {
            call!(
                self,
                self.pointer_attributes,
                1,
                &mut attribute,
                &mut result,
                address as u64
            )
        }?;
        Ok(memory_type == CU_MEMORYTYPE_HOST)
    }

    unsafe fn copy(
        &self,
        direction: Direction,
        to: u64,
        from: u64,
        len: usize,
        stream: Stream,
    ) -> Result<()> {
        let function = match direction {
            Direction::Upload => &self.upload,
            Direction::Download => &self.download,
        };
        // SAFETY: the caller keeps both ends valid.
        unsafe { call!(self, function, to, from, len, stream) }
    }

    unsafe fn copy_batch(
        &self,
        direction: Direction,
        ops: &[CopyOp],
        stream: Stream,
    ) -> Result<()> {
        // The batch call refuses the default stream.
        if stream.0 <= CU_STREAM_LEGACY {
            // SAFETY: the caller's promise.
            return unsafe { self.copy_each(direction, ops, stream) };
        }
        if ops.len() > LONGEST_BATCH {
            // SAFETY: the caller's promise.
            let send = |part| unsafe { self.copy_batch(direction, part, stream) };
            return ops.chunks(LONGEST_BATCH).try_for_each(send);
        }
        let (mut to, mut from): (Vec<_>, Vec<_>) =
            ops.iter().map(|op| Self::ends(direction, op)).unzip();
        let mut lens: Vec<_> = ops.iter().map(|op| op.host.len()).collect();
        let (to, from, lens, count) = (
            to.as_mut_ptr(),
            from.as_mut_ptr(),
            lens.as_mut_ptr(),
            ops.len(),
        );
        let all = &mut CopyAttributes {
            source_order: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            ..CopyAttributes::default()
        };
        let (first, failed) = (&mut 0, &mut 0);
        // SAFETY: each array has `count` elements, and one set of attributes covers them all.
        unsafe {
            if self.batch_13.exists() {
                call!(
                    self,
                    self.batch_13,
                    to,
                    from,
                    lens,
                    count,
                    all,
                    first,
                    1,
                    stream
                )
            } else {
                call!(
                    self,
                    self.batch_12_8,
                    to,
                    from,
                    lens,
                    count,
                    all,
                    first,
                    1,
                    failed,
                    stream
                )
            }
        }
    }
}
