//! The methods of `Accelerator`, from which everything else starts.

use std::ptr::with_exposed_provenance_mut as pointer;

use hostpin::{DeviceSpan, MemoryKind, Numa, Policy, PoolOptions};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::{Named, Size, natural};
use crate::buffer_protocol::Bytes;
use crate::device::{Accelerator, AddressInfo, DeviceInfo};
use crate::device_memory::DeviceMemory;
use crate::foreign::Foreign;
use crate::interpreter::{Slow, call};
use crate::layout::Layout;
use crate::pin_options::{pin_and_watch, pin_with};
use crate::pool::{Buffer, Pool};
use crate::region::{Backing, Region, Unified};
use crate::transfer::{BorrowedHost, Stream};

#[pymethods]
impl Accelerator {
    #[staticmethod]
    fn auto(py: Python<'_>) -> PyResult<Self> {
        call(py, hostpin::Accelerator::auto).map(Self)
    }

    #[staticmethod]
    fn open(py: Python<'_>, name: &str) -> PyResult<Self> {
        call(py, || hostpin::Accelerator::open(name)).map(Self)
    }

    #[getter]
    fn driver(&self) -> &'static str {
        self.0.driver()
    }

    #[getter]
    fn ordinal(&self) -> u32 {
        self.0.ordinal()
    }

    #[getter]
    fn info(&self) -> DeviceInfo {
        self.0.info().into()
    }

    fn pin_limit(&self, py: Python<'_>) -> PyResult<u64> {
        call(py, || self.0.pin_limit())
    }

    fn query(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = natural)] address: usize,
    ) -> PyResult<AddressInfo> {
        call(py, || self.0.query(pointer(address))).map(AddressInfo::from)
    }

    #[pyo3(signature = (
        shape, dtype = None, *, strides = None, align = None, zeroed = false, tag = None,
        policy = None, wait = 0.0,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn alloc<'py>(
        &self,
        shape: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
        strides: Option<&Bound<'py, PyAny>>,
        align: Option<Size>,
        zeroed: bool,
        tag: Option<&str>,
        policy: Option<Named<Policy>>,
        wait: f64,
    ) -> PyResult<Bound<'py, Buffer>> {
        Pool::default_of(self.0).alloc(shape, dtype, strides, align, zeroed, tag, policy, wait)
    }

    fn pool(&self, py: Python<'_>) -> PyResult<Pool> {
        call(py, || self.0.pool().cloned()).map(Pool::new)
    }

    #[pyo3(signature = (
        name = None, *, policy = None, numa = None, huge_pages = None, wipe_on_fork = None,
        vendor_alloc = None, max_cached = None, max_pinned = None, share_on_fork = None,
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new_pool(
        &self,
        py: Python<'_>,
        name: Option<String>,
        policy: Option<Named<Policy>>,
        numa: Option<Named<Numa>>,
        huge_pages: Option<bool>,
        wipe_on_fork: Option<bool>,
        vendor_alloc: Option<bool>,
        max_cached: Option<Size>,
        max_pinned: Option<Size>,
        share_on_fork: Option<bool>,
    ) -> PyResult<Pool> {
        let mut options = PoolOptions::default();
        options = name.into_iter().fold(options, PoolOptions::name);
        options = policy.into_iter().fold(options, |o, it| o.policy(it.0));
        options = numa.into_iter().fold(options, |o, it| o.numa(it.0));
        options = huge_pages
            .into_iter()
            .fold(options, PoolOptions::huge_pages);
        options = (wipe_on_fork.into_iter()).fold(options, PoolOptions::wipe_on_fork);
        options = (share_on_fork.into_iter()).fold(options, PoolOptions::share_on_fork);
        options = (vendor_alloc.into_iter()).fold(options, PoolOptions::vendor_alloc);
        options = (max_cached.into_iter()).fold(options, |o, it| o.max_cached(it.0 as u64));
        options = (max_pinned.into_iter()).fold(options, |o, it| o.max_pinned(it.0 as u64));
        call(py, || self.0.new_pool(options)).map(Pool::new)
    }

    #[pyo3(signature = (backing, **options))]
    fn region<'py>(
        &self,
        backing: &Bound<'py, PyAny>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, Region>> {
        let (py, backing) = (backing.py(), Backing::read(backing)?);
        let (region, watcher) =
            pin_and_watch(py, options, |options| self.0.region(backing, options))?;
        Region::wrap(py, region, true, watcher)
    }

    #[pyo3(signature = (owner, **options))]
    fn register<'py>(
        &self,
        owner: &Bound<'py, PyAny>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, Region>> {
        Region::register(owner.py(), self.0, Bytes::of(owner)?, options)
    }

    #[pyo3(signature = (address, nbytes, owner, **options))]
    fn register_region<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = natural)] address: usize,
        nbytes: Size,
        owner: Py<PyAny>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, Region>> {
        let bytes = Bytes::at(address, nbytes.0, Foreign::new(owner));
        Region::register(py, self.0, bytes, options)
    }

    #[pyo3(signature = (address, nbytes, **options))]
    fn register_host_memory(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = natural)] address: usize,
        nbytes: Size,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<&'static str> {
        // SAFETY: the Python caller keeps the bytes mapped until it unregisters them.
        let state = pin_with(py, options, |options| unsafe {
            (self.0).register_host_memory_with(pointer(address), nbytes.0, options)
        })?;
        Ok(state.name())
    }

    fn unregister_host_memory(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = natural)] address: usize,
    ) -> PyResult<()> {
        // SAFETY: the Python caller says that the registration is its own, and no longer used.
        call(py, || unsafe {
            self.0.unregister_host_memory(pointer(address))
        })
    }

    #[pyo3(signature = (shape, dtype = None, *, kind = Named(MemoryKind::HostMapped), **options))]
    fn alloc_unified<'py>(
        &self,
        shape: &Bound<'py, PyAny>,
        dtype: Option<&Bound<'py, PyAny>>,
        kind: Named<MemoryKind>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, Unified>> {
        let (py, layout) = (shape.py(), Layout::read(shape, dtype, None)?);
        let memory = pin_with(py, options, |options| {
            self.0.alloc_unified(layout.extent, kind.0, options)
        })?;
        Unified::wrap(py, memory, self.0, layout)
    }

    fn alloc_device(&self, py: Python<'_>, nbytes: Size) -> PyResult<DeviceMemory> {
        DeviceMemory::allocate(py, self.0, nbytes.0)
    }

    #[pyo3(signature = (address, nbytes, owner = None))]
    fn borrow_device(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = natural)] address: usize,
        nbytes: Size,
        owner: Option<Py<PyAny>>,
    ) -> PyResult<DeviceMemory> {
        Ok(DeviceMemory {
            span: call(py, || DeviceSpan::new(&self.0, address as u64, nbytes.0))?,
            buffer: None,
            owner,
        })
    }

    #[pyo3(signature = (address, nbytes, owner = None))]
    fn borrow_host(
        &self,
        #[pyo3(from_py_with = natural)] address: usize,
        nbytes: Size,
        owner: Option<Py<PyAny>>,
    ) -> BorrowedHost {
        BorrowedHost {
            address,
            nbytes: nbytes.0,
            owner,
        }
    }

    fn stream(&self, py: Python<'_>) -> PyResult<Stream> {
        Ok(Stream {
            inner: Slow::new(call(py, || self.0.stream())?),
            owner: None,
        })
    }

    #[pyo3(signature = (handle, owner = None))]
    fn borrow_stream(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = natural)] handle: usize,
        owner: Option<Py<PyAny>>,
    ) -> PyResult<Stream> {
        // SAFETY: the Python caller says that the stream lives as long as its owner.
        let stream = call(py, || unsafe { self.0.borrow_stream(handle as u64) })?;
        Ok(Stream {
            inner: Slow::new(stream),
            owner,
        })
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<hostpin.Accelerator {}>", self.0)
    }
}
