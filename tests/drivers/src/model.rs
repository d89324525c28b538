//! A driver with every capability, which is correct until `FAULT` names a way to break it.
//!
//! It panics on a call that the trait's safety rules forbid, so a sound model that passes also
//! shows that the contract makes no such call. Under `FAULT=locks` it pins with `mlock`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use accelerator_api::*;

use crate::fault;
use crate::queues::{Queues, Work};

const MEMORY: usize = 1 << 30;
const HOSTILE: &str = "<b a=\"1\">&amp; ]]> \u{1b}[2J \u{ffff} caf\u{e9}";

#[derive(Debug, Default)]
pub struct Model(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// Registered ranges and pinned allocations, by start, with the thread that made each.
    pinned: BTreeMap<usize, (HostRange, ThreadId)>,
    /// The length of every allocation, by start.
    allocations: BTreeMap<usize, usize>,
    /// What a range held when it was first registered.
    first_contents: HashMap<HostRange, Vec<u8>>,
    /// Live streams and events.
    handles: HashSet<u64>,
    last_handle: u64,
    queues: Queues,
    leaked: usize,
    wedged: bool,
}

impl State {
    fn pinned_in(&self, start: usize, end: usize) -> Option<HostRange> {
        let (_, &(range, _)) = self.pinned.range(..end).next_back()?;
        (range.end() > start).then_some(range)
    }

    fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.handles.insert(self.last_handle);
        self.last_handle
    }

    /// The queues, for a call on these streams and events.
    fn queues(&mut self, handles: &[u64]) -> &mut Queues {
        assert!(
            handles
                .iter()
                .all(|it| *it == 0 || self.handles.contains(it))
        );
        &mut self.queues
    }

    fn allocate(&mut self, len: usize) -> Result<NonNull<u8>> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED || self.wedged || self.leaked >= MEMORY {
            self.wedged = fault("wedged-by-failure");
            let kind = match fault("wrong-error-kind") {
                true => ErrorKind::Other,
                false => ErrorKind::OutOfMemory,
            };
            return Err(Error::new(kind, "mmap"));
        }
        self.allocations.insert(start as usize, len);
        Ok(NonNull::new(start.cast()).expect("a mapping is not null"))
    }

    fn free(&mut self, start: usize) -> Result<()> {
        let len = self.allocations.remove(&start).expect("a live allocation");
        assert!(!self.queues.uses(start, start + len), "freed during a copy");
        if fault("free-leaks") {
            self.leaked += len;
        } else {
            // SAFETY: the mapping is ours, and nothing uses it.
            unsafe { libc::munmap(start as *mut _, len) };
        }
        Ok(())
    }
}

impl Model {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no earlier call panicked")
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
        info.total_memory = Some(MEMORY as u64);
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
        info.max_registration = fault("small-limit").then_some(256 << 10);
        Ok(info)
    }

    fn open(&self, _: u32) -> Result<()> {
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
        if fault("register-does-nothing") {
            return Ok(Token::NONE);
        }
        // SAFETY: the caller passes mapped memory, which no check under these faults protects.
        unsafe {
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
            !state.queues.uses(range.start(), range.end()),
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
        Ok(fault("everything-is-registered")
            || self.state().pinned_in(address, address + 1).is_some())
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
        Ok(StreamHandle(self.state().new_handle()))
    }

    unsafe fn destroy_stream(&self, _: &(), stream: StreamHandle) -> Result<()> {
        let mut state = self.state();
        assert!(state.handles.remove(&stream.0));
        if fault("destroy-drops-work") {
            state.queues.discard(stream.0);
        }
        Ok(())
    }

    unsafe fn synchronize_stream(&self, _: &(), stream: StreamHandle) -> Result<()> {
        if fault("no-default-stream") && stream.0 == 0 {
            return Err(Error::new(ErrorKind::InvalidValue, "modelSync"));
        }
        self.state().queues(&[stream.0]).run_stream(stream.0);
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
        Ok(EventHandle(self.state().new_handle()))
    }

    unsafe fn destroy_event(&self, _: &(), event: EventHandle) -> Result<()> {
        assert!(self.state().handles.remove(&event.0));
        Ok(())
    }

    unsafe fn record_event(&self, _: &(), event: EventHandle, stream: StreamHandle) -> Result<()> {
        self.state()
            .queues(&[event.0, stream.0])
            .record(event.0, stream.0);
        Ok(())
    }

    unsafe fn query_event(&self, _: &(), event: EventHandle) -> Result<bool> {
        Ok(fault("event-fires-early") || self.state().queues(&[event.0]).poll(event.0))
    }

    unsafe fn synchronize_event(&self, _: &(), event: EventHandle) -> Result<()> {
        if !fault("event-returns-early") {
            self.state().queues(&[event.0]).run_event(event.0);
        }
        Ok(())
    }

    unsafe fn wait_event(&self, _: &(), stream: StreamHandle, event: EventHandle) -> Result<()> {
        self.state()
            .queues(&[event.0, stream.0])
            .wait(stream.0, event.0);
        Ok(())
    }

    unsafe fn copy(
        &self,
        _: &(),
        stream: StreamHandle,
        direction: Direction,
        op: &CopyOp,
    ) -> Result<()> {
        let (mut state, upload) = (self.state(), direction == Direction::Upload);
        let (mut host, mut len) = (op.host.start(), op.host.len());
        let mut device = (op.memory.0 + op.offset) as usize;
        let (start, size) = state
            .allocations
            .range(..=device)
            .next_back()
            .expect("an allocation");
        assert!(device + len <= start + size, "out of bounds");
        match state.pinned_in(host, op.host.end()) {
            Some(whole) => {
                assert!(
                    whole.start() <= host && op.host.end() <= whole.end(),
                    "across a border"
                );
                assert_eq!(op.token, Token(!whole.start() as u64));
                if let Some(old) = state.first_contents.get(&whole).filter(|_| upload) {
                    host = old.as_ptr() as usize + (host - whole.start());
                }
            }
            None if fault("needs-pinned-memory") => return Err(Error::unsupported("modelCopy")),
            None => assert!(op.token == Token::NONE || fault("host-alloc-is-pageable")),
        }
        if fault("copy-drops-tail") {
            len -= len % 4;
        }
        if fault("download-overruns") && !upload {
            len = len
                .next_multiple_of(4)
                .min(op.host.end().next_multiple_of(4096) - host);
        }
        if fault("upload-ignores-offset") && upload {
            device = op.memory.0 as usize;
        }
        let (from, to) = match upload != fault("copy-swaps-direction") {
            true => (host, device),
            false => (device, host),
        };
        state
            .queues(&[stream.0])
            .push(stream.0, Work::Copy { from, to, len });
        Ok(())
    }

    unsafe fn copy_batch(
        &self,
        _: &(),
        stream: StreamHandle,
        direction: Direction,
        ops: &[CopyOp],
    ) -> Result<()> {
        let mut ops = ops.iter().rev().skip(fault("batch-drops-last").into());
        // SAFETY: the caller vouches for each copy.
        ops.try_for_each(|op| unsafe { self.copy(&(), stream, direction, op) })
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

    unsafe fn advise(&self, _: &(), _: HostRange, advice: Advice, _: Location) -> Result<()> {
        match fault("advice-missing") && advice == Advice::UnsetAccessedBy {
            true => Err(Error::unsupported("advise")),
            false => Ok(()),
        }
    }

    unsafe fn prefetch(
        &self,
        _: &(),
        _: StreamHandle,
        range: HostRange,
        _: Location,
    ) -> Result<()> {
        if fault("prefetch-loses-data") {
            // SAFETY: the range is live managed memory.
            unsafe { range.as_ptr().write_bytes(0, range.len()) };
        }
        Ok(())
    }
}
