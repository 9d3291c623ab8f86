//! The causal convolution over whole sequences, and its update for decode.

mod call;
mod cpu;
mod gpu;
mod gpu_slots;
pub(super) mod slots;
pub(super) mod update;

use self::call::{BackwardCall, ConvCall, ConvShape, Weights};
use super::rows::has_pieces;
use crate::op::check::raw;
use crate::op::stage::{Need, Staging};
use crate::op::{Backward, Op, Work, operation, specs};
use crate::tensor::{RawView, Source, copy};
use crate::{DevicePtr, Result, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

operation! {
    /// `out[t] = act(bias + sum_k weight[k] x[t - W + 1 + k])`, for each channel. Its backward needs no tape.
    pub struct Conv, plan ConvPlan, function "causal_conv1d_fn", operator "causal_conv1d";
    /// What a convolution reads, with any strides. `history` is W - 1.
    inputs ConvInputs {
        /// It is fastest with stride 1 along D, as are the output and their gradients.
        x: View<'a> = Activation[B, D, T],
        /// W is 2 to 4.
        weight: View<'a> = Float[D, W];
        bias: Option<View<'a>> = Float[D],
        /// The inputs before the first token, oldest first. A GPU may round them to x's dtype. Zeros without it.
        initial_states: Option<View<'a>> = Float[B, D, history],
        /// int32 or int64. A sequence is a run of tokens with one id, and a token with a negative id gives 0. It
        /// excludes initial and final states.
        seq_idx: Option<View<'a>> = Index[B, T],
    };
    /// The options of a convolution.
    options ConvOptions {
        /// Applies SiLU to the output.
        silu: bool = false,
    };
    /// What a convolution writes, in x's dtype.
    outputs ConvOutputs {
        /// In x's shape.
        out: ViewMut<'a> = Same(x);
        /// The last inputs, initial ones included.
        final_states as "final_states" / "final_states_out": Option<ViewMut<'a>> = Like(x)[B, D, history] if with_final_states,
    };
    /// The gradients of a convolution's outputs, each in its output's shape and dtype.
    incoming ConvOutputGradients {
        /// Of the output.
        out as "d_out": View<'a> = GradientOf(out);
        /// Of the final states. Zeros without it.
        final_states as "d_final_states": Option<View<'a>> = GradientOf(final_states),
    };
    gradients ConvGradients, ConvBackward {
        x = GradientOf(x), weight = WideGradientOf(weight);
        bias = WideGradientOf(bias), initial_states = GradientOf(initial_states),
    };
}

fn refuse_with_ids(inputs: &ConvInputs<'_>, name: &str, is_given: bool) -> Result<()> {
    ensure!(
        !is_given || inputs.seq_idx.is_none(),
        "seq_idx cannot be combined with {name}: a row holds many sequences, but has one state"
    );
    Ok(())
}

impl Op for Conv {
    type Problem<'a> = ConvShape;

    fn check(_: &Stream, inputs: &ConvInputs<'_>, options: &ConvOptions) -> Result<ConvShape> {
        refuse_with_ids(inputs, "initial_states", inputs.initial_states.is_some())?;
        ConvShape::check(&inputs.x.raw, &inputs.weight.raw, options.silu)
    }

    fn size(plan: &ConvPlan<'_>, _history: &str) -> Option<usize> {
        Some(plan.problem.width - 1)
    }

    fn check_outputs(plan: &ConvPlan<'_>, outputs: &ConvOutputs<'_>) -> Result<()> {
        refuse_with_ids(&plan.inputs, "final_states", outputs.final_states.is_some())
    }

    unsafe fn forward(plan: &ConvPlan<'_>, outputs: &ConvOutputs<'_>, work: Work<'_>) -> Result<()> {
        let describe = |staging: &mut Staging<'_>| {
            let out = staging.output(outputs.out.raw.transposed(), plan.need());
            plan.stage(staging, out)
        };
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            work.run(describe, |call| {
                match plan.stream.properties() {
                    Some(device) => gpu::forward(plan.stream, device, call),
                    None => cpu::forward(call),
                }?;
                raw(&outputs.final_states).map_or(Ok(()), |&states| plan.copy_last_inputs(states))
            })
        }
    }
}

impl Backward for Conv {
    const GRADIENTS_IN_ORDER: bool = true;

    fn check_incoming(plan: &ConvPlan<'_>, incoming: &ConvOutputGradients<'_>) -> Result<()> {
        refuse_with_ids(&plan.inputs, "d_final_states", incoming.final_states.is_some())
    }

    unsafe fn backward(
        plan: &ConvPlan<'_>,
        _: DevicePtr,
        incoming: &ConvOutputGradients<'_>,
        gradients: &ConvGradients<'_>,
        work: Work<'_>,
    ) -> Result<()> {
        let (stream, need) = (plan.stream, plan.need());
        let bytes = stream.properties().map_or(0, |gpu| gpu::scratch_bytes(gpu, &plan.problem, plan.in_pieces()));
        let describe = |staging: &mut Staging<'_>| {
            let mut output = |view, need| raw(view).map(|view| staging.output(view.transposed(), need));
            let to = BackwardCall {
                dx: output(&gradients.x, need),
                d_initial_states: output(&gradients.initial_states, need),
                d_weight: output(&gradients.weight, Need::Any),
                d_bias: raw(&gradients.bias).map(|&view| staging.output(view, Need::Any)),
                d_final_states: incoming.final_states.map(|states| staging.input(states.raw.transposed(), need)),
                scratch: staging.reserve(bytes),
            };
            let d_out = staging.input(incoming.out.raw.transposed(), need);
            (plan.stage(staging, d_out), to)
        };
        // SAFETY: as in the forward.
        unsafe {
            work.run(describe, |(call, to)| match stream.properties() {
                Some(device) => gpu::backward(stream, device, call, to),
                None => cpu::backward(call, to),
            })
        }
    }
}

specs!(ConvPlan {
    /// The output: x's shape and dtype.
    out_spec = out,
});

impl ConvPlan<'_> {
    /// The initial and the final states: `[B, D, W - 1]` in x's dtype.
    pub fn states_spec(&self) -> TensorSpec {
        let ConvShape { batch, channels, width, .. } = self.problem;
        TensorSpec::of(self.inputs.x.dtype(), &[batch, channels, width - 1])
    }

    fn in_pieces(&self) -> bool {
        has_pieces(&self.inputs.x, self.problem.channels)
    }

    fn need(&self) -> Need {
        if self.in_pieces() { Need::Rows(self.inputs.x.dtype()) } else { Need::Any }
    }

    fn stage(&self, staging: &mut Staging<'_>, out: RawView) -> ConvCall {
        let ConvInputs { x, weight, bias, seq_idx, initial_states } = &self.inputs;
        ConvCall {
            shape: self.problem,
            in_pieces: self.in_pieces(),
            weights: Weights::stage(staging, weight, bias),
            x: staging.input(x.raw.transposed(), self.need()),
            seq_idx: seq_idx.map(|ids| staging.input(ids.raw, Need::Flat)),
            initial_states: initial_states.map(|states| staging.input(states.raw.transposed(), self.need())),
            out,
        }
    }

    /// # Safety
    /// `states` is alive on the stream's device, has the spec of states, and overlaps nothing.
    unsafe fn copy_last_inputs(&self, states: RawView) -> Result<()> {
        let (history, tokens) = (self.problem.width - 1, self.problem.tokens);
        let new = tokens.min(history);
        let older = self.inputs.initial_states.map(|initial| initial.raw.narrowed(2, new..history));
        let newer = self.inputs.x.raw.narrowed(2, tokens - new..tokens);
        // SAFETY: the inputs are borrowed, each pair has one shape, and the caller vouches for the target.
        unsafe {
            copy(self.stream, Source::or_zero(older), states.narrowed(2, 0..history - new))?;
            copy(self.stream, Source::View(newer), states.narrowed(2, history - new..history))
        }
    }
}

/// The results of [`conv`], in x's dtype.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConvForward {
    /// `[B, D, T]`.
    pub out: Tensor,
    /// The last inputs, `[B, D, W - 1]`, unless [`ConvInputs::seq_idx`] is given.
    pub final_states: Option<Tensor>,
}

/// The causal convolution. Its results are row-major, so a GPU is faster with a [`ConvPlan`] and a transposed output.
pub fn conv(stream: &Stream, inputs: &ConvInputs<'_>, options: &ConvOptions) -> Result<ConvForward> {
    let plan = ConvPlan::new(stream, inputs, options)?;
    match inputs.seq_idx {
        Some(_) => plan.results(["out"]).map(|[out]| ConvForward { out, final_states: None }),
        None => plan.results(["out", "final_states"]).map(|[out, last]| ConvForward { out, final_states: Some(last) }),
    }
}

/// The gradients of [`conv`]. It needs no earlier call.
pub fn conv_backward(
    stream: &Stream,
    inputs: &ConvInputs<'_>,
    options: &ConvOptions,
    incoming: &ConvOutputGradients<'_>,
) -> Result<ConvBackward> {
    ConvPlan::new(stream, inputs, options)?.gradients(incoming)
}
