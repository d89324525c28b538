//! The check that the machine has room, made before any page is touched.
//!
//! The kernel counts memory only once it is faulted in, so threads and processes that pin together
//! also count what they have been promised. A request that is refused is never counted.

use parking_lot::Mutex;

use super::node::{self, Census, Item, Kind, Refusal, Request};
use crate::base::os::inspect::InFile;
use crate::base::system::{Limit, System};
use crate::base::{Error, ErrorKind, Result, Shortfall, config, format_size};

/// Room in the machine's memory that others do not count on, until the pages are in or this drops.
#[derive(Debug)]
pub(crate) struct Headroom {
    /// What is promised, and how much of that has arrived since the ledger was last told.
    state: Mutex<(Item, u64)>,
}

impl Headroom {
    pub(crate) fn take(bytes: usize) -> Result<Self> {
        Self::take_in(None, bytes)
    }

    /// [`take`](Self::take), for memory that may lie in a shared file.
    pub(crate) fn take_in(at: Option<InFile>, bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self::of(Item::NONE));
        }
        let (config, bytes) = (config::current()?, bytes as u64);
        let request = Request {
            config: &config,
            kind: Kind::Promised,
            bytes,
            tag: None,
            at,
            driver: None,
        };
        let item = node::patiently(|| {
            // The machine is read after the promises, so pages that arrive in between count twice
            // instead of not at all. A reading therefore lasts only while the promises do not change.
            let mut last: Option<(u64, Vec<Limit>)> = None;
            node::admit(request, &mut |census| {
                let promises = census.fingerprint();
                last.take_if(|(then, _)| *then != promises);
                let (_, rooms) =
                    last.get_or_insert_with(|| (promises, System::of(&config).rooms()));
                judge(census, rooms, bytes)
            })
        })?;
        Ok(Self::of(item))
    }

    fn of(promised: Item) -> Self {
        let state = Mutex::new((promised, 0));
        Self { state }
    }

    /// How much is still promised.
    pub(crate) fn bytes(&self) -> u64 {
        self.state.lock().0.bytes()
    }

    /// Notes that the kernel now counts `bytes` of it. Telling the ledger takes a system call, so
    /// that waits until a small part of what is left has arrived.
    pub(crate) fn arrived(&self, bytes: usize) {
        let mut state = self.state.lock();
        let (promised, untold) = &mut *state;
        *untold += bytes as u64;
        if *untold >= (promised.bytes() / 16).min(64 << 20) {
            let _arrived = promised.split_off(std::mem::take(untold));
            drop(state);
        }
    }
}

fn judge(promised: Census<'_>, rooms: &[Limit], bytes: u64) -> Result<u64, Refusal> {
    let left = (rooms.iter()).map(|room| (promised.room(room.scope, room.bytes, bytes), room));
    let Some((left, room)) = left
        .min_by_key(|(left, _)| *left)
        .filter(|(left, _)| *left < bytes)
    else {
        return Ok(bytes);
    };
    let less = match promised.total(room.scope) {
        0 => String::new(),
        total => format!(", less {} that is being faulted in", format_size(total)),
    };
    let message = format!(
        "only {} of memory is available ({}{less})",
        format_size(left),
        room.source
    );
    let lacking = Shortfall::Exactly((bytes - left) as usize);
    let error = Error::new(ErrorKind::OutOfMemory, message).short_by(lacking);
    Err(Refusal::new(error, Some(room.scope)))
}
