//! Whether an amount fits, and which setting of which launcher makes it fit.

use super::Need;
use super::limits::Limits;
use crate::base::format_size;
use crate::base::system::{Container, System};
use crate::pin::share::DEFAULT_PERCENT;

pub(super) fn judge(
    bytes: u64,
    limits: &Limits,
    system: &System,
    obstacle: Option<String>,
) -> Need {
    let ranks = limits.share.ranks;
    let total = bytes.saturating_mul(ranks.into());
    let (mut problems, mut advice) = (Vec::from_iter(obstacle), Vec::new());

    if let Some(limit) = limits.memlock.ok().filter(|&limit| bytes > limit) {
        problems.push(format!("RLIMIT_MEMLOCK is {}", format_size(limit)));
        advice.extend(raise_memlock(bytes, system.container()));
    }
    let short = limits.capacities.iter().filter(|limit| total > limit.bytes);
    if let Some(tightest) = short.clone().min_by_key(|limit| limit.bytes) {
        let (all, limit) = (format_size(total), format_size(tightest.bytes));
        problems.push(format!("{all} in all is over {}, {limit}", tightest.source));
        // Enough that the default share covers the need, and the job has room for the rest.
        let gibibytes = (total.div_ceil(DEFAULT_PERCENT).saturating_mul(100)).div_ceil(1 << 30);
        let machine_is_short = short.clone().any(|limit| limit.source == "MemTotal");
        advice.push(match machine_is_short {
            true if system.is_wsl() => {
                format!("set memory={gibibytes}GB in .wslconfig, then run wsl --shutdown")
            }
            true => "pin less, run fewer ranks on this node, or use one with more memory".into(),
            false => raise_cgroup(gibibytes, system.container(), &tightest.source),
        });
    } else if let Some(available) = limits.available.as_ref().filter(|it| total > it.bytes) {
        let (all, left) = (format_size(total), format_size(available.bytes));
        problems.push(format!(
            "{all} in all is over the {left} available now ({})",
            available.source
        ));
        let lacking = format_size(total - available.bytes);
        advice.push(format!("free {lacking} that other work holds, or pin less"));
    }
    if let Some((cap, pinned)) = limits.node_budget()
        && total > cap.bytes.saturating_sub(pinned)
    {
        let mebibytes = total.saturating_add(pinned).div_ceil(1 << 20);
        let (cap, pinned) = (format_size(cap.bytes), format_size(pinned));
        problems.push(format!(
            "the node's budget is {cap}, and {pinned} of it is pinned"
        ));
        advice.push(format!(
            "set HOSTPIN_CONF=node_budget:{mebibytes}MiB, or end a process that hostpin ps lists"
        ));
    }
    if bytes > limits.share.bytes {
        let budget = format_size(limits.share.bytes);
        problems.push(format!("the budget is {budget} ({})", limits.share.source));
        // A larger budget is no cure where the memory does not exist.
        if short.count() == 0 || limits.share_is_set {
            let mebibytes = bytes.div_ceil(1 << 20);
            advice.push(format!("set HOSTPIN_CONF=budget:{mebibytes}MiB"));
        }
    }
    Need {
        bytes,
        ranks,
        fits: problems.is_empty(),
        problems,
        advice,
    }
}

fn raise_memlock(bytes: u64, container: Option<Container>) -> Vec<String> {
    let kibibytes = bytes.div_ceil(1 << 20) * 1024;
    let hard_limit = match container {
        Some(Container::Docker) => "Docker: run with --ulimit memlock=-1",
        Some(Container::Podman) => "Podman: run with --ulimit memlock=-1:-1",
        Some(Container::Kubernetes) => {
            "Kubernetes: add IPC_LOCK to securityContext.capabilities, or set \
             LimitMEMLOCK=infinity in the container runtime's unit"
        }
        Some(Container::Slurm) => {
            "Slurm: set PropagateResourceLimitsExcept=MEMLOCK in slurm.conf, and \
             LimitMEMLOCK=infinity in slurmd's unit"
        }
        Some(Container::Systemd) => "systemd: set LimitMEMLOCK=infinity in the unit",
        None => "if ulimit refuses, raise memlock in /etc/security/limits.conf and log in again",
    };
    vec![
        format!("run ulimit -l {kibibytes}, or unlimited, before the job"),
        hard_limit.into(),
    ]
}

fn raise_cgroup(gibibytes: u64, container: Option<Container>, source: &str) -> String {
    match container {
        Some(kind @ (Container::Docker | Container::Podman)) => {
            format!("{kind}: run with --memory {gibibytes}g")
        }
        Some(Container::Kubernetes) => {
            format!("Kubernetes: set resources.limits.memory to {gibibytes}Gi")
        }
        Some(Container::Slurm) => format!("Slurm: ask for --mem={gibibytes}G"),
        Some(Container::Systemd) => {
            format!("systemd: set MemoryMax={gibibytes}G, and any MemoryHigh, in the unit")
        }
        None => format!("raise {source} to {gibibytes} GiB"),
    }
}
