//! How a call is cut into segments, and where its buffers lie. All of it follows from the shape and the device.

use super::super::call::{CHUNK, Shape};
use crate::kernels::delta_rule::hopper::gdn::HISTORY_BYTES;
use crate::kernels::delta_rule::hopper::{Coverage, HEAD_SIZE, RECORD_BYTES, STATE_SIZE, Segment};
use crate::tensor::Arena;
use crate::{DeviceProperties, DevicePtr};

/// A shorter piece would spend more on its summary and on filling the pipeline than it saves.
const SHORTEST_PIECE: usize = 8;

/// The gated delta rule adds dq and dk of this many value heads in place. Each addition rounds to bf16.
const MOST_SHARING: usize = 4;

/// Bounds that hold whatever the offsets are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Cutting {
    /// A sequence of more chunks is cut into pieces of at most this many.
    pub piece_chunks: usize,
    pub max_segments: usize,
    /// The pieces of all sequences that are cut. If it is 0, the passes that find and join summaries are left out.
    pub max_cuts: usize,
}

impl Cutting {
    /// A block walks one head of one segment, so sequences are cut when their heads would leave half of the GPU idle.
    pub fn choose(shape: &Shape, gpu: &DeviceProperties) -> Self {
        let chunks = shape.tokens.div_ceil(CHUNK);
        let rooms = (gpu.multiprocessors / (shape.batch * shape.value_heads)).max(1);
        // With a scalar gate each of the two passes leaves one piece out, so there is room for one more. A summary
        // then costs as much as the scan, and a packed batch, which may well fill the GPU as it is, is cut less readily.
        let spare = usize::from(shape.scalar_gate);
        let least_rooms = if shape.scalar_gate && shape.packed { 4 } else { 2 };
        // Pieces are joined one after another, so more of them than the square root gain nothing.
        let piece_chunks = chunks.div_ceil(rooms + spare).max(chunks.isqrt()).max(SHORTEST_PIECE);
        if rooms < least_rooms || chunks < (2 + spare) * SHORTEST_PIECE {
            return Self { piece_chunks: chunks, max_segments: shape.sequences, max_cuts: 0 };
        }
        let pieces = chunks.div_ceil(piece_chunks);
        if shape.packed {
            // A sequence has one piece more than the whole pieces that end before its last token.
            let more = pieces - 1;
            Self { piece_chunks, max_segments: shape.sequences + more, max_cuts: more + more.min(shape.sequences) }
        } else {
            Self { piece_chunks, max_segments: shape.batch * pieces, max_cuts: shape.batch * pieces }
        }
    }

    fn take_states(&self, arena: &mut Arena, shape: &Shape) -> DevicePtr {
        arena.take::<f32>(self.max_cuts * shape.value_heads * STATE_SIZE as usize)
    }
}

/// What the forward works out about its segments, and the backward uses again.
pub(super) struct Tables {
    pub segments: DevicePtr,
    pub cuts: DevicePtr,
    pub coverage: DevicePtr,
    pub transitions: DevicePtr,
}

impl Tables {
    pub fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting) -> Self {
        Self {
            segments: arena.take::<Segment>(cutting.max_segments),
            cuts: arena.take::<Segment>(cutting.max_cuts),
            coverage: arena.take::<Coverage>(1),
            transitions: cutting.take_states(arena, shape),
        }
    }
}

pub(super) struct Tape {
    pub tables: Tables,
    pub records: DevicePtr,
}

impl Tape {
    pub fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting) -> Self {
        let record_bytes = if shape.scalar_gate { HISTORY_BYTES } else { RECORD_BYTES } as usize;
        Self {
            tables: Tables::carve(arena, shape, cutting),
            records: arena.take_bytes(shape.chunk_capacity() * shape.value_heads * record_bytes),
        }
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
            Some(tape) => Tape::carve(&mut Arena::new(tape), shape, cutting),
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
    pub gate_sums: DevicePtr,
    pub parts: Parts,
}

impl KdaScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting) -> Self {
        let channels = shape.value_heads * HEAD_SIZE as usize;
        Self {
            boundaries: cutting.take_states(arena, shape),
            gate_sums: arena.take::<f32>(cutting.max_segments * 2 * channels),
            parts: Parts::carve(arena, shape, shape.group()),
        }
    }
}

/// For the gated delta rule's backward.
pub(super) struct GdnScratch {
    pub boundaries: DevicePtr,
    pub slice_states: DevicePtr,
    pub parts: Parts,
    /// These three lie in one run of `tally_bytes`, which starts as zeros.
    pub gate_sums: DevicePtr,
    pub chunks_sent: DevicePtr,
    pub blocks_started: DevicePtr,
    pub tally_bytes: usize,
}

impl GdnScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting) -> Self {
        let sharing = (1..=MOST_SHARING).rfind(|&heads| shape.group().is_multiple_of(heads)).unwrap_or(1);
        let word_for_each_block = (cutting.max_segments + cutting.max_cuts) * shape.value_heads * size_of::<u32>();
        let tally_bytes = 3 * word_for_each_block + size_of::<u32>();
        let tallies = arena.take_bytes(tally_bytes);
        Self {
            boundaries: cutting.take_states(arena, shape),
            slice_states: cutting.take_states(arena, shape),
            parts: Parts::carve(arena, shape, shape.group() / sharing),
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

    fn cutting(tokens: usize, heads: usize, packed: Option<usize>) -> Cutting {
        let shape = Shape {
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
        };
        Cutting::choose(&shape, &DeviceProperties::h100())
    }

    #[test]
    fn only_few_heads_on_a_long_sequence_are_cut() {
        assert_eq!(cutting(8192, 96, None).max_cuts, 0);
        assert_eq!(cutting(512, 1, None).max_cuts, 0);
        assert_eq!(cutting(32768, 16, None), Cutting { piece_chunks: 64, max_segments: 8, max_cuts: 8 });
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
