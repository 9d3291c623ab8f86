//! The passes as functions that allocate their results.

use super::{BackwardInputs, CachePlan, ForwardOutputs, GradientOutputs, Inputs, KvCache, Options, Plan};
use crate::{Result, Route, Stream, Tensor, View};

/// The results of a forward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct Forward {
    /// The output: q's shape and dtype, with v's head size.
    pub o: Tensor,
    /// The log-sum-exp: fp32 `[B, H, Tq]`, or `[H, Nq]` if packed.
    pub lse: Tensor,
    /// The route that ran.
    pub route: Route,
}

/// The gradients of q, k and v, each in its input's shape and dtype.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct FlashAttentionGrads {
    pub grad_q: Tensor,
    pub grad_k: Tensor,
    pub grad_v: Tensor,
}

/// Attention over whole sequences.
pub fn forward(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Forward> {
    let plan = Plan::new(stream, inputs, options)?;
    let (mut o, mut lse) = (Tensor::empty(stream, plan.o_spec())?, Tensor::empty(stream, plan.lse_spec())?);
    plan.forward(&mut ForwardOutputs::new(o.view_mut(), lse.view_mut()), None)?;
    Ok(Forward { o, lse, route: plan.choice().route })
}

/// The gradients of a [`forward`] with the same inputs and options.
pub fn backward(
    stream: &Stream,
    inputs: &Inputs<'_>,
    options: &Options,
    given: &BackwardInputs<'_>,
) -> Result<FlashAttentionGrads> {
    gradients(&Plan::new(stream, inputs, options)?, given)
}

pub(super) fn gradients(plan: &Plan<'_>, given: &BackwardInputs<'_>) -> Result<FlashAttentionGrads> {
    let like = |input: View<'_>| Tensor::empty(plan.stream(), input.spec());
    let (mut grad_q, mut grad_k, mut grad_v) = (like(plan.inputs.q)?, like(plan.inputs.k)?, like(plan.inputs.v)?);
    let [q, k, v] = [&mut grad_q, &mut grad_k, &mut grad_v].map(|gradient| Some(gradient.view_mut()));
    plan.backward(given, &mut GradientOutputs { q, k, v }, None)?;
    Ok(FlashAttentionGrads { grad_q, grad_k, grad_v })
}

/// Attention over a cache, after storing the new keys and values if there are any.
pub fn decode(stream: &Stream, q: View<'_>, cache: KvCache<'_>, options: &Options) -> Result<Forward> {
    let mut plan = CachePlan::new(stream, q, cache, options)?;
    let (mut o, mut lse) = (Tensor::empty(stream, plan.o_spec())?, Tensor::empty(stream, plan.lse_spec())?);
    plan.run(&mut ForwardOutputs::new(o.view_mut(), lse.view_mut()), None)?;
    Ok(Forward { o, lse, route: plan.choice().route })
}
