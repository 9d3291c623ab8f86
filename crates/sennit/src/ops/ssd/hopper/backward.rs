//! The backward: a scan for dX, the gradient kernel for the rest, and the sums of its shares.

use super::super::call::{BackwardCall, Call};
use super::plan::{BackwardScratch, Plan, Tape};
use super::{gate_params, helper_grid, like_x, scan, steps};
use crate::device::Launch;
use crate::kernels::ssd::hopper::{
    FINISH_HEADS, GRADIENT_THREADS, HELPER_THREADS, LARGE_SHARED_BYTES, SsdFinishParams, SsdGateParams,
    SsdGradientParams, SsdHeadSumParams, SsdPartSumParams, SsdScanParams, SsdSkipParams,
};
use crate::kernels::tiles::DenseArray;
use crate::kernels::{
    SSD_HOPPER_FINISH_STEPS, SSD_HOPPER_GATE, SSD_HOPPER_GRADIENTS, SSD_HOPPER_GRADIENTS_64, SSD_HOPPER_SUM_HEADS,
    SSD_HOPPER_SUM_PARTS, SSD_HOPPER_SUM_SKIPS,
};
use crate::ops::params::{dense_array, panel_map, token_rows};
use crate::tensor::{Arena, RawView};
use crate::{DType, DeviceProperties, DevicePtr, Result, Stream};

/// # Safety
/// As for [`super::forward`], which wrote the tape for the same shape.
pub(in super::super) unsafe fn backward(
    stream: &Stream,
    gpu: &DeviceProperties,
    call: &Call,
    out: &BackwardCall,
) -> Result<()> {
    let plan = Plan::choose(&call.shape, gpu);
    let tape = Tape::carve(&mut Arena::new(out.tape), &plan);
    let scratch = BackwardScratch::carve(&mut Arena::new(out.workspace), &plan);
    let dy = scratch.d_ungated.map_or(out.d_out, |data| like_x(call, data));

    let reverse = SsdScanParams {
        x: panel_map(stream, &dy)?,
        writer: panel_map(stream, &call.c)?,
        reader: panel_map(stream, &call.b)?,
        out_map: panel_map(stream, &out.dx)?,
        out: out.dx.ptr,
        reverse: 1,
        initial_states: RawView::ptr_or_null(&out.d_final_states),
        final_states: RawView::ptr_or_null(&out.d_initial_states),
        checkpoints: scratch.checkpoints,
        ..scan::common(&plan, call, &tape.schedule, &scratch.scan)
    };
    let [db, dc] = match scratch.parts {
        Some(parts) => parts.map(|data| DenseArray { data, dtype: DType::F32.tag() }),
        None => [out.db, out.dc].map(|gradient| dense_array(&Some(gradient))),
    };
    let gradients = SsdGradientParams {
        x: panel_map(stream, &call.x)?,
        dy: reverse.x,
        b: reverse.reader,
        c: reverse.writer,
        sizes: reverse.sizes,
        steps: reverse.steps,
        marks: tape.schedule.marks,
        states: tape.checkpoints,
        d_states: scratch.checkpoints,
        parts: plan.parts as i32,
        rows: call.shape.rows() as i64,
        db,
        dc,
        d_steps: scratch.d_steps,
        window_sums: scratch.window_sums,
    };
    let blocks = plan.windows * call.shape.groups * plan.parts * plan.shares;
    let kernel = if plan.slices == 1 { &SSD_HOPPER_GRADIENTS_64 } else { &SSD_HOPPER_GRADIENTS };
    let grid = Launch::linear(blocks, GRADIENT_THREADS as usize, LARGE_SHARED_BYTES as usize);

    // SAFETY: the caller vouches for the call's tensors and for the tape, and the rest was carved for this plan.
    unsafe {
        if let (Some(z), Some(y), Some(dz)) = (&call.z, tape.ungated, &out.dz) {
            let gate = SsdGateParams { d_out: token_rows(&out.d_out), dz: dz.ptr, ..gate_params(&plan, y, z, dy.ptr) };
            stream.launch(&SSD_HOPPER_GATE, helper_grid(call.shape.rows(), 1), &gate)?;
        }
        scan::run(stream, &plan, &scratch.scan, &reverse)?;
        stream.launch(kernel, grid, &gradients)?;
        add_shares(stream, &plan, call, out, &scratch, &dy)
    }
}

/// # Safety
/// As for [`backward`], after the gradient kernel has filled the scratch.
unsafe fn add_shares(
    stream: &Stream,
    plan: &Plan,
    call: &Call,
    out: &BackwardCall,
    scratch: &BackwardScratch,
    dy: &RawView,
) -> Result<()> {
    let (shape, sizes, threads) = (&call.shape, plan.sizes(), HELPER_THREADS as usize);
    let BackwardScratch { d_steps, window_sums, bias_sums, .. } = *scratch;
    let channel_sums = out.dd.and(scratch.channel_sums);
    let finish = SsdFinishParams {
        sizes,
        steps: steps(call),
        rows: shape.rows() as i64,
        d_steps,
        d_dt: dense_array(&Some(out.d_dt)),
        bias_sums,
    };
    let heads = SsdHeadSumParams {
        sizes,
        windows: plan.windows as i64,
        window_sums,
        bias_sums,
        channel_sums: channel_sums.unwrap_or(DevicePtr::NULL),
        da: dense_array(&out.da),
        dd: dense_array(&out.dd),
        d_dt_bias: dense_array(&out.d_dt_bias),
    };

    // SAFETY: the caller's promise, and each kernel stops at the sizes that it is given.
    unsafe {
        if let Some(parts) = scratch.parts {
            let (size, sums) = (plan.group_elements(), [out.db.ptr, out.dc.ptr]);
            let params = SsdPartSumParams { parts, sums, size: size as i64, count: plan.parts as i32 };
            stream.launch(&SSD_HOPPER_SUM_PARTS, helper_grid(size.div_ceil(4 * threads), 2), &params)?;
        }
        if let Some(channel_sums) = channel_sums {
            let params = SsdSkipParams { sizes, x: token_rows(&call.x), dy: token_rows(dy), channel_sums };
            let grid = helper_grid(plan.windows, (shape.heads * shape.head_size).div_ceil(2 * threads));
            stream.launch(&SSD_HOPPER_SUM_SKIPS, grid, &params)?;
        }
        let grid = helper_grid(plan.windows, shape.heads.div_ceil(FINISH_HEADS as usize));
        stream.launch(&SSD_HOPPER_FINISH_STEPS, grid, &finish)?;
        stream.launch(&SSD_HOPPER_SUM_HEADS, helper_grid(shape.heads, 1), &heads)
    }
}
