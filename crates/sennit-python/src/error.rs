//! Turns sennit's errors, and any panic, into Python exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

/// A Python exception, which `?` makes from sennit's errors too.
pub struct Error(PyErr);

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn value(message: String) -> Self {
        Self(PyValueError::new_err(message))
    }

    /// A TypeError for an argument that is the wrong kind of thing.
    pub fn wrong_type(name: &str, object: &Bound<'_, PyAny>, expected: &str) -> Self {
        match object.get_type().name() {
            Ok(kind) => Self(PyTypeError::new_err(format!("{name} has type {kind}: expected {expected}"))),
            Err(error) => Self(error),
        }
    }
}

impl From<sennit::Error> for Error {
    fn from(error: sennit::Error) -> Self {
        let message = error.to_string();
        Self(match error {
            sennit::Error::Value(_) => PyValueError::new_err(message),
            sennit::Error::NotImplemented(_) => PyNotImplementedError::new_err(message),
            sennit::Error::Memory(_) => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}

/// Runs the body of an exported function. A panic becomes a RuntimeError, where PyO3 would raise an exception that
/// `except Exception` does not catch.
pub fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(PyRuntimeError::new_err(format!("a bug in sennit: {}", message.unwrap_or("it panicked"))).into())
    })
}
