//! What the `npu` and `xpu` drivers declare, against CANN's and Level Zero's headers.

use std::mem::offset_of;

use accelerator_npu::numbers as acl;
use accelerator_xpu::numbers as ze;
use hostpin_conformance::declarations;
use hostpin_testkit::Vendor;

use crate::headers::Dialect;
use crate::installed;

/// A label, and a C condition.
type Claim = (String, String);

const ASCEND: Dialect = Dialect {
    vendor: Vendor::Npu,
    prelude: "#include <acl/acl.h>\n",
    status: "aclError",
    types: &[
        ("address", &["void*", "const void*", "uint64_t"]),
        ("stream", &["aclrtStream"]),
        ("event", &["aclrtEvent"]),
        ("context", &["aclrtContext"]),
        ("struct", &["aclrtPtrAttributes"]),
        ("PackageVersion", &["aclCANNPackageVersion"]),
    ],
};

const LEVEL_ZERO: Dialect = Dialect {
    vendor: Vendor::Xpu,
    prelude: "#include <level_zero/ze_api.h>\n",
    status: "ze_result_t",
    types: &[
        (
            "Handle",
            &[
                "ze_driver_handle_t",
                "ze_device_handle_t",
                "ze_context_handle_t",
            ],
        ),
        ("Extension", &["ze_driver_extension_properties_t"]),
        (
            "FlagsDesc",
            &["const ze_context_desc_t", "const ze_host_mem_alloc_desc_t"],
        ),
        ("DeviceProperties", &["ze_device_properties_t"]),
        ("PciProperties", &["ze_pci_ext_properties_t"]),
        (
            "AllocationProperties",
            &["ze_memory_allocation_properties_t"],
        ),
    ],
};

/// Claims that a Rust struct has a C struct's size, and that these members are in the same places.
macro_rules! layout {
    ($rust:ty as $c:ident $(, $($field:ident).+ as $member:ident)*) => {{
        let c = stringify!($c);
        let condition = [
            format!("sizeof({c}) == {}", size_of::<$rust>()),
            $(format!("offsetof({c}, {}) == {}", stringify!($member), offset_of!($rust, $($field).+))),*
        ];
        (c.to_owned(), condition.join(" && "))
    }};
}

fn functions_and_constants(dialect: &Dialect, constants: &[(&str, i64)]) -> Vec<Claim> {
    let functions = declarations(dialect.vendor, None).into_iter();
    let functions = functions.map(|f| (f.name, dialect.has_signature(f.name, f.signature)));
    let values =
        (constants.iter()).map(|&(name, value)| (name, format!("(long long)({name}) == {value}")));
    let all = functions.chain(values);
    all.map(|(name, condition)| (name.to_owned(), condition))
        .collect()
}

#[test]
#[ignore = "needs the real headers"]
fn canns_headers_agree() {
    let mut claims = functions_and_constants(&ASCEND, acl::CONSTANTS);
    // This one is in the runtime's published source, and not yet in a header that installs.
    claims.retain(|claim| claim.0 != "aclrtDeviceGetPCIBusId");
    // Some statuses are variables, which C cannot read in an assertion, so their text is compared.
    let include = installed("CONFORMANCE_ASCEND", "");
    let base = std::fs::read_to_string(include.join("acl/acl_base_rt.h")).unwrap();
    for (name, value) in acl::CONSTANTS {
        if base.contains(&format!("static const int {name} = {value};")) {
            claims.retain(|claim| claim.0 != *name);
        }
    }
    let place = offset_of!(acl::PointerAttributes, location);
    claims.extend([
        layout!(
            acl::PointerAttributes as aclrtPtrAttributes,
            page_size as pageSize
        ),
        layout!(acl::PackageVersion as aclCANNPackageVersion),
        (
            "location".into(),
            format!("offsetof(aclrtPtrAttributes, location.type) == {place}"),
        ),
        (
            "version".into(),
            "offsetof(aclCANNPackageVersion, version) == 0".into(),
        ),
    ]);
    ASCEND.check(&include, &claims, "aclrtHostRegisterV2");
}

#[test]
#[ignore = "needs the real header"]
fn ze_api_h_agrees() {
    /// What came with the extension that maps host memory, which an older header lacks.
    const OF_THE_EXTENSION: [&str; 4] = [
        "ZE_HOST_MEM_ALLOC_FLAG_MEM_READ_ONLY",
        "ZE_MEMORY_TYPE_HOST_IMPORTED",
        "ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC",
        "ze_external_memmap_sysmem_ext_desc_t",
    ];
    let mut claims = functions_and_constants(&LEVEL_ZERO, ze::CONSTANTS);
    claims.extend([
        layout!(
            ze::FlagsDesc as ze_context_desc_t,
            header.next as pNext,
            flags as flags
        ),
        layout!(
            ze::FlagsDesc as ze_host_mem_alloc_desc_t,
            header.next as pNext,
            flags as flags
        ),
        layout!(
            ze::MemmapDesc as ze_external_memmap_sysmem_ext_desc_t,
            memory as pSystemMemory,
            size as size
        ),
        layout!(
            ze::Extension as ze_driver_extension_properties_t,
            name as name
        ),
        layout!(
            ze::DeviceProperties as ze_device_properties_t,
            device_type as type, max_allocation as maxMemAllocSize, uuid as uuid, name as name
        ),
        layout!(
            ze::PciProperties as ze_pci_ext_properties_t,
            address as address
        ),
        layout!(ze::AllocationProperties as ze_memory_allocation_properties_t, memory_type as type),
    ]);
    let include = installed("CONFORMANCE_LEVEL_ZERO_1_8", "usr/include");
    let header = std::fs::read_to_string(include.join("level_zero/ze_api.h")).unwrap();
    claims.retain(|(name, _)| !OF_THE_EXTENSION.contains(&&**name) || header.contains(name));
    LEVEL_ZERO.check(&include, &claims, "zeMemAllocHost");
}
