//! The table's functions that load a driver, and list and open its devices.

use std::ffi::c_char;

use super::{Opaque, forward, guard};
use crate::Driver;
use crate::abi::{RawDeviceInfo, RawError, write_text};

/// Keeps `value` for the life of the process, reachable so that leak checkers stay quiet.
fn keep<T: Send + Sync + 'static>(value: T) -> Opaque {
    static KEPT: std::sync::Mutex<Vec<&'static (dyn Send + Sync)>> =
        std::sync::Mutex::new(Vec::new());
    let kept: &'static T = Box::leak(Box::new(value));
    KEPT.lock().unwrap_or_else(|e| e.into_inner()).push(kept);
    std::ptr::from_ref(kept).cast_mut().cast()
}

pub(super) unsafe extern "C" fn load<D: Driver>(driver: *mut Opaque, error: *mut RawError) -> i32 {
    // SAFETY: the loader keeps the rules stated at the top of the parent module.
    unsafe { guard(error, || D::load().map(|loaded| driver.write(keep(loaded)))) }
}

pub(super) unsafe extern "C" fn describe<D: Driver>(
    driver: Opaque,
    text: *mut c_char,
    capacity: usize,
    error: *mut RawError,
) -> i32 {
    forward!(
        error,
        [driver],
        if capacity != 0 {
            // A loader in C need not have initialised the buffer, and a slice must be.
            text.write_bytes(0, capacity);
            write_text(
                std::slice::from_raw_parts_mut(text, capacity),
                &driver.describe(),
            );
        }
    )
}

pub(super) unsafe extern "C" fn device_count<D: Driver>(
    driver: Opaque,
    count: *mut u32,
    error: *mut RawError,
) -> i32 {
    forward!(error, [driver], count.write(driver.device_count()?))
}

pub(super) unsafe extern "C" fn device_info<D: Driver>(
    driver: Opaque,
    ordinal: u32,
    out: *mut RawDeviceInfo,
    error: *mut RawError,
) -> i32 {
    forward!(error, [driver], {
        let info = driver.device_info(ordinal)?;
        // An older loader's struct is shorter, so ours is filled in and as much as fits is copied.
        let mut raw = RawDeviceInfo {
            size: (*out).size,
            capabilities: info.capabilities.bits(),
            traits: info.traits.bits(),
            alignment: info.alignment,
            max_registration: info.max_registration.unwrap_or(0),
            total_memory: info.total_memory.unwrap_or(0),
            name: [0; _],
            pci_id: [0; _],
            max_registration_count: info.max_registration_count.unwrap_or(0),
        };
        write_text(&mut raw.name, &info.name);
        write_text(&mut raw.pci_id, info.pci_id.as_deref().unwrap_or(""));
        let shared = raw.size.min(size_of::<RawDeviceInfo>());
        out.cast::<u8>().copy_from((&raw const raw).cast(), shared);
    })
}

pub(super) unsafe extern "C" fn open<D: Driver>(
    driver: Opaque,
    ordinal: u32,
    device: *mut Opaque,
    error: *mut RawError,
) -> i32 {
    forward!(error, [driver], device.write(keep(driver.open(ordinal)?)))
}
