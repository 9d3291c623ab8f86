//! Launches the token-by-token kernel, which serves every GPU.

use super::call::{Call, DraftCall, RecurrentCall};
use super::packed::explain;
use super::recurrence::recurrence;
use crate::device::{Kernel, Launch};
use crate::kernels::delta_rule::decode::{
    DECODE_THREAD_BYTES, DECODE_TUNED_SIZE, DECODE_VALUES, DecodeParams, DecodeStates, DraftParams,
};
use crate::kernels::{
    DECODE_KV_128, DECODE_KV_256, DECODE_KV_BF16, DECODE_KV_FP32, DECODE_KV_ONE, DECODE_KV_ONE_BF16,
    DECODE_STRIDED_256, DECODE_VK_128, DECODE_VK_256, DECODE_VK_BF16, DECODE_VK_FP32, DECODE_VK_ONE,
    DECODE_VK_ONE_BF16, DRAFTS_KV_128, DRAFTS_STRIDED_256, DRAFTS_VK_128, DRAFTS_VK_256, DRAFTS_VK_BF16,
    DRAFTS_VK_FP32,
};
use crate::ops::params::{dense_array, in_grid_layers};
use crate::tensor::RawView;
use crate::{DType, Result, Stream, TensorSpec};

/// The dimensions of a state, as it is shown.
const HEADS: usize = 1;
const KEYS: usize = 2;
const VALUES: usize = 3;

/// Whether a state can be moved in aligned runs of 4 numbers along dimension `inner`.
fn has_runs(state: &RawView, inner: usize) -> bool {
    state.dtype() != DType::F64
        && state.shape()[inner].is_multiple_of(4)
        && state.ptr.is_aligned_to(4 * state.dtype().size())
        && state.strides().iter().enumerate().all(|(i, &stride)| if i == inner { stride == 1 } else { stride % 4 == 0 })
}

/// The states' dtype, if the call keeps the promises of `Tuned` in `forms.cuh`. The states are known to have runs.
fn tuned_state_dtype(call: &Call, out: &RecurrentCall) -> Option<DType> {
    let size = i64::from(DECODE_TUNED_SIZE);
    let dtype = call.initial_state?.dtype();
    let is_usual = |view: &RawView| matches!(view.dtype(), DType::BF16 | DType::F32);
    let is_near = |view: &RawView| {
        let extent = view.extent();
        extent.start == view.ptr.address() && extent.end - extent.start <= u64::from(u32::MAX)
    };
    let is_dense = |state: &RawView| {
        let strides = state.strides();
        state.dtype() == dtype && strides[HEADS] == size * size && strides[KEYS] * strides[VALUES] == size
    };
    let tuned = [call.shape.key_size, call.shape.value_size] == [size as usize; 2]
        && call.shape.dtype == DType::BF16
        && [&call.q, &call.k, &call.v, &call.g, &call.beta, &out.o].into_iter().all(|x| is_usual(x) && is_near(x))
        && call.a_log.iter().chain(&call.dt_bias).all(is_usual)
        && call.initial_state.iter().chain(&out.final_state).all(is_dense);
    tuned.then_some(dtype)
}

/// The most special kernel that takes the call, and its threads.
fn choose(call: &Call, out: &RecurrentCall) -> (&'static Kernel<DecodeParams>, usize) {
    let runs_along = |inner| call.initial_state.iter().chain(&out.final_state).all(|state| has_runs(state, inner));
    let [one, one_bf16, fp32, bf16, narrow, wide] = if runs_along(VALUES) {
        [&DECODE_KV_ONE, &DECODE_KV_ONE_BF16, &DECODE_KV_FP32, &DECODE_KV_BF16, &DECODE_KV_128, &DECODE_KV_256]
    } else if runs_along(KEYS) {
        [&DECODE_VK_ONE, &DECODE_VK_ONE_BF16, &DECODE_VK_FP32, &DECODE_VK_BF16, &DECODE_VK_128, &DECODE_VK_256]
    } else {
        return (&DECODE_STRIDED_256, 256);
    };
    let is_one_token = call.shape.tokens == 1 && !call.shape.packed;
    match tuned_state_dtype(call, out) {
        Some(DType::F32) if is_one_token => (one, 128),
        Some(DType::BF16) if is_one_token => (one_bf16, 128),
        Some(DType::F32) => (fp32, 128),
        Some(DType::BF16) => (bf16, 128),
        _ if call.shape.key_size <= 128 => (narrow, 128),
        _ => (wide, 256),
    }
}

fn states(view: &Option<RawView>) -> DecodeStates {
    view.map_or_else(DecodeStates::default, |view| DecodeStates {
        data: view.ptr,
        entry_stride: view.strides()[0],
        head_stride: view.strides()[HEADS],
        key_stride: view.strides()[KEYS],
        value_stride: view.strides()[VALUES],
        dtype: view.dtype().tag(),
    })
}

fn params(call: &Call, out: &RecurrentCall) -> DecodeParams {
    let slot_count = call.initial_state.map_or(call.shape.sequences, |states| states.shape()[0]);
    DecodeParams {
        inputs: recurrence(call),
        initial_state: states(&call.initial_state),
        final_state: states(&out.final_state),
        offsets: dense_array(&call.cu_seqlens),
        slots: dense_array(&out.slots),
        o: out.o.ptr,
        slot_count: slot_count.min(i32::MAX as usize) as i32,
        first_sequence: 0,
        scalar_gate: call.shape.scalar_gate.into(),
        null_slot: out.null_slot.0,
        faults: Default::default(),
    }
}

fn launch(call: &Call, threads: usize, sequences: usize) -> Launch {
    Launch {
        grid: [call.shape.value_size.div_ceil(DECODE_VALUES as usize), call.shape.value_heads, sequences],
        block: [threads, 1, 1],
        shared_bytes: threads * DECODE_THREAD_BYTES as usize,
    }
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn recurrent(
    stream: &Stream,
    function: &'static str,
    call: &Call,
    out: &RecurrentCall,
) -> Result<()> {
    let ((kernel, threads), mut params) = (choose(call, out), params(call, out));
    params.faults = stream.fault_site(function, explain)?;
    in_grid_layers(call.shape.sequences, |first, sequences| {
        params.first_sequence = first;
        // SAFETY: the caller's promises, and `choose` checked those of the kernel. It uses only offsets and
        // slots that it has checked.
        unsafe { stream.launch_step(kernel, launch(call, threads, sequences), &params) }
    })
}

/// # Safety
/// As for [`recurrent`], and the timetable is filled.
pub(super) unsafe fn drafts(stream: &Stream, call: &Call, out: &RecurrentCall, drafts: &DraftCall) -> Result<()> {
    let (all, step_stride) = (drafts.steps, if drafts.in_pool { 0 } else { drafts.steps.strides()[1] });
    let without_steps = [0, 2, 3, 4];
    let spec = TensorSpec::of(all.dtype(), &without_steps.map(|axis| all.shape()[axis]));
    let steps = RawView::strided(all.device, all.ptr, spec, &without_steps.map(|axis| all.strides()[axis]))?;
    let runs_along = |inner| step_stride % 4 == 0 && out.final_state.iter().chain([&steps]).all(|x| has_runs(x, inner));
    let is_narrow = call.shape.key_size <= 128;
    let (kernel, threads) = if runs_along(KEYS) {
        match tuned_state_dtype(call, &RecurrentCall::new(out.o, Some(steps))) {
            Some(DType::F32) => (&DRAFTS_VK_FP32, 128),
            Some(DType::BF16) => (&DRAFTS_VK_BF16, 128),
            _ if is_narrow => (&DRAFTS_VK_128, 128),
            _ => (&DRAFTS_VK_256, 256),
        }
    } else if runs_along(VALUES) && is_narrow {
        (&DRAFTS_KV_128, 128)
    } else {
        (&DRAFTS_STRIDED_256, 256)
    };
    let mut params =
        DraftParams { decode: params(call, out), table: drafts.table, steps: states(&Some(steps)), step_stride };
    in_grid_layers(call.shape.sequences, |first, sequences| {
        params.decode.first_sequence = first;
        // SAFETY: the caller's promises, and those of the kernel were checked above.
        unsafe { stream.launch(kernel, launch(call, threads, sequences), &params) }
    })
}
