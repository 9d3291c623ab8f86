//! The gated delta rule's launches. The forward is one scan. The backward scans, and then finds all gradients at once.

use super::super::call::{BackwardCall, Call, ForwardCall};
use super::super::recurrence::recurrence;
use super::maps::dense_rows;
use super::pass::{Pass, helper_grid, values_first};
use super::plan::{Cutting, GdnScratch};
use crate::device::Launch;
use crate::kernels::delta_rule::hopper::gdn::{
    GRADIENT_THREADS, GdnGateSumParams, GdnGradientParams, GdnListParams, GdnScanParams, SCAN_THREADS,
};
use crate::kernels::delta_rule::hopper::{HELPER_THREADS, SCAN_SHARED_BYTES};
use crate::kernels::{
    GDN_HOPPER_BACKWARD, GDN_HOPPER_FORWARD, GDN_HOPPER_GRADIENTS, GDN_HOPPER_LIST, GDN_HOPPER_SUM_GATES,
};
use crate::ops::params::{dense_array, panel_map};
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

/// Scans every segment, in two passes if some are pieces.
///
/// # Safety
/// The tables are filled, and all that `params` names is alive and was sized for this pass.
unsafe fn scan(pass: &Pass<'_>, params: &GdnScanParams, backward: bool) -> Result<()> {
    let kernel = if backward { &GDN_HOPPER_BACKWARD } else { &GDN_HOPPER_FORWARD };
    let Cutting { max_cuts, max_segments, .. } = pass.cutting;
    // SAFETY: the caller vouches for the buffers, and the schedule keeps every segment inside them.
    unsafe {
        if max_cuts > 0 {
            let pieces = GdnScanParams { segments: pass.tables.cuts, first_pass: 1, ..*params };
            pass.stream.launch(kernel, pass.scan_grid(max_cuts, 1, SCAN_THREADS), &pieces)?;
            pass.chain(params.boundaries, backward)?;
        }
        pass.stream.launch(kernel, pass.scan_grid(max_segments, 1, SCAN_THREADS), params)
    }
}

/// # Safety
/// As for [`super::forward`].
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    let shape = &call.shape;
    let (pass, boundaries) = Pass::forward(stream, gpu, shape, out);
    let Pass { ref tables, records: history, .. } = pass;
    let (inputs, q, k) = (recurrence(call), panel_map(stream, &call.q)?, panel_map(stream, &call.k)?);

    let params = GdnScanParams {
        inputs,
        values_first: values_first([call.initial_state, out.final_state, out.intermediate_states]).into(),
        q,
        k,
        x: panel_map(stream, &call.v)?,
        out: dense_rows(stream, shape, shape.value_heads, shape.dtype, out.o.ptr)?,
        segments: tables.segments,
        first_state: RawView::ptr_or_null(&call.initial_state),
        last_state: RawView::ptr_or_null(&out.final_state),
        boundaries,
        transitions: tables.transitions,
        saved: history,
        beta_active: RawView::ptr_or_null(&out.beta_active),
        intermediate_states: RawView::ptr_or_null(&out.intermediate_states),
        intermediate_chunks: out.intermediate_states.map_or(0, |states| states.shape()[0] * states.shape()[1]) as i32,
        ..Default::default()
    };

    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape. The schedule comes
    // first, and keeps every segment inside the tokens and the bounds of the cutting.
    unsafe {
        pass.schedule(call)?;
        scan(&pass, &params, false)?;
        pass.clear_outside([out.o].into_iter().chain(out.beta_active))
    }
}

/// # Safety
/// As for [`super::backward`].
pub(super) unsafe fn backward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &BackwardCall) -> Result<()> {
    let shape = &call.shape;
    let pass = Pass::backward(stream, gpu, shape, out);
    let Pass { cutting, ref tables, records: history, .. } = pass;
    let GdnScratch { boundaries, chunks, d_states, factors, gate_sums } =
        GdnScratch::carve(&mut Arena::new(out.workspace), shape, &cutting);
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
        factors,
        first_state: RawView::ptr_or_null(&out.d_final_state),
        last_state: RawView::ptr_or_null(&out.d_initial_state),
        boundaries,
        saved: d_states,
        ..Default::default()
    };
    let list = GdnListParams { segments: tables.segments, chunks, sequences: shape.sequences as i32 };
    let gradients = GdnGradientParams {
        inputs,
        q,
        k,
        d_o: params.x,
        dv: params.out.map,
        dq: dense_rows(stream, shape, shape.key_heads, shape.dtype, out.dq.ptr)?,
        dk: dense_rows(stream, shape, shape.key_heads, shape.dtype, out.dk.ptr)?,
        chunks,
        factors,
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
        if shape.packed {
            stream.launch(&GDN_HOPPER_LIST, helper_grid([cutting.max_segments, 1], 0), &list)?;
        }
        scan(&pass, &params, true)?;
        stream.launch(&GDN_HOPPER_GRADIENTS, gradient_grid, &gradients)?;
        if sums_gates {
            let grid = helper_grid([shape.value_heads, 1], HELPER_THREADS / 32 * size_of::<[f32; 2]>() as i32);
            stream.launch(&GDN_HOPPER_SUM_GATES, grid, &gates)?;
        }
        pass.clear_outside([out.dq, out.dk, out.dv, out.dg, out.d_beta])
    }
}
