//! The doctor's report.

use hostpin::doctor::{Options, examine};
use pyo3::prelude::*;

use crate::arguments::Size;
use crate::interpreter::call;

/// What can be pinned here. `str` gives the text of `hostpin doctor`.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct Report(hostpin::doctor::Report);

#[pyfunction]
#[pyo3(signature = (*, need = None, ranks = None, require = None, driver = None))]
pub(crate) fn doctor(
    py: Python<'_>,
    need: Option<Size>,
    ranks: Option<u32>,
    require: Option<String>,
    driver: Option<String>,
) -> PyResult<Report> {
    let options = (Options::default().need(need.map(|need| need.0 as u64))).ranks(ranks);
    let options = require.into_iter().fold(options, Options::require);
    let options = driver.into_iter().fold(options, Options::driver);
    call(py, || examine(&options)).map(Report)
}

#[pymethods]
impl Report {
    #[getter]
    fn selected(&self) -> Option<&str> {
        self.0.selected.as_deref()
    }

    #[getter]
    fn budget_bytes(&self) -> u64 {
        self.0.budget_bytes
    }

    #[getter]
    fn is_satisfied(&self) -> bool {
        self.0.is_satisfied()
    }

    #[getter]
    fn unmet(&self) -> Vec<String> {
        self.0.unmet()
    }

    fn to_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &self.0)?)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
