//! The RMS norm, with a gate or a residual.

mod cpu;
pub(crate) mod forms;
mod gpu;

use super::rows::{check_channels, check_eps, has_pieces};
use super::teams::{MAX_GROUP_IN_PIECES, MAX_ROWS_IN_PIECES};
use crate::kernels::layer::PIECE_CHANNELS;
use crate::op::stage::Need;
use crate::op::{Backward, Declared, IncomingOf, Op, OutputsOf, Work, operation, specs};
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

operation! {
    /// `norm(u) = u rsqrt(mean(u^2) + eps) weight + bias`. Either u is `x + residual`, or there is a gate before or after
    /// the norm.
    pub struct Norm, plan NormPlan, function "rms_norm";
    /// What a norm reads. Each tensor has a float dtype of its own, and any strides.
    inputs NormInputs {
        x: View<'a> = Float[.., M], weight: View<'a> = Float[M];
        bias: Option<View<'a>> = Float[M], z: Option<View<'a>> = Float[.., M],
        /// Added to x. The sum is rounded to its dtype before the norm.
        residual: Option<View<'a>> = Float[.., M],
    };
    /// The options of a norm.
    options NormOptions {
        /// Added to the mean square.
        eps: f32 = 1e-6,
        /// The channels that share a mean. It divides M, which `None` stands for.
        group_size: Option<usize> = None,
        /// `norm(x) silu(z)`, and else `norm(x silu(z))`.
        norm_before_gate: bool = true,
        /// The gate is `sigmoid(z)`, and not `silu(z)`.
        sigmoid: bool = false,
        /// The norm scales by `1 + weight`.
        zero_centered: bool = false,
        /// The sum is at least fp32. It always holds x's dtype and the residual's.
        residual_in_fp32: bool = false,
        /// That of the output. `None` stands for x's.
        out_dtype: Option<DType> = None,
    };
    /// What a norm writes. A plan also takes the view of `out` alone.
    outputs NormOutputs {
        out: ViewMut<'a> = Like(x)[.., M];
        /// `x + residual`, for a norm of one group without a gate.
        sum: Option<ViewMut<'a>> = Like(x)[.., M] if prenorm,
    };
    /// The gradients of a norm's results. A plan also takes the view of `out` alone.
    incoming NormOutputGradients {
        /// The gradient of the output.
        out as "d_out": View<'a> = GradientOf(out);
        /// It is added to the gradients of x and of the residual.
        sum as "d_sum": Option<View<'a>> = GradientOf(sum),
    };
    gradients NormGradients, NormBackward {
        x = GradientOf(x), weight = WideGradientOf(weight);
        bias = WideGradientOf(bias), z = GradientOf(z), residual = GradientOf(residual) => out
    };
}

impl OutputsOf<Norm> for ViewMut<'_> {}

impl IncomingOf<Norm> for View<'_> {
    type Own = Self;
}

/// The output and the sum, or their gradients.
type Results = (RawView, Option<RawView>);

/// How rows move, which picks a GPU's kernels.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Moves {
    /// In pieces of one 16-bit dtype, without a residual or a sum.
    Gated,
    /// In pieces of any dtypes but fp64, in one group and without a gate.
    Stream,
    Singles,
}

/// What the routes know beside the tensors, which they get as `[batch, H, M]` and `[M]`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NormShape {
    function: &'static str,
    options: NormOptions,
    rows: usize,
    channels: usize,
    group_size: usize,
    out_dtype: DType,
    sum_dtype: DType,
    /// Whether it may have a residual and a sum.
    is_stream: bool,
    moves: Moves,
    /// Whether a block leaves one partial sum for all of its teams. `rmsnorm_fn` has a fixed order without that.
    sums_by_blocks: bool,
}

/// The narrowest float dtype that holds both.
fn wider(a: DType, b: DType) -> DType {
    match (a, b) {
        _ if a == b => a,
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ => DType::F32,
    }
}

impl NormShape {
    fn new(function: &'static str, stream: &Stream, inputs: &NormInputs<'_>, options: &NormOptions) -> Result<Self> {
        let NormInputs { x, weight, z, residual, .. } = inputs;
        let channels = check_channels(weight.shape()[0])?;
        let (rows, group_size) = (x.spec().elements() / channels, options.group_size.unwrap_or(channels));
        ensure!(
            channels.is_multiple_of(group_size),
            "group_size is {group_size}: it must divide x's {channels} channels"
        );
        check_eps(options.eps)?;
        let (out_dtype, residual) = (options.out_dtype.unwrap_or(x.dtype()), residual.map(|view| view.dtype()));
        ensure!(out_dtype.is_float(), "out_dtype is {out_dtype}: expected bfloat16, float16, float32 or float64");
        let sum_dtype =
            residual.into_iter().chain(options.residual_in_fp32.then_some(DType::F32)).fold(x.dtype(), wider);
        let is_stream = function == Norm::FUNCTION && z.is_none() && group_size == channels;

        let read = match stream.is_batch_invariant() {
            // A sum has the same norm whether it is given or made here, also on a GPU with a small ring.
            true => [Some(wider(sum_dtype, out_dtype)); 4],
            false => [Some(x.dtype()), residual, Some(out_dtype), Some(sum_dtype)],
        };
        let is_even = out_dtype == x.dtype() && z.is_none_or(|z| z.dtype() == x.dtype());
        let moves = match stream.properties() {
            _ if group_size > MAX_GROUP_IN_PIECES || rows > MAX_ROWS_IN_PIECES => Moves::Singles,
            _ if !group_size.is_multiple_of(PIECE_CHANNELS as usize) => Moves::Singles,
            Some(device) if is_stream && gpu::fits_ring(device, read) => Moves::Stream,
            _ if !is_stream && is_even && has_pieces(x, group_size) => Moves::Gated,
            _ => Moves::Singles,
        };
        let is_per_head = moves == Moves::Gated && function == "rms_norm_gated" && inputs.bias.is_none();
        let (options, sums_by_blocks) = (*options, moves == Moves::Stream || is_per_head);
        let shape = Self {
            function,
            options,
            rows,
            channels,
            group_size,
            out_dtype,
            sum_dtype,
            is_stream,
            moves,
            sums_by_blocks,
        };
        shape.require_stream("residual", residual.is_some()).map(|()| shape)
    }

    fn require_stream(&self, name: &str, is_given: bool) -> Result<()> {
        ensure!(self.is_stream || !is_given, "{name} is given, which needs a norm of one group without z");
        Ok(())
    }

    fn need(&self, name: &str) -> Need {
        let in_pieces = self.moves != Moves::Singles;
        if matches!(name, "weight" | "bias") { Need::Weight } else { Need::Stack { in_pieces } }
    }
}

impl Op for Norm {
    type Problem<'a> = NormShape;

    fn check(stream: &Stream, inputs: &NormInputs<'_>, options: &NormOptions) -> Result<NormShape> {
        NormShape::new(Self::FUNCTION, stream, inputs, options)
    }

    fn function(shape: &NormShape) -> &'static str {
        shape.function
    }

    fn spec(plan: &NormPlan<'_>, name: &str) -> Result<Option<TensorSpec>> {
        let dtype = match name {
            "out" => plan.problem.out_dtype,
            "sum" => plan.problem.sum_dtype,
            // A backward may be given the sum as x. The branch that was added to it then gets dx in the narrow dtype.
            "residual" if plan.problem.is_stream => plan.problem.out_dtype,
            _ => return Ok(None),
        };
        Ok(Some(plan.inputs.x.spec().with_dtype(dtype)))
    }

    fn check_outputs(plan: &NormPlan<'_>, outputs: &NormOutputs<'_>) -> Result<()> {
        plan.problem.require_stream("sum", outputs.sum.is_some())
    }

    unsafe fn forward(plan: &NormPlan<'_>, outputs: &NormOutputs<'_>, work: Work<'_>) -> Result<()> {
        // SAFETY: the caller's promises, and the routes need no more.
        unsafe { work.forward((plan, outputs), NormShape::need, gpu::forward, cpu::forward) }
    }
}

impl Backward for Norm {
    const GRADIENTS_IN_ORDER: bool = true;

    fn may_overwrite(_: &str, read: &str) -> bool {
        !matches!(read, "weight" | "bias")
    }

    fn check_incoming(plan: &NormPlan<'_>, incoming: &NormOutputGradients<'_>) -> Result<()> {
        plan.problem.require_stream("d_sum", incoming.sum.is_some())
    }

    unsafe fn backward(
        plan: &NormPlan,
        _: DevicePtr,
        from: &NormOutputGradients,
        to: &NormGradients,
        work: Work,
    ) -> Result<()> {
        // SAFETY: as in the forward.
        unsafe { work.backward((plan, from, to), NormShape::need, gpu::scratch_bytes, gpu::backward, cpu::backward) }
    }
}

specs!(NormPlan {
    /// The output: x's shape, in x's dtype or `out_dtype`.
    out_spec = out,
    /// The sum: x's shape, in a dtype that holds x's and the residual's.
    sum_spec = sum,
});

/// The norm of `[T, M]` for a decoder layer. It needs no workspace, since rows that would be staged move singly.
///
/// # Safety
/// The promises of [`super::decoder`].
pub(crate) unsafe fn dense_norm(stream: &Stream, [x, weight, out]: [RawView; 3], options: &NormOptions) -> Result<()> {
    let [x, out] = [x, out].map(|view| view.with_unit_dimension(0));
    let inputs = NormInputs::new(View::new(x), View::new(weight));
    let shape = Norm::check(stream, &inputs, options)?;
    let is_met = [x, out].iter().all(|view| shape.need("x").is_met(view));
    let shape = if is_met { shape } else { NormShape { moves: Moves::Singles, ..shape } };
    let outputs = NormOutputs::new(ViewMut::new(out));
    // SAFETY: the caller's promises, and the needs are met.
    unsafe {
        match stream.properties() {
            Some(device) => gpu::forward(stream, device, &shape, &inputs, &outputs),
            None => cpu::forward(&shape, &inputs, &outputs),
        }
    }
}

/// The RMS norm, in x's shape.
pub fn norm(stream: &Stream, inputs: &NormInputs<'_>, options: &NormOptions) -> Result<Tensor> {
    NormPlan::new(stream, inputs, options)?.results(["out"]).map(|[out]| out)
}

/// The same, and then the sum of x and the residual.
pub fn prenorm(stream: &Stream, inputs: &NormInputs<'_>, options: &NormOptions) -> Result<(Tensor, Tensor)> {
    NormPlan::new(stream, inputs, options)?.results(["out", "sum"]).map(Into::into)
}

/// The gradients of [`norm`] or [`prenorm`], given that of the output or [both](NormOutputGradients). It needs no
/// earlier call.
pub fn norm_backward(
    stream: &Stream,
    inputs: &NormInputs,
    options: &NormOptions,
    incoming: impl IncomingOf<Norm>,
) -> Result<NormBackward> {
    NormPlan::new(stream, inputs, options)?.gradients(&incoming.whole())
}
