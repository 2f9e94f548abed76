//! Errors as JSON, from which the package makes its own exceptions.

use kube_vigil::ErrorKind;
use kube_vigil_host as host;
use pyo3::{PyErr, create_exception, exceptions::PyException};

pub(crate) const SPELLING: host::Spelling = str::to_owned;

create_exception!(_native, Failure, PyException, "Its argument is the error's details, as JSON.");

pub(crate) fn raise(error: impl Into<host::Error>) -> PyErr {
    Failure::new_err(error.into().details(SPELLING).to_string())
}

pub(crate) fn aborted(why: &str) -> host::Error {
    host::Error::Host(ErrorKind::Aborted, why.into())
}
