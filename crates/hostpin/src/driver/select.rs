//! Chooses a driver and a device. A choice that was named never falls back.

use std::cmp::Reverse;
use std::sync::OnceLock;

use accelerator_api::{Capabilities, Traits};

use super::builtin::{ONLY_SUGGESTED, deepspeed_names};
use super::{Choice, Device, Driver, DriverSource};
use crate::base::process::{self, vendor_call};
use crate::base::{Error, ErrorKind, Result, config};

/// The device that a [`Choice`] means.
pub(crate) fn named(choice: &str) -> Result<&'static Device> {
    let choice = Choice::read(choice)?;
    let driver = find(choice.driver)?;
    config::current()?;
    (choice.ordinal())
        .and_then(|ordinal| driver.open(ordinal))
        .map_err(|why| why.context(format_args!("driver {} is unavailable", driver.name)))
}

/// The device that the environment asks for, or else the best one, and why it was chosen.
pub(crate) fn auto() -> Result<(&'static Device, &'static str)> {
    static CHOSEN: OnceLock<(&Device, String)> = OnceLock::new();
    process::check()?;
    let (device, why) = match CHOSEN.get() {
        Some(chosen) => chosen,
        None => choose().map(|chosen| CHOSEN.get_or_init(|| chosen))?,
    };
    Ok((device, why))
}

fn choose() -> Result<(&'static Device, String)> {
    // A bad setting is no driver's fault, and must not start them all in turn.
    config::current()?;
    if let Some(choice) = variable("HOSTPIN_DRIVER") {
        let why = format!("HOSTPIN_DRIVER={choice}");
        return Ok((named(&choice).map_err(|error| error.context(&why))?, why));
    }
    if let Some(name) = variable("DS_ACCELERATOR") {
        let why = format!("DS_ACCELERATOR={name}");
        let name = name.to_ascii_lowercase();
        let meant: Vec<_> = deepspeed_names(&name).into_iter().flat_map(find).collect();
        let problem = match meant[..] {
            [] => "names no driver that hostpin has".to_owned(),
            [driver] if ONLY_SUGGESTED.contains(&&*name) => {
                // Whoever supplies a plugin of that name means it, whether or not it copies.
                let opened = match driver.source {
                    DriverSource::BuiltIn => open_unnamed(driver),
                    _ => driver.open(0),
                };
                match opened {
                    Ok(device) => return Ok((device, why)),
                    Err(error) => format!("names a driver that is not used ({error})"),
                }
            }
            _ => {
                let device = first_working(meant, |driver| driver.open(0));
                return Ok((device.map_err(|error| error.context(&why))?, why));
            }
        };
        log::warn!("{why} {problem}; choosing one automatically");
    }
    let device = first_working(by_priority()?, open_unnamed)?;
    Ok((device, "the first that works, by priority".into()))
}

fn open_unnamed(driver: &'static Driver) -> Result<&'static Device> {
    driver.open(default_device(driver)?)
}

/// The device that a driver offers when nobody has named it: its first that is not software. The
/// error is `Unsupported` if the driver is chosen only by name.
pub(super) fn default_device(driver: &Driver) -> Result<u32> {
    let by_name = |why: &str| {
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("{why}chosen only by name"),
        ))
    };
    if priority(driver) < 0 {
        return by_name("");
    }
    let loaded = driver.load()?;
    for ordinal in 0..vendor_call(|| loaded.device_count())? {
        let info = vendor_call(|| loaded.device_info(ordinal))?;
        if info.traits.contains(Traits::SOFTWARE) {
            continue;
        }
        return match info.capabilities.contains(Capabilities::COPIES) {
            true => Ok(ordinal),
            false => by_name("it cannot copy, so it is "),
        };
    }
    by_name("its devices are software, so it is ")
}

fn first_working(
    drivers: Vec<&'static Driver>,
    open: impl Fn(&'static Driver) -> Result<&'static Device>,
) -> Result<&'static Device> {
    let mut error = Error::new(ErrorKind::Unavailable, "no driver is usable");
    if drivers.is_empty() {
        return Err(
            error.and("none is compiled in, and HOSTPIN_DRIVER_PATH names no folder with a plugin")
        );
    }
    for driver in drivers {
        let why = match open(driver) {
            Ok(device) => return Ok(device),
            Err(why) => why,
        };
        let absent = why.driver_kind() == Some(accelerator_api::ErrorKind::Absent);
        let normal = absent || why.kind() == ErrorKind::Unsupported;
        let level = if normal {
            log::Level::Debug
        } else {
            log::Level::Warn
        };
        log::log!(level, "driver {} is not used: {why}", driver.name);
        error = error.and(format_args!("{}: {why}", driver.name));
    }
    Err(error)
}

pub(super) fn find(name: &str) -> Result<&'static Driver> {
    let all = Driver::all()?;
    let found = all
        .iter()
        .find(|driver| driver.name.eq_ignore_ascii_case(name.trim()));
    found.copied().ok_or_else(|| {
        let names: Vec<_> = all.iter().map(|driver| driver.name.as_str()).collect();
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        Error::new(
            ErrorKind::UnknownDriver,
            format!("unknown driver {name:?} (known: {known}); a plugin's folder goes in HOSTPIN_DRIVER_PATH"),
        )
    })
}

pub(super) fn by_priority() -> Result<Vec<&'static Driver>> {
    let mut all = Driver::all()?;
    all.sort_by_key(|driver| Reverse(priority(driver)));
    Ok(all)
}

/// A broken plugin comes first, so that its warning is not lost behind a driver that works.
fn priority(driver: &Driver) -> i32 {
    driver
        .plugin
        .as_ref()
        .map_or(i32::MAX, |plugin| plugin.priority())
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}
