//! KDA's launches: one fused scan each way, with small kernels before and after it.

use super::super::call::{BackwardCall, Call, ForwardCall};
use super::super::recurrence::recurrence;
use super::maps::{dense_rows, input_maps};
use super::pass::{Pass, helper_grid, values_first};
use super::plan::KdaScratch;
use crate::kernels::delta_rule::hopper::{
    BACKWARD_THREADS, FIRST_PASS, FORWARD_THREADS, GateSumParams, HELPER_THREADS, Mode, SECOND_PASS,
    ScanBackwardParams, ScanForwardParams,
};
use crate::kernels::{
    KDA_HOPPER_BACKWARD, KDA_HOPPER_BACKWARD_SUMMARY, KDA_HOPPER_FORWARD, KDA_HOPPER_FORWARD_GENERAL,
    KDA_HOPPER_SUM_GATES, KDA_HOPPER_SUMMARY,
};
use crate::ops::params::{dense_array, panel_map};
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

fn mode(call: &Call) -> Mode {
    Mode { whole_states: call.shape.batch_invariant.into(), always_steep: call.always_steep().into() }
}

/// # Safety
/// As for [`super::forward`].
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    let shape = &call.shape;
    let (pass, boundaries) = Pass::forward(stream, gpu, shape, out);
    let Pass { cutting, ref tables, records, .. } = pass;

    let mut scan = ScanForwardParams {
        inputs: recurrence(call),
        values_first: values_first([call.initial_state, out.final_state, out.intermediate_states]).into(),
        maps: input_maps(stream, call)?,
        v: panel_map(stream, &call.v)?,
        o: dense_rows(stream, shape, shape.value_heads, shape.dtype, out.o.ptr)?,
        initial_state: RawView::ptr_or_null(&call.initial_state),
        boundaries,
        transitions: tables.transitions,
        marks: pass.precise.marks(DevicePtr::NULL),
        segments: tables.segments,
        final_state: RawView::ptr_or_null(&out.final_state),
        records,
        beta_active: RawView::ptr_or_null(&out.beta_active),
        intermediate_states: RawView::ptr_or_null(&out.intermediate_states),
        intermediate_chunks: out.intermediate_states.map_or(0, |states| states.shape()[0] * states.shape()[1]) as i32,
        mode: mode(call),
        ..Default::default()
    };
    let kernel =
        if shape.large_beta || shape.batch_invariant { &KDA_HOPPER_FORWARD_GENERAL } else { &KDA_HOPPER_FORWARD };

    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape. The schedule comes
    // first, and keeps every segment inside the tokens and the bounds of the cutting.
    unsafe {
        pass.schedule(call)?;
        if cutting.max_cuts > 0 {
            let pieces = ScanForwardParams { segments: tables.cuts, pass: FIRST_PASS, ..scan };
            for kernel in [&KDA_HOPPER_SUMMARY, kernel] {
                pass.overlap(kernel, pass.scan_grid(cutting.max_cuts, FORWARD_THREADS), &pieces)?;
            }
            pass.chain(boundaries, false)?;
            scan.pass = SECOND_PASS;
        }
        pass.overlap(kernel, pass.scan_grid(cutting.max_segments, FORWARD_THREADS), &scan)?;
        pass.finish_forward(call, out)
    }
}

/// # Safety
/// As for [`super::backward`].
pub(super) unsafe fn backward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &BackwardCall) -> Result<()> {
    let shape = &call.shape;
    let pass = Pass::backward(stream, gpu, shape, out);
    let Pass { cutting, ref tables, records, .. } = pass;
    let KdaScratch { boundaries, slice_states, gate_sums, parts, precise } =
        KdaScratch::carve(&mut Arena::new(out.workspace), shape, gpu, &cutting);
    let marks = pass.precise.marks(precise.progress);

    let [dq, dk] = pass.key_gradients(&parts, out)?;
    let scan = ScanBackwardParams {
        inputs: recurrence(call),
        values_first: values_first([call.initial_state, out.d_final_state, out.d_initial_state]).into(),
        maps: input_maps(stream, call)?,
        d_o: panel_map(stream, &out.d_o)?,
        dq,
        dk,
        dv: dense_rows(stream, shape, shape.value_heads, shape.dtype, out.dv.ptr)?,
        dg: dense_rows(stream, shape, shape.value_heads, shape.gate_dtype, out.dg.ptr)?,
        segments: tables.segments,
        segment_count: cutting.max_segments as i32,
        cuts: tables.cuts,
        slice_states,
        mode: mode(call),
        records,
        d_final_state: RawView::ptr_or_null(&out.d_final_state),
        d_initial_state: RawView::ptr_or_null(&out.d_initial_state),
        boundaries,
        gate_sums,
        d_beta: dense_array(&Some(out.d_beta)),
        marks,
    };
    let gates = GateSumParams {
        gate_sums,
        d_dt_bias: dense_array(&out.d_dt_bias),
        d_a_log: dense_array(&out.d_a_log),
        rows: cutting.backward_walks() as i32,
        heads: shape.value_heads as i32,
        marked: pass.marked_shares(scan.inputs, marks, &precise),
    };

    // SAFETY: the caller vouches for the call's tensors and for the tape, and the rest was carved for this shape.
    unsafe {
        let mut chained = false;
        if cutting.max_cuts > 0 {
            let grid = pass.scan_grid(cutting.max_cuts, BACKWARD_THREADS);
            stream.launch(&KDA_HOPPER_BACKWARD_SUMMARY, grid, &scan)?;
            chained = pass.chain(boundaries, true)?;
        }
        let grid = pass.scan_grid(cutting.backward_walks(), BACKWARD_THREADS);
        stream.launch_with(&KDA_HOPPER_BACKWARD, grid, &scan, chained)?;
        pass.sum_parts(&parts, out)?;
        pass.precise.backward(stream, gpu, call, out, &precise)?;
        if out.d_dt_bias.is_some() || out.d_a_log.is_some() {
            let grid = helper_grid([shape.value_heads, 1], HELPER_THREADS / 32 * size_of::<f32>() as i32);
            stream.launch(&KDA_HOPPER_SUM_GATES, grid, &gates)?;
        }
        Ok(())
    }
}
