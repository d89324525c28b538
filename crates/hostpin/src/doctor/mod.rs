//! What can be pinned here, by which driver, and what to change if that is not enough.
//!
//! The doctor reads the machine's facts with the same code that decides a real request, and then
//! tries one, so its answer is what a job would get. No other part of the library depends on it.
//!
//! ```
//! use hostpin::doctor::{Options, examine};
//!
//! let report = examine(&Options::default().need(25 << 30).ranks(8))?;
//! println!("{report}");
//! if !report.is_satisfied() {
//!     eprintln!("{}", report.unmet().join("\n"));
//! }
//! # Ok::<(), hostpin::Error>(())
//! ```

mod advice;
mod drivers;
mod limits;
mod report;
mod text;

use std::time::Instant;

use accelerator_api::Traits;
pub use report::{
    Device, Driver, Fork, HugePages, Limit, Machine, Need, Report, Requirement, Trial,
};

use crate::base::os::placement::OnFork;
use crate::base::system::{self, System, page_size};
use crate::base::{Config, Error, ErrorKind, Policy, Result};
use crate::driver::{Accelerator, Choice};
use crate::memory::Backing;
use crate::pin::node_stats::Reading;
use crate::pin::{PinOptions, fork, node};
use limits::Limits;

/// Two huge pages on most machines, and within the usual `RLIMIT_MEMLOCK`.
const TRIAL_BYTES: u64 = 4 << 20;

/// The questions that a report answers, beyond what it always says.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Options {
    need: Option<u64>,
    ranks: Option<u32>,
    require: Option<String>,
    driver: Option<String>,
}

impl Options {
    /// Asks whether each rank can pin this many bytes.
    pub fn need(mut self, bytes: impl Into<Option<u64>>) -> Self {
        self.need = bytes.into();
        self
    }

    /// Supposes that the node has this many ranks, in place of what the settings or launcher say.
    pub fn ranks(mut self, ranks: impl Into<Option<u32>>) -> Self {
        self.ranks = ranks.into();
        self
    }

    /// Examines the device that [`Accelerator::open`] gives for this name, in place of the one that
    /// [`Accelerator::auto`] chooses.
    pub fn driver(mut self, driver: impl Into<String>) -> Self {
        self.driver = Some(driver.into());
        self
    }

    /// Asks whether a driver or device, named as for [`Accelerator::open`], is usable.
    pub fn require(mut self, driver: impl Into<String>) -> Self {
        self.require = Some(driver.into());
        self
    }
}

/// Examines the machine. Every driver is started and lists its devices, but only the selected device
/// is opened. A few MiB are pinned through it and released.
///
/// # Errors
///
/// Only for malformed settings or options, or in a forked child. A driver that does not work is a
/// finding in the report.
pub fn examine(options: &Options) -> Result<Report> {
    let settings = crate::base::config::config()?;
    let (ranks, ranks_source) = match options.ranks {
        Some(0) => return Err(Error::invalid("ranks: must be at least 1")),
        Some(ranks) => (ranks, Some("as asked")),
        None => system::ranks(&settings),
    };
    let required = options.require.as_deref().map(drivers::Required::read);
    let required = required.transpose()?;

    let selected = match options.driver.as_deref() {
        Some(name) => {
            Choice::read(name)?;
            crate::driver::named(name).map(|device| (device, "as asked"))
        }
        None => crate::driver::auto(),
    };
    let (chosen, selected_reason) = match selected {
        Ok((device, why)) => (Some(Accelerator(device)), why.to_owned()),
        Err(error) => (None, error.to_string()),
    };
    let system = System::of(&settings);
    let drivers = drivers::survey(&system, chosen)?;
    let limits = Limits::read(&system, &settings, ranks, chosen);
    let tried = chosen.filter(|_| settings.pin != Policy::Never);
    let (trial, failure) = node::without_joining(|| tried.map(try_pinning)).unzip();
    // A limit is no fault of the driver's.
    let refusal = failure
        .flatten()
        .filter(|error| error.kind() != ErrorKind::MemlockLimit && error.driver_error().is_some());
    let obstacle = obstacle(&settings, chosen, trial.as_ref());
    let need = (options.need).map(|bytes| advice::judge(bytes, &limits, &system, obstacle));
    Ok(Report {
        selected: chosen.map(|chosen| chosen.driver().to_owned()),
        device: chosen.map(|chosen| chosen.to_string()),
        selected_reason,
        budget_bytes: limits.budget(),
        ranks,
        ranks_source: ranks_source.map(str::to_owned),
        required: required.map(|choice| choice.judge(&drivers, chosen.zip(refusal))),
        drivers,
        limits: limits.list(),
        node: limits.node.stats(&limits.share),
        machine: machine(&system),
        huge_pages: huge_pages(&system),
        fork: chosen.map(|chosen| fork(chosen, &settings)),
        settings,
        trial,
        need,
    })
}

/// The bytes of memory that the process could still get, if that can be read: the least room in the
/// machine, its cgroups and its NUMA nodes, after what is being faulted in. It starts no driver.
pub fn available_bytes() -> Result<Option<u64>> {
    let settings = crate::base::config::config()?;
    let available = Reading::take(&settings).available(&System::of(&settings));
    Ok(available.map(|limit| limit.bytes))
}

/// What keeps any amount from being pinned, other than a limit.
fn obstacle(
    settings: &Config,
    chosen: Option<Accelerator>,
    trial: Option<&Trial>,
) -> Option<String> {
    if chosen.is_none() {
        return Some("no driver is selected".into());
    }
    if settings.pin == Policy::Never {
        return Some("the setting pin:never forbids pinning".into());
    }
    let error = trial?.error.as_ref()?;
    Some(format!("the trial pin failed: {error}"))
}

fn try_pinning(accelerator: Accelerator) -> (Trial, Option<Error>) {
    let unit = accelerator.0.unit() as u64;
    let pinned = crate::pin::budget::stats().map_or(0, |budget| budget.pinned.current);
    let room = accelerator.pin_limit().unwrap_or(0).saturating_sub(pinned);
    let bytes = (room.min(TRIAL_BYTES) / unit).max(1) * unit;
    let mut trial = Trial {
        bytes,
        state: None,
        seconds: 0.0,
        notes: Vec::new(),
        error: None,
    };
    let failure = pin(accelerator, &mut trial).err();
    trial.error = failure.as_ref().map(Error::to_string);
    (trial, failure)
}

fn pin(accelerator: Accelerator, trial: &mut Trial) -> Result<()> {
    let (len, since) = (trial.bytes as usize, Instant::now());
    let options = PinOptions::default().policy(Policy::Require);
    let region = accelerator.region(Backing::Anonymous(len), &options)?;
    trial.seconds = since.elapsed().as_secs_f64();
    trial.state = Some(region.state().name().to_owned());
    trial.notes = region.notes().to_vec();
    Ok(region.close()?)
}

/// What a forked child gets of the default pool's memory, and why.
fn fork(accelerator: Accelerator, settings: &Config) -> Fork {
    let (device, options) = (
        accelerator.0,
        PinOptions::default().wipe_on_fork(settings.wipe_on_fork),
    );
    let on_fork = options.on_fork(device, settings, false);
    let only_locks = device.has(Traits::LOCK_ONLY) || settings.pin == Policy::Never;
    let separating = fork::separating_kernel(settings, false).filter(|_| !only_locks);
    let (pages, why) = match on_fork {
        OnFork::Wipe => ("wiped", "a child sees zeros, as wipe_on_fork asks"),
        OnFork::Share if settings.wipe_on_fork => ("shared", "the kernel cannot wipe them"),
        OnFork::Share => ("shared", "a child sees the parent's later writes"),
        OnFork::Copy if only_locks => ("private", "a child gets a snapshot, at no extra cost"),
        OnFork::Copy => (
            "private",
            "each fork copies them, unless share_on_fork is set",
        ),
    };
    let risk = separating.map(|kernel| {
        format!(
            ". On {kernel}, a fork separates memory that is registered in place from the device"
        )
    });
    Fork {
        pages: pages.into(),
        reason: format!("{why}{}", risk.unwrap_or_default()),
        separates: separating.is_some(),
    }
}

fn machine(system: &System) -> Machine {
    Machine {
        container: system.container().map(|kind| kind.to_string()),
        wsl: system.is_wsl(),
        numa_nodes: system.nodes(),
        page_bytes: page_size() as u64,
        max_map_count: system.max_map_count(),
    }
}

fn huge_pages(system: &System) -> HugePages {
    let (transparent, explicit) = (
        system.transparent_huge_pages(),
        system.explicit_huge_pages(),
    );
    HugePages {
        transparent: transparent.anonymous,
        transparent_shared: transparent.shmem,
        disabled_for_process: transparent.disabled_for_process,
        explicit_page_bytes: explicit.map(|pool| pool.size),
        explicit_total: explicit.map_or(0, |pool| pool.total),
        explicit_free: explicit.map_or(0, |pool| pool.free),
    }
}
