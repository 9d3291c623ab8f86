//! The operations as functions that allocate their results.

use super::{
    ChunkInputs, ChunkStatePlan, Chunking, CumsumInputs, CumsumPlan, Gradients, Inputs, Options, OutputGradients, Scan,
    ScanPlan, Sequences, UpdateInputs, UpdateOutputs, UpdatePlan, VarlenOutputs, VarlenPlan, VarlenStatePlan,
};
use crate::{DType, Result, Route, Stream, Tensor, View, ViewMut};

/// The results of a scan.
#[derive(Debug)]
#[non_exhaustive]
pub struct Forward {
    /// The output, in x's shape and dtype.
    pub out: Tensor,
    /// The state after each row's last token, in fp32.
    pub final_states: Tensor,
    /// The state after each sequence of [`Inputs::cu_seqlens`], in C's dtype. Only [`forward`] gives it.
    pub varlen_states: Option<Tensor>,
    /// The route that ran.
    pub route: Route,
}

/// What a [`training_forward`] leaves for [`training_backward`].
pub type TrainingContext<'a> = crate::op::TrainingContext<'a, Scan>;

/// The results of [`varlen_forward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct VarlenForward {
    /// The output, in x's shape and dtype.
    pub out: Tensor,
    /// The states that leave the chunks in [`Chunking::last_chunk_indices`].
    pub states: Tensor,
    /// Those that leave the chunks in [`Chunking::intermediate_chunk_indices`].
    pub intermediate_states: Option<Tensor>,
    /// The route that ran.
    pub route: Route,
}

/// The results of [`chunk_cumsum`], both fp32 `[H, K, Q]`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cumsum {
    /// The running sum of `dt_out A` in each chunk.
    pub da_cumsum: Tensor,
    /// The step, and 0 past a chunk's last token.
    pub dt_out: Tensor,
}

/// Scans the rows, and keeps nothing for a backward.
pub fn forward(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Forward> {
    let plan = ScanPlan::new(stream, inputs, options)?;
    let route = plan.choice().route;
    if inputs.cu_seqlens.is_none() {
        let [out, final_states] = plan.results(["out", "final_states"])?;
        return Ok(Forward { out, final_states, varlen_states: None, route });
    }
    let [out, final_states, varlen_states] = plan.results(["out", "final_states", "varlen_states"])?;
    Ok(Forward { out, final_states, varlen_states: Some(varlen_states), route })
}

/// Scans the rows, and keeps what [`training_backward`] needs.
pub fn training_forward<'a>(
    stream: &'a Stream,
    inputs: &Inputs<'a>,
    options: &Options,
) -> Result<(Forward, TrainingContext<'a>)> {
    let plan = ScanPlan::new(stream, inputs, options)?;
    let [out, final_states, tape] = plan.results(["out", "final_states", "tape"])?;
    let forward = Forward { out, final_states, varlen_states: None, route: plan.choice().route };
    Ok((forward, TrainingContext { plan, tape, kept: () }))
}

/// The gradients of the inputs of a [`training_forward`], on its stream. It may be repeated, and gives the same bits.
pub fn training_backward(context: &TrainingContext<'_>, incoming: &OutputGradients<'_>) -> Result<Gradients> {
    context.gradients(incoming)
}

/// Scans packed chunks. The states come in `state_dtype`, or else in C's.
pub fn varlen_forward(
    stream: &Stream,
    inputs: &Inputs<'_>,
    chunking: &Chunking<'_>,
    state_dtype: Option<DType>,
    options: &Options,
) -> Result<VarlenForward> {
    let plan = VarlenPlan::new(stream, inputs, chunking, options)?;
    let empty = |spec| Tensor::empty(stream, spec);
    let (mut out, mut states) = (empty(plan.out_spec())?, empty(plan.states_spec(state_dtype)?)?);
    let mut intermediate_states = plan.intermediate_states_spec(state_dtype)?.map(empty).transpose()?;
    let mut outputs = VarlenOutputs::new(out.view_mut(), states.view_mut());
    outputs.intermediate_states = intermediate_states.as_mut().map(Tensor::view_mut);
    plan.run(&mut outputs, None)?;
    Ok(VarlenForward { out, states, intermediate_states, route: plan.choice().route })
}

/// Advances `state` by one token in place, and returns the output.
pub fn state_update(
    stream: &Stream,
    state: ViewMut<'_>,
    inputs: &UpdateInputs<'_>,
    options: &Options,
) -> Result<Tensor> {
    let plan = UpdatePlan::new(stream, inputs, options)?;
    let mut out = Tensor::empty(stream, plan.out_spec())?;
    plan.run(&mut UpdateOutputs::new(state, out.view_mut()), None)?;
    Ok(out)
}

/// The steps of each chunk, and the running sums of their log decays.
pub fn chunk_cumsum(stream: &Stream, inputs: &CumsumInputs<'_>, options: &Options) -> Result<Cumsum> {
    let [da_cumsum, dt_out] = CumsumPlan::new(stream, inputs, options)?.0.results(["dA_cumsum", "dt_out"])?;
    Ok(Cumsum { da_cumsum, dt_out })
}

/// What each chunk adds to the state: fp32 `[K, H, P, N]`.
pub fn chunk_state(
    stream: &Stream,
    inputs: &ChunkInputs<'_>,
    cu_chunk_seqlens: View<'_>,
    options: &Options,
) -> Result<Tensor> {
    let plan = ChunkStatePlan::new(stream, inputs, cu_chunk_seqlens, options)?;
    let mut states = Tensor::empty(stream, plan.states_spec(DType::F32)?)?;
    plan.run(&mut states.view_mut(), None)?;
    Ok(states)
}

/// Each sequence's final state: `[S, H, P, N]` in the dtype of [`Sequences::chunk_states`].
pub fn chunk_state_varlen(
    stream: &Stream,
    inputs: &ChunkInputs<'_>,
    sequences: &Sequences<'_>,
    options: &Options,
) -> Result<Tensor> {
    let [states] = VarlenStatePlan::new(stream, inputs, sequences, options)?.0.results(["states"])?;
    Ok(states)
}
