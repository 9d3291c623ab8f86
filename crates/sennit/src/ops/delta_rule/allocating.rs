//! The passes as functions that allocate their results.

use super::{ChunkPlan, Gradients, Inputs, Options, OutputGradients, RecurrentOutputs, RecurrentPlan, StatePool};
use crate::{Result, Route, Stream, Tensor};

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
    let plan = ChunkPlan::new(stream, inputs, options)?;
    let [o, final_state] = plan.results(["o", "final_state"])?;
    Ok(Forward { o, final_state, route: plan.choice().route })
}

/// Runs the sequences in chunks, and keeps what [`training_backward`] needs.
pub fn training_forward<'a>(
    stream: &'a Stream,
    inputs: &Inputs<'a>,
    options: &Options,
) -> Result<(Forward, RecurrentKdaTrainingContext<'a>)> {
    let plan = ChunkPlan::new(stream, inputs, options)?;
    let [o, final_state, beta_active, state_checkpoints] = plan.results(["o", "final_state", "beta_active", "tape"])?;
    let forward = Forward { o, final_state, route: plan.choice().route };
    Ok((forward, RecurrentKdaTrainingContext { plan, state_checkpoints, beta_active }))
}

/// The gradients of the inputs of a [`training_forward`], on its stream. It may be repeated, and gives the same bits.
pub fn training_backward(
    context: &RecurrentKdaTrainingContext<'_>,
    incoming: &OutputGradients<'_>,
) -> Result<Gradients> {
    // SAFETY: this plan wrote the tape, and the context has kept both the tape and the inputs from being written since.
    unsafe { context.plan.gradients_from(Some(&context.state_checkpoints.view().raw), incoming) }
}

/// Runs the sequences token by token.
pub fn recurrent(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Forward> {
    let plan = RecurrentPlan::new(stream, inputs, options)?;
    let [o, final_state] = plan.results(["o", "final_state"])?;
    Ok(Forward { o, final_state, route: plan.choice().route })
}

/// Runs the sequences token by token, updates their states in `pool`, and returns the output.
pub fn decode(stream: &Stream, inputs: &Inputs<'_>, options: &Options, pool: StatePool<'_>) -> Result<Tensor> {
    let plan = RecurrentPlan::new(stream, inputs, options)?;
    let mut o = Tensor::empty(stream, plan.o_spec())?;
    plan.run(&mut RecurrentOutputs { o: o.view_mut(), final_state: None, pool: Some(pool) }, None)?;
    Ok(o)
}
