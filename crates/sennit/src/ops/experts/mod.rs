//! A mixture of experts: the router's choice, and the chosen experts' MLPs.
//!
//! | job | allocates its results | fills the caller's buffers |
//! |---|---|---|
//! | scores and top-k | [`routing()`], [`RoutingPlan::gradients`] | [`RoutingPlan::forward`], [`RoutingPlan::backward`] |
//! | the experts | [`experts()`], [`ExpertsPlan::gradients`] | [`ExpertsPlan::forward`], [`ExpertsPlan::backward`] |
//! | one projection, with the same bits in any batch | [`LinearPlan::results`] | [`LinearPlan::run`] |
//!
//! ```
//! use sennit::ops::experts::{ExpertsInputs, ExpertsOptions, RoutingInputs, RoutingOptions, experts, routing};
//! use sennit::{Stream, View};
//!
//! // One token of one channel, which prefers the second of two experts.
//! let (x, logits, up, down) = ([2.0f32], [0.0f32, 1.0], [1.0f32, 3.0], [1.0f32, 0.5]);
//! let stream = Stream::cpu();
//! let logits = RoutingInputs::new(View::from_slice(&logits, &[1, 2])?);
//! let (weights, index) = routing(&stream, &logits, &RoutingOptions::default())?;
//!
//! let (up, down) = (View::from_slice(&up, &[2, 1, 1])?, View::from_slice(&down, &[2, 1, 1])?);
//! let inputs = ExpertsInputs::new(View::from_slice(&x, &[1, 1])?, weights.view(), up, down, index.view());
//! let mut options = ExpertsOptions::default();
//! (options.relu2, options.gated) = (true, false);
//! assert_eq!(experts(&stream, &inputs, &options)?.to_vec::<f32>()?, [18.0]);
//! # Ok::<(), sennit::Error>(())
//! ```

mod cpu;
#[doc(hidden)]
pub mod dense;
mod gpu;
mod hopper;
mod linear;
mod problem;
mod routing;

pub use linear::*;
pub use routing::*;

use self::problem::Problem;
use crate::op::check::raw;
use crate::op::stage::{Staging, pass_state};
use crate::op::{Backward, Op, Operation, Work, operation, specs};
use crate::tensor::Arena;
use crate::{DType, DevicePtr, Result, Route, Stream, Tensor, View, ViewMut};

pub(super) const OPERATIONS: &[Operation] = &[
    Routing::OPERATION,
    Experts::OPERATION,
    Linear::OPERATION,
    dense::MlpUp::OPERATION,
    dense::MlpDownBackward::OPERATION,
];

operation! {
    /// For each token, the sum over its experts of `weight down(act(gate(x)) up(x))`, or of `weight down(act(up(x)))`.
    pub struct Experts, plan ExpertsPlan, function "moe_experts", operator "moe_experts";
    /// The tokens, their routing, and all experts' weights. A GPU copies any that is not dense.
    inputs ExpertsInputs {
        hidden_states: View<'a> = Activation[.., H],
        top_k_weights: View<'a> = Float[.., K],
        /// It has 2 I rows, the gate's first, or I without a gate.
        up_weight: View<'a> = Like(hidden_states)[E, up_rows, H],
        down_weight: View<'a> = Like(hidden_states)[E, H, I],
        /// int32 or int64, from 0 to E - 1. E itself adds nothing. On a GPU any other is a fault, and its token gets NaN.
        top_k_index: View<'a> = Index[.., K],
    };
    /// What lies between an expert's two products.
    options ExpertsOptions {
        /// The activation is `max(x, 0)^2`, and not SiLU.
        relu2: bool = false,
        /// The activation is that of a gate, and multiplies a second projection.
        gated: bool = true,
    };
    /// The result, and what a backward needs.
    outputs ExpertsOutputs {
        out: ViewMut<'a> = Like(hidden_states)[.., H];
        /// The first product, with its rows sorted by expert and padded with zeros.
        projected: Option<ViewMut<'a>> = Like(hidden_states)[rows, up_rows],
    };
    /// What a backward takes beside the inputs.
    incoming ExpertsIncoming {
        /// As the forward wrote it.
        projected: View<'a> = Saved(projected),
        /// The gradient of `out`.
        d_out: View<'a> = GradientOf(out),
    };
    gradients ExpertsGradients, ExpertsBackward {
        hidden_states = GradientOf(hidden_states),
        top_k_weights = GradientOf(top_k_weights),
        up_weight = GradientOf(up_weight),
        down_weight = GradientOf(down_weight),
    };
}

impl Op for Experts {
    type Problem<'a> = Problem;

    fn check(stream: &Stream, inputs: &ExpertsInputs<'_>, options: &ExpertsOptions) -> Result<Problem> {
        Problem::check(stream, inputs, options)
    }

    fn why_untuned(problem: &Problem) -> Option<&'static str> {
        (!problem.has_pieces()).then_some("the tuned experts need bfloat16 or float16, and widths that 8 divides")
    }

    fn size(plan: &ExpertsPlan<'_>, name: &str) -> Option<usize> {
        Some(if name == "rows" { plan.problem.rows() } else { plan.problem.up_rows() })
    }

    unsafe fn forward(plan: &ExpertsPlan<'_>, outputs: &ExpertsOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (problem, route) = (&plan.problem, plan.choice().route);
        if problem.tokens == 0 {
            return work.direct(|| Ok(()));
        }
        let need = |name: &str| problem.need(name);
        let carve = |arena: &mut Arena| gpu::Forward::carve(arena, problem, route, outputs.projected.is_some());
        let bytes = if route == Route::Cpu { 0 } else { Arena::measure(carve) };
        let describe = |s: &mut Staging<'_>| (s.all(&plan.inputs, need), s.all(outputs, need), s.reserve(bytes));
        // SAFETY: the caller's promises, staging meets the needs, and the scratch has the bytes that were measured.
        unsafe {
            work.run(describe, |(inputs, outputs, scratch)| match route {
                Route::Cpu => cpu::forward(problem, inputs, outputs),
                _ => carve(&mut Arena::new(*scratch)).run(plan.stream, inputs, outputs),
            })
        }
    }
}

impl Backward for Experts {
    unsafe fn backward(
        plan: &ExpertsPlan,
        _: DevicePtr,
        from: &ExpertsIncoming,
        to: &ExpertsGradients,
        work: Work,
    ) -> Result<()> {
        let (problem, route) = (&plan.problem, plan.choice().route);
        if problem.tokens == 0 {
            let zeros = [raw(&to.up_weight), raw(&to.down_weight)];
            // SAFETY: the caller's promises.
            return work.direct(|| unsafe { pass_state(plan.stream, None, None, &zeros) });
        }
        let need = |name: &str| problem.need(name);
        let carve = |arena: &mut Arena| gpu::Backward::carve(arena, problem, route, to);
        let bytes = if route == Route::Cpu { 0 } else { Arena::measure(carve) };
        let describe =
            |s: &mut Staging<'_>| (s.all(&plan.inputs, need), s.all(from, need), s.all(to, need), s.reserve(bytes));
        // SAFETY: as in the forward. Each pass sorts for itself, so no address comes from what the caller saved.
        unsafe {
            work.run(describe, |(inputs, from, to, scratch)| match route {
                Route::Cpu => cpu::backward(problem, inputs, from, to),
                _ => carve(&mut Arena::new(*scratch)).run(plan.stream, inputs, from, to),
            })
        }
    }
}

specs!(ExpertsPlan {
    /// `out`: the shape and dtype of `hidden_states`.
    out_spec = out,
    /// `projected`.
    projected_spec = projected,
});

impl ExpertsPlan<'_> {
    /// Enough workspace for any route's forward on dense tensors of 16-byte alignment, with at most these tokens, K, E,
    /// H and I.
    pub fn workspace_bound(dtype: DType, sizes: [usize; 5], gated: bool) -> usize {
        let problem = Problem::new(dtype, sizes, &ExpertsOptions { gated, ..ExpertsOptions::default() });
        Arena::measure(|arena| gpu::Forward::carve(arena, &problem, Route::Portable, false)) + Arena::ALIGNMENT
    }
}

/// The experts' weighted sum for each token. For a backward, ask [`ExpertsPlan::results`] for `projected` too.
pub fn experts(stream: &Stream, inputs: &ExpertsInputs<'_>, options: &ExpertsOptions) -> Result<Tensor> {
    ExpertsPlan::new(stream, inputs, options)?.results(["out"]).map(|[out]| out)
}
