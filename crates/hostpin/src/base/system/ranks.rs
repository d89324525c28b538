//! How many processes of one job share this node, as its launcher says.

use crate::base::Config;

/// A count above this is taken for nonsense.
const MOST_RANKS: u32 = 1 << 16;

/// The innermost launcher comes first: `torchrun` is often the one task of a Slurm step.
const VARIABLES: [&str; 8] = [
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
];

/// These describe the whole allocation, and are set outside its steps too.
const OF_A_SLURM_JOB: [&str; 2] = ["SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"];

/// The node's ranks, and the setting or variable that gave the count. With neither, it is 1.
pub(crate) fn ranks(config: &Config) -> (u32, Option<&'static str>) {
    match config.ranks {
        Some(ranks) => (ranks, Some("the ranks setting")),
        None => launched(|name| std::env::var(name).ok()),
    }
}

fn launched(variable: impl Fn(&str) -> Option<String>) -> (u32, Option<&'static str>) {
    // In a batch script or `salloc`'s shell, Slurm's variables count the tasks that `srun` could
    // start, and none has been started. Those two steps have no number, or one of the highest.
    let step = variable("SLURM_STEP_ID").and_then(|step| step.trim().parse::<i32>().ok());
    let is_a_task = step.is_some_and(|step| step >= 0) || variable("SLURM_JOB_ID").is_none();
    let found = VARIABLES.into_iter().find_map(|name| {
        let text = variable(name).filter(|_| is_a_task || !OF_A_SLURM_JOB.contains(&name))?;
        let ranks = if name.starts_with("SLURM") {
            let node = variable("SLURM_NODEID").and_then(|node| node.trim().parse().ok());
            on_node(&text, node)
        } else {
            count(&text)
        };
        Some((ranks?, Some(name)))
    });
    found.unwrap_or((1, None))
}

fn count(text: &str) -> Option<u32> {
    text.trim()
        .parse()
        .ok()
        .filter(|count| (1..=MOST_RANKS).contains(count))
}

/// Reads Slurm's `4(x2),3`: 4 tasks on each of two nodes, then 3. An unknown node has the most.
fn on_node(list: &str, node: Option<u64>) -> Option<u32> {
    let (mut nodes, mut own, mut most) = (0, None, None);
    for run in list.trim().split(',') {
        let (tasks, repeats) = match run.split_once("(x") {
            Some((tasks, repeats)) => (count(tasks), count(repeats.strip_suffix(')')?)?),
            None => (count(run), 1),
        };
        nodes += u64::from(repeats);
        most = most.max(Some(tasks?));
        if node.is_some_and(|node| node < nodes) {
            own = own.or(tasks);
        }
    }
    own.or(most)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_launcher_that_makes_sense_gives_the_count() {
        for (environment, count, source) in [
            ("", 1, None),
            (
                "LOCAL_WORLD_SIZE=8 SLURM_TASKS_PER_NODE=1",
                8,
                Some("LOCAL_WORLD_SIZE"),
            ),
            (
                "LOCAL_WORLD_SIZE=0 LOCAL_SIZE=-2 MPI_LOCALNRANKS=6",
                6,
                Some("MPI_LOCALNRANKS"),
            ),
            (
                "SLURM_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=1",
                4,
                Some("SLURM_TASKS_PER_NODE"),
            ),
            (
                "SLURM_TASKS_PER_NODE=4(x2),3 SLURM_NODEID=2",
                3,
                Some("SLURM_TASKS_PER_NODE"),
            ),
            (
                "SLURM_TASKS_PER_NODE=2,5(x3),3",
                5,
                Some("SLURM_TASKS_PER_NODE"),
            ),
            ("SLURM_JOB_ID=7 SLURM_TASKS_PER_NODE=64", 1, None),
            (
                "SLURM_JOB_ID=7 SLURM_STEP_ID=4294967290 SLURM_NTASKS_PER_NODE=8",
                1,
                None,
            ),
            (
                "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_TASKS_PER_NODE=2",
                2,
                Some("SLURM_TASKS_PER_NODE"),
            ),
            (
                "SLURM_JOB_ID=7 SLURM_STEP_TASKS_PER_NODE=2 SLURM_TASKS_PER_NODE=8",
                2,
                Some("SLURM_STEP_TASKS_PER_NODE"),
            ),
            ("SLURM_TASKS_PER_NODE=4(x LOCAL_SIZE=4000000000", 1, None),
        ] {
            let variable = |name: &str| {
                let mut pairs = environment
                    .split(' ')
                    .filter_map(|pair| pair.split_once('='));
                pairs
                    .find(|pair| pair.0 == name)
                    .map(|pair| pair.1.to_owned())
            };
            assert_eq!(launched(variable), (count, source), "{environment}");
        }
    }

    #[test]
    fn the_setting_overrides_the_launcher() {
        hostpin_testkit::Isolated::new()
            .env("LOCAL_SIZE", "4")
            .run(|| {
                let mut config = Config::default();
                assert_eq!(ranks(&config), (4, Some("LOCAL_SIZE")));
                config.ranks = Some(2);
                assert_eq!(ranks(&config).0, 2);
            });
    }
}
