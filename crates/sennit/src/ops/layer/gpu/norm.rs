//! Launches the norm's kernels.

use super::super::call::{NormBackward, NormCall, NormShape};
use super::total::Parts;
use super::{kernel_for, rows, rows_or_null};
use crate::device::Launch;
use crate::kernels::layer::{NORM_PIECES, NORM_RING_BYTES, NORM_SUM_BYTES, NORM_THREADS, NormParams, PIECE_CHANNELS};
use crate::kernels::{
    LAYER_NORM_BACKWARD_ANY, LAYER_NORM_BACKWARD_BF16, LAYER_NORM_BACKWARD_FP16, LAYER_NORM_FORWARD_ANY,
    LAYER_NORM_FORWARD_BF16, LAYER_NORM_FORWARD_FP16,
};
use crate::{DeviceProperties, Result, Stream};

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

    fn params(&self, call: &NormCall) -> NormParams {
        let shape = &call.shape;
        NormParams {
            x: rows(call.x),
            z: rows_or_null(call.z),
            weight: rows(call.weights.weight),
            bias: rows_or_null(call.weights.bias),
            out: rows(call.out),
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

pub unsafe fn forward(stream: &Stream, device: &DeviceProperties, call: &NormCall) -> Result<()> {
    let teams = Teams::new(device, &call.shape);
    let kernels = [&LAYER_NORM_FORWARD_BF16, &LAYER_NORM_FORWARD_FP16, &LAYER_NORM_FORWARD_ANY];
    // SAFETY: the caller's promises, and a team stays within its group and the rows.
    unsafe { stream.launch(kernel_for(&call.x, call.shape.in_pieces, kernels), teams.launch, &teams.params(call)) }
}

pub unsafe fn backward(stream: &Stream, device: &DeviceProperties, call: &NormCall, to: &NormBackward) -> Result<()> {
    let teams = Teams::new(device, &call.shape);
    let (parts, totals) = (teams.parts(&call.shape), [to.weights.weight, to.weights.bias]);
    let params = NormParams {
        dx: rows_or_null(to.dx),
        dz: rows_or_null(to.dz),
        parts: parts.places(to.weights.scratch, &totals),
        ..teams.params(call)
    };
    let kernels = [&LAYER_NORM_BACKWARD_BF16, &LAYER_NORM_BACKWARD_FP16, &LAYER_NORM_BACKWARD_ANY];
    // SAFETY: as in the forward. The scratch has a row of each plane for each walker, which writes all of it.
    unsafe {
        stream.launch(kernel_for(&call.x, call.shape.in_pieces, kernels), teams.launch, &params)?;
        parts.add_up(stream, to.weights.scratch, &totals)
    }
}
