//! Gathers the limits on pinned memory, and finds the one that binds.

use accelerator_api::Traits;
use rustix::process::{Resource, getrlimit};

use super::Limit;
use crate::base::system::{self, System};
use crate::base::{Config, format_size};
use crate::driver::Accelerator;
use crate::pin::node_stats::Reading;
use crate::pin::share::Share;

pub(super) struct Limits {
    /// `MemTotal` and the cgroups' limits.
    pub(super) capacities: Vec<system::Limit>,
    pub(super) available: Option<system::Limit>,
    pub(super) share: Share,
    /// Whether the share is the `budget` setting, which does not grow with the memory.
    pub(super) share_is_set: bool,
    pub(super) node: Reading,
    /// `RLIMIT_MEMLOCK`, or why it does not limit the driver.
    pub(super) memlock: Result<u64, &'static str>,
}

impl Limits {
    pub(super) fn read(
        system: &System,
        settings: &Config,
        ranks: u32,
        chosen: Option<Accelerator>,
    ) -> Self {
        let memlock = match (system::memlock_limit(), chosen) {
            (None, _) => Err("not enforced on this process"),
            (_, Some(chosen)) if !chosen.0.has(Traits::MEMLOCK_APPLIES) => {
                Err("does not limit the selected driver")
            }
            (Some(limit), _) => Ok(limit),
        };
        let node = Reading::take(settings);
        Self {
            capacities: system.limits(),
            available: node.available(system),
            node,
            share: Share::of(
                settings.clone().into(),
                ranks,
                chosen.map_or("", |it| &it.0.driver.name),
            ),
            share_is_set: settings.budget.is_some() || settings.budget_share.is_some(),
            memlock,
        }
    }

    pub(super) fn budget(&self) -> u64 {
        self.share.most(false).min(self.memlock.unwrap_or(u64::MAX))
    }

    /// The part of `node_budget` that leaves the least room, and what is pinned under it.
    pub(super) fn node_budget(&self) -> Option<(&system::Limit, u64)> {
        let caps = self
            .share
            .caps
            .iter()
            .map(|cap| (cap, self.node.pinned(cap.scope)));
        caps.min_by_key(|(cap, pinned)| cap.bytes.saturating_sub(*pinned))
    }

    pub(super) fn list(&self) -> Vec<Limit> {
        let of_node = |name: &str, bytes, detail| Limit {
            name: name.to_owned(),
            bytes: Some(bytes),
            per_rank: false,
            applies: true,
            binds: false,
            detail,
        };
        let capacities = (self.capacities.iter()).map(|it| of_node(&it.source, it.bytes, None));
        let available = (self.available.iter()).map(|it| {
            of_node(
                "available",
                it.bytes,
                Some(format!("now, by {}", it.source)),
            )
        });
        let share = Limit {
            bytes: Some(self.share.bytes).filter(|&bytes| bytes != u64::MAX),
            per_rank: true,
            ..of_node("budget", 0, Some(self.share.source.clone()))
        };
        let node_budget = self.node_budget().map(|(cap, pinned)| {
            let detail = format!("{}; {} of it is pinned", cap.source, format_size(pinned));
            of_node("node_budget", cap.bytes, Some(detail))
        });
        let stated = getrlimit(Resource::Memlock).current;
        let detail = match self.memlock {
            Ok(_) => (system::locked_bytes().filter(|&locked| locked > 0))
                .map(|locked| format!("{} of it is in use", format_size(locked))),
            Err(why) => Some(why.to_owned()),
        };
        let memlock = Limit {
            bytes: stated,
            per_rank: true,
            applies: self.memlock.is_ok(),
            ..of_node("RLIMIT_MEMLOCK", 0, stated.and(detail))
        };
        let mut list: Vec<_> = (capacities.chain(available).chain(node_budget))
            .chain([share, memlock])
            .collect();
        let ranks = u64::from(self.share.ranks);
        let tightest = (list.iter_mut())
            .filter(|limit| limit.applies)
            .filter_map(|limit| {
                Some((limit.bytes? / if limit.per_rank { 1 } else { ranks }, limit))
            })
            .min_by_key(|(each, _)| *each);
        if let Some((_, limit)) = tightest {
            limit.binds = true;
        }
        list
    }
}
