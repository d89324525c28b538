//! The planner.

use std::fs::File;
use std::path::PathBuf;

use hostpin_plan::{Error, Graph, Options};
use pyo3::prelude::*;

use crate::error::{exception, invalid};

/// How to run a graph, and the memory that this takes.
#[pyclass(module = "hostpin", frozen)]
pub(crate) struct Plan {
    graph: Graph,
    options: Options,
    plan: hostpin_plan::Plan,
}

fn raise(py: Python<'_>, error: &Error) -> PyErr {
    let Error::Budget { lowest, .. } = error else {
        return invalid(py, error.to_string());
    };
    let exception = exception(py, "PlanBudget", error.to_string())
        .and_then(|exception| exception.setattr("lowest", lowest).map(|()| exception));
    exception.map_or_else(|why| why, PyErr::from_value)
}

fn make(
    options: &Bound<'_, PyAny>,
    read: impl FnOnce() -> hostpin_plan::Result<Graph> + Send,
) -> PyResult<Plan> {
    let (py, options) = (options.py(), pythonize::depythonize(options)?);
    let planned = py.detach(|| {
        let graph = read()?;
        Ok(Plan {
            plan: hostpin_plan::plan(&graph, &options)?,
            graph,
            options,
        })
    });
    planned.map_err(|why| raise(py, &why))
}

#[pyfunction]
pub(crate) fn plan_file(path: PathBuf, options: &Bound<'_, PyAny>) -> PyResult<Plan> {
    make(options, || {
        let unreadable = |why| Error::Format(format!("cannot read {}: {why}", path.display()));
        Graph::from_reader(File::open(&path).map_err(unreadable)?)
    })
}

#[pyfunction]
pub(crate) fn plan_json(json: &[u8], options: &Bound<'_, PyAny>) -> PyResult<Plan> {
    make(options, || Graph::from_json(json))
}

#[pymethods]
impl Plan {
    #[getter]
    fn peak_bytes(&self) -> u64 {
        self.plan.peak_bytes
    }

    #[getter]
    fn timeline(&self) -> Vec<u64> {
        self.plan.timeline.clone()
    }

    #[getter]
    fn order(&self) -> Vec<usize> {
        self.plan.order.clone()
    }

    #[getter]
    fn reuse(&self) -> Vec<(String, String)> {
        self.plan.reuse.clone()
    }

    #[getter]
    fn offloads<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &self.plan.offloads)?)
    }

    #[getter]
    fn host_bytes(&self) -> u64 {
        self.plan.host_bytes
    }

    #[getter]
    fn moved_bytes(&self) -> u64 {
        self.plan.moved_bytes
    }

    #[getter]
    fn stall_seconds(&self) -> f64 {
        self.plan.stall_seconds
    }

    fn to_json(&self, py: Python<'_>) -> String {
        py.detach(|| self.plan.to_json())
    }

    fn summary(&self, py: Python<'_>) -> PyResult<String> {
        let summary = py.detach(|| self.plan.summary(&self.graph, &self.options));
        summary.map_err(|why| raise(py, &why))
    }

    fn svg(&self, py: Python<'_>) -> PyResult<String> {
        let svg = py.detach(|| self.plan.svg(&self.graph, &self.options));
        svg.map_err(|why| raise(py, &why))
    }

    fn __repr__(&self) -> String {
        let peak = hostpin::format_size(self.plan.peak_bytes);
        format!("<hostpin.Plan with a peak of {peak}>")
    }
}
