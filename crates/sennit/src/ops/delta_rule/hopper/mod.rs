//! Launches the kernels tuned for H100: one fused scan each way, with small kernels before and after it.

mod maps;
mod plan;

use self::maps::{dense_rows, input_maps};
use self::plan::{BackwardScratch, Cutting, ForwardScratch, Tables, Tape};
use super::call::{BackwardCall, Call, ForwardCall, Shape};
use super::recurrence::recurrence;
use crate::device::Launch;
use crate::kernels::delta_rule::hopper::{
    BACKWARD_THREADS, CHAIN_COLUMNS, CHAIN_SHARED_BYTES, ChainParams, ClearParams, FORWARD_THREADS, GateSumParams,
    GroupSumParams, HEAD_SIZE, HELPER_THREADS, SCAN_SHARED_BYTES, SCHEDULE_SHARED_BYTES, ScanBackwardParams,
    ScanForwardParams, ScheduleParams,
};
use crate::kernels::{
    KDA_HOPPER_BACKWARD, KDA_HOPPER_BACKWARD_SUMMARY, KDA_HOPPER_CHAIN, KDA_HOPPER_CLEAR, KDA_HOPPER_FORWARD,
    KDA_HOPPER_SCHEDULE, KDA_HOPPER_SUM_GATES, KDA_HOPPER_SUM_GROUPS,
};
use crate::ops::params::dense_array;
use crate::ops::params::panel_map;
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

const _: () = assert!(crate::kernels::delta_rule::hopper::CHUNK as usize == super::call::CHUNK);

pub(super) fn tape_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| Tape::carve(arena, shape, &Cutting::choose(shape, gpu)))
}

pub(super) fn forward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties, taped: bool) -> usize {
    let tape = taped.then_some(DevicePtr::NULL);
    Arena::measure(|arena| ForwardScratch::carve(arena, shape, &Cutting::choose(shape, gpu), tape))
}

pub(super) fn backward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    Arena::measure(|arena| BackwardScratch::carve(arena, shape, &Cutting::choose(shape, gpu)))
}

/// Whether a call's states, which all share one layout, are [V, K].
fn values_first(states: [Option<RawView>; 3]) -> bool {
    states.into_iter().flatten().any(|state| state.strides().last() != Some(&1))
}

/// The launches that both passes share.
struct Pass<'a> {
    stream: &'a Stream,
    gpu: &'a DeviceProperties,
    shape: &'a Shape,
    cutting: Cutting,
    tables: &'a Tables,
}

fn helper_grid(blocks: [usize; 2], shared_bytes: i32) -> Launch {
    Launch { grid: [blocks[0], blocks[1], 1], ..Launch::linear(1, HELPER_THREADS as usize, shared_bytes as usize) }
}

impl Pass<'_> {
    fn scan_grid(&self, segments: usize, jobs: usize, threads: i32) -> Launch {
        let launch = Launch::linear(1, threads as usize, SCAN_SHARED_BYTES as usize);
        Launch { grid: [segments * self.shape.value_heads, jobs, 1], ..launch }
    }

    /// Joins the summaries in `boundaries`.
    ///
    /// # Safety
    /// The tables are filled, and `boundaries` was carved for this cutting.
    unsafe fn chain(&self, boundaries: DevicePtr, backward: bool) -> Result<()> {
        if self.cutting.max_cuts < 3 {
            return Ok(());
        }
        let heads = self.shape.value_heads;
        let Tables { cuts, transitions, .. } = *self.tables;
        let params = ChainParams { cuts, transitions, boundaries, heads: heads as i32, backward: backward.into() };
        let blocks = [self.cutting.max_cuts * heads, (HEAD_SIZE / CHAIN_COLUMNS) as usize];
        // SAFETY: the caller vouches for the buffers, and the grid stays inside them.
        unsafe { self.stream.launch(&KDA_HOPPER_CHAIN, helper_grid(blocks, CHAIN_SHARED_BYTES), &params) }
    }

    /// Zeroes the rows of a packed batch that lie outside every sequence.
    ///
    /// # Safety
    /// The tables are filled, and each of at most five tensors is dense with one row for each token.
    unsafe fn clear_outside(&self, tensors: impl IntoIterator<Item = RawView>) -> Result<()> {
        if !self.shape.packed {
            return Ok(());
        }
        let tokens = self.shape.tokens;
        let mut params = ClearParams { coverage: self.tables.coverage, tokens: tokens as i32, ..Default::default() };
        for (i, tensor) in tensors.into_iter().enumerate() {
            params.tensors[i] = tensor.ptr;
            params.row_bytes[i] = (tensor.spec().bytes() / tokens) as i32;
        }
        let blocks = tokens.min(4 * self.gpu.multiprocessors);
        // SAFETY: the caller vouches for the tensors, and the coverage lies inside their tokens.
        unsafe { self.stream.launch(&KDA_HOPPER_CLEAR, helper_grid([blocks, 1], 0), &params) }
    }
}

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    let shape = &call.shape;
    let cutting = Cutting::choose(shape, gpu);
    let ForwardScratch { tape: Tape { tables, records }, boundaries } =
        ForwardScratch::carve(&mut Arena::new(out.workspace), shape, &cutting, out.tape);
    let pass = Pass { stream, gpu, shape, cutting, tables: &tables };

    let schedule = ScheduleParams {
        offsets: dense_array(&call.cu_seqlens),
        sequences: shape.sequences as i32,
        tokens: shape.tokens as i32,
        piece_chunks: cutting.piece_chunks as i32,
        segments: tables.segments,
        max_segments: cutting.max_segments as i32,
        cuts: tables.cuts,
        max_cuts: cutting.max_cuts as i32,
        coverage: tables.coverage,
    };
    let summary = ScanForwardParams {
        inputs: recurrence(call),
        values_first: values_first([call.initial_state, out.final_state, out.intermediate_states]).into(),
        maps: input_maps(stream, call)?,
        v: panel_map(stream, &call.v)?,
        o: dense_rows(stream, shape, shape.dtype, out.o.ptr)?,
        segments: tables.cuts,
        initial_state: RawView::ptr_or_null(&call.initial_state),
        boundaries,
        transitions: tables.transitions,
        summarize: 1,
        ..Default::default()
    };
    let scan = ScanForwardParams {
        segments: tables.segments,
        final_state: RawView::ptr_or_null(&out.final_state),
        records,
        beta_active: RawView::ptr_or_null(&out.beta_active),
        intermediate_states: RawView::ptr_or_null(&out.intermediate_states),
        intermediate_chunks: out.intermediate_states.map_or(0, |states| states.shape()[0] * states.shape()[1]) as i32,
        summarize: 0,
        ..summary
    };

    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape. The schedule comes
    // first, and keeps every segment inside the tokens and the bounds of the cutting.
    unsafe {
        stream.launch(&KDA_HOPPER_SCHEDULE, helper_grid([1, 1], SCHEDULE_SHARED_BYTES), &schedule)?;
        if cutting.max_cuts > 0 {
            stream.launch(&KDA_HOPPER_FORWARD, pass.scan_grid(cutting.max_cuts, 2, FORWARD_THREADS), &summary)?;
            pass.chain(boundaries, false)?;
        }
        stream.launch(&KDA_HOPPER_FORWARD, pass.scan_grid(cutting.max_segments, 1, FORWARD_THREADS), &scan)?;
        pass.clear_outside([out.o].into_iter().chain(out.beta_active))
    }
}

/// # Safety
/// As for [`forward`], which wrote the tape for the same shape.
pub(super) unsafe fn backward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &BackwardCall) -> Result<()> {
    let shape = &call.shape;
    let cutting = Cutting::choose(shape, gpu);
    let Tape { tables, records } = Tape::carve(&mut Arena::new(out.tape), shape, &cutting);
    let BackwardScratch { boundaries, gate_sums, parts } =
        BackwardScratch::carve(&mut Arena::new(out.workspace), shape, &cutting);
    let pass = Pass { stream, gpu, shape, cutting, tables: &tables };

    let sums = [out.dq.ptr, out.dk.ptr];
    let [dq, dk] = parts.unwrap_or(sums);
    let scan = ScanBackwardParams {
        inputs: recurrence(call),
        values_first: values_first([call.initial_state, out.d_final_state, out.d_initial_state]).into(),
        maps: input_maps(stream, call)?,
        d_o: panel_map(stream, &out.d_o)?,
        dq: dense_rows(stream, shape, shape.dtype, dq)?,
        dk: dense_rows(stream, shape, shape.dtype, dk)?,
        dv: dense_rows(stream, shape, shape.dtype, out.dv.ptr)?,
        dg: dense_rows(stream, shape, shape.gate_dtype, out.dg.ptr)?,
        segments: tables.segments,
        records,
        d_final_state: RawView::ptr_or_null(&out.d_final_state),
        d_initial_state: RawView::ptr_or_null(&out.d_initial_state),
        boundaries,
        gate_sums,
        d_beta: dense_array(&Some(out.d_beta)),
    };
    let gates = GateSumParams {
        segments: tables.segments,
        gate_sums,
        d_dt_bias: dense_array(&out.d_dt_bias),
        d_a_log: dense_array(&out.d_a_log),
        max_segments: cutting.max_segments as i32,
        heads: shape.value_heads as i32,
    };

    // SAFETY: the caller vouches for the call's tensors and for the tape, and the rest was carved for this shape.
    unsafe {
        if cutting.max_cuts > 0 {
            let summary = ScanBackwardParams { segments: tables.cuts, ..scan };
            let grid = pass.scan_grid(cutting.max_cuts, 1, BACKWARD_THREADS);
            stream.launch(&KDA_HOPPER_BACKWARD_SUMMARY, grid, &summary)?;
            pass.chain(boundaries, true)?;
        }
        stream.launch(&KDA_HOPPER_BACKWARD, pass.scan_grid(cutting.max_segments, 1, BACKWARD_THREADS), &scan)?;
        if let Some(parts) = parts {
            let rows = shape.rows() * shape.key_heads;
            let groups = GroupSumParams { parts, sums, rows: rows as i64, group: shape.group() as i32 };
            let blocks = rows.div_ceil(16).min(16 * gpu.multiprocessors);
            stream.launch(&KDA_HOPPER_SUM_GROUPS, helper_grid([blocks, 2], 0), &groups)?;
        }
        if out.d_dt_bias.is_some() || out.d_a_log.is_some() {
            let grid = helper_grid([shape.value_heads, 1], HELPER_THREADS / 32 * size_of::<f32>() as i32);
            stream.launch(&KDA_HOPPER_SUM_GATES, grid, &gates)?;
        }
        pass.clear_outside([out.dq, out.dk, out.dv, out.dg, out.d_beta])
    }
}
