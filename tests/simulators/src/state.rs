//! Everything that the simulated library knows, under one lock.
//!
//! Only `BTreeMap`s hold it: valgrind takes a hash table in a static for a possible leak.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use crate::capture::Captures;
use crate::memory::Memory;
use crate::settings::Settings;
use crate::stream::Streams;

/// How many lines of a list are kept.
const KEPT: usize = 256;

pub(crate) type Guard = MutexGuard<'static, State>;

pub(crate) struct State {
    pub settings: Settings,
    pub memory: Memory,
    pub streams: Streams,
    pub captures: Captures,
    pub initialized: bool,
    pub lost: bool,
    pub contexts: BTreeSet<usize>,
    pub counters: BTreeMap<&'static str, usize>,
    pub violations: Vec<String>,
    pub advice: Vec<String>,
    /// The next ticket for the driver's lock, and the one being served.
    pub tickets: (usize, usize),
    next_handle: usize,
}

static STATE: Mutex<State> = Mutex::new(State {
    settings: Settings::new(),
    memory: Memory::new(),
    streams: Streams::new(),
    captures: Captures::new(),
    initialized: false,
    lost: false,
    contexts: BTreeSet::new(),
    counters: BTreeMap::new(),
    violations: Vec::new(),
    advice: Vec::new(),
    tickets: (0, 0),
    next_handle: 0x5100_0000_0000_0000,
});

static PROGRESS: Condvar = Condvar::new();

pub(crate) fn lock() -> Guard {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sleeps until `ready`, which is tried again after every [`notify`].
pub(crate) fn wait(state: Guard, mut ready: impl FnMut(&State) -> bool) -> Guard {
    (PROGRESS.wait_while(state, |state| !ready(state))).unwrap_or_else(PoisonError::into_inner)
}

/// Records that the caller broke one of the vendor's rules.
pub fn violate(rule: String) {
    lock().violate(rule);
}

pub(crate) fn notify() {
    PROGRESS.notify_all();
}

/// Runs `work` under the lock that a real driver holds while it pins. Waiters are served in turn.
pub(crate) fn with_driver_lock(work: impl FnOnce()) {
    let mut state = lock();
    if state.settings.register_cost.is_zero() {
        return;
    }
    let ticket = state.tickets.0;
    state.tickets.0 += 1;
    drop(wait(state, |state| state.tickets.1 == ticket));
    work();
    lock().tickets.1 += 1;
    notify();
}

impl State {
    /// A number that names nothing else, is never reused, and needs all 64 bits.
    pub fn new_handle(&mut self) -> usize {
        self.next_handle += 16;
        self.next_handle
    }

    pub fn count(&mut self, counter: &'static str, amount: usize) {
        *self.counters.entry(counter).or_default() += amount;
    }

    pub fn violate(&mut self, rule: String) {
        if self.violations.len() < KEPT && !self.violations.contains(&rule) {
            self.violations.push(rule);
        }
    }

    pub fn note_advice(&mut self, line: String) {
        if self.advice.len() == KEPT {
            self.advice.remove(0);
        }
        self.advice.push(line);
    }
}
