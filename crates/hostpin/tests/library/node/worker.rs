//! The running test again, as a process that pins what it is told to.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use hostpin::{AllocOptions, Backing, PinOptions, Policy, Tag};
use hostpin_testkit::CommandExt;

use super::UNIT;
use crate::rig::{MIB, Raw, Rig, at, required, warnings};

pub const VARIABLE: &str = "NODE_WORKER";

/// It is killed on drop.
pub struct Worker {
    process: Child,
    line: BufReader<UnixStream>,
}

impl Worker {
    pub fn start(root: &Path, settings: &str, ranks: Option<u32>) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
        command.clean_env().memlock(8 * MIB).env(VARIABLE, "1");
        let settings = format!("sysroot:\"{}\",threads:1,{settings}", root.display());
        command.env("HOSTPIN_CONF", settings);
        command.envs(ranks.map(|ranks| ("LOCAL_WORLD_SIZE", ranks.to_string())));
        command.stdin(OwnedFd::from(theirs.try_clone().unwrap()));
        command.stderr(OwnedFd::from(theirs)).stdout(Stdio::null());
        let (process, line) = (command.spawn().unwrap(), BufReader::new(ours));
        Self { process, line }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn tell(&mut self, request: &str) {
        let line = format!("{request}\n");
        if self.line.get_ref().write_all(line.as_bytes()).is_err() {
            let status = self.process.wait().unwrap();
            panic!("a worker ended with {status}: {}", self.answer());
        }
    }

    pub fn answer(&mut self) -> String {
        let mut answer = String::new();
        self.line.read_line(&mut answer).expect("an answer in time");
        answer.trim_end().into()
    }

    pub fn ask(&mut self, request: &str) -> String {
        self.tell(request);
        self.answer()
    }

    #[track_caller]
    pub fn does(&mut self, request: &str) {
        assert_eq!(self.ask(request), "ok", "{request}");
    }

    #[track_caller]
    pub fn cannot(&mut self, request: &str, words: &[&str]) {
        let answer = self.ask(request);
        assert!(
            words.iter().all(|word| answer.contains(word)),
            "no {words:?} in: {answer}"
        );
    }

    /// Returns once all its threads have stopped.
    pub fn stop(&self) {
        let (pid, mut status) = (self.pid() as libc::pid_t, 0);
        // SAFETY: the process is our child, and `status` is writable.
        unsafe {
            libc::kill(pid, libc::SIGSTOP);
            libc::waitpid(pid, &mut status, libc::WUNTRACED);
        }
        assert!(libc::WIFSTOPPED(status), "a worker ended with {status:#x}");
    }

    /// Kills it, and leaves the children that it forked alive until it is dropped.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        let status = self.process.wait().unwrap();
        assert!(
            status.signal() == Some(libc::SIGKILL),
            "a worker ended with {status}: {}",
            self.answer()
        );
    }

    pub fn resume(&self) {
        // SAFETY: the process is our child.
        unsafe { libc::kill(self.pid() as libc::pid_t, libc::SIGCONT) };
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

/// Forks a child that does nothing for `millis`, or until the test lets go of this worker.
pub fn fork_an_idler(millis: libc::c_int) {
    let mut input = libc::pollfd {
        fd: 0,
        events: 0,
        revents: 0,
    };
    // SAFETY: the child makes only system calls.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        if libc::fork() == 0 {
            libc::poll(&mut input, 1, millis);
            libc::_exit(0);
        }
    }
}

/// Answers each line, `VERB NUMBER NAME`, with `ok` or an error. Most numbers are units.
pub fn serve() -> ! {
    let gpu = Rig::open(None).gpu;
    let mut held = Vec::<Box<dyn Send>>::new();
    for request in io::stdin().lines().map_while(Result::ok) {
        let mut words = request.split(' ');
        let verb = words.next().unwrap();
        let number: u64 = words.next().map_or(0, |it| it.parse().unwrap());
        let (len, name) = ((number * UNIT) as usize, words.next().unwrap_or("untagged"));
        let tag = Tag::new(name).unwrap();
        let mut region = |backing, options: PinOptions| {
            let region = gpu.region(backing, &options.tag(tag))?;
            let why_pageable = region.why_pageable().cloned();
            held.push(Box::new(region));
            why_pageable.map_or(Ok(()), Err)
        };
        let outcome = match verb {
            "pin" => region(Backing::Anonymous(len), required()),
            "prefer" => region(Backing::Anonymous(len), PinOptions::default()),
            "memfd" => region(Backing::Memfd(len), required()),
            "shared" => region(
                Backing::Shared {
                    name: name.into(),
                    len,
                },
                required(),
            ),
            // It stays where it has been granted the memory and has touched none of it.
            "begin" => {
                let backing = match name {
                    "untagged" => Backing::Anonymous(len),
                    _ => Backing::Shared {
                        name: name.into(),
                        len,
                    },
                };
                let options = PinOptions::default().progress(|_| {
                    eprintln!("ok");
                    loop {
                        thread::park();
                    }
                });
                region(backing, options)
            }
            "alloc" => {
                let options = AllocOptions::default().policy(Policy::Require).tag(tag);
                (gpu.alloc_with::<u8>(len, &options)).map(|buffer| held.push(Box::new(buffer)))
            }
            // It registers one range over and over, and keeps the last registration.
            "loop" => {
                let raw = Raw::new(gpu, len);
                // SAFETY: the memory is never unmapped, and nothing reads or writes it.
                let register =
                    || unsafe { gpu.register_region(at(raw.start), len, (), &required()) };
                (0..1000)
                    .try_for_each(|_| register().map(drop))
                    .and_then(|()| register().map(|it| held.push(Box::new(it))))
            }
            "free" => {
                held.clear();
                Ok(())
            }
            "trim" => hostpin::trim(),
            "fork" => {
                fork_an_idler(-1);
                Ok(())
            }
            "churn" => {
                thread::spawn(move || super::storm::churn(gpu, number));
                continue;
            }
            "warnings" => {
                eprintln!("{}", warnings("ledger"));
                continue;
            }
            _ => unreachable!("{request}"),
        };
        eprintln!(
            "{}",
            outcome.map_or_else(|error| error.to_string(), |()| "ok".into())
        );
    }
    std::process::exit(0)
}
