//! When a name in `/dev/shm` goes: with transient memory's last user, or with a creator that fails.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use hostpin::{Accelerator, Backing, ErrorKind, PinOptions, Region};
use hostpin_testkit::{CommandExt, Vendor};

use crate::rig::{KIB, MIB, Rig, refused, required, setup};

const USER: &str = "NAMES_USER";

/// A name that no other test uses. It is removed on drop.
struct Name(String);

impl Name {
    fn new(word: &str) -> Self {
        Self(format!("hostpin-test-{word}-{}", std::process::id()))
    }

    fn path(&self) -> PathBuf {
        PathBuf::from("/dev/shm").join(&self.0)
    }

    /// Whether it is there, or hostpin's own link to it is.
    fn exists(&self) -> bool {
        let user = fs::metadata("/proc/self").unwrap().uid();
        let link = format!("/dev/shm/hostpin-transient-{user}/{}", self.0);
        self.path().exists() || fs::exists(link).unwrap()
    }

    fn transient(&self, len: usize) -> Backing {
        Backing::Transient {
            name: self.0.clone(),
            len,
        }
    }

    fn lasting(&self, len: usize) -> Backing {
        Backing::Shared {
            name: self.0.clone(),
            len,
        }
    }

    /// Waits for it to go. Another test's process may be in the middle of removing it.
    #[track_caller]
    fn assert_gone(&self) {
        hostpin_testkit::wait_until("the name to go", || !self.exists());
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let _ = hostpin::unlink_shared(&self.0);
    }
}

fn first_byte(region: &Region) -> u8 {
    let mut byte = [0];
    region.read_at(0, &mut byte).unwrap();
    byte[0]
}

fn use_shared_memory(gpu: Accelerator) {
    gpu.region(Backing::Memfd(1), &PinOptions::default())
        .unwrap();
}

#[test]
fn transient_memory_goes_with_its_last_user_and_not_before() {
    setup().on(Vendor::Cuda, |rig| {
        let name = Name::new("last");
        let open = |len| rig.gpu.region(name.transient(len), &required());
        let (mut first, second) = (open(MIB).unwrap(), open(KIB).unwrap());
        refused(open(2 * MIB), ErrorKind::InvalidInput, &["exists with 1"]);
        first.write_at(0, &[7]).unwrap();
        first.close().unwrap();
        assert_eq!(first_byte(&open(MIB).unwrap()), 7);

        // A copy is a user too.
        rig.sim().hold_all();
        drop(rig.gpu.stream().unwrap().upload(second, rig.device(KIB)));
        use_shared_memory(rig.gpu);
        assert!(name.path().exists());
        rig.sim().release_all();
        rig.trim_to(0);
        name.assert_gone();
        assert_eq!(first_byte(&open(2 * MIB).unwrap()), 0);
    });
}

#[test]
fn a_file_that_is_in_use_or_is_not_hostpins_is_never_removed() {
    setup().on_host(|rig| {
        let name = Name::new("theirs");
        fs::write(name.path(), b"theirs").unwrap();
        let taken = rig.gpu.region(name.transient(1), &required());
        refused(taken, ErrorKind::InvalidInput, &["is not transient"]);
        assert_eq!(fs::read(name.path()).unwrap(), b"theirs");
        fs::remove_file(name.path()).unwrap();
        name.assert_gone();

        // Someone puts a file of their own in the place of ours.
        let region = rig.gpu.region(name.transient(MIB), &required()).unwrap();
        fs::remove_file(name.path()).unwrap();
        fs::write(name.path(), b"theirs").unwrap();
        region.close().unwrap();
        assert_eq!(fs::read(name.path()).unwrap(), b"theirs");

        // Someone opens ours without hostpin.
        let name = Name::new("opened");
        let region = rig.gpu.region(name.transient(MIB), &required()).unwrap();
        let theirs = File::open(name.path()).unwrap();
        region.close().unwrap();
        use_shared_memory(rig.gpu);
        assert!(name.path().exists());
        drop(theirs);
        use_shared_memory(rig.gpu);
        name.assert_gone();
    });
}

#[test]
fn a_creator_that_fails_removes_the_name_only_if_nobody_has_attached() {
    setup().on_host(|rig| {
        let name = std::sync::Arc::new(Name::new("failing"));
        for backing in [Name::transient, Name::lasting] {
            let cancelled = required().progress(|_| ControlFlow::Break(()));
            refused(
                rig.gpu.region(backing(&name, MIB), &cancelled),
                ErrorKind::Cancelled,
                &[],
            );
            name.assert_gone();

            let (keep, kept) = std::sync::mpsc::channel();
            let theirs = name.clone();
            let attaching = required().progress(move |_| {
                let mut region = rig.gpu.region(backing(&theirs, MIB), &required()).unwrap();
                region.write_at(0, &[7]).unwrap();
                // Lasting memory must stay even if whoever attached has left again.
                if matches!(backing(&theirs, 0), Backing::Transient { .. }) {
                    keep.send(region).unwrap();
                }
                ControlFlow::Break(())
            });
            refused(
                rig.gpu.region(backing(&name, MIB), &attaching),
                ErrorKind::Cancelled,
                &[],
            );
            assert_eq!(
                first_byte(&rig.gpu.region(backing(&name, MIB), &required()).unwrap()),
                7
            );
            drop(kept);
        }
        assert_eq!(fs::metadata(name.path()).unwrap().mode() & 0o7777, 0o600);
    });
}

#[test]
fn a_sweep_leaves_the_users_own_locks_alone() {
    setup().on_host(|rig| {
        let name = Name::new("locked");
        let region = rig.gpu.region(name.transient(MIB), &required()).unwrap();
        let lock = || {
            rustix::fs::fcntl_lock(
                region.fd().unwrap(),
                rustix::fs::FlockOperation::NonBlockingLockExclusive,
            )
        };
        lock().unwrap();
        use_shared_memory(rig.gpu);
        crate::rig::in_forked_child(|| assert!(lock().is_err()));
    });
}

/// Attaches to the names and leaves them at random, until it is killed or its input ends.
fn be_a_user(request: &str) -> ! {
    let (seed, names) = request.split_once(' ').unwrap();
    let (gpu, mut random) = (
        Rig::open(None).gpu,
        fastrand::Rng::with_seed(seed.parse().unwrap()),
    );
    let names = Vec::from_iter(names.split(' '));
    thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
    eprintln!("started");
    loop {
        let (name, len) = (random.choice(&names).unwrap().to_string(), 64 * KIB);
        let path = format!("/dev/shm/{name}");
        let options = required().background(random.bool());
        let region = gpu
            .region(Backing::Transient { name, len }, &options)
            .unwrap();
        let ours = rustix::fs::fstat(region.fd().unwrap()).unwrap().st_ino;
        // If every user's memory has the name for as long as it is used, all have the same.
        for _ in 0..random.u8(1..4) {
            assert_eq!(fs::metadata(&path).unwrap().ino(), ours);
            thread::sleep(Duration::from_micros(random.u64(..300)));
        }
        drop(region);
        thread::sleep(Duration::from_micros(random.u64(..2000)));
    }
}

#[test]
fn users_that_come_go_and_are_killed_at_random_share_one_memory_and_leave_nothing() {
    if let Ok(request) = env::var(USER) {
        be_a_user(&request);
    }
    setup().on_host(|rig| {
        let (names, mut random) = (["one", "two"].map(Name::new), fastrand::Rng::with_seed(18));
        let start = |seed: u64| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
            command
                .clean_env()
                .env(USER, format!("{seed} {} {}", names[0].0, names[1].0));
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::piped());
            let mut user = command.spawn().unwrap();
            let said = BufReader::with_capacity(1, user.stderr.as_mut().unwrap())
                .lines()
                .next();
            assert_eq!(said.unwrap().unwrap(), "started");
            user
        };
        let kill = |mut user: Child| {
            user.kill().unwrap();
            let said = user.wait_with_output().unwrap().stderr;
            assert!(said.is_empty(), "{}", String::from_utf8_lossy(&said));
        };
        let (mut users, mut left_behind) = (Vec::new(), 0);
        for round in 1..=200 {
            while users.len() < 3 {
                users.push(start(random.u64(..)));
            }
            thread::sleep(Duration::from_micros(random.u64(..5000)));
            kill(users.swap_remove(random.usize(..users.len())));
            if round % 10 == 0 {
                users.drain(..).for_each(kill);
                left_behind += names.iter().filter(|name| name.exists()).count();
                use_shared_memory(rig.gpu);
                names.iter().for_each(Name::assert_gone);
            }
        }
        assert!(
            left_behind > 0,
            "no user was killed while it had any memory"
        );
    });
}

#[test]
fn a_background_region_that_dev_shm_has_no_space_for_is_refused_at_once() {
    let no_limits = tempfile::tempdir().unwrap();
    let settings = format!("sysroot:\"{}\",pin:never", no_limits.path().display());
    setup().conf(&settings).on_host(|rig| {
        let (name, shm) = (Name::new("large"), rustix::fs::statvfs("/dev/shm").unwrap());
        let len = (shm.f_blocks * shm.f_frsize) as usize + 16 * MIB;
        // If it were granted after all, it must not go on to fill the machine.
        let options = PinOptions::default()
            .background(true)
            .progress(|_| ControlFlow::Break(()));
        let whole = rig.gpu.region(name.transient(len), &options);
        refused(whole, ErrorKind::OutOfMemory, &["--shm-size"]);
        let growing = rig
            .gpu
            .region(name.transient(0), &options.max_size(len))
            .unwrap();
        refused(growing.grow(len), ErrorKind::OutOfMemory, &["--shm-size"]);
    });
}
