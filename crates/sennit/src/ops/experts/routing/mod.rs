//! A router's scores, and its choice of experts.

mod cpu;
mod gpu;

use crate::op::check::raw;
use crate::op::stage::{Need, Staging};
use crate::op::{Backward, Op, Work, operation, specs};
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

operation! {
    /// The `top_k` best experts of each token, and their weights. Of equal scores the first is the better.
    pub struct Routing, plan RoutingPlan, function "moe_routing", operator "moe_routing";
    /// What a router's projection gave.
    inputs RoutingInputs {
        logits: View<'a> = Float[.., E];
        /// Added to a sigmoid's scores for the choice alone, so it has no gradient.
        bias: Option<View<'a>> = Float[E],
    };
    /// How a router scores and chooses.
    options RoutingOptions {
        /// How many experts a token gets.
        top_k: usize = 1,
        /// The scores are the sigmoid of the logits, and not their softmax.
        sigmoid: bool = false,
        /// For a sigmoid, the experts form so many equal runs. Each scores the sum of its two best.
        groups: usize = 1,
        /// The choice is among so many of the best groups.
        top_groups: usize = 1,
        /// The weights are the chosen scores over their sum, and not those scores themselves.
        normalize: bool = true,
        /// A last factor of the weights.
        scale: f32 = 1.0,
    };
    /// The choice, with the best first.
    outputs RoutingOutputs {
        weights: ViewMut<'a> = Like(logits)[.., top_k],
        /// int64.
        index: ViewMut<'a> = Index[.., top_k],
    };
    /// What a backward takes beside the inputs.
    incoming RoutingIncoming {
        /// As the forward wrote it.
        index: View<'a> = Saved(index),
        /// The gradient of `weights`.
        d_weights: View<'a> = GradientOf(weights),
    };
    gradients RoutingGradients, RoutingBackward { logits = GradientOf(logits) };
}

const MAX_EXPERTS: usize = 4096;

/// A pass as its route sees it, with dense tensors.
struct Pass {
    options: RoutingOptions,
    tokens: usize,
    experts: usize,
    logits: RawView,
    bias: Option<RawView>,
    /// In a backward, their gradient.
    weights: RawView,
    index: RawView,
    d_logits: Option<RawView>,
}

impl Pass {
    fn new(s: &mut Staging<'_>, plan: &RoutingPlan<'_>, weights: RawView, index: RawView) -> Self {
        let (RoutingInputs { logits, bias }, options) = (s.all(&plan.inputs, |_| Need::Flat), plan.problem);
        let (logits, tokens) = (logits.raw, index.spec().elements() / options.top_k);
        let experts = logits.shape()[logits.shape().len() - 1];
        Self { options, tokens, experts, logits, bias: raw(&bias).copied(), weights, index, d_logits: None }
    }

    /// # Safety
    /// The tensors are alive, dense and aligned, and those that are written overlap nothing.
    unsafe fn run(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe {
            match stream.properties() {
                Some(_) => gpu::run(stream, self),
                None => cpu::run(self),
            }
        }
    }
}

impl Op for Routing {
    type Problem<'a> = RoutingOptions;

    fn check(_: &Stream, inputs: &RoutingInputs<'_>, options: &RoutingOptions) -> Result<RoutingOptions> {
        let RoutingOptions { top_k, sigmoid, groups, top_groups, scale, .. } = *options;
        let experts = inputs.logits.shape().last().copied().unwrap_or(0);
        ensure!((1..=MAX_EXPERTS).contains(&experts), "logits has {experts} experts: expected 1 to {MAX_EXPERTS}");
        let tokens = inputs.logits.spec().elements() / experts;
        ensure!(i32::try_from(tokens).is_ok(), "logits has {tokens} tokens: expected fewer than 2^31");
        ensure!(scale.is_finite(), "scale is {scale}: expected a finite number");
        ensure!(sigmoid || inputs.bias.is_none(), "bias is given, but only sigmoid scores take one");
        ensure!(sigmoid || groups == 1, "groups is {groups}, but only sigmoid scores have groups");
        ensure!(
            groups == 1 || (experts.is_multiple_of(groups) && experts / groups >= 2),
            "groups is {groups}: expected a divisor of the {experts} experts that leaves two or more in each"
        );
        ensure!(
            (1..=groups).contains(&top_groups),
            "top_groups is {top_groups}: expected 1 to groups, which is {groups}"
        );
        let allowed = experts / groups * top_groups;
        ensure!((1..=allowed).contains(&top_k), "top_k is {top_k}: expected 1 to the {allowed} experts to choose from");
        Ok(*options)
    }

    fn size(plan: &RoutingPlan<'_>, _: &str) -> Option<usize> {
        Some(plan.problem.top_k)
    }

    fn spec(plan: &RoutingPlan<'_>, name: &str) -> Result<Option<TensorSpec>> {
        (name == "index").then(|| Ok(plan.spec("weights")?.with_dtype(DType::I64))).transpose()
    }

    unsafe fn forward(plan: &RoutingPlan<'_>, outputs: &RoutingOutputs<'_>, work: Work<'_>) -> Result<()> {
        let describe = |s: &mut Staging<'_>| {
            let to = s.all(outputs, |_| Need::Flat);
            Pass::new(s, plan, to.weights.raw, to.index.raw)
        };
        // SAFETY: the caller's promises, and staging meets the routes' needs.
        unsafe { work.run(describe, |pass| pass.run(plan.stream)) }
    }
}

impl Backward for Routing {
    unsafe fn backward(
        plan: &RoutingPlan,
        _: DevicePtr,
        from: &RoutingIncoming,
        to: &RoutingGradients,
        work: Work,
    ) -> Result<()> {
        let Some(&d_logits) = raw(&to.logits) else { return work.direct(|| Ok(())) };
        let describe = |s: &mut Staging<'_>| {
            let (from, d_logits) = (s.all(from, |_| Need::Flat), Some(s.output(d_logits, Need::Flat)));
            Pass { d_logits, ..Pass::new(s, plan, from.d_weights.raw, from.index.raw) }
        };
        // SAFETY: as in the forward. Both routes skip an index that names no expert.
        unsafe { work.run(describe, |pass| pass.run(plan.stream)) }
    }
}

specs!(RoutingPlan {
    /// `weights`, in the logits' dtype.
    weights_spec = weights,
    /// `index`.
    index_spec = index,
});

/// The weights and the index of each token's experts.
pub fn routing(stream: &Stream, inputs: &RoutingInputs<'_>, options: &RoutingOptions) -> Result<(Tensor, Tensor)> {
    RoutingPlan::new(stream, inputs, options)?.results(["weights", "index"]).map(<(_, _)>::from)
}
