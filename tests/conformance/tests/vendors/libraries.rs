//! The drivers on the vendors' real libraries. With no GPU, each must give its own true reason.

use std::path::{Path, PathBuf};

use accelerator_api::library::Library;
use accelerator_api::{Error, ErrorKind};
use hostpin_conformance::{declarations, load};
use hostpin_testkit::{Isolated, Vendor, require};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::installed;

/// Checks that every symbol resolves, and hands `check` the reason why the driver cannot start.
fn refusal(vendor: Vendor, file: PathBuf, check: impl FnOnce(Error)) {
    let isolated = Isolated::new().env(vendor.variable(), &file);
    isolated
        .env("LD_LIBRARY_PATH", file.parent().unwrap())
        .run(|| {
            // SAFETY: it is the vendor's library.
            let library = unsafe { Library::open(&file) }.unwrap();
            let mut missing = declarations(vendor, Some(&library));
            missing.retain(|symbol| !symbol.found);
            assert!(missing.is_empty(), "{missing:#?}");

            let sign = match vendor {
                Vendor::Cuda => "/proc/driver/nvidia",
                Vendor::Rocm => "/dev/kfd",
                _ => "/sys/class/drm/renderD128",
            };
            require(
                !Path::new(sign).exists(),
                "a machine without the vendor's device",
            );
            // Under root, NVIDIA's library would leave a device file in /dev, even with no GPU.
            let mut sets = capabilities(None).unwrap();
            sets.effective.remove(CapabilitySet::MKNOD);
            set_capabilities(None, sets).unwrap();
            let why = load(vendor).unwrap_err();
            assert!(why.message().contains(file.to_str().unwrap()), "{why}");
            check(why);
        });
}

fn no_device(call: &str, name: &str) -> impl FnOnce(Error) {
    move |why| {
        let said = (why.kind(), why.call(), why.code(), why.code_name());
        assert_eq!(said, (ErrorKind::NoDevice, call, 100, name), "{why}");
    }
}

#[test]
#[ignore = "needs the real library"]
fn the_real_cuda_driver_finds_no_device() {
    let file = installed("CONFORMANCE_CUDA", "cuda-compat/libcuda.so.1");
    refusal(
        Vendor::Cuda,
        file,
        no_device("cuInit", "CUDA_ERROR_NO_DEVICE"),
    );
}

#[test]
#[ignore = "needs the real library"]
fn a_forked_child_survives_after_the_real_cuda_driver_failed_to_start() {
    let file = installed("CONFORMANCE_CUDA", "cuda-compat/libcuda.so.1");
    refusal(Vendor::Cuda, file, |why| {
        let mut status = -1;
        // SAFETY: the process has no other busy thread, and the child leaves through `_exit`.
        unsafe {
            match libc::fork() {
                0 => libc::_exit((load(Vendor::Cuda).err() != Some(why)).into()),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
    });
}

#[test]
#[ignore = "needs the real library"]
fn the_toolkit_stub_is_called_a_stub() {
    let file = installed(
        "CONFORMANCE_CUDA",
        "targets/x86_64-linux/lib/stubs/libcuda.so",
    );
    refusal(Vendor::Cuda, file, |why| {
        assert_eq!((why.kind(), why.code()), (ErrorKind::Unavailable, 34));
        assert!(why.message().contains("toolkit's stub"), "{why}");
    });
}

#[test]
#[ignore = "needs the real library"]
fn the_real_hip_5_finds_no_device() {
    let file = installed(
        "CONFORMANCE_ROCM_5",
        "usr/lib/x86_64-linux-gnu/libamdhip64.so.5",
    );
    refusal(
        Vendor::Rocm,
        file,
        no_device("hipGetDeviceCount", "hipErrorNoDevice"),
    );
}

#[test]
#[ignore = "needs the real library"]
fn the_real_hip_6_finds_no_device() {
    let file = installed("CONFORMANCE_ROCM_6", "lib/libamdhip64.so.6");
    refusal(
        Vendor::Rocm,
        file,
        no_device("hipGetDeviceCount", "hipErrorNoDevice"),
    );
}

#[test]
#[ignore = "needs the real libraries"]
fn the_real_level_zero_loaders_find_no_device() {
    let old = installed(
        "CONFORMANCE_LEVEL_ZERO_1_8",
        "usr/lib/x86_64-linux-gnu/libze_loader.so.1",
    );
    for file in [
        old,
        installed("CONFORMANCE_LEVEL_ZERO", "lib/libze_loader.so.1"),
    ] {
        refusal(Vendor::Xpu, file, |why| {
            let said = (why.kind(), why.call(), why.code_name());
            assert_eq!(
                said,
                (
                    ErrorKind::NoDevice,
                    "zeInit",
                    "ZE_RESULT_ERROR_UNINITIALIZED"
                ),
                "{why}"
            );
        });
    }
}
