//! The functions of `libze_loader.so.1`, and the GPUs that they list.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Mutex;

use accelerator_api::{Error, ErrorKind, Result};
use accelerator_runtime::{Search, Symbols, function};

use crate::numbers::*;

pub(crate) const SEARCH: Search = Search {
    variable: "HOSTPIN_XPU_LIBRARY",
    sonames: &["libze_loader.so.1"],
    bundled_as: &[],
    homes: &[],
    folders: &["/usr/local/lib"],
};

/// Calls one of the loader's functions, and explains a failure.
macro_rules! call {
    ($function:expr $(, $argument:expr)*) => {
        $function.get().and_then(|function| match function($($argument),*) {
            0 => Ok(()),
            status => Err(accelerator_api::Error::new(crate::numbers::kind(status), $function.name())
                .with_code(status, crate::numbers::name(status))),
        })
    };
}
pub(crate) use call;

/// One of the loader's drivers, devices or contexts.
#[derive(Debug, Clone, Copy, Default)]
#[repr(transparent)]
pub struct Handle(u64);

/// A GPU, with the driver that it belongs to.
#[derive(Debug)]
pub(crate) struct Gpu {
    pub driver: Handle,
    pub device: Handle,
    /// Whether its driver has the extension that maps host memory.
    pub maps: bool,
    /// The context that every opening of the device shares. It is never destroyed.
    pub context: Mutex<Option<Handle>>,
}

/// The loader's functions, and the GPUs of all its drivers in the order in which it lists them.
#[derive(Debug)]
pub struct LevelZero {
    init: function!(u32),
    drivers: function!(*mut u32, *mut Handle),
    version: function!(Handle, *mut u32),
    extensions: function!(Handle, *mut u32, *mut Extension),
    devices: function!(Handle, *mut u32, *mut Handle),
    properties: function!(Handle, *mut DeviceProperties),
    pub(crate) pci: function!(Handle, *mut PciProperties),
    pub(crate) create_context: function!(Handle, *const FlagsDesc, u32, *mut Handle, *mut Handle),
    pub(crate) alloc_host: function!(Handle, *const FlagsDesc, usize, usize, *mut *mut c_void),
    pub(crate) free: function!(Handle, *mut c_void),
    pub(crate) allocation: function!(Handle, u64, *mut AllocationProperties, *mut Handle),
    pub(crate) gpus: Vec<Gpu>,
}

impl LevelZero {
    /// Looks up the functions, and calls none.
    pub fn bind(symbols: &mut Symbols<'_>) -> Self {
        // SAFETY: each field's type is the signature that `ze_api.h` gives that symbol.
        unsafe {
            Self {
                init: symbols.core("zeInit"),
                drivers: symbols.core("zeDriverGet"),
                version: symbols.core("zeDriverGetApiVersion"),
                extensions: symbols.core("zeDriverGetExtensionProperties"),
                devices: symbols.core("zeDeviceGet"),
                properties: symbols.core("zeDeviceGetProperties"),
                pci: symbols.optional("zeDevicePciGetPropertiesExt"),
                create_context: symbols.core("zeContextCreateEx"),
                alloc_host: symbols.core("zeMemAllocHost"),
                free: symbols.core("zeMemFree"),
                allocation: symbols.core("zeMemGetAllocProperties"),
                gpus: Vec::new(),
            }
        }
    }

    /// Starts the loader, finds the GPUs, and names the version of the first one's driver.
    pub(crate) fn start(&mut self) -> Result<String> {
        // SAFETY: it takes only a number.
        unsafe { call!(self.init, ZE_INIT_FLAG_GPU_ONLY) }.map_err(|why| match why.code() {
            // The loader gives this both for a missing driver and for a driver with no device.
            ZE_RESULT_ERROR_UNINITIALIZED => Error::new(ErrorKind::NoDevice, why.call())
                .with_code(why.code(), why.code_name())
                .with_message("no device found, or Intel's GPU driver is not installed"),
            _ => why,
        })?;
        // SAFETY: `list` gives room for as many as it counts.
        let drivers = list(Handle::default(), |count, all| unsafe {
            call!(self.drivers, count, all)
        })?;
        for driver in drivers {
            let gpus = self.gpus_of(driver)?;
            self.gpus.extend(gpus);
        }
        let no_device = || Error::new(ErrorKind::NoDevice, self.devices.name());
        let (first, mut version) = (self.gpus.first().ok_or_else(no_device)?, 0);
        // SAFETY: the loader gave the driver, and `version` is writable.
        unsafe { call!(self.version, first.driver, &mut version) }?;
        let name = format!("Level Zero {}.{}", version >> 16, version & 0xffff);
        Ok(match first.maps {
            true => name,
            false => format!("{name}, which cannot register memory without {MEMMAP_EXTENSION}"),
        })
    }

    fn gpus_of(&self, driver: Handle) -> Result<Vec<Gpu>> {
        let blank = Extension {
            name: [0; _],
            version: 0,
        };
        // SAFETY: the loader gave the driver, and `list` gives room for as many as it counts.
        let (extensions, devices) = unsafe {
            (
                list(blank, |count, all| {
                    call!(self.extensions, driver, count, all)
                })?,
                list(Handle::default(), |count, all| {
                    call!(self.devices, driver, count, all)
                })?,
            )
        };
        let maps = extensions
            .iter()
            .any(|it| text(&it.name) == MEMMAP_EXTENSION);
        let mut gpus = Vec::new();
        for device in devices {
            // If a framework started the loader first, it lists other kinds of device too.
            if self.properties(device)?.device_type == ZE_DEVICE_TYPE_GPU {
                gpus.push(Gpu {
                    driver,
                    device,
                    maps,
                    context: Mutex::default(),
                });
            }
        }
        Ok(gpus)
    }

    pub(crate) fn properties(&self, device: Handle) -> Result<DeviceProperties> {
        let mut properties = DeviceProperties::new(ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
        // SAFETY: the loader gave the device, and `properties` is writable.
        unsafe { call!(self.properties, device, &mut properties) }?;
        Ok(properties)
    }
}

/// Asks once for the count, and then for that many items.
fn list<T: Clone>(blank: T, ask: impl Fn(*mut u32, *mut T) -> Result<()>) -> Result<Vec<T>> {
    let mut count = 0;
    ask(&mut count, ptr::null_mut())?;
    let mut items = vec![blank; count as usize];
    if count > 0 {
        ask(&mut count, items.as_mut_ptr())?;
    }
    items.truncate(count as usize);
    Ok(items)
}

/// The text in a struct's array, or nothing if it is not terminated.
pub(crate) fn text(bytes: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(bytes).unwrap_or_default();
    text.to_string_lossy().into_owned()
}
