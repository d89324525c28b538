//! Finds the folders of this process's memory cgroup and of its parents.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use procfs::process::MountInfo;
use procfs::{FromBufRead, ProcessCGroups};

use parking_lot::Mutex;

use super::{Scope, System};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Version {
    One,
    Two,
}

/// One cgroup that holds this process.
#[derive(Debug)]
pub(super) struct Group {
    pub(super) version: Version,
    /// Such as `/kubepods/pod1`.
    pub(super) name: PathBuf,
    /// Relative to the system's root.
    pub(super) folder: PathBuf,
    /// Whether its parents, if it has any, cannot be seen from here.
    pub(super) is_top: bool,
    /// Its name differs between containers, and its folder's inode does not.
    pub(super) scope: Scope,
}

impl System {
    /// The process's own cgroup, then each parent that can be seen. A process can be moved, so its
    /// cgroup's name is read each time, and only the search of the mounts is remembered.
    pub(super) fn groups(&self) -> Arc<[Group]> {
        type Known = (PathBuf, String, Arc<[Group]>);
        static KNOWN: Mutex<Option<Known>> = Mutex::new(None);
        let listing = self.read("proc/self/cgroup");
        // If it cannot be read now, as when descriptors have run out, the last answer stands.
        if let Some((root, then, groups)) = &*KNOWN.lock()
            && *root == self.root
            && listing.as_ref().is_none_or(|now| now == then)
        {
            return groups.clone();
        }
        let (Some(listing), mounts) = (listing, self.read("proc/self/mountinfo")) else {
            return Arc::default();
        };
        let groups = self.find_groups(&listing, mounts.as_deref().unwrap_or_default());
        let groups = Arc::<[Group]>::from(groups.unwrap_or_default());
        if mounts.is_some() {
            *KNOWN.lock() = Some((self.root.clone(), listing, groups.clone()));
        }
        groups
    }

    fn find_groups(&self, listing: &str, mounts: &str) -> Option<Vec<Group>> {
        let listed = ProcessCGroups::from_buf_read(listing.as_bytes()).ok()?.0;
        // In a hybrid layout the controller belongs to version 1 if that lists it.
        let first = listed
            .iter()
            .find(|group| group.controllers.iter().any(|name| name == "memory"));
        let (version, own) = match first {
            Some(own) => (Version::One, own),
            None => (
                Version::Two,
                listed.iter().find(|group| group.hierarchy == 0)?,
            ),
        };
        let own = Path::new(&own.pathname);
        if own.components().any(|part| part == Component::ParentDir) {
            // The process is outside its cgroup namespace, so what is mounted does not hold it.
            return Some(Vec::new());
        }
        let (top, point) = Self::mount(mounts, version, own);
        let point = point.strip_prefix("/").unwrap_or(&point);
        let groups = own.ancestors().map_while(|name| {
            let folder = point.join(name.strip_prefix(&top).ok()?);
            let inode = self.root.join(&folder).metadata().map_or(0, |it| it.ino());
            Some(Group {
                version,
                name: name.into(),
                folder,
                scope: Scope::Group(((inode ^ inode >> 32) as u32).max(1)),
                is_top: name == top,
            })
        });
        Some(groups.collect())
    }

    /// The highest mounted cgroup that holds `own`, and where it is mounted.
    fn mount(table: &str, version: Version, own: &Path) -> (PathBuf, PathBuf) {
        let lines = table.lines().filter(|line| line.contains(" - cgroup"));
        let mounts = lines.filter_map(|line| MountInfo::from_line(line).ok());
        let mounts = mounts.filter(|mount| match version {
            Version::One => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
            Version::Two => mount.fs_type == "cgroup2",
        });
        let mut holders: Vec<_> = mounts
            .map(|mount| {
                (
                    unescape(&mount.root),
                    unescape(&mount.mount_point.to_string_lossy()),
                )
            })
            .filter(|(top, _)| own.starts_with(top))
            .collect();
        // A later mount hides an earlier one at the same place.
        holders.reverse();
        holders.dedup_by(|earlier, later| earlier.1 == later.1);
        let highest = holders
            .into_iter()
            .min_by_key(|(top, _)| top.components().count());
        highest.unwrap_or_else(|| match version {
            Version::One => ("/".into(), "/sys/fs/cgroup/memory".into()),
            Version::Two => ("/".into(), "/sys/fs/cgroup".into()),
        })
    }
}

/// The mount table writes these characters in octal. systemd's names often hold a backslash.
fn unescape(path: &str) -> PathBuf {
    let path = path.replace("\\040", " ").replace("\\011", "\t");
    path.replace("\\134", "\\").into()
}
