//! The doctor's findings, as data. Field names are the keys when they are serialised.

use serde::Serialize;

use crate::base::Config;
use crate::pin::NodeStats;

/// What [`examine`](super::examine) found. It displays as one screen of text.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The name of the driver that [`Accelerator::auto`](crate::Accelerator::auto) chooses.
    pub selected: Option<String>,
    /// Its device, as `NAME:NUMBER`.
    pub device: Option<String>,
    /// Why that was chosen, or why nothing could be.
    pub selected_reason: String,
    /// The most that one rank may pin: its share, or `RLIMIT_MEMLOCK` where that applies and is lower.
    pub budget_bytes: u64,
    /// How many ranks share the node.
    pub ranks: u32,
    /// What gave that count, unless it is the default of 1.
    pub ranks_source: Option<String>,
    /// Every driver, in the order in which they are tried.
    pub drivers: Vec<Driver>,
    /// Every limit that could be read.
    pub limits: Vec<Limit>,
    /// The machine.
    pub machine: Machine,
    /// The huge pages on offer.
    pub huge_pages: HugePages,
    /// The settings in force.
    pub settings: Config,
    /// A real attempt to pin. There is none without a driver, or under the policy `never`.
    pub trial: Option<Trial>,
    /// The answer to [`Options::need`](super::Options::need).
    pub need: Option<Need>,
    /// The answer to [`Options::require`](super::Options::require).
    pub required: Option<Requirement>,
    /// What the node's processes held before the trial.
    pub node: NodeStats,
    /// What a fork does to pinned memory. There is no answer without a driver.
    pub fork: Option<Fork>,
}

impl Report {
    /// Whether the need fits and the required driver is usable, as far as either was asked.
    pub fn is_satisfied(&self) -> bool {
        self.unmet().is_empty()
    }

    /// A sentence for each question whose answer is no.
    pub fn unmet(&self) -> Vec<String> {
        let need = self.need.iter().filter(|need| !need.fits);
        let need = need.map(|need| format!("{need}: {}", need.problems.join("; ")));
        let required = self.required.iter().filter(|required| !required.usable);
        need.chain(required.map(Requirement::to_string)).collect()
    }
}

/// One driver.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Driver {
    /// Its name.
    pub name: String,
    /// Whether it starts and has a device, and was not seen to fail to open one.
    pub available: bool,
    /// Why it is unavailable, with the paths tried; or else why it is or is not selected.
    pub reason: String,
    /// `built-in`, or its plugin's file.
    pub source: String,
    /// What it says of its vendor's library.
    pub library: Option<String>,
    /// Its devices.
    pub devices: Vec<Device>,
}

/// One device of a driver.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Device {
    /// Its number among the driver's.
    pub ordinal: u32,
    /// The product's name.
    pub name: String,
    /// Its memory.
    pub memory_bytes: Option<u64>,
    /// Its PCI address.
    pub pci_id: Option<String>,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
    /// The longest single registration, if there is a limit.
    pub max_registration_bytes: Option<u64>,
    /// The names of its capabilities.
    pub capabilities: Vec<String>,
}

/// One limit on pinned memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Limit {
    /// `MemTotal`, a cgroup's name and file, `available`, `node_budget`, `budget` or `RLIMIT_MEMLOCK`.
    pub name: String,
    /// Its value, or `None` if it is unlimited.
    pub bytes: Option<u64>,
    /// Whether each rank has that much. Otherwise the node's ranks share it.
    pub per_rank: bool,
    /// Whether it limits the selected driver in this process.
    pub applies: bool,
    /// Whether it is the one that the ranks would reach first.
    pub binds: bool,
    /// Where it comes from, or why it does not apply.
    pub detail: Option<String>,
}

/// The machine, and what the process runs in.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Machine {
    /// `Kubernetes`, `Docker`, `Podman`, `Slurm` or `systemd`, as far as can be told.
    pub container: Option<String>,
    /// Whether it is the Windows Subsystem for Linux.
    pub wsl: bool,
    /// The NUMA nodes that have memory.
    pub numa_nodes: Vec<u32>,
    /// The size of a base page.
    pub page_bytes: u64,
    /// `vm.max_map_count`.
    pub max_map_count: Option<u64>,
}

/// The huge pages on offer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct HugePages {
    /// The kernel's mode of transparent huge pages for private memory.
    pub transparent: Option<String>,
    /// Its mode for shared memory.
    pub transparent_shared: Option<String>,
    /// Whether `PR_SET_THP_DISABLE` denies them to this process.
    pub disabled_for_process: bool,
    /// The size of an explicit huge page.
    pub explicit_page_bytes: Option<u64>,
    /// How many are reserved.
    pub explicit_total: u64,
    /// How many of those are free.
    pub explicit_free: u64,
}

/// What a fork does to pinned memory, with the selected driver and the settings in force.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Fork {
    /// The default pool's pages: `private`, `shared` or `wiped`.
    pub pages: String,
    /// What follows from that, or why it is so.
    pub reason: String,
    /// Whether this kernel leaves the device on the old pages of private memory after a fork.
    pub separates: bool,
}

/// An attempt to pin fresh memory through the selected driver, and to release it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Trial {
    /// How much.
    pub bytes: u64,
    /// The [name](crate::PinState::name) of the state that it reached, if it was pinned.
    pub state: Option<String>,
    /// How long mapping, faulting in and registering took.
    pub seconds: f64,
    /// What was asked for and not had, such as a NUMA node.
    pub notes: Vec<String>,
    /// Why it could not be pinned, or released.
    pub error: Option<String>,
}

/// Whether every rank can pin an amount.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Need {
    /// The amount for each rank.
    pub bytes: u64,
    /// How many ranks.
    pub ranks: u32,
    /// Whether they can.
    pub fits: bool,
    /// Everything that stands in the way.
    pub problems: Vec<String>,
    /// What to change.
    pub advice: Vec<String>,
}

/// Whether a driver can be used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Requirement {
    /// What was asked for.
    pub driver: String,
    /// Whether it can.
    pub usable: bool,
    /// Why not, or else why it is or is not selected.
    pub reason: String,
}
