//! Sorts the pairs by expert, and brings results back from that order.

use crate::device::Launch;
use crate::kernels::experts::{
    PAIR_THREADS, PairSumParams, SORT_PIECE, SORT_THREADS, ScaleGradientParams, Schedule, SortParams, TICKET_COUNTERS,
    UnusedRowsParams,
};
use crate::kernels::{EXPERTS_CLEAR_UNUSED, EXPERTS_COUNT, EXPERTS_PLACE, EXPERTS_SCALE_GRADIENTS, EXPERTS_SUM};
use crate::op::Declared;
use crate::ops::experts::problem::{Problem, no_expert};
use crate::ops::experts::{Experts, ExpertsInputs};
use crate::ops::params::dense_array;
use crate::tensor::{Arena, RawView};
use crate::{DevicePtr, Result, Stream};

const PIECE: usize = SORT_PIECE as usize;
/// Each block reads the counts of all.
const MOST_BLOCKS: usize = 128;
const SORT_BYTES: usize = 8 * PIECE + 64;
const CLEARING_BLOCKS: usize = 1024;

pub(super) struct Sorted {
    problem: Problem,
    pub schedule: Schedule,
    counts: DevicePtr,
    tickets: DevicePtr,
}

fn for_threads(count: usize) -> Launch {
    Launch::linear(count.div_ceil(PAIR_THREADS as usize), PAIR_THREADS as usize, 0)
}

impl Sorted {
    pub fn carve(arena: &mut Arena, problem: &Problem) -> Self {
        let (experts, rows) = (problem.experts, problem.rows());
        let schedule = Schedule {
            starts: arena.take::<i32>(experts + 1),
            tile_starts: arena.take::<i32>(experts + 1),
            tokens: arena.take::<i32>(rows),
            scales: arena.take::<f32>(rows),
            places: arena.take::<i32>(problem.pairs()),
            experts: experts as i32,
        };
        let counts = arena.take::<i32>(problem.pairs().div_ceil(PIECE).min(MOST_BLOCKS) * experts);
        Self { problem: *problem, schedule, counts, tickets: arena.take::<i32>(TICKET_COUNTERS as usize) }
    }

    /// One of the counters that the sort sets to 0.
    pub fn counter(&self, which: usize) -> DevicePtr {
        self.tickets.add_bytes(which * size_of::<i32>())
    }

    pub unsafe fn sort(&self, stream: &Stream, inputs: &ExpertsInputs<'_>) -> Result<()> {
        let pairs = self.problem.pairs();
        let share = pairs.div_ceil(MOST_BLOCKS).next_multiple_of(PIECE);
        let params = SortParams {
            schedule: self.schedule,
            index: dense_array(&Some(inputs.top_k_index.raw)),
            weights: dense_array(&Some(inputs.top_k_weights.raw)),
            counts: self.counts,
            tickets: self.tickets,
            faults: stream.fault_site(Experts::FUNCTION, no_expert)?,
            pairs: pairs as i32,
            top_k: self.problem.top_k as i32,
            share: share as i32,
        };
        let launch = Launch::linear(pairs.div_ceil(share), SORT_THREADS as usize, SORT_BYTES);
        // SAFETY: the caller's promises. Only an index that names an expert gets a row, and `rows` bounds those.
        unsafe {
            if pairs > share {
                stream.launch(&EXPERTS_COUNT, launch, &params)?;
            }
            stream.launch(&EXPERTS_PLACE, launch, &params)
        }
    }

    /// Sums the sorted `rows` of each token.
    pub unsafe fn sum(&self, stream: &Stream, rows: DevicePtr, out: DevicePtr) -> Result<()> {
        let (problem, in_pieces) = (&self.problem, self.problem.has_pieces());
        let count = problem.tokens * problem.width / if in_pieces { 8 } else { 1 };
        let (width, top_k, dtype) = (problem.width as i32, problem.top_k as i32, problem.dtype.tag());
        let places = self.schedule.places;
        let params = PairSumParams { places, rows, out, count: count as i64, width, top_k, dtype, in_pieces };
        // SAFETY: the caller's promises, and the sort made the places.
        unsafe { stream.launch(&EXPERTS_SUM, for_threads(count), &params) }
    }

    pub unsafe fn scale_gradients(
        &self,
        stream: &Stream,
        d_scales: DevicePtr,
        parts: usize,
        out: &RawView,
    ) -> Result<()> {
        let [pairs, rows, parts] = [self.problem.pairs(), self.problem.rows(), parts].map(|n| n as i32);
        let (places, out) = (self.schedule.places, dense_array(&Some(*out)));
        let params = ScaleGradientParams { places, d_scales, out, pairs, rows, parts };
        // SAFETY: as for the sum.
        unsafe { stream.launch(&EXPERTS_SCALE_GRADIENTS, for_threads(pairs as usize), &params) }
    }

    /// Zeroes the rows of a dense matrix that this routing does not reach.
    pub unsafe fn clear_unused(&self, stream: &Stream, matrix: &RawView) -> Result<()> {
        let (rows, pitch) = (matrix.shape()[0], matrix.shape()[1] * matrix.dtype().size() / 2);
        let used = self.schedule.starts.add_bytes(self.problem.experts * size_of::<i32>());
        let params = UnusedRowsParams { used, data: matrix.ptr, pitch: pitch as i64, rows: rows as i32 };
        let blocks = (rows - self.problem.pairs() + 1).min(CLEARING_BLOCKS);
        // SAFETY: the caller's promises.
        unsafe { stream.launch(&EXPERTS_CLEAR_UNUSED, Launch::linear(blocks, PAIR_THREADS as usize, 0), &params) }
    }
}
