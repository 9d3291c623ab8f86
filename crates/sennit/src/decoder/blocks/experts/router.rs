//! The choice of each token's experts.
//!
//! The unsafe functions ask for the promises of [`crate::decoder::pass`].

use super::chosen;
use crate::decoder::parts::leading;
use crate::decoder::product::{Finish, staged};
use crate::decoder::{Input, Linear, Pass, Setting};
use crate::ops::experts::{RoutingInputs, RoutingOptions, RoutingOutputs, RoutingPlan};
use crate::tensor::RawView;
use crate::{DType, Result, Route, Stream, TensorSpec, View, ViewMut};

/// Scores N experts and keeps the best. The options are those of [`RoutingOptions`].
#[derive(Debug, Clone, Copy)]
pub struct Router<'a> {
    /// `[N, E]`. A softmax router's has the model's dtype, as its logits do. A sigmoid router's has any, and its logits
    /// are fp32.
    pub weight: View<'a>,
    /// `[N]`, for a sigmoid router. It is added to the scores for the choice, but not for the weights.
    pub bias: Option<View<'a>>,
    /// The experts of one token.
    pub top_k: usize,
    /// Whether the scores are sigmoids, and not a softmax.
    pub sigmoid: bool,
    /// The equal groups of a sigmoid router's experts.
    pub groups: usize,
    /// The groups from which a token's experts come.
    pub top_groups: usize,
    /// Whether the chosen scores are rescaled to sum to 1.
    pub normalize: bool,
    /// It then multiplies them.
    pub scale: f32,
}

impl<'a> Router<'a> {
    /// A softmax whose best `top_k` are rescaled to sum to 1.
    pub fn softmax(weight: View<'a>, top_k: usize) -> Self {
        Self { weight, bias: None, top_k, sigmoid: false, groups: 1, top_groups: 1, normalize: true, scale: 1.0 }
    }

    /// Returns N.
    pub(super) fn check(&self, model: &Setting) -> Result<usize> {
        let (name, count) = ("the router's weight", leading(&self.weight));
        model.vector(name, &self.weight, &[count, model.hidden])?;
        if !self.sigmoid {
            model.matrix(name, &self.weight, &[count, model.hidden])?;
        }
        self.bias.iter().try_for_each(|bias| model.vector("the router's bias", bias, &[count]))?;
        // The operation judges the options, here on the host's zeros.
        let (zeros, cpu) = (vec![0.0f32; count], Stream::cpu());
        let mut inputs = RoutingInputs::new(View::from_slice(&zeros, &[count])?);
        inputs.bias = self.bias.map(|_| inputs.logits);
        RoutingPlan::new(&cpu, &inputs, &RoutingOptions { route: Some(Route::Cpu), ..self.options() }).map(|_| count)
    }

    fn options(&self) -> RoutingOptions {
        let Self { top_k, sigmoid, groups, top_groups, normalize, scale, .. } = *self;
        RoutingOptions { top_k, sigmoid, groups, top_groups, normalize, scale, route: None }
    }

    /// The logits of x, and that of the shared expert's `gate`, which shares their launch if it can.
    pub(super) unsafe fn logits(
        &self,
        pass: &mut Pass<'_>,
        x: RawView,
        gate: Option<&Linear<'_>>,
    ) -> Result<(RawView, Option<RawView>)> {
        let dtype = if self.sigmoid { DType::F32 } else { pass.dtype };
        let plain = gate.filter(|gate| gate.bias.is_none() && gate.lora.is_none()).map(|gate| gate.weight);
        // SAFETY: the caller's promises.
        unsafe {
            let (logits, gated) = match chosen::takes(pass, x.shape()[1]) {
                true => chosen::score(pass, x, (self.weight, dtype), plain)?,
                false => (pass.project_in(dtype, x, self.weight)?, None),
            };
            match (gated, gate) {
                (None, Some(gate)) => Ok((logits, Some(pass.project(Input::Rows(x), [gate])?[0]))),
                _ => Ok((logits, gated)),
            }
        }
    }

    /// The weights and the indices of each token's experts, `[T, top_k]`.
    pub(super) unsafe fn choose(&self, pass: &mut Pass<'_>, logits: RawView) -> Result<[RawView; 2]> {
        let [weights, index] =
            [logits.dtype(), DType::I64].map(|dtype| pass.take(TensorSpec::of(dtype, &[pass.tokens, self.top_k])));
        let mut inputs = RoutingInputs::new(View::new(logits));
        inputs.bias = self.bias;
        let plan = RoutingPlan::new(pass.stream, &inputs, &RoutingOptions { route: pass.forced, ..self.options() })?;
        let mut outputs = RoutingOutputs::new(ViewMut::new(weights), ViewMut::new(index));
        pass.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| plan.forward(&mut outputs, workspace))?;
        Ok([weights, index])
    }
}

impl Pass<'_> {
    /// `x weight^T`, with both in `dtype`.
    unsafe fn project_in(&mut self, dtype: DType, x: RawView, weight: View<'_>) -> Result<RawView> {
        let out = self.take(TensorSpec::of(dtype, &[self.tokens, leading(&weight)]));
        if self.is_invariant() {
            // SAFETY: the caller's promises.
            return unsafe { self.multiply(x, None, &[&Linear::new(weight)], &[out], Finish::Plain) }.map(|()| out);
        }
        let own = std::mem::replace(&mut self.dtype, dtype);
        // SAFETY: the caller's promises.
        let done = self.scoped(|pass| unsafe {
            let (x, weight) = (staged(pass, x)?, Linear::new(View::new(staged(pass, weight.raw)?)));
            pass.multiply(x, None, &[&weight], &[out], Finish::Plain)
        });
        self.dtype = own;
        done.map(|()| out)
    }
}
