//! The drivers that this process knows: compiled in, found in `HOSTPIN_DRIVER_PATH`, or added.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use accelerator_api::DeviceInfo;
use accelerator_api::plugin::{LoadedDriver, Plugin};
use parking_lot::Mutex;

use super::Device;
use super::builtin::BUILT_IN;
use crate::base::process::{self, vendor_call};
use crate::base::{Error, ErrorKind, Result};

/// Where a driver came from.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriverSource {
    /// It is compiled into hostpin.
    BuiltIn,
    /// It is the plugin in this file.
    File(PathBuf),
    /// The program passed it to [`add_driver`].
    Added,
}

impl fmt::Display for DriverSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn => f.write_str("built-in"),
            Self::File(path) => path.display().fmt(f),
            Self::Added => f.write_str("added by the program"),
        }
    }
}

pub(crate) struct Driver {
    pub(crate) name: String,
    pub(super) source: DriverSource,
    pub(super) plugin: Result<Plugin>,
    loaded: OnceLock<Result<LoadedDriver>>,
    /// Each device has a lock of its own, since opening one can take seconds.
    devices: Mutex<BTreeMap<u32, Arc<Mutex<Option<&'static Device>>>>>,
    /// Why the latest attempt to open a device failed, if it did.
    refusal: Mutex<Option<Error>>,
}

/// In the order in which a name is looked up: a working plugin, a broken one, the built-in.
static CATALOG: LazyLock<Mutex<Vec<&'static Driver>>> = LazyLock::new(|| Mutex::new(discover()));

impl Driver {
    fn new(
        name: &str,
        source: DriverSource,
        plugin: accelerator_api::Result<Plugin>,
    ) -> &'static Self {
        Box::leak(Box::new(Self {
            name: name.to_ascii_lowercase(),
            source,
            plugin: plugin.map_err(Error::from),
            loaded: OnceLock::new(),
            devices: Mutex::default(),
            refusal: Mutex::default(),
        }))
    }

    pub(super) fn all() -> Result<Vec<&'static Self>> {
        process::check()?;
        Ok(CATALOG.lock().clone())
    }

    pub(super) fn load(&self) -> Result<&LoadedDriver> {
        process::check()?;
        let loaded = self.loaded.get_or_init(|| {
            let plugin = self.plugin.as_ref().map_err(Error::clone)?;
            process::watch();
            let loaded = vendor_call(|| plugin.load())?;
            process::watch();
            match vendor_call(|| loaded.device_count())? {
                0 => Err(Error::new(ErrorKind::Unavailable, "it found no device")),
                _ => Ok(loaded),
            }
        });
        loaded
            .as_ref()
            .map_err(|why| why.clone().with_kind(ErrorKind::Unavailable))
    }

    pub(super) fn open(&'static self, ordinal: u32) -> Result<&'static Device> {
        let loaded = self.load()?;
        let slot = Arc::clone(self.devices.lock().entry(ordinal).or_default());
        let mut slot = slot.lock();
        if let Some(device) = *slot {
            return Ok(device);
        }
        let opened = vendor_call(|| loaded.open(ordinal))
            .map_err(|why| why.with_kind(ErrorKind::Unavailable));
        process::watch();
        let device = opened.and_then(|opened| Device::new(self, opened));
        *self.refusal.lock() = device.as_ref().err().cloned();
        Ok(slot.insert(device?))
    }
}

fn discover() -> Vec<&'static Driver> {
    let folders = std::env::var_os("HOSTPIN_DRIVER_PATH").unwrap_or_default();
    // An empty entry would mean the current folder, which nobody named.
    let folders = std::env::split_paths(&folders).filter(|folder| !folder.as_os_str().is_empty());
    let (mut working, mut broken) = (Vec::new(), Vec::new());
    let has = |drivers: &[&Driver], name: &str| {
        drivers
            .iter()
            .any(|driver| driver.name.eq_ignore_ascii_case(name))
    };
    for path in folders.flat_map(|folder| files_in(&folder)) {
        let Some(name) = Plugin::name_of(&path).filter(|name| !has(&working, name)) else {
            continue;
        };
        // SAFETY: the user vouched for the folder's plugins by naming it.
        let plugin = unsafe { Plugin::from_file(&path) };
        let list = if plugin.is_ok() {
            &mut working
        } else {
            &mut broken
        };
        list.push(Driver::new(name, DriverSource::File(path.clone()), plugin));
    }
    let built_in = BUILT_IN
        .iter()
        .filter(|(name, _)| !has(&working, name))
        .map(|&(name, entry)| {
            // SAFETY: `export_driver!` made these entry points.
            Driver::new(name, DriverSource::BuiltIn, unsafe {
                Plugin::from_entry(name, entry)
            })
        });
    broken.extend(built_in);
    working.extend(broken);
    working
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).inspect_err(|why| {
        log::warn!(
            "HOSTPIN_DRIVER_PATH: cannot read {}: {why}",
            folder.display()
        )
    });
    let mut files: Vec<_> = entries
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    files.sort();
    files
}

/// A driver that hostpin knows, whether or not it works here.
#[derive(Clone, Copy)]
pub struct DriverInfo(&'static Driver);

// No user's code runs under a driver's locks, so a panic leaves nothing there half changed.
impl std::panic::UnwindSafe for DriverInfo {}
impl std::panic::RefUnwindSafe for DriverInfo {}

impl DriverInfo {
    /// The driver that [`Accelerator::open`](crate::Accelerator::open) would use for `name`.
    pub fn named(name: &str) -> Result<Self> {
        super::select::find(name).map(Self)
    }

    /// Its name, in lower case.
    pub fn name(&self) -> &'static str {
        &self.0.name
    }

    /// Where it came from.
    pub fn source(&self) -> &'static DriverSource {
        &self.0.source
    }

    /// Its table, or why its file is no usable plugin.
    pub fn plugin(&self) -> Result<&'static Plugin> {
        self.0.plugin.as_ref().map_err(Error::clone)
    }

    pub(crate) fn drives(&self, device: &Device) -> bool {
        std::ptr::eq(self.0, device.driver)
    }

    /// Why it is chosen only by name, if it is.
    pub(crate) fn only_by_name(&self) -> Option<Error> {
        let refusal = super::select::default_device(self.0).err();
        refusal.filter(|why| why.kind() == ErrorKind::Unsupported)
    }

    /// Why the latest attempt to open one of its devices failed, if it did.
    pub(crate) fn failure_to_open(&self) -> Option<Error> {
        self.0.refusal.lock().clone()
    }

    /// Starts the driver, and describes its vendor's library.
    pub fn describe(&self) -> Result<String> {
        let loaded = self.0.load()?;
        vendor_call(|| Ok(loaded.describe()))
    }

    /// Starts the driver, and lists its devices without opening any.
    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let loaded = self.0.load()?;
        vendor_call(|| {
            (0..loaded.device_count()?)
                .map(|ordinal| loaded.device_info(ordinal))
                .collect()
        })
    }
}

impl fmt::Debug for DriverInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.source())
    }
}

/// Every known driver, in the order in which [`Accelerator::auto`](crate::Accelerator::auto) tries
/// them. None is started.
pub fn drivers() -> Result<Vec<DriverInfo>> {
    Ok(super::select::by_priority()?
        .into_iter()
        .map(DriverInfo)
        .collect())
}

/// Makes a driver known, in place of any of its name that has not been started.
pub fn add_driver(plugin: Plugin) -> Result<()> {
    process::check()?;
    let mut catalog = CATALOG.lock();
    let name = plugin.name().to_owned();
    if catalog
        .iter()
        .any(|driver| driver.name == name && matches!(driver.loaded.get(), Some(Ok(_))))
    {
        return Err(Error::new(
            ErrorKind::InUse,
            format!("a driver called {name} has already been started"),
        ));
    }
    catalog.retain(|driver| driver.name != name);
    catalog.insert(0, Driver::new(&name, DriverSource::Added, Ok(plugin)));
    Ok(())
}
