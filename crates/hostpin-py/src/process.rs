//! What concerns the whole process: drivers, settings, statistics and the command.

use std::ffi::OsString;
use std::ptr::{self, NonNull};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::arguments::Size;
use crate::device::DeviceInfo;
use crate::interpreter::call;

/// A driver that hostpin knows, whether or not it works here.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct DriverInfo(hostpin::DriverInfo);

#[pymethods]
impl DriverInfo {
    #[getter]
    fn name(&self) -> &'static str {
        self.0.name()
    }

    #[getter]
    fn source(&self) -> String {
        self.0.source().to_string()
    }

    fn describe(&self, py: Python<'_>) -> PyResult<String> {
        call(py, || self.0.describe())
    }

    fn devices(&self, py: Python<'_>) -> PyResult<Vec<DeviceInfo>> {
        let devices = call(py, || self.0.devices())?;
        Ok(devices.iter().map(DeviceInfo::from).collect())
    }

    fn __repr__(&self) -> String {
        format!("<hostpin.DriverInfo {:?}>", self.0)
    }
}

#[pyfunction]
pub(crate) fn drivers(py: Python<'_>) -> PyResult<Vec<DriverInfo>> {
    let drivers = call(py, hostpin::drivers)?;
    Ok(drivers.into_iter().map(DriverInfo).collect())
}

#[pyfunction]
pub(crate) fn config(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    Ok(pythonize::pythonize(py, &call(py, hostpin::config)?)?)
}

#[pyfunction]
pub(crate) fn apply_settings(py: Python<'_>, text: &str) -> PyResult<()> {
    call(py, || {
        let mut config = hostpin::config()?;
        config.apply(text)?;
        hostpin::configure(config)
    })
}

#[pyfunction]
pub(crate) fn stats(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    Ok(pythonize::pythonize(py, &call(py, hostpin::stats)?)?)
}

#[pyfunction]
pub(crate) fn node_stats(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    Ok(pythonize::pythonize(py, &call(py, hostpin::node_stats)?)?)
}

#[pyfunction]
pub(crate) fn reset_peaks(py: Python<'_>) -> PyResult<()> {
    call(py, hostpin::reset_peaks)
}

#[pyfunction]
pub(crate) fn trim(py: Python<'_>) -> PyResult<()> {
    call(py, hostpin::trim)
}

#[pyfunction]
pub(crate) fn page_out_of_file(py: Python<'_>, address: usize, nbytes: usize) -> bool {
    py.detach(|| hostpin::bindings::page_out_of_file(ptr::without_provenance(address), nbytes))
}

#[pyfunction]
pub(crate) fn parse_size(text: Size) -> usize {
    text.0
}

#[pyfunction]
pub(crate) fn format_size(nbytes: Size) -> String {
    hostpin::format_size(nbytes.0 as u64)
}

/// The C API's table, for native code that must share this module's pools and budget.
#[pyfunction]
pub(crate) fn c_api(py: Python<'_>) -> PyResult<Bound<'_, PyCapsule>> {
    crate::mailbox::start_logging();
    let table = NonNull::from(hostpin_c::api()).cast();
    // SAFETY: the table is static, and its users only read it.
    unsafe { PyCapsule::new_with_pointer(py, table, c"hostpin._C_API") }
}

#[pyfunction]
pub(crate) fn run_command(
    py: Python<'_>,
    arguments: Vec<OsString>,
    this_program: Vec<OsString>,
) -> u8 {
    py.detach(|| hostpin_cli::run(arguments, &this_program))
}
