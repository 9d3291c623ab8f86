//! Launches the norm's kernels, which serve every GPU.
//!
//! Each pass is `unsafe` on the same terms: its tensors are alive, meet their needs, and overlap nothing if written,
//! except that a gradient may take an input's place.

use super::{Moves, NormGradients, NormInputs, NormOutputGradients, NormOutputs, NormShape, Results};
use crate::device::{Kernel, Launch};
use crate::kernels;
use crate::kernels::layer::{NORM_RING_SLOTS, NormParams, STREAM_DEPTH, StreamRing};
use crate::op::check::raw;
use crate::ops::layer::rows::{kernel_for, rows, rows_or_null};
use crate::ops::layer::teams::{Teams, most_slots};
use crate::ops::layer::total::Parts;
use crate::{DType, DeviceProperties, DevicePtr, Result, Stream};

/// For x, the residual, and the gradients of the output and of the sum, where they are read.
fn ring(device: &DeviceProperties, read: [Option<DType>; 4]) -> StreamRing {
    let mut end = 0;
    let [residual, out, sum, stage] = read.map(|dtype| {
        end += dtype.map_or(0, |dtype| dtype.size() as i32 / 2);
        end
    });
    StreamRing { residual, out, sum, stage, depth: (most_slots(device) as i32 / stage).min(STREAM_DEPTH) }
}

/// Whether the stream's kernels take these dtypes, and have room for a row of each.
pub fn fits_ring(device: &DeviceProperties, read: [Option<DType>; 4]) -> bool {
    !read.contains(&Some(DType::F64)) && ring(device, read).depth > 0
}

fn teams(device: &DeviceProperties, shape: &NormShape) -> Teams {
    let sizes = [shape.rows, shape.channels / shape.group_size, shape.group_size];
    // The stream's lanes move fp32 in pairs.
    let least = if shape.moves == Moves::Stream { 2 } else { 1 };
    Teams::new(device, sizes, shape.moves != Moves::Singles, least, shape.options.eps)
}

fn parts(teams: &Teams, shape: &NormShape) -> Parts {
    let count = if shape.sums_by_blocks { teams.blocks } else { teams.walk.walkers as usize };
    Parts { count, channels: shape.channels }
}

pub fn scratch_bytes(device: &DeviceProperties, shape: &NormShape, to: &NormGradients<'_>) -> usize {
    if to.weight.is_some() || to.bias.is_some() { 2 * parts(&teams(device, shape), shape).plane_bytes() } else { 0 }
}

/// And without a bias. Only terms in bf16 have a sum in bf16.
fn is_all_bf16(shape: &NormShape, inputs: &NormInputs<'_>) -> bool {
    [shape.sum_dtype, shape.out_dtype] == [DType::BF16; 2] && inputs.bias.is_none()
}

/// `adds` if there is a residual or a sum.
fn kernel(shape: &NormShape, inputs: &NormInputs<'_>, adds: bool, is_backward: bool) -> &'static Kernel<NormParams> {
    use kernels::*;
    let [stream_bf16, stream, others @ ..] = match (is_backward, inputs.bias) {
        (false, _) => [
            &LAYER_NORM_FORWARD_STREAM_BF16,
            &LAYER_NORM_FORWARD_STREAM,
            &LAYER_NORM_FORWARD_BF16,
            &LAYER_NORM_FORWARD_FP16,
            &LAYER_NORM_FORWARD_ANY,
        ],
        (true, None) => [
            &LAYER_NORM_BACKWARD_STREAM_BF16,
            &LAYER_NORM_BACKWARD_STREAM,
            &LAYER_NORM_BACKWARD_BF16,
            &LAYER_NORM_BACKWARD_FP16,
            &LAYER_NORM_BACKWARD_ANY,
        ],
        (true, Some(_)) => [
            &LAYER_NORM_BIASED_STREAM,
            &LAYER_NORM_BIASED_STREAM,
            &LAYER_NORM_BIASED_BF16,
            &LAYER_NORM_BIASED_FP16,
            &LAYER_NORM_BACKWARD_ANY,
        ],
    };
    match shape.moves {
        Moves::Stream if is_all_bf16(shape, inputs) && !adds && !is_backward => &LAYER_NORM_FORWARD_LONE_BF16,
        Moves::Stream if is_all_bf16(shape, inputs) => stream_bf16,
        Moves::Gated if is_backward && is_all_bf16(shape, inputs) && inputs.z.is_some() => {
            if shape.options.norm_before_gate {
                &LAYER_NORM_BACKWARD_OUTER_BF16
            } else {
                &LAYER_NORM_BACKWARD_INNER_BF16
            }
        }
        Moves::Stream => stream,
        moves => kernel_for(&inputs.x.raw, moves == Moves::Gated, others),
    }
}

/// One pass's kernel, with all but its gradients.
fn prepare(
    device: &DeviceProperties,
    shape: &NormShape,
    inputs: &NormInputs<'_>,
    (out, sum): Results,
    is_backward: bool,
) -> (&'static Kernel<NormParams>, Launch, NormParams) {
    let (teams, residual) = (teams(device, shape), raw(&inputs.residual).copied());
    let read = [Some(inputs.x.raw), residual, is_backward.then_some(out), sum.filter(|_| is_backward)];
    let ring = ring(device, read.map(|view| view.map(|view| view.dtype())));
    let (teams, slots) = match shape.moves {
        Moves::Stream if !is_backward => (teams.spread(), 0),
        Moves::Stream => (teams, ring.stage * ring.depth),
        Moves::Gated => (teams, NORM_RING_SLOTS),
        Moves::Singles => (teams, 0),
    };
    let params = NormParams {
        x: rows(inputs.x.raw),
        z: rows_or_null(raw(&inputs.z).copied()),
        residual: rows_or_null(residual),
        weight: rows(inputs.weight.raw),
        bias: rows_or_null(raw(&inputs.bias).copied()),
        out: rows(out),
        sum: rows_or_null(sum),
        walk: teams.walk,
        ring,
        inner: inputs.x.shape()[1] as i64,
        sum_dtype: shape.sum_dtype.tag(),
        by_blocks: shape.sums_by_blocks,
        gate_first: !shape.options.norm_before_gate,
        sigmoid: shape.options.sigmoid,
        zero_centered: shape.options.zero_centered,
        ..Default::default()
    };
    (kernel(shape, inputs, residual.or(sum).is_some(), is_backward), teams.launch(slots as usize), params)
}

pub unsafe fn forward(
    stream: &Stream,
    device: &DeviceProperties,
    shape: &NormShape,
    inputs: &NormInputs<'_>,
    NormOutputs { out, sum }: &NormOutputs<'_>,
) -> Result<()> {
    let (kernel, launch, params) = prepare(device, shape, inputs, (out.raw, raw(sum).copied()), false);
    // SAFETY: the caller's promises, and a team stays within its group and the rows.
    unsafe { stream.launch(kernel, launch, &params) }
}

pub unsafe fn backward(
    stream: &Stream,
    device: &DeviceProperties,
    shape: &NormShape,
    inputs: &NormInputs<'_>,
    NormOutputGradients { out, sum }: &NormOutputGradients<'_>,
    to: &NormGradients<'_>,
    scratch: DevicePtr,
) -> Result<()> {
    let (kernel, launch, params) = prepare(device, shape, inputs, (out.raw, raw(sum).copied()), true);
    let (parts, totals) = (parts(&teams(device, shape), shape), [&to.weight, &to.bias].map(|view| raw(view).copied()));
    let [dx, dz, dresidual, again] = [&to.x, &to.z, &to.residual, &to.out].map(|view| rows_or_null(raw(view).copied()));
    let params = NormParams { dx, dz, dresidual, again, parts: parts.places(scratch, &totals), ..params };
    // SAFETY: as in the forward. The scratch has a row of each plane for each walker or block, which writes all of it.
    unsafe {
        stream.launch(kernel, launch, &params)?;
        parts.add_up(stream, scratch, &totals)
    }
}
