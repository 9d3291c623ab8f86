//! The three functions that work on each chunk alone.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::DType;
use sennit::ops::ssd::{
    ChunkInputs, ChunkStatePlan, CumsumInputs, CumsumOutputs, CumsumPlan, Options, Sequences, VarlenStatePlan,
};

use super::arguments;
use crate::caller::{Caller, Object};
use crate::dlpack::Borrowed;
use crate::error::{Result, guard};

/// Returns the running sums and the steps.
#[pyfunction]
pub fn ssd_cumsum<'py>(
    dt: &Object<'py>,
    a: &Object<'py>,
    cu_chunk_seqlens: &Object<'py>,
    dt_bias: &Object<'py>,
    options: &Bound<'py, PyTuple>,
) -> Result<(Object<'py>, Object<'py>)> {
    guard(|| {
        let caller = Caller::of("dt", dt)?;
        let (dt, a) = (caller.input("dt", dt)?, caller.input("A", a)?);
        let offsets = caller.input("cu_chunk_seqlens", cu_chunk_seqlens)?;
        let dt_bias = caller.optional_input("dt_bias", dt_bias)?;
        let (chunk_size, options) = arguments::options(options)?;
        let mut inputs = CumsumInputs::new(dt.view(), a.view(), chunk_size, offsets.view());
        inputs.dt_bias = Borrowed::optional_view(&dt_bias);
        let plan = CumsumPlan::new(caller.stream(), &inputs, &options)?;

        let mut sums = caller.allocate("dA_cumsum", plan.spec())?;
        let mut steps = caller.allocate("dt_out", plan.spec())?;
        let mut outputs = CumsumOutputs::new(sums.view_mut()?, steps.view_mut()?);
        caller.run(plan.choice(), plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))?;
        Ok((sums.finish()?, steps.finish()?))
    })
}

/// B, x, dt and dA_cumsum.
struct Tokens<'py>([Borrowed<'py>; 4]);

impl<'py> Tokens<'py> {
    fn borrow([b, x, dt, sums]: &[Object<'py>; 4]) -> Result<(Caller<'py>, Self)> {
        let caller = Caller::of("x", x)?;
        let input = |name, object| caller.input(name, object);
        let tokens = Self([input("B", b)?, input("x", x)?, input("dt", dt)?, input("dA_cumsum", sums)?]);
        Ok((caller, tokens))
    }

    fn inputs(&self) -> ChunkInputs<'_> {
        let [b, x, dt, sums] = self.0.each_ref().map(Borrowed::view);
        ChunkInputs::new(b, x, dt, sums)
    }
}

/// Returns what each chunk adds to the state. `states` is a tensor to fill, or `...` for a new one.
#[pyfunction]
pub fn ssd_chunk_state<'py>(
    tokens: [Object<'py>; 4],
    cu_chunk_seqlens: &Object<'py>,
    states: &Object<'py>,
    in_fp32: bool,
) -> Result<Object<'py>> {
    guard(|| {
        let (caller, tokens) = Tokens::borrow(&tokens)?;
        let (inputs, offsets) = (tokens.inputs(), caller.input("cu_chunk_seqlens", cu_chunk_seqlens)?);
        let plan = ChunkStatePlan::new(caller.stream(), &inputs, offsets.view(), &Options::default())?;

        let dtype = if in_fp32 { DType::F32 } else { inputs.b.dtype() };
        let mut states = caller.output("states", states, plan.states_spec(dtype)?)?;
        let mut view = states.view_mut()?;
        caller.run(plan.choice(), plan.workspace_bytes(&view)?, |workspace| plan.run(&mut view, workspace))?;
        Ok(states.finish()?)
    })
}

/// Returns each sequence's final state. `indexed` holds `last_chunk_indices` and `cu_chunk_seqlens`.
#[pyfunction]
pub fn ssd_varlen_state<'py>(
    tokens: [Object<'py>; 4],
    cu_seqlens: &Object<'py>,
    chunk_states: &Object<'py>,
    initial_states: &Object<'py>,
    indexed: Option<(Object<'py>, Object<'py>)>,
) -> Result<Object<'py>> {
    guard(|| {
        let (caller, tokens) = Tokens::borrow(&tokens)?;
        let offsets = caller.input("cu_seqlens", cu_seqlens)?;
        let entering = caller.input("chunk_states", chunk_states)?;
        let initial = caller.optional_input("initial_states", initial_states)?;
        let (mut last, mut bounds) = (None, None);
        if let Some(indexed) = &indexed {
            last = Some(caller.uploaded_input("last_chunk_indices", &indexed.0)?);
            bounds = Some(caller.uploaded_input("cu_chunk_seqlens", &indexed.1)?);
        }
        let mut sequences = Sequences::new(offsets.view(), entering.view());
        [sequences.initial_states, sequences.last_chunk_indices, sequences.cu_chunk_seqlens] =
            [&initial, &last, &bounds].map(Borrowed::optional_view);
        let plan = VarlenStatePlan::new(caller.stream(), &tokens.inputs(), &sequences, &Options::default())?;

        let mut states = caller.allocate("states", plan.states_spec())?;
        let mut view = states.view_mut()?;
        caller.run(plan.choice(), plan.workspace_bytes(&view)?, |workspace| plan.run(&mut view, workspace))?;
        Ok(states.finish()?)
    })
}
