//! The two tuples in which Python passes the delta rule's tensors and options. `_types.py` gives their order.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::ops::delta_rule::{Inputs, Options};

use crate::caller::Caller;
use crate::dlpack::Borrowed;
use crate::error::Result;
use crate::options;

/// The borrowed inputs of a call.
pub struct Tensors<'py> {
    q: Borrowed<'py>,
    k: Borrowed<'py>,
    v: Borrowed<'py>,
    g: Option<Borrowed<'py>>,
    beta: Option<Borrowed<'py>>,
    a_log: Option<Borrowed<'py>>,
    dt_bias: Option<Borrowed<'py>>,
    initial_state: Option<Borrowed<'py>>,
    cu_seqlens: Option<Borrowed<'py>>,
}

impl<'py> Tensors<'py> {
    pub fn borrow(tuple: &Bound<'py, PyTuple>) -> Result<(Caller<'py>, Self)> {
        let caller = Caller::of("q", &*tuple.get_borrowed_item(0)?)?;
        let required = |index, name| caller.input(name, &*tuple.get_borrowed_item(index)?);
        let optional = |index, name| caller.optional_input(name, &*tuple.get_borrowed_item(index)?);
        let tensors = Self {
            q: required(0, "q")?,
            k: required(1, "k")?,
            v: required(2, "v")?,
            g: optional(3, "g")?,
            beta: optional(4, "beta")?,
            a_log: optional(5, "A_log")?,
            dt_bias: optional(6, "dt_bias")?,
            initial_state: optional(7, "initial_state")?,
            cu_seqlens: optional(8, "cu_seqlens")?,
        };
        Ok((caller, tensors))
    }

    pub fn inputs(&self) -> Inputs<'_> {
        let view = Borrowed::optional_view;
        let mut inputs = Inputs::new(self.q.view(), self.k.view(), self.v.view(), view(&self.g), view(&self.beta));
        inputs.a_log = view(&self.a_log);
        inputs.dt_bias = view(&self.dt_bias);
        inputs.initial_state = view(&self.initial_state);
        inputs.cu_seqlens = view(&self.cu_seqlens);
        inputs
    }
}

pub fn options(tuple: &Bound<'_, PyTuple>) -> Result<Options> {
    let flag = |index| tuple.get_borrowed_item(index)?.is_truthy();
    let number = |index, name| options::read(name, &*tuple.get_borrowed_item(index)?, "a number or None");
    let mut options = Options::default();
    options.scale = number(0, "scale")?;
    options.use_qk_l2norm_in_kernel = flag(1)?;
    options.use_gate_in_kernel = flag(2)?;
    options.use_beta_sigmoid_in_kernel = flag(3)?;
    options.allow_neg_eigval = flag(4)?;
    options.safe_gate = flag(5)?;
    options.lower_bound = number(6, "lower_bound")?;
    options.state_v_first = flag(7)?;
    options.scalar_gate = flag(8)?;
    Ok(options)
}
