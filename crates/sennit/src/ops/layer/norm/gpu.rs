//! Launches the norm's kernels, which serve every GPU.
//!
//! Each pass is `unsafe` on the same terms: its tensors are alive, meet their needs, and overlap nothing if written.

use super::{NormGradients, NormInputs, NormShape};
use crate::device::Launch;
use crate::kernels::layer::{NORM_PIECES, NORM_RING_BYTES, NORM_SUM_BYTES, NORM_THREADS, NormParams, PIECE_CHANNELS};
use crate::kernels::{
    LAYER_NORM_BACKWARD_ANY, LAYER_NORM_BACKWARD_BF16, LAYER_NORM_BACKWARD_FP16, LAYER_NORM_FORWARD_ANY,
    LAYER_NORM_FORWARD_BF16, LAYER_NORM_FORWARD_FP16,
};
use crate::op::check::raw;
use crate::ops::layer::rows::{kernel_for, rows, rows_or_null};
use crate::ops::layer::total::Parts;
use crate::tensor::RawView;
use crate::{DeviceProperties, DevicePtr, Result, Stream};

const THREADS: usize = NORM_THREADS as usize;
const CHANNELS_IN_PIECES: usize = (NORM_PIECES * PIECE_CHANNELS) as usize;
pub const MAX_GROUP_IN_PIECES: usize = THREADS * CHANNELS_IN_PIECES;

/// Gives each group as many teams as one wave of blocks has room for.
struct Teams {
    size: usize,
    walkers: usize,
    launch: Launch,
}

impl Teams {
    fn new(device: &DeviceProperties, shape: &NormShape) -> Self {
        let (own_channels, blocks, ring_bytes) =
            if shape.in_pieces { (CHANNELS_IN_PIECES, 1, NORM_RING_BYTES) } else { (4, 2, 0) };
        let size = match shape.group_size.div_ceil(own_channels) {
            lanes @ ..=32 => lanes.next_power_of_two(),
            threads => threads.next_multiple_of(32).min(THREADS),
        };
        let (in_block, groups) = (THREADS / size, shape.channels / shape.group_size);
        let walkers = (device.multiprocessors * blocks * in_block / groups).max(1).min(shape.rows);
        let shared_bytes = (NORM_SUM_BYTES + ring_bytes) as usize;
        Self {
            size,
            walkers,
            launch: Launch::linear((walkers * groups).div_ceil(in_block), in_block * size, shared_bytes),
        }
    }

    fn parts(&self, shape: &NormShape) -> Parts {
        Parts { count: self.walkers, channels: shape.channels }
    }

    fn params(&self, shape: &NormShape, inputs: &NormInputs<'_>, out: RawView) -> NormParams {
        NormParams {
            x: rows(inputs.x.raw),
            z: rows_or_null(raw(&inputs.z).copied()),
            weight: rows(inputs.weight.raw),
            bias: rows_or_null(raw(&inputs.bias).copied()),
            out: rows(out),
            rows: shape.rows as i64,
            walkers: self.walkers as i32,
            groups: (shape.channels / shape.group_size) as i32,
            group_size: shape.group_size as i32,
            team: self.size as i32,
            gate_first: shape.gate_first.into(),
            eps: shape.eps,
            ..Default::default()
        }
    }
}

pub fn scratch_bytes(device: &DeviceProperties, shape: &NormShape) -> usize {
    2 * Teams::new(device, shape).parts(shape).plane_bytes()
}

pub unsafe fn forward(
    stream: &Stream,
    device: &DeviceProperties,
    shape: &NormShape,
    inputs: &NormInputs<'_>,
    out: RawView,
) -> Result<()> {
    let teams = Teams::new(device, shape);
    let kernels = [&LAYER_NORM_FORWARD_BF16, &LAYER_NORM_FORWARD_FP16, &LAYER_NORM_FORWARD_ANY];
    // SAFETY: the caller's promises, and a team stays within its group and the rows.
    unsafe {
        stream.launch(
            kernel_for(&inputs.x.raw, shape.in_pieces, kernels),
            teams.launch,
            &teams.params(shape, inputs, out),
        )
    }
}

pub unsafe fn backward(
    stream: &Stream,
    device: &DeviceProperties,
    shape: &NormShape,
    inputs: &NormInputs<'_>,
    d_out: RawView,
    to: &NormGradients<'_>,
    scratch: DevicePtr,
) -> Result<()> {
    let teams = Teams::new(device, shape);
    let (parts, totals) = (teams.parts(shape), [&to.weight, &to.bias].map(|view| raw(view).copied()));
    let params = NormParams {
        dx: rows_or_null(raw(&to.x).copied()),
        dz: rows_or_null(raw(&to.z).copied()),
        parts: parts.places(scratch, &totals),
        ..teams.params(shape, inputs, d_out)
    };
    let kernels = [&LAYER_NORM_BACKWARD_BF16, &LAYER_NORM_BACKWARD_FP16, &LAYER_NORM_BACKWARD_ANY];
    // SAFETY: as in the forward. The scratch has a row of each plane for each walker, which writes all of it.
    unsafe {
        stream.launch(kernel_for(&inputs.x.raw, shape.in_pieces, kernels), teams.launch, &params)?;
        parts.add_up(stream, scratch, &totals)
    }
}
