//! Ledgers that cannot be used, met at the start and in the middle of a process's life.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, chown, symlink};
use std::path::Path;

use hostpin::{Accelerator, Backing};
use rustix::process::{Resource, Rlimit, setrlimit};

use super::{Node, UNIT, on_a_node};
use crate::rig::{record_warnings, required, warnings};

/// Something done to the ledger, which is given its path and that of a bystander's file.
type Damage = fn(&Path, &Path);

fn open(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

fn length(path: &Path) -> u64 {
    path.metadata().unwrap().len()
}

fn noise(path: &Path, from: u64, len: usize) {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(5).fill(&mut bytes);
    open(path).write_all_at(&bytes, from).unwrap();
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn costs_one_warning(cause: &str, damage: Damage) {
    on_a_node(|node| {
        let (ledger, bystander) = (node.folder().join("ledger"), node.root().join("bystander"));
        let mut running = node.rank("");
        running.does("pin 2");
        fs::write(&bystander, "mine").unwrap();
        set_mode(&bystander, 0o600);
        damage(&ledger, &bystander);
        let problem = node.stats().ledger_problem.expect(cause);
        assert!(problem.contains(cause), "no {cause:?} in: {problem}");
        for mut rank in [node.rank(""), running] {
            rank.does("pin 8");
            rank.does("free");
            rank.does("pin 18");
            rank.cannot("pin 1", &["the budget is"]);
            assert_eq!(rank.ask("warnings"), "1", "{cause}");
        }
        assert_eq!(fs::read(bystander).unwrap(), b"mine");
    });
}

#[test]
fn a_ledger_that_is_cut_short_or_full_of_noise_costs_one_warning() {
    let damages: [Damage; 6] = [
        |it, _| open(it).set_len(0).unwrap(),
        |it, _| open(it).set_len(9).unwrap(),
        |it, _| open(it).set_len(length(it) - 1).unwrap(),
        |it, _| open(it).set_len(1 << 40).unwrap(),
        |it, _| noise(it, 0, 1 << 20),
        |it, _| noise(it, length(it), 4096),
    ];
    damages
        .into_iter()
        .for_each(|damage| costs_one_warning("damaged", damage));
}

#[test]
fn a_ledger_of_a_newer_version_costs_one_warning() {
    costs_one_warning("version 2", |it, _| {
        open(it).write_all_at(&2_u64.to_ne_bytes(), 8).unwrap()
    });
}

#[test]
fn a_ledger_that_is_read_only_or_open_to_others_costs_one_warning() {
    costs_one_warning("mode is 400", |it, _| set_mode(it, 0o400));
    costs_one_warning("mode is 666", |it, _| set_mode(it, 0o666));
}

#[test]
fn a_ledger_of_another_users_costs_one_warning() {
    // Only root can give a file away. Anyone else meets the same check through the mode.
    match rustix::process::geteuid().is_root() {
        true => costs_one_warning("user 1", |it, _| chown(it, Some(1), None).unwrap()),
        false => costs_one_warning("mode is 660", |it, _| set_mode(it, 0o660)),
    }
}

#[test]
fn a_ledger_that_is_replaced_by_a_link_or_a_pipe_costs_one_warning() {
    costs_one_warning("link", |it, bystander| {
        fs::remove_file(it)
            .and_then(|()| symlink(bystander, it))
            .unwrap();
    });
    costs_one_warning("link", |it, bystander| {
        fs::remove_file(it)
            .and_then(|()| fs::hard_link(bystander, it))
            .unwrap();
    });
    costs_one_warning("link", |it, bystander| {
        let (folder, elsewhere) = (it.parent().unwrap(), bystander.parent().unwrap());
        fs::remove_dir_all(folder)
            .and_then(|()| symlink(elsewhere, folder))
            .unwrap();
    });
    costs_one_warning("wrong kind", |it, _| {
        fs::remove_file(it).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, it, 0o600.into()).unwrap();
    });
}

#[test]
fn a_process_rejoins_with_all_that_it_holds_when_the_ledger_is_removed() {
    on_a_node(|node| {
        let mut worker = node.worker("");
        worker.does("pin 5 kv");
        fs::remove_dir_all(node.folder()).unwrap();
        worker.does("pin 2");
        assert_eq!(
            (node.pinned(), node.stats().processes[0].tags["kv"]),
            (7, 5 * UNIT)
        );
        assert_eq!(worker.ask("warnings"), "0");
    });
}

fn pin_here() -> hostpin::Region {
    let host = Accelerator::open("host").unwrap();
    host.region(Backing::Anonymous(UNIT as usize), &required())
        .unwrap()
}

#[test]
fn a_file_that_takes_the_ledgers_descriptor_is_neither_written_nor_closed() {
    on_a_node(|node: &Node| {
        let _first = pin_here();
        let is_ledger = |fd: &i32| {
            fs::read_link(format!("/proc/self/fd/{fd}")).is_ok_and(|it| it.ends_with("ledger"))
        };
        let (descriptor, mine) = (
            (3..1024).find(is_ledger).unwrap(),
            tempfile::tempfile().unwrap(),
        );
        // SAFETY: this does to the ledger's descriptor what a program that closes all of them does.
        unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&mine), descriptor) };
        hostpin_testkit::wait_until("the process to rejoin", || node.pinned() == 1);
        let _second = pin_here();
        assert_eq!((node.pinned(), mine.metadata().unwrap().len()), (2, 0));
        assert!(
            Path::new(&format!("/proc/self/fd/{descriptor}")).exists() && !is_ledger(&descriptor)
        );
    });
}

#[test]
fn a_limit_on_file_sizes_costs_one_warning_and_no_signal() {
    on_a_node(|_| {
        record_warnings();
        let limit = Some(1 << 20);
        setrlimit(
            Resource::Fsize,
            Rlimit {
                current: limit,
                maximum: limit,
            },
        )
        .unwrap();
        let _held = [pin_here(), pin_here()];
        assert_eq!(warnings("ulimit -f"), 1);
    });
}
