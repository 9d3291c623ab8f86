//! Launches the summaries of segments, and then a block for each row's choice. Both serve every GPU.

use super::{SampleInputs, SampleOutputs, settings};
use crate::device::{DeviceProperties, Launch};
use crate::kernels::sample::{CHOICE_BYTES, CHOICE_THREADS, SEGMENT, SUMMARY_THREADS, SampleParams, Summary};
use crate::kernels::{SAMPLE_CHOICE, SAMPLE_SUMMARY};
use crate::op::check::raw;
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Stream, View};

/// The blocks of summaries for each multiprocessor, beyond which a warp takes more segments.
const BLOCKS: usize = 16;

pub(super) fn summary_bytes(logits: &[usize]) -> usize {
    logits[0] * logits[1].div_ceil(SEGMENT as usize) * size_of::<Summary>()
}

pub(super) unsafe fn run(
    stream: &Stream,
    device: &DeviceProperties,
    inputs: &SampleInputs<'_>,
    outputs: &SampleOutputs<'_>,
    summaries: DevicePtr,
    reports: bool,
) -> Result<()> {
    let (logits, seen) = (inputs.logits.raw, raw(&outputs.seen).copied());
    let (rows, vocabulary) = (logits.shape()[0], logits.shape()[1]);
    let (segments, threads) = (vocabulary.div_ceil(SEGMENT as usize), SUMMARY_THREADS as usize);
    let blocks_per_row = (BLOCKS * device.multiprocessors / rows.max(1)).clamp(1, segments.div_ceil(threads / 32));
    let array = |view: Option<View<'_>>| dense_array(&view.map(|view| view.raw));
    let params = SampleParams {
        logits: logits.ptr,
        row_stride: logits.strides()[0],
        token_stride: logits.strides()[1],
        temperature: array(inputs.temperature),
        top_k: array(inputs.top_k),
        top_p: array(inputs.top_p),
        min_p: array(inputs.min_p),
        seeds: array(inputs.seeds),
        positions: array(inputs.positions),
        slots: array(inputs.slots),
        repetition_penalty: array(inputs.repetition_penalty),
        presence_penalty: array(inputs.presence_penalty),
        banned: array(inputs.banned),
        banned_until: array(inputs.banned_until),
        seen: RawView::ptr_or_null(&seen),
        slot_stride: seen.map_or(0, |seen| seen.strides()[0]),
        seen_stride: seen.map_or(0, |seen| seen.strides()[1]),
        slot_count: seen.map_or(rows, |seen| seen.shape()[0]) as i64,
        summaries,
        tokens: outputs.tokens.raw.ptr,
        log_probs: RawView::ptr_or_null(&raw(&outputs.log_probs).copied()),
        faults: if reports { stream.fault_site("sample", settings::explain)? } else { Default::default() },
        rows: rows as i32,
        vocabulary: vocabulary as i32,
        segments: segments as i32,
        blocks_per_row: blocks_per_row as i32,
        banned_count: inputs.banned.map_or(0, |banned| banned.shape()[0]) as i32,
        dtype: logits.dtype().tag(),
    };
    let shared_bytes = CHOICE_BYTES as usize + inputs.temperature.map_or(0, |_| 2 * segments * size_of::<f32>());
    // SAFETY: the caller's promises. Both kernels check a slot before they use it, and a token is one of the row's.
    unsafe {
        stream.launch(&SAMPLE_SUMMARY, Launch::linear(rows * blocks_per_row, threads, 0), &params)?;
        stream.launch(&SAMPLE_CHOICE, Launch::linear(rows, CHOICE_THREADS as usize, shared_bytes), &params)
    }
}
