//! Turns hostpin's errors into the exceptions of `hostpin._errors`.

use hostpin::{Error, ErrorKind};
use pyo3::prelude::*;

/// Makes the exception that is named after `kind`, or a plain `Error` if there is none.
pub(crate) fn exception<'py>(
    py: Python<'py>,
    kind: &str,
    message: String,
) -> PyResult<Bound<'py, PyAny>> {
    let classes = py.import("hostpin._errors")?;
    match classes.getattr_opt(format!("{kind}Error"))? {
        Some(class) => class.call1((message,)),
        None => classes.call_method1("Error", (message,)),
    }
}

pub(crate) fn to_exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let exception = exception(py, &format!("{:?}", error.kind()), error.to_string())?;
    if let Some(cause) = error.driver_error() {
        exception.setattr("call", cause.call())?;
        exception.setattr("code", cause.code())?;
        exception.setattr("code_name", cause.code_name())?;
    }
    Ok(exception)
}

pub(crate) fn raise(py: Python<'_>, error: &Error) -> PyErr {
    to_exception(py, error).map_or_else(|why| why, PyErr::from_value)
}

/// Makes an `InvalidInputError`.
pub(crate) fn invalid(py: Python<'_>, message: impl Into<String>) -> PyErr {
    raise(py, &Error::new(ErrorKind::InvalidInput, message))
}
