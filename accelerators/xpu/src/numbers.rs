//! Level Zero's numbers and structs. The conformance suite checks them against its header.

#![allow(missing_docs, reason = "each member is the header's in that place")]

use std::ffi::c_void;

use accelerator_api::ErrorKind;
use accelerator_runtime::Status;

accelerator_runtime::constants! {
    ZE_INIT_FLAG_GPU_ONLY: u32 = 1;
    ZE_DEVICE_TYPE_GPU: u32 = 1;
    ZE_HOST_MEM_ALLOC_FLAG_MEM_READ_ONLY: u32 = 1 << 4;
    ZE_MEMORY_TYPE_HOST: u32 = 1;
    ZE_MEMORY_TYPE_HOST_IMPORTED: u32 = 4;
    ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES: u32 = 0x3;
    ZE_STRUCTURE_TYPE_CONTEXT_DESC: u32 = 0xd;
    ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC: u32 = 0x16;
    ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES: u32 = 0x17;
    ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES: u32 = 0x1_0008;
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC: u32 = 0x2_0037;

    ZE_RESULT_ERROR_DEVICE_LOST: Status = 0x7000_0001;
    ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY: Status = 0x7000_0002;
    ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY: Status = 0x7000_0003;
    ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET: Status = 0x7000_0006;
    ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS: Status = 0x7001_0000;
    ZE_RESULT_ERROR_UNINITIALIZED: Status = 0x7800_0001;
    ZE_RESULT_ERROR_UNSUPPORTED_FEATURE: Status = 0x7800_0003;
    ZE_RESULT_ERROR_INVALID_ARGUMENT: Status = 0x7800_0004;
    ZE_RESULT_ERROR_INVALID_NULL_HANDLE: Status = 0x7800_0005;
    ZE_RESULT_ERROR_UNSUPPORTED_SIZE: Status = 0x7800_0009;
    ZE_RESULT_ERROR_UNKNOWN: Status = 0x7fff_fffe;
}

/// The extension that maps host memory for a device.
pub const MEMMAP_EXTENSION: &str = "ZE_extension_external_memmap_sysmem";

/// How every descriptor and set of properties begins.
#[derive(Debug)]
#[repr(C)]
pub struct Header {
    pub structure_type: u32,
    pub next: *const c_void,
}

/// `ze_context_desc_t` and `ze_host_mem_alloc_desc_t`, which have one layout.
#[derive(Debug)]
#[repr(C)]
pub struct FlagsDesc {
    pub header: Header,
    pub flags: u32,
}

/// `ze_external_memmap_sysmem_ext_desc_t`.
#[derive(Debug)]
#[repr(C)]
pub struct MemmapDesc {
    pub header: Header,
    pub memory: *mut c_void,
    pub size: u64,
}

/// `ze_driver_extension_properties_t`.
#[derive(Debug, Clone)]
#[repr(C)]
pub struct Extension {
    pub name: [u8; 256],
    pub version: u32,
}

/// `ze_device_properties_t`.
#[derive(Debug)]
#[repr(C)]
pub struct DeviceProperties {
    pub header: Header,
    pub device_type: u32,
    unused: [u32; 5],
    pub max_allocation: u64,
    also_unused: [u64; 6],
    pub uuid: [u8; 16],
    pub name: [u8; 256],
}

/// `ze_pci_ext_properties_t`.
#[derive(Debug)]
#[repr(C)]
pub struct PciProperties {
    pub header: Header,
    /// The domain, the bus, the device and the function.
    pub address: [u32; 4],
    unused: [u64; 2],
}

/// `ze_memory_allocation_properties_t`.
#[derive(Debug)]
#[repr(C)]
pub struct AllocationProperties {
    pub header: Header,
    pub memory_type: u32,
    unused: [u64; 2],
}

/// Gives each struct a `new`, which sets its type and leaves the rest zero.
macro_rules! typed {
    ($($name:ident),*) => {$(
        impl $name {
            pub(crate) fn new(structure_type: u32) -> Self {
                // SAFETY: it holds only numbers and raw pointers, for which zeros are valid.
                let mut new: Self = unsafe { std::mem::zeroed() };
                new.header.structure_type = structure_type;
                new
            }
        }
    )*};
}

typed!(
    FlagsDesc,
    MemmapDesc,
    DeviceProperties,
    PciProperties,
    AllocationProperties
);

/// What a status means.
pub(crate) fn kind(status: Status) -> ErrorKind {
    match status {
        ZE_RESULT_ERROR_DEVICE_LOST | ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET => {
            ErrorKind::DeviceLost
        }
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY | ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY => {
            ErrorKind::OutOfMemory
        }
        ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS => ErrorKind::NotPermitted,
        ZE_RESULT_ERROR_UNINITIALIZED => ErrorKind::Unavailable,
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE => ErrorKind::Unsupported,
        ZE_RESULT_ERROR_INVALID_ARGUMENT
        | ZE_RESULT_ERROR_INVALID_NULL_HANDLE
        | ZE_RESULT_ERROR_UNSUPPORTED_SIZE => ErrorKind::InvalidValue,
        _ => ErrorKind::Other,
    }
}

/// The header's name for a status, which the loader has no call to give.
pub(crate) fn name(status: Status) -> &'static str {
    let mut statuses = CONSTANTS
        .iter()
        .filter(|entry| entry.0.starts_with("ZE_RESULT_"));
    (statuses.find(|entry| entry.1 == status.into())).map_or("", |entry| entry.0)
}
