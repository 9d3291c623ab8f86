//! Reads the arguments that are not tensors. A TypeError names the argument.

use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::torch::Torch;

/// A plain Python value, where `expected` says in words what `T` takes.
pub fn read<'py, T: FromPyObjectOwned<'py>>(name: &str, object: &Bound<'py, PyAny>, expected: &str) -> Result<T> {
    // A torch tensor would convert, but would lose its gradient and might wait for the GPU.
    let value = if Torch::of(object)?.is_some() { None } else { object.extract().ok() };
    value.ok_or_else(|| Error::wrong_type(name, object, expected))
}
