//! Launches a scan in either direction, and what must run before it.

use super::super::call::{Call, ForwardCall};
use super::plan::{Plan, ScanScratch, Schedule};
use super::{helper_grid, steps};
use crate::device::Launch;
use crate::kernels::ssd::hopper::{
    HELPER_THREADS, LARGE_SHARED_BYTES, SCAN_THREADS, SsdMarkParams, SsdScanParams, SsdScheduleParams,
};
use crate::kernels::{
    SSD_HOPPER_MARK, SSD_HOPPER_SCAN_64, SSD_HOPPER_SCAN_128, SSD_HOPPER_SCAN_256, SSD_HOPPER_SCHEDULE,
};
use crate::ops::params::dense_array;
use crate::{DevicePtr, Result, Stream};

/// Fills the schedule of packed rows.
///
/// # Safety
/// The call's tensors and the spans are alive, and the schedule was carved for its shape.
pub(super) unsafe fn fill(stream: &Stream, call: &Call, out: &ForwardCall, schedule: &Schedule) -> Result<()> {
    let (Schedule { marks, table }, spans) = (schedule, out.spans);
    let (marks, table) = (*marks, *table);
    let (batch, tokens) = (call.shape.batch, call.shape.tokens as i32);
    if call.seq_idx.is_some() {
        let words = batch * marks.pitch as usize;
        let params = SsdMarkParams { seq_idx: dense_array(&call.seq_idx), marks, tokens, words: words as i64 };
        let grid = helper_grid(words.div_ceil(HELPER_THREADS as usize / 32), 1);
        // SAFETY: the caller vouches for seq_idx and the marks.
        unsafe { stream.launch(&SSD_HOPPER_MARK, grid, &params) }?;
    } else if spans.is_none() {
        return Ok(());
    }
    let params = SsdScheduleParams {
        table,
        marks,
        tokens,
        offsets: spans.map_or(DevicePtr::NULL, |spans| spans.offsets),
        spans: spans.map_or(0, |spans| spans.count as i32),
        ids: dense_array(&spans.and_then(|spans| spans.ids)),
        initial_count: call.initial_states.map_or(0, |states| states.shape()[0] as i32),
        aligned: (out.is_aligned(&call.shape) && spans.is_none()).into(),
    };
    // SAFETY: the spans' offsets are valid, and the table has room for the most chunks that they and the marks can make.
    unsafe { stream.launch(&SSD_HOPPER_SCHEDULE, helper_grid(batch, 1), &params) }
}

/// The parameters that do not depend on the direction.
pub(super) fn common(plan: &Plan, call: &Call, schedule: &Schedule, scratch: &ScanScratch) -> SsdScanParams {
    SsdScanParams {
        sizes: plan.sizes(),
        steps: steps(call),
        d: dense_array(&call.d),
        d_per_channel: call.shape.d_per_channel.into(),
        table: schedule.table,
        division: plan.division,
        relay: scratch.relay,
        ..Default::default()
    }
}

/// # Safety
/// All that the parameters name is alive and sized for the plan, and the schedule is filled.
pub(super) unsafe fn run(stream: &Stream, plan: &Plan, scratch: &ScanScratch, params: &SsdScanParams) -> Result<()> {
    let scan = match plan.slices {
        1 => &SSD_HOPPER_SCAN_64,
        2 => &SSD_HOPPER_SCAN_128,
        _ => &SSD_HOPPER_SCAN_256,
    };
    let grid = Launch::linear(plan.scan_blocks, SCAN_THREADS as usize, LARGE_SHARED_BYTES as usize);
    // SAFETY: the caller's promise, and the blocks stop after the division's last leg.
    unsafe {
        stream.zero(scratch.relay.legs_taken, scratch.zeroed_bytes)?;
        stream.launch(scan, grid, params)
    }
}
