//! What the kernel says about the machine, the container and this process.
//!
//! Nothing here fails: a file that is missing or malformed is a fact that is not known. [`System`]
//! reads under a root, so that a saved tree can stand for another machine. The free functions
//! describe this process, whatever the root.

mod cgroup;
mod limits;
mod memlock;
mod numa;
mod pages;
mod ranks;
mod scope;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};

use crate::base::{Config, Numa};

#[allow(
    unused_imports,
    reason = "callers need not name every type that they are given"
)]
pub(crate) use self::{
    limits::Limit,
    memlock::{locked_bytes, memlock_limit},
    numa::{MemoryPolicy, memory_policy},
    pages::{ExplicitHugePages, TransparentHugePages, huge_page_size, page_size},
    ranks::ranks,
    scope::{Place, Scope},
};

/// A machine, as its `proc` and `sys` describe it.
#[derive(Debug, Clone)]
pub(crate) struct System {
    root: PathBuf,
    /// Whether the settings name nodes for new memory, which overrides the process's own policy.
    places_memory: bool,
}

/// What the process seems to run in, and so where its limits are changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Container {
    Kubernetes,
    Docker,
    Podman,
    Slurm,
    Systemd,
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Kubernetes => "Kubernetes",
            Self::Docker => "Docker",
            Self::Podman => "Podman",
            Self::Slurm => "Slurm",
            Self::Systemd => "systemd",
        })
    }
}

impl System {
    pub(crate) fn at(root: &Path) -> Self {
        Self {
            root: root.into(),
            places_memory: false,
        }
    }

    pub(crate) fn of(config: &Config) -> Self {
        Self {
            places_memory: matches!(config.numa, Numa::Node(_) | Numa::Interleave),
            ..Self::at(config.sysroot.as_deref().unwrap_or(Path::new("/")))
        }
    }

    /// The node of the device at a PCI address such as `0000:3b:00.0` or `00000000:3B:00.0`.
    pub(crate) fn node_of_pci(&self, address: &str) -> Option<u32> {
        let name = pci_address(address)?;
        let node = self.number(format!("sys/bus/pci/devices/{name}/numa_node"))?;
        node.try_into().ok()
    }

    /// Whether this is the Windows Subsystem for Linux.
    pub(crate) fn is_wsl(&self) -> bool {
        let release = self.read("proc/sys/kernel/osrelease").unwrap_or_default();
        let release = release.to_ascii_lowercase();
        release.contains("microsoft") || release.contains("wsl")
    }

    /// The kernel's major and minor version.
    pub(crate) fn kernel_version(&self) -> Option<(u32, u32)> {
        let release = self.read("proc/sys/kernel/osrelease")?;
        let mut numbers = release.split(|it: char| !it.is_ascii_digit());
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }

    /// `vm.max_map_count`: the most mappings that a process may have.
    pub(crate) fn max_map_count(&self) -> Option<u64> {
        self.number("proc/sys/vm/max_map_count")
    }

    /// A guess, from the cgroup's name and the files that container runtimes leave.
    pub(crate) fn container(&self) -> Option<Container> {
        let groups = self.read("proc/self/cgroup").unwrap_or_default();
        let signs = [
            (
                Container::Kubernetes,
                "kubepods",
                Some("var/run/secrets/kubernetes.io"),
            ),
            (Container::Podman, "libpod", Some("run/.containerenv")),
            (Container::Docker, "/docker", Some(".dockerenv")),
            (Container::Slurm, "/slurm", None),
            (Container::Systemd, ".service\n", None),
        ];
        signs.into_iter().find_map(|(kind, name, file)| {
            let left = || file.is_some_and(|file| self.root.join(file).exists());
            (groups.contains(name) || left()).then_some(kind)
        })
    }

    /// `path` is relative to the root. Names in these files need not be UTF-8.
    fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        use std::io::Read;
        // These files report no length, and would otherwise be read in many small pieces.
        let mut bytes = Vec::with_capacity(4096);
        let mut file = std::fs::File::open(self.root.join(path)).ok()?;
        file.read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn number(&self, path: impl AsRef<Path>) -> Option<u64> {
        self.read(path)?.trim().parse().ok()
    }
}

/// How much of this process is in memory.
pub(crate) fn resident_bytes() -> Option<usize> {
    let status = System::at(Path::new("/")).read("proc/self/status")?;
    field(&status, "VmRSS")?.try_into().ok()
}

/// The value on the line `key value` or `key: value`. One marked `kB` is turned into bytes.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(key)?.strip_prefix([':', ' '])?;
        let mut words = rest.split_whitespace();
        let value: u64 = words.next()?.parse().ok()?;
        value.checked_mul(if words.next() == Some("kB") { 1024 } else { 1 })
    })
}

/// A PCI address as sysfs spells it. Vendors differ in letter case and in the domain's width.
pub(crate) fn pci_address(text: &str) -> Option<String> {
    let hex = |digits| u32::from_str_radix(digits, 16).ok();
    let (rest, function) = text.trim().split_once('.')?;
    let mut parts = rest.rsplitn(3, ':');
    let (slot, bus) = (hex(parts.next()?)?, hex(parts.next()?)?);
    let (domain, function) = (parts.next().map_or(Some(0), hex)?, hex(function)?);
    Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"))
}
