//! The tuples in which Python passes a scan's tensors and options. `_types.py` gives their order.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::DType;
use sennit::ops::ssd::{Inputs, Options};

use crate::caller::{Caller, Object};
use crate::dlpack::{Borrowed, DTYPES};
use crate::error::{Error, Result};
use crate::options;

/// The borrowed inputs of a scan.
pub struct Tensors<'py> {
    x: Borrowed<'py>,
    dt: Borrowed<'py>,
    a: Borrowed<'py>,
    b: Borrowed<'py>,
    c: Borrowed<'py>,
    d: Option<Borrowed<'py>>,
    z: Option<Borrowed<'py>>,
    dt_bias: Option<Borrowed<'py>>,
    initial_states: Option<Borrowed<'py>>,
    seq_idx: Option<Borrowed<'py>>,
}

impl<'py> Tensors<'py> {
    pub fn borrow(tuple: &Bound<'py, PyTuple>) -> Result<(Caller<'py>, Self)> {
        let caller = Caller::of("x", &*tuple.get_borrowed_item(0)?)?;
        let required = |index, name| caller.input(name, &*tuple.get_borrowed_item(index)?);
        let optional = |index, name| caller.optional_input(name, &*tuple.get_borrowed_item(index)?);
        let tensors = Self {
            x: required(0, "x")?,
            dt: required(1, "dt")?,
            a: required(2, "A")?,
            b: required(3, "B")?,
            c: required(4, "C")?,
            d: optional(5, "D")?,
            z: optional(6, "z")?,
            dt_bias: optional(7, "dt_bias")?,
            initial_states: optional(8, "initial_states")?,
            seq_idx: optional(9, "seq_idx")?,
        };
        Ok((caller, tensors))
    }

    pub fn inputs(&self) -> Inputs<'_> {
        let mut inputs = Inputs::new(self.x.view(), self.dt.view(), self.a.view(), self.b.view(), self.c.view());
        [inputs.d, inputs.z, inputs.dt_bias, inputs.initial_states, inputs.seq_idx] =
            [&self.d, &self.z, &self.dt_bias, &self.initial_states, &self.seq_idx].map(Borrowed::optional_view);
        inputs
    }
}

/// The chunk size, which is positive and which the scans do not use, and the other options.
pub fn options(tuple: &Bound<'_, PyTuple>) -> Result<(usize, Options)> {
    let chunk_size: i64 = options::read("chunk_size", &*tuple.get_borrowed_item(0)?, "an integer below 2^63")?;
    if chunk_size < 1 {
        return Err(Error::value(format!("chunk_size is {chunk_size}: expected at least 1")));
    }
    let limits: [f32; 2] = options::read("dt_limit", &*tuple.get_borrowed_item(2)?, "a pair of numbers")?;
    let mut options = Options::default();
    options.dt_softplus = tuple.get_borrowed_item(1)?.is_truthy()?;
    options.dt_limit = limits.into();
    Ok((chunk_size as usize, options))
}

/// A float dtype of torch or NumPy, or its name.
pub fn state_dtype(object: &Object<'_>) -> Result<DType> {
    // NumPy's scalar types have a name, and dtypes print as theirs.
    let name = object.getattr_opt("__name__")?.as_ref().unwrap_or(object).str()?.to_string();
    let is_named = |dtype: &DType| dtype.is_float() && dtype.name() == name.trim_start_matches("torch.");
    let refusal = || Error::value(format!("state_dtype is {name}: expected bfloat16, float16, float32 or float64"));
    DTYPES.into_iter().map(|(dtype, _)| dtype).find(is_named).ok_or_else(refusal)
}
