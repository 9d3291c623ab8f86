//! Launches the scans tuned for H100.

mod backward;
mod plan;
mod scan;

pub(super) use self::backward::backward;
use self::plan::{BackwardScratch, ForwardScratch, Plan, Tape};
use super::call::{Call, ForwardCall, Shape};
use crate::device::Launch;
use crate::kernels::SSD_HOPPER_GATE;
use crate::kernels::ssd::hopper::{HELPER_SHARED_BYTES, HELPER_THREADS, SsdGateParams, SsdScanParams, Steps};
use crate::ops::params::{dense_array, panel_map, token_rows};
use crate::tensor::{Arena, RawView};
use crate::{DType, DeviceProperties, DevicePtr, Result, Stream};

/// Why these kernels cannot serve a shape on a GPU of compute capability 9.0.
pub(super) fn why_untuned(shape: &Shape) -> Option<&'static str> {
    if shape.dtype != DType::BF16 {
        Some("the tuned kernels need x, B, C and z in bfloat16")
    } else if !shape.head_size.is_multiple_of(8) || shape.head_size > 128 {
        Some("the tuned kernels need a head size that is a multiple of 8 up to 128")
    } else if !matches!(shape.state_size, 64 | 128 | 256) {
        Some("the tuned kernels need a state size of 64, 128 or 256")
    } else {
        None
    }
}

pub(super) fn tape_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| Tape::carve(arena, &Plan::choose(shape, gpu)))
}

pub(super) fn forward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties, taped: bool) -> usize {
    Arena::measure(|arena| ForwardScratch::carve(arena, &Plan::choose(shape, gpu), taped.then_some(DevicePtr::NULL)))
}

pub(super) fn backward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| BackwardScratch::carve(arena, &Plan::choose(shape, gpu)))
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    let plan = Plan::choose(&call.shape, gpu);
    let ForwardScratch { tape, scan: scratch } = ForwardScratch::carve(&mut Arena::new(out.workspace), &plan, out.tape);
    let y = tape.ungated.unwrap_or(out.out.ptr);
    let params = SsdScanParams {
        x: panel_map(stream, &call.x)?,
        writer: panel_map(stream, &call.b)?,
        reader: panel_map(stream, &call.c)?,
        out_map: panel_map(stream, &like_x(call, y))?,
        out: y,
        initial_states: RawView::ptr_or_null(&call.initial_states),
        final_states: RawView::ptr_or_null(&out.final_states),
        checkpoints: tape.checkpoints,
        destinations: out.spans.map_or(DevicePtr::NULL, |spans| spans.destinations),
        destination_dtype: out.spans.map_or(0, |spans| spans.state_dtype.tag()),
        ..scan::common(&plan, call, &tape.schedule, &scratch)
    };

    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this plan.
    unsafe {
        scan::fill(stream, call, out, &tape.schedule)?;
        scan::run(stream, &plan, &scratch, &params)?;
        let Some(z) = &call.z else { return Ok(()) };
        let mut gate = gate_params(&plan, y, z, out.out.ptr);
        if let Some(spans) = out.spans {
            (gate.offsets, gate.spans) = (spans.offsets, spans.count as i32);
        }
        stream.launch(&SSD_HOPPER_GATE, helper_grid(call.shape.rows(), 1), &gate)
    }
}

fn helper_grid(columns: usize, rows: usize) -> Launch {
    Launch { grid: [columns, rows, 1], ..Launch::linear(1, HELPER_THREADS as usize, HELPER_SHARED_BYTES as usize) }
}

/// A dense tensor of x's shape and dtype.
fn like_x(call: &Call, data: DevicePtr) -> RawView {
    RawView::dense(call.x.device, data, call.x.spec())
}

fn steps(call: &Call) -> Steps {
    Steps {
        dt: token_rows(&call.dt),
        a: dense_array(&Some(call.a)),
        dt_bias: dense_array(&call.dt_bias),
        rule: call.rule.into(),
    }
}

fn gate_params(plan: &Plan, y: DevicePtr, z: &RawView, out: DevicePtr) -> SsdGateParams {
    SsdGateParams { y, z: token_rows(z), out, sizes: plan.sizes(), ..Default::default() }
}
