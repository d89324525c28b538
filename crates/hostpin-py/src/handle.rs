//! Python's one handle to a buffer, a region or unified memory, and the class that wraps it.
//!
//! Views and buffer exports, which the collector can see, share the `Handle`. DLPack's tensors and
//! running calls, which it cannot see, share the `Owner` inside. When the last of them has gone,
//! the core decides when the memory may go.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use hostpin::bindings::Usage;
use hostpin::{Fence, PinState};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::collector::Latch;
use crate::error::invalid;
use crate::foreign::Foreign;
use crate::interpreter::{Kept, Slow};
use crate::layout::{BYTE, Layout};

pub(crate) enum Owner {
    Buffer(hostpin::Buffer<u8>),
    Region(Box<hostpin::Region>),
    Unified(hostpin::Unified<u8>, hostpin::Accelerator),
}

pub(crate) type Shared = Arc<Slow<Owner>>;

impl Owner {
    fn start(&self) -> *mut u8 {
        match self {
            Self::Buffer(buffer) => buffer.as_raw(),
            Self::Region(region) => region.as_ptr(),
            Self::Unified(unified, _) => unified.as_ptr(),
        }
    }

    pub(crate) fn state(&self) -> PinState {
        match self {
            Self::Buffer(buffer) => buffer.state(),
            Self::Region(region) => region.state(),
            Self::Unified(unified, _) => unified.state(),
        }
    }

    pub(crate) fn keep_until(&self, fence: impl Fence) -> hostpin::Result<()> {
        match self {
            Self::Buffer(buffer) => buffer.keep_until(fence),
            Self::Region(region) => region.keep_until(fence),
            Self::Unified(unified, device) => unified.device_view(device)?.keep_until(fence),
        }
        Ok(())
    }
}

/// The Python object whose bytes a region has pinned, where that may refer back to the region.
pub(crate) struct Registered {
    /// The core has the other share of this one reference.
    pub(crate) foreign: Arc<Kept<Foreign>>,
    pub(crate) usage: Arc<Usage>,
}

#[derive(Default)]
pub(crate) struct Handle {
    /// This is dropped first, so that the object is let go as soon as the core has done with it.
    pub(crate) registered: Mutex<Option<Registered>>,
    /// This is `None` once a region is closed.
    pub(crate) owner: Mutex<Option<Shared>>,
    latch: Latch,
}

impl Handle {
    pub(crate) fn open(&self, owner: Owner) {
        *self.owner.lock() = Some(Arc::new(Slow::new(owner)));
    }

    pub(crate) fn share(&self, py: Python<'_>) -> PyResult<Shared> {
        self.latch.reset(py);
        let owner = self.owner.lock().clone();
        owner.ok_or_else(|| invalid(py, "the region is closed"))
    }

    /// Says whether a DLPack tensor or a running call has a share.
    pub(crate) fn is_shared(&self) -> bool {
        self.owner.lock().iter().any(|it| Arc::strong_count(it) > 1)
    }

    /// Gives a share for a view or an export, which must also refer to the Python object.
    pub(crate) fn for_view(self: &Arc<Self>, py: Python<'_>) -> PyResult<Arc<Self>> {
        self.share(py).map(|_| Arc::clone(self))
    }

    /// Shows the collector the registered object, unless something that it cannot see needs it.
    pub(crate) fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Some(Registered { foreign, usage }) = &*self.registered.lock() else {
            return Ok(());
        };
        match self.latch.shows(|| !self.is_shared() && !usage.is_in_use()) {
            true => visit.call(&foreign.object),
            false => Ok(()),
        }
    }
}

/// An array in hostpin's memory, with the buffer protocol and DLPack.
#[pyclass(module = "hostpin", frozen, subclass, weakref)]
pub(crate) struct HostMemory {
    pub(crate) handle: Arc<Handle>,
    /// A view keeps the region that shows the collector a registered object, since only one may.
    pub(crate) parent: Option<Py<Self>>,
    start: usize,
    layout: Layout,
    /// A region that has grown has this many bytes, in place of those of its layout.
    grown_to: AtomicUsize,
    pub(crate) writable: bool,
    /// The user of an export may release it, and keep only the address and this object.
    pub(crate) has_exported: AtomicBool,
}

impl HostMemory {
    /// Wraps `owner`, whose bytes `layout` fits.
    pub(crate) fn new(owner: Owner, layout: Layout, writable: bool) -> Self {
        let (handle, start) = (Handle::default(), owner.start().expose_provenance());
        handle.open(owner);
        Self::at(Arc::new(handle), start, layout, writable)
    }

    /// Makes a view of `whole`, in which `layout` fits at `offset`.
    pub(crate) fn part_of(
        whole: &Bound<'_, Self>,
        offset: usize,
        layout: Layout,
    ) -> PyResult<Self> {
        let (py, memory) = (whole.py(), whole.get());
        let handle = memory.handle.for_view(py)?;
        let parent = handle.registered.lock().is_some().then(|| {
            let first = memory.parent.as_ref().unwrap_or(whole.as_unbound());
            first.clone_ref(py)
        });
        Ok(Self {
            parent,
            ..Self::at(handle, memory.start + offset, layout, memory.writable)
        })
    }

    pub(crate) fn layout(&self) -> Cow<'_, Layout> {
        match self.grown_to.load(Ordering::Acquire) {
            0 => Cow::Borrowed(&self.layout),
            bytes => Cow::Owned(Layout::flat(BYTE, bytes)),
        }
    }

    /// Its first address, or 0 if it has no bytes.
    pub(crate) fn start(&self) -> usize {
        if self.layout().extent == 0 {
            0
        } else {
            self.start
        }
    }

    /// Notes that its region has grown to `bytes`. Views and exports keep their lengths.
    pub(crate) fn lengthen(&self, bytes: usize) {
        self.grown_to.fetch_max(bytes, Ordering::Release);
    }

    fn at(handle: Arc<Handle>, start: usize, layout: Layout, writable: bool) -> Self {
        Self {
            handle,
            parent: None,
            start,
            layout,
            grown_to: AtomicUsize::new(0),
            writable,
            has_exported: AtomicBool::new(false),
        }
    }
}
