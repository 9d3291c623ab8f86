//! Launches the chunked kernels for any GPU. The forward prepares all chunks at once and then scans them. The backward
//! scans them and then finds all gradients at once.

use super::super::call::{BackwardCall, CHUNK, Call, ForwardCall, Shape};
use super::super::recurrence::recurrence;
use super::{carve_table, fill_table, intermediate_count, state_strides, sum_gates, wants_gate_sums};
use crate::device::{Kernel, Launch};
use crate::kernels::delta_rule::portable::chunked::{
    CHANNEL_THREADS, ChunkedGradientParams, ChunkedPrepareParams, ChunkedScanParams, GDN_OPERAND_BYTES,
    GDN_PREPARE_BYTES, GDN_PREPARE_HEADS, GDN_PREPARE_THREADS, GDN_SCAN_BYTES, GRADIENT_BYTES, KDA_OPERAND_BYTES,
    KDA_PREPARE_BYTES, KDA_SCAN_BYTES, LEAST_HEAD_SIZE, MOST_KEYS, SCAN_WARPS, STRIP_HISTORY_BYTES, STRIP_STATE_BYTES,
};
use crate::kernels::{
    GDN_PORTABLE_FORWARD, GDN_PORTABLE_GRADIENTS, GDN_PORTABLE_PREPARE, GDN_PORTABLE_REVERSE, KDA_PORTABLE_FORWARD,
    KDA_PORTABLE_GRADIENTS, KDA_PORTABLE_PREPARE, KDA_PORTABLE_REVERSE,
};
use crate::ops::params::{dense_array, token_rows};
use crate::tensor::{Arena, RawView};
use crate::{DType, DevicePtr, Result, Stream};

pub(super) fn serves(shape: &Shape) -> bool {
    let least = LEAST_HEAD_SIZE as usize;
    let sized = (least..=MOST_KEYS as usize).contains(&shape.key_size) && shape.value_size >= least;
    shape.dtype == DType::BF16 && sized && scan_grid(shape).grid[0] <= i32::MAX as usize
}

/// What differs between the two rules.
struct Kernels {
    prepare: &'static Kernel<ChunkedPrepareParams>,
    forward: &'static Kernel<ChunkedScanParams>,
    reverse: &'static Kernel<ChunkedScanParams>,
    gradients: &'static Kernel<ChunkedGradientParams>,
    operand_bytes: i32,
    scan_shared_bytes: i32,
}

static GDN: Kernels = Kernels {
    prepare: &GDN_PORTABLE_PREPARE,
    forward: &GDN_PORTABLE_FORWARD,
    reverse: &GDN_PORTABLE_REVERSE,
    gradients: &GDN_PORTABLE_GRADIENTS,
    operand_bytes: GDN_OPERAND_BYTES,
    scan_shared_bytes: GDN_SCAN_BYTES,
};
static KDA: Kernels = Kernels {
    prepare: &KDA_PORTABLE_PREPARE,
    forward: &KDA_PORTABLE_FORWARD,
    reverse: &KDA_PORTABLE_REVERSE,
    gradients: &KDA_PORTABLE_GRADIENTS,
    operand_bytes: KDA_OPERAND_BYTES,
    scan_shared_bytes: KDA_SCAN_BYTES,
};

fn kernels(shape: &Shape) -> &'static Kernels {
    if shape.scalar_gate { &GDN } else { &KDA }
}

/// Of 16 values, which one warp scans.
fn strips(shape: &Shape) -> usize {
    shape.value_size.div_ceil(16)
}

/// One for each chunk and value head.
fn records(shape: &Shape) -> usize {
    shape.chunk_capacity() * shape.value_heads
}

struct Tape {
    table: DevicePtr,
    operands: DevicePtr,
    /// Null if no backward will follow. The rest then lies in the workspace.
    history: DevicePtr,
}

impl Tape {
    fn carve(arena: &mut Arena, shape: &Shape, taped: bool) -> Self {
        let history_bytes = records(shape) * strips(shape) * STRIP_HISTORY_BYTES as usize;
        Self {
            table: carve_table(arena, shape),
            operands: arena.take_bytes(records(shape) * kernels(shape).operand_bytes as usize),
            history: if taped { arena.take_bytes(history_bytes) } else { DevicePtr::NULL },
        }
    }
}

struct BackwardScratch {
    d_states: DevicePtr,
    gate_partials: DevicePtr,
    group_sums: DevicePtr,
}

impl BackwardScratch {
    fn carve(arena: &mut Arena, shape: &Shape) -> Self {
        let sums = shape.chunk_capacity() * shape.key_heads * 2 * CHUNK * MOST_KEYS as usize;
        Self {
            d_states: arena.take_bytes(records(shape) * strips(shape) * STRIP_STATE_BYTES as usize),
            gate_partials: arena.take::<f32>(records(shape) * 2 * shape.gate_size()),
            group_sums: if shape.scalar_gate || shape.group() == 1 { DevicePtr::NULL } else { arena.take::<f32>(sums) },
        }
    }
}

pub(super) fn tape_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| Tape::carve(arena, shape, true))
}

pub(super) fn untaped_workspace_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| Tape::carve(arena, shape, false))
}

pub(super) fn backward_workspace_bytes(shape: &Shape) -> usize {
    Arena::measure(|arena| BackwardScratch::carve(arena, shape))
}

fn prepare_grid(shape: &Shape) -> Launch {
    if !shape.scalar_gate {
        return Launch::linear(records(shape), CHANNEL_THREADS as usize, KDA_PREPARE_BYTES as usize);
    }
    Launch {
        grid: [shape.chunk_capacity() * shape.key_heads, shape.group().div_ceil(GDN_PREPARE_HEADS as usize), 1],
        block: [GDN_PREPARE_THREADS as usize, 1, 1],
        shared_bytes: GDN_PREPARE_BYTES as usize,
    }
}

fn scan_grid(shape: &Shape) -> Launch {
    let warps = SCAN_WARPS as usize;
    let blocks = shape.sequences * shape.value_heads * strips(shape).div_ceil(warps);
    Launch::linear(blocks, 32 * warps, kernels(shape).scan_shared_bytes as usize)
}

/// # Safety
/// As for [`super::forward`], on a shape that this module [`serves`].
pub(super) unsafe fn forward(stream: &Stream, call: &Call, out: &ForwardCall) -> Result<()> {
    let (shape, kernels, inputs) = (&call.shape, kernels(&call.shape), recurrence(call));
    let Tape { table, operands, history } =
        Tape::carve(&mut Arena::new(out.tape.unwrap_or(out.workspace)), shape, out.tape.is_some());
    let prepare = ChunkedPrepareParams { inputs, table, operands, beta_active: RawView::ptr_or_null(&out.beta_active) };
    let (state_key_stride, state_value_stride) =
        state_strides(&[call.initial_state, out.final_state, out.intermediate_states]);
    let scan = ChunkedScanParams {
        inputs,
        table,
        operands,
        source: inputs.v,
        first_state: RawView::ptr_or_null(&call.initial_state),
        last_state: RawView::ptr_or_null(&out.final_state),
        result: out.o.ptr,
        saved: history,
        intermediate_states: RawView::ptr_or_null(&out.intermediate_states),
        intermediate_count: intermediate_count(shape, out),
        state_value_stride,
        state_key_stride,
    };
    // SAFETY: the caller's promises, and the table keeps every sequence within the tokens and the tape's chunks.
    unsafe {
        fill_table(stream, call, table)?;
        stream.launch(kernels.prepare, prepare_grid(shape), &prepare)?;
        stream.launch(kernels.forward, scan_grid(shape), &scan)
    }
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(stream: &Stream, call: &Call, out: &BackwardCall) -> Result<()> {
    let (shape, kernels, inputs) = (&call.shape, kernels(&call.shape), recurrence(call));
    let Tape { table, operands, history } = Tape::carve(&mut Arena::new(out.tape), shape, true);
    let BackwardScratch { d_states, gate_partials, group_sums } =
        BackwardScratch::carve(&mut Arena::new(out.workspace), shape);
    let (state_key_stride, state_value_stride) = state_strides(&[out.d_final_state, out.d_initial_state]);
    let scan = ChunkedScanParams {
        inputs,
        table,
        operands,
        source: token_rows(&out.d_o),
        first_state: RawView::ptr_or_null(&out.d_final_state),
        last_state: RawView::ptr_or_null(&out.d_initial_state),
        result: out.dv.ptr,
        saved: d_states,
        state_value_stride,
        state_key_stride,
        ..Default::default()
    };
    let gradients = ChunkedGradientParams {
        inputs,
        table,
        operands,
        history,
        d_states,
        d_o: scan.source,
        dv: token_rows(&out.dv),
        dq: out.dq.ptr,
        dk: out.dk.ptr,
        dg: dense_array(&Some(out.dg)),
        d_beta: dense_array(&Some(out.d_beta)),
        gate_partials: if wants_gate_sums(out) { gate_partials } else { DevicePtr::NULL },
        group_sums,
    };
    let blocks = shape.chunk_capacity() * shape.key_heads;
    let gradient_grid = Launch::linear(blocks, CHANNEL_THREADS as usize, GRADIENT_BYTES as usize);
    // SAFETY: the caller's promises. Each kernel reads only what the forward or an earlier one of these wrote.
    unsafe {
        stream.launch(kernels.reverse, scan_grid(shape), &scan)?;
        stream.launch(kernels.gradients, gradient_grid, &gradients)?;
        sum_gates(stream, call, out, table, gate_partials, shape.gate_size())
    }
}
