//! The gated RMS norm.

mod cpu;
mod gpu;

use super::rows::{check_channels, has_pieces};
use crate::op::stage::{Need, Staging};
use crate::op::{Backward, Op, Work, operation};
use crate::{DevicePtr, Result, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

operation! {
    /// `norm(u) = u rsqrt(mean(u^2) + eps) weight + bias`, with a gate `silu(z)` before or after it.
    pub struct Norm, plan NormPlan, function "rmsnorm_fn", operator "rms_norm";
    /// What a norm reads. Each tensor has a float dtype of its own, and any strides.
    inputs NormInputs {
        x: View<'a> = Float[.., M], weight: View<'a> = Float[M];
        bias: Option<View<'a>> = Float[M], z: Option<View<'a>> = Float[.., M],
    };
    /// The options of a norm.
    options NormOptions {
        /// Added to the mean square.
        eps: f32 = 1e-6,
        /// The channels that share a mean. It divides M, which `None` stands for.
        group_size: Option<usize> = None,
        /// `norm(x) silu(z)`, and else `norm(x silu(z))`.
        norm_before_gate: bool = true,
    };
    outputs ViewMut(out: ViewMut<'_> = Like(x)[.., M]);
    incoming View(d_out: View<'_> = GradientOf(out));
    gradients NormGradients, NormBackward {
        x = GradientOf(x), weight = WideGradientOf(weight); bias = WideGradientOf(bias), z = GradientOf(z),
    };
}

/// What the routes know beside the tensors, which they get as `[rows, M]` and `[M]`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NormShape {
    rows: usize,
    channels: usize,
    group_size: usize,
    eps: f32,
    gate_first: bool,
    in_pieces: bool,
}

impl NormShape {
    fn need(&self, name: &str) -> Need {
        if matches!(name, "weight" | "bias") { Need::Weight } else { Need::Matrix { in_pieces: self.in_pieces } }
    }
}

impl Op for Norm {
    type Problem<'a> = NormShape;

    fn check(_: &Stream, NormInputs { x, weight, z, .. }: &NormInputs<'_>, options: &NormOptions) -> Result<NormShape> {
        let (channels, eps) = (check_channels(weight.shape()[0])?, options.eps);
        let (rows, group_size) = (x.spec().elements() / channels, options.group_size.unwrap_or(channels));
        ensure!(
            channels.is_multiple_of(group_size),
            "group_size is {group_size}: it must divide x's {channels} channels"
        );
        ensure!(eps.is_finite() && eps >= 0.0, "eps is {eps}: expected a finite number that is not negative");
        let fits = group_size <= gpu::MAX_GROUP_IN_PIECES && z.is_none_or(|z| z.dtype() == x.dtype());
        let in_pieces = fits && has_pieces(x, group_size);
        Ok(NormShape { rows, channels, group_size, eps, gate_first: !options.norm_before_gate, in_pieces })
    }

    unsafe fn forward(plan: &NormPlan<'_>, out: &ViewMut<'_>, work: Work<'_>) -> Result<()> {
        let (stream, shape, need) = (plan.stream, &plan.problem, |name: &str| plan.problem.need(name));
        let describe = |s: &mut Staging<'_>| (s.all(&plan.inputs, need), s.output(out.raw, need("out")));
        // SAFETY: the caller's promises, and staging meets the routes' needs.
        unsafe {
            work.run(describe, |(inputs, out)| match stream.properties() {
                Some(device) => gpu::forward(stream, device, shape, inputs, *out),
                None => cpu::forward(shape, inputs, *out),
            })
        }
    }
}

impl Backward for Norm {
    const GRADIENTS_IN_ORDER: bool = true;

    unsafe fn backward(plan: &NormPlan, _: DevicePtr, d_out: &View, to: &NormGradients, work: Work) -> Result<()> {
        let (stream, shape, need) = (plan.stream, &plan.problem, |name: &str| plan.problem.need(name));
        let bytes = stream.properties().map_or(0, |device| gpu::scratch_bytes(device, shape));
        let describe = |s: &mut Staging<'_>| {
            (s.all(&plan.inputs, need), s.input(d_out.raw, need("out")), s.all(to, need), s.reserve(bytes))
        };
        // SAFETY: as in the forward.
        unsafe {
            work.run(describe, |(inputs, d_out, to, scratch)| match stream.properties() {
                Some(device) => gpu::backward(stream, device, shape, inputs, *d_out, to, *scratch),
                None => cpu::backward(shape, inputs, *d_out, to),
            })
        }
    }
}

impl NormPlan<'_> {
    /// The output: x's shape and dtype.
    pub fn out_spec(&self) -> TensorSpec {
        self.checked_spec("out")
    }
}

/// The gated RMS norm, in x's shape and dtype.
pub fn norm(stream: &Stream, inputs: &NormInputs<'_>, options: &NormOptions) -> Result<Tensor> {
    NormPlan::new(stream, inputs, options)?.results(["out"]).map(|[out]| out)
}

/// The gradients of [`norm`], given that of its output. It needs no earlier call.
pub fn norm_backward(stream: &Stream, inputs: &NormInputs, options: &NormOptions, d_out: View) -> Result<NormBackward> {
    NormPlan::new(stream, inputs, options)?.gradients(&d_out)
}
