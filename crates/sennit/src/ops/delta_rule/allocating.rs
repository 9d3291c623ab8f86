//! The passes as functions that allocate their results.

use super::{
    Chunk, ChunkPlan, Gradients, Inputs, Options, OutputGradients, RecurrentOutputs, RecurrentPlan, StatePool,
};
use crate::op::TrainingContext;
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

/// What a [`training_forward`] leaves for [`training_backward`].
pub type RecurrentKdaTrainingContext<'a> = TrainingContext<'a, Chunk, Tensor>;

impl RecurrentKdaTrainingContext<'_> {
    /// Bytes whose layout belongs to the route.
    pub fn state_checkpoints(&self) -> &Tensor {
        &self.tape
    }

    /// The step size after its activation: fp32 `[B * T, HV]`.
    pub fn beta_active(&self) -> &Tensor {
        &self.kept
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
    let [o, final_state, beta_active, tape] = plan.results(["o", "final_state", "beta_active", "tape"])?;
    let forward = Forward { o, final_state, route: plan.choice().route };
    Ok((forward, TrainingContext { plan, tape, kept: beta_active }))
}

/// The gradients of the inputs of a [`training_forward`], on its stream. It may be repeated, and gives the same bits.
pub fn training_backward(
    context: &RecurrentKdaTrainingContext<'_>,
    incoming: &OutputGradients<'_>,
) -> Result<Gradients> {
    context.gradients(incoming)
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
