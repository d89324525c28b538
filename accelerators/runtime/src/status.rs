//! What a status means, judged by the name that the vendor's library gives it.

use accelerator_api::ErrorKind;

/// The meaning of a status whose name holds the text. The first match counts.
const KINDS: [(&str, ErrorKind); 24] = [
    // SUPA's SDK 1.x spells it `AlreadyRegisted`.
    ("AlreadyRegist", ErrorKind::AlreadyRegistered),
    ("NotRegist", ErrorKind::NotRegistered),
    ("Capture", ErrorKind::Capturing),
    ("InvalidValue", ErrorKind::InvalidValue),
    ("InvalidDevicePointer", ErrorKind::InvalidValue),
    ("Handle", ErrorKind::InvalidValue),
    ("MemoryAllocation", ErrorKind::OutOfMemory),
    ("OutOfMemory", ErrorKind::OutOfMemory),
    ("NoDevice", ErrorKind::NoDevice),
    ("InvalidDevice", ErrorKind::NoDevice),
    ("NotSupported", ErrorKind::Unsupported),
    ("NotPermitted", ErrorKind::NotPermitted),
    ("OperatingSystem", ErrorKind::NotPermitted),
    ("InsufficientDriver", ErrorKind::Unavailable),
    ("InitializationError", ErrorKind::Unavailable),
    ("NotInitialized", ErrorKind::Unavailable),
    ("Unloading", ErrorKind::ShuttingDown),
    ("Deinitialized", ErrorKind::ShuttingDown),
    ("IllegalAddress", ErrorKind::DeviceLost),
    ("LaunchFail", ErrorKind::DeviceLost),
    ("LaunchTimeout", ErrorKind::DeviceLost),
    ("Uncorrectable", ErrorKind::DeviceLost),
    ("ContextIsDestroyed", ErrorKind::DeviceLost),
    ("Assert", ErrorKind::DeviceLost),
];

pub(crate) fn kind_by_name(name: &str) -> ErrorKind {
    let known = KINDS.iter().find(|(part, _)| name.contains(part));
    known.map_or(ErrorKind::Other, |(_, kind)| *kind)
}
