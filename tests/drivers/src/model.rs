//! A driver with every capability, which is correct until `FAULT` names a way to break it.
//!
//! It panics on a call that the trait's safety rules forbid, so a sound model that passes also
//! shows that the contract makes no such call. Under `FAULT=locks` it pins with `mlock`.

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread;

use accelerator_api::*;

use crate::memory::{self, Memory};
use crate::queues::{self, Transfer};
use crate::{copies, fault};

const COARSE: usize = 2 << 20;
const FEW: usize = 2;
const HOSTILE: &str = "<b a=\"1\">&amp; ]]> \u{1b}[2J \u{ffff} caf\u{e9}";

#[derive(Debug, Default)]
pub struct Model {
    memory: Mutex<Memory>,
    /// Live streams and events.
    handles: Mutex<BTreeSet<u64>>,
    last_handle: AtomicU64,
    /// A bit for each device that has been opened.
    opened: AtomicU64,
}

impl Model {
    fn state(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().expect("no earlier call panicked")
    }

    fn handles(&self) -> MutexGuard<'_, BTreeSet<u64>> {
        self.handles.lock().expect("no earlier call panicked")
    }

    fn new_handle(&self) -> u64 {
        let handle = self.last_handle.fetch_add(1, Ordering::Relaxed) + 1;
        self.handles().insert(handle);
        handle
    }

    fn live(&self, handle: u64) -> u64 {
        assert!(handle == 0 || self.handles().contains(&handle));
        handle
    }
}

extern "C" fn crash() {
    std::process::abort();
}

// SAFETY: without a fault it keeps the trait's promises, and with one only the contract calls it.
unsafe impl Driver for Model {
    type Device = ();

    fn load() -> Result<Self> {
        if fault("absent") {
            return Err(Error::new(ErrorKind::Absent, "dlopen").with_message("no libmodel.so"));
        }
        if fault("crashes-at-exit") {
            // SAFETY: the hook is a plain function.
            unsafe { libc::atexit(crash) };
        }
        Ok(Self::default())
    }

    fn device_count(&self) -> Result<u32> {
        Ok(2)
    }

    fn device_info(&self, _: u32) -> Result<DeviceInfo> {
        let name = if fault("hostile-text") {
            HOSTILE
        } else {
            "Model"
        };
        let mut info = DeviceInfo::new(name, Capabilities::all());
        info.traits = Traits::PORTABLE;
        info.total_memory = Some(memory::TOTAL as u64);
        if fault("locks") {
            info.capabilities -= Capabilities::QUERY;
            info.traits |= Traits::LOCK_ONLY | Traits::MEMLOCK_APPLIES;
            // SAFETY: `sysconf` takes no pointer.
            info.alignment = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        }
        if fault("hides-shared-pages") {
            info.alignment = 1;
        }
        if fault("absurd-alignment") {
            info.alignment = 48;
        }
        if fault("copies-without-events") {
            info.capabilities -= Capabilities::EVENTS;
        }
        if fault("coarse-alignment") {
            info.alignment = COARSE;
        }
        info.traits.set(Traits::NO_SPLIT, fault("no-split"));
        info.max_registration_count = fault("few-registrations").then_some(FEW);
        info.max_registration = fault("small-limit").then_some(256 << 10);
        Ok(info)
    }

    fn open(&self, ordinal: u32) -> Result<()> {
        let again = self.opened.fetch_or(1 << ordinal, Ordering::Relaxed) & 1 << ordinal != 0;
        if again && fault("opening-again-resets-streams") {
            queues::discard_all();
        }
        Ok(())
    }

    unsafe fn register_host_memory(
        &self,
        _: &(),
        range: HostRange,
        flags: RegisterFlags,
    ) -> Result<Token> {
        let refuse = |why| Err(Error::new(ErrorKind::InvalidValue, "modelPin").with_message(why));
        let (start, len, mut state) = (range.as_ptr(), range.len(), self.state());
        assert!(
            state.pinned_in(range.start(), range.end()).is_none(),
            "an overlap"
        );
        assert!(!fault("small-limit") || len <= 256 << 10, "past the limit");
        assert!(!fault("coarse-alignment") || (range.start() | len).is_multiple_of(COARSE));
        let registrations = || {
            state
                .pinned
                .keys()
                .filter(|it| !state.allocations.contains_key(it))
        };
        assert!(!fault("few-registrations") || registrations().count() < FEW);
        let touches = |it: &usize| *it == range.end() || state.pinned[it].0.end() == range.start();
        assert!(!fault("no-split") || !registrations().any(touches));
        if fault("complains") {
            eprintln!("{HOSTILE}");
        }
        if fault("hostile-text") {
            print!("{HOSTILE}");
            return refuse(HOSTILE);
        }
        if (fault("needs-alignment") && !range.start().is_multiple_of(64))
            || (fault("needs-whole-words") && !len.is_multiple_of(4))
            || (fault("fails-when-large") && len > 16 << 20)
            || (fault("table-fills-up") && state.pinned.len() >= 50)
            || (fault("read-only-missing") && flags.contains(RegisterFlags::READ_ONLY))
        {
            return refuse("the model refuses");
        }
        if fault("read-only-sticks") && flags.contains(RegisterFlags::READ_ONLY) {
            state.ignores_downloads.push(range);
        }
        if fault("register-does-nothing") {
            return Ok(Token::NONE);
        }
        // SAFETY: the caller passes mapped memory, which no check under these faults protects.
        unsafe {
            if fault("child-loses-pages") {
                libc::madvise(start.cast(), len, libc::MADV_DONTFORK);
            }
            if fault("child-sees-zeros") {
                libc::madvise(start.cast(), len, libc::MADV_WIPEONFORK);
            }
            if fault("register-clears") {
                start.write_bytes(0, len);
            }
            if fault("keeps-old-pages") {
                let contents = std::slice::from_raw_parts(start, len).to_vec();
                state.first_contents.entry(range).or_insert(contents);
            }
            if fault("locks") && libc::mlock(start.cast(), len) != 0 {
                if !fault("failure-stays-locked") {
                    libc::munlock(start.cast(), len);
                }
                return refuse("cannot lock");
            }
        }
        state
            .pinned
            .insert(range.start(), (range, thread::current().id()));
        Ok(Token(!range.start() as u64))
    }

    unsafe fn unregister_host_memory(&self, _: &(), range: HostRange, token: Token) -> Result<()> {
        if fault("unregister-leaks") {
            return Ok(());
        }
        let mut state = self.state();
        let (known, owner) = state.pinned.remove(&range.start()).expect("a registration");
        assert_eq!((known, token), (range, Token(!range.start() as u64)));
        assert!(
            !queues::uses(range.start(), range.end()),
            "unregistered during a copy"
        );
        if fault("bound-to-thread") && owner != thread::current().id() {
            return Err(Error::new(ErrorKind::InvalidValue, "modelUnpin"));
        }
        if fault("locks") {
            // SAFETY: unlocking changes no memory.
            unsafe { libc::munlock(range.as_ptr().cast(), range.len()) };
        }
        Ok(())
    }

    fn is_registered(&self, _: &(), address: usize) -> Result<bool> {
        let mut whole = self.state().pinned_in(address, address + 1);
        if fault("registered-length-cut-to-32-bits") {
            whole = whole.filter(|it| address - it.start() < it.len() as u32 as usize);
        }
        Ok(fault("everything-is-registered") || whole.is_some())
    }

    unsafe fn device_pointer(&self, _: &(), range: HostRange, _: Token) -> Result<u64> {
        let whole = self.state().pinned_in(range.start(), range.end());
        let whole = whole.expect("pinned memory");
        let named = if fault("pointer-ignores-offset") {
            whole
        } else {
            range
        };
        Ok(named.start() as u64 + (1 << 60))
    }

    fn alloc_host(&self, _: &(), len: usize, _: RegisterFlags) -> Result<(NonNull<u8>, Token)> {
        let mut state = self.state();
        let start = state.allocate(len)?;
        let range = HostRange::new(start.as_ptr(), len).expect("a mapping");
        if !fault("host-alloc-is-pageable") {
            state
                .pinned
                .insert(range.start(), (range, thread::current().id()));
        }
        Ok((start, Token(!range.start() as u64)))
    }

    unsafe fn free_host(&self, _: &(), range: HostRange, _: Token) -> Result<()> {
        let mut state = self.state();
        state.pinned.remove(&range.start());
        state.free(range.start())
    }

    fn alloc_device(&self, _: &(), len: usize) -> Result<MemoryHandle> {
        let mut state = self.state();
        let same = state.allocations.iter().find(|(_, known)| **known == len);
        match same.filter(|_| fault("allocations-alias")) {
            Some((&start, _)) => Ok(MemoryHandle(start as u64)),
            None => Ok(MemoryHandle(state.allocate(len)?.as_ptr() as u64)),
        }
    }

    unsafe fn free_device(&self, _: &(), memory: MemoryHandle) -> Result<()> {
        self.state().free(memory.0 as usize)
    }

    fn create_stream(&self, _: &()) -> Result<StreamHandle> {
        if fault("stream-leaks-a-thread") {
            thread::spawn(|| {
                loop {
                    thread::park()
                }
            });
        }
        queues::create_stream();
        Ok(StreamHandle(self.new_handle()))
    }

    unsafe fn destroy_stream(&self, _: &(), stream: StreamHandle) -> Result<()> {
        assert!(self.handles().remove(&stream.0));
        queues::destroy_stream(stream.0);
        Ok(())
    }

    unsafe fn synchronize_stream(&self, _: &(), stream: StreamHandle) -> Result<()> {
        if fault("no-default-stream") && stream.0 == 0 {
            return Err(Error::new(ErrorKind::InvalidValue, "modelSync"));
        }
        queues::synchronize_stream(self.live(stream.0));
        Ok(())
    }

    unsafe fn is_capturing(&self, _: &(), _: StreamHandle) -> Result<bool> {
        assert!(!fault("panics"), "the model's own panic");
        if fault("crashes") {
            crash();
        }
        while fault("hangs") {
            thread::park();
        }
        if fault("exits") {
            std::process::exit(0);
        }
        Ok(fault("always-capturing"))
    }

    fn create_event(&self, _: &()) -> Result<EventHandle> {
        if fault("few-handles") && self.handles().len() >= 80 {
            return Err(Error::new(ErrorKind::OutOfMemory, "modelEvent"));
        }
        Ok(EventHandle(self.new_handle()))
    }

    unsafe fn destroy_event(&self, _: &(), event: EventHandle) -> Result<()> {
        assert!(self.handles().remove(&event.0));
        queues::destroy_event(event.0);
        Ok(())
    }

    unsafe fn record_event(&self, _: &(), event: EventHandle, stream: StreamHandle) -> Result<()> {
        queues::record(self.live(event.0), self.live(stream.0));
        Ok(())
    }

    unsafe fn query_event(&self, _: &(), event: EventHandle) -> Result<bool> {
        Ok(fault("event-fires-early") || queues::poll(self.live(event.0)))
    }

    unsafe fn synchronize_event(&self, _: &(), event: EventHandle) -> Result<()> {
        if !fault("event-returns-early") {
            queues::synchronize_event(self.live(event.0));
        }
        Ok(())
    }

    unsafe fn wait_event(&self, _: &(), stream: StreamHandle, event: EventHandle) -> Result<()> {
        queues::wait(self.live(stream.0), self.live(event.0));
        Ok(())
    }

    unsafe fn copy(
        &self,
        _: &(),
        stream: StreamHandle,
        direction: Direction,
        op: &CopyOp,
    ) -> Result<()> {
        copies::copy(&mut self.state(), self.live(stream.0), direction, op)
    }

    unsafe fn copy_batch(
        &self,
        _: &(),
        stream: StreamHandle,
        direction: Direction,
        ops: &[CopyOp],
    ) -> Result<()> {
        copies::copy_batch(&self.state(), self.live(stream.0), direction, ops);
        Ok(())
    }

    fn alloc_managed(&self, _: &(), len: usize) -> Result<NonNull<u8>> {
        assert!(len <= 32 << 20, "so much managed memory can hang a GPU");
        if fault("managed-missing") {
            return Err(Error::unsupported("alloc_managed"));
        }
        self.state().allocate(len)
    }

    unsafe fn free_managed(&self, _: &(), range: HostRange) -> Result<()> {
        self.state().free(range.start())
    }

    unsafe fn advise(&self, _: &(), range: HostRange, advice: Advice, _: Location) -> Result<()> {
        if fault("read-mostly-goes-stale") && advice == Advice::SetReadMostly {
            self.state().ignores_downloads.push(range);
        }
        match fault("advice-missing") && advice == Advice::UnsetAccessedBy {
            true => Err(Error::unsupported("advise")),
            false => Ok(()),
        }
    }

    unsafe fn prefetch(
        &self,
        _: &(),
        stream: StreamHandle,
        range: HostRange,
        _: Location,
    ) -> Result<()> {
        let (from, to, len) = (range.start(), range.start(), range.len());
        let mut transfer = Transfer { from, to, len };
        if fault("prefetch-moves-old-bytes") {
            transfer = transfer.snapshot();
        }
        queues::submit(self.live(stream.0), &[transfer], false);
        if fault("prefetch-loses-data") {
            // SAFETY: the range is live managed memory.
            unsafe { range.as_ptr().write_bytes(0, range.len()) };
        }
        Ok(())
    }
}
