//! Runs part of a test in a process of its own, by executing the test again.
//!
//! The child runs the test from its top, passes over earlier isolated calls, runs the one that it
//! was started for and exits. So a test may isolate several times, in a loop too, but what it
//! does before a call happens in both processes: make temporary files inside the closure, or hand
//! their path over with [`Isolated::env`].

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::process::{CommandExt as _, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use crate::{SIM_VARIABLE, Vendor};

/// Which of the test's isolated calls the child is to run.
const CALL: &str = "TESTKIT_CALL";
/// A folder with the results of the earlier calls.
const RESULTS: &str = "TESTKIT_RESULTS";
const STARTED: &str = "\n[isolated closure started]\n";
const FINISHED: &str = "\n[isolated closure finished]\n";
/// How a simulator's exit report marks a broken rule.
const VIOLATION: &str = " simulator: violation: ";
const PATIENCE: Duration = Duration::from_secs(120);

const AMBIENT_PREFIXES: [&str; 8] = [
    "HOSTPIN_", "LOCAL_", "OMPI_", "MPI_", "MV2_", "PMI_", "PALS_", "SLURM_",
];
const AMBIENT_NAMES: [&str; 5] = [
    "DS_ACCELERATOR",
    "RANK",
    "WORLD_SIZE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
];

thread_local! {
    /// The results of this test's isolated calls so far.
    static HISTORY: RefCell<Vec<Output>> = const { RefCell::new(Vec::new()) };
}

/// Runs `body` in a clean process of its own. Short for `Isolated::new().run(body)`.
#[track_caller]
pub fn isolated(body: impl FnOnce()) {
    Isolated::new().run(body);
}

/// Polls until `condition` holds, and panics with `what` if it never does.
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(poll(PATIENCE / 2, condition), "timed out waiting: {what}");
}

fn poll(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() > limit {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    true
}

/// Gives any command the surroundings of an isolated test.
pub trait CommandExt {
    /// Removes hostpin's, DeepSpeed's and launchers' variables, and hides real vendor libraries.
    /// Call it before the other methods.
    fn clean_env(&mut self) -> &mut Self;

    /// Points the vendor's driver at its simulator.
    fn simulator(&mut self, vendor: Vendor) -> &mut Self;

    /// Lowers `RLIMIT_MEMLOCK` and drops `CAP_IPC_LOCK`, so that the limit binds root too.
    fn memlock(&mut self, bytes: usize) -> &mut Self;
}

impl CommandExt for Command {
    fn clean_env(&mut self) -> &mut Self {
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if AMBIENT_NAMES.contains(&&*text)
                || AMBIENT_PREFIXES.iter().any(|p| text.starts_with(p))
            {
                self.env_remove(&name);
            }
        }
        self.envs(Vendor::EVERY.map(|vendor| (vendor.variable(), "none")))
    }

    fn simulator(&mut self, vendor: Vendor) -> &mut Self {
        self.env(vendor.variable(), vendor.library())
    }

    fn memlock(&mut self, bytes: usize) -> &mut Self {
        // SAFETY: the hook only makes system calls, which is allowed between fork and exec.
        unsafe { self.pre_exec(move || limit_memlock(bytes as libc::rlim_t)) }
    }
}

fn limit_memlock(bytes: libc::rlim_t) -> io::Result<()> {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    const CAP_IPC_LOCK: u32 = 14;
    let check = |result: libc::c_long| match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    let mut header = [CAPABILITY_VERSION_3, 0];
    // Effective, permitted and inheritable, for capabilities 0 to 31 and then 32 to 63.
    let mut sets = [[0_u32; 3]; 2];
    // SAFETY: each pointer is to a live local with the layout that the kernel expects.
    unsafe {
        check(libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit).into())?;
        limit.rlim_max = limit.rlim_max.min(bytes);
        limit.rlim_cur = limit.rlim_max;
        check(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit).into())?;

        check(libc::syscall(libc::SYS_capget, &mut header, &mut sets))?;
        sets[0] = sets[0].map(|set| set & !(1 << CAP_IPC_LOCK));
        check(libc::syscall(libc::SYS_capset, &mut header, &sets))?;
        // Without this, root would regain the capability at exec.
        check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64).into())
    }
}

/// The surroundings of a closure that runs in a process of its own.
///
/// The child starts with [`CommandExt::clean_env`], so it finds no vendor library unless given one.
#[derive(Clone, Debug, Default)]
#[must_use = "nothing happens until `run` or `output`"]
pub struct Isolated {
    variables: Vec<(OsString, Option<OsString>)>,
    simulators: Vec<Vendor>,
    memlock: Option<usize>,
    timeout: Option<Duration>,
}

impl Isolated {
    /// No simulator, the inherited limits, and two minutes to finish.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        let (name, value) = (name.as_ref().into(), value.as_ref().into());
        self.variables.push((name, Some(value)));
        self
    }

    /// Removes an environment variable, such as one that hides a vendor's library.
    pub fn env_remove(mut self, name: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.as_ref().into(), None));
        self
    }

    /// Points the vendor's driver at its simulator. May be given for several vendors.
    pub fn simulator(mut self, vendor: Vendor) -> Self {
        self.simulators.push(vendor);
        self
    }

    /// Settings for the simulators, such as `devices:2,pin_cap:128MiB`.
    pub fn sim_settings(self, settings: &str) -> Self {
        self.env(SIM_VARIABLE, settings)
    }

    /// See [`CommandExt::memlock`].
    pub fn memlock(mut self, bytes: usize) -> Self {
        self.memlock = Some(bytes);
        self
    }

    /// How long the child may take before it is killed and the test fails.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit);
        self
    }

    /// Runs `body` in the child. Fails unless it returns, the child exits with 0, and no
    /// simulator is left with a violation.
    #[track_caller]
    pub fn run(self, body: impl FnOnce()) {
        let output = self.execute(body);
        let passed = output.status.success()
            && find(&output.stdout, FINISHED).is_some()
            && find(&output.stderr, VIOLATION).is_none();
        assert!(passed, "isolated test failed: {}", self.describe(&output));
    }

    /// Runs `body` in the child, and returns how the child ended and what it wrote from then on.
    /// Fails only if the child never reached `body` or ran out of time.
    #[track_caller]
    pub fn output(self, body: impl FnOnce()) -> Output {
        let mut output = self.execute(body);
        if let Some(at) = find(&output.stdout, FINISHED) {
            output.stdout.drain(at..at + FINISHED.len());
        }
        output
    }

    #[track_caller]
    fn execute(&self, body: impl FnOnce()) -> Output {
        let call = HISTORY.with_borrow(Vec::len);
        let output = match env::var(CALL).map(|text| text.parse::<usize>()) {
            Ok(Ok(wanted)) if wanted == call => run_and_exit(body),
            Ok(_) => {
                let results = PathBuf::from(env::var_os(RESULTS).expect("the parent's folder"));
                load(&results, call).expect("an earlier call's result")
            }
            Err(_) => self.spawn(call).expect("start the test again"),
        };
        HISTORY.with_borrow_mut(|history| history.push(output.clone()));
        output
    }

    #[track_caller]
    fn spawn(&self, call: usize) -> io::Result<Output> {
        let thread = thread::current();
        let test = thread.name().expect("isolate on the test's own thread");
        let scratch = tempfile::tempdir()?;
        let scratch = scratch.path();
        HISTORY.with_borrow(|history| {
            (history.iter().enumerate()).try_for_each(|(call, output)| save(scratch, call, output))
        })?;

        let mut command = Command::new(env::current_exe()?);
        command.args([test, "--exact", "--include-ignored", "--nocapture"]);
        command.clean_env().env(CALL, call.to_string());
        // The child exits without unwinding, so its temporary files go where ours are removed.
        command.env(RESULTS, scratch).env("TMPDIR", scratch);
        for &vendor in &self.simulators {
            command.simulator(vendor);
        }
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let Some(bytes) = self.memlock {
            command.memlock(bytes);
        }
        // Files rather than pipes: a process that the child leaves behind cannot hold us up.
        let (stdout, stderr) = (scratch.join("stdout"), scratch.join("stderr"));
        command.stdin(Stdio::null());
        command.stdout(File::create(&stdout)?);
        command.stderr(File::create(&stderr)?);

        let mut child = command.spawn()?;
        let limit = self.timeout.unwrap_or(PATIENCE);
        let in_time = poll(limit, || !matches!(child.try_wait(), Ok(None)));
        if !in_time {
            child.kill()?;
        }
        let mut output = Output {
            status: child.wait()?,
            stdout: fs::read(stdout)?,
            stderr: fs::read(stderr)?,
        };
        assert!(
            in_time,
            "killed after {limit:?}: {}",
            self.describe(&output)
        );
        let Some(start) = find(&output.stdout, STARTED) else {
            panic!("`{test}` never ran its closure: {}", self.describe(&output));
        };
        output.stdout.drain(..start + STARTED.len());
        Ok(output)
    }

    fn describe(&self, output: &Output) -> String {
        format!(
            "{}\n{self:?}\n--- its stdout\n{}\n--- its stderr\n{}",
            output.status,
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr)
        )
    }
}

fn run_and_exit(body: impl FnOnce()) -> ! {
    print!("{STARTED}");
    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err() {
        std::process::exit(101);
    }
    print!("{FINISHED}");
    std::process::exit(0)
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    (bytes.windows(text.len())).position(|window| window == text.as_bytes())
}

fn save(folder: &Path, call: usize, output: &Output) -> io::Result<()> {
    let write = |part, bytes: &[u8]| fs::write(folder.join(format!("{call}.{part}")), bytes);
    write("status", &output.status.into_raw().to_ne_bytes())?;
    write("stdout", &output.stdout)?;
    write("stderr", &output.stderr)
}

fn load(folder: &Path, call: usize) -> io::Result<Output> {
    let read = |part| fs::read(folder.join(format!("{call}.{part}")));
    let status = read("status")?.try_into().expect("four bytes");
    Ok(Output {
        status: ExitStatus::from_raw(i32::from_ne_bytes(status)),
        stdout: read("stdout")?,
        stderr: read("stderr")?,
    })
}
