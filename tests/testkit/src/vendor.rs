//! The simulated vendor libraries and how a driver is pointed at each.

use std::path::PathBuf;

/// A vendor library that has a simulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Vendor {
    /// NVIDIA's driver API.
    Cuda,
    /// AMD's HIP runtime.
    Rocm,
    /// Biren's current runtime.
    Supa,
    /// Biren's SDK 1.x runtime.
    SupaLegacy,
    /// Huawei's Ascend runtime.
    Npu,
    /// Intel's Level Zero loader.
    Xpu,
    /// Moore Threads' runtime.
    Musa,
    /// MetaX's runtime.
    Maca,
}

impl Vendor {
    /// Every simulator.
    pub const EVERY: [Self; 8] = [
        Self::Cuda,
        Self::Rocm,
        Self::Supa,
        Self::SupaLegacy,
        Self::Npu,
        Self::Xpu,
        Self::Musa,
        Self::Maca,
    ];

    /// The simulators of the built-in drivers that copy, and that register any range of bytes.
    pub const ALL: [Self; 4] = [Self::Cuda, Self::Rocm, Self::Supa, Self::SupaLegacy];

    /// The name of the driver that loads this library.
    pub fn driver(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
            Self::Supa | Self::SupaLegacy => "supa",
            Self::Npu => "npu",
            Self::Xpu => "xpu",
            Self::Musa => "musa",
            Self::Maca => "maca",
        }
    }

    /// Whether that driver is a plugin, and not built in.
    pub fn is_plugin(self) -> bool {
        matches!(self, Self::Musa | Self::Maca)
    }

    /// The environment variable that names the library's file.
    pub fn variable(self) -> &'static str {
        match self {
            Self::Cuda => "HOSTPIN_CUDA_LIBRARY",
            Self::Rocm => "HOSTPIN_ROCM_LIBRARY",
            Self::Supa | Self::SupaLegacy => "HOSTPIN_SUPA_LIBRARY",
            Self::Npu => "HOSTPIN_NPU_LIBRARY",
            Self::Xpu => "HOSTPIN_XPU_LIBRARY",
            Self::Musa => "HOSTPIN_MUSA_LIBRARY",
            Self::Maca => "HOSTPIN_MACA_LIBRARY",
        }
    }

    /// The library's soname, which is also the simulator's file name.
    pub fn soname(self) -> &'static str {
        match self {
            Self::Cuda => "libcuda.so.1",
            Self::Rocm => "libamdhip64.so.6",
            Self::Supa => "libsupart.so.2",
            Self::SupaLegacy => "libsupa-runtime.so.1",
            Self::Npu => "libascendcl.so",
            Self::Xpu => "libze_loader.so.1",
            Self::Musa => "libmusart.so",
            Self::Maca => "libmcruntime.so",
        }
    }

    /// The simulator's file, built on first need.
    pub fn library(self) -> PathBuf {
        crate::simulators_dir().join(self.soname())
    }

    /// The crate that builds the simulator.
    pub fn package(self) -> &'static str {
        match self {
            Self::Cuda => "simulator-cuda",
            Self::Rocm => "simulator-hip",
            Self::Supa => "simulator-supa",
            Self::SupaLegacy => "simulator-supa-legacy",
            Self::Npu => "simulator-ascend",
            Self::Xpu => "simulator-level-zero",
            Self::Musa => "simulator-musa",
            Self::Maca => "simulator-maca",
        }
    }
}
