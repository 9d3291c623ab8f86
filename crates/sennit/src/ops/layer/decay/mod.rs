//! KDA's gate by itself, for models that do not leave it to the scan.

mod cpu;
mod gpu;

use crate::kernels::layer::PIECE_CHANNELS;
use crate::op::stage::Need;
use crate::op::{Backward, Op, Work, operation};
use crate::{DType, DevicePtr, Result, Stream, Tensor, View, ViewMut, error::ensure};

use super::rows::MAX_COUNT;

const MAX_ROWS: usize = 1 << 30;

operation! {
    /// A log decay for each channel: `-exp(a_log) softplus(g + dt_bias)`, or with a lower bound
    /// `lower_bound sigmoid(exp(a_log) (g + dt_bias))`.
    pub struct Decay, plan DecayPlan, function "fused_kda_gate", operator "kda_gate";
    /// What a gate reads. Each tensor has a float dtype of its own, and any strides.
    inputs DecayInputs {
        g: View<'a> = Float[.., M];
        /// Zeros without it.
        a_log: Option<View<'a>> = Float[M],
        /// Zeros without it.
        dt_bias: Option<View<'a>> = Float[M],
    };
    /// The options of a gate.
    options DecayOptions {
        /// It is negative.
        lower_bound: Option<f32> = None,
    };
    outputs ViewMut(out: ViewMut<'_> = F32[.., M]);
    incoming View(d_out: View<'_> = GradientOf(out));
    gradients DecayGradients, DecayBackward {
        g = GradientOf(g); a_log = WideGradientOf(a_log), dt_bias = WideGradientOf(dt_bias),
    };
}

/// What the routes know beside the tensors, which they get as `[batch, H, M]` and `[M]`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct DecayShape {
    rows: usize,
    channels: usize,
    lower_bound: Option<f32>,
    in_pieces: bool,
}

impl DecayShape {
    fn need(&self, name: &str) -> Need {
        if matches!(name, "a_log" | "dt_bias") { Need::Weight } else { Need::Stack { in_pieces: self.in_pieces } }
    }
}

impl Op for Decay {
    type Problem<'a> = DecayShape;

    fn check(stream: &Stream, DecayInputs { g, .. }: &DecayInputs<'_>, options: &DecayOptions) -> Result<DecayShape> {
        let (channels, lower_bound) = (g.shape().last().copied().unwrap_or(0), options.lower_bound);
        ensure!((1..=MAX_COUNT).contains(&channels), "g has {channels} channels: expected 1 to 2^24");
        let rows = g.spec().elements() / channels;
        ensure!(rows <= MAX_ROWS, "g has {rows} tokens: the limit is 2^30");
        if let Some(bound) = lower_bound {
            ensure!(bound.is_finite() && bound < 0.0, "lower_bound is {bound}: expected a finite negative number");
        }
        let is_whole = channels.is_multiple_of(PIECE_CHANNELS as usize) && g.dtype() != DType::F64;
        Ok(DecayShape { rows, channels, lower_bound, in_pieces: is_whole && stream.properties().is_some() })
    }

    unsafe fn forward(plan: &DecayPlan<'_>, out: &ViewMut<'_>, work: Work<'_>) -> Result<()> {
        // SAFETY: the caller's promises, and the routes need no more.
        unsafe { work.forward((plan, out), DecayShape::need, gpu::forward, cpu::forward) }
    }
}

impl Backward for Decay {
    unsafe fn backward(plan: &DecayPlan, _: DevicePtr, d_out: &View, to: &DecayGradients, work: Work) -> Result<()> {
        // SAFETY: as in the forward.
        unsafe { work.backward((plan, d_out, to), DecayShape::need, gpu::scratch_bytes, gpu::backward, cpu::backward) }
    }
}

/// The log decays, as fp32 in g's shape.
pub fn decay(stream: &Stream, inputs: &DecayInputs<'_>, options: &DecayOptions) -> Result<Tensor> {
    DecayPlan::new(stream, inputs, options)?.results(["out"]).map(|[out]| out)
}

/// The gradients of [`decay`], given that of its output. It needs no earlier call.
pub fn decay_backward(
    stream: &Stream,
    inputs: &DecayInputs,
    options: &DecayOptions,
    d_out: View,
) -> Result<DecayBackward> {
    DecayPlan::new(stream, inputs, options)?.gradients(&d_out)
}
