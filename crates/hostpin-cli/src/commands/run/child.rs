//! Waits for a command so that, seen from outside, this process is the command.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::{io, mem, ptr};

use libc::{c_int, sigset_t};
use rustix::process::{DumpableBehavior, Signal};

/// The signals with which people and schedulers end a job, or ask it to save its state.
const PASSED_ON: [c_int; 7] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
];
const TICK: libc::timespec = libc::timespec {
    tv_sec: 0,
    tv_nsec: 250_000_000,
};

/// Runs `command` to its end, passes signals on to it, and calls `tick` a few times a second.
///
/// The process must have one thread. Those signals stay blocked afterwards.
pub(super) fn supervise(mut command: Command, mut tick: impl FnMut()) -> io::Result<ExitStatus> {
    let (awaited, mut mask) = (
        set_of(&[&PASSED_ON[..], &[libc::SIGCHLD]].concat()),
        set_of(&[]),
    );
    // SAFETY: the sets are initialised. The closure makes only system calls, as a forked child may.
    unsafe {
        libc::sigprocmask(libc::SIG_BLOCK, &awaited, &mut mask);
        // While this signal is ignored, the kernel throws a child's status away.
        let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        command.pre_exec(move || {
            libc::signal(libc::SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
            // SIGKILL cannot be caught, so the kernel passes it on.
            Ok(rustix::process::set_parent_process_death_signal(Some(
                Signal::KILL,
            ))?)
        });
    }
    let mut child = command.spawn()?;
    loop {
        // SAFETY: zeros are a valid `siginfo_t`, and all three pointers outlive the call.
        let (signal, sender) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            (libc::sigtimedwait(&awaited, &mut info, &TICK), info.si_code)
        };
        // A key on the terminal signals the whole process group, so the command has had it already.
        let is_key = sender == libc::SI_KERNEL && [libc::SIGINT, libc::SIGQUIT].contains(&signal);
        if PASSED_ON.contains(&signal) && !is_key {
            // SAFETY: the call takes no pointer, and the id is the child's until it is waited for.
            unsafe { libc::kill(child.id() as libc::pid_t, signal) };
        }
        match child.try_wait()? {
            Some(status) => return Ok(status),
            None => tick(),
        }
    }
}

/// Ends this process with the same exit code, or by the same signal.
pub(super) fn end_as(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        // A core of this process would take the place of the command's.
        let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        // SAFETY: the set is initialised, and no code of ours runs as a handler.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_UNBLOCK, &set_of(&[signal]), ptr::null_mut());
            libc::raise(signal);
        }
    }
    // A container's first process cannot be ended by its own signal.
    process::exit((status.code()).unwrap_or(128 + status.signal().unwrap_or(0)))
}

fn set_of(signals: &[c_int]) -> sigset_t {
    // SAFETY: zeros are a valid `sigset_t`, and the calls write only to it.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}
