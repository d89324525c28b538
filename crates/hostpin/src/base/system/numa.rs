//! The NUMA nodes, and those of them that this process may take memory from.

use super::{System, field};

/// The most NUMA nodes that Linux can be built for.
const MOST_NODES: u32 = 1024;

/// The calling thread's memory policy, as `numactl` or `set_mempolicy` left it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum MemoryPolicy {
    /// None is set, or the kernel will not say.
    Default,
    /// The kernel kills the process rather than leave these nodes.
    Bind(Vec<u32>),
    /// It prefers or interleaves some nodes, and spills over to the others.
    Other,
}

pub(crate) fn memory_policy() -> MemoryPolicy {
    const MODE_FLAGS: libc::c_int = 0b111 << 13;
    const RELATIVE_NODES: libc::c_int = 1 << 14;
    let (mut mode, mut mask): (libc::c_int, _) = (0, [0_u64; MOST_NODES as usize / 64]);
    let (call, bits, none) = (libc::SYS_get_mempolicy, MOST_NODES as usize, 0_usize);
    // SAFETY: the kernel writes one integer, and no more bits than the mask holds.
    let status = unsafe { libc::syscall(call, &raw mut mode, &raw mut mask, bits, none, none) };
    let is_set = |node: &u32| mask[*node as usize / 64] >> (node % 64) & 1 == 1;
    match mode & !MODE_FLAGS {
        _ if status != 0 => MemoryPolicy::Default,
        libc::MPOL_DEFAULT => MemoryPolicy::Default,
        // Relative numbers are places in the cpuset, which then stands for them.
        libc::MPOL_BIND if mode & RELATIVE_NODES == 0 => {
            MemoryPolicy::Bind((0..MOST_NODES).filter(is_set).collect())
        }
        _ => MemoryPolicy::Other,
    }
}

impl System {
    /// The NUMA nodes that have memory, in order. Empty if the kernel has no NUMA.
    pub(crate) fn nodes(&self) -> Vec<u32> {
        let list = self.read("sys/devices/system/node/has_memory");
        let list = list.or_else(|| self.read("sys/devices/system/node/online"));
        node_list(&list.unwrap_or_default())
    }

    /// The nodes that the cpuset and the memory policy leave to new memory, unless that is all.
    pub(super) fn confined_to(&self) -> Option<Vec<u32>> {
        let mut nodes = self.nodes();
        let all = nodes.len();
        if all < 2 {
            return None;
        }
        let status = self.read("proc/self/status").unwrap_or_default();
        let mut lines = status.lines();
        if let Some(list) = lines.find_map(|line| line.strip_prefix("Mems_allowed_list:")) {
            let allowed = node_list(list);
            nodes.retain(|node| allowed.contains(node));
        }
        if let (false, MemoryPolicy::Bind(bound)) = (self.places_memory, memory_policy()) {
            nodes.retain(|node| bound.contains(node));
        }
        (1..all).contains(&nodes.len()).then_some(nodes)
    }

    /// Whether new memory may go to `node`.
    pub(crate) fn allows(&self, node: u32) -> bool {
        self.confined_to().is_none_or(|nodes| nodes.contains(&node))
    }

    /// What is free on `node`, with the caches that the kernel would drop there.
    pub(super) fn available_on(&self, node: u32) -> Option<u64> {
        let text = self.read(format!("sys/devices/system/node/node{node}/meminfo"))?;
        let text = text.replace(&format!("Node {node} "), "");
        let caches = ["Active(file)", "Inactive(file)", "SReclaimable"];
        let caches = caches.into_iter().filter_map(|key| field(&text, key));
        Some(caches.fold(field(&text, "MemFree")?, u64::saturating_add))
    }
}

/// Reads a list such as `0,2-3`.
fn node_list(list: &str) -> Vec<u32> {
    let span = |span: &str| {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        Some(first.parse().ok()?..=last.parse::<u32>().ok()?.min(MOST_NODES - 1))
    };
    list.trim().split(',').filter_map(span).flatten().collect()
}
