//! The forward and backward over whole sequences.

use super::call::{BackwardCall, Call, ForwardCall};
use super::problem::{Layout, Problem, blind};
use super::{FlashAttentionGrads, Forward, GradientOutputs, Inputs, Options, cpu, hopper, portable};
use crate::op::check::raw;
use crate::op::choose::Target;
use crate::op::stage::{Need, Staging};
use crate::op::{Backward, Op, Work, operation, specs};
use crate::{DevicePtr, Result, Stream, TensorSpec, View, ViewMut};

operation! {
    /// Attention over whole sequences, for prefill and training.
    pub struct Attention, plan Plan, function "flash_attn_func";
    inputs Inputs;
    options Options;
    /// Where a forward writes. The plan gives each one's shape and dtype.
    outputs ForwardOutputs {
        /// The output. It is 0 for a query that sees no key.
        o as "out": ViewMut<'a> = Like(q),
        /// The logarithm of each query's sum of exponentials. It is +inf for a query that sees no key.
        lse as "lse" / "softmax_lse": Option<ViewMut<'a>> = F32,
    };
    /// What the backward reads besides q, k and v. The forward may have taken any route.
    incoming BackwardInputs {
        /// The forward's output.
        o as "out" / "output": View<'a> = Saved(out),
        /// The forward's log-sum-exp. Without it the backward computes it again, which costs a forward.
        lse as "lse" / "softmax_lse": Option<View<'a>> = Saved(lse),
        /// The gradient of the output, in its shape and dtype.
        d_o as "d_out" / "grad_output": View<'a> = GradientOf(out),
    };
    gradients GradientOutputs, FlashAttentionGrads;
}

impl Op for Attention {
    type Problem<'a> = Problem;

    fn check(_: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Problem> {
        Problem::check(if inputs.packing.is_some() { Layout::Packed } else { Layout::Batched }, inputs, options)
    }

    fn function(problem: &Problem) -> &'static str {
        match problem.layout {
            Layout::Batched => "flash_attn_func",
            Layout::Packed => "flash_attn_varlen_func",
            Layout::Merged(_) => "FlashAttention",
        }
    }

    fn why_untuned(problem: &Problem) -> Option<&'static str> {
        problem.why_untuned().or_else(|| hopper::why_untuned(&problem.shape))
    }

    fn spec(plan: &Plan<'_>, name: &str) -> Result<Option<TensorSpec>> {
        Ok(Some(plan.problem.spec(name)))
    }

    unsafe fn forward(plan: &Plan<'_>, outputs: &ForwardOutputs<'_>, work: Work<'_>) -> Result<()> {
        let problem = &plan.problem;
        let describe = |staging: &mut Staging<'_>| {
            (problem.stage_inputs(staging, &plan.inputs), problem.stage_outputs(staging, outputs, plan.route_bytes()))
        };
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            if problem.is_empty {
                return problem.fill(plan.stream, Some(&plan.inputs), blind(outputs), work);
            }
            work.run(describe, |(call, out)| plan.route_forward(call, out))
        }
    }
}

impl Backward for Attention {
    unsafe fn backward(
        plan: &Plan<'_>,
        _: DevicePtr,
        given: &BackwardInputs<'_>,
        gradients: &GradientOutputs<'_>,
        work: Work<'_>,
    ) -> Result<()> {
        let stream = plan.stream;
        let describe = |staging: &mut Staging<'_>| plan.stage_backward(staging, given, gradients);
        // SAFETY: as in the forward. No route takes an address from the values of o or lse.
        unsafe {
            if plan.problem.is_empty {
                let zeros = [&gradients.q, &gradients.k, &gradients.v].map(|view| (raw(view), 0.0));
                return plan.problem.fill(stream, Some(&plan.inputs), zeros, work);
            }
            work.run(describe, |(call, recompute, out)| {
                if let Some(forward) = recompute {
                    plan.route_forward(call, forward)?;
                }
                match plan.target() {
                    Target::Hopper(gpu) => hopper::backward(stream, gpu, call, out),
                    Target::Portable(gpu) => portable::backward(stream, gpu, call, out)
                        .and_then(|()| call.packed(out.results()).check(stream)),
                    Target::Cpu => cpu::backward(call, out),
                }
            })
        }
    }
}

specs!(Plan {
    /// The output: q's shape and dtype, with v's head size.
    o_spec = out,
    /// The log-sum-exp: fp32 `[B, H, Tq]`, or `[H, Nq]` if packed.
    lse_spec = lse,
});

impl Plan<'_> {
    /// # Safety
    /// The call keeps the promises of [`super::call`].
    unsafe fn route_forward(&self, call: &Call, out: &ForwardCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.target() {
                Target::Hopper(gpu) => hopper::forward(self.stream, gpu, call, out),
                Target::Portable(gpu) => portable::forward(self.stream, gpu, call, out)
                    .and_then(|()| call.packed(out.results()).check(self.stream)),
                Target::Cpu => cpu::forward(call, None, out),
            }
        }
    }

    /// The workspace of the route's own forward.
    fn route_bytes(&self) -> usize {
        match self.target() {
            Target::Hopper(gpu) => hopper::forward_workspace_bytes(&self.problem.shape, gpu),
            Target::Portable(gpu) => portable::forward_workspace_bytes(&self.problem.shape, gpu),
            Target::Cpu => 0,
        }
    }

    /// The forward in the middle comes first if the log-sum-exp is missing.
    fn stage_backward(
        &self,
        staging: &mut Staging<'_>,
        given: &BackwardInputs<'_>,
        gradients: &GradientOutputs<'_>,
    ) -> (Call, Option<ForwardCall>, BackwardCall) {
        let problem @ &Problem { ref shape, ref rule, deterministic, .. } = &self.problem;
        let call = problem.stage_inputs(staging, &self.inputs);
        let [o, d_o] = [&given.o, &given.d_o].map(|view| problem.stage_rows(staging, view));
        let lse = problem.show_lse(match &given.lse {
            Some(lse) => staging.input(lse.raw, Need::Flat),
            None => staging.scratch(self.lse_spec()),
        });
        let recompute = given.lse.is_none().then(|| ForwardCall {
            o: staging.scratch(o.spec()),
            lse: Some(lse),
            workspace: staging.reserve(self.route_bytes()),
        });
        let mut required = |wanted: &Option<ViewMut<'_>>, input| {
            staging.required(&raw(wanted).map(|&view| ViewMut::new(problem.layout.show(view))), input)
        };
        let out = BackwardCall {
            o,
            lse,
            d_o,
            deterministic,
            dq: required(&gradients.q, call.q),
            dk: required(&gradients.k, call.k),
            dv: required(&gradients.v, call.v),
            workspace: staging.reserve(match self.target() {
                Target::Hopper(gpu) => hopper::backward_workspace_bytes(shape, gpu, deterministic),
                Target::Portable(gpu) => portable::backward_workspace_bytes(shape, rule, gpu, deterministic),
                Target::Cpu => cpu::backward_workspace_bytes(shape),
            }),
        };
        (call, recompute, out)
    }
}

/// Attention over whole sequences.
pub fn forward(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Forward> {
    let plan = Plan::new(stream, inputs, options)?;
    plan.results(["out", "lse"]).map(|[o, lse]| Forward { o, lse, route: plan.choice().route })
}

/// The gradients of a [`forward`] with the same inputs and options.
pub fn backward(
    stream: &Stream,
    inputs: &Inputs<'_>,
    options: &Options,
    given: &BackwardInputs<'_>,
) -> Result<FlashAttentionGrads> {
    Plan::new(stream, inputs, options)?.gradients(given)
}
