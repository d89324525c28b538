//! What registering does to a forked child's view of the memory.
//!
//! The trait promises nothing here, and vendors differ. A program that forks its workers must
//! know, so the answer goes into the report.

use std::io::{self, Read};

use accelerator_api::Capabilities;

use super::register::reported;
use crate::buffer::{Buffer, KIB, pattern};
use crate::child::note;
use crate::rig::Rig;
use crate::verdict::Verdict;

/// What a child can find, by its exit status.
const VIEWS: [&str; 5] = [
    "sees the bytes from before the fork",
    "sees the parent's later writes",
    "sees zeros",
    "does not have the pages",
    "sees other bytes than the parent's",
];

/// Forks, writes the pattern for `seed + 1` over that for `seed`, and says what the child sees then.
fn view_from_child(buffer: Buffer, seed: usize) -> Verdict<&'static str> {
    let len = buffer.fill(seed).len();
    let contents = [pattern(seed, len), pattern(seed + 1, len), vec![0; len]];
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: the child makes only system calls and comparisons before it ends.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(writer);
        // This returns when the parent, having written, closes its end.
        let _ = reader.read_exact(&mut [0]);
        // SAFETY: the call changes nothing. It fails if a page is not mapped.
        let view = match unsafe { libc::msync(buffer.range.as_ptr().cast(), len, libc::MS_ASYNC) } {
            0 => contents
                .iter()
                .position(|it| buffer.equals(it))
                .unwrap_or(4),
            _ => 3,
        };
        // SAFETY: the child ends without running the driver's exit hooks.
        unsafe { libc::_exit(view as i32) };
    }
    if child < 0 {
        return Err(io::Error::last_os_error().into());
    }
    buffer.holds_pattern(seed, "a fork leaves the parent's bytes alone")?;
    buffer.fill(seed + 1);
    drop(writer);
    let mut status = 0;
    // SAFETY: the status goes to a live local.
    while unsafe { libc::waitpid(child, &mut status, 0) } != child {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error.into());
        }
    }
    let view = VIEWS.get(libc::WEXITSTATUS(status) as usize);
    Ok(view
        .filter(|_| libc::WIFEXITED(status))
        .unwrap_or(&"crashes"))
}

pub fn fork(rig: &Rig) -> Verdict {
    let pinned = rig.register(rig.map(64 * KIB)?)?;
    let view = view_from_child(pinned, 1)?;
    note(&format!("in registered memory, a forked child {view}"));
    reported(rig, pinned, true)?;
    if rig.claims(Capabilities::COPIES) {
        let back = Buffer::map(pinned.len())?;
        rig.round_trip(pinned, back)?;
        // This is the kernel's doing before Linux 5.9, and no driver can prevent it.
        if back.equals(&pattern(1, back.len())) {
            note("after a fork, the parent's writes to registered memory do not reach the device");
        } else {
            back.holds_pattern(2, "after a fork, an upload reads the parent's bytes")?;
        }
    }
    rig.unregister(pinned)?;
    let later = view_from_child(pinned, 3)?;
    if [view, later] != [VIEWS[0]; 2] {
        note(&format!("once it is unregistered, a forked child {later}"));
    }
    Ok(())
}
