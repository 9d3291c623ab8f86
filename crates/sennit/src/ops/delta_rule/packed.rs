//! What every route does about a packed batch's offsets: it refuses bad ones, and zeroes what no sequence covers.

use std::ops::RangeInclusive;

use super::Inputs;
use super::call::{BackwardCall, CHUNK, Call, ForwardCall};
use crate::device::Launch;
use crate::kernels::DELTA_RULE_CLOSE_PACKED;
use crate::kernels::delta_rule::packed::{
    ALL_ROWS_USED, CLOSE_THREADS, CloseParams, ClosedResult, FAULT_BETA, FAULT_CHUNKS, ROW_FOR_CHUNK, ROW_FOR_TOKEN,
    STATE_CHUNK,
};
use crate::kernels::faults::{FAULT_OFFSET, FAULT_SLOT, Fault};
use crate::op::stage::{Need, Staging, pass_state};
use crate::op::{Op, Plan, Work, check};
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{Result, Stream, View, error::ensure};

const _: () = assert!(STATE_CHUNK as usize == CHUNK);

/// The words for every fault of the delta rules.
pub(super) fn explain(fault: &Fault) -> String {
    let Fault { value, low, high, .. } = fault;
    let chunks = || format!("cu_seqlens has {value} chunks of {CHUNK} tokens");
    match fault.kind {
        FAULT_OFFSET => fault.of_offsets("cu_seqlens", "q"),
        FAULT_BETA => super::invariant::LARGE_BETA.into(),
        FAULT_SLOT => fault.of_slots("ssm_state_indices", "initial_state"),
        _ if *low == 0 => format!("{}, but intermediate_states has room for {high}", chunks()),
        _ => format!("{}, but cu_seqlens_cpu has {high}: it must be a copy of the same offsets", chunks()),
    }
}

/// Of valid offsets.
pub(super) fn count_chunks(offsets: &[i64]) -> usize {
    offsets.windows(2).map(|pair| ((pair[1] - pair[0]) as usize).div_ceil(CHUNK)).sum()
}

/// Refuses offsets on the CPU whose number of chunks is not `allowed`, and returns that number.
pub(super) fn check_chunks(offsets: &View<'_>, allowed: RangeInclusive<usize>) -> Result<usize> {
    let chunks = count_chunks(&Vec::from_iter(check::host_indices(offsets)));
    let [value, low, high] = [chunks, *allowed.start(), *allowed.end()].map(|count| count as i64);
    ensure!(allowed.contains(&chunks), "{}", explain(&Fault { kind: FAULT_CHUNKS, index: 0, value, low, high }));
    Ok(chunks)
}

/// Hands `work` a pass without tokens. A GPU still judges the offsets.
pub(super) fn run_empty<'a, O: Op<Inputs<'a> = Inputs<'a>>>(
    plan: &Plan<'a, O>,
    work: Work<'_>,
    pass: impl Fn() -> Result<()> + Sync,
) -> Result<()> {
    let (stream, function, tokens) = (plan.stream, plan.choice().op, plan.inputs.q.shape()[1]);
    let offsets = plan.inputs.cu_seqlens.filter(|_| stream.properties().is_some());
    let describe = |staging: &mut Staging<'_>| offsets.map(|view| staging.input(view.raw, Need::Flat));
    // SAFETY: the offsets are borrowed and staged, and no result is named.
    unsafe {
        work.run(describe, |offsets| {
            pass()?;
            offsets.map_or(Ok(()), |offsets| close(stream, function, offsets, tokens, None, &[]))
        })
    }
}

/// Follows a route's forward. `chunks` are the numbers of chunks that the offsets may have.
///
/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn close_forward(
    stream: &Stream,
    function: &'static str,
    call: &Call,
    out: &ForwardCall,
    chunks: Option<RangeInclusive<usize>>,
) -> Result<()> {
    let Some(offsets) = call.cu_seqlens else { return Ok(()) };
    if stream.properties().is_none() {
        let Some((states, allowed)) = out.intermediate_states.zip(chunks) else { return Ok(()) };
        let spare = states.narrowed(1, check_chunks(&View::new(offsets), allowed)?..states.shape()[1]);
        // SAFETY: the caller's promises.
        return unsafe { pass_state(stream, None, None, &[Some(&spare)]) };
    }
    let results = [
        (Some(out.o), ROW_FOR_TOKEN),
        (out.beta_active, ROW_FOR_TOKEN),
        (out.intermediate_states, ROW_FOR_CHUNK),
        (out.final_state, ALL_ROWS_USED),
    ];
    // SAFETY: the caller's promises.
    unsafe { close(stream, function, offsets, call.shape.tokens, chunks, &results) }
}

/// Follows a route's backward.
///
/// # Safety
/// As for [`close_forward`].
pub(super) unsafe fn close_backward(
    stream: &Stream,
    function: &'static str,
    call: &Call,
    out: &BackwardCall,
) -> Result<()> {
    let Some(offsets) = call.cu_seqlens.filter(|_| stream.properties().is_some()) else { return Ok(()) };
    let [dq, dk, dv, dg, d_beta] = [out.dq, out.dk, out.dv, out.dg, out.d_beta].map(|x| (Some(x), ROW_FOR_TOKEN));
    let [d_a_log, d_dt_bias, d_state] = [out.d_a_log, out.d_dt_bias, out.d_initial_state].map(|x| (x, ALL_ROWS_USED));
    let results = [dq, dk, dv, dg, d_beta, d_a_log, d_dt_bias, d_state];
    // SAFETY: the caller's promises.
    unsafe { close(stream, function, offsets, call.shape.tokens, None, &results) }
}

/// Launches the kernel.
///
/// # Safety
/// The offsets and the results have no gaps, and are alive on the stream's GPU. Each has the rows that it is said to.
unsafe fn close(
    stream: &Stream,
    function: &'static str,
    offsets: RawView,
    tokens: usize,
    chunks: Option<RangeInclusive<usize>>,
    results: &[(Option<RawView>, i32)],
) -> Result<()> {
    let narrow = |count: &usize| i32::try_from(*count).unwrap_or(i32::MAX);
    let mut params = CloseParams {
        offsets: dense_array(&Some(offsets)),
        faults: stream.fault_site(function, explain)?,
        sequences: offsets.shape()[0] as i32 - 1,
        tokens: tokens as i32,
        fewest_chunks: chunks.as_ref().map_or(0, |chunks| narrow(chunks.start())),
        most_chunks: chunks.as_ref().map_or(-1, |chunks| narrow(chunks.end())),
        ..Default::default()
    };
    for (view, rows) in results.iter().filter_map(|&(view, rows)| Some((view?, rows))) {
        let length = view.spec().bytes() / 2;
        let row_length = length / if rows == ROW_FOR_CHUNK { view.shape()[1] } else { tokens };
        params.results[params.count as usize] =
            ClosedResult { data: view.ptr, length: length as i64, row_length: row_length as i64, rows };
        params.count += 1;
    }
    let blocks = stream.properties().map_or(1, |gpu| (4 * gpu.multiprocessors).min(tokens).max(1));
    // SAFETY: the caller's promises, and the kernel stays within each result's length.
    unsafe { stream.launch(&DELTA_RULE_CLOSE_PACKED, Launch::linear(blocks, CLOSE_THREADS as usize, 0), &params) }
}
