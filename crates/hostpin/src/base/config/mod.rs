//! The settings, and which of them are in force.
//!
//! `HOSTPIN_CONF` is read once, when a setting is first needed. Code overrides it.

mod keys;
mod percent;
mod syntax;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use serde::{Serialize, Serializer};

pub use self::percent::Percent;
use crate::base::{Error, ErrorKind, Policy, Result};

const VARIABLE: &str = "HOSTPIN_CONF";
const MOST_THREADS: usize = 1024;
const MOST_DEFAULT_THREADS: usize = 16;
const LEAST_STAGING: u64 = 64 << 10;

static IN_FORCE: RwLock<Option<Result<Arc<Config>>>> = RwLock::new(None);

/// hostpin's settings. Each field is also a key of `HOSTPIN_CONF`, except that a budget's key sets
/// either its size or its share.
///
/// ```
/// let mut config = hostpin::Config::default();
/// config.apply("pin:require, budget:2GiB")?;
/// assert_eq!(config.budget, Some(2 << 30));
/// # Ok::<(), hostpin::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Config {
    /// What happens when memory cannot be pinned.
    pub pin: Policy,
    /// The most bytes that this process pins. By default, its share of the node's memory.
    pub budget: Option<u64>,
    /// How many processes share the node's memory. By default, what the launcher says.
    pub ranks: Option<u32>,
    /// How many threads fault pages in, from 1 to 1024. By default, the usable CPUs, up to 16.
    pub threads: Option<usize>,
    /// Whether to ask for transparent huge pages. On by default.
    pub huge_pages: bool,
    /// Which NUMA node new memory goes to.
    pub numa: Numa,
    /// Whether a forked child sees zeros in place of pooled memory, which makes forking cheap.
    pub wipe_on_fork: bool,
    /// Bytes that the pool pins ahead of need.
    pub reserve: u64,
    /// Blocks of more bytes than this are released when freed, instead of kept for reuse.
    pub max_cached: Option<u64>,
    /// Whether the pool takes its memory from the vendor's pinned allocator.
    pub vendor_alloc: bool,
    /// The most bytes of a ring that pageable memory is copied through: 16 MiB by default, and at
    /// least 64 KiB.
    pub staging: u64,
    /// The most copies in one call of the vendor's batch function: 1024 by default. With 0 or 1
    /// that function is never used.
    pub max_batch: usize,
    /// A file in which to record the pool's allocations.
    pub trace: Option<PathBuf>,
    /// The folder under which `proc` and `sys` are read and the ledger is kept, in place of `/`.
    pub sysroot: Option<PathBuf>,
    /// The budget as a share of the machine's or container's memory, where `budget` is not set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget_share: Option<Percent>,
    /// The most bytes that the node's processes pin together. By default there is no such cap.
    pub node_budget: Option<u64>,
    /// That cap as a share of the machine's or container's memory, where `node_budget` is not set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_budget_share: Option<Percent>,
    /// Whether the process shares a ledger with the node's others. On by default.
    pub ledger: bool,
    /// Whether a forked child shares the pages that a device's driver has pinned, in place of
    /// getting a copy of them.
    pub share_on_fork: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            pin: Policy::default(),
            budget: None,
            ranks: None,
            threads: None,
            huge_pages: true,
            numa: Numa::default(),
            wipe_on_fork: false,
            reserve: 0,
            max_cached: None,
            vendor_alloc: false,
            staging: 16 << 20,
            max_batch: 1024,
            trace: None,
            sysroot: None,
            budget_share: None,
            node_budget: None,
            node_budget_share: None,
            ledger: true,
            share_on_fork: false,
        }
    }
}

impl Config {
    /// The defaults, changed by what `HOSTPIN_CONF` holds now.
    pub fn from_env() -> Result<Self> {
        let mut config = Self::default();
        if let Some(text) = std::env::var_os(VARIABLE) {
            let text = text.to_str().ok_or_else(|| invalid("it is not UTF-8"));
            text.and_then(|text| config.apply(text))
                .map_err(|error| error.context(VARIABLE))?;
        }
        Ok(config)
    }

    /// Changes the settings that `text` names, as `key:value,key:value`.
    ///
    /// Spaces, empty items, quotes and the letter case of all but paths make no difference. If a
    /// key is repeated, the last value holds.
    ///
    /// # Errors
    ///
    /// [`InvalidSetting`](ErrorKind::InvalidSetting) for an unknown key, a bad value, or more than
    /// 32 KiB of text. Nothing is then changed.
    pub fn apply(&mut self, text: &str) -> Result<()> {
        let mut changed = self.clone();
        for (key, value) in syntax::pairs(text)? {
            keys::set(&mut changed, &key, &value)?;
        }
        changed.validate()?;
        *self = changed;
        Ok(())
    }

    fn validate(&self) -> Result<()> {
        if self.ranks == Some(0) {
            return Err(invalid("ranks: must be at least 1"));
        }
        if let Some(threads) = self.threads.filter(|n| !(1..=MOST_THREADS).contains(n)) {
            return Err(invalid(format!(
                "threads: {threads} is not from 1 to {MOST_THREADS}"
            )));
        }
        if self.staging < LEAST_STAGING {
            let least = crate::base::format_size(LEAST_STAGING);
            return Err(invalid(format!("staging: must be at least {least}")));
        }
        for (key, path) in [("trace", &self.trace), ("sysroot", &self.sysroot)] {
            if path
                .as_ref()
                .is_some_and(|path| path.as_os_str().is_empty())
            {
                return Err(invalid(format!("{key}: the path is empty")));
            }
        }
        Ok(())
    }

    /// How many threads fault pages in.
    pub(crate) fn thread_count(&self) -> usize {
        static USABLE: OnceLock<usize> = OnceLock::new();
        // The standard library heeds the affinity mask and the cgroup's CPU quota.
        let usable = || std::thread::available_parallelism().map_or(1, usize::from);
        self.threads
            .unwrap_or_else(|| MOST_DEFAULT_THREADS.min(*USABLE.get_or_init(usable)))
    }
}

/// Every setting as `key:value,key:value`, which [`Config::apply`] reads back.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&keys::show(self))
    }
}

/// Which NUMA node new memory goes to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Default)]
#[non_exhaustive]
pub enum Numa {
    /// The node nearest the device, where that is known and the process has no memory policy.
    #[default]
    Device,
    /// Wherever the process's own memory policy puts it.
    Off,
    /// Spread over all nodes.
    Interleave,
    /// The node with this number.
    Node(u32),
}

impl fmt::Display for Numa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device => f.pad("device"),
            Self::Off => f.pad("off"),
            Self::Interleave => f.pad("interleave"),
            Self::Node(node) => node.fmt(f),
        }
    }
}

impl FromStr for Numa {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "device" => Ok(Self::Device),
            "off" => Ok(Self::Off),
            "interleave" => Ok(Self::Interleave),
            node => node.parse().map(Self::Node).map_err(|_| {
                invalid(format!(
                    "{text:?} is not device, off, interleave or a node's number"
                ))
            }),
        }
    }
}

impl Serialize for Numa {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The settings in force.
///
/// # Errors
///
/// [`InvalidSetting`](ErrorKind::InvalidSetting) if they come from a malformed `HOSTPIN_CONF`.
pub fn config() -> Result<Config> {
    crate::base::process::check()?;
    current().map(Arc::unwrap_or_clone)
}

/// Puts `config` in force, in place of `HOSTPIN_CONF`. To keep the environment's other settings,
/// start from [`config()`].
///
/// # Errors
///
/// [`InvalidSetting`](ErrorKind::InvalidSetting) if a value is out of range.
pub fn configure(config: Config) -> Result<()> {
    crate::base::process::check()?;
    config.validate()?;
    *IN_FORCE.write() = Some(Ok(Arc::new(config)));
    Ok(())
}

pub(crate) fn current() -> Result<Arc<Config>> {
    if let Some(known) = &*IN_FORCE.read() {
        return known.clone();
    }
    let read = Config::from_env().map(Arc::new);
    let mut in_force = IN_FORCE.write();
    in_force.get_or_insert(read).clone()
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidSetting, message)
}
