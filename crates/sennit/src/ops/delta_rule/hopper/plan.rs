//! How a call is cut into segments, and where its buffers lie. All of it follows from the shape and the device.

use super::super::call::{CHUNK, Shape};
use super::super::portable::carve_table;
use super::super::precise::{self, Handover};
use crate::kernels::delta_rule::hopper::gdn::HISTORY_BYTES;
use crate::kernels::delta_rule::hopper::{HEAD_SIZE, RECORD_BYTES, STATE_SIZE, Segment, TAPE_ALIGNMENT};
use crate::kernels::delta_rule::portable::chunked::STRIP_HISTORY_BYTES;
use crate::kernels::delta_rule::precise::{GDN_FACTOR_BYTES, KDA_FACTOR_BYTES, PreciseTape, Records};
use crate::tensor::Arena;
use crate::{DeviceProperties, DevicePtr};

/// What a cut's extra launches and their filling of the pipeline cost, as chunks of a scan.
const LAUNCH_CHUNKS: usize = 8;

/// The gated delta rule adds dq and dk of this many value heads in place. Each addition rounds to bf16.
const MOST_SHARING: usize = 4;

/// A marked head's record holds the precise kernels' history, and then their factors.
const PRECISE_HISTORY_BYTES: i32 = HEAD_SIZE / 16 * STRIP_HISTORY_BYTES;
const _: () = assert!(PRECISE_HISTORY_BYTES + GDN_FACTOR_BYTES <= HISTORY_BYTES);
const _: () = assert!(PRECISE_HISTORY_BYTES + KDA_FACTOR_BYTES <= RECORD_BYTES);
const _: () = assert!(TAPE_ALIGNMENT as usize == Arena::ALIGNMENT);

/// Bounds that hold whatever the offsets are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Cutting {
    /// A sequence of more chunks is cut into pieces of at most this many on average.
    pub piece_chunks: usize,
    /// Nothing is cut unless the longest sequence has this many chunks.
    pub worth_cutting: usize,
    pub max_segments: usize,
    /// The pieces of all sequences that are cut. If it is 0, the passes that find and join summaries are left out.
    pub max_cuts: usize,
}

/// The chunks that a piece has on average, if cutting may pay. The GPU has room for `rooms` pieces of every head.
fn piece_chunks(shape: &Shape, chunks: usize, rooms: usize) -> Option<usize> {
    // Each of the two passes leaves one piece out, so there is room for one more. Pieces are joined one after another,
    // so more of them than the square root gain nothing.
    let piece = chunks.div_ceil(rooms + 1).max(chunks.isqrt());
    if shape.packed && shape.sequences > 1 {
        // Such a batch may well fill the GPU as it is, so it is cut less readily.
        let least_rooms = if shape.scalar_gate { 4 } else { 2 };
        (rooms >= least_rooms && chunks >= 3 * LAUNCH_CHUNKS).then_some(piece.max(LAUNCH_CHUNKS))
    } else {
        // KDA's chunks take twice as long.
        (chunks >= 2 * piece + if shape.scalar_gate { LAUNCH_CHUNKS } else { LAUNCH_CHUNKS / 2 }).then_some(piece)
    }
}

impl Cutting {
    /// A block walks one head of one segment, so sequences are cut when their heads would leave half of the GPU idle.
    pub fn choose(shape: &Shape, gpu: &DeviceProperties) -> Self {
        let chunks = shape.tokens.div_ceil(CHUNK);
        let rooms = (gpu.multiprocessors / (shape.batch * shape.value_heads)).max(1);
        let Some(piece_chunks) = piece_chunks(shape, chunks, rooms).filter(|_| !shape.batch_invariant) else {
            return Self {
                piece_chunks: chunks,
                worth_cutting: 0,
                max_segments: shape.routed_sequences(),
                max_cuts: 0,
            };
        };
        let pieces = chunks.div_ceil(piece_chunks);
        let (max_segments, max_cuts) = if shape.packed {
            // A sequence has one piece more than the whole pieces that end before its last token.
            let more = pieces - 1;
            (shape.routed_sequences() + more, more + more.min(shape.sequences))
        } else {
            (shape.batch * pieces, shape.batch * pieces)
        };
        Self { piece_chunks, worth_cutting: 2 * piece_chunks, max_segments, max_cuts }
    }

    /// The backward has one for each segment, and for each slice of a last piece.
    pub fn backward_walks(&self) -> usize {
        self.max_segments + self.max_cuts
    }

    fn take_states(&self, arena: &mut Arena, shape: &Shape) -> DevicePtr {
        arena.take::<f32>(self.max_cuts * shape.value_heads * STATE_SIZE as usize)
    }
}

/// What the forward works out about its segments, and the backward uses again.
pub(super) struct Tables {
    pub segments: DevicePtr,
    pub cuts: DevicePtr,
    pub transitions: DevicePtr,
    /// Null if no b can be above 1.
    pub marks: DevicePtr,
    /// Null for a dense batch.
    pub starts: DevicePtr,
}

impl Tables {
    pub fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting) -> Self {
        Self {
            segments: arena.take::<Segment>(cutting.max_segments),
            cuts: arena.take::<Segment>(cutting.max_cuts),
            transitions: cutting.take_states(arena, shape),
            marks: precise::carve_marks(arena, shape),
            starts: carve_table(arena, shape),
        }
    }

    /// `records` are the tape's, or null.
    pub fn handover(&self, shape: &Shape, records: DevicePtr) -> Handover {
        let at = |offset: i32| Records { data: records.add_bytes(offset as usize), stride: record_bytes(shape) };
        let tape = PreciseTape { history: at(0), factors: at(PRECISE_HISTORY_BYTES) };
        let tape = if records == DevicePtr::NULL { PreciseTape::default() } else { tape };
        Handover { marks: self.marks, table: self.starts, tape }
    }
}

pub(super) fn record_bytes(shape: &Shape) -> i32 {
    if shape.scalar_gate { HISTORY_BYTES } else { RECORD_BYTES }
}

pub(super) struct Tape {
    pub tables: Tables,
    pub records: DevicePtr,
}

impl Tape {
    /// The records come last, and end the tape without any padding.
    pub fn at(start: DevicePtr, shape: &Shape, cutting: &Cutting) -> Self {
        let mut arena = Arena::new(start);
        Self { tables: Tables::carve(&mut arena, shape, cutting), records: arena.take_bytes(0) }
    }

    pub fn bytes(shape: &Shape, cutting: &Cutting) -> usize {
        let records = shape.chunk_capacity() * shape.value_heads * record_bytes(shape) as usize;
        Arena::measure(|arena| Tables::carve(arena, shape, cutting)) + records
    }
}

pub(super) struct ForwardScratch {
    /// Its records are null if no backward will follow.
    pub tape: Tape,
    pub boundaries: DevicePtr,
}

impl ForwardScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting, tape: Option<DevicePtr>) -> Self {
        let tape = match tape {
            Some(tape) => Tape::at(tape, shape, cutting),
            None => Tape { tables: Tables::carve(arena, shape, cutting), records: DevicePtr::NULL },
        };
        Self { tape, boundaries: cutting.take_states(arena, shape) }
    }
}

/// dq and dk before a key head's parts are added up.
pub(super) struct Parts {
    /// How many each key head has.
    pub count: usize,
    /// None if that is one.
    pub rows: Option<[DevicePtr; 2]>,
}

impl Parts {
    fn carve(arena: &mut Arena, shape: &Shape, count: usize) -> Self {
        let elements = shape.rows() * shape.key_heads * count * HEAD_SIZE as usize;
        Self { count, rows: (count > 1).then(|| [(); 2].map(|()| arena.take::<u16>(elements))) }
    }
}

/// For KDA's backward.
pub(super) struct KdaScratch {
    pub boundaries: DevicePtr,
    pub slice_states: DevicePtr,
    pub gate_sums: DevicePtr,
    pub parts: Parts,
    pub precise: precise::Scratch,
}

impl KdaScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, gpu: &DeviceProperties, cutting: &Cutting) -> Self {
        let gate_sums = arena.take::<f32>(cutting.backward_walks() * 2 * shape.value_heads * HEAD_SIZE as usize);
        let (([boundaries, slice_states], parts), precise) = precise::Scratch::carve(arena, shape, gpu, |arena| {
            ([(); 2].map(|()| cutting.take_states(arena, shape)), Parts::carve(arena, shape, shape.group()))
        });
        Self { boundaries, slice_states, gate_sums, parts, precise }
    }
}

/// For the gated delta rule's backward.
pub(super) struct GdnScratch {
    pub boundaries: DevicePtr,
    pub slice_states: DevicePtr,
    pub parts: Parts,
    pub precise: precise::Scratch,
    /// These three lie in one run of `tally_bytes`, which starts as zeros.
    pub gate_sums: DevicePtr,
    pub chunks_sent: DevicePtr,
    pub blocks_started: DevicePtr,
    pub tally_bytes: usize,
}

impl GdnScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, gpu: &DeviceProperties, cutting: &Cutting) -> Self {
        let sharing = (1..=MOST_SHARING).rfind(|&heads| shape.group().is_multiple_of(heads)).unwrap_or(1);
        let word_for_each_block = cutting.backward_walks() * shape.value_heads * size_of::<u32>();
        let tally_bytes = 3 * word_for_each_block + size_of::<u32>();
        let tallies = arena.take_bytes(tally_bytes);
        let (([boundaries, slice_states], parts), precise) = precise::Scratch::carve(arena, shape, gpu, |arena| {
            ([(); 2].map(|()| cutting.take_states(arena, shape)), Parts::carve(arena, shape, shape.group() / sharing))
        });
        Self {
            boundaries,
            slice_states,
            parts,
            precise,
            gate_sums: tallies,
            chunks_sent: tallies.add_bytes(2 * word_for_each_block),
            blocks_started: tallies.add_bytes(3 * word_for_each_block),
            tally_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    fn shape(tokens: usize, heads: usize, packed: Option<usize>) -> Shape {
        Shape {
            batch: 1,
            tokens,
            sequences: packed.unwrap_or(1),
            key_heads: heads,
            value_heads: heads,
            key_size: 128,
            value_size: 128,
            packed: packed.is_some(),
            dtype: DType::BF16,
            gate_dtype: DType::BF16,
            scalar_gate: false,
            large_beta: false,
            batch_invariant: false,
            brief_tokens: 0,
        }
    }

    fn cutting(tokens: usize, heads: usize, packed: Option<usize>) -> Cutting {
        Cutting::choose(&shape(tokens, heads, packed), &DeviceProperties::h100())
    }

    #[test]
    fn only_few_heads_on_a_long_sequence_are_cut() {
        assert_eq!(cutting(8192, 96, None).max_cuts, 0);
        assert_eq!(cutting(384, 1, None).max_cuts, 0);
        assert_eq!(
            cutting(32768, 16, None),
            Cutting { piece_chunks: 57, worth_cutting: 114, max_segments: 9, max_cuts: 9 }
        );
    }

    #[test]
    fn a_scalar_gate_cuts_one_sequence_more_readily_than_several() {
        let segments = |tokens, heads, packed| {
            let shape = Shape { scalar_gate: true, ..shape(tokens, heads, packed) };
            Cutting::choose(&shape, &DeviceProperties::h100()).max_segments
        };
        for packed in [None, Some(1)] {
            assert_eq!(segments(512, 16, packed), 1);
            assert_eq!(segments(1024, 16, packed), 4);
            assert_eq!(segments(1024, 48, packed), 1);
            assert_eq!(segments(8192, 48, packed), 3);
            assert_eq!(segments(8192, 96, packed), 1);
        }
        assert_eq!(segments(1024, 16, Some(2)), 2);
        assert_eq!(segments(8192, 48, Some(2)), 2);
        assert_eq!(segments(8192, 32, Some(2)), 6);
    }

    #[test]
    fn a_beta_that_may_pass_one_adds_little_to_the_backwards_workspace() {
        let bytes = |tokens, large_beta| {
            let shape = Shape { scalar_gate: true, large_beta, ..shape(tokens, 32, None) };
            super::super::backward_workspace_bytes(&shape, &DeviceProperties::h100())
        };
        for tokens in [8192, 131_072] {
            assert!(bytes(tokens, true) - bytes(tokens, false) < 20 << 20);
        }
    }

    #[test]
    fn the_bounds_hold_for_every_way_to_pack_three_sequences() {
        for tokens in [1024, 1025, 2049, 3000] {
            let bounds = cutting(tokens, 4, Some(3));
            for first in 0..=tokens {
                for second in 0..=tokens - first {
                    let pieces = [first, second, tokens - first - second]
                        .map(|length| length.div_ceil(CHUNK).div_ceil(bounds.piece_chunks).max(1));
                    assert!(pieces.iter().sum::<usize>() <= bounds.max_segments);
                    assert!(pieces.iter().filter(|&&count| count > 1).sum::<usize>() <= bounds.max_cuts);
                }
            }
        }
    }
}
