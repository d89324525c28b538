//! A stand-in for Biren's `libsupart.so.2`.
//!
//! Biren's status numbers are not public. These are made up, and unlike CUDA's, so that a driver
//! which leans on a number fails. Names that no source gives follow CUDA's runtime.

use simulator_core::{Family, Profile, Status, runtime};

static SUPA: Profile = Profile {
    family: Family::Supa,
    name: "supa",
    version: 2000,
    success: c"supaSuccess",
    statuses: &[
        (Status::InvalidValue, 5001, c"supaErrorInvalidValue"),
        (Status::OutOfMemory, 5002, c"supaErrorMemoryAllocation"),
        (
            Status::NotInitialized,
            5003,
            c"supaErrorInitializationError",
        ),
        (Status::Deinitialized, 5004, c"supaErrorRuntimeUnloading"),
        (
            Status::InsufficientDriver,
            5005,
            c"supaErrorInsufficientDriver",
        ),
        (Status::NoDevice, 5006, c"supaErrorNoDevice"),
        (Status::InvalidDevice, 5007, c"supaErrorInvalidDevice"),
        (
            Status::InvalidHandle,
            5008,
            c"supaErrorInvalidResourceHandle",
        ),
        (Status::NotReady, 5009, c"supaErrorNotReady"),
        (Status::IllegalAddress, 5010, c"supaErrorIllegalAddress"),
        (
            Status::AlreadyRegistered,
            5011,
            c"supaErrorHostMemoryAlreadyRegistered",
        ),
        (
            Status::NotRegistered,
            5012,
            c"supaErrorHostMemoryNotRegistered",
        ),
        (Status::NotPermitted, 5013, c"supaErrorNotPermitted"),
        (Status::NotSupported, 5014, c"supaErrorNotSupported"),
        (
            Status::CaptureUnsupported,
            5015,
            c"supaErrorStreamCaptureUnsupported",
        ),
        (
            Status::CaptureInvalidated,
            5016,
            c"supaErrorStreamCaptureInvalidated",
        ),
        (
            Status::CaptureIsolation,
            5017,
            c"supaErrorStreamCaptureIsolation",
        ),
        (Status::CapturedEvent, 5018, c"supaErrorCapturedEvent"),
        (Status::Unknown, 5019, c"supaErrorUnknown"),
        // These arise only when injected by number.
        (Status::Code(5020), 5020, c"supaErrorInvalidDevicePointer"),
        (Status::Code(5021), 5021, c"supaErrorOutOfMemory"),
        (Status::Code(5022), 5022, c"supaErrorNotInitialized"),
        (Status::Code(5023), 5023, c"supaErrorDeinitialized"),
        (Status::Code(5024), 5024, c"supaErrorLaunchFailure"),
        (Status::Code(5025), 5025, c"supaErrorLaunchTimeout"),
    ],
};

runtime! { SUPA, "supa";
    register HostRegister(address: usize, len: usize, flags: u32) =>
        memory::register(address, len, flags);
    host_alloc HostAlloc(out: Out<usize>, len: usize, flags: u32) =>
        out.set(memory::allocate(Kind::Host, len, flags)?);
}

/// From the driver layer, which the runtime's library loads.
#[unsafe(no_mangle)]
unsafe extern "C" fn suDevicePrimaryCtxGetState(
    dev: i32,
    flags: Out<u32>,
    active: Out<i32>,
) -> i32 {
    let told = device::has_context(dev).and_then(|has| flags.set(0).and(active.set(has.into())));
    told.is_err().into()
}
