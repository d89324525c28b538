//! The drivers' signatures and constants against cudarc's and hip-sys's, which others generated.

use std::any::type_name;

use hostpin_conformance::declarations;
use hostpin_testkit::Vendor;

use crate::headers::constants;
use crate::shape::shape;

/// The type that a closure would return. It is never called, so nothing needs linking.
fn result_type<T>(_: impl FnOnce() -> T) -> &'static str {
    type_name::<T>()
}

macro_rules! signatures {
    ($abi:literal: $($name:ident($($parameter:tt),*))*) => {
        [$((stringify!($name), result_type(|| $name as unsafe extern $abi fn($($parameter),*) -> _))),*]
    };
}

macro_rules! values {
    ($($name:ident)*) => { [$((stringify!($name), $name as i64)),*] };
}

/// Every one of `ours` must equal its namesake in `theirs`, or be listed in `absent`.
fn compare<T: PartialEq + std::fmt::Debug>(
    ours: Vec<(&str, T)>,
    theirs: &[(&str, T)],
    absent: &[&str],
) {
    for (name, value) in ours.iter().filter(|(name, _)| !absent.contains(name)) {
        let other = theirs.iter().find(|(other, _)| other == name);
        assert_eq!(Some(value), other.map(|(_, value)| value), "{name}");
    }
}

fn compare_signatures(vendor: Vendor, theirs: &[(&str, &str)], absent: &[&str]) {
    let ours = declarations(vendor, None)
        .into_iter()
        .map(|f| (f.name, shape(f.signature)));
    let theirs: Vec<_> = theirs
        .iter()
        .map(|&(name, signature)| (name, shape(signature)))
        .collect();
    compare(ours.collect(), &theirs, absent);
}

#[test]
fn cudarc_has_the_same_signatures() {
    use cudarc::driver::sys::*;
    let theirs = signatures! { "Rust":
        cuDeviceGetCount(_) cuDeviceGetName(_, _, _) cuDeviceGetPCIBusId(_, _, _)
        cuDeviceTotalMem_v2(_, _) cuDeviceGetAttribute(_, _, _)
        cuMemHostRegister_v2(_, _, _) cuMemHostUnregister(_)
        cuMemHostGetDevicePointer_v2(_, _, _) cuMemHostAlloc(_, _, _) cuMemFreeHost(_)
        cuMemAlloc_v2(_, _) cuMemFree_v2(_) cuMemAllocManaged(_, _, _)
        cuMemAdvise(_, _, _, _) cuMemPrefetchAsync(_, _, _, _) cuStreamCreate(_, _)
        cuStreamDestroy_v2(_) cuStreamSynchronize(_) cuStreamWaitEvent(_, _, _)
        cuEventCreate(_, _) cuEventDestroy_v2(_) cuEventRecord(_, _) cuEventQuery(_)
        cuEventSynchronize(_) cuStreamIsCapturing(_, _) cuThreadExchangeStreamCaptureMode(_)
        cuInit(_) cuDriverGetVersion(_) cuGetErrorName(_, _) cuDeviceGet(_, _)
        cuDevicePrimaryCtxRetain(_, _) cuCtxGetCurrent(_) cuCtxPushCurrent_v2(_)
        cuCtxPopCurrent_v2(_) cuPointerGetAttributes(_, _, _, _)
        cuMemcpyHtoDAsync_v2(_, _, _, _) cuMemcpyDtoHAsync_v2(_, _, _, _)
    };
    let after_11_4 = ["cuMemcpyBatchAsync", "cuMemcpyBatchAsync_v2"];
    compare_signatures(Vendor::Cuda, &theirs, &after_11_4);
}

#[test]
fn cudarc_has_the_same_constants() {
    use cudarc::driver::sys::{
        CUdevice_attribute_enum::*, CUevent_flags_enum::*, CUmem_advise_enum::*,
        CUmemAttach_flags_enum::*, CUmemorytype_enum::*, CUpointer_attribute_enum::*,
        CUstream_flags_enum::*, CUstreamCaptureMode_enum::*, CUstreamCaptureStatus_enum::*,
        cudaError_enum::*, *,
    };
    let theirs = values! {
        CU_MEMHOSTREGISTER_PORTABLE CU_MEMHOSTALLOC_PORTABLE CU_MEMHOSTREGISTER_DEVICEMAP
        CU_MEMHOSTALLOC_DEVICEMAP CU_STREAM_NON_BLOCKING CU_EVENT_BLOCKING_SYNC
        CU_EVENT_DISABLE_TIMING CU_STREAM_CAPTURE_MODE_RELAXED CU_STREAM_CAPTURE_STATUS_NONE
        CU_MEM_ATTACH_GLOBAL CU_MEM_ADVISE_SET_READ_MOSTLY CU_MEM_ADVISE_UNSET_READ_MOSTLY
        CU_MEM_ADVISE_SET_PREFERRED_LOCATION CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION
        CU_MEM_ADVISE_SET_ACCESSED_BY CU_MEM_ADVISE_UNSET_ACCESSED_BY
        CUDA_ERROR_INVALID_VALUE CUDA_ERROR_OUT_OF_MEMORY CUDA_ERROR_NOT_INITIALIZED
        CUDA_ERROR_DEINITIALIZED CUDA_ERROR_NO_DEVICE CUDA_ERROR_INVALID_DEVICE
        CUDA_ERROR_INVALID_CONTEXT CUDA_ERROR_ECC_UNCORRECTABLE CUDA_ERROR_OPERATING_SYSTEM
        CUDA_ERROR_INVALID_HANDLE CUDA_ERROR_NOT_READY CUDA_ERROR_ILLEGAL_ADDRESS
        CUDA_ERROR_LAUNCH_TIMEOUT CUDA_ERROR_CONTEXT_IS_DESTROYED CUDA_ERROR_ASSERT
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
        CUDA_ERROR_LAUNCH_FAILED CUDA_ERROR_NOT_SUPPORTED
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD
        CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY
        CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
        CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
        CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES
        CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED CU_MEMHOSTREGISTER_READ_ONLY
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE CU_MEMORYTYPE_HOST CUDA_ERROR_STUB_LIBRARY
        CUDA_ERROR_HARDWARE_STACK_ERROR CUDA_ERROR_INVALID_PC CUDA_ERROR_NOT_PERMITTED
        CUDA_ERROR_SYSTEM_NOT_READY CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE CUDA_ERROR_EXTERNAL_DEVICE
        CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    };
    let casts_or_after_11_4 = [
        "CU_DEVICE_CPU",
        "CU_STREAM_LEGACY",
        "CU_MEMCPY_SRC_ACCESS_ORDER_STREAM",
        "CUDA_ERROR_DEVICE_UNAVAILABLE",
        "CUDA_ERROR_CONTAINED",
        "CUDA_ERROR_TENSOR_MEMORY_LEAK",
        "CUDA_ERROR_MPS_CLIENT_TERMINATED",
    ];
    compare(constants(Vendor::Cuda), &theirs, &casts_or_after_11_4);
}

#[test]
fn hip_sys_has_the_same_signatures() {
    use hip_sys::hiprt::*;
    let theirs = signatures! { "C":
        hipGetDeviceCount(_) hipDeviceGetName(_, _, _) hipDeviceGetPCIBusId(_, _, _)
        hipDeviceTotalMem(_, _) hipDeviceGetAttribute(_, _, _) hipHostRegister(_, _, _)
        hipHostUnregister(_) hipHostGetDevicePointer(_, _, _) hipHostMalloc(_, _, _)
        hipHostFree(_) hipMalloc(_, _) hipFree(_) hipMallocManaged(_, _, _)
        hipMemAdvise(_, _, _, _) hipMemPrefetchAsync(_, _, _, _)
        hipStreamCreateWithFlags(_, _) hipStreamDestroy(_) hipStreamSynchronize(_)
        hipStreamWaitEvent(_, _, _) hipEventCreateWithFlags(_, _) hipEventDestroy(_)
        hipEventRecord(_, _) hipEventQuery(_) hipEventElapsedTime(_, _, _) hipStreamQuery(_)
        hipStreamIsCapturing(_, _) hipThreadExchangeStreamCaptureMode(_) hipGetDevice(_)
        hipSetDevice(_) hipGetErrorName(_) hipGetLastError() hipPeekAtLastError()
        hipRuntimeGetVersion(_) hipPointerGetAttributes(_, _) hipMemcpyAsync(_, _, _, _, _)
    };
    compare_signatures(Vendor::Rocm, &theirs, &[]);
}

#[test]
fn hip_sys_has_the_same_constants() {
    use hip_sys::hiprt::hipMemoryType::hipMemoryTypeHost as MEMORY_TYPE_HOST_IN_5;
    use hip_sys::hiprt::{
        hipDeviceAttribute_t::*, hipError_t::*, hipMemcpyKind::*, hipMemoryAdvise::*,
        hipStreamCaptureMode::*, hipStreamCaptureStatus::*, *,
    };
    let theirs = values! {
        hipHostRegisterPortable hipHostMallocPortable hipHostRegisterMapped
        hipHostMallocMapped hipStreamNonBlocking hipEventBlockingSync hipEventDisableTiming
        hipStreamCaptureModeRelaxed hipStreamCaptureStatusNone hipMemAttachGlobal
        hipMemAdviseSetReadMostly hipMemAdviseUnsetReadMostly
        hipMemAdviseSetPreferredLocation hipMemAdviseUnsetPreferredLocation
        hipMemAdviseSetAccessedBy hipMemAdviseUnsetAccessedBy hipErrorInvalidValue
        hipErrorOutOfMemory hipErrorNotInitialized hipErrorDeinitialized hipErrorNoDevice
        hipErrorInvalidDevice hipErrorInvalidContext hipErrorECCNotCorrectable
        hipErrorOperatingSystem hipErrorInvalidHandle hipErrorNotReady
        hipErrorIllegalAddress hipErrorLaunchTimeOut hipErrorContextIsDestroyed
        hipErrorAssert hipErrorHostMemoryAlreadyRegistered hipErrorHostMemoryNotRegistered
        hipErrorLaunchFailure hipErrorNotSupported hipErrorStreamCaptureUnsupported
        hipErrorStreamCaptureWrongThread hipDeviceAttributeCanMapHostMemory
        hipDeviceAttributeConcurrentManagedAccess hipDeviceAttributeManagedMemory
        hipMemcpyHostToDevice hipMemcpyDeviceToHost hipErrorInsufficientDriver
        MEMORY_TYPE_HOST_IN_5
    };
    let casts_or_after_5_4 = [
        "hipCpuDeviceId",
        "hipDeviceAttributeHostRegisterSupported",
        "MEMORY_TYPE_HOST_SINCE_6",
    ];
    compare(constants(Vendor::Rocm), &theirs, &casts_or_after_5_4);
}

#[test]
#[cfg(feature = "current-hip")]
fn current_hip_bindings_agree_on_what_changed_since_rocm_5() {
    use std::mem::offset_of;

    use accelerator_rocm::numbers as ours;
    use cubecl_hip_sys as theirs;

    assert_eq!(
        ours::hipDeviceAttributeHostRegisterSupported,
        theirs::hipDeviceAttribute_t_hipDeviceAttributeHostRegisterSupported
    );
    assert_eq!(
        ours::MEMORY_TYPE_HOST_SINCE_6,
        theirs::hipMemoryType_hipMemoryTypeHost
    );
    type Ours = ours::PointerAttributes;
    type Theirs = theirs::hipPointerAttribute_t;
    assert_eq!(size_of::<Ours>(), size_of::<Theirs>());
    assert_eq!(offset_of!(Ours, memory_type), offset_of!(Theirs, type_));
    assert_eq!(offset_of!(Ours, is_managed), offset_of!(Theirs, isManaged));
}
