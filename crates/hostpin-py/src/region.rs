//! Long-lived memory outside the pools: regions, registrations and unified memory.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use hostpin::bindings::{self, Usage};
use hostpin::{Advice, Error, ErrorKind, Location, PinOptions, Policy, PoolOptions};
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyTuple, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit};

use crate::arguments::Size;
use crate::buffer_protocol::Bytes;
use crate::collector;
use crate::device::Accelerator;
use crate::error::{invalid, raise};
use crate::handle::{Handle, HostMemory, Owner, Registered};
use crate::interpreter::{Slow, call, released};
use crate::layout::{BYTE, Layout};
use crate::pin_options::{Watcher, pin_with};
use crate::pool::Pool;
use crate::transfer::Stream;

/// What a region is made of.
// It makes hostpin's own `Backing` afresh for each region, since a descriptor is used up.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct Backing(Box<dyn Fn() -> std::io::Result<hostpin::Backing> + Send + Sync>);

impl Backing {
    fn of(make: impl Fn() -> hostpin::Backing + Send + Sync + 'static) -> Self {
        Self(Box::new(move || Ok(make())))
    }

    /// What `value` stands for: a `Backing`, or a size of anonymous memory.
    pub(crate) fn read(value: &Bound<'_, PyAny>) -> PyResult<hostpin::Backing> {
        match value.cast::<Self>() {
            Ok(backing) => Ok((backing.get().0)()?),
            Err(_) => Ok(hostpin::Backing::Anonymous(value.extract::<Size>()?.0)),
        }
    }
}

#[pymethods]
impl Backing {
    #[staticmethod]
    fn anonymous(nbytes: Size) -> Self {
        Self::of(move || hostpin::Backing::Anonymous(nbytes.0))
    }

    #[staticmethod]
    fn huge_pages(nbytes: Size) -> Self {
        Self::of(move || hostpin::Backing::HugePages(nbytes.0))
    }

    #[staticmethod]
    fn memfd(nbytes: Size) -> Self {
        Self::of(move || hostpin::Backing::Memfd(nbytes.0))
    }

    #[staticmethod]
    fn shared(name: String, nbytes: Size) -> Self {
        Self::of(move || hostpin::Backing::Shared {
            name: name.clone(),
            len: nbytes.0,
        })
    }

    #[staticmethod]
    fn transient(name: String, nbytes: Size) -> Self {
        Self::of(move || hostpin::Backing::Transient {
            name: name.clone(),
            len: nbytes.0,
        })
    }

    #[staticmethod]
    #[pyo3(signature = (path, *, writable = false))]
    fn file(path: PathBuf, writable: bool) -> Self {
        Self::of(move || hostpin::Backing::File {
            path: path.clone(),
            writable,
        })
    }

    #[staticmethod]
    fn fd(py: Python<'_>, fd: RawFd) -> PyResult<Self> {
        if fd < 0 {
            return Err(invalid(py, format!("{fd} is not a file descriptor")));
        }
        // SAFETY: it is only duplicated, which fails cleanly if it is not open.
        let ours = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
        let ours = ours.map_err(|why| invalid(py, format!("file descriptor {fd}: {why}")))?;
        Ok(Self(Box::new(move || {
            ours.try_clone().map(hostpin::Backing::Fd)
        })))
    }
}

#[pyfunction]
pub(crate) fn unlink_shared(py: Python<'_>, name: &str) -> PyResult<()> {
    call(py, || hostpin::unlink_shared(name))
}

/// One registration's part of some memory.
#[pyclass(module = "hostpin", frozen, get_all, eq)]
#[derive(Debug, PartialEq)]
pub(crate) struct Chunk {
    offset: usize,
    nbytes: usize,
    host_address: usize,
    device_address: Option<u64>,
}

#[pymethods]
impl Chunk {
    fn __repr__(&self) -> String {
        format!(
            "<hostpin.Chunk of {} bytes at {}>",
            self.nbytes, self.offset
        )
    }
}

fn chunks(chunks: &[hostpin::Chunk]) -> Vec<Chunk> {
    let convert = |chunk: &hostpin::Chunk| Chunk {
        offset: chunk.offsets.start,
        nbytes: chunk.offsets.len(),
        host_address: chunk.host_address,
        device_address: chunk.device_address,
    };
    chunks.iter().map(convert).collect()
}

/// This keeps the bytes of an unpinned region mapped.
type Unpinned = Slow<Box<dyn Send + Sync>>;

/// Long-lived bytes that are pinned outside the pools.
#[pyclass(module = "hostpin", frozen, extends = HostMemory)]
#[derive(Default)]
pub(crate) struct Region {
    /// `torch.frombuffer` releases its export at once, and goes on using the address for as long as
    /// it holds the object. So a closed region that has exported a buffer keeps its bytes.
    unpinned: OnceLock<Unpinned>,
    /// The collector is not shown this weak reference, so it calls back before any finaliser.
    on_garbage: OnceLock<Py<PyWeakrefReference>>,
    watcher: Watcher,
}

impl Region {
    pub(crate) fn wrap(
        py: Python<'_>,
        region: hostpin::Region,
        writable: bool,
        watcher: Watcher,
    ) -> PyResult<Bound<'_, Self>> {
        let layout = Layout::flat(BYTE, region.len());
        let writable = writable && region.is_writable();
        let memory = HostMemory::new(Owner::Region(Box::new(region)), layout, writable);
        let region = PyClassInitializer::from(memory).add_subclass(Self {
            watcher,
            ..Self::default()
        });
        Bound::new(py, region)
    }

    pub(crate) fn register<'py>(
        py: Python<'py>,
        accelerator: hostpin::Accelerator,
        mut bytes: Bytes,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, Self>> {
        let owner = bytes.foreign.take().map(Arc::new);
        let collectable = owner.clone().filter(|it| it.can_be_in_a_cycle());
        let region = pin_with(py, options, |options| {
            let (start, len) = (bytes.start(), bytes.len);
            // The core keeps its own memory around a registration, but not another's.
            let ours = match bytes.ours.as_deref().map(|it| &**it) {
                Some(Owner::Region(outer)) => Some(bindings::hold(outer)),
                _ => None,
            };
            // SAFETY: the core or one of these keeps the bytes in place, and we make no slice.
            unsafe { accelerator.register_region(start, len, (owner, ours), options) }
        })?;
        let usage = Arc::new(Usage::of(&region));
        let region = Self::wrap(py, region, bytes.writable, Watcher::default())?;
        if let Some(foreign) = collectable {
            let handle = &region.as_super().get().handle;
            let (weak, range) = (Arc::downgrade(handle), (bytes.address, bytes.len));
            let callback = PyCFunction::new_closure(py, None, None, move |arguments, _| {
                if let Some(handle) = weak.upgrade() {
                    unpin_garbage(arguments.py(), &handle, accelerator, range);
                }
            })?;
            let reference = PyWeakrefReference::new_with(&region, callback)?;
            region.get().on_garbage.get_or_init(|| reference.unbind());
            collector::poll_before_collections(&usage);
            *handle.registered.lock() = Some(Registered { foreign, usage });
        }
        Ok(region)
    }

    fn with<T: Send>(
        this: &Bound<'_, Self>,
        work: impl FnOnce(&hostpin::Region) -> hostpin::Result<T> + Send,
    ) -> PyResult<T> {
        match &**this.as_super().get().handle.share(this.py())? {
            Owner::Region(region) => this.get().watcher.call(this.py(), || work(region)),
            _ => Err(invalid(this.py(), "it is not a region")),
        }
    }
}

#[pymethods]
impl Region {
    #[pyo3(signature = (accelerator = None))]
    fn chunks(this: &Bound<'_, Self>, accelerator: Option<&Accelerator>) -> PyResult<Vec<Chunk>> {
        Self::with(this, |region| {
            let all = accelerator.map_or_else(|| region.chunks(), |on| region.chunks_on(&on.0))?;
            Ok(chunks(&all))
        })
    }

    #[pyo3(signature = (name = None))]
    fn new_pool(this: &Bound<'_, Self>, name: Option<String>) -> PyResult<Pool> {
        if !this.as_super().get().writable {
            return Err(invalid(this.py(), "a read-only region cannot have a pool"));
        }
        let options = (name.into_iter()).fold(PoolOptions::default(), PoolOptions::name);
        // SAFETY: this package makes no slice of a block that has a user.
        Self::with(this, |region| unsafe { region.new_pool(options) }).map(Pool::new)
    }

    #[getter]
    fn ready_bytes(this: &Bound<'_, Self>) -> PyResult<usize> {
        Self::with(this, |region| Ok(region.ready_bytes()))
    }

    fn wait_ready(this: &Bound<'_, Self>) -> PyResult<bool> {
        Self::with(this, hostpin::Region::wait_ready)
    }

    fn grow(this: &Bound<'_, Self>, new_size: Size) -> PyResult<()> {
        Self::with(this, |region| region.grow(new_size.0))?;
        this.as_super().get().lengthen(new_size.0);
        Ok(())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.watcher.traverse(&visit)
    }

    #[getter]
    fn notes(this: &Bound<'_, Self>) -> PyResult<Vec<String>> {
        Self::with(this, |region| Ok(region.notes().to_vec()))
    }

    #[getter]
    fn fd(this: &Bound<'_, Self>) -> PyResult<Option<RawFd>> {
        Self::with(this, |region| Ok(region.fd().map(|fd| fd.as_raw_fd())))
    }

    #[getter]
    fn closed(this: &Bound<'_, Self>) -> bool {
        this.as_super().get().handle.owner.lock().is_none()
    }

    fn close(this: &Bound<'_, Self>) -> PyResult<()> {
        let (py, memory) = (this.py(), this.as_super().get());
        let handle = &memory.handle;
        let has_views = || Arc::strong_count(handle) > 1;
        if has_views() || handle.is_shared() {
            // A copy that has ended may still be keeping the view that it was given.
            collector::poll_fences(py);
        }
        if has_views() {
            return Err(in_use(py));
        }
        match unpin(py, handle)? {
            Some(bytes) if memory.has_exported.load(Ordering::Relaxed) => {
                this.get().unpinned.get_or_init(|| bytes);
            }
            Some(_bytes) => *handle.registered.lock() = None,
            None => {}
        }
        Ok(())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(this: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        Self::close(this)
    }
}

fn in_use(py: Python<'_>) -> PyErr {
    let message = "cannot close the region while a view of it exists";
    raise(py, &Error::new(ErrorKind::InUse, message))
}

/// Unpins the region and leaves its handle closed, unless it is already. After an error it is open.
fn unpin(py: Python<'_>, handle: &Handle) -> PyResult<Option<Unpinned>> {
    if handle.is_shared() {
        return Err(in_use(py));
    }
    let owner = handle.owner.lock().take().and_then(Arc::into_inner);
    let Some(Owner::Region(region)) = owner.map(Slow::into_inner) else {
        return Ok(None);
    };
    match released(py, || region.unpin()) {
        Ok(bytes) => Ok(Some(Slow::new(bytes))),
        Err(failed) => {
            let error = raise(py, failed.error());
            if let Ok(region) = failed.recover() {
                handle.open(Owner::Region(Box::new(region)));
            }
            Err(error)
        }
    }
}

/// Unpins an unreachable region before the collector finalises or clears its owner, which may free
/// the bytes. Finalisers may still use the region, so it stays open as pageable memory.
fn unpin_garbage(
    py: Python<'_>,
    handle: &Handle,
    accelerator: hostpin::Accelerator,
    (address, len): (usize, usize),
) {
    let bytes = match unpin(py, handle) {
        Ok(Some(bytes)) => bytes,
        Ok(None) => return,
        // The collector looks again before it clears anything, and then does not see the owner.
        Err(_) => return *handle.registered.lock() = None,
    };
    let options = PinOptions::default().policy(Policy::Never);
    // SAFETY: `bytes` is the owner that kept this range in place until now.
    let pageable = released(py, || unsafe {
        let start = ptr::with_exposed_provenance_mut(address);
        accelerator.register_region(start, len, bytes.into_inner(), &options)
    });
    if let (Ok(region), Some(registered)) = (pageable, &mut *handle.registered.lock()) {
        registered.usage = Arc::new(Usage::of(&region));
        handle.open(Owner::Region(Box::new(region)));
    }
}

/// Memory that kernels address in place.
#[pyclass(module = "hostpin", frozen, extends = HostMemory)]
pub(crate) struct Unified {
    memory: Slow<hostpin::Unified<u8>>,
    accelerator: hostpin::Accelerator,
}

impl Unified {
    pub(crate) fn wrap(
        py: Python<'_>,
        memory: hostpin::Unified<u8>,
        accelerator: hostpin::Accelerator,
        layout: Layout,
    ) -> PyResult<Bound<'_, Self>> {
        let base = HostMemory::new(Owner::Unified(memory.clone(), accelerator), layout, true);
        let unified = Self {
            memory: Slow::new(memory),
            accelerator,
        };
        Bound::new(py, PyClassInitializer::from(base).add_subclass(unified))
    }
}

fn location(py: Python<'_>, name: &str) -> PyResult<Location> {
    match name {
        "host" => Ok(Location::Host),
        "device" => Ok(Location::Device),
        _ => Err(invalid(py, format!("{name:?} is not host or device"))),
    }
}

const ADVICE: [(&str, Advice); 6] = [
    ("set-read-mostly", Advice::SetReadMostly),
    ("unset-read-mostly", Advice::UnsetReadMostly),
    ("set-preferred-location", Advice::SetPreferredLocation),
    ("unset-preferred-location", Advice::UnsetPreferredLocation),
    ("set-accessed-by", Advice::SetAccessedBy),
    ("unset-accessed-by", Advice::UnsetAccessedBy),
];

#[pymethods]
impl Unified {
    #[getter]
    fn kind(&self) -> &'static str {
        self.memory.kind().name()
    }

    #[pyo3(signature = (accelerator = None))]
    fn chunks(&self, py: Python<'_>, accelerator: Option<&Accelerator>) -> PyResult<Vec<Chunk>> {
        let on = accelerator.map_or(self.accelerator, |on| on.0);
        call(py, || Ok(chunks(self.memory.device_view(&on)?.chunks())))
    }

    #[pyo3(signature = (advice, location = "device", accelerator = None))]
    fn advise(
        &self,
        py: Python<'_>,
        advice: &str,
        location: &str,
        accelerator: Option<&Accelerator>,
    ) -> PyResult<()> {
        let Some(&(_, advice)) = ADVICE.iter().find(|(name, _)| *name == advice) else {
            let known = ADVICE.map(|(name, _)| name).join(", ");
            return Err(invalid(py, format!("{advice:?} is not one of {known}")));
        };
        let location = self::location(py, location)?;
        let on = accelerator.map_or(self.accelerator, |on| on.0);
        call(py, || self.memory.advise(&on, advice, location))
    }

    #[pyo3(signature = (stream, location = "device"))]
    fn prefetch(&self, py: Python<'_>, stream: &Stream, location: &str) -> PyResult<()> {
        let location = self::location(py, location)?;
        call(py, || self.memory.prefetch(&stream.inner, location))
    }
}
