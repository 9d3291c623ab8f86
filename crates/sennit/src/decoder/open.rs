//! The open chunk, by which a scan has the same bits however its sequence is cut into passes.
//!
//! In batch-invariant mode a slot's state is that at the last multiple of 64 tokens, and pools beside it hold the scan's
//! inputs since. A pass puts its tokens after those, and runs the training forward's scan from that state.
//!
//! The unsafe functions ask for the promises of [`super::pass`].

use std::ops::Range;

use super::batch::{Running, in_rows, on_host};
use super::{CacheKind, Pass};
use crate::device::Launch;
use crate::kernels::decoder::open::*;
use crate::kernels::{DECODER_OPEN_MOVE, DECODER_OPEN_OFFSETS};
use crate::tensor::RawView;
use crate::{DType, Result, Route, TensorSpec, View};

pub(crate) const CHUNK: usize = OPEN_TOKENS as usize;
/// The blocks that share a sequence's rows.
const MOST_SLICES: usize = 256;

/// The cache for one of a scan's inputs.
pub(crate) fn cache(name: &'static str, dtype: DType, width: usize) -> (&'static str, CacheKind, TensorSpec) {
    (name, CacheKind::State, TensorSpec::of(dtype, &[CHUNK, width]))
}

/// Sequences that lie end to end, their states before and after, and their outputs `[T, width]`.
#[derive(Clone, Copy)]
pub(crate) struct Packed {
    /// `None` for one sequence that has all rows.
    pub offsets: Option<RawView>,
    pub before: RawView,
    pub after: RawView,
    pub out: RawView,
}

/// The places of one tensor's rows. A move uses those that it needs.
#[derive(Clone, Copy)]
struct Places {
    pool: RawView,
    fresh: RawView,
    packed: RawView,
}

/// A sequence's tokens in the pool, and a part of the window that they begin.
fn window(sequence: &Running, start: i64, part: i32) -> (usize, Range<usize>) {
    let held = (sequence.past - start as usize) % CHUNK;
    let all = held + sequence.tokens.len();
    let edge = all - all % CHUNK;
    (held, if part == PART_OPEN { edge } else { 0 }..if part == PART_CLOSED { edge } else { all })
}

pub(crate) fn describe(pool: RawView) -> OpenRows {
    let words = pool.dtype().size() as i64 / 2;
    let width = (pool.shape()[pool.shape().len() - 1] as i64 * words) as i32;
    OpenRows { pool: pool.ptr, slot_pitch: pool.strides()[0] * words, width, ..OpenRows::default() }
}

impl Pass<'_> {
    /// Runs a chunked `scan` on the `inputs`, each `[T, width]` with any pitch, and advances a block's `caches`: its
    /// state, its convolution's, and any open chunk. Without one the pass is a prefill.
    pub(crate) unsafe fn scan<const N: usize>(
        &mut self,
        inputs: [RawView; N],
        caches: &[RawView],
        out: RawView,
        scan: impl Fn(&mut Self, [RawView; N], Packed) -> Result<()>,
    ) -> Result<()> {
        let (states, pools) = (caches[0], &caches[2..]);
        // SAFETY: the caller's promises.
        let mut before = unsafe { self.gather(states) }?;
        let mut after = self.take(before.spec());
        if !self.is_invariant() {
            let offsets = self.batch.offsets.filter(|_| self.batch.count > 1);
            scan(self, inputs, Packed { offsets, before, after, out })?;
            // SAFETY: the caller's promises.
            return unsafe { self.scatter(after, states) };
        }
        let places = |packed: [RawView; N]| -> [Places; N] {
            std::array::from_fn(|i| Places { pool: pools[i], fresh: inputs[i], packed: packed[i] })
        };
        // A step's one token closes a chunk only at its end, so one scan serves.
        let parts: &[i32] = if self.segments.is_some() { &[PART_CLOSED, PART_OPEN] } else { &[PART_WHOLE] };
        for &part in parts {
            // SAFETY: the caller's promises.
            self.scoped(|pass| unsafe {
                let count = pass.batch.count;
                let on_cpu = (pass.route == Route::Cpu).then(|| pass.offsets_on_host(part));
                let (offsets, rows) = match (&on_cpu, part) {
                    (Some(offsets), _) => (View::from_slice(offsets, &[count + 1])?.raw, offsets[count] as usize),
                    (None, PART_CLOSED) => (pass.find_offsets(part)?, pass.tokens + count * (CHUNK - 1)),
                    (None, _) => (pass.find_offsets(part)?, count * CHUNK),
                };
                let mut like = |view: RawView| pass.take(TensorSpec::of(view.dtype(), &[rows.max(1), view.shape()[1]]));
                let (packed, scanned) = (inputs.map(&mut like), like(out));
                pass.move_rows(&places(packed), offsets, part, MOVE_GATHER)?;
                scan(pass, packed, Packed { offsets: Some(offsets), before, after, out: scanned })?;
                pass.move_rows(&[Places { pool: out, fresh: out, packed: scanned }], offsets, part, MOVE_PICK)?;
                if part != PART_OPEN {
                    pass.move_states(after, states, false, part == PART_WHOLE)?;
                }
                match part {
                    PART_CLOSED => Ok(()),
                    _ => pass.move_rows(&places(packed), offsets, part, MOVE_KEEP),
                }
            })?;
            (before, after) = (after, before);
        }
        Ok(())
    }

    fn offsets_on_host(&self, part: i32) -> Vec<i32> {
        let (mut offsets, starts) = (vec![0; self.batch.count + 1], on_host(&self.batch.starts));
        for sequence in self.batch.running() {
            offsets[sequence.index + 1] = window(&sequence, starts[sequence.index], part).1.len() as i32;
        }
        (1..offsets.len()).for_each(|index| offsets[index] += offsets[index - 1]);
        offsets
    }

    unsafe fn find_offsets(&mut self, part: i32) -> Result<RawView> {
        let offsets = self.take(TensorSpec::of(DType::I32, &[self.batch.count + 1]));
        let params = OpenParams { rows: self.batch.describe(), offsets: offsets.ptr, part, ..OpenParams::default() };
        // SAFETY: the caller's promises.
        unsafe { self.launch_in_turn(&DECODER_OPEN_OFFSETS, Launch::linear(1, 32, 0), &params) }.map(|()| offsets)
    }

    unsafe fn move_rows(&self, all: &[Places], offsets: RawView, part: i32, kind: i32) -> Result<()> {
        if self.route == Route::Cpu {
            // SAFETY: the caller's promises.
            return all.iter().try_for_each(|&places| unsafe { self.move_on_host(places, offsets, part, kind) });
        }
        let (rows, offsets) = (self.batch.describe(), offsets.ptr);
        let mut params = OpenParams { rows, offsets, part, movement: kind, ..OpenParams::default() };
        for (rows, &Places { pool, fresh, packed }) in params.tensors.iter_mut().zip(all) {
            let (pitch, pooled) = (fresh.strides()[0] * fresh.dtype().size() as i64 / 2, describe(pool));
            let in_pieces = fresh.ptr.is_aligned_to(16) && pitch % 8 == 0 && pooled.width % 8 == 0;
            *rows = OpenRows { fresh: fresh.ptr, packed: packed.ptr, pitch, in_pieces, ..pooled };
        }
        let longest = self.segments.map_or(1, |all| all.iter().map(|segment| segment.ids.len()).max().unwrap_or(1));
        let slices = (longest + if kind == MOVE_GATHER { CHUNK - 1 } else { 0 }).min(MOST_SLICES);
        let launch = Launch { grid: [self.batch.count, slices, all.len()], ..in_rows(1, 1) };
        // SAFETY: the caller's promises, the slots are checked, and `packed` has room for every sequence's part.
        unsafe { self.launch_in_turn(&DECODER_OPEN_MOVE, launch, &params) }
    }

    unsafe fn move_on_host(&self, places: Places, offsets: RawView, part: i32, kind: i32) -> Result<()> {
        let (offsets, starts, running) = (on_host(&offsets), on_host(&self.batch.starts), self.batch.running());
        if self.is_real() && kind == MOVE_PICK && running.len() < self.batch.count {
            // SAFETY: the caller's promises, and the outputs are dense.
            unsafe { self.stream.zero(places.fresh.ptr, places.fresh.spec().bytes()) }?;
        }
        for sequence in &running {
            let (held, Range { start, end }) = window(sequence, starts[sequence.index], part);
            let new = held.clamp(start, end);
            let rows = |view: RawView, first: usize, count: usize| view.narrowed(0, first..first + count);
            let pooled = |first: usize, count| {
                rows(rows(places.pool, sequence.slot, 1).reshaped(&places.pool.shape()[1..]), first % CHUNK, count)
            };
            let packed = |first, count| rows(places.packed, offsets[sequence.index] as usize + first - start, count);
            // SAFETY: the caller's promises.
            unsafe {
                if kind == MOVE_GATHER && new > start {
                    self.copy(pooled(start, new - start), packed(start, new - start))?;
                }
                if new == end {
                    continue;
                }
                let fresh = rows(places.fresh, sequence.tokens.start + new - held, end - new);
                match kind {
                    MOVE_GATHER => self.copy(fresh, packed(new, end - new)),
                    MOVE_PICK => self.copy(packed(new, end - new), fresh),
                    _ => self.copy(fresh, pooled(new, end - new)),
                }?;
            }
        }
        Ok(())
    }
}
