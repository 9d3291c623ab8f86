//! Reads the arguments that are not tensors. An error names the argument.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyTuple};
use sennit::DType;
use sennit::op::{Field, Kind, Value};

use crate::caller::Object;
use crate::dlpack::DTYPES;
use crate::error::{Error, Result};
use crate::torch::Torch;

pub fn read(field: &Field, object: &Object<'_>) -> Result<Value> {
    let name = field.label;
    let refusal = |expected: &str| {
        Error::wrong_type(name, object, &format!("{expected}{}", if field.optional { " or None" } else { "" }))
    };
    // A torch tensor would convert, but would lose its gradient.
    let is_plain = || Ok::<_, PyErr>(object.is_exact_instance_of::<PyFloat>() || Torch::of(object)?.is_none());
    let integer = || object.extract::<i64>().map_err(|_| refusal("an integer of 64 bits"));
    Ok(match field.kind {
        Kind::Flag => Value::Flag(object.is_truthy()?),
        Kind::Integer => Value::Integer(integer()?),
        Kind::Size => Value::Size(not_negative(name, integer()?)?),
        Kind::Number => {
            Value::Number(is_plain()?.then(|| object.extract().ok()).flatten().ok_or_else(|| refusal("a number"))?)
        }
        Kind::Numbers => {
            let pair = is_plain()?.then(|| object.extract().ok()).flatten();
            Value::Numbers(pair.ok_or_else(|| refusal("a pair of numbers"))?)
        }
        Kind::Integers => {
            let tolist = intern!(object.py(), "tolist");
            let is_array = !object.is_exact_instance_of::<PyTuple>() && object.hasattr(tolist)?;
            let pair = if is_array { object.call_method0(tolist)?.extract() } else { object.extract() };
            Value::Integers(pair.map_err(|_| refusal("two integers"))?)
        }
        Kind::DType => Value::DType(dtype(name, object)?),
        Kind::Read | Kind::Written | Kind::Group => unreachable!("{name} is no setting"),
    })
}

fn not_negative(name: &str, size: i64) -> Result<usize> {
    size.try_into().map_err(|_| Error::value(format!("{name} is {size}: expected 0 or more")))
}

/// A size that belongs to no signature.
pub fn size(name: &str, object: &Object<'_>) -> Result<usize> {
    not_negative(name, object.extract().map_err(|_| Error::wrong_type(name, object, "an integer of 64 bits"))?)
}

/// A float dtype of torch or NumPy, or its name.
fn dtype(argument: &str, object: &Object<'_>) -> Result<DType> {
    // NumPy's scalar types have a name, and dtypes print as theirs.
    let name = object.getattr_opt("__name__")?.as_ref().unwrap_or(object).str()?.to_string();
    let is_named = |dtype: &DType| dtype.is_float() && dtype.name() == name.trim_start_matches("torch.");
    let refusal = || Error::value(format!("{argument} is {name}: expected bfloat16, float16, float32 or float64"));
    DTYPES.into_iter().map(|(dtype, _)| dtype).find(is_named).ok_or_else(refusal)
}
