//! The readers against saved trees of other machines, and against this process's real limits.

use hostpin_testkit::{Isolated, can_lock, isolated, vm_locked, vm_rss};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use super::*;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn fixture(name: &str) -> System {
    System::at(
        &Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures")
            .join(name),
    )
}

fn tree(files: &[(&str, &str)]) -> (TempDir, System) {
    let root = TempDir::new().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let system = System::at(root.path());
    (root, system)
}

fn limit(bytes: u64, source: &str) -> Option<(u64, String)> {
    Some((bytes, source.into()))
}

fn tightest(limits: Vec<Limit>) -> Option<(u64, String)> {
    let limits = limits.into_iter().map(|it| (it.bytes, it.source));
    limits.min_by_key(|(bytes, _)| *bytes)
}

#[test]
fn a_two_socket_server_is_bound_by_its_memory() {
    let system = fixture("two-socket");
    assert_eq!(tightest(system.limits()), limit(512 * GIB, "MemTotal"));
    assert_eq!(tightest(system.rooms()), limit(480 * GIB, "MemAvailable"));
    assert_eq!(system.limits().len(), 1);
    assert_eq!(system.nodes(), [0, 1]);
    assert_eq!(system.max_map_count(), Some(65530));
    assert_eq!((system.is_wsl(), system.container()), (false, None));
    let pages = ExplicitHugePages {
        size: 2 * MIB,
        total: 1024,
        free: 1000,
    };
    assert_eq!(system.explicit_huge_pages(), Some(pages));
    let modes = system.transparent_huge_pages();
    assert_eq!(modes.anonymous.as_deref(), Some("madvise"));
    assert_eq!(modes.shmem.as_deref(), Some("never"));
}

#[test]
fn pci_addresses_are_read_in_every_spelling() {
    let system = fixture("two-socket");
    assert_eq!(system.node_of_pci("0000:3b:00.0"), Some(0));
    for address in ["0000:af:00.0", "00000000:AF:00.0", "af:00.0"] {
        assert_eq!(system.node_of_pci(address), Some(1), "{address}");
    }
    for address in ["0000:03:00.0", "0001:af:00.0", "../../x.0", ""] {
        assert_eq!(system.node_of_pci(address), None, "{address}");
    }
}

#[test]
fn a_version_1_container_is_bound_by_its_cgroup_and_cache_is_room() {
    let system = fixture("cgroup-v1");
    let source = "cgroup /docker/4f1c memory.limit_in_bytes";
    assert_eq!(tightest(system.limits()), limit(8 * GIB, source));
    assert_eq!(tightest(system.rooms()), limit(6 * GIB, source));
    assert_eq!(system.limits().len(), 2);
    assert_eq!(system.container(), Some(Container::Docker));
}

#[test]
fn a_version_2_parent_binds_its_unlimited_leaf() {
    let system = fixture("cgroup-v2");
    let source = "cgroup /kubepods/pod1 memory.max";
    assert_eq!(tightest(system.limits()), limit(512 * MIB, source));
    assert_eq!(tightest(system.rooms()), limit(412 * MIB, source));
    assert_eq!(system.limits().len(), 3);
    assert_eq!(system.container(), Some(Container::Kubernetes));
}

#[test]
fn wsl_is_recognised() {
    let system = fixture("wsl");
    assert!(system.is_wsl());
    assert_eq!(tightest(system.limits()), limit(16 * GIB, "MemTotal"));
    assert!(system.nodes().is_empty());
}

#[test]
fn a_namespaced_cgroup_is_read_afresh_at_its_mount() {
    let (root, system) = tree(&[
        ("proc/self/cgroup", "0::/\n"),
        (
            "proc/self/mountinfo",
            "9 8 0:2 / /my\\040groups rw - cgroup2 cgroup2 rw\n",
        ),
        ("my groups/memory.max", "9000\n"),
        ("my groups/memory.high", "8000\n"),
        ("my groups/memory.current", "1000\n"),
    ]);
    assert_eq!(
        tightest(system.rooms()),
        limit(7000, "cgroup / memory.high")
    );
    std::fs::write(root.path().join("my groups/memory.current"), "8500\n").unwrap();
    assert_eq!(tightest(system.rooms()), limit(0, "cgroup / memory.high"));
}

#[test]
fn a_hidden_version_1_parent_still_binds() {
    let (_root, system) = tree(&[
        ("proc/self/cgroup", "4:memory:/\n0::/\n"),
        (
            "sys/fs/cgroup/memory/memory.limit_in_bytes",
            "9223372036854771712\n",
        ),
        (
            "sys/fs/cgroup/memory/memory.stat",
            "hierarchical_memory_limit 4096\n",
        ),
    ]);
    assert_eq!(
        tightest(system.limits()),
        limit(4096, "cgroup / hierarchical_memory_limit")
    );
}

#[test]
fn zfs_gives_up_its_clean_data_down_to_its_least_size() {
    for (least, clean, evictable) in [(1, 10, 10), (12, 10, 5), (20, 10, 0)] {
        let rows = format!(
            "name type data\nc_min 4 {least}\nsize 4 17\nmru_size 4 99\nmru_evictable_data 4 {}\n\
             mfu_evictable_metadata 4 1\nmru_ghost_evictable_data 4 99\n",
            clean - 1
        );
        let (_root, system) = tree(&[
            ("proc/meminfo", "MemAvailable: 1 kB\n"),
            ("proc/spl/kstat/zfs/arcstats", &rows),
        ]);
        assert_eq!(tightest(system.rooms()).unwrap().0, 1024 + evictable);
    }
}

#[test]
fn a_cpuset_confines_the_process_to_its_nodes_memory() {
    let node = "Node 1 MemTotal: 90 kB\nNode 1 MemFree:  4 kB\nNode 1 Active(anon): 50 kB\n\
                Node 1 Inactive(file): 2 kB\nNode 1 SReclaimable: 1 kB\n";
    for (allowed, bytes) in [("1", 7 << 10), ("0-1", 100 << 10)] {
        let (_root, system) = tree(&[
            ("proc/meminfo", "MemAvailable: 100 kB\n"),
            (
                "proc/self/status",
                &format!("Mems_allowed_list:\t{allowed}\n"),
            ),
            ("sys/devices/system/node/has_memory", "0-1\n"),
            ("sys/devices/system/node/node1/meminfo", node),
        ]);
        assert_eq!(tightest(system.rooms()).unwrap().0, bytes);
        assert_eq!(system.allows(0), allowed != "1");
    }
}

#[test]
fn a_process_that_is_moved_gets_its_new_cgroups_room_and_reclaimable_slab_is_room() {
    let (root, system) = tree(&[
        ("proc/self/cgroup", "0::/\n"),
        ("proc/self/mountinfo", ""),
        ("sys/fs/cgroup/job/memory.max", "900\n"),
        ("sys/fs/cgroup/job/memory.current", "800\n"),
        (
            "sys/fs/cgroup/job/memory.stat",
            "slab_reclaimable 50\nslab 70\n",
        ),
    ]);
    assert_eq!(tightest(system.rooms()), None);
    std::fs::write(root.path().join("proc/self/cgroup"), "0::/job\n").unwrap();
    assert_eq!(
        tightest(system.rooms()),
        limit(150, "cgroup /job memory.max")
    );
}

#[test]
fn what_a_version_1_cgroup_has_swapped_out_counts_against_its_joint_limit() {
    let (_root, system) = tree(&[
        ("proc/self/cgroup", "4:memory:/\n"),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"),
        ("sys/fs/cgroup/memory/memory.usage_in_bytes", "100\n"),
        ("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "900\n"),
        ("sys/fs/cgroup/memory/memory.memsw.usage_in_bytes", "700\n"),
        ("sys/fs/cgroup/memory/memory.stat", "total_swap 600\n"),
    ]);
    assert_eq!(
        tightest(system.rooms()),
        limit(200, "cgroup / memory.memsw.limit_in_bytes")
    );
}

#[test]
fn missing_and_malformed_files_are_unknown_facts() {
    let (_root, system) = tree(&[
        (
            "proc/meminfo",
            "MemTotal: 99999999999999999 kB\nMemAvailable: lots\n",
        ),
        ("proc/self/cgroup", "nonsense"),
        (
            "sys/devices/system/node/has_memory",
            "0,x,1022-4294967295\n",
        ),
    ]);
    assert_eq!(
        (tightest(system.limits()), tightest(system.rooms())),
        (None, None)
    );
    assert_eq!(system.explicit_huge_pages(), None);
    assert_eq!(system.transparent_huge_pages().anonymous, None);
    assert_eq!(system.nodes(), [0, 1022, 1023]);
}

#[test]
fn this_machine_is_read() {
    isolated(|| {
        let system = System::of(&Config::default());
        assert!(tightest(system.rooms()).unwrap().0 <= tightest(system.limits()).unwrap().0);
        assert!(huge_page_size() > page_size() && huge_page_size().is_power_of_two());
        for disabled in [true, false] {
            rustix::thread::disable_transparent_huge_pages(disabled).unwrap();
            assert_eq!(
                system.transparent_huge_pages().disabled_for_process,
                disabled
            );
        }
    });
}

fn lower(resource: Resource, bytes: u64) {
    setrlimit(
        resource,
        Rlimit {
            current: Some(bytes),
            ..getrlimit(resource)
        },
    )
    .unwrap();
}

#[test]
fn an_enforced_memlock_limit_is_followed_down_to_zero() {
    Isolated::new().memlock(1 << 20).run(|| {
        assert_eq!(memlock_limit(), Some(MIB));
        let byte = 0_u8;
        // SAFETY: locking changes no memory.
        assert_eq!(unsafe { libc::mlock((&raw const byte).cast(), 1) }, 0);
        assert_eq!(locked_bytes(), Some(page_size() as u64));
        for bytes in [MIB / 2 + 1, 0] {
            lower(Resource::Memlock, bytes);
            assert_eq!(memlock_limit(), Some(bytes));
        }
    });
}

#[test]
fn the_trial_needs_no_address_space() {
    Isolated::new().memlock(1 << 20).run(|| {
        let before = getrlimit(Resource::As);
        lower(Resource::As, 0);
        let found = memlock_limit();
        setrlimit(Resource::As, before).unwrap();
        assert_eq!(found, Some(MIB));
    });
}

#[test]
fn the_trial_agrees_with_mlock_and_leaves_nothing() {
    isolated(|| {
        let bytes = getrlimit(Resource::Memlock)
            .current
            .unwrap_or(u64::MAX)
            .min(8 * MIB);
        lower(Resource::Memlock, bytes);
        let resident = vm_rss();
        let expected = (!can_lock(bytes as usize + page_size())).then_some(bytes);
        assert_eq!(memlock_limit(), expected);
        assert_eq!(vm_locked(), 0);
        assert!(vm_rss() < resident + (4 << 20));
    });
}
