//! The limits on pinned memory that the settings and the machine's capacity give.
//!
//! A rank's share comes from the capacity, not from what is available, which would starve the ranks
//! that start last.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::system::{self, Limit, Scope, System};
use crate::base::{Config, Result, config, format_size};
use crate::driver::opened_devices;

/// The share of a node's capacity that its ranks may pin together, unless a budget is set.
pub(crate) const DEFAULT_PERCENT: u64 = 75;

/// The driver whose pinned memory the kernel's TTM limit caps.
const UNDER_TTM: &str = "rocm";

/// What this process may pin, before `RLIMIT_MEMLOCK`.
#[derive(Debug)]
pub(crate) struct Share {
    /// Its own part, which it need not ask the node for.
    pub(crate) bytes: u64,
    pub(crate) ranks: u32,
    pub(crate) source: String,
    /// What the node may pin by default: [`DEFAULT_PERCENT`] of each capacity.
    pub(crate) ceilings: Vec<Limit>,
    /// Whether the process may pin more than its part, while the node is within the ceilings.
    pub(crate) borrows: bool,
    /// What `node_budget` comes to.
    pub(crate) caps: Vec<Limit>,
    pub(crate) config: Arc<Config>,
    has_capacity: bool,
    read_at: Instant,
}

fn tightest(limits: &[Limit]) -> Option<&Limit> {
    limits.iter().min_by_key(|limit| limit.bytes)
}

impl Share {
    /// The share of one of `ranks` ranks under `config`, for the driver of that name.
    pub(crate) fn of(config: Arc<Config>, ranks: u32, driver: &str) -> Self {
        let system = System::of(&config);
        let capacities = system.limits();
        let parts = |share: &str, of: &dyn Fn(u64) -> u64| {
            Vec::from_iter(capacities.iter().map(|whole| Limit {
                bytes: of(whole.bytes),
                source: format!("{share} of {}, {}", whole.source, format_size(whole.bytes)),
                scope: whole.scope,
            }))
        };
        let set =
            |key: &str, size: Option<u64>, share: Option<crate::base::Percent>| match (size, share)
            {
                (Some(bytes), _) => {
                    let (source, scope) = (format!("the {key} setting"), Scope::Machine);
                    Some(vec![Limit {
                        bytes,
                        source,
                        scope,
                    }])
                }
                (None, share) => share
                    .map(|it| parts(&format!("the {key} setting, {it}"), &|bytes| it.of(bytes))),
            };
        let mut ceilings = parts(&format!("{DEFAULT_PERCENT}%"), &|bytes| {
            bytes / 100 * DEFAULT_PERCENT
        });
        ceilings.extend(
            (driver == UNDER_TTM)
                .then(|| system.ttm_limit())
                .flatten()
                .map(|it| Limit {
                    source: format!("{}, {}", it.source, format_size(it.bytes)),
                    ..it
                }),
        );
        let own = set("budget", config.budget, config.budget_share);
        let (bytes, source) = match tightest(own.as_ref().unwrap_or(&ceilings)) {
            None => (u64::MAX, "no limit could be read".to_owned()),
            Some(whole) if own.is_some() || ranks == 1 => (whole.bytes, whole.source.clone()),
            Some(whole) => (
                whole.bytes / u64::from(ranks),
                format!("{}, divided among {ranks} ranks", whole.source),
            ),
        };
        Self {
            bytes,
            ranks,
            source,
            ceilings,
            borrows: own.is_none() && config.ranks.is_none() && config.ledger,
            caps: set("node_budget", config.node_budget, config.node_budget_share)
                .unwrap_or_default(),
            config,
            has_capacity: !capacities.is_empty(),
            read_at: Instant::now(),
        }
    }

    /// The share is read again when it is a second old, when the settings change, when no capacity
    /// could be read, and when it is asked for `afresh`.
    pub(super) fn read(driver: &str, afresh: bool) -> Result<Arc<Self>> {
        static KNOWN: [Mutex<Option<Arc<Share>>>; 2] = [const { Mutex::new(None) }; 2];
        let config = config::current()?;
        let mut known = KNOWN[usize::from(driver == UNDER_TTM)].lock();
        known.take_if(|known| !Arc::ptr_eq(&known.config, &config));
        let is_recent = |known: &&Arc<Self>| known.read_at.elapsed() < Duration::from_secs(1);
        if let Some(known) = known.as_ref().filter(is_recent).filter(|_| !afresh) {
            return Ok(known.clone());
        }
        let ranks = system::ranks(&config).0;
        let share = Arc::new(Self::of(config, ranks, driver));
        if share.has_capacity {
            *known = Some(share.clone());
        }
        Ok(known.clone().unwrap_or(share))
    }

    /// The tightest share among the drivers in use.
    pub(super) fn current() -> Result<Arc<Self>> {
        let under_ttm = (opened_devices().iter()).any(|it| it.driver.name == UNDER_TTM);
        Self::read(if under_ttm { UNDER_TTM } else { "" }, false)
    }

    /// What the node's processes may pin together: `node_budget`, or else the default.
    pub(crate) fn of_node(&self) -> Option<&Limit> {
        tightest(&self.caps).or(tightest(&self.ceilings))
    }

    /// The most that the process could pin on an empty node, with or without `borrowing`.
    pub(crate) fn most(&self, borrowing: bool) -> u64 {
        let ceiling = tightest(&self.ceilings).filter(|_| borrowing && self.borrows);
        let cap = tightest(&self.caps).map_or(u64::MAX, |cap| cap.bytes);
        ceiling.map_or(self.bytes, |it| it.bytes).min(cap)
    }
}
