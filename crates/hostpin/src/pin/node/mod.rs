//! The node's ledger: one file in `/dev/shm`, in which a user's processes say what they hold.
//!
//! Each process has a slot, and writes nowhere else. The slot's *entry* has its totals, and its
//! *notes* have the rest: its command, its tags, and which shared files it pins. The `account` is
//! this process's side of that. It is kept whether or not there is a ledger, so a process without
//! one follows the same rules, and is alone in every `census`.
//!
//! Nothing waits for another process. To take some of what all share, a process checks that there
//! is room, writes down that it is asking, and checks again with everyone's asks counted. Of two
//! that ask at once, at least one sees the other. One that then has no room withdraws, and tries
//! again after a random pause. So a stopped process keeps its bytes and holds up nobody.
//!
//! An entry counts while its process holds a lock on the slot, which the kernel drops when the
//! process dies. Nobody clears the entries of the dead. They are counted like the others, which errs
//! on the safe side, until a request would be refused: only then are locks and notes looked at.
//!
//! The file is read and written with system calls and never mapped, so whatever is done to it
//! raises no signal. Its contents are input. After any fault the process warns once, and goes on
//! without it.

mod account;
mod admit;
mod census;
mod file;
mod layout;
mod repeats;
mod seat;

pub(crate) use account::{
    Item, another_is_short, by_tag, publish_pooled_tags, slabs_have_changed, warn_once,
    without_joining,
};
pub(crate) use admit::{Refusal, Request, admit, patiently, record};
pub(crate) use census::{Census, Holder};
pub(crate) use file::{folder_for, read_holders};
pub(crate) use layout::Kind;
