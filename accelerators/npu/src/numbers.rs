//! CANN's numbers and structs. The conformance suite checks each against its headers.

use accelerator_api::ErrorKind;
use accelerator_runtime::Status;

accelerator_runtime::constants! {
    ACL_HOST_REG_MAPPED: u32 = 2;
    ACL_HOST_REGISTER_MAPPED: u32 = 0;
    ACL_MEM_LOCATION_TYPE_HOST: u32 = 0;
    ACL_MEM_LOCATION_TYPE_HOST_NUMA: u32 = 4;
    ACL_MEM_MALLOC_HUGE_FIRST: u32 = 0;
    ACL_MEMCPY_HOST_TO_DEVICE: u32 = 1;
    ACL_MEMCPY_DEVICE_TO_HOST: u32 = 2;
    ACL_EVENT_SYNC: u32 = 1;
    ACL_EVENT_RECORDED_STATUS_COMPLETE: u32 = 1;
    ACL_STREAM_STATUS_NOT_READY: u32 = 1;
    ACL_MODEL_RI_CAPTURE_MODE_RELAXED: u32 = 2;
    ACL_MODEL_RI_CAPTURE_STATUS_NONE: u32 = 0;
    ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE: u32 = 301;
    ACL_PKG_NAME_DRIVER: u32 = 7;
    ACL_RT_THREAD_LEVEL: u32 = 0;

    ACL_ERROR_INVALID_PARAM: Status = 100_000;
    ACL_ERROR_UNINITIALIZE: Status = 100_001;
    ACL_ERROR_REPEAT_INITIALIZE: Status = 100_002;
    ACL_ERROR_COMPILING_STUB_MODE: Status = 100_039;
    ACL_ERROR_RT_PARAM_INVALID: Status = 107_000;
    ACL_ERROR_RT_INVALID_DEVICEID: Status = 107_001;
    ACL_ERROR_RT_CONTEXT_NULL: Status = 107_002;
    ACL_ERROR_RT_STREAM_CONTEXT: Status = 107_003;
    ACL_ERROR_RT_INVALID_HANDLE: Status = 107_017;
    ACL_ERROR_RT_CAPTURE_DEPENDENCY: Status = 107_024;
    ACL_ERROR_STREAM_CAPTURE_CONFLICT: Status = 107_032;
    ACL_ERROR_BAD_ALLOC: Status = 200_000;
    ACL_ERROR_RT_FEATURE_NOT_SUPPORT: Status = 207_000;
    ACL_ERROR_RT_MEMORY_ALLOCATION: Status = 207_001;
    ACL_ERROR_RT_NO_DEVICE: Status = 207_004;
    ACL_ERROR_RT_NO_PERMISSION: Status = 207_006;
    ACL_ERROR_RT_DEVICE_OOM: Status = 207_018;
    ACL_ERROR_RT_LOST_HEARTBEAT: Status = 507_010;
    ACL_ERROR_RT_DEVICE_MEM_ERROR: Status = 507_053;
    ACL_ERROR_RT_HBM_MULTI_BIT_ECC_ERROR: Status = 507_054;
    ACL_ERROR_RT_DRV_INTERNAL_ERROR: Status = 507_899;
    ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED: Status = 507_903;
    ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED: Status = 507_910;
    ACL_ERROR_HOST_MEMORY_NOT_REGISTERED: Status = 507_911;
}

/// `aclrtPtrAttributes`.
#[derive(Debug, Default)]
#[repr(C)]
#[allow(missing_docs, reason = "each is the header's member in that place")]
pub struct PointerAttributes {
    pub device: u32,
    pub location: u32,
    pub page_size: u32,
    pub reserved: [u32; 4],
}

/// `aclCANNPackageVersion`, which begins with the whole version as text.
#[derive(Debug)]
#[repr(C)]
pub struct PackageVersion(pub [u8; 512]);

/// What a status means.
pub(crate) fn kind(status: Status) -> ErrorKind {
    match status {
        ACL_ERROR_INVALID_PARAM
        | ACL_ERROR_RT_PARAM_INVALID
        | ACL_ERROR_RT_CONTEXT_NULL
        | ACL_ERROR_RT_STREAM_CONTEXT
        | ACL_ERROR_RT_INVALID_HANDLE => ErrorKind::InvalidValue,
        ACL_ERROR_UNINITIALIZE | ACL_ERROR_COMPILING_STUB_MODE => ErrorKind::Unavailable,
        ACL_ERROR_RT_INVALID_DEVICEID | ACL_ERROR_RT_NO_DEVICE => ErrorKind::NoDevice,
        ACL_ERROR_RT_CAPTURE_DEPENDENCY..=ACL_ERROR_STREAM_CAPTURE_CONFLICT
        | ACL_ERROR_RT_STREAM_CAPTURE_INVALIDATED => ErrorKind::Capturing,
        ACL_ERROR_BAD_ALLOC | ACL_ERROR_RT_MEMORY_ALLOCATION | ACL_ERROR_RT_DEVICE_OOM => {
            ErrorKind::OutOfMemory
        }
        ACL_ERROR_RT_FEATURE_NOT_SUPPORT => ErrorKind::Unsupported,
        ACL_ERROR_RT_NO_PERMISSION => ErrorKind::NotPermitted,
        ACL_ERROR_RT_LOST_HEARTBEAT
        | ACL_ERROR_RT_DEVICE_MEM_ERROR
        | ACL_ERROR_RT_HBM_MULTI_BIT_ECC_ERROR => ErrorKind::DeviceLost,
        ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED => ErrorKind::AlreadyRegistered,
        ACL_ERROR_HOST_MEMORY_NOT_REGISTERED => ErrorKind::NotRegistered,
        _ => ErrorKind::Other,
    }
}

/// The header's name for a status, which the library has no call to give.
pub(crate) fn name(status: Status) -> &'static str {
    let is_it = |(name, value): &&(&str, i64)| name.contains("_ERROR_") && *value == status.into();
    CONSTANTS.iter().find(is_it).map_or("", |(name, _)| name)
}
