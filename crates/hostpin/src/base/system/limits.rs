//! How much memory the process may have in all, and how much more it can have now.

use super::cgroup::{Group, Version};
use super::{Place, Scope, System, field, page_size};

/// Version 1 writes "no limit" as the largest multiple of the page size below 2^63.
const UNLIMITED: u64 = 1 << 62;

/// An amount of memory, and what sets it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Limit {
    pub(crate) bytes: u64,
    /// Such as `MemTotal` or `cgroup /kubepods/pod1 memory.max`.
    pub(crate) source: String,
    pub(crate) scope: Scope,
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

    /// The room in the machine, in each limited cgroup, and on the NUMA nodes that the process is
    /// confined to, read afresh. Swap is not room: a pinned page never goes there, and the kernel
    /// lists the pages that a driver has pinned among those that could.
    pub(crate) fn rooms(&self) -> Vec<Limit> {
        let mut rooms = Vec::from_iter(self.meminfo("MemAvailable"));
        let evictable = self.zfs_evictable().unwrap_or(0);
        if let Some(machine) = rooms.first_mut().filter(|_| evictable > 0) {
            machine.bytes = machine.bytes.saturating_add(evictable);
            machine.source += " and ZFS's evictable cache";
        }
        rooms.extend(self.groups().iter().filter_map(|group| self.room_in(group)));
        rooms.extend(self.confined_to().and_then(|nodes| {
            let each = nodes.iter().map(|&node| self.available_on(node));
            // ZFS does not say where its cache lies, so it may all be on these nodes.
            let bytes = (each.collect::<Option<Vec<_>>>()?.into_iter())
                .fold(evictable, u64::saturating_add);
            let names = Vec::from_iter(nodes.iter().map(u32::to_string)).join(",");
            let source = format!("NUMA node {names}, to which the process is confined");
            let scope = Scope::Nodes(nodes.iter().fold(0, |mask, node| mask | 1 << (node % 64)));
            Some(Limit {
                bytes,
                source,
                scope,
            })
        }));
        rooms
    }

    /// The scopes of the limits that the process is under.
    pub(crate) fn place(&self) -> Place {
        self.rooms().iter().map(|room| room.scope).collect()
    }

    /// The most system memory that AMD's kernel driver keeps for its devices, if it is loaded.
    pub(crate) fn ttm_limit(&self) -> Option<Limit> {
        // AMD's own build of the driver brings a module of another name, and uses only that.
        ["amdttm", "ttm"].into_iter().find_map(|module| {
            let bytes = match self.number(format!("sys/module/{module}/parameters/pages_limit"))? {
                0 => self.meminfo("MemTotal")?.bytes / 2,
                pages => pages.saturating_mul(page_size() as u64),
            };
            let source = format!("{module}.pages_limit");
            Some(Limit {
                bytes,
                source,
                scope: Scope::Machine,
            })
        })
    }

    /// What ZFS gives up on demand, which `MemAvailable` leaves out: its clean data, down to the
    /// least size of its cache.
    fn zfs_evictable(&self) -> Option<u64> {
        let text = self.read("proc/spl/kstat/zfs/arcstats")?;
        // A row has a name, a type and a value.
        let value = |name: &str| -> Option<u64> {
            let mut rows = text.lines().map(str::split_whitespace);
            rows.find_map(|mut row| (row.next()? == name).then(|| row.nth(1)?.parse().ok())?)
        };
        let above_least = value("size")?.saturating_sub(value("c_min")?);
        let lists = [
            "mru_evictable_data",
            "mru_evictable_metadata",
            "mfu_evictable_data",
            "mfu_evictable_metadata",
        ];
        let clean = (lists.into_iter().filter_map(value)).reduce(u64::saturating_add);
        Some(clean.unwrap_or(0).min(above_least))
    }

    fn meminfo(&self, key: &str) -> Option<Limit> {
        let bytes = field(&self.read("proc/meminfo")?, key)?;
        Some(Limit {
            bytes,
            source: key.into(),
            scope: Scope::Machine,
        })
    }

    fn limits_of(&self, group: &Group) -> Vec<Limit> {
        let limit = |what: &str, bytes: Option<u64>| {
            Some(Limit {
                bytes: bytes.filter(|&bytes| bytes < UNLIMITED)?,
                source: format!("cgroup {} {what}", group.name.display()),
                scope: group.scope,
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

    /// The group's limit less what it uses, apart from the caches that the kernel would drop.
    /// Shared memory and locked pages are not among those.
    fn room_in(&self, group: &Group) -> Option<Limit> {
        let mut limit = least(self.limits_of(group))?;
        let (usage, caches): (_, &[_]) = match group.version {
            Version::One => (
                "memory.usage_in_bytes",
                &["total_active_file", "total_inactive_file"],
            ),
            Version::Two => (
                "memory.current",
                &["active_file", "inactive_file", "slab_reclaimable"],
            ),
        };
        let statistics = self.statistics(group);
        let number = |name| self.number(group.folder.join(name));
        let room = |limit: u64, usage: Option<u64>| {
            let caches = caches.iter().filter_map(|key| field(&statistics, key));
            limit.saturating_sub(caches.fold(usage.unwrap_or(0), u64::saturating_sub))
        };
        limit.bytes = room(limit.bytes, number(usage));
        // Version 1 also limits memory and swap together, and what is swapped out uses that up.
        const WITH_SWAP: &str = "memory.memsw.limit_in_bytes";
        let swapped = field(&statistics, "total_swap").is_some_and(|bytes| bytes > 0);
        let with_swap = swapped
            .then(|| number(WITH_SWAP))
            .flatten()
            .map(|both| Limit {
                bytes: room(both, number("memory.memsw.usage_in_bytes")),
                source: format!("cgroup {} {WITH_SWAP}", group.name.display()),
                scope: group.scope,
            });
        least([limit].into_iter().chain(with_swap))
    }

    fn statistics(&self, group: &Group) -> String {
        self.read(group.folder.join("memory.stat"))
            .unwrap_or_default()
    }
}

fn least(limits: impl IntoIterator<Item = Limit>) -> Option<Limit> {
    limits.into_iter().min_by_key(|limit| limit.bytes)
}
