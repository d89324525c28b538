//! A report as one screen of text.

use std::fmt::{self, Display, Formatter};

use super::{Device, Driver, HugePages, Limit, Machine, Need, Report, Requirement, Trial};
use crate::base::format_size;
use crate::pin::NodeStats;

/// Lines are broken to fit this many columns, where they have a space to break at.
const WIDTH: usize = 100;
const LABEL: usize = 12;

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let device = self.device.as_deref().unwrap_or("none");
        section(
            f,
            "Selected",
            [format!("{device} ({})", self.selected_reason)],
        )?;
        section(f, "Drivers", self.drivers.iter().flat_map(driver))?;
        section(f, "Machine", machine(&self.machine))?;
        section(f, "Limits", self.limits.iter().map(limit))?;
        section(f, "Budget", [self.budget()])?;
        section(f, "Node", [node(&self.node)])?;
        section(f, "Huge pages", [huge_pages(&self.huge_pages)])?;
        let fork = self.fork.iter();
        section(
            f,
            "Forks",
            fork.map(|it| format!("{} pages: {}", it.pages, it.reason)),
        )?;
        let settings = self.settings.to_string().replace(',', ", ");
        section(f, "Settings", [settings])?;
        match &self.trial {
            Some(tried) => section(f, "Trial", trial(tried))?,
            None if self.selected.is_some() => section(f, "Trial", ["none, under pin:never"])?,
            None => section(f, "Trial", ["none, without a driver"])?,
        }
        if let Some(need) = &self.need {
            let problems = need.problems.iter().map(|problem| format!("- {problem}"));
            section(f, "Need", [need.to_string()].into_iter().chain(problems))?;
            section(f, "Change", need.advice.iter().map(|it| format!("- {it}")))?;
        }
        section(f, "Required", &self.required)
    }
}

impl Report {
    fn budget(&self) -> String {
        let bytes = match self.budget_bytes {
            u64::MAX => "unlimited".into(),
            bytes => format_size(bytes),
        };
        let source = self.ranks_source.as_ref().map(|it| format!(" ({it})"));
        format!("{bytes} {}{}", each(self.ranks), source.unwrap_or_default())
    }
}

/// The question and its answer, without the reasons.
impl Display for Need {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let answer = if self.fits { "fits" } else { "does not fit" };
        write!(
            f,
            "{} {} {answer}",
            format_size(self.bytes),
            each(self.ranks)
        )
    }
}

impl Display for Requirement {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.usable {
            true => write!(f, "driver {} is usable", self.driver),
            false => write!(f, "driver {} is unusable: {}", self.driver, self.reason),
        }
    }
}

fn each(ranks: u32) -> String {
    match ranks {
        1 => "for 1 rank".into(),
        _ => format!("for each of {ranks} ranks"),
    }
}

fn section(
    f: &mut Formatter<'_>,
    mut label: &str,
    lines: impl IntoIterator<Item = impl Display>,
) -> fmt::Result {
    for line in lines {
        // Paths and vendors' messages must not move the cursor.
        let line = line.to_string().replace(char::is_control, " ");
        let mut row = format!("{label:LABEL$}");
        for (index, word) in line.split(' ').enumerate() {
            if index > 0 && row.chars().count() + word.chars().count() > WIDTH {
                writeln!(f, "{}", row.trim_end())?;
                row = " ".repeat(LABEL + 4);
            }
            row.extend([word, " "]);
        }
        writeln!(f, "{}", row.trim_end())?;
        label = "";
    }
    Ok(())
}

fn driver(driver: &Driver) -> Vec<String> {
    let Driver { name, source, .. } = driver;
    let verdict = if driver.available {
        ""
    } else {
        "unavailable: "
    };
    let library = driver.library.as_ref().map(|it| format!("; {it}"));
    let (reason, library) = (&driver.reason, library.unwrap_or_default());
    let mut lines = vec![format!("{name} ({source}): {verdict}{reason}{library}")];
    // A server's eight like devices take a line for each node.
    let alike = |a: &Device, b: &Device| {
        (&a.name, a.memory_bytes, a.numa_node) == (&b.name, b.memory_bytes, b.numa_node)
    };
    lines.extend(driver.devices.chunk_by(alike).map(|run| {
        let first = &run[0];
        let mut line = format!("  {name}:{}", first.ordinal);
        line.extend(run[1..].last().map(|last| format!("-{}", last.ordinal)));
        line.extend([" ", &first.name]);
        line.extend(
            first
                .memory_bytes
                .map(|it| format!(", {}", format_size(it))),
        );
        line.extend(first.numa_node.map(|node| format!(", NUMA node {node}")));
        let most = first.max_registration_bytes.map(format_size);
        line.extend(most.map(|most| format!(", at most {most} in one registration")));
        line
    }));
    lines
}

fn machine(machine: &Machine) -> Vec<String> {
    let mut facts = Vec::from_iter(machine.container.clone());
    facts.push(match machine.numa_nodes.len() {
        0 | 1 => "1 NUMA node".into(),
        nodes => format!("{nodes} NUMA nodes"),
    });
    facts.push(format!("pages of {}", format_size(machine.page_bytes)));
    facts.extend(
        machine
            .max_map_count
            .map(|it| format!("vm.max_map_count {it}")),
    );
    let wsl = "WSL: Windows also limits pinned memory, by an amount that cannot be read here";
    let wsl = machine.wsl.then(|| wsl.to_owned());
    [facts.join(", ")].into_iter().chain(wsl).collect()
}

fn limit(limit: &Limit) -> String {
    let bytes = limit.bytes.map_or("unlimited".into(), format_size);
    let mut line = format!("{bytes:>10}  {}", limit.name);
    line.extend(limit.detail.as_ref().map(|detail| format!(" ({detail})")));
    line.extend(limit.binds.then_some("  <- binds"));
    line
}

fn node(node: &NodeStats) -> String {
    let (count, pinned) = (node.processes.len(), format_size(node.pinned_bytes));
    match (&node.ledger_problem, node.processes.first()) {
        (Some(problem), _) => {
            format!("no ledger, so each process keeps to its own budget: {problem}")
        }
        (None, None) => "no process is in the ledger".into(),
        (None, Some(largest)) => format!(
            "{pinned} pinned by {count} in the ledger, {} of it by pid {}; see hostpin ps",
            format_size(largest.pinned_bytes),
            largest.pid
        ),
    }
}

fn huge_pages(pages: &HugePages) -> String {
    let mode = |mode: &Option<String>| mode.clone().unwrap_or_else(|| "absent".into());
    let mut line = format!(
        "transparent: {}, for shared memory: {}",
        mode(&pages.transparent),
        mode(&pages.transparent_shared)
    );
    line.extend((pages.disabled_for_process).then_some(", disabled for this process"));
    match pages.explicit_page_bytes {
        Some(size) if pages.explicit_total > 0 => {
            let (free, total) = (pages.explicit_free, pages.explicit_total);
            format!(
                "{line}; explicit: {free} of {total} free, {} each",
                format_size(size)
            )
        }
        _ => format!("{line}; explicit: none reserved"),
    }
}

fn trial(trial: &Trial) -> Vec<String> {
    let (bytes, milliseconds) = (format_size(trial.bytes), trial.seconds * 1e3);
    let state = trial.state.iter();
    let pinned = state.map(|state| format!("{bytes} {state} in {milliseconds:.1} ms"));
    let failed = trial.error.iter().map(|error| format!("failed: {error}"));
    pinned.chain(failed).chain(trial.notes.clone()).collect()
}
