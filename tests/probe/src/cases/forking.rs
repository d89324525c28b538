//! Cases about what a fork does to registered memory.
//!
//! A fork makes private pages copy-on-write. Unless the kernel copies pinned ones for the child
//! at once, the parent's next write moves it to a new page, and the device keeps the old one.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use accelerator_api::Result;
use accelerator_runtime::Vendor;
use rustix::process::{Pid, Signal, kill_process};

use crate::answer::{Answer, tell};
use crate::child::die_with_parent;
use crate::rig::{Rig, Span, failed};
use crate::supervise::silent;

/// Enough to hold a huge page as well as small ones.
pub const LEN: usize = 4 << 20;

/// Runs `work` in a forked child, which then ends without exit hooks.
fn fork(work: impl FnOnce()) -> Result<libc::pid_t> {
    // SAFETY: the child does only what is being observed. A lock that another thread held can only
    // make it hang, which the time limit turns into an answer.
    match unsafe { libc::fork() } {
        0 => {
            die_with_parent();
            work();
            // SAFETY: it takes only a number.
            unsafe { libc::_exit(0) }
        }
        ..0 => Err(failed("fork")(io::Error::last_os_error())),
        child => Ok(child),
    }
}

fn wait(child: libc::pid_t) -> Result<ExitStatus> {
    let mut status = 0;
    // SAFETY: `status` is writable.
    match unsafe { libc::waitpid(child, &mut status, 0) } {
        ..0 => Err(failed("waitpid")(io::Error::last_os_error())),
        _ => Ok(ExitStatus::from_raw(status)),
    }
}

/// A forked child answers for itself. The result is heard only if it did not.
fn in_child(observe: impl FnOnce() -> Answer) -> Result<Answer> {
    Ok(silent(Some(wait(fork(|| tell(&observe()))?)?)))
}

pub fn register_in_child<V: Vendor>(rig: &Rig<V>, memory: Span) -> Result<Answer> {
    // The runtime APIs finish starting only on first use.
    rig.registered(rustix::param::page_size())?;
    in_child(|| Answer::of(rig.register(memory)))
}

/// The child crashes if the vendor has kept the pages out of it.
pub fn read_in_child<V: Vendor>(rig: &Rig<V>, memory: Span) -> Result<Answer> {
    memory.fill(1);
    rig.register(memory)?;
    in_child(|| match memory.count(1) == memory.len() {
        true => Answer::new("the child reads the parent's bytes", ""),
        false => Answer::new("the child reads other bytes", ""),
    })
}

/// Registers, forks, rewrites, uploads and compares, while the child still shares the pages.
pub fn rewrite<V: Vendor>(rig: &Rig<V>, memory: Span) -> Result<Answer> {
    let (old, new) = (1, 2);
    memory.fill(old);
    rig.register(memory)?;
    let uploader = rig.uploader(memory)?;
    let arrived = |byte| {
        uploader.queue(1)?;
        uploader.fetch().map(|back| back.count(byte))
    };
    if arrived(old)? != memory.len() {
        return Ok(Answer::new("the copy is wrong even before the fork", ""));
    }
    let child = fork(|| {
        loop {
            // SAFETY: it takes no argument.
            unsafe { libc::pause() };
        }
    })?;
    memory.fill(new);
    let fresh = arrived(new);
    if let Some(pid) = Pid::from_raw(child) {
        kill_process(pid, Signal::KILL).map_err(failed("kill"))?;
    }
    wait(child)?;
    Ok(match memory.len() - fresh? {
        0 => Answer::new("the device gets the new bytes", ""),
        stale => Answer::new(
            "the device gets stale bytes",
            format!("{stale} of {}", memory.len()),
        ),
    })
}
