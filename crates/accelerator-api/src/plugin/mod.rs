//! The program's side of the ABI: a [`Plugin`] is found, then loaded, then its devices are opened.
//!
//! Finding a plugin starts no vendor library. Nothing is ever unloaded or closed.

mod device;

use std::ffi::{CStr, c_char, c_void};
use std::mem::offset_of;
use std::path::Path;
use std::ptr;

pub use device::OpenDevice;

use crate::abi::{ABI_VERSION, Entry, Loader, RawDeviceInfo, RawError, Table, read_text};
use crate::library::Library;
use crate::{Capabilities, DeviceInfo, Error, ErrorKind, Result, Traits};

/// A driver that has been found, and not yet started.
#[derive(Debug, Clone)]
pub struct Plugin {
    name: String,
    table: Table,
}

impl Plugin {
    /// The `NAME` in `libaccelerator_NAME.so`, if `path` is named so.
    pub fn name_of(path: &Path) -> Option<&str> {
        let name = path
            .file_name()?
            .to_str()?
            .strip_prefix("libaccelerator_")?
            .strip_suffix(".so")?;
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
        (!name.is_empty() && name.chars().all(allowed)).then_some(name)
    }

    /// A driver that is compiled in.
    ///
    /// # Safety
    ///
    /// `entry` and its table keep the rules of [`abi`](crate::abi), as those made by
    /// [`export_driver!`](crate::export_driver) do.
    pub unsafe fn from_entry(name: &str, entry: Entry) -> Result<Self> {
        static LOADER: Loader = loader(None);
        // SAFETY: the caller vouches for the entry point.
        unsafe { Self::enter(name, entry, &LOADER) }.map_err(|why| unusable(&name, &why))
    }

    /// The plugin in the file `path`, which must be named `libaccelerator_NAME.so`.
    ///
    /// # Safety
    ///
    /// The file's code runs in this process, and is trusted to keep the rules of
    /// [`abi`](crate::abi) if it exports an entry point.
    pub unsafe fn from_file(path: &Path) -> Result<Self> {
        static LOADER: Loader = loader(Some(log_for_plugin));
        let fail = |why: &str| unusable(&path.display(), why);
        let name = Self::name_of(path).ok_or_else(|| fail("not named libaccelerator_NAME.so"))?;
        // A bare file name would be looked for on the library path instead.
        let absolute = std::path::absolute(path).map_err(|why| fail(&why.to_string()))?;
        // SAFETY: the caller trusts the file.
        let library = unsafe { Library::open(absolute) }
            .map_err(|why| Error::new(ErrorKind::Unavailable, "").with_message(why.message()))?;
        let symbol = format!("accelerator_{name}_entry");
        // SAFETY: the ABI gives a symbol of this name this type.
        let entry = unsafe { library.symbol::<Entry>(&symbol) }.ok_or_else(|| {
            fail(&format!(
                "not a hostpin plugin: it does not export {symbol}"
            ))
        })?;
        // SAFETY: the caller trusts the file.
        unsafe { Self::enter(name, entry, &LOADER) }.map_err(|why| fail(&why))
    }

    unsafe fn enter(name: &str, entry: Entry, loader: &'static Loader) -> Result<Self, String> {
        // SAFETY: the callers vouch for the entry point, and the loader lives for ever.
        let theirs = unsafe { entry(loader) };
        if theirs.is_null() {
            return Err("its entry point returned no table".into());
        }
        // SAFETY: every version of the table begins with these two fields.
        let (size, version) = unsafe { ((*theirs).size, (*theirs).abi_version) };
        if version != ABI_VERSION {
            return Err(format!(
                "built for plugin ABI version {version}, but this program speaks version {ABI_VERSION}"
            ));
        }
        if size < offset_of!(Table, is_registered) || !size.is_multiple_of(align_of::<Table>()) {
            return Err(format!(
                "its table claims an impossible size of {size} bytes"
            ));
        }
        let mut table = Table::default();
        let known = size.min(size_of::<Table>());
        // SAFETY: both tables hold `known` bytes of whole fields, in which any bits are valid.
        unsafe { ptr::copy_nonoverlapping(theirs.cast::<u8>(), (&raw mut table).cast(), known) };
        let required = [
            ("device_count", table.device_count.is_some()),
            ("device_info", table.device_info.is_some()),
            ("open", table.open.is_some()),
            ("register_host_memory", table.register_host_memory.is_some()),
            (
                "unregister_host_memory",
                table.unregister_host_memory.is_some(),
            ),
        ];
        if let Some((missing, _)) = required.iter().find(|(_, present)| !present) {
            return Err(format!("its table lacks the required function {missing}"));
        }
        Ok(Self {
            name: name.to_ascii_lowercase(),
            table,
        })
    }

    /// The driver's name, in lower case.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its [priority](crate::Driver::PRIORITY).
    pub fn priority(&self) -> i32 {
        self.table.priority
    }

    /// Starts the vendor's library.
    pub fn load(&self) -> Result<LoadedDriver> {
        let mut handle = ptr::null_mut();
        if self.table.load.is_some() {
            // SAFETY: the table was vouched for, and the result goes to a live local.
            invoke("load", self.table.load, |load, error| unsafe {
                load(&mut handle, error)
            })?;
        }
        Ok(LoadedDriver {
            table: self.table,
            handle: Handle(handle),
        })
    }
}

/// A driver's or a device's opaque pointer.
#[derive(Debug, Clone, Copy)]
struct Handle(*mut c_void);

// SAFETY: the ABI lets any thread call a driver, and the pointer is only ever handed back to it.
unsafe impl Send for Handle {}
// SAFETY: as above, and calls may be concurrent.
unsafe impl Sync for Handle {}

/// A driver whose vendor library has started.
#[derive(Debug, Clone)]
pub struct LoadedDriver {
    table: Table,
    handle: Handle,
}

impl LoadedDriver {
    /// The vendor's library and its version, or nothing if the driver does not say.
    pub fn describe(&self) -> String {
        let mut text = [0; 1024];
        // SAFETY: the handle is the driver's own, and the buffer is as long as stated.
        let said = invoke("describe", self.table.describe, |describe, error| unsafe {
            describe(self.handle.0, text.as_mut_ptr(), text.len(), error)
        });
        said.map(|()| read_text(&text)).unwrap_or_default()
    }

    /// How many devices there are.
    pub fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        invoke(
            "device_count",
            self.table.device_count,
            // SAFETY: the handle is the driver's own, and the result goes to a live local.
            |device_count, error| unsafe { device_count(self.handle.0, &mut count, error) },
        )?;
        Ok(count)
    }

    /// The facts about a device, without opening it.
    pub fn device_info(&self, ordinal: u32) -> Result<DeviceInfo> {
        let count = self.device_count()?;
        if ordinal >= count {
            let message = format!("there is no device {ordinal}: the driver has {count}");
            return Err(Error::new(ErrorKind::NoDevice, "").with_message(message));
        }
        // SAFETY: the struct holds only integers.
        let mut raw: RawDeviceInfo = unsafe { std::mem::zeroed() };
        raw.size = size_of::<RawDeviceInfo>();
        invoke(
            "device_info",
            self.table.device_info,
            // SAFETY: the handle is the driver's own, the device exists, and `raw` is a live local.
            |device_info, error| unsafe { device_info(self.handle.0, ordinal, &mut raw, error) },
        )?;
        Ok(DeviceInfo {
            name: read_text(&raw.name),
            pci_id: Some(read_text(&raw.pci_id)).filter(|id| !id.is_empty()),
            total_memory: Some(raw.total_memory).filter(|&bytes| bytes != 0),
            capabilities: Capabilities::from_bits_truncate(raw.capabilities),
            traits: Traits::from_bits_truncate(raw.traits),
            alignment: raw.alignment.max(1),
            max_registration: Some(raw.max_registration).filter(|&bytes| bytes != 0),
            max_registration_count: Some(raw.max_registration_count).filter(|&count| count != 0),
        })
    }

    /// Opens a device.
    pub fn open(&self, ordinal: u32) -> Result<OpenDevice> {
        let info = self.device_info(ordinal)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the handle is the driver's own, the device exists, and the result goes to a local.
        invoke("open", self.table.open, |open, error| unsafe {
            open(self.handle.0, ordinal, &mut handle, error)
        })?;
        Ok(OpenDevice {
            driver: self.clone(),
            handle: Handle(handle),
            ordinal,
            info,
        })
    }
}

const fn loader(log: Option<unsafe extern "C" fn(u32, *const c_char)>) -> Loader {
    Loader {
        size: size_of::<Loader>(),
        abi_version: ABI_VERSION,
        log,
    }
}

unsafe extern "C" fn log_for_plugin(level: u32, message: *const c_char) {
    if message.is_null() {
        return;
    }
    let level = log::Level::iter().find(|&known| known as u32 == level);
    // SAFETY: the ABI has plugins pass a C string.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    let level = level.unwrap_or(log::Level::Trace);
    crate::contain(|| log::log!(target: "hostpin::plugin", level, "{message}"));
}

fn unusable(what: &dyn std::fmt::Display, why: &str) -> Error {
    Error::new(ErrorKind::Unavailable, "").with_message(format!("{what}: {why}"))
}

/// Calls a function of the table if it is there, and reads its error if it fails.
fn invoke<F>(
    name: &str,
    function: Option<F>,
    call: impl FnOnce(F, &mut RawError) -> i32,
) -> Result<()> {
    let function = function.ok_or_else(|| Error::unsupported(name))?;
    // SAFETY: the struct holds only integers.
    let mut raw: RawError = unsafe { std::mem::zeroed() };
    raw.size = size_of::<RawError>();
    let status = call(function, &mut raw);
    if status == 0 {
        return Ok(());
    }
    let call = Some(read_text(&raw.call)).filter(|call| !call.is_empty());
    Err(Error::new(
        ErrorKind::from_status(status),
        call.unwrap_or_else(|| name.to_owned()),
    )
    .with_code(raw.code, read_text(&raw.code_name))
    .with_message(read_text(&raw.message)))
}
