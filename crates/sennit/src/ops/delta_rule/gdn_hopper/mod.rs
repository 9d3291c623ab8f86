//! Launches the kernels tuned for H100 on a call with a scalar gate. The forward prepares all chunks at once and then
//! scans them. The backward scans them and then finds all gradients at once.

mod plan;

use self::plan::{BackwardScratch, ForwardScratch, Prepared, Tape};
use super::call::{BackwardCall, Call, ForwardCall, Shape};
use super::hopper::maps::dense_rows;
use super::hopper::pass::{Pass, helper_grid, values_first};
use super::hopper::plan::Cutting;
use super::recurrence::recurrence;
use crate::device::Launch;
use crate::kernels::delta_rule::hopper::gdn::{
    GRADIENT_THREADS, GdnGateSumParams, GdnGradientParams, GdnListParams, GdnPrepareParams, GdnScanParams,
    PREPARE_HEADS, PREPARE_SHARED_BYTES, PREPARE_THREADS, SCAN_THREADS,
};
use crate::kernels::delta_rule::hopper::{HELPER_THREADS, SCAN_SHARED_BYTES};
use crate::kernels::{
    GDN_HOPPER_BACKWARD, GDN_HOPPER_BACKWARD_SUMMARY, GDN_HOPPER_FORWARD, GDN_HOPPER_GRADIENTS, GDN_HOPPER_LIST,
    GDN_HOPPER_PREPARE, GDN_HOPPER_SUM_GATES, GDN_HOPPER_SUMMARY,
};
use crate::ops::params::{dense_array, panel_map};
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

pub(super) fn tape_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| Tape::carve(arena, shape, &Cutting::choose(shape, gpu)))
}

pub(super) fn forward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties, taped: bool) -> usize {
    let tape = taped.then_some(DevicePtr::NULL);
    Arena::measure(|arena| ForwardScratch::carve(arena, shape, &Cutting::choose(shape, gpu), tape))
}

pub(super) fn backward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| BackwardScratch::carve(arena, shape, &Cutting::choose(shape, gpu)))
}

/// Scans every segment, after the summaries of those that are pieces.
///
/// # Safety
/// The tables and operands are filled, and all that `params` names is alive and was sized for this pass.
unsafe fn scan(pass: &Pass<'_>, params: &GdnScanParams, backward: bool) -> Result<()> {
    let (summary, jobs, whole) = if backward {
        (&GDN_HOPPER_BACKWARD_SUMMARY, 1, &GDN_HOPPER_BACKWARD)
    } else {
        (&GDN_HOPPER_SUMMARY, 2, &GDN_HOPPER_FORWARD)
    };
    let Cutting { max_cuts, max_segments, .. } = pass.cutting;
    // SAFETY: the caller vouches for the buffers, and the schedule keeps every segment inside them.
    unsafe {
        if max_cuts > 0 {
            let pieces = GdnScanParams { segments: pass.tables.cuts, ..*params };
            pass.stream.launch(summary, pass.scan_grid(max_cuts, jobs, SCAN_THREADS), &pieces)?;
            pass.chain(params.boundaries, backward)?;
        }
        pass.stream.launch(whole, pass.scan_grid(max_segments, 1, SCAN_THREADS), params)
    }
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    let shape = &call.shape;
    let cutting = Cutting::choose(shape, gpu);
    let ForwardScratch { tape: Tape { prepared: Prepared { tables, chunks, operands }, history }, boundaries } =
        ForwardScratch::carve(&mut Arena::new(out.workspace), shape, &cutting, out.tape);
    let pass = Pass { stream, gpu, shape, cutting, tables: &tables };
    let (inputs, q, k) = (recurrence(call), panel_map(stream, &call.q)?, panel_map(stream, &call.k)?);

    let list = GdnListParams { segments: tables.segments, chunks, sequences: shape.sequences as i32 };
    let prepare = GdnPrepareParams {
        inputs,
        q,
        k,
        chunks,
        operands,
        beta_active: RawView::ptr_or_null(&out.beta_active),
        taped: out.tape.is_some().into(),
    };
    let prepare_grid = Launch {
        grid: [chunks.count as usize * shape.key_heads, shape.group().div_ceil(PREPARE_HEADS as usize), 1],
        ..Launch::linear(1, PREPARE_THREADS as usize, PREPARE_SHARED_BYTES as usize)
    };
    let params = GdnScanParams {
        inputs,
        values_first: values_first([call.initial_state, out.final_state, out.intermediate_states]).into(),
        q,
        k,
        x: panel_map(stream, &call.v)?,
        out: dense_rows(stream, shape, shape.value_heads, shape.dtype, out.o.ptr)?,
        segments: tables.segments,
        operands,
        first_state: RawView::ptr_or_null(&call.initial_state),
        last_state: RawView::ptr_or_null(&out.final_state),
        boundaries,
        transitions: tables.transitions,
        saved: history,
        intermediate_states: RawView::ptr_or_null(&out.intermediate_states),
        intermediate_chunks: out.intermediate_states.map_or(0, |states| states.shape()[0] * states.shape()[1]) as i32,
    };

    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape. The schedule comes
    // first, and keeps every segment inside the tokens and the bounds of the cutting.
    unsafe {
        pass.schedule(call)?;
        if shape.packed {
            stream.launch(&GDN_HOPPER_LIST, helper_grid([cutting.max_segments, 1], 0), &list)?;
        }
        stream.launch(&GDN_HOPPER_PREPARE, prepare_grid, &prepare)?;
        scan(&pass, &params, false)?;
        pass.clear_outside([out.o].into_iter().chain(out.beta_active))
    }
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &BackwardCall) -> Result<()> {
    let shape = &call.shape;
    let cutting = Cutting::choose(shape, gpu);
    let Tape { prepared: Prepared { tables, chunks, operands }, history } =
        Tape::carve(&mut Arena::new(out.tape), shape, &cutting);
    let BackwardScratch { boundaries, d_states, gate_sums } =
        BackwardScratch::carve(&mut Arena::new(out.workspace), shape, &cutting);
    let pass = Pass { stream, gpu, shape, cutting, tables: &tables };
    let (inputs, q, k) = (recurrence(call), panel_map(stream, &call.q)?, panel_map(stream, &call.k)?);
    let sums_gates = out.d_dt_bias.is_some() || out.d_a_log.is_some();

    let params = GdnScanParams {
        inputs,
        values_first: values_first([call.initial_state, out.d_final_state, out.d_initial_state]).into(),
        q,
        k,
        x: panel_map(stream, &out.d_o)?,
        out: dense_rows(stream, shape, shape.value_heads, shape.dtype, out.dv.ptr)?,
        segments: tables.segments,
        operands,
        first_state: RawView::ptr_or_null(&out.d_final_state),
        last_state: RawView::ptr_or_null(&out.d_initial_state),
        boundaries,
        saved: d_states,
        ..Default::default()
    };
    let gradients = GdnGradientParams {
        inputs,
        q,
        k,
        d_o: params.x,
        dv: params.out.map,
        dq: dense_rows(stream, shape, shape.key_heads, shape.dtype, out.dq.ptr)?,
        dk: dense_rows(stream, shape, shape.key_heads, shape.dtype, out.dk.ptr)?,
        chunks,
        operands,
        history,
        d_states,
        dg: dense_array(&Some(out.dg)),
        d_beta: dense_array(&Some(out.d_beta)),
        gate_sums: if sums_gates { gate_sums } else { DevicePtr::NULL },
    };
    let blocks = (chunks.count as usize * shape.key_heads).min(gpu.multiprocessors);
    let gradient_grid = Launch::linear(blocks, GRADIENT_THREADS as usize, SCAN_SHARED_BYTES as usize);
    let gates = GdnGateSumParams {
        chunks,
        gate_sums,
        d_dt_bias: dense_array(&out.d_dt_bias),
        d_a_log: dense_array(&out.d_a_log),
        heads: shape.value_heads as i32,
    };

    // SAFETY: the caller vouches for the call's tensors and for the tape, and the rest was carved for this shape.
    unsafe {
        scan(&pass, &params, true)?;
        stream.launch(&GDN_HOPPER_GRADIENTS, gradient_grid, &gradients)?;
        if sums_gates {
            let grid = helper_grid([shape.value_heads, 1], HELPER_THREADS / 32 * size_of::<[f32; 2]>() as i32);
            stream.launch(&GDN_HOPPER_SUM_GATES, grid, &gates)?;
        }
        pass.clear_outside([out.dq, out.dk, out.dv, out.dg, out.d_beta])
    }
}
