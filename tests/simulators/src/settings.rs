//! The settings, and their one grammar: `key:value,key:value`.

use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use crate::profile::{calls, has_read_only, profile};
use crate::{Family, Status, engine, faults, lifecycle, state};

/// Apart from the rest, because every call reads it.
pub(crate) static VERSION: AtomicI32 = AtomicI32::new(0);

/// Something that the devices can have or lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attribute {
    /// Host memory can be registered.
    Register,
    /// Read-only memory can be registered.
    ReadOnlyRegister,
    /// Registered memory has a device pointer.
    MapHost,
    /// Managed memory exists.
    Managed,
    /// Host and device may use managed memory at once.
    ConcurrentManaged,
    /// The device walks the host's page tables.
    HostPageTables,
    /// A device pointer equals its host pointer.
    SameAddress,
}

const ATTRIBUTES: [Attribute; 7] = [
    Attribute::Register,
    Attribute::ReadOnlyRegister,
    Attribute::MapHost,
    Attribute::Managed,
    Attribute::ConcurrentManaged,
    Attribute::HostPageTables,
    Attribute::SameAddress,
];

pub(crate) struct Settings {
    pub devices: usize,
    pub device_memory: usize,
    pub pci_ids: Vec<String>,
    pub pin_cap: usize,
    pub max_registration: usize,
    pub managed_cap: usize,
    pub register_cost: Duration,
    pub copy_delay: Duration,
    pub refuse_files: Option<bool>,
    pub corrupt_copies: bool,
    pub drop_copies: bool,
    pub report_leaks: bool,
    attributes: [Option<bool>; ATTRIBUTES.len()],
}

impl Settings {
    pub const fn new() -> Self {
        Self {
            devices: 1,
            device_memory: 16 << 30,
            pci_ids: Vec::new(),
            pin_cap: usize::MAX,
            max_registration: usize::MAX,
            managed_cap: 64 << 20,
            register_cost: Duration::ZERO,
            copy_delay: Duration::ZERO,
            refuse_files: None,
            corrupt_copies: false,
            drop_copies: false,
            report_leaks: true,
            attributes: [None; ATTRIBUTES.len()],
        }
    }

    pub fn has(&self, attribute: Attribute) -> bool {
        self.attributes[attribute as usize].unwrap_or(match attribute {
            Attribute::HostPageTables => false,
            Attribute::ReadOnlyRegister => has_read_only(),
            Attribute::SameAddress => {
                matches!(profile().family, Family::Cuda | Family::LevelZero)
            }
            _ => true,
        })
    }
}

/// Applies `text`, or names the first setting that makes no sense. A key written as `cuda.key`
/// is for that simulator only.
pub(crate) fn apply(text: &str) -> Result<(), &str> {
    for setting in text.split(',').map(str::trim).filter(|s| !s.is_empty()) {
        let (key, value) = setting.split_once(':').unwrap_or((setting, ""));
        let (vendor, key) = key.split_once('.').unwrap_or((profile().name, key));
        if vendor == profile().name {
            apply_one(key, value).ok_or(setting)?;
        } else if !["cuda", "rocm", "supa", "npu", "xpu", "musa", "maca"].contains(&vendor) {
            return Err(setting);
        }
    }
    engine::wake();
    state::notify();
    Ok(())
}

fn apply_one(key: &str, value: &str) -> Option<()> {
    let mut state = state::lock();
    let settings = &mut state.settings;
    match key {
        "devices" => settings.devices = value.parse().ok()?,
        "device_memory" => settings.device_memory = size(value)?,
        "pci" => settings.pci_ids = value.split('+').map(str::to_owned).collect(),
        "version" => VERSION.store(value.parse().ok()?, Ordering::Relaxed),
        "pin_cap" => settings.pin_cap = size(value)?,
        "max_registration" => settings.max_registration = size(value)?,
        "managed_cap" => settings.managed_cap = size(value)?,
        "register_cost" => settings.register_cost = time(value)?,
        "copy_delay" => settings.copy_delay = time(value)?,
        "refuse_files" => settings.refuse_files = Some(switch(value)?),
        "corrupt_copies" => settings.corrupt_copies = switch(value)?,
        "drop_copies" => settings.drop_copies = switch(value)?,
        "report_leaks" => settings.report_leaks = switch(value)?,
        "abort_after_fork" => lifecycle::ABORT_AFTER_FORK.store(switch(value)?, Ordering::SeqCst),
        "abort_after_exit" => lifecycle::ABORT_AFTER_EXIT.store(switch(value)?, Ordering::SeqCst),
        "stale_after_fork" => lifecycle::STALE_AFTER_FORK.store(switch(value)?, Ordering::SeqCst),
        "attribute" => {
            let (name, present) = value.split_once('=')?;
            let attribute = named(ATTRIBUTES, name)?;
            settings.attributes[attribute as usize] = Some(switch(present)?);
        }
        "fail" => {
            let (target, failure) = value.split_once('=')?;
            let (target, nth) = match target.split_once('@') {
                Some((target, nth)) => (target, Some(nth.parse().ok().filter(|&n| n > 0)?)),
                None => (target, None),
            };
            faults::add(call(target)?, faults::Effect::Fail(status(failure)?, nth));
        }
        "delay" => {
            let (target, delay) = value.split_once('=')?;
            faults::add(call(target)?, faults::Effect::Delay(time(delay)?));
        }
        "block" => faults::add(call(value)?, faults::Effect::Block),
        "unblock" => faults::unblock(call(value)?),
        "clear_faults" => faults::clear(),
        "clear_violations" => state.violations.clear(),
        "clear_counts" => {
            state.counters.clear();
            (calls().iter()).for_each(|call| call.count.store(0, Ordering::Relaxed));
        }
        "lose_device" => engine::lose_device(&mut state),
        "hold" | "release" if value == "all" => state.streams.hold_all(key == "hold"),
        "hold" | "release" => {
            let stream = state.stream_key(value.parse().ok()?, || Ok(crate::device::or_first()));
            state.streams.get(stream.ok()?).held = key == "hold";
        }
        _ => return None,
    }
    Some(())
}

/// `pattern`, if it is an operation or some exported function answers to it. Every simulator in a
/// process reads the same settings, so an operation that this one lacks is no mistake.
pub(crate) fn call(pattern: &str) -> Option<&str> {
    const SOME_LACK: &str = "init device_pointer pointer_info host_alloc host_free device_alloc \
        device_free managed_alloc advise prefetch copy copy_batch fill stream_create \
        stream_destroy stream_query stream_sync stream_wait event_create event_destroy \
        event_record event_query event_sync event_elapsed capture";
    let known = SOME_LACK.split(' ').any(|operation| operation == pattern)
        || calls().iter().any(|call| call.matches(pattern));
    known.then_some(pattern)
}

fn status(text: &str) -> Option<Status> {
    // One that the vendor lacks is accepted, and becomes its unknown error.
    let some_lack = [
        Status::Deinitialized,
        Status::InsufficientDriver,
        Status::InvalidContext,
        Status::NotReady,
        Status::AlreadyRegistered,
        Status::NotPermitted,
        Status::CaptureUnsupported,
        Status::CaptureInvalidated,
    ];
    let known = profile()
        .statuses
        .iter()
        .map(|entry| entry.0)
        .chain(some_lack);
    let code = text.parse().ok().filter(|&code| code != 0);
    code.map(Status::Code).or_else(|| named(known, text))
}

/// The variant spelled `name`, as in Rust or in snake case.
fn named<T: std::fmt::Debug>(all: impl IntoIterator<Item = T>, name: &str) -> Option<T> {
    let name = name.replace('_', "");
    (all.into_iter()).find(|item| format!("{item:?}").eq_ignore_ascii_case(&name))
}

fn switch(text: &str) -> Option<bool> {
    match text {
        "" | "1" => Some(true),
        "0" => Some(false),
        _ => None,
    }
}

fn scaled(text: &str, units: &[(&str, usize)]) -> Option<usize> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let number: usize = text.strip_suffix(unit)?.parse().ok()?;
    number.checked_mul(units.iter().find(|(name, _)| *name == unit)?.1)
}

fn size(text: &str) -> Option<usize> {
    scaled(
        text,
        &[
            ("", 1),
            ("KiB", 1 << 10),
            ("MiB", 1 << 20),
            ("GiB", 1 << 30),
        ],
    )
}

fn time(text: &str) -> Option<Duration> {
    let micros = scaled(text, &[("us", 1), ("ms", 1000), ("s", 1_000_000)])?;
    Some(Duration::from_micros(micros as u64))
}
