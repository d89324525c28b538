//! Asks every driver about itself, without opening a device.

use accelerator_api::DeviceInfo;

use super::{Device, Driver, Requirement};
use crate::base::system::System;
use crate::base::{Error, Result};
use crate::driver::{Accelerator, Choice, DriverInfo};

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
    let obstacle = failure.clone().or_else(|| driver.only_by_name());
    let infos = listed.unwrap_or_default();
    let reason = match (obstacle, chosen) {
        _ if selected => "selected".into(),
        (Some(obstacle), _) => obstacle.to_string(),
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

/// A driver or device that must be usable.
pub(super) struct Required<'a> {
    text: &'a str,
    choice: Choice<'a>,
}

impl<'a> Required<'a> {
    pub(super) fn read(text: &'a str) -> Result<Self> {
        let (text, choice) = (text.trim(), Choice::read(text)?);
        if choice.driver.is_empty() {
            return Err(Error::invalid(format!("{text:?} names no driver")));
        }
        Ok(Self { text, choice })
    }

    /// `refusal` is the selected device, if it would not pin, with its error.
    pub(super) fn judge(
        &self,
        drivers: &[Driver],
        refusal: Option<(Accelerator, Error)>,
    ) -> Requirement {
        let refusal =
            refusal.filter(|(it, _)| it.driver().eq_ignore_ascii_case(self.choice.driver));
        let found = refusal.map_or_else(|| self.find(drivers), |(_, error)| Err(error));
        let (usable, reason) = match found {
            Ok(driver) if driver.available => match (self.choice.ordinal(), driver.devices.len()) {
                (Ok(ordinal), count) if (ordinal as usize) < count => (true, driver.reason.clone()),
                (Ok(ordinal), count) => (
                    false,
                    format!("it has no device {ordinal}, only {count} from 0"),
                ),
                (Err(error), _) => (false, error.to_string()),
            },
            Ok(driver) => (false, driver.reason.clone()),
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
        let meant = DriverInfo::named(self.choice.driver)?;
        let source = meant.source().to_string();
        let same = |driver: &&Driver| driver.name == meant.name() && driver.source == source;
        let replaced = || Error::invalid("it was replaced while it was examined");
        drivers.iter().find(same).ok_or_else(replaced)
    }
}
