//! What is granted and refused, given what the other processes hold.

use std::os::unix::fs::symlink;

use hostpin::doctor::{Options, examine};

use super::{Node, UNIT, Worker, on_a_node};

/// A name for shared memory, which is removed on drop.
struct Name(String);

impl Name {
    fn new() -> Self {
        Self(format!("hostpin-node-test-{}", std::process::id()))
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let _ = hostpin::unlink_shared(&self.0);
    }
}

#[test]
fn workers_that_start_together_are_promised_no_more_than_there_is_pinned_or_not() {
    for settings in ["pin:require", "pin:never"] {
        on_a_node(|node| {
            let mut workers = Vec::from_iter((0..8).map(|_| node.worker(settings)));
            workers.iter_mut().for_each(|worker| worker.does("free"));
            workers
                .iter_mut()
                .for_each(|worker| worker.tell("begin 30"));
            let answers = Vec::from_iter(workers.iter_mut().map(Worker::answer));
            let refusals = Vec::from_iter(answers.iter().filter(|answer| *answer != "ok"));
            assert_eq!(refusals.len(), 5, "{answers:?}");
            assert!(
                refusals.iter().all(|it| it.contains("being faulted in")),
                "{answers:?}"
            );
            assert_eq!(node.stats().promised_bytes, 90 * UNIT);
            assert_eq!(hostpin::doctor::available_bytes(), Ok(Some(10 * UNIT)));
        });
    }
}

#[test]
fn pages_that_were_resident_already_do_not_use_up_a_promise() {
    use std::ops::ControlFlow;
    const MIB: usize = 1 << 20;
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(root.path().join("dev/shm")).unwrap();
    let settings = format!("threads:1,sysroot:{}", root.path().display());
    crate::rig::setup()
        .conf(&settings)
        .on(hostpin_testkit::Vendor::Cuda, |rig| {
            let mut bytes = vec![0_u8; 64 * MIB];
            bytes[..32 * MIB].fill(1);
            let options = hostpin::PinOptions::default().progress(|done| {
                let promised = hostpin::node_stats().unwrap().promised_bytes as usize;
                let untouched = (64 * MIB - done.faulted_in).min(32 * MIB);
                assert!(promised + 4 * MIB >= untouched, "{promised} at {done:?}");
                ControlFlow::Continue(())
            });
            rig.gpu.register_with(bytes, &options).unwrap();
        });
}

#[test]
fn a_rank_borrows_up_to_the_nodes_ceiling_and_the_others_still_get_their_shares() {
    on_a_node(|node| {
        let (mut large, mut small) = (node.rank(""), node.rank(""));
        large.does("pin 70 kv");
        let holder = format!("pid {} has 4.4 MiB (kv)", large.pid());
        small.cannot("pin 19", &["cannot borrow", &holder]);
        small.cannot("prefer 19", &["cannot borrow", &holder]);
        small.does("pin 18");
        large.cannot("pin 1", &["cannot borrow"]);
        assert_eq!(
            (node.pinned(), node.stats().pageable_bytes),
            (88, 19 * UNIT)
        );
    });
}

#[test]
fn a_share_that_the_user_sets_or_that_has_no_ledger_is_not_exceeded() {
    on_a_node(|node| {
        for settings in ["ranks:4", "budget:18%", "budget:1200KiB", "ledger:off"] {
            let mut rank = node.rank(settings);
            rank.does("pin 18");
            rank.cannot("pin 1", &["the budget is"]);
            assert_eq!(node.pinned(), if settings == "ledger:off" { 0 } else { 18 });
        }
    });
}

#[test]
fn node_budget_caps_all_processes_and_only_the_dead_give_their_part_back() {
    for settings in ["node_budget:40%", "node_budget:2560KiB"] {
        on_a_node(|node| {
            let (mut first, mut second) = (node.worker(settings), node.worker(settings));
            first.does("pin 30 kv");
            first.does("fork");
            first.stop();
            second.cannot(
                "pin 11",
                &["node's budget is 2.5 MiB", &format!("pid {}", first.pid())],
            );
            second.does("pin 10");
            first.kill();
            // Its child lets go of the ledger when it first runs.
            hostpin_testkit::wait_until("the first to leave", || node.pinned() == 10);
            second.does("pin 30");
        });
    }
}

#[test]
fn shared_memory_counts_once_and_whole_and_a_memfd_that_nobody_shares_is_not_divided() {
    on_a_node(|node| {
        let name = Name::new();
        let mut ranks = Vec::from_iter((0..4).map(|_| node.rank("node_budget:60%")));
        ranks
            .iter_mut()
            .for_each(|rank| rank.does(&format!("shared 50 {}", name.0)));
        assert_eq!(node.pinned(), 50);
        assert!(
            node.stats()
                .processes
                .iter()
                .all(|it| it.pinned_bytes == 50 * UNIT)
        );
        ranks[0].cannot("pin 11", &["node's budget"]);
        ranks.truncate(1);
        assert_eq!(node.pinned(), 50);
        ranks.clear();

        let (mut first, mut second) = (node.rank(""), node.rank(""));
        first.does("memfd 50");
        second.cannot("memfd 50", &["cannot borrow"]);
    });
}

#[test]
fn a_rank_has_its_share_besides_its_part_of_shared_memory_on_a_node_that_is_past_its_ceiling() {
    on_a_node(|node| {
        let (name, mut ranks) = (Name::new(), [node.rank(""), node.rank("")]);
        ranks
            .iter_mut()
            .for_each(|rank| rank.does(&format!("shared 20 {}", name.0)));
        let mut other_job = node.worker("");
        other_job.does("pin 70");
        ranks[0].does("pin 8");
        ranks[0].cannot("pin 1", &["cannot borrow"]);
    });
}

#[test]
fn ranks_that_fault_one_file_in_together_are_promised_it_once() {
    on_a_node(|node| {
        let (name, mut ranks) = (Name::new(), [node.rank(""), node.rank(""), node.rank("")]);
        ranks
            .iter_mut()
            .for_each(|rank| rank.does(&format!("begin 60 {}", name.0)));
        // Its last page came in when it was given its length.
        let missing = 60 * UNIT - hostpin_testkit::page_size() as u64;
        assert_eq!(node.stats().promised_bytes, missing);
    });
}

#[test]
fn a_borrower_returns_idle_memory_at_its_next_miss_once_another_is_short() {
    on_a_node(|node| {
        let (mut borrower, mut other) = (node.rank(""), node.rank(""));
        borrower.does("alloc 64");
        borrower.does("free");
        assert!(node.pinned() >= 64);
        other.cannot("pin 30", &["cannot borrow"]);
        // The idle slab could serve this block, so only the shortage makes it go.
        borrower.does("alloc 40");
        other.does("pin 30");
    });
}

#[test]
fn containers_that_share_the_ledger_are_each_held_to_their_own_limit() {
    on_a_node(|host| {
        std::fs::create_dir_all(host.root().join("dev/shm")).unwrap();
        let [one, two] = [40, 48].map(|units| {
            let container = Node::new();
            container.write("proc/self/cgroup", "0::/\n");
            container.write("sys/fs/cgroup/memory.max", &format!("{}\n", units * UNIT));
            symlink(host.root().join("dev"), container.root().join("dev")).unwrap();
            container
        });
        let mut held = [one.worker(""), two.worker("")];
        held.iter_mut().for_each(|worker| worker.does("begin 28"));
        assert_eq!(host.pinned(), 56);
        let neighbour = format!("node, pid {} has 1.8 MiB (untagged)", held[0].pid());
        one.worker("").cannot("pin 13", &["memory.max", &neighbour]);
        two.worker("").does("pin 13");
        two.worker("node_budget:75%").does("pin 8");
        two.worker("node_budget:75%")
            .cannot("pin 9", &["node's budget"]);
    });
}

#[test]
fn promises_count_on_the_numa_nodes_that_their_process_is_confined_to() {
    on_a_node(|node| {
        node.write("sys/devices/system/node/has_memory", "0-1\n");
        let confined_to = |number: u32| {
            let free = format!("Node {number} MemFree: {} kB\n", 40 * UNIT / 1024);
            node.write(
                &format!("sys/devices/system/node/node{number}/meminfo"),
                &free,
            );
            node.write(
                "proc/self/status",
                &format!("Mems_allowed_list:\t{number}\n"),
            );
            node.worker("")
        };
        let mut first = confined_to(0);
        first.does("begin 30");
        confined_to(0).cannot("pin 11", &["NUMA node 0"]);
        confined_to(1).does("pin 40");
    });
}

#[test]
fn a_process_is_listed_with_its_command_driver_and_tags_in_pools_and_outside() {
    on_a_node(|node| {
        assert_eq!(node.stats().processes, []);
        let mut worker = node.worker("");
        for request in [
            "pin 3 kv",
            "pin 2 weights",
            "pin 1 kv",
            "alloc 20 loader",
            "pin 4 kv",
        ] {
            worker.does(request);
        }
        let listed = &node.stats().processes[0];
        let tags = Vec::from_iter(
            listed
                .tags
                .iter()
                .map(|(tag, bytes)| (tag.as_str(), bytes / UNIT)),
        );
        assert_eq!(tags, [("kv", 8), ("loader", 20), ("weights", 2)]);
        assert_eq!(
            (listed.pid, listed.drivers.join(",")),
            (worker.pid(), "host".into())
        );
        assert!(listed.command.contains("--exact") && listed.pinned_bytes >= 30 * UNIT);
        worker.does("free");
        worker.does("trim");
        let listed = &node.stats().processes[0];
        assert_eq!((listed.pinned_bytes, listed.tags.len()), (0, 0));
    });
}

#[test]
fn a_tight_loop_leaves_the_ledger_at_most_its_one_range_behind_and_never_ahead() {
    on_a_node(|node| {
        let mut worker = node.worker("");
        worker.does("loop 1");
        assert!(node.pinned() <= 1);
        worker.does("pin 2");
        assert_eq!(node.pinned(), 3);
        worker.does("free");
        worker.does("loop 1");
        worker.does("free");
        assert_eq!(node.pinned(), 0);

        let mut capped = node.worker("node_budget:50%");
        capped.does("loop 1");
        assert_eq!(node.pinned(), 1);
    });
}

#[test]
fn the_doctor_counts_what_others_pin_and_creates_nothing() {
    on_a_node(|node| {
        let mut config = hostpin::config().unwrap();
        config.apply("node_budget:50%").unwrap();
        hostpin::configure(config).unwrap();
        let report = || examine(&Options::default().need(30 * UNIT)).unwrap();
        assert!(report().is_satisfied(), "{}", report());
        assert!(!node.root().join("dev").exists());
        let mut worker = node.worker("");
        worker.does("pin 21");
        let report = report();
        assert!(
            report.unmet()[0].contains("1.3 MiB of it is pinned"),
            "{report}"
        );
        assert_eq!(report.node.processes[0].pid, worker.pid());
    });
}
