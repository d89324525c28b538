//! How much memory the process may have in all, and how much more it can have now.

use super::cgroup::{Group, Version};
use super::{System, field};

/// Version 1 writes "no limit" as the largest multiple of the page size below 2^63.
const UNLIMITED: u64 = 1 << 62;

/// An amount of memory, and what sets it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Limit {
    pub(crate) bytes: u64,
    /// Such as `MemTotal` or `cgroup /kubepods/pod1 memory.max`.
    pub(crate) source: String,
}

impl System {
    /// `MemTotal`, then the limits of the process's cgroup and of its parents.
    pub(crate) fn limits(&self) -> Vec<Limit> {
        let groups = self.groups();
        let of_groups = groups.iter().flat_map(|group| self.limits_of(group));
        self.meminfo("MemTotal")
            .into_iter()
            .chain(of_groups)
            .collect()
    }

    /// The tightest of [`limits`](Self::limits).
    pub(crate) fn capacity(&self) -> Option<Limit> {
        least(self.limits())
    }

    /// The least of `MemAvailable` and the room in each limited cgroup, read afresh.
    pub(crate) fn available(&self) -> Option<Limit> {
        let groups = self.groups();
        let rooms = groups.iter().filter_map(|group| {
            let mut limit = least(self.limits_of(group))?;
            limit.bytes = limit.bytes.saturating_sub(self.unreclaimable(group));
            Some(limit)
        });
        least(self.meminfo("MemAvailable").into_iter().chain(rooms))
    }

    fn meminfo(&self, key: &str) -> Option<Limit> {
        let bytes = field(&self.read("proc/meminfo")?, key)?;
        Some(Limit {
            bytes,
            source: key.into(),
        })
    }

    fn limits_of(&self, group: &Group) -> Vec<Limit> {
        let limit = |what: &str, bytes: Option<u64>| {
            Some(Limit {
                bytes: bytes.filter(|&bytes| bytes < UNLIMITED)?,
                source: format!("cgroup {} {what}", group.name.display()),
            })
        };
        let file = |name| limit(name, self.number(group.folder.join(name)));
        let limits = match group.version {
            // Past `memory.high` a process is stalled until pages are reclaimed, which pinned
            // pages never are.
            Version::Two => [file("memory.max"), file("memory.high")],
            Version::One => {
                let own = file("memory.limit_in_bytes");
                // The limit of a parent that cannot be seen shows only here. The true root, known
                // by its `release_agent`, has no parent, and its statistics are slow to read.
                const KEY: &str = "hierarchical_memory_limit";
                let nested =
                    group.is_top && !self.root.join(&group.folder).join("release_agent").exists();
                let inherited = nested.then(|| limit(KEY, field(&self.statistics(group), KEY)));
                let tighter = |it: &Limit| own.as_ref().is_none_or(|own| it.bytes < own.bytes);
                let inherited = inherited.flatten().filter(tighter);
                [own, inherited]
            }
        };
        limits.into_iter().flatten().collect()
    }

    /// What the group uses, less its page cache. Shared memory and locked pages are on other lists.
    fn unreclaimable(&self, group: &Group) -> u64 {
        let (usage, cache) = match group.version {
            Version::One => (
                "memory.usage_in_bytes",
                ["total_active_file", "total_inactive_file"],
            ),
            Version::Two => ("memory.current", ["active_file", "inactive_file"]),
        };
        let usage = self.number(group.folder.join(usage)).unwrap_or(0);
        let statistics = self.statistics(group);
        let cache = cache.into_iter().filter_map(|key| field(&statistics, key));
        cache.fold(usage, u64::saturating_sub)
    }

    fn statistics(&self, group: &Group) -> String {
        self.read(group.folder.join("memory.stat"))
            .unwrap_or_default()
    }
}

fn least(limits: impl IntoIterator<Item = Limit>) -> Option<Limit> {
    limits.into_iter().min_by_key(|limit| limit.bytes)
}
