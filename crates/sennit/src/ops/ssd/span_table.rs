//! Launches what a scan with spans needs on a GPU, before and after either route.

use super::call::{Pick, Shape, SpanRequest, Spans};
use super::faults::words;
use super::scanner::Scanner;
use super::varlen::Varlen;
use crate::device::Launch;
use crate::kernels::faults::FAULT_OFFSET;
use crate::kernels::ssd::spans::{SPAN_THREADS, SpanTableParams, WantedStates};
use crate::kernels::tiles::DenseArray;
use crate::kernels::{SSD_SPAN_COPIES, SSD_SPAN_TABLE};
use crate::op::Declared;
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Stream};

/// The most blocks that zero rows.
const CLEARING_BLOCKS: usize = 128;
/// A block's part of a state that is copied, unless that takes more blocks than the next constant.
const COPIED_BYTES: usize = 1 << 16;
const MOST_PARTS: usize = 32;

fn params(shape: &Shape, request: &SpanRequest, spans: &Spans) -> SpanTableParams {
    let state_bytes = (shape.heads * shape.head_size * shape.state_size * spans.state_dtype.size()) as i64;
    let stack = |states: &RawView, indices, first_span| WantedStates {
        indices,
        states: states.ptr,
        passages: DevicePtr::NULL,
        pitch: state_bytes,
        count: states.shape()[0] as i32,
        first_span,
    };
    let in_order = |states, first_span| [stack(states, DenseArray::default(), first_span), WantedStates::default()];
    let picked = |Pick { indices, states, passages }| WantedStates {
        passages,
        pitch: states.strides()[0] * states.dtype().size() as i64,
        count: indices.shape()[0] as i32,
        ..stack(&states, dense_array(&Some(indices)), 0)
    };
    let (given, wanted) = match request {
        SpanRequest::Sequences { offsets, states } => (offsets, in_order(states, 1)),
        SpanRequest::Every { offsets, states } => (offsets, in_order(states, 0)),
        SpanRequest::Picked { offsets, picks } => (offsets, picks.map(|pick| pick.map(picked).unwrap_or_default())),
    };
    SpanTableParams {
        given: dense_array(&Some(*given)),
        wanted,
        offsets: spans.offsets,
        destinations: spans.destinations,
        state_bytes,
        spans: spans.count as i32,
        tokens: shape.tokens as i32,
        padded: matches!(request, SpanRequest::Sequences { .. }).into(),
        ..Default::default()
    }
}

/// Checks the request, fills the offsets and destinations, and zeroes the rows of `out` outside all spans.
///
/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn prepare(
    Scanner { stream, inputs, problem, .. }: &Scanner<'_>,
    shape: &Shape,
    request: &SpanRequest,
    spans: &Spans,
    out: &RawView,
) -> Result<()> {
    let row_halves = (shape.heads * shape.head_size * shape.dtype.size() / 2) as i64;
    let params = SpanTableParams {
        ids: dense_array(&inputs.initial_states.and(spans.ids)),
        initial_count: inputs.initial_states.map_or(0, |states| states.shape()[0] as i64),
        faults: stream.fault_site(Varlen::FUNCTION, |fault| match fault.kind {
            FAULT_OFFSET => fault.of_offsets("cu_chunk_seqlens", "x"),
            _ => words(fault, "x"),
        })?,
        out: out.ptr,
        row_halves,
        given_tokens: problem.shape.tokens as i32,
        ..params(shape, request, spans)
    };
    let clearing = if params.padded == 1 { 0 } else { CLEARING_BLOCKS.min(shape.tokens.div_ceil(16)) };
    let launch = Launch::linear(1 + clearing, SPAN_THREADS as usize, 0);
    // SAFETY: the caller's promises. The kernel checks every index before it uses one.
    unsafe { stream.launch(&SSD_SPAN_TABLE, launch, &params) }
}

/// Writes the wanted states that the route did not: copies for repeated indices, and zeros.
///
/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn finish(stream: &Stream, shape: &Shape, request: &SpanRequest, spans: &Spans) -> Result<()> {
    if let SpanRequest::Every { .. } = request {
        return Ok(());
    }
    let params = params(shape, request, spans);
    let states = params.wanted.iter().map(|wanted| wanted.count as usize).sum();
    let parts = (params.state_bytes as usize).div_ceil(COPIED_BYTES).min(MOST_PARTS);
    let launch = Launch { grid: [states, parts, 1], block: [SPAN_THREADS as usize, 1, 1], shared_bytes: 0 };
    // SAFETY: the caller's promises. Each destination is null or one of the wanted states, which no block then writes.
    unsafe { stream.launch(&SSD_SPAN_COPIES, launch, &params) }
}
