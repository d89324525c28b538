//! A vendor's library with none of the driver's precautions, and memory to try it on.
//!
//! Nothing here is ever unmapped, so no call can leave the device with memory that is gone. The
//! process's end releases it all.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::ptr;

use accelerator_api::library::Library;
use accelerator_api::{Direction, Error, ErrorKind, Result};
use accelerator_runtime::{Device, Event, Stream, Symbols, Vendor, call};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::Driver;

pub const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Bytes of a mapping that lasts as long as the process. Rust holds no reference to them.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    address: usize,
    len: usize,
}

impl Span {
    /// New private pages.
    pub fn anonymous(len: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        Ok(Self::at(start.map_err(failed("mmap"))?, len))
    }

    /// A writable mapping of `file`, which is made `len` bytes long.
    pub fn of_file(file: &File, len: usize, flags: MapFlags) -> Result<Self> {
        file.set_len(len as u64).map_err(failed("ftruncate"))?;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, WRITABLE, flags, file, 0) };
        Ok(Self::at(start.map_err(failed("mmap"))?, len))
    }

    fn at(start: *mut c_void, len: usize) -> Self {
        Self {
            address: start.expose_provenance(),
            len,
        }
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "a part lies within its whole");
        Self {
            address: self.address + offset,
            len,
        }
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// The span must be writable, or the process crashes, which is an answer like any other.
    pub fn fill(self, byte: u8) {
        // SAFETY: the bytes stay mapped, and the cases wait for their copies first.
        unsafe { self.start().cast::<u8>().write_bytes(byte, self.len) };
    }

    /// How many of its bytes are `byte`.
    pub fn count(self, byte: u8) -> usize {
        // SAFETY: as in `fill`.
        let bytes = unsafe { std::slice::from_raw_parts(self.start().cast::<u8>(), self.len) };
        bytes.iter().filter(|&&it| it == byte).count()
    }

    pub fn start(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

/// Turns the system's failure in `call` into an error.
pub fn failed<E: ToString>(call: &str) -> impl FnOnce(E) -> Error {
    move |why| Error::new(ErrorKind::Other, call).with_message(why.to_string())
}

/// One device of a started library. The calls on it belong inside [`on_device`](Self::on_device).
#[derive(Debug)]
pub struct Rig<V> {
    pub driver: Driver,
    pub vendor: V,
    pub device: Device,
    pub ordinal: c_int,
    pub description: String,
    library: Library,
}

impl<V: Vendor> Rig<V> {
    pub fn open(driver: Driver, ordinal: u16) -> Result<&'static Self> {
        let (library, file) = V::SEARCH.open()?;
        let mut vendor = V::bind(&mut Symbols::new(&library));
        let (version, mut count, ordinal) = (vendor.start()?, 0, c_int::from(ordinal));
        // SAFETY: `count` is writable.
        unsafe { call!(&vendor, vendor.calls().device_count, &mut count) }?;
        if ordinal >= count {
            let message = format!("there is no device {ordinal}: {file} has {count}");
            return Err(Error::new(ErrorKind::NoDevice, "").with_message(message));
        }
        let (device, description) = (vendor.open(ordinal)?, format!("{version} ({file})"));
        Ok(Box::leak(Box::new(Self {
            driver,
            vendor,
            device,
            ordinal,
            description,
            library,
        })))
    }

    pub fn on_device<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.vendor.on_device(&self.device, work)
    }

    pub fn has(&self, name: &str) -> bool {
        Symbols::new(&self.library).has(name)
    }

    /// The first of `names` that the library has, for functions that no driver needs.
    ///
    /// # Safety
    ///
    /// `F` is a function pointer with the true signature of each.
    pub unsafe fn symbol<F: Copy>(&self, names: &[&str]) -> Result<F> {
        // SAFETY: the caller's promise.
        let found = names
            .iter()
            .find_map(|name| unsafe { self.library.symbol(name) });
        found.ok_or_else(|| Error::unsupported(&names.join(" or ")))
    }

    pub fn register(&self, span: Span) -> Result<()> {
        self.register_with(span, 0)
    }

    pub fn register_with(&self, span: Span, flags: u32) -> Result<()> {
        // SAFETY: a span stays mapped.
        unsafe {
            call!(
                &self.vendor,
                self.vendor.calls().register,
                span.start(),
                span.len,
                flags
            )
        }
    }

    /// New pages, registered.
    pub fn registered(&self, len: usize) -> Result<Span> {
        let span = Span::anonymous(len, WRITABLE)?;
        self.register(span).map(|()| span)
    }

    /// Gives the vendor the start of `span`, whether or not it is a registration's.
    pub fn unregister(&self, span: Span) -> Result<()> {
        // SAFETY: the address is only looked up. At worst the vendor aborts, which is an answer.
        unsafe { call!(&self.vendor, self.vendor.calls().unregister, span.start()) }
    }

    /// The vendor's own pinned memory.
    pub fn alloc_host(&self, len: usize) -> Result<Span> {
        let mut start = ptr::null_mut();
        // SAFETY: `start` is writable.
        unsafe {
            call!(
                &self.vendor,
                self.vendor.calls().alloc_host,
                &mut start,
                len,
                0
            )
        }?;
        Ok(Span::at(start, len))
    }

    pub fn alloc_device(&self, len: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: `address` is writable.
        unsafe {
            call!(
                &self.vendor,
                self.vendor.calls().alloc_device,
                &mut address,
                len
            )
        }?;
        Ok(address)
    }

    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(V::FLAGS.non_blocking)
    }

    pub fn stream_with(&self, flags: u32) -> Result<Stream> {
        let mut stream = Stream::default();
        // SAFETY: `stream` is writable.
        unsafe {
            call!(
                &self.vendor,
                self.vendor.calls().create_stream,
                &mut stream,
                flags
            )
        }?;
        Ok(stream)
    }

    pub fn event(&self, flags: u32) -> Result<Event> {
        let (vendor, mut event) = (&self.vendor, Event::default());
        // SAFETY: `event` is writable.
        unsafe { call!(vendor, vendor.calls().create_event, &mut event, flags) }?;
        Ok(event)
    }

    /// A new stream, with room on the device for uploads of `source`.
    pub fn uploader(&self, source: Span) -> Result<Uploader<'_, V>> {
        let (stream, target) = (self.stream()?, self.alloc_device(source.len)?);
        let event = self.event(0)?;
        Ok(Uploader {
            vendor: &self.vendor,
            source,
            target,
            stream,
            event,
        })
    }
}

/// Copies one span to the device. It never releases its stream, event or device memory.
#[derive(Debug)]
pub struct Uploader<'a, V> {
    vendor: &'a V,
    source: Span,
    pub target: u64,
    pub stream: Stream,
    pub event: Event,
}

impl<V: Vendor> Uploader<'_, V> {
    /// Queues the copy `times` over.
    pub fn queue(&self, times: usize) -> Result<()> {
        let (from, len) = (self.source.address as u64, self.source.len);
        // SAFETY: both ends hold `len` bytes, and they, the stream and the event last for ever.
        unsafe {
            for _ in 0..times {
                self.vendor
                    .copy(Direction::Upload, self.target, from, len, self.stream)?;
            }
            call!(
                self.vendor,
                self.vendor.calls().record_event,
                self.event,
                self.stream
            )
        }
    }

    /// What the device holds once the queued copies have ended, in new pageable memory.
    pub fn fetch(&self) -> Result<Span> {
        let back = Span::anonymous(self.source.len, WRITABLE)?;
        let to = back.address as u64;
        // SAFETY: both ends hold that many bytes, and they and the stream last for ever.
        unsafe { (self.vendor).copy(Direction::Download, to, self.target, back.len, self.stream) }?;
        self.wait().map(|()| back)
    }

    pub fn is_busy(&self) -> Result<bool> {
        // SAFETY: the event lasts for ever.
        match unsafe { call!(self.vendor, self.vendor.calls().query_event, self.event) } {
            Err(why) if self.vendor.is_not_ready(why.code()) => Ok(true),
            other => other.map(|()| false),
        }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream lasts for ever.
        unsafe {
            call!(
                self.vendor,
                self.vendor.calls().synchronize_stream,
                self.stream
            )
        }
    }
}
