//! Real processes that share a ledger of their own, on a machine of a few MiB.

mod damage;
mod rules;
mod storm;
mod worker;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use hostpin::NodeStats;
use hostpin_testkit::Isolated;
use tempfile::TempDir;
use worker::Worker;

/// Sizes in these tests are in units of this, so that they are whole pages on any machine.
const UNIT: u64 = 64 << 10;

/// A `sysroot` with 100 units of memory, of which the node may pin 75 by default.
struct Node(TempDir);

/// Runs `body` in a process of its own, whose settings make it read the node's ledger.
#[track_caller]
fn on_a_node(body: impl FnOnce(&Node)) {
    on_a_node_for(Duration::from_secs(120), body);
}

#[track_caller]
fn on_a_node_for(limit: Duration, body: impl FnOnce(&Node)) {
    if env::var_os(worker::VARIABLE).is_some() {
        worker::serve();
    }
    let output = Isolated::new().timeout(limit).output(|| {
        let node = Node::new();
        let mut config = hostpin::config().unwrap();
        config.sysroot = Some(node.0.path().into());
        hostpin::configure(config).unwrap();
        body(&node);
    });
    print!("{}", String::from_utf8_lossy(&output.stdout));
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

impl Node {
    fn new() -> Self {
        let node = Self(TempDir::new().unwrap());
        node.set_available(100);
        node
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn set_available(&self, units: u64) {
        let (total, available) = (100 * UNIT / 1024, units * UNIT / 1024);
        self.write(
            "proc/meminfo",
            &format!("MemTotal: {total} kB\nMemAvailable: {available} kB\n"),
        );
    }

    fn root(&self) -> &Path {
        self.0.path()
    }

    fn folder(&self) -> PathBuf {
        let user = rustix::process::geteuid().as_raw();
        self.root().join(format!("dev/shm/hostpin-{user}"))
    }

    /// A process that no launcher has counted.
    fn worker(&self, settings: &str) -> Worker {
        Worker::start(self.root(), settings, None)
    }

    /// One of four ranks, whose share is 18.75 units.
    fn rank(&self, settings: &str) -> Worker {
        Worker::start(self.root(), settings, Some(4))
    }

    fn stats(&self) -> NodeStats {
        hostpin::node_stats().unwrap()
    }

    fn pinned(&self) -> u64 {
        self.stats().pinned_bytes / UNIT
    }
}
