//! Launches the state update, which serves every GPU.

use super::Update;
use super::call::UpdateCall;
use crate::device::Launch;
use crate::kernels::ssd::decode::{
    GeneralUpdateParams, NearTensor, StridedTensor, UPDATE_COLUMNS, UPDATE_ROWS, UPDATE_THREADS, UpdateBatch,
    UpdateParams,
};
use crate::kernels::{
    SSD_DRAFTS_16BIT_ANY, SSD_DRAFTS_BF16, SSD_DRAFTS_FP32, SSD_DRAFTS_FP32_ANY, SSD_DRAFTS_GENERAL,
    SSD_UPDATE_16BIT_ANY, SSD_UPDATE_BF16, SSD_UPDATE_FP32, SSD_UPDATE_FP32_ANY, SSD_UPDATE_GENERAL,
};
use crate::op::Declared;
use crate::ops::params::{dense_array, in_grid_layers};
use crate::tensor::RawView;
use crate::{DType, Result, Stream};

/// The fewest lanes that share a row of a state.
const LEAST_LANES: usize = UPDATE_ROWS as usize;

/// The strides of a tensor of two or three dimensions, as if it had three.
fn three_strides(view: &RawView) -> [i64; 3] {
    match *view.strides() {
        [i, j, k] => [i, j, k],
        [j, k] => [0, j, k],
        _ => unreachable!("the checks fix every rank"),
    }
}

fn strided(view: Option<RawView>) -> StridedTensor {
    let describe =
        |view: RawView| StridedTensor { data: view.ptr, strides: three_strides(&view), dtype: view.dtype().tag() };
    view.map(describe).unwrap_or_default()
}

/// `None` unless the view is not fp64, and all of it lies in the 4 GiB from its address on.
fn near(view: &RawView) -> Option<NearTensor> {
    let extent = view.extent();
    if view.dtype() == DType::F64 || extent.start != view.ptr.address() || (extent.end - extent.start) >> 32 != 0 {
        return None;
    }
    let wide = view.dtype() == DType::F32;
    Some(NearTensor {
        data: view.ptr,
        strides: three_strides(view).map(|stride| (stride * view.dtype().size() as i64) as u32),
        selector: if wide { 0x1054 } else { 0x1022 },
        top: if wide { 2 } else { 0 },
        fp16: view.dtype() == DType::F16,
    })
}

/// Whether its last dimension can be moved in aligned runs of 4 elements.
fn has_runs(view: &RawView) -> bool {
    view.dtype() != DType::F64
        && view.ptr.is_aligned_to(4 * view.dtype().size())
        && matches!(view.strides(), [outer @ .., 1] if outer.iter().all(|&stride| stride >= 0 && stride % 4 == 0))
}

/// The parameters of the kernels for Mamba-2, if the call has that form.
fn mamba2_params(call: &UpdateCall, batch: UpdateBatch) -> Option<UpdateParams> {
    let (&[_, head_stride, row_stride, _], &[a_head, a_row, 0]) = (call.state.strides(), call.a.strides()) else {
        return None;
    };
    let fits = call.head_size.is_multiple_of(UPDATE_ROWS as usize)
        && call.state_size.is_multiple_of(4)
        && [&call.state, &call.b, &call.c].into_iter().all(has_runs)
        && [call.b.dtype(), call.c.dtype()] == [call.x.dtype(); 2]
        && call.heads as i64 * head_stride + call.head_size as i64 * row_stride <= i64::from(u32::MAX);
    if !fits {
        return None;
    }
    let absent = NearTensor { data: call.x.ptr, selector: 0x2222, ..Default::default() };
    let optional = |view: &Option<RawView>| view.as_ref().map_or(Some(absent), near);
    let a_strides = [0, a_head, a_row].map(|stride| (stride * call.a.dtype().size() as i64) as u32);
    Some(UpdateParams {
        batch,
        head_runs: (head_stride / 4) as u32,
        row_runs: (row_stride / 4) as u32,
        dt: near(&call.dt)?,
        dt_bias: optional(&call.dt_bias)?,
        a: NearTensor { strides: a_strides, ..near(&call.a)? },
        x: near(&call.x)?,
        b: near(&call.b)?,
        c: near(&call.c)?,
        d: optional(&call.d)?,
        z: optional(&call.z)?,
    })
}

fn general_params(call: &UpdateCall, batch: UpdateBatch) -> GeneralUpdateParams {
    let strides = call.state.strides();
    GeneralUpdateParams {
        batch,
        state_strides: [strides[1], strides[2], strides[3]],
        a: strided(Some(call.a)),
        b: strided(Some(call.b)),
        c: strided(Some(call.c)),
        x: strided(Some(call.x)),
        dt: strided(Some(call.dt)),
        dt_bias: strided(call.dt_bias),
        d: strided(call.d),
        z: strided(call.z),
    }
}

/// The geometry for `rows` rows of the batch, if a thread takes `share` = [rows, columns] of a state, and the log2 of
/// the lanes in a team.
fn teams(call: &UpdateCall, rows: usize, share: [i32; 2]) -> (Launch, u32) {
    let lanes = call.state_size.div_ceil(share[1] as usize).next_power_of_two().clamp(LEAST_LANES, 32);
    let threads = UPDATE_THREADS as usize;
    let blocks = call.head_size.div_ceil(threads / lanes * share[0] as usize);
    (Launch { grid: [blocks, call.heads, rows], block: [threads, 1, 1], shared_bytes: 0 }, lanes.ilog2())
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn update(stream: &Stream, call: &UpdateCall) -> Result<()> {
    let faults = stream.fault_site(Update::FUNCTION, |fault| fault.of_slots("state_batch_indices", "state"))?;
    let (general, [fp32, bf16, fp32_any, narrow_any]) = match call.table {
        None => {
            (&SSD_UPDATE_GENERAL, [&SSD_UPDATE_FP32, &SSD_UPDATE_BF16, &SSD_UPDATE_FP32_ANY, &SSD_UPDATE_16BIT_ANY])
        }
        _ => (&SSD_DRAFTS_GENERAL, [&SSD_DRAFTS_FP32, &SSD_DRAFTS_BF16, &SSD_DRAFTS_FP32_ANY, &SSD_DRAFTS_16BIT_ANY]),
    };
    in_grid_layers(call.batch, |first_row, rows| {
        let (launch, lane_bits) = teams(call, rows, [UPDATE_ROWS, UPDATE_COLUMNS]);
        let batch = UpdateBatch {
            state: call.state.ptr,
            slot_stride: call.state.strides()[0],
            slots: dense_array(&call.slots),
            slot_count: call.state.shape()[0] as i64,
            faults,
            out: call.out.ptr,
            state_dtype: call.state.dtype().tag(),
            dtype: call.x.dtype().tag(),
            rows: call.batch as i32,
            first_row,
            head_size: call.head_size as u32,
            state_size: call.state_size as u32,
            group_reciprocal: (1u32 << 31).div_ceil((call.heads / call.groups) as u32),
            lane_bits,
            rule: call.rule.into(),
            gated: call.z.is_some().into(),
            null_slot: call.null_slot.0,
            table: call.table.unwrap_or_default(),
        };
        let Some(params) = mamba2_params(call, batch) else {
            let (launch, lane_bits) = teams(call, rows, [1, 1]);
            let params = general_params(call, UpdateBatch { lane_bits, ..batch });
            // SAFETY: the caller's promises. The kernel follows any strides, and skips slots that are not valid.
            return unsafe { stream.launch(general, launch, &params) };
        };
        let kernel = match (call.state.dtype(), call.x.dtype()) {
            (DType::F32, DType::BF16) => fp32,
            (DType::BF16, DType::BF16) => bf16,
            (DType::F32, _) => fp32_any,
            _ => narrow_any,
        };
        // SAFETY: as above, and `mamba2_params` checked what these kernels assume besides.
        unsafe { stream.launch(kernel, launch, &params) }
    })
}
