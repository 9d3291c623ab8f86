//! The forward and backward over whole sequences.

use super::call::{BackwardCall, Call, ForwardCall};
use super::problem::{Layout, Problem};
use super::sinks::SinkGradient;
use super::{FlashAttentionGrads, Forward, GradientOutputs, Inputs, Options, cpu, hopper, portable};
use crate::op::check::raw;
use crate::op::choose::Target;
use crate::op::stage::{Need, Staging};
use crate::op::{Backward, Op, Work, operation, specs};
use crate::tensor::{RawView, Source};
use crate::{DType, DevicePtr, Error, Result, Stream, TensorSpec, View, ViewMut};

operation! {
    /// Attention over whole sequences, for prefill and training.
    pub struct Attention, plan Plan, function "flash_attn_func";
    inputs Inputs;
    options Options;
    /// Where a forward writes. The plan gives each one's shape and dtype.
    outputs ForwardOutputs {
        /// The output. It is 0 for a query that sees no key.
        o as "out": ViewMut<'a> = Like(q),
        /// The logarithm of each query's sum of exponentials. It is +inf for a query that sees no key, or the sink.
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

    fn check(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Problem> {
        Problem::check(stream, if inputs.packing.is_some() { Layout::Packed } else { Layout::Batched }, inputs, options)
    }

    fn function(problem: &Problem) -> &'static str {
        match problem.layout {
            Layout::Batched => "flash_attn_func",
            Layout::Packed => "flash_attn_varlen_func",
            Layout::Merged(_) => "FlashAttention",
        }
    }

    fn why_untuned(problem: &Problem) -> Option<&'static str> {
        if problem.needs_portable_kernels() && problem.o_spec.dtype() != DType::F32 {
            return None;
        }
        problem.why_untuned().or_else(|| hopper::why_untuned(&problem.shape))
    }

    fn spec(plan: &Plan<'_>, name: &str) -> Result<Option<TensorSpec>> {
        Ok(["out", "lse"].contains(&name).then(|| plan.problem.spec(name)))
    }

    unsafe fn forward(plan: &Plan<'_>, outputs: &ForwardOutputs<'_>, work: Work<'_>) -> Result<()> {
        let problem = &plan.problem;
        if problem.shape.invariant && problem.shape.drops {
            return Err(Error::NotImplemented("dropout is not batch invariant: expected a dropout_p of 0".into()));
        }
        let describe = |staging: &mut Staging<'_>| {
            (problem.stage_inputs(staging, &plan.inputs), problem.stage_outputs(staging, outputs, plan.route_bytes()))
        };
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            if problem.is_empty {
                let results = problem.blind(outputs, raw(&plan.inputs.learnable_sink));
                return problem.fill(plan.stream, Some(&plan.inputs), results, None, work);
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
        // SAFETY: the caller's promises.
        unsafe { plan.go_back(given, gradients, None, work) }
    }
}

specs!(Plan {
    /// The output: q's shape and dtype, with v's head size.
    o_spec = out,
    /// The log-sum-exp: fp32 `[B, H, Tq]`, or `[H, Nq]` if packed.
    lse_spec = lse,
});

/// A dense tensor whose parts are the gradients from number `first` on.
#[derive(Clone, Copy)]
pub(super) struct Holder {
    pub whole: RawView,
    pub first: usize,
}

impl Plan<'_> {
    /// The route whose kernels run.
    fn kernels(&self) -> Target<'_> {
        match self.target() {
            Target::Hopper(gpu) if self.problem.needs_portable_kernels() => Target::Portable(gpu),
            target => target,
        }
    }

    /// # Safety
    /// As for [`Backward::backward`].
    pub(super) unsafe fn go_back(
        &self,
        given: &BackwardInputs<'_>,
        gradients: &GradientOutputs<'_>,
        holder: Option<Holder>,
        work: Work<'_>,
    ) -> Result<()> {
        let (stream, d_sinks) = (self.stream, raw(&gradients.learnable_sink));
        if self.problem.is_empty {
            let zeros = [&gradients.q, &gradients.k, &gradients.v].map(|view| (raw(view), Source::ZERO));
            // SAFETY: the caller's promises.
            return unsafe { self.problem.fill(stream, Some(&self.inputs), zeros, d_sinks, work) };
        }
        let describe = |staging: &mut Staging<'_>| {
            let of_sinks = d_sinks.map(|&view| SinkGradient::stage(staging, &self.problem.shape, view));
            (self.stage_backward(staging, given, gradients, holder), of_sinks)
        };
        // SAFETY: as in the forward. No route takes an address from the values of o or lse.
        unsafe {
            work.run(describe, |((call, recompute, out), of_sinks)| {
                if let Some(forward) = recompute {
                    self.route_forward(call, forward)?;
                }
                match self.kernels() {
                    Target::Hopper(gpu) => hopper::backward(stream, gpu, call, out),
                    Target::Portable(gpu) => portable::backward(stream, gpu, call, out)
                        .and_then(|()| call.packed(out.results()).check(stream)),
                    Target::Cpu => cpu::backward(call, out),
                }?;
                of_sinks.as_ref().map_or(Ok(()), |gradient| gradient.find(stream, call, out))
            })
        }
    }

    /// # Safety
    /// The call keeps the promises of [`super::call`].
    unsafe fn route_forward(&self, call: &Call, out: &ForwardCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.kernels() {
                Target::Hopper(gpu) => hopper::forward(self.stream, gpu, call, out),
                Target::Portable(gpu) => portable::forward(self.stream, gpu, call, out)
                    .and_then(|()| call.packed(out.results()).check(self.stream)),
                Target::Cpu => cpu::forward(call, None, out),
            }
        }
    }

    /// The workspace of the route's own forward.
    fn route_bytes(&self) -> usize {
        match self.kernels() {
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
        holder: Option<Holder>,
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
        // The parts of one tensor are written where they lie, unless they are padded.
        let in_place = holder.filter(|holder| {
            let is_padded = holder.whole.shape().last() != Some(&shape.key_size);
            Need::Dense(shape.dtype).is_met(&holder.whole) && holder.whole.is_dense() && !is_padded
        });
        let separate = in_place.map_or(3, |holder| holder.first);
        let wanted = [(&gradients.q, call.q), (&gradients.k, call.k), (&gradients.v, call.v)];
        let parts @ [dq, dk, dv] = std::array::from_fn(|i| match raw(wanted[i].0) {
            Some(&view) if i >= separate => problem.layout.show(view),
            Some(&view) => problem.stage_result(staging, view),
            None => staging.scratch(wanted[i].1.spec()),
        });
        let mut holders = parts[..separate].iter().copied().chain(in_place.map(|holder| holder.whole));
        let out = BackwardCall {
            o,
            lse,
            d_o,
            deterministic,
            dq,
            dk,
            dv,
            holders: std::array::from_fn(|_| holders.next()),
            workspace: staging.reserve(match self.kernels() {
                Target::Hopper(gpu) => hopper::backward_workspace_bytes(shape, rule, gpu, deterministic),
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
