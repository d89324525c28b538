//! The [`Vendor`] that a [`Table`] describes.
//!
//! A table is often written without the vendor's headers. So its copy kinds are tried on a few
//! bytes before any caller's data is trusted to them, and no call takes a struct or an attribute.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use accelerator_api::{Capabilities, DeviceInfo, Direction, Error, ErrorKind, Result, Traits};

use crate::{Calls, Device, Flags, Function, Search, Status, Stream, Symbols, Table, ThreadCalls};
use crate::{Vendor, call, function};

const SAMPLE: [u8; 16] = *b"hostpin's sample";

/// Gives a table a type, which a driver needs because it is loaded without arguments.
///
/// # Safety
///
/// As for [`export_runtime!`](crate::export_runtime), for each table that it gives.
pub unsafe trait Described: 'static {
    /// The table. Its search, priority and flags hold for every generation.
    const TABLE: Table;

    /// The table for the library that was found, for a vendor that has several generations.
    fn table_for(_: &Symbols<'_>) -> Table {
        Self::TABLE
    }
}

type VersionCall = function!(*mut c_int);

#[derive(Debug)]
enum CopyCall {
    KindFirst(function!(u64, u64, usize, u32, Stream)),
    StreamFirst(function!(u64, u64, usize, Stream, u32)),
}

/// The runtime that `T` describes.
#[derive(Debug)]
pub struct Tabled<T> {
    table: Table,
    calls: Calls,
    thread: ThreadCalls,
    version: VersionCall,
    copy: CopyCall,
    kinds_confirmed: AtomicBool,
    /// A name in the table's `renamed` that is no function's.
    misspelled: Option<&'static str>,
    described: PhantomData<fn() -> T>,
}

/// The vendor's symbol for CUDA's function `name`, or `None` if it is never to be called.
fn symbol(table: &Table, name: &str) -> Option<&'static str> {
    // Errors hold these names for ever. Each is made once, however often a driver is loaded.
    static MADE: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if let Some(&(_, symbol)) = table.renamed.iter().find(|(usual, _)| *usual == name) {
        return Some(symbol).filter(|symbol| !symbol.is_empty());
    }
    let symbol = format!("{}{name}", table.prefix);
    let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
    let symbol = made.get(&*symbol).copied().unwrap_or_else(|| symbol.leak());
    made.insert(symbol);
    Some(symbol)
}

impl<T: Described> Tabled<T> {
    /// Both ends must stay valid until the copy ends.
    unsafe fn copy_as(&self, kind: u32, to: u64, from: u64, len: usize, on: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.copy {
                CopyCall::KindFirst(copy) => call!(self, copy, to, from, len, kind, on),
                CopyCall::StreamFirst(copy) => call!(self, copy, to, from, len, on, kind),
            }
        }
    }

    /// Fails unless a few bytes survive a round trip with our copy kinds. A device is current.
    fn confirm_kinds(&self) -> Result<()> {
        if self.kinds_confirmed.load(Ordering::Relaxed) {
            return Ok(());
        }
        let (calls, mut stream, mut memory) = (&self.calls, Stream::default(), 0);
        let flags = Self::FLAGS.non_blocking;
        // SAFETY: the results are writable, and each is released once, after its last use.
        unsafe {
            call!(self, calls.create_stream, &mut stream, flags)?;
            let result =
                call!(self, calls.alloc_device, &mut memory, SAMPLE.len()).and_then(|()| {
                    self.round_trip(memory, stream)
                        .and(call!(self, calls.free_device, memory))
                });
            result.and(call!(self, calls.destroy_stream, stream))?;
        }
        self.kinds_confirmed.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// `memory` must have room for the sample, and `stream` be live.
    unsafe fn round_trip(&self, memory: u64, stream: Stream) -> Result<()> {
        let (table, len) = (&self.table, SAMPLE.len());
        let mut buffers = Box::new([SAMPLE, [0; SAMPLE.len()]]);
        let [sent, returned] = buffers
            .each_mut()
            .map(|b| b.as_mut_ptr().expose_provenance() as u64);
        // SAFETY: the buffers live until the stream has finished, or for ever if that is in doubt.
        let queued = unsafe {
            let queued = (self.copy_as(table.upload, memory, sent, len, stream))
                .and_then(|()| self.copy_as(table.download, returned, memory, len, stream));
            if let Err(why) = call!(self, self.calls.synchronize_stream, stream) {
                Box::leak(buffers);
                return Err(why);
            }
            queued
        };
        if queued.is_ok() && *buffers != [SAMPLE; 2] {
            let name = table.name;
            return Err(Error::unsupported("copy").with_message(format!(
                "a trial copy came back changed, so this {name}'s copies are not trusted"
            )));
        }
        queued
    }
}

// SAFETY: the table's author vouches for the signatures.
unsafe impl<T: Described> Vendor for Tabled<T> {
    const PRIORITY: i32 = T::TABLE.priority;
    const FLAGS: Flags = T::TABLE.flags;
    const SEARCH: Search = Search {
        variable: T::TABLE.variable,
        sonames: T::TABLE.sonames,
        bundled_as: &[],
        homes: T::TABLE.homes,
        folders: T::TABLE.folders,
    };

    fn bind(symbols: &mut Symbols<'_>) -> Self {
        let table = T::table_for(symbols);
        let mut unknown: Vec<_> = table.renamed.iter().map(|it| it.0).collect();
        macro_rules! find {
            ($need:ident $name:literal) => {{
                unknown.retain(|name| *name != $name);
                symbol(&table, $name).map_or(Function::NONE, |symbol| symbols.$need(symbol))
            }};
        }
        // SAFETY: as for the implementation.
        unsafe {
            Self {
                calls: Calls {
                    device_count: find!(core "GetDeviceCount"),
                    // These need a struct, an attribute's number or a context.
                    device_name: Function::NONE,
                    total_memory: Function::NONE,
                    attribute: Function::NONE,
                    alloc_managed: Function::NONE,
                    advise: Function::NONE,
                    prefetch: Function::NONE,
                    pci_id: find!(optional "DeviceGetPCIBusId"),
                    register: find!(core "HostRegister"),
                    unregister: find!(core "HostUnregister"),
                    device_pointer: find!(optional "HostGetDevicePointer"),
                    alloc_host: find!(optional "HostAlloc"),
                    free_host: find!(optional "FreeHost"),
                    alloc_device: find!(optional "Malloc"),
                    free_device: find!(optional "Free"),
                    create_stream: find!(optional "StreamCreateWithFlags"),
                    destroy_stream: find!(optional "StreamDestroy"),
                    synchronize_stream: find!(optional "StreamSynchronize"),
                    wait_event: find!(optional "StreamWaitEvent"),
                    create_event: find!(optional "EventCreateWithFlags"),
                    destroy_event: find!(optional "EventDestroy"),
                    record_event: find!(optional "EventRecord"),
                    query_event: find!(optional "EventQuery"),
                    synchronize_event: match find!(optional "EventSynchronize") {
                        _ if Self::FLAGS.blocking_sync == 0 => Function::NONE,
                        found => found,
                    },
                    is_capturing: find!(optional "StreamIsCapturing"),
                    exchange_capture_mode: find!(optional "ThreadExchangeStreamCaptureMode"),
                },
                thread: ThreadCalls {
                    get_device: find!(core "GetDevice"),
                    set_device: find!(core "SetDevice"),
                    get_error_name: find!(core "GetErrorName"),
                    get_last_error: find!(core "GetLastError"),
                    peek_at_last_error: find!(core "PeekAtLastError"),
                },
                version: find!(optional "DriverGetVersion"),
                copy: match table.stream_before_kind {
                    true => CopyCall::StreamFirst(find!(optional "MemcpyAsync")),
                    false => CopyCall::KindFirst(find!(optional "MemcpyAsync")),
                },
                table,
                kinds_confirmed: AtomicBool::new(false),
                misspelled: unknown.first().copied(),
                described: PhantomData,
            }
        }
    }

    fn calls(&self) -> &Calls {
        &self.calls
    }

    // Vendors encode versions in their own ways, so it is shown and never compared.
    fn start(&mut self) -> Result<String> {
        if let Some(name) = self.misspelled {
            return Err(Error::new(ErrorKind::Unavailable, "").with_message(format!(
                "the driver's table renames {name:?}, which is not a function that it calls; \
                 write CUDA's name without its prefix, as in \"HostAlloc\""
            )));
        }
        let (name, mut version) = (self.table.name, 0);
        // SAFETY: `version` is writable.
        let told = unsafe { call!(self, self.version, &mut version) };
        Ok(told.map_or(name.to_owned(), |()| {
            format!("{name}, driver version {version}")
        }))
    }

    fn device_info(&self, id: c_int) -> Result<DeviceInfo> {
        use Capabilities as C;
        let flags = Self::FLAGS;
        let copies = match &self.copy {
            CopyCall::KindFirst(copy) => copy.exists(),
            CopyCall::StreamFirst(copy) => copy.exists(),
        };
        let mut info = self.basic_info(
            id,
            &[
                (C::QUERY | C::BATCH_COPIES, false),
                (C::READ_ONLY, flags.read_only != 0),
                (C::COPIES, copies),
            ],
        );
        info.name = format!("{} device {id}", self.table.name);
        // Wrongly supposing that releases wait only moves them to another thread.
        info.traits = Traits::UNREGISTER_WAITS;
        info.traits.set(Traits::PORTABLE, flags.portable != 0);
        let implemented = info.capabilities;
        (self.table.adjust)(&mut info);
        info.capabilities &= implemented;
        Ok(info)
    }

    fn opened(&self) {
        // Registering works regardless. The first copy tries again, and reports the failure.
        let _ = self.confirm_kinds();
    }

    fn on_device<R>(&self, device: &Device, work: impl FnOnce() -> Result<R>) -> Result<R> {
        self.thread.on_device(self, device, work)
    }

    fn status_name(&self, status: Status) -> &'static str {
        self.thread.status_name(status)
    }

    fn kind(&self, status: Status) -> ErrorKind {
        match self.table.statuses.iter().find(|it| it.0 == status) {
            Some(&(_, kind)) => kind,
            None => crate::status::kind_by_name(self.status_name(status)),
        }
    }

    fn is_not_ready(&self, status: Status) -> bool {
        match self.table.not_ready {
            Some(not_ready) => status == not_ready,
            None => self.status_name(status).ends_with("ErrorNotReady"),
        }
    }

    fn forget(&self, status: Status) {
        self.thread.forget(status);
    }

    unsafe fn copy(
        &self,
        direction: Direction,
        to: u64,
        from: u64,
        len: usize,
        stream: Stream,
    ) -> Result<()> {
        self.confirm_kinds()?;
        let kind = match direction {
            Direction::Upload => self.table.upload,
            Direction::Download => self.table.download,
        };
        // SAFETY: the caller keeps both ends valid.
        unsafe { self.copy_as(kind, to, from, len, stream) }
    }
}
