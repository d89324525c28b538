//! What a measurement ran on, so that no stand-in is taken for hardware.

use std::fmt;

use accelerator_api::library::Library;
use hostpin::{Accelerator, DriverInfo, Traits};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub(crate) struct Subject {
    driver: &'static str,
    device: u32,
    device_name: &'static str,
    library: String,
    simulated: bool,
    /// Why the figures say nothing about an accelerator, if they do not.
    pub(crate) caveat: Option<&'static str>,
}

impl Subject {
    pub(crate) fn of(accelerator: &Accelerator) -> Self {
        let library = DriverInfo::named(accelerator.driver())
            .and_then(|driver| driver.describe())
            .unwrap_or_default();
        let simulated = is_simulator(&library);
        let caveat = if simulated {
            Some("this is a simulator: its timing says nothing about a device")
        } else if accelerator.info().traits.contains(Traits::LOCK_ONLY) {
            Some("there is no accelerator: pinning is mlock, and copies stay in host memory")
        } else {
            None
        };
        Self {
            driver: accelerator.driver(),
            device: accelerator.ordinal(),
            device_name: &accelerator.info().name,
            library,
            simulated,
            caveat,
        }
    }
}

/// A vendor's driver describes its library as `VERSION (FILE)`. Not every vendor names its
/// devices, so a simulator is known by the controls that it exports.
fn is_simulator(description: &str) -> bool {
    let mut files = description
        .match_indices(" (")
        .filter_map(|(at, _)| description[at + 2..].strip_suffix(')'))
        .filter_map(Library::already_loaded);
    // SAFETY: the symbol is never called.
    files.any(|file| unsafe { file.symbol::<extern "C" fn()>("hostpin_sim_get") }.is_some())
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (driver, device, name) = (self.driver, self.device, self.device_name);
        writeln!(f, "driver    {driver}:{device} ({name})")?;
        self.caveat
            .map_or(Ok(()), |caveat| writeln!(f, "          {caveat}"))
    }
}
