//! The drivers that are compiled in. This is the only place where hostpin names a vendor.

use accelerator_api::abi::Entry;

pub(super) const BUILT_IN: &[(&str, Entry)] = &[
    #[cfg(feature = "supa")]
    ("supa", accelerator_supa::entry),
    #[cfg(feature = "cuda")]
    ("cuda", accelerator_cuda::entry),
    #[cfg(feature = "rocm")]
    ("rocm", accelerator_rocm::entry),
    #[cfg(feature = "npu")]
    ("npu", accelerator_npu::entry),
    #[cfg(feature = "host")]
    ("host", accelerator_host::entry),
    #[cfg(feature = "xpu")]
    ("xpu", accelerator_xpu::entry),
];

/// The drivers that `DS_ACCELERATOR` only suggests. Programs that set it to these names
/// rely on getting some driver that copies, so one that is absent or cannot copy is passed over.
pub(super) const ONLY_SUGGESTED: [&str; 2] = ["npu", "xpu"];

/// The drivers that a value of `DS_ACCELERATOR` may mean, best first.
pub(super) fn deepspeed_names(name: &str) -> Vec<&str> {
    match name {
        "cpu" => vec!["host"],
        "cuda" => vec!["cuda", "rocm", "maca"],
        other => vec![other],
    }
}
