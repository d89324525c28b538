//! The one record of a piece of host memory, and the holds on it.

use std::any::Any;
use std::fmt;
use std::num::NonZeroUsize;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use super::fencing::Fencing;
use super::index;
use crate::base::sync::{AtomicUsize, Condvar, Mutex, MutexGuard};
use crate::base::{Reason, Result};
use crate::driver::Device;

/// A value that a record keeps for someone, and drops or gives back later.
pub(crate) type Owned = Box<dyn Any + Send + Sync>;

/// What a record stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Memory that hostpin mapped or was given, such as a region or a registered `Vec`.
    Own,
    /// The caller's memory, which stays mapped until hostpin drops its owner.
    Lent,
    /// The caller's memory, which may be unmapped as soon as the raw pair has unregistered it.
    Raw,
    /// The vendor's managed memory.
    Managed,
    /// Memory that a pool cuts its blocks from.
    Slab,
    /// A block that a pool has handed out.
    Block,
    /// Someone's use of other records' memory, such as a copy by address within a slab.
    Use,
}

/// What a driver must be told to let go of before the memory may go.
pub(crate) trait Registration: Any + Send + Sync {
    /// Whether unregistering may wait for the device's streams.
    fn may_wait(&self) -> bool;

    /// Makes the driver let go. After an error it is called again, and goes on from there.
    ///
    /// # Safety
    ///
    /// Nothing uses the memory any more, and no earlier call has succeeded.
    unsafe fn unregister(&self) -> Result<()>;
}

pub struct Record {
    pub(crate) kind: Kind,
    pub(crate) device: &'static Device,
    pub(crate) start: usize,
    /// How many bytes the index knows it by. A block may be using fewer.
    pub(crate) capacity: usize,
    /// This says why the memory is not pinned, if that is so.
    pub(crate) pageable: OnceLock<Reason>,
    /// Its number in the index, or 0 while it is in none.
    pub(super) serial: AtomicU64,
    pub(super) registration: OnceLock<Box<dyn Registration>>,
    /// This changes only under the lock, and is read without it when a block is freed.
    pub(super) holders: AtomicUsize,
    /// A handle that was deposited without the lock, or 0, and the length that it came with. Whoever
    /// swaps it out has it: a free, which then knows that nobody else has seen the block, or
    /// [`with_deposit`](Self::with_deposit). So a block that is only allocated and freed takes no lock.
    deposit: (AtomicUsize, AtomicUsize),
    pub(super) state: Mutex<State>,
    /// This is signalled whenever the record stops being busy.
    pub(super) settled: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    /// How many of its bytes are in use. For a block in a thread's cache, none is.
    len: usize,
    /// Its user has not given it up yet.
    pub(super) open: bool,
    writable: bool,
    /// A driver is registering or unregistering it, so nobody can get a hold.
    pub(super) busy: bool,
    /// A failure to release it has been logged.
    pub(super) warned: bool,
    pub(super) fencing: Fencing,
    /// The user's handle, while the user knows the memory only by its address.
    handle: Option<Owned>,
    /// The same for a block, whose handle is a number.
    deposited: Option<NonZeroUsize>,
    /// The record whose registration this one shares.
    pub(super) shares: Option<Hold>,
    pub(super) contents: Contents,
}

/// What goes once the driver has let go. The fields are dropped in this order.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) owner: Option<Owned>,
    charges: Vec<Owned>,
    /// The records that own the memory which this one lies in.
    within: Vec<Hold>,
}

/// Keeps a record's memory from being released. Dropping it never waits for a stream.
#[derive(Debug)]
pub struct Hold {
    pub(super) record: Arc<Record>,
    /// The hold has been given up, so dropping it does nothing.
    pub(super) spent: bool,
}

impl Hold {
    /// The first hold on a new record, which no address finds until it is [opened](Self::open).
    pub(crate) fn new(
        kind: Kind,
        device: &'static Device,
        range: Range<usize>,
        owner: Owned,
    ) -> Self {
        let mut state = State {
            len: range.len(),
            ..State::default()
        };
        state.contents.owner = Some(owner);
        let record = Arc::new(Record {
            kind,
            device,
            start: range.start,
            capacity: range.len(),
            pageable: OnceLock::new(),
            serial: AtomicU64::new(0),
            registration: OnceLock::new(),
            holders: AtomicUsize::new(1),
            deposit: (AtomicUsize::new(0), AtomicUsize::new(0)),
            state: Mutex::new(state),
            settled: Condvar::new(),
        });
        Self {
            record,
            spent: false,
        }
    }

    /// Lets the addresses of its first `len` bytes find it.
    pub(crate) fn open(&self, len: usize, writable: bool) {
        index::insert(self);
        self.state.lock().open(len, writable);
    }

    /// Marks it as being registered. Whoever wants its bytes waits until it [settles](Self::settle).
    pub(crate) fn begin_registering(&self) {
        self.state.lock().busy = true;
        index::insert(self);
    }

    /// Ends the time of being registered, with whatever the driver has taken.
    pub(crate) fn settle(&self, registration: Option<Box<dyn Registration>>) {
        registration.map(|it| self.registration.get_or_init(|| it));
        self.state.lock().busy = false;
        self.settled.notify_all();
    }

    /// Makes `other`'s registration stand for this record's memory too.
    pub(crate) fn share(&self, other: Hold) {
        self.state.lock().shares = Some(other);
    }

    /// Gives it the value that frees its memory, in place of one that stands for nothing.
    pub(crate) fn set_owner(&self, owner: Owned) {
        self.state.lock().contents.owner = Some(owner);
    }
}

impl State {
    #[inline]
    fn open(&mut self, len: usize, writable: bool) {
        (self.open, self.len, self.writable) = (true, len, writable);
    }
}

impl Record {
    /// All the addresses that it may cover.
    pub(crate) fn range(&self) -> Range<usize> {
        self.start..self.start + self.capacity
    }

    /// Its own registration, if it has one of type `R`.
    pub(crate) fn registration<R: Registration>(&self) -> Option<&R> {
        (&**self.registration.get()? as &dyn Any).downcast_ref()
    }

    /// Whether it has more than one holder.
    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.holders.load(Ordering::Acquire) > 1
    }

    /// Whether it has another holder, or a fence that has not been seen to pass.
    pub(crate) fn is_in_use(&self) -> bool {
        self.is_used_besides(&self.state.lock())
    }

    /// Whether it is neither busy nor gone.
    pub(crate) fn is_settled(&self) -> bool {
        self.can_be_held(&self.state.lock())
    }

    pub(crate) fn is_open(&self) -> bool {
        self.with_deposit().open
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.with_deposit().writable
    }

    /// How long it is, if it is open and `address` lies in it. An empty record has its start.
    #[inline]
    pub(crate) fn len_around(&self, address: usize) -> Option<usize> {
        let state = self.with_deposit();
        (state.open && address.wrapping_sub(self.start) < state.len.max(1)).then_some(state.len)
    }

    /// A hold, if it is settled and `wanted` accepts the range that it is using.
    pub(crate) fn hold_if(
        self: &Arc<Self>,
        wanted: impl FnOnce(Range<usize>) -> bool,
    ) -> Option<Hold> {
        let state = self.with_deposit();
        let used = self.start..self.start + state.len.max(state.open.into());
        (!used.is_empty() && wanted(used)).then(|| self.hold_locked(&state))?
    }

    /// A hold, once it is not busy. There is none if it has gone by then.
    pub(crate) fn wait_and_hold(self: &Arc<Self>) -> Option<Hold> {
        let mut state = self.state.lock();
        while state.busy {
            self.settled.wait(&mut state);
        }
        self.hold_locked(&state)
    }

    /// Gives it a part of the budget or of another count, which is refunded when it has gone.
    pub(crate) fn add_charge(&self, charge: Owned) {
        self.state.lock().contents.charges.push(charge);
    }

    /// Keeps `outer` until this record has gone.
    pub(crate) fn lie_within(&self, outer: Hold) {
        let mut state = self.state.lock();
        let known = (state.contents.within.iter()).any(|it| Arc::ptr_eq(it, &outer));
        if !known && self.holders.load(Ordering::Relaxed) > 0 {
            return state.contents.within.push(outer);
        }
        drop(state);
    }

    /// New holds on the freed blocks that it keeps.
    pub(crate) fn blocks_around(&self) -> Vec<Hold> {
        let state = self.state.lock();
        let blocks = (state.contents.within.iter()).filter(|it| it.kind == Kind::Block);
        let blocks: Vec<_> = blocks.map(|it| Arc::clone(it)).collect();
        drop(state);
        blocks.iter().filter_map(Record::wait_and_hold).collect()
    }

    /// Opens it as it was, and keeps the `handle` of a user who knows it only by its address.
    pub(crate) fn keep_handle(&self, handle: Owned) {
        let mut state = self.state.lock();
        state.open = true;
        state.handle = Some(handle);
    }

    /// Takes the kept handle back, if there is one, and [shuts](Self::shut) the record.
    pub(crate) fn take_handle(&self) -> Option<Owned> {
        let mut state = self.state.lock();
        (state.handle.take()).inspect(|_| _ = self.shut_locked(&mut state))
    }

    /// [`keep_handle`](Self::keep_handle) for a block, whose record is shut and unused.
    #[inline]
    pub(crate) fn deposit(&self, len: usize, handle: usize) {
        self.deposit.1.store(len, Ordering::Relaxed);
        self.deposit.0.store(handle, Ordering::Release);
    }

    /// [`take_handle`](Self::take_handle) for a block. It also says whether the block is in use.
    #[inline]
    pub(crate) fn withdraw(&self) -> Option<(usize, bool)> {
        match self.deposit.0.swap(0, Ordering::Acquire) {
            0 => self.withdraw_locked(),
            handle => Some((handle, false)),
        }
    }

    #[inline(never)]
    fn withdraw_locked(&self) -> Option<(usize, bool)> {
        let mut state = self.state.lock();
        Some((state.deposited.take()?.get(), self.shut_locked(&mut state)))
    }

    /// Takes the lock, and moves a new deposit into the state.
    fn with_deposit(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if let Some(handle) = NonZeroUsize::new(self.deposit.0.swap(0, Ordering::Acquire)) {
            state.open(self.deposit.1.load(Ordering::Relaxed), true);
            state.deposited = Some(handle);
        }
        state
    }

    /// Whether addresses find it.
    #[inline]
    pub(crate) fn is_indexed(&self) -> bool {
        self.serial.load(Ordering::Relaxed) != 0
    }

    /// Notes that its user has given it up, and says whether anything else still uses it.
    #[inline]
    pub(crate) fn shut(&self) -> bool {
        self.shut_locked(&mut self.state.lock())
    }

    #[inline]
    fn shut_locked(&self, state: &mut State) -> bool {
        let used = self.is_used_besides(state);
        state.open = false;
        // An unused block goes to a cache with its record, where no copy must find it.
        if !used && self.kind == Kind::Block {
            state.len = 0;
        }
        used
    }

    #[inline]
    pub(super) fn is_used_besides(&self, state: &State) -> bool {
        self.is_shared() || !state.fencing.is_empty()
    }

    fn can_be_held(&self, state: &State) -> bool {
        !state.busy && self.holders.load(Ordering::Relaxed) > 0
    }

    fn hold_locked(self: &Arc<Self>, state: &MutexGuard<'_, State>) -> Option<Hold> {
        self.can_be_held(state).then(|| {
            self.holders.fetch_add(1, Ordering::Relaxed);
            Hold {
                record: Arc::clone(self),
                spent: false,
            }
        })
    }
}

impl Clone for Hold {
    fn clone(&self) -> Self {
        let _state = self.state.lock();
        self.holders.fetch_add(1, Ordering::Relaxed);
        Self {
            record: Arc::clone(&self.record),
            spent: false,
        }
    }
}

impl Deref for Hold {
    type Target = Arc<Record>;

    #[inline]
    fn deref(&self) -> &Arc<Record> {
        &self.record
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}..{:#x}", self.start, self.start + self.capacity)
    }
}
