//! What the tuned passes of KDA and of the gated delta rule launch alike.

use super::super::call::{BackwardCall, Call, ForwardCall, Shape};
use super::super::invariant;
use super::super::precise::{self, Handover};
use super::super::recurrence::recurrence;
use super::super::spare;
use super::maps::dense_rows;
use super::plan::{Cutting, ForwardScratch, Parts, Tables, Tape, record_bytes};
use crate::device::{Kernel, Launch};
use crate::kernels::delta_rule::hopper::{
    CHAIN_COLUMNS, CHAIN_SHARED_BYTES, ChainParams, DenseRows, GroupSumParams, HEAD_SIZE, HELPER_THREADS, MARK_TOKENS,
    MarkedShares, SCAN_SHARED_BYTES, SCHEDULE_SHARED_BYTES, ScheduleParams,
};
use crate::kernels::delta_rule::recurrence::{Marks, Recurrence};
use crate::kernels::{
    GDN_HOPPER_PRECISE_FORWARD, KDA_HOPPER_CHAIN, KDA_HOPPER_CHAIN_BACKWARD, KDA_HOPPER_PRECISE_FORWARD,
    KDA_HOPPER_SCHEDULE, KDA_HOPPER_SUM_GROUPS,
};
use crate::ops::params::dense_array;
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

/// Whether a call's states, which all share one layout, are [V, K].
pub(super) fn values_first(states: [Option<RawView>; 3]) -> bool {
    states.into_iter().flatten().any(|state| state.strides().last() != Some(&1))
}

/// The launches around a scan.
pub(super) struct Pass<'a> {
    pub stream: &'a Stream,
    pub gpu: &'a DeviceProperties,
    pub shape: &'a Shape,
    pub cutting: Cutting,
    pub tables: Tables,
    /// Null in a forward that no backward will follow.
    pub records: DevicePtr,
    pub precise: Handover,
}

pub(super) fn helper_grid(blocks: [usize; 2], shared_bytes: i32) -> Launch {
    Launch { grid: [blocks[0], blocks[1], 1], ..Launch::linear(1, HELPER_THREADS as usize, shared_bytes as usize) }
}

impl<'a> Pass<'a> {
    /// Also returns the room for the pieces' boundaries.
    pub fn forward(
        stream: &'a Stream,
        gpu: &'a DeviceProperties,
        shape: &'a Shape,
        out: &ForwardCall,
    ) -> (Self, DevicePtr) {
        let cutting = Cutting::choose(shape, gpu);
        let ForwardScratch { tape: Tape { tables, records }, boundaries } =
            ForwardScratch::carve(&mut Arena::new(out.workspace), shape, &cutting, out.tape);
        let precise = tables.handover(shape, records);
        (Self { stream, gpu, shape, cutting, tables, records, precise }, boundaries)
    }

    pub fn backward(stream: &'a Stream, gpu: &'a DeviceProperties, shape: &'a Shape, out: &BackwardCall) -> Self {
        let cutting = Cutting::choose(shape, gpu);
        let Tape { tables, records } = Tape::at(out.tape, shape, &cutting);
        let precise = tables.handover(shape, records);
        Self { stream, gpu, shape, cutting, tables, records, precise }
    }

    pub fn marked_shares(&self, inputs: Recurrence, marks: Marks, scratch: &precise::Scratch) -> MarkedShares {
        MarkedShares { inputs, table: self.tables.starts, marks, partials: scratch.gradients.gate_partials }
    }

    pub fn scan_grid(&self, segments: usize, threads: i32) -> Launch {
        Launch::linear(segments * self.shape.value_heads, threads as usize, SCAN_SHARED_BYTES as usize)
    }

    /// Launches a kernel that may take its SMs before the previous one has ended.
    ///
    /// # Safety
    /// As for [`Stream::launch`], and the kernel calls `wait_for_previous_grid` before it touches what that one writes.
    pub unsafe fn overlap<P>(&self, kernel: &'static Kernel<P>, launch: Launch, params: &P) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe { self.stream.launch_with(kernel, launch, params, true) }
    }

    /// # Safety
    /// As for the route's forward, whose scan has been launched.
    pub unsafe fn finish_forward(&self, call: &Call, out: &ForwardCall) -> Result<()> {
        let records = (self.records, record_bytes(self.shape) as usize);
        // SAFETY: the caller's promises, and the schedule has filled the table.
        unsafe {
            self.precise_forward(call, out)?;
            out.tape.map_or(Ok(()), |_| spare::clear(self.stream, self.gpu, self.shape, self.tables.starts, &[records]))
        }
    }

    /// # Safety
    /// As for [`Self::finish_forward`].
    unsafe fn precise_forward(&self, call: &Call, out: &ForwardCall) -> Result<()> {
        let Some((launch, params)) = self.precise.forward(self.gpu, call, out) else { return Ok(()) };
        let kernel = if self.shape.scalar_gate { &GDN_HOPPER_PRECISE_FORWARD } else { &KDA_HOPPER_PRECISE_FORWARD };
        // It asks for as much shared memory as the scans do, so that no SM has to divide its memory anew.
        let launch = Launch { shared_bytes: SCAN_SHARED_BYTES as usize, ..launch };
        // SAFETY: the caller's promises, and the tape's records have room for the precise kernels'.
        unsafe {
            invariant::mark_all(self.stream, call, self.precise.marks)?;
            self.overlap(kernel, launch, &params)
        }
    }

    /// Fills the tables, and starts the marks.
    ///
    /// # Safety
    /// The tables were carved for this cutting, and the call's offsets are alive.
    pub unsafe fn schedule(&self, call: &Call) -> Result<()> {
        let inputs = recurrence(call);
        let params = ScheduleParams {
            offsets: dense_array(&call.cu_seqlens),
            sequences: self.shape.sequences as i32,
            tokens: self.shape.tokens as i32,
            fewest_tokens: if self.shape.brief_tokens > 0 { self.shape.brief_tokens as i32 + 1 } else { 0 },
            piece_chunks: self.cutting.piece_chunks as i32,
            worth_cutting: self.cutting.worth_cutting as i32,
            segments: self.tables.segments,
            max_segments: self.cutting.max_segments as i32,
            cuts: self.tables.cuts,
            max_cuts: self.cutting.max_cuts as i32,
            starts: self.tables.starts,
            marks: self.precise.marks(DevicePtr::NULL),
            beta: inputs.beta,
            beta_ceiling: inputs.beta_ceiling,
            heads: inputs.value_heads,
        };
        let marks = if self.shape.large_beta { self.shape.sequences * self.shape.value_heads } else { 0 };
        let launch =
            helper_grid([1 + marks.div_ceil((HELPER_THREADS / MARK_TOKENS) as usize), 1], SCHEDULE_SHARED_BYTES);
        // SAFETY: the caller vouches for the buffers, and the cutting's bounds hold whatever the offsets are.
        unsafe { self.stream.launch(&KDA_HOPPER_SCHEDULE, launch, &params) }
    }

    /// Joins the summaries in `boundaries`, and returns whether that took a launch.
    ///
    /// # Safety
    /// The tables are filled, and `boundaries` was carved for this cutting.
    pub unsafe fn chain(&self, boundaries: DevicePtr, backward: bool) -> Result<bool> {
        let heads = self.shape.value_heads;
        let Tables { cuts, transitions, .. } = self.tables;
        // Where all sequences have as many pieces, no block is spare. Otherwise those that need a chain have three.
        let cut_count = self.cutting.max_cuts;
        let least_pieces = if self.shape.packed { 3 } else { cut_count / self.shape.batch };
        if cut_count < 3 || least_pieces < 3 {
            return Ok(false);
        }
        let params =
            ChainParams { cuts, transitions, boundaries, heads: heads as i32, least_pieces: least_pieces as i32 };
        // Each block reads all of a state's transitions, so they take half as many columns only where SMs are to spare.
        let (states, slabs) = (cut_count.div_ceil(least_pieces) * heads, (HEAD_SIZE / CHAIN_COLUMNS) as usize);
        let blocks = [states, if 4 * states * slabs > self.gpu.multiprocessors { slabs } else { 2 * slabs }];
        let kernel = if backward { &KDA_HOPPER_CHAIN_BACKWARD } else { &KDA_HOPPER_CHAIN };
        // SAFETY: the caller vouches for the buffers, and the grid stays inside them.
        unsafe { self.overlap(kernel, helper_grid(blocks, CHAIN_SHARED_BYTES), &params) }.map(|()| true)
    }

    /// Where a scan leaves dq and dk.
    pub fn key_gradients(&self, parts: &Parts, out: &BackwardCall) -> Result<[DenseRows; 2]> {
        let [dq, dk] = parts.rows.unwrap_or([out.dq.ptr, out.dk.ptr]);
        let rows =
            |data| dense_rows(self.stream, self.shape, self.shape.key_heads * parts.count, self.shape.dtype, data);
        Ok([rows(dq)?, rows(dk)?])
    }

    /// Adds up each key head's parts, if it has several.
    ///
    /// # Safety
    /// The parts were carved for this shape, and the gradients are alive.
    pub unsafe fn sum_parts(&self, parts: &Parts, out: &BackwardCall) -> Result<()> {
        let Parts { count, rows: Some(parts) } = *parts else { return Ok(()) };
        let rows = self.shape.rows() * self.shape.key_heads;
        let params = GroupSumParams { parts, sums: [out.dq.ptr, out.dk.ptr], rows: rows as i64, group: count as i32 };
        let blocks = rows.div_ceil(16).min(16 * self.gpu.multiprocessors);
        // SAFETY: the caller vouches for the buffers, and the kernel stays inside `rows`.
        unsafe { self.stream.launch(&KDA_HOPPER_SUM_GROUPS, helper_grid([blocks, 2], 0), &params) }
    }
}
