//! The gated delta rule's launches: one fused scan each way, in two passes if some sequences are cut.

use super::super::call::{BackwardCall, Call, ForwardCall};
use super::super::recurrence::recurrence;
use super::maps::dense_rows;
use super::pass::{Pass, values_first};
use super::plan::{Cutting, GdnScratch};
use crate::device::Launch;
use crate::kernels::delta_rule::hopper::gdn::{GdnBackwardParams, GdnGateSumParams, GdnScanParams, SCAN_THREADS};
use crate::kernels::delta_rule::hopper::{FIRST_PASS, SECOND_PASS};
use crate::kernels::{GDN_HOPPER_BACKWARD, GDN_HOPPER_BACKWARD_SUMMARY, GDN_HOPPER_FORWARD, GDN_HOPPER_SUM_GATES};
use crate::ops::params::{dense_array, panel_map};
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

/// What both directions tell a scan that reads `x` and writes `out`.
fn scan_params(pass: &Pass<'_>, call: &Call, x: &RawView, out: &RawView) -> Result<GdnScanParams> {
    let Pass { stream, shape, .. } = *pass;
    Ok(GdnScanParams {
        inputs: recurrence(call),
        q: panel_map(stream, &call.q)?,
        k: panel_map(stream, &call.k)?,
        x: panel_map(stream, x)?,
        out: dense_rows(stream, shape, shape.value_heads, shape.dtype, out.ptr)?,
        segments: pass.tables.segments,
        transitions: pass.tables.transitions,
        history: pass.records,
        ..Default::default()
    })
}

/// # Safety
/// As for [`super::forward`].
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    let (pass, boundaries) = Pass::forward(stream, gpu, &call.shape, out);
    let Cutting { max_cuts, max_segments, .. } = pass.cutting;
    // A dense batch's first launch finds its segments by itself, and so does not wait for the schedule.
    let first_table = |table| if call.shape.packed { table } else { DevicePtr::NULL };
    let mut params = GdnScanParams {
        values_first: values_first([call.initial_state, out.final_state, out.intermediate_states]).into(),
        first_state: RawView::ptr_or_null(&call.initial_state),
        last_state: RawView::ptr_or_null(&out.final_state),
        boundaries,
        beta_active: RawView::ptr_or_null(&out.beta_active),
        intermediate_states: RawView::ptr_or_null(&out.intermediate_states),
        intermediate_chunks: out.intermediate_states.map_or(0, |states| states.shape()[0] * states.shape()[1]) as i32,
        marks: pass.precise.marks(DevicePtr::NULL),
        ..scan_params(&pass, call, &call.v, &out.o)?
    };
    if let Some(pool) = out.pool {
        params.values_first = values_first([Some(pool.states), None, None]).into();
        (params.last_state, params.slot_stride) = (pool.states.ptr, pool.states.strides()[0]);
        (params.passages, params.ahead) = (pool.passages, gpu.multiprocessors as i32 / 2);
    }

    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape. The schedule comes
    // first, and keeps every segment inside the tokens and the bounds of the cutting.
    unsafe {
        pass.schedule(call)?;
        if max_cuts > 0 {
            let pieces = GdnScanParams { segments: first_table(pass.tables.cuts), pass: FIRST_PASS, ..params };
            pass.overlap(&GDN_HOPPER_FORWARD, pass.scan_grid(max_cuts, SCAN_THREADS), &pieces)?;
            pass.chain(boundaries, false)?;
            params.pass = SECOND_PASS;
        } else {
            params.segments = first_table(params.segments);
        }
        pass.overlap(&GDN_HOPPER_FORWARD, pass.scan_grid(max_segments, SCAN_THREADS), &params)?;
        pass.finish_forward(call, out)
    }
}

/// # Safety
/// As for [`super::backward`].
pub(super) unsafe fn backward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &BackwardCall) -> Result<()> {
    let shape = &call.shape;
    let pass = Pass::backward(stream, gpu, shape, out);
    let Cutting { max_cuts, max_segments, .. } = pass.cutting;
    let GdnScratch { boundaries, slice_states, parts, precise, gate_sums, chunks_sent, blocks_started, tally_bytes } =
        GdnScratch::carve(&mut Arena::new(out.workspace), shape, gpu, &pass.cutting);
    let marks = pass.precise.marks(precise.progress);
    let sums_gates = out.d_dt_bias.is_some() || out.d_a_log.is_some();

    let scan = GdnScanParams {
        values_first: values_first([call.initial_state, out.d_final_state, out.d_initial_state]).into(),
        first_state: RawView::ptr_or_null(&out.d_final_state),
        last_state: RawView::ptr_or_null(&out.d_initial_state),
        boundaries,
        slice_states,
        marks,
        ..scan_params(&pass, call, &out.d_o, &out.dv)?
    };
    let [dq, dk] = pass.key_gradients(&parts, out)?;
    let sharing = shape.group() / parts.count;
    let params = GdnBackwardParams {
        scan,
        segment_count: max_segments as i32,
        cuts: pass.tables.cuts,
        dq,
        dk,
        sharing: sharing as i32,
        dg: dense_array(&Some(out.dg)),
        d_beta: dense_array(&Some(out.d_beta)),
        gate_sums: if sums_gates { gate_sums } else { DevicePtr::NULL },
        chunks_sent,
        blocks_started,
    };
    let gates = GdnGateSumParams {
        gate_sums,
        rows: pass.cutting.backward_walks() as i32,
        d_dt_bias: dense_array(&out.d_dt_bias),
        d_a_log: dense_array(&out.d_a_log),
        marked: pass.marked_shares(scan.inputs, marks, &precise),
    };

    // SAFETY: the caller vouches for the call's tensors and for the tape, and the rest was carved for this shape.
    unsafe {
        let mut chained = false;
        if max_cuts > 0 {
            let tally_count = (tally_bytes / size_of::<u32>()) as i32;
            let pieces = GdnScanParams { segments: pass.tables.cuts, tallies: gate_sums, tally_count, ..scan };
            stream.launch(&GDN_HOPPER_BACKWARD_SUMMARY, pass.scan_grid(max_cuts, SCAN_THREADS), &pieces)?;
            chained = pass.chain(boundaries, true)?;
        } else if sharing > 1 || sums_gates {
            stream.zero(gate_sums, tally_bytes)?;
        }
        let grid = pass.scan_grid(pass.cutting.backward_walks(), SCAN_THREADS);
        stream.launch_with(&GDN_HOPPER_BACKWARD, grid, &params, chained)?;
        pass.sum_parts(&parts, out)?;
        pass.precise.backward(stream, gpu, call, out, &precise)?;
        if sums_gates {
            stream.launch(&GDN_HOPPER_SUM_GATES, Launch::linear(shape.value_heads, 32, 0), &gates)?;
        }
        Ok(())
    }
}
