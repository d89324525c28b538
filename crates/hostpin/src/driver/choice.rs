//! The text that names a device: `NAME`, `NAME:NUMBER` or `NAME:PCI_ADDRESS`.

use super::DriverInfo;
use crate::base::system::pci_address;
use crate::base::{Error, ErrorKind, Result};

/// A driver's name, and one of its devices.
pub(crate) struct Choice<'a> {
    pub(crate) driver: &'a str,
    device: Which,
}

enum Which {
    Number(u32),
    /// An address as sysfs spells it. Unlike a number, it does not depend on which devices the
    /// vendor's variables make visible.
    Address(String),
}

impl<'a> Choice<'a> {
    pub(crate) fn read(text: &'a str) -> Result<Self> {
        let (driver, device) = text.split_once(':').unwrap_or((text, "0"));
        let device = match device.trim().parse() {
            Ok(number) => Some(Which::Number(number)),
            // An address alone would otherwise read as a driver called after its domain.
            Err(_) if pci_address(text).is_some() && DriverInfo::named(driver).is_err() => None,
            Err(_) => pci_address(device).map(Which::Address),
        };
        let device = device.ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} names no device; write NAME, NAME:NUMBER or NAME:PCI_ADDRESS"
            ))
        })?;
        let driver = driver.trim();
        Ok(Self { driver, device })
    }

    /// The device's number. Finding an address starts the driver, and opens no device.
    pub(crate) fn ordinal(&self) -> Result<u32> {
        let wanted = match &self.device {
            Which::Number(number) => return Ok(*number),
            Which::Address(address) => address,
        };
        let devices = DriverInfo::named(self.driver)?.devices()?;
        let addresses = devices
            .iter()
            .map(|info| pci_address(info.pci_id.as_ref()?));
        let found = (0..).zip(addresses.clone());
        let mut found = found.filter(|(_, address)| address.as_ref() == Some(wanted));
        let message = match (found.next(), found.next()) {
            (Some((ordinal, _)), None) => return Ok(ordinal),
            // The partitions of one card share its address.
            (Some((first, _)), Some((second, _))) => {
                format!("devices {first} and {second} are both at {wanted}; name one by its number")
            }
            (None, _) => match addresses.flatten().collect::<Vec<_>>().join(", ") {
                known if known.is_empty() => "it states no PCI addresses".to_owned(),
                known => format!("it has no device at {wanted}, only at {known}"),
            },
        };
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}
