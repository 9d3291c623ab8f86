//! Launches the rotation's kernels, which serve every GPU.

use super::{Pass, RotaryShape};
use crate::kernels::layer::{
    ChannelRows, HeadRows, PIECE_CHANNELS, ROPE_RING, ROPE_RUN, RopeParams, RopeSide, SPREAD_THREADS, Walk,
};
use crate::kernels::{
    LAYER_ROTARY_BACKWARD_ANY, LAYER_ROTARY_BACKWARD_BF16, LAYER_ROTARY_BACKWARD_FP16, LAYER_ROTARY_FORWARD_ALL_BF16,
    LAYER_ROTARY_FORWARD_ANY, LAYER_ROTARY_FORWARD_BF16, LAYER_ROTARY_FORWARD_FP16, LAYER_ROTARY_TRANSPOSED_BF16,
    LAYER_ROTARY_TRANSPOSED_FP16,
};
use crate::ops::layer::rows::{self, kernel_for, rows_or_null};
use crate::ops::layer::teams::{MAX_GROUP_IN_PIECES, MAX_ROWS_IN_PIECES, Teams};
use crate::ops::layer::total::Parts;
use crate::tensor::RawView;
use crate::{DType, DeviceProperties, Result, Stream, View};

/// Whether the heads of q, and both halves of the `width` that rotates, are whole pieces.
pub(super) fn has_pieces(q: &View<'_>, rows: usize, width: usize) -> bool {
    let (size, is_whole) = (q.shape()[3], width.is_multiple_of(2 * PIECE_CHANNELS as usize));
    rows::has_pieces(q, size) && is_whole && size <= MAX_GROUP_IN_PIECES && rows <= MAX_ROWS_IN_PIECES
}

/// Both sides have these teams, so that their partial sums are added up together.
fn teams(device: &DeviceProperties, shape: &RotaryShape, rows: usize) -> (Teams, Parts) {
    let teams = Teams::new(device, [rows, 1, shape.size], shape.in_pieces, 1, shape.options.eps);
    let count = if shape.in_pieces { teams.blocks } else { teams.walk.walkers as usize };
    (teams, Parts { count, channels: shape.size })
}

pub(super) fn scratch_bytes(device: &DeviceProperties, shape: &RotaryShape) -> usize {
    2 * teams(device, shape, shape.rows).1.plane_bytes()
}

fn heads(view: RawView) -> HeadRows {
    let &[batch_stride, row_stride, head_stride, channel_stride] = view.strides() else { unreachable!("it has heads") };
    let tokens = ChannelRows { data: view.ptr, batch_stride, row_stride, channel_stride, dtype: view.dtype().tag() };
    HeadRows { tokens, head_stride }
}

/// One row of the batch serves all.
fn angles(view: RawView) -> ChannelRows {
    ChannelRows { batch_stride: if view.shape()[0] > 1 { view.strides()[0] } else { 0 }, ..rows::rows(view) }
}

pub(super) unsafe fn run(stream: &Stream, device: &DeviceProperties, shape: &RotaryShape, pass: &Pass) -> Result<()> {
    let in_runs = shape.in_pieces && !(pass.is_backward && pass.sides.iter().any(|side| side.weight.is_some()));
    let (run, totals) = (if in_runs { ROPE_RUN as usize } else { 1 }, pass.sides.map(|side| side.d_weight));
    let rows = pass.sides.map(|side| side.x.shape()[0] * side.x.shape()[1] * side.x.shape()[2].div_ceil(run));
    let (teams, parts) = teams(device, shape, rows[0].max(rows[1]));
    let teams = if in_runs { teams.spread() } else { teams };
    let places = parts.places(pass.scratch, &totals);
    let params = RopeParams {
        sides: [0, 1].map(|i| {
            let side = &pass.sides[i];
            RopeSide {
                x: heads(side.x),
                out: heads(side.out),
                dx: side.dx.map(heads).unwrap_or_default(),
                weight: rows_or_null(side.weight),
                parts: places[i],
                walk: Walk { rows: rows[i] as i64, ..teams.walk },
                heads: side.x.shape()[2].max(1) as i64,
            }
        }),
        cos: angles(pass.cos),
        sin: angles(pass.sin),
        tokens: pass.cos.shape()[1] as i64,
        half: (pass.cos.shape()[2] / 2) as i32,
        zero_centered: shape.options.zero_centered,
    };
    let is_all_bf16 = [pass.sides[0].x, pass.cos, pass.sin].iter().all(|view| view.dtype() == DType::BF16);
    let kernels = match (pass.is_backward, in_runs) {
        (false, true) if is_all_bf16 && teams.walk.team <= SPREAD_THREADS => [&LAYER_ROTARY_FORWARD_ALL_BF16; 3],
        (false, _) => [&LAYER_ROTARY_FORWARD_BF16, &LAYER_ROTARY_FORWARD_FP16, &LAYER_ROTARY_FORWARD_ANY],
        (true, true) => [&LAYER_ROTARY_TRANSPOSED_BF16, &LAYER_ROTARY_TRANSPOSED_FP16, &LAYER_ROTARY_BACKWARD_ANY],
        (true, false) => [&LAYER_ROTARY_BACKWARD_BF16, &LAYER_ROTARY_BACKWARD_FP16, &LAYER_ROTARY_BACKWARD_ANY],
    };
    let mut launch = teams.launch(if shape.in_pieces && !in_runs { 2 * ROPE_RING as usize } else { 0 });
    launch.grid[1] = 2;
    // SAFETY: the caller's promises, and a team stays within its side's heads. The scratch has a row of each plane for
    // each block or walker, which writes all of it.
    unsafe {
        stream.launch(kernel_for(&pass.sides[0].x, shape.in_pieces, kernels), launch, &params)?;
        parts.add_up(stream, pass.scratch, &totals)
    }
}
