//! The passes as functions that allocate their results.

use super::{
    ChunkPlan, ForwardOutputs, GradientOutputs, Inputs, Options, OutputGradients, RecurrentOutputs, RecurrentPlan,
    StatePool,
};
use crate::{DType, Result, Route, Stream, Tensor, View};

/// The results of a forward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct Forward {
    /// The output, `[B, T, HV, V]`.
    pub o: Tensor,
    /// The state after each sequence's last token, in fp32.
    pub final_state: Tensor,
    /// The route that ran.
    pub route: Route,
}

/// The gradient of each input that was given, in its shape. The first five have its dtype, and the last three are fp32.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Gradients {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub g: Option<Tensor>,
    pub beta: Option<Tensor>,
    pub a_log: Option<Tensor>,
    pub dt_bias: Option<Tensor>,
    pub initial_state: Option<Tensor>,
}

/// The tapes of a [`training_forward`], tagged with its route, for [`training_backward`].
///
/// It borrows the forward's inputs, so they cannot change while it lives.
#[derive(Debug)]
pub struct RecurrentKdaTrainingContext<'a> {
    plan: ChunkPlan<'a>,
    state_checkpoints: Tensor,
    beta_active: Tensor,
}

impl RecurrentKdaTrainingContext<'_> {
    /// The route that the forward took, and that the backward will take.
    pub fn route(&self) -> Route {
        self.plan.choice().route
    }

    /// Bytes whose layout belongs to the route.
    pub fn state_checkpoints(&self) -> &Tensor {
        &self.state_checkpoints
    }

    /// The step size after its activation: fp32 `[B * T, HV]`.
    pub fn beta_active(&self) -> &Tensor {
        &self.beta_active
    }
}

/// Runs the sequences in chunks, and keeps nothing for a backward.
pub fn forward(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Forward> {
    run_chunks(&ChunkPlan::new(stream, inputs, options)?, None, None)
}

/// Runs the sequences in chunks, and keeps what [`training_backward`] needs.
pub fn training_forward<'a>(
    stream: &'a Stream,
    inputs: &Inputs<'a>,
    options: &Options,
) -> Result<(Forward, RecurrentKdaTrainingContext<'a>)> {
    let plan = ChunkPlan::new(stream, inputs, options)?;
    let mut state_checkpoints = Tensor::empty(stream, plan.tape_spec())?;
    let mut beta_active = Tensor::empty(stream, plan.beta_active_spec())?;
    let forward = run_chunks(&plan, Some(&mut state_checkpoints), Some(&mut beta_active))?;
    Ok((forward, RecurrentKdaTrainingContext { plan, state_checkpoints, beta_active }))
}

fn run_chunks(plan: &ChunkPlan<'_>, tape: Option<&mut Tensor>, beta_active: Option<&mut Tensor>) -> Result<Forward> {
    let mut o = Tensor::empty(plan.stream(), plan.o_spec())?;
    let mut final_state = Tensor::empty(plan.stream(), plan.final_state_spec())?;
    let mut outputs = ForwardOutputs {
        final_state: Some(final_state.view_mut()),
        beta_active: beta_active.map(Tensor::view_mut),
        tape: tape.map(Tensor::view_mut),
        ..ForwardOutputs::new(o.view_mut())
    };
    plan.forward(&mut outputs, None)?;
    Ok(Forward { o, final_state, route: plan.choice().route })
}

/// The gradients of the inputs of a [`training_forward`], on its stream. It may be repeated, and gives the same bits.
pub fn training_backward(
    context: &RecurrentKdaTrainingContext<'_>,
    incoming: &OutputGradients<'_>,
) -> Result<Gradients> {
    let (plan, inputs) = (&context.plan, &context.plan.problem.inputs);
    let like = |input: View<'_>| Tensor::empty(plan.stream(), input.spec());
    let in_fp32 = |input: View<'_>| Tensor::empty(plan.stream(), input.spec().with_dtype(DType::F32));
    let mut gradients = Gradients {
        q: like(inputs.q)?,
        k: like(inputs.k)?,
        v: like(inputs.v)?,
        g: inputs.g.map(like).transpose()?,
        beta: inputs.beta.map(like).transpose()?,
        a_log: inputs.a_log.map(in_fp32).transpose()?,
        dt_bias: inputs.dt_bias.map(in_fp32).transpose()?,
        initial_state: inputs.initial_state.map(in_fp32).transpose()?,
    };
    let mut outputs = GradientOutputs {
        q: Some(gradients.q.view_mut()),
        k: Some(gradients.k.view_mut()),
        v: Some(gradients.v.view_mut()),
        g: gradients.g.as_mut().map(Tensor::view_mut),
        beta: gradients.beta.as_mut().map(Tensor::view_mut),
        a_log: gradients.a_log.as_mut().map(Tensor::view_mut),
        dt_bias: gradients.dt_bias.as_mut().map(Tensor::view_mut),
        initial_state: gradients.initial_state.as_mut().map(Tensor::view_mut),
    };
    // SAFETY: this plan wrote the tape, and the context has kept both the tape and the inputs from being written since.
    unsafe { plan.backward(context.state_checkpoints.view(), incoming, &mut outputs, None) }?;
    Ok(gradients)
}

/// Runs the sequences token by token.
pub fn recurrent(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Forward> {
    let plan = RecurrentPlan::new(stream, inputs, options)?;
    let mut o = Tensor::empty(stream, plan.o_spec())?;
    let mut final_state = Tensor::empty(stream, plan.final_state_spec())?;
    plan.run(&mut RecurrentOutputs { o: o.view_mut(), final_state: Some(final_state.view_mut()), pool: None }, None)?;
    Ok(Forward { o, final_state, route: plan.choice().route })
}

/// Runs the sequences token by token, updates their states in `pool`, and returns the output.
pub fn decode(stream: &Stream, inputs: &Inputs<'_>, options: &Options, pool: StatePool<'_>) -> Result<Tensor> {
    let plan = RecurrentPlan::new(stream, inputs, options)?;
    let mut o = Tensor::empty(stream, plan.o_spec())?;
    plan.run(&mut RecurrentOutputs { o: o.view_mut(), final_state: None, pool: Some(pool) }, None)?;
    Ok(o)
}
