//! The one path by which host memory leaves hostpin. It runs when a record's last hold goes.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::record::{Contents, Hold, Kind, Owned};
use super::{fence, index};
use crate::base::os::background::TimeLimit;
use crate::base::os::size;
use crate::base::{Error, ErrorKind, Result, process};
use crate::driver::{Device, opened_devices};

/// The last holds on records that a driver failed to unregister.
static STUCK: parking_lot::Mutex<Vec<Hold>> = parking_lot::Mutex::new(Vec::new());

/// How a hold is given up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Manner {
    /// The caller must not wait for a stream.
    Promptly,
    /// The caller waits for the driver, if it is the last holder.
    Patiently,
    /// The caller waits for the driver, and must be the last holder.
    Alone,
}

/// Why a hold still stands.
enum Stop {
    WouldWait,
    Failed(Error),
}

/// What a released record owned, and what the one that it shared owned if that went with it.
type Released = (Option<Contents>, Option<Contents>);

impl Hold {
    /// Gives the hold up, and unregisters here and now if it is the last. After an error it stands.
    pub(crate) fn release(&mut self) -> Result<()> {
        self.release_in(Manner::Patiently).map(drop)
    }

    /// Releases the record now, and gives its owner back. It is an error if anything else still
    /// uses the memory. After any error the hold stands, and the call may be repeated.
    pub(crate) fn close(&mut self) -> Result<Owned> {
        process::check()?;
        fence::sweep();
        self.fences_have_passed();
        let (ours, _shared) = self.release_in(Manner::Alone)?;
        Ok(ours
            .and_then(|it| it.owner)
            .expect("the last holder gets the owner"))
    }

    /// Fails as [`close`](Self::close) would if anything else still uses the memory.
    pub(crate) fn check_unused(&self) -> Result<()> {
        fence::sweep();
        self.fences_have_passed();
        if self.is_in_use() {
            Err(self.in_use())
        } else {
            Ok(())
        }
    }

    fn in_use(&self) -> Error {
        let record = &self.record;
        let message = match record.is_shared() {
            true => {
                format!("a part of {record:?} is still registered or being copied, or is in a pool")
            }
            false => "a fence that the memory was given has not passed".to_owned(),
        };
        Error::new(ErrorKind::InUse, message)
    }

    fn release_in(&mut self, manner: Manner) -> Result<Released> {
        process::check()?;
        self.give_up(manner).map_err(|stop| match stop {
            Stop::Failed(error) => error,
            Stop::WouldWait => unreachable!("this caller may wait"),
        })
    }

    /// The steps of the release path. The caller drops what it returns, under no lock.
    fn give_up(&mut self, manner: Manner) -> Result<Released, Stop> {
        let record = Arc::clone(&self.record);
        let mut state = record.state.lock();
        if manner == Manner::Alone && record.is_used_besides(&state) {
            return Err(Stop::Failed(self.in_use()));
        }
        if record.is_shared() {
            record.holders.fetch_sub(1, Ordering::Release);
            self.spent = true;
            return Ok((None, None));
        }
        if !state.fencing.fences.is_empty() {
            let (fences, hold) = (std::mem::take(&mut state.fencing.fences), self.pass_on());
            drop(state);
            fence::after(fences, || drop(hold));
            // Its copies may have ended long ago, and its owner must not wait for another call. A
            // block has no owner, and its pool sweeps when it wants one.
            if record.kind != Kind::Block {
                fence::sweep_briefly();
            }
            return Ok((None, None));
        }
        let registration = record.registration.get();
        if manner == Manner::Promptly && registration.is_some_and(|it| it.may_wait()) {
            return Err(Stop::WouldWait);
        }

        state.busy = true;
        let mut shares = state.shares.take();
        drop(state);
        let unregistered = match (&mut shares, registration) {
            (Some(shared), _) if manner == Manner::Alone => shared.give_up(Manner::Patiently),
            (Some(shared), _) => shared.give_up(manner),
            (None, Some(ours)) => {
                // SAFETY: this is the last holder, no fence is left, and nobody can get a hold.
                let done = unsafe { ours.unregister() };
                done.map(|()| (None, None)).map_err(|why| {
                    Stop::Failed(why.context(format_args!("cannot unregister {record:?}")))
                })
            }
            (None, None) => Ok((None, None)),
        };
        // The index must forget the range before its memory goes, or the next mapping would collide.
        if unregistered.is_ok() {
            index::remove(&record);
        }

        let mut state = record.state.lock();
        state.busy = false;
        record.settled.notify_all();
        match unregistered {
            Ok((shared, _)) => {
                record.holders.store(0, Ordering::Release);
                self.spent = true;
                Ok((Some(std::mem::take(&mut state.contents)), shared))
            }
            Err(stop) => {
                state.shares = shares;
                Err(stop)
            }
        }
    }

    /// Gives the hold up for a destructor, which has nobody to report to.
    fn abandon(&mut self, manner: Manner) {
        let stop = match process::is_running().then(|| self.give_up(manner)) {
            Some(Ok(_)) => return,
            Some(Err(stop)) if process::is_running() => stop,
            _ => return std::mem::forget(self.pass_on()),
        };
        let mut hold = self.pass_on();
        match stop {
            Stop::WouldWait => self
                .device
                .janitor
                .run(move || hold.abandon(Manner::Patiently)),
            Stop::Failed(error) => {
                if !std::mem::replace(&mut self.state.lock().warned, true) {
                    let len = size(self.capacity);
                    log::warn!("{error}; {len} stay mapped and charged until a trim succeeds");
                }
                STUCK.lock().push(hold);
            }
        }
    }

    /// Moves the hold out of a value that is only borrowed.
    fn pass_on(&mut self) -> Self {
        Self {
            record: Arc::clone(&self.record),
            spent: std::mem::replace(&mut self.spent, true),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.spent {
            self.abandon(Manner::Promptly);
        }
    }
}

/// Releases all the memory that has no more users, and tries again what a driver refused. It gives
/// the devices whose background threads did not finish within `limit`.
pub(crate) fn collect(limit: TimeLimit) -> Vec<&'static Device> {
    let stuck = std::mem::take(&mut *STUCK.lock());
    drop(stuck);
    fence::sweep_urgently();
    let mut devices = opened_devices();
    devices.retain(|device| !device.janitor.settle(limit));
    devices
}

/// How many bytes `device`'s driver has failed to unregister.
pub(crate) fn stuck_bytes(device: &Device) -> u64 {
    let stuck = STUCK.lock();
    let theirs = stuck
        .iter()
        .filter(|hold| hold.device.shares_driver(device));
    theirs.map(|hold| hold.capacity as u64).sum()
}
