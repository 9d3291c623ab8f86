//! Launches the convolution's kernels, which serve every GPU.
//!
//! Each launcher is `unsafe` on the same terms: its arguments keep the promises of [`super::call`].

use super::call::{BackwardCall, ConvCall, ConvShape, ConvUpdateCall, Weights};
use super::gpu_slots;
use super::update::ConvUpdate;
use crate::device::Launch;
use crate::kernels::layer::{
    CONV_BACKWARD_BLOCKS, CONV_FORWARD_BLOCKS, CONV_MASK_BYTES, CONV_RING_BYTES, CONV_SINGLE_BLOCKS, CONV_THREADS,
    CONV_TILE_TOKENS, CONV_WEIGHT_BYTES, ConvFilter, ConvParams, ConvUpdateParams, PIECE_CHANNELS, TAPS,
};
use crate::kernels::{
    LAYER_CONV_BACKWARD_ANY, LAYER_CONV_BACKWARD_BF16, LAYER_CONV_BACKWARD_FP16, LAYER_CONV_FORWARD_ANY,
    LAYER_CONV_FORWARD_BF16, LAYER_CONV_FORWARD_FP16, LAYER_CONV_UPDATE, LAYER_CONV_UPDATE_SLOTS,
};
use crate::op::Declared;
use crate::ops::layer::rows::{kernel_for, rows, rows_or_null};
use crate::ops::layer::total::Parts;
use crate::ops::params::{dense_array, in_grid_layers};
use crate::{DeviceProperties, Result, Stream};

const THREADS: usize = CONV_THREADS as usize;
/// The taps, and the bias.
const PLANES: usize = TAPS as usize + 1;
/// A shorter tile would spend most of its time on the tokens around it.
const LEAST_TILE_TOKENS: usize = 16;
/// For each multiprocessor: about two waves.
const UPDATE_BLOCKS: usize = 15;

/// Cuts rows into tiles, so that one wave of blocks has about the same tokens each.
struct Tiling {
    tile_tokens: usize,
    row_tiles: usize,
    launch: Launch,
}

impl Tiling {
    fn new(device: &DeviceProperties, shape: &ConvShape, in_pieces: bool, backward: bool) -> Self {
        let (own_channels, blocks, rings) = match (in_pieces, backward) {
            (true, false) => (PIECE_CHANNELS, CONV_FORWARD_BLOCKS, 1),
            (true, true) => (PIECE_CHANNELS, CONV_BACKWARD_BLOCKS, 2),
            (false, _) => (1, CONV_SINGLE_BLOCKS, 0),
        };
        let columns = shape.channels.div_ceil(THREADS * own_channels as usize);
        let walkers = (device.multiprocessors * blocks as usize / columns).max(1);
        let (batch, fewest) = (shape.batch.max(1), shape.tokens.div_ceil(CONV_TILE_TOKENS as usize).max(1));
        let rounds = (batch * fewest).div_ceil(walkers);
        let tile_tokens = shape.tokens.div_ceil(rounds * walkers / batch).max(LEAST_TILE_TOKENS);
        // A row with no tokens still passes the gradient of its states on.
        let row_tiles = shape.tokens.div_ceil(tile_tokens).max(1);
        let shared_bytes = CONV_MASK_BYTES + (own_channels * CONV_WEIGHT_BYTES).max(rings * CONV_RING_BYTES);
        let grid = [columns, walkers.min(shape.batch * row_tiles), 1];
        Self {
            tile_tokens,
            row_tiles,
            launch: Launch { grid, block: [THREADS, 1, 1], shared_bytes: shared_bytes as usize },
        }
    }

    fn parts(&self, shape: &ConvShape) -> Parts {
        Parts { count: self.launch.grid[1], channels: shape.channels }
    }

    fn params(&self, call: &ConvCall) -> ConvParams {
        ConvParams {
            filter: filter(&call.shape, &call.weights),
            x: rows(call.x),
            initial_states: rows_or_null(call.initial_states),
            seq_idx: dense_array(&call.seq_idx),
            tiles: (call.shape.batch * self.row_tiles) as i64,
            row_tiles: self.row_tiles as i32,
            tile_tokens: self.tile_tokens as i32,
            tokens: call.shape.tokens as i32,
            out: rows(call.out),
            ..Default::default()
        }
    }
}

pub(super) fn filter(shape: &ConvShape, weights: &Weights) -> ConvFilter {
    ConvFilter {
        weight: rows(weights.weight),
        bias: rows_or_null(weights.bias),
        channels: shape.channels as i32,
        width: shape.width as i32,
        silu: shape.silu.into(),
    }
}

pub fn scratch_bytes(device: &DeviceProperties, shape: &ConvShape, in_pieces: bool) -> usize {
    PLANES * Tiling::new(device, shape, in_pieces, true).parts(shape).plane_bytes()
}

pub unsafe fn forward(stream: &Stream, device: &DeviceProperties, call: &ConvCall) -> Result<()> {
    let tiling = Tiling::new(device, &call.shape, call.in_pieces, false);
    let kernels = [&LAYER_CONV_FORWARD_BF16, &LAYER_CONV_FORWARD_FP16, &LAYER_CONV_FORWARD_ANY];
    // SAFETY: the caller's promises, and tiles lie within their rows.
    unsafe { stream.launch(kernel_for(&call.x, call.in_pieces, kernels), tiling.launch, &tiling.params(call)) }
}

pub unsafe fn backward(stream: &Stream, device: &DeviceProperties, call: &ConvCall, to: &BackwardCall) -> Result<()> {
    let tiling = Tiling::new(device, &call.shape, call.in_pieces, true);
    let mut totals = [None; PLANES];
    for (total, tap) in totals.iter_mut().zip((0..call.shape.width).rev()) {
        *total = to.d_weight.map(|weight| weight.narrowed(0, tap..tap + 1));
    }
    totals[PLANES - 1] = to.d_bias;
    let parts = tiling.parts(&call.shape);
    let params = ConvParams {
        d_final_states: rows_or_null(to.d_final_states),
        dx: rows_or_null(to.dx),
        d_initial_states: rows_or_null(to.d_initial_states),
        parts: parts.places(to.scratch, &totals),
        ..tiling.params(call)
    };
    let kernels = [&LAYER_CONV_BACKWARD_BF16, &LAYER_CONV_BACKWARD_FP16, &LAYER_CONV_BACKWARD_ANY];
    // SAFETY: as in the forward. The scratch has a row of each plane for each walker, which writes all of it.
    unsafe {
        stream.launch(kernel_for(&call.x, call.in_pieces, kernels), tiling.launch, &params)?;
        parts.add_up(stream, to.scratch, &totals)
    }
}

pub unsafe fn update(stream: &Stream, device: &DeviceProperties, call: &ConvUpdateCall) -> Result<()> {
    let faults = stream.fault_site(ConvUpdate::FUNCTION, |fault| fault.of_slots("conv_state_indices", "conv_state"))?;
    // SAFETY: the caller's promises.
    if let Some(launched) = unsafe { gpu_slots::update(stream, faults, call) } {
        return launched;
    }
    let batch = call.shape.batch;
    let columns = call.shape.channels.div_ceil(THREADS);
    let (kernel, turns) = match call.slots {
        None => (&LAYER_CONV_UPDATE, 1),
        // A block takes several turns only while enough others remain to fill the GPU evenly.
        Some(_) => {
            (&LAYER_CONV_UPDATE_SLOTS, (batch * columns / (device.multiprocessors * UPDATE_BLOCKS)).clamp(1, 16))
        }
    };
    in_grid_layers(call.shape.batch, |first_row, count| {
        let params = ConvUpdateParams {
            filter: filter(&call.shape, &call.weights),
            x: rows(call.x),
            state: rows(call.state),
            out: rows(call.out),
            cache_seqlens: dense_array(&call.cache_seqlens),
            slots: dense_array(&call.slots),
            faults,
            slot_count: call.state.shape()[0] as i64,
            rows: call.shape.batch as i32,
            first_row,
            tokens: call.shape.tokens as i32,
            length: call.state.shape()[1] as i32,
            null_slot: call.null_slot.0,
        };
        let launch = Launch { grid: [columns.div_ceil(turns), 1, count], block: [THREADS, 1, 1], shared_bytes: 0 };
        // SAFETY: the caller's promises. The kernel skips slots that are not valid, and takes places modulo L.
        unsafe { stream.launch(kernel, launch, &params) }
    })
}
