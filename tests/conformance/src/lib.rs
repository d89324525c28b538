//! What the tests of the vendors' drivers share.
//!
//! `tests/drivers` runs them on the simulators. `tests/vendors` compares what they declare with
//! the vendors' headers, libraries and Rust bindings.

use accelerator_api::plugin::{LoadedDriver, Plugin};
use accelerator_api::{Result, library::Library};
use accelerator_runtime::{Declaration, Symbols};
use hostpin_testkit::Vendor;

/// The vendor's driver, compiled in.
pub fn plugin(vendor: Vendor) -> Plugin {
    let entry = match vendor {
        Vendor::Cuda => accelerator_cuda::entry,
        Vendor::Rocm => accelerator_rocm::entry,
        Vendor::Supa | Vendor::SupaLegacy => accelerator_supa::entry,
        Vendor::Npu => accelerator_npu::entry,
        Vendor::Xpu => accelerator_xpu::entry,
        Vendor::Musa => accelerator_musa::entry,
        Vendor::Maca => accelerator_maca::entry,
    };
    // SAFETY: `export_driver!` made each entry point.
    unsafe { Plugin::from_entry(vendor.driver(), entry) }.expect("a valid table")
}

/// Starts the vendor's driver on whatever library the environment leads to.
pub fn load(vendor: Vendor) -> Result<LoadedDriver> {
    plugin(vendor).load()
}

/// Every symbol that the vendor's driver looks up in `library`, or would in any.
pub fn declarations(vendor: Vendor, library: Option<&Library>) -> Vec<Declaration> {
    use accelerator_runtime::Vendor as _;
    let mut symbols = library.map(Symbols::new).unwrap_or_default();
    match vendor {
        Vendor::Cuda => _ = accelerator_cuda::vendor::Cuda::bind(&mut symbols),
        Vendor::Rocm => _ = accelerator_rocm::vendor::Hip::bind(&mut symbols),
        Vendor::Supa | Vendor::SupaLegacy => _ = accelerator_supa::vendor::Supa::bind(&mut symbols),
        Vendor::Npu => _ = accelerator_npu::api::Acl::bind(&mut symbols),
        Vendor::Xpu => _ = accelerator_xpu::api::LevelZero::bind(&mut symbols),
        Vendor::Musa | Vendor::Maca => panic!("there is no header to compare {vendor:?} with"),
    }
    symbols.declarations().to_vec()
}
