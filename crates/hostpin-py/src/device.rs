//! The classes that name and describe a device. The methods of `Accelerator` are in `accelerator`.

use std::hash::{Hash, Hasher};

use hostpin::{MemoryKind, PinState};
use pyo3::prelude::*;

/// One device of one driver. Start from `auto` or `open`.
#[pyclass(module = "hostpin", frozen, eq, hash)]
#[derive(PartialEq)]
pub(crate) struct Accelerator(pub(crate) hostpin::Accelerator);

impl Hash for Accelerator {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.driver(), self.0.ordinal()).hash(state);
    }
}

pub(crate) fn reason_of(state: PinState) -> Option<&'static str> {
    match state {
        PinState::Pageable(reason) => Some(reason.name()),
        _ => None,
    }
}

/// What is known about an address in host memory.
#[pyclass(module = "hostpin", frozen, get_all)]
pub(crate) struct AddressInfo {
    state: &'static str,
    is_pinned: bool,
    reason: Option<&'static str>,
    kind: Option<&'static str>,
    range: Option<(usize, usize)>,
}

impl From<hostpin::AddressInfo> for AddressInfo {
    fn from(info: hostpin::AddressInfo) -> Self {
        Self {
            state: info.state.name(),
            is_pinned: info.state.is_pinned(),
            reason: reason_of(info.state),
            kind: info.kind.map(MemoryKind::name),
            range: info.range.map(|range| (range.start, range.end)),
        }
    }
}

#[pymethods]
impl AddressInfo {
    fn __repr__(&self) -> String {
        format!("<hostpin.AddressInfo {}>", self.state)
    }
}

/// What a driver states about a device.
#[pyclass(module = "hostpin", frozen, get_all)]
pub(crate) struct DeviceInfo {
    name: String,
    pci_id: Option<String>,
    total_memory: Option<u64>,
    capabilities: Vec<String>,
    traits: Vec<String>,
    alignment: usize,
    max_registration: Option<usize>,
    max_registration_count: Option<usize>,
}

impl From<&hostpin::DeviceInfo> for DeviceInfo {
    fn from(info: &hostpin::DeviceInfo) -> Self {
        let word = |(name, _): (&str, _)| name.to_ascii_lowercase().replace('_', "-");
        Self {
            name: info.name.clone(),
            pci_id: info.pci_id.clone(),
            total_memory: info.total_memory,
            capabilities: info.capabilities.names().collect(),
            traits: info.traits.iter_names().map(word).collect(),
            alignment: info.alignment,
            max_registration: info.max_registration,
            max_registration_count: info.max_registration_count,
        }
    }
}

#[pymethods]
impl DeviceInfo {
    fn __repr__(&self) -> String {
        format!("<hostpin.DeviceInfo {:?}>", self.name)
    }
}
