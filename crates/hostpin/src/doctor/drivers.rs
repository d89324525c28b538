//! Asks every driver about itself, without opening a device.

use accelerator_api::{Capabilities, DeviceInfo};

use super::{Device, Driver, Requirement};
use crate::base::system::System;
use crate::base::{Error, Result};
use crate::driver::{Accelerator, DriverInfo};

pub(super) fn survey(system: &System, chosen: Option<Accelerator>) -> Result<Vec<Driver>> {
    let describe = |driver| describe(driver, system, chosen);
    Ok(crate::driver::drivers()?
        .into_iter()
        .map(describe)
        .collect())
}

fn describe(driver: DriverInfo, system: &System, chosen: Option<Accelerator>) -> Driver {
    let selected = chosen.is_some_and(|chosen| driver.drives(chosen.0));
    let listed = driver.devices();
    let failure = listed.as_ref().err().cloned();
    let failure = failure.or_else(|| driver.failure_to_open());
    let infos = listed.unwrap_or_default();
    let by_name = driver.plugin().is_ok_and(|plugin| plugin.priority() < 0)
        || (infos.first()).is_some_and(|info| !info.capabilities.contains(Capabilities::COPIES));
    let reason = match (&failure, chosen) {
        _ if selected => "selected".into(),
        (Some(failure), _) => failure.to_string(),
        _ if by_name => "chosen only by name".into(),
        (None, Some(chosen)) => format!("usable, but {} is selected", chosen.driver()),
        (None, None) => "usable, but a named choice never falls back".into(),
    };
    Driver {
        name: driver.name().to_owned(),
        available: selected || failure.is_none(),
        reason,
        source: driver.source().to_string(),
        library: driver.describe().ok().filter(|text| !text.is_empty()),
        devices: (0..)
            .zip(infos)
            .map(|(ordinal, info)| device(ordinal, info, system))
            .collect(),
    }
}

fn device(ordinal: u32, info: DeviceInfo, system: &System) -> Device {
    Device {
        ordinal,
        numa_node: info.pci_id.as_deref().and_then(|id| system.node_of_pci(id)),
        memory_bytes: info.total_memory,
        max_registration_bytes: info.max_registration.map(|bytes| bytes as u64),
        capabilities: info.capabilities.names().collect(),
        name: info.name,
        pci_id: info.pci_id,
    }
}

/// `NAME` or `NAME:NUMBER`.
pub(super) struct Choice<'a> {
    text: &'a str,
    name: &'a str,
    ordinal: u32,
}

impl<'a> Choice<'a> {
    pub(super) fn read(text: &'a str) -> Result<Self> {
        let text = text.trim();
        let (name, ordinal) = text.split_once(':').unwrap_or((text, "0"));
        match (name.trim(), ordinal.trim().parse()) {
            (name, Ok(ordinal)) if !name.is_empty() => Ok(Self {
                text,
                name,
                ordinal,
            }),
            _ => Err(Error::invalid(format!(
                "{text:?} names no device; write NAME or NAME:NUMBER"
            ))),
        }
    }

    /// `refusal` is the selected device, if it would not pin, with its error.
    pub(super) fn judge(
        &self,
        drivers: &[Driver],
        refusal: Option<(Accelerator, Error)>,
    ) -> Requirement {
        let refusal = refusal.filter(|(it, _)| it.driver().eq_ignore_ascii_case(self.name));
        let found = refusal.map_or_else(|| self.find(drivers), |(_, error)| Err(error));
        let (usable, reason) = match found {
            Ok(driver) if driver.available && self.ordinal as usize >= driver.devices.len() => {
                let count = driver.devices.len();
                (
                    false,
                    format!("it has no device {}, only {count} from 0", self.ordinal),
                )
            }
            Ok(driver) => (driver.available, driver.reason.clone()),
            Err(error) => (false, error.to_string()),
        };
        Requirement {
            driver: self.text.to_ascii_lowercase(),
            usable,
            reason,
        }
    }

    /// A broken plugin and a built-in driver may share a name, which then means the plugin.
    fn find<'d>(&self, drivers: &'d [Driver]) -> Result<&'d Driver> {
        let meant = DriverInfo::named(self.name)?;
        let source = meant.source().to_string();
        let same = |driver: &&Driver| driver.name == meant.name() && driver.source == source;
        let replaced = || Error::invalid("it was replaced while it was examined");
        drivers.iter().find(same).ok_or_else(replaced)
    }
}
