//! Launches the convolution of sequences whose histories lie in slots.
//!
//! Each launcher is `unsafe` on the same terms: its arguments keep the promises of [`super::call`].

use super::call::{ConvShape, ConvSlotCall, ConvUpdateCall};
use super::gpu::filter;
use crate::device::{Kernel, Launch};
use crate::kernels::faults::FaultSite;
use crate::kernels::layer::conv_slots::{ConvSlotParams, MOST_STAGED_COLUMNS, SPREAD_CHANNELS, STEP_WARP_CHANNELS};
use crate::kernels::layer::{CONV_THREADS, PIECE_CHANNELS, TAPS};
use crate::kernels::slots::{IndexTable, SlotRequest};
use crate::kernels::{
    LAYER_CONV_OVERLAPPED_COLUMNS, LAYER_CONV_OVERLAPPED_COLUMNS_ONE, LAYER_CONV_OVERLAPPED_HISTORY_ONE,
    LAYER_CONV_OVERLAPPED_ROWS, LAYER_CONV_OVERLAPPED_ROWS_ONE, LAYER_CONV_OVERLAPPED_WINDOW_ONE, LAYER_CONV_SLOTS_ANY,
    LAYER_CONV_SLOTS_BF16, LAYER_CONV_SLOTS_FP16, LAYER_CONV_STEP_COLUMNS, LAYER_CONV_STEP_COLUMNS_ONE,
    LAYER_CONV_STEP_ROWS, LAYER_CONV_STEP_ROWS_ONE,
};
use crate::op::stage::Need;
use crate::ops::layer::rows::rows;
use crate::ops::params::in_grid_layers;
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, Route, Stream};

const THREADS: usize = CONV_THREADS as usize;

/// A kernel for sequences in slots.
struct SlotKernel {
    kernel: &'static Kernel<ConvSlotParams>,
    own_channels: i32,
    shared_bytes: usize,
    overlapped: bool,
}

/// How a call's state lies, if its tokens and filter can move in pieces.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Rows,
    Columns,
    Other,
}

fn layout(call: &ConvSlotCall) -> Layout {
    let (dtype, length, piece) = (call.x.dtype(), call.state.shape()[1], PIECE_CHANNELS as usize);
    let is_dense = |view: RawView| Need::Dense(view.dtype()).is_met(&view);
    let has_pieces = |view: &RawView, pitches: usize| {
        let is_pitch = |axis: usize| view.shape()[axis] == 1 || view.strides()[axis] % piece as i64 == 0;
        view.dtype() == dtype && view.ptr.is_aligned_to(16) && (0..pitches).all(is_pitch)
    };
    let has_rows = |view: &RawView| has_pieces(view, 2) && view.strides()[2] == 1;
    let in_pieces = call.shape.channels.is_multiple_of(piece)
        && call.shape.width == TAPS as usize
        && is_dense(call.weights.weight.transposed())
        && call.weights.bias.is_none_or(is_dense)
        && [&call.x, &call.out].into_iter().all(has_rows);
    let has_columns = has_pieces(&call.state, 1) && call.state.strides()[1..] == [1, length as i64];
    match in_pieces {
        true if has_rows(&call.state) => Layout::Rows,
        true if has_columns && length <= MOST_STAGED_COLUMNS as usize => Layout::Columns,
        _ => Layout::Other,
    }
}

/// The kernel of `step.cuh` that takes the call.
fn step_kernel(call: &ConvSlotCall) -> Option<SlotKernel> {
    let (SlotRequest { offsets, counts, tokens, .. }, length) = (call.request, call.state.shape()[1]);
    let is_usual = call.shape.channels.is_multiple_of(STEP_WARP_CHANNELS as usize)
        && [call.x, call.weights.weight].iter().chain(&call.weights.bias).all(|view| view.dtype() == DType::BF16)
        && (offsets.data == DevicePtr::NULL || offsets.dtype == DType::I32.tag())
        && (counts.data == DevicePtr::NULL || counts.bytes == 4);
    let is_one_token = tokens == 1 && [offsets.data, counts.data] == [DevicePtr::NULL; 2];
    let layout = is_usual.then(|| layout(call))?;
    let kernels = match layout {
        Layout::Rows if is_one_token => [&LAYER_CONV_STEP_ROWS_ONE, &LAYER_CONV_OVERLAPPED_ROWS_ONE],
        Layout::Rows => [&LAYER_CONV_STEP_ROWS, &LAYER_CONV_OVERLAPPED_ROWS],
        Layout::Columns if is_one_token && length == TAPS as usize - 1 => {
            [&LAYER_CONV_STEP_COLUMNS_ONE, &LAYER_CONV_OVERLAPPED_HISTORY_ONE]
        }
        Layout::Columns if is_one_token && length == TAPS as usize => {
            [&LAYER_CONV_STEP_COLUMNS_ONE, &LAYER_CONV_OVERLAPPED_WINDOW_ONE]
        }
        Layout::Columns if is_one_token => [&LAYER_CONV_STEP_COLUMNS_ONE, &LAYER_CONV_OVERLAPPED_COLUMNS_ONE],
        Layout::Columns => [&LAYER_CONV_STEP_COLUMNS, &LAYER_CONV_OVERLAPPED_COLUMNS],
        Layout::Other => return None,
    };
    let overlapped = call.route == Route::Hopper;
    let shared_bytes = if layout == Layout::Columns { 16 * length * THREADS } else { 0 };
    Some(SlotKernel {
        kernel: kernels[usize::from(overlapped)],
        own_channels: PIECE_CHANNELS,
        shared_bytes,
        overlapped,
    })
}

fn general_kernel(call: &ConvSlotCall) -> SlotKernel {
    let (kernel, own_channels) = match (call.x.dtype(), layout(call)) {
        (DType::BF16, Layout::Rows) => (&LAYER_CONV_SLOTS_BF16, PIECE_CHANNELS),
        (DType::F16, Layout::Rows) => (&LAYER_CONV_SLOTS_FP16, PIECE_CHANNELS),
        _ => (&LAYER_CONV_SLOTS_ANY, SPREAD_CHANNELS),
    };
    SlotKernel { kernel, own_channels, shared_bytes: 0, overlapped: false }
}

fn slot_params(call: &ConvSlotCall) -> ConvSlotParams {
    ConvSlotParams {
        filter: filter(&call.shape, &call.weights),
        x: rows(call.x),
        state: rows(call.state),
        out: rows(call.out),
        request: call.request,
        length: call.state.shape()[1] as i32,
        mends: call.mends.into(),
        ..Default::default()
    }
}

unsafe fn launch_slots(
    stream: &Stream,
    kernel: SlotKernel,
    call: &ConvSlotCall,
    mut params: ConvSlotParams,
) -> Result<()> {
    let SlotKernel { kernel, own_channels, shared_bytes, overlapped } = kernel;
    in_grid_layers(call.request.sequences as usize, |first, count| {
        params.first_sequence = first;
        let grid = [call.shape.channels.div_ceil(THREADS * own_channels as usize), 1, count];
        // SAFETY: the caller's promises. A kernel uses only indices that it has checked, and waits first if overlapped.
        unsafe {
            stream.launch_with(kernel, Launch { grid, block: [THREADS, 1, 1], shared_bytes }, &params, overlapped)
        }
    })
}

pub unsafe fn in_slots(stream: &Stream, faults: FaultSite, call: &ConvSlotCall) -> Result<()> {
    let mut params = slot_params(call);
    params.request.faults = faults;
    // SAFETY: the caller's promises.
    unsafe { launch_slots(stream, step_kernel(call).unwrap_or_else(|| general_kernel(call)), call, params) }
}

/// Runs a plain update as a step, or returns `None`. A step has no ring, and moves no more of a state than the history.
pub unsafe fn update(stream: &Stream, faults: FaultSite, call: &ConvUpdateCall) -> Option<Result<()>> {
    let ConvShape { batch, tokens, .. } = call.shape;
    if call.cache_seqlens.is_some() || call.state.shape()[1] >= tokens + TAPS as usize {
        return None;
    }
    let table = |slots: RawView| IndexTable {
        data: slots.ptr,
        row_stride: 1,
        column_stride: 0,
        bytes: slots.dtype().size() as i32,
    };
    let request = SlotRequest {
        sources: call.slots.map(table).unwrap_or_default(),
        faults,
        sequences: batch as i32,
        tokens: tokens as i32,
        pool_size: call.state.shape()[0].min(i32::MAX as usize) as i32,
        null_slot: call.null_slot.0,
        most_count: 1,
        most_tokens: i32::MAX,
        ..Default::default()
    };
    let ConvUpdateCall { route, shape, weights, x, state, out, .. } = *call;
    let step = ConvSlotCall { route, shape, weights, x, state, out, request, mends: false };
    let params = ConvSlotParams { slides: 1, ..slot_params(&step) };
    // SAFETY: the caller's promises.
    step_kernel(&step).map(|kernel| unsafe { launch_slots(stream, kernel, &step, params) })
}
