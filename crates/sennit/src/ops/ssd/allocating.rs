//! The operations as functions that allocate their results.

use super::{
    ChunkInputs, ChunkStatePlan, Chunking, CumsumInputs, CumsumOutputs, CumsumPlan, ForwardOutputs, GradientOutputs,
    Inputs, Options, OutputGradients, ScanPlan, Sequences, UpdateInputs, UpdateOutputs, UpdatePlan, VarlenOutputs,
    VarlenPlan, VarlenStatePlan,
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
    /// The state after each sequence of [`Inputs::cu_seqlens`], in C's dtype.
    pub varlen_states: Option<Tensor>,
    /// The route that ran.
    pub route: Route,
}

/// The gradient of each input that was given, in its shape. Those of `a`, `d`, `dt_bias` and `initial_states` are fp32,
/// and the others have their input's dtype.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Gradients {
    pub x: Tensor,
    pub dt: Tensor,
    pub a: Tensor,
    pub b: Tensor,
    pub c: Tensor,
    pub d: Option<Tensor>,
    pub z: Option<Tensor>,
    pub dt_bias: Option<Tensor>,
    pub initial_states: Option<Tensor>,
}

/// The tape of a [`training_forward`], tagged with its route, for [`training_backward`].
///
/// It borrows the forward's inputs, so they cannot change while it lives.
#[derive(Debug)]
pub struct TrainingContext<'a> {
    plan: ScanPlan<'a>,
    tape: Tensor,
}

impl TrainingContext<'_> {
    /// The route that the forward took, and that the backward will take.
    pub fn route(&self) -> Route {
        self.plan.choice().route
    }
}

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
    scan(&ScanPlan::new(stream, inputs, options)?, None)
}

/// Scans the rows, and keeps what [`training_backward`] needs.
pub fn training_forward<'a>(
    stream: &'a Stream,
    inputs: &Inputs<'a>,
    options: &Options,
) -> Result<(Forward, TrainingContext<'a>)> {
    let plan = ScanPlan::new(stream, inputs, options)?;
    let mut tape = Tensor::empty(stream, plan.tape_spec())?;
    Ok((scan(&plan, Some(tape.view_mut()))?, TrainingContext { plan, tape }))
}

fn scan(plan: &ScanPlan<'_>, tape: Option<ViewMut<'_>>) -> Result<Forward> {
    let empty = |spec| Tensor::empty(plan.stream(), spec);
    let (mut out, mut final_states) = (empty(plan.out_spec())?, empty(plan.final_states_spec())?);
    let mut varlen_states = plan.0.problem.inputs.cu_seqlens.map(|_| empty(plan.varlen_states_spec()?)).transpose()?;
    let mut outputs = ForwardOutputs {
        out: out.view_mut(),
        final_states: Some(final_states.view_mut()),
        varlen_states: varlen_states.as_mut().map(Tensor::view_mut),
        tape,
    };
    plan.forward(&mut outputs, None)?;
    Ok(Forward { out, final_states, varlen_states, route: plan.choice().route })
}

/// The gradients of the inputs of a [`training_forward`], on its stream. It may be repeated, and gives the same bits.
pub fn training_backward(context: &TrainingContext<'_>, incoming: &OutputGradients<'_>) -> Result<Gradients> {
    let (plan, inputs) = (&context.plan, &context.plan.0.problem.inputs);
    let like = |input: View<'_>| Tensor::empty(plan.stream(), input.spec());
    let in_fp32 = |input: View<'_>| Tensor::empty(plan.stream(), input.spec().with_dtype(DType::F32));
    let mut gradients = Gradients {
        x: like(inputs.x)?,
        dt: like(inputs.dt)?,
        a: in_fp32(inputs.a)?,
        b: like(inputs.b)?,
        c: like(inputs.c)?,
        d: inputs.d.map(in_fp32).transpose()?,
        z: inputs.z.map(like).transpose()?,
        dt_bias: inputs.dt_bias.map(in_fp32).transpose()?,
        initial_states: inputs.initial_states.map(in_fp32).transpose()?,
    };
    let mut outputs = GradientOutputs {
        x: Some(gradients.x.view_mut()),
        dt: Some(gradients.dt.view_mut()),
        a: Some(gradients.a.view_mut()),
        b: Some(gradients.b.view_mut()),
        c: Some(gradients.c.view_mut()),
        d: gradients.d.as_mut().map(Tensor::view_mut),
        z: gradients.z.as_mut().map(Tensor::view_mut),
        dt_bias: gradients.dt_bias.as_mut().map(Tensor::view_mut),
        initial_states: gradients.initial_states.as_mut().map(Tensor::view_mut),
    };
    // SAFETY: this plan wrote the tape, and the context has kept both the tape and the inputs from being written since.
    unsafe { plan.backward(context.tape.view(), incoming, &mut outputs, None) }?;
    Ok(gradients)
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
    let plan = CumsumPlan::new(stream, inputs, options)?;
    let (mut da_cumsum, mut dt_out) = (Tensor::empty(stream, plan.spec())?, Tensor::empty(stream, plan.spec())?);
    plan.run(&mut CumsumOutputs::new(da_cumsum.view_mut(), dt_out.view_mut()), None)?;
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
    let plan = VarlenStatePlan::new(stream, inputs, sequences, options)?;
    let mut states = Tensor::empty(stream, plan.states_spec())?;
    plan.run(&mut states.view_mut(), None)?;
    Ok(states)
}
