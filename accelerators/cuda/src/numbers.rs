//! CUDA's own constants and structs, under their names in `cuda.h`.

use accelerator_runtime::{Status, constants};

constants! {
    CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: u32 = 19;
    CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY: u32 = 83;
    CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: u32 = 89;
    CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: u32 = 91;
    CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED: u32 = 99;
    CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES: u32 = 100;
    CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED: u32 = 113;
    CU_MEMHOSTREGISTER_READ_ONLY: u32 = 8;
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE: u32 = 2;
    CU_MEMORYTYPE_HOST: u32 = 1;
    CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: u32 = 1;
    CU_STREAM_LEGACY: u64 = 1;

    CUDA_ERROR_STUB_LIBRARY: Status = 34;
    CUDA_ERROR_DEVICE_UNAVAILABLE: Status = 46;
    CUDA_ERROR_CONTAINED: Status = 226;
    CUDA_ERROR_HARDWARE_STACK_ERROR: Status = 714;
    CUDA_ERROR_INVALID_PC: Status = 718;
    CUDA_ERROR_TENSOR_MEMORY_LEAK: Status = 721;
    CUDA_ERROR_NOT_PERMITTED: Status = 800;
    CUDA_ERROR_SYSTEM_NOT_READY: Status = 802;
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: Status = 803;
    CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE: Status = 804;
    CUDA_ERROR_MPS_CLIENT_TERMINATED: Status = 810;
    CUDA_ERROR_EXTERNAL_DEVICE: Status = 911;
}

/// `CUcontext`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Context(pub u64);

/// `CUmemcpyAttributes`.
#[derive(Debug, Default)]
#[repr(C)]
pub struct CopyAttributes {
    /// `srcAccessOrder`.
    pub source_order: u32,
    /// `srcLocHint`.
    pub source_hint: [u32; 2],
    /// `dstLocHint`.
    pub destination_hint: [u32; 2],
    /// `flags`.
    pub flags: u32,
}
