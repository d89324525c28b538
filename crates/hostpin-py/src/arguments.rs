//! Reads arguments that several calls share: sizes, names and times.

use std::str::FromStr;
use std::time::Duration;

use hostpin::Error;
use pyo3::exceptions::PyOverflowError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::{invalid, raise};

/// A count, an offset or an address.
pub(crate) fn natural(value: &Bound<'_, PyAny>) -> PyResult<usize> {
    let py = value.py();
    value.extract().map_err(
        |why: PyErr| match why.is_instance_of::<PyOverflowError>(py) {
            true => invalid(py, format!("{value} is negative or too large")),
            false => why,
        },
    )
}

/// A number of bytes: an integer, or text such as `64MiB`.
#[derive(Clone, Copy)]
pub(crate) struct Size(pub(crate) usize);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let Ok(text) = value.cast::<PyString>() else {
            return natural(&value).map(Self);
        };
        let bytes = hostpin::parse_size(text.to_str()?).map_err(|why| raise(value.py(), &why))?;
        Ok(Self(bytes as usize))
    }
}

/// A value that is given by its name, such as a policy.
pub(crate) struct Named<T>(pub(crate) T);

impl<T: FromStr<Err = Error>> FromPyObject<'_, '_> for Named<T> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let parsed = value.str()?.to_str()?.parse();
        parsed.map(Self).map_err(|why| raise(value.py(), &why))
    }
}

pub(crate) fn seconds(py: Python<'_>, seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid(py, format!("{seconds} is not a number of seconds to wait")))
}
