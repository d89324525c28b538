//! Has a C compiler check every signature, constant and struct against the real headers.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use accelerator_cuda::numbers::CopyAttributes;
use accelerator_rocm::numbers::PointerAttributes;
use hostpin_conformance::declarations;
use hostpin_testkit::Vendor;

use crate::installed;
use crate::shape::shape;

/// Each shared constant's name in `cuda.h` and in HIP's headers.
const SHARED: [(&str, &str, &str); 38] = [
    (
        "PORTABLE",
        "CU_MEMHOSTREGISTER_PORTABLE",
        "hipHostRegisterPortable",
    ),
    (
        "PORTABLE",
        "CU_MEMHOSTALLOC_PORTABLE",
        "hipHostMallocPortable",
    ),
    (
        "MAPPED",
        "CU_MEMHOSTREGISTER_DEVICEMAP",
        "hipHostRegisterMapped",
    ),
    ("MAPPED", "CU_MEMHOSTALLOC_DEVICEMAP", "hipHostMallocMapped"),
    (
        "STREAM_NON_BLOCKING",
        "CU_STREAM_NON_BLOCKING",
        "hipStreamNonBlocking",
    ),
    (
        "EVENT_BLOCKING_SYNC",
        "CU_EVENT_BLOCKING_SYNC",
        "hipEventBlockingSync",
    ),
    (
        "EVENT_NO_TIMING",
        "CU_EVENT_DISABLE_TIMING",
        "hipEventDisableTiming",
    ),
    (
        "CAPTURE_MODE_RELAXED",
        "CU_STREAM_CAPTURE_MODE_RELAXED",
        "hipStreamCaptureModeRelaxed",
    ),
    (
        "CAPTURE_STATUS_NONE",
        "CU_STREAM_CAPTURE_STATUS_NONE",
        "hipStreamCaptureStatusNone",
    ),
    (
        "ATTACH_GLOBAL",
        "CU_MEM_ATTACH_GLOBAL",
        "hipMemAttachGlobal",
    ),
    ("HOST_DEVICE", "CU_DEVICE_CPU", "hipCpuDeviceId"),
    (
        "SET_READ_MOSTLY",
        "CU_MEM_ADVISE_SET_READ_MOSTLY",
        "hipMemAdviseSetReadMostly",
    ),
    (
        "UNSET_READ_MOSTLY",
        "CU_MEM_ADVISE_UNSET_READ_MOSTLY",
        "hipMemAdviseUnsetReadMostly",
    ),
    (
        "SET_PREFERRED_LOCATION",
        "CU_MEM_ADVISE_SET_PREFERRED_LOCATION",
        "hipMemAdviseSetPreferredLocation",
    ),
    (
        "UNSET_PREFERRED_LOCATION",
        "CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION",
        "hipMemAdviseUnsetPreferredLocation",
    ),
    (
        "SET_ACCESSED_BY",
        "CU_MEM_ADVISE_SET_ACCESSED_BY",
        "hipMemAdviseSetAccessedBy",
    ),
    (
        "UNSET_ACCESSED_BY",
        "CU_MEM_ADVISE_UNSET_ACCESSED_BY",
        "hipMemAdviseUnsetAccessedBy",
    ),
    (
        "INVALID_VALUE",
        "CUDA_ERROR_INVALID_VALUE",
        "hipErrorInvalidValue",
    ),
    (
        "OUT_OF_MEMORY",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "hipErrorOutOfMemory",
    ),
    (
        "NOT_INITIALIZED",
        "CUDA_ERROR_NOT_INITIALIZED",
        "hipErrorNotInitialized",
    ),
    (
        "DEINITIALIZED",
        "CUDA_ERROR_DEINITIALIZED",
        "hipErrorDeinitialized",
    ),
    ("NO_DEVICE", "CUDA_ERROR_NO_DEVICE", "hipErrorNoDevice"),
    (
        "INVALID_DEVICE",
        "CUDA_ERROR_INVALID_DEVICE",
        "hipErrorInvalidDevice",
    ),
    (
        "INVALID_CONTEXT",
        "CUDA_ERROR_INVALID_CONTEXT",
        "hipErrorInvalidContext",
    ),
    (
        "ECC_UNCORRECTABLE",
        "CUDA_ERROR_ECC_UNCORRECTABLE",
        "hipErrorECCNotCorrectable",
    ),
    (
        "OPERATING_SYSTEM",
        "CUDA_ERROR_OPERATING_SYSTEM",
        "hipErrorOperatingSystem",
    ),
    (
        "INVALID_HANDLE",
        "CUDA_ERROR_INVALID_HANDLE",
        "hipErrorInvalidHandle",
    ),
    ("NOT_READY", "CUDA_ERROR_NOT_READY", "hipErrorNotReady"),
    (
        "ILLEGAL_ADDRESS",
        "CUDA_ERROR_ILLEGAL_ADDRESS",
        "hipErrorIllegalAddress",
    ),
    (
        "LAUNCH_TIMEOUT",
        "CUDA_ERROR_LAUNCH_TIMEOUT",
        "hipErrorLaunchTimeOut",
    ),
    (
        "CONTEXT_DESTROYED",
        "CUDA_ERROR_CONTEXT_IS_DESTROYED",
        "hipErrorContextIsDestroyed",
    ),
    ("ASSERT", "CUDA_ERROR_ASSERT", "hipErrorAssert"),
    (
        "ALREADY_REGISTERED",
        "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
        "hipErrorHostMemoryAlreadyRegistered",
    ),
    (
        "NOT_REGISTERED",
        "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
        "hipErrorHostMemoryNotRegistered",
    ),
    (
        "LAUNCH_FAILED",
        "CUDA_ERROR_LAUNCH_FAILED",
        "hipErrorLaunchFailure",
    ),
    (
        "NOT_SUPPORTED",
        "CUDA_ERROR_NOT_SUPPORTED",
        "hipErrorNotSupported",
    ),
    (
        "FIRST_CAPTURE_ERROR",
        "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        "hipErrorStreamCaptureUnsupported",
    ),
    (
        "LAST_CAPTURE_ERROR",
        "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD",
        "hipErrorStreamCaptureWrongThread",
    ),
];

/// Every constant that the vendor's driver uses, under the vendor's name.
pub fn constants(vendor: Vendor) -> Vec<(&'static str, i64)> {
    let is_cuda = vendor == Vendor::Cuda;
    let own = if is_cuda {
        accelerator_cuda::numbers::CONSTANTS
    } else {
        accelerator_rocm::numbers::CONSTANTS
    };
    let mut all = own.to_vec();
    for &(name, value) in accelerator_runtime::numbers::CONSTANTS {
        let rows: Vec<_> = SHARED.iter().filter(|row| row.0 == name).collect();
        assert!(!rows.is_empty(), "{name} has no vendor's name here");
        all.extend(
            rows.iter()
                .map(|row| (if is_cuda { row.1 } else { row.2 }, value)),
        );
    }
    all
}

/// How a header spells the types that differ between vendors.
pub struct Dialect {
    pub vendor: Vendor,
    pub prelude: &'static str,
    pub status: &'static str,
    /// The C types that may stand for each reduced type of the vendor's own.
    pub types: &'static [(&'static str, &'static [&'static str])],
}

const CUDA: Dialect = Dialect {
    vendor: Vendor::Cuda,
    // This stops the header from renaming functions, so each name is the exported symbol's.
    prelude: "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n",
    status: "CUresult",
    types: &[
        ("stream", &["CUstream"]),
        ("event", &["CUevent"]),
        ("context", &["CUcontext"]),
        ("struct", &["CUmemcpyAttributes"]),
    ],
};

const HIP: Dialect = Dialect {
    vendor: Vendor::Rocm,
    prelude: "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>\n\
              #define MEMORY_TYPE_HOST_IN_5 hipMemoryTypeHost\n",
    status: "hipError_t",
    types: &[
        ("stream", &["hipStream_t"]),
        ("event", &["hipEvent_t"]),
        ("struct", &["hipPointerAttribute_t"]),
    ],
};

impl Dialect {
    /// The C types that are passed exactly as `reduced` is.
    fn spellings(&self, reduced: &str) -> Vec<String> {
        let base = reduced.trim_end_matches('*');
        let spellings: &[&str] = match base {
            "address" => &["void*", "const void*", "unsigned long long"],
            "char" => &["char", "const char"],
            "int" => &["int", self.status],
            "size" => &["size_t"],
            _ => &[base],
        };
        let own = self.types.iter().find(|entry| entry.0 == base);
        let spellings = own.map_or(spellings, |entry| entry.1);
        spellings
            .iter()
            .map(|c| format!("{c}{}", &reduced[base.len()..]))
            .collect()
    }

    pub fn has_signature(&self, name: &str, signature: &str) -> String {
        let mut types = shape(signature);
        let results = self.spellings(&types.pop().unwrap());
        let mut lists = vec![Vec::new()];
        for reduced in &types {
            let grow = |list: &Vec<String>| {
                let longer = |c| [list.clone(), vec![c]].concat();
                self.spellings(reduced)
                    .into_iter()
                    .map(longer)
                    .collect::<Vec<_>>()
            };
            lists = lists.iter().flat_map(grow).collect();
        }
        let mut condition = "0".to_owned();
        for (result, list) in results
            .iter()
            .flat_map(|r| lists.iter().map(move |l| (r, l)))
        {
            let list = if list.is_empty() {
                "void".to_owned()
            } else {
                list.join(", ")
            };
            write!(
                condition,
                "\n || __builtin_types_compatible_p(__typeof__({name}), {result}({list}))"
            )
            .unwrap();
        }
        condition
    }

    /// Every claim of the driver's as a labelled C condition, but the constants in `later`.
    fn claims(
        &self,
        later: &[&str],
        size: usize,
        fields: &[(&str, usize)],
    ) -> Vec<(String, String)> {
        let structure = &*self.spellings("struct").remove(0);
        let functions = declarations(self.vendor, None).into_iter();
        let functions = functions.map(|f| (f.name, self.has_signature(f.name, f.signature)));
        let values = constants(self.vendor)
            .into_iter()
            .filter(|(name, _)| !later.contains(name));
        let values = values.map(|(name, value)| (name, format!("(long long)({name}) == {value}")));
        let fields = (fields.iter())
            .map(|&(name, at)| (name, format!("offsetof({structure}, {name}) == {at}")));
        let size = (structure, format!("sizeof({structure}) == {size}"));
        let all = functions.chain(values).chain(fields).chain([size]);
        all.map(|(label, condition)| (label.to_owned(), condition))
            .collect()
    }

    fn compile(&self, include: &Path, claims: &[(String, String)]) -> Result<(), String> {
        let mut source = format!("#include <stddef.h>\n{}", self.prelude);
        for (label, condition) in claims {
            writeln!(source, "_Static_assert({condition}, \"{label} differs\");").unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("claims.c");
        std::fs::write(&file, source).unwrap();
        let mut compiler = Command::new("cc");
        compiler
            .args(["-fsyntax-only", "-w", "-isystem"])
            .args([include, &file]);
        let output = compiler.output().unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8_lossy(&output.stderr).into_owned())
        }
    }

    pub fn check(&self, include: &Path, claims: &[(String, String)], register: &str) {
        self.compile(include, claims)
            .unwrap_or_else(|errors| panic!("{errors}"));
        println!("{} claims hold", claims.len());

        let swapped = self.has_signature(register, "fn(*mut c_void, u32, usize) -> i32");
        let errors = self
            .compile(include, &[("control".to_owned(), swapped)])
            .unwrap_err();
        assert!(errors.contains("control differs"), "{errors}");
    }
}

#[test]
#[ignore = "needs the real header"]
fn cuda_h_agrees() {
    let fields = [
        ("srcAccessOrder", offset_of!(CopyAttributes, source_order)),
        ("srcLocHint", offset_of!(CopyAttributes, source_hint)),
        ("dstLocHint", offset_of!(CopyAttributes, destination_hint)),
        ("flags", offset_of!(CopyAttributes, flags)),
    ];
    let include = installed("CONFORMANCE_CUDA", "targets/x86_64-linux/include");
    let claims = CUDA.claims(&[], size_of::<CopyAttributes>(), &fields);
    CUDA.check(&include, &claims, "cuMemHostRegister_v2");
}

#[test]
#[ignore = "needs the real headers"]
fn hip_5_headers_agree() {
    let fields = [
        ("memoryType", offset_of!(PointerAttributes, memory_type)),
        ("isManaged", offset_of!(PointerAttributes, is_managed)),
    ];
    // These came with ROCm 6, and are checked against its bindings.
    let later = [
        "hipDeviceAttributeHostRegisterSupported",
        "MEMORY_TYPE_HOST_SINCE_6",
    ];
    let include = installed("CONFORMANCE_ROCM_5", "usr/include");
    let claims = HIP.claims(&later, size_of::<PointerAttributes>(), &fields);
    HIP.check(&include, &claims, "hipHostRegister");
}
