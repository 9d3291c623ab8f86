//! How a call's work is divided, and where its buffers lie. All of it follows from the shape and the device.

use super::super::call::Shape;
use crate::kernels::ssd::hopper::{
    CHUNK, Chunk, ChunkTable, Division, Marks, PIECE_LENGTH, Relay, Sizes, WIDTH, WINDOW,
};
use crate::tensor::Arena;
use crate::{DeviceProperties, DevicePtr};

/// In chunks. A shorter piece would spend more on its summary and on filling the pipeline than it saves.
const SHORTEST_PIECE: usize = 12;
/// What it costs to pass a state from one piece to the next, in the time of one chunk.
const RELAY_OVERHEAD: usize = 3;
const MOST_RELAYED_PIECES: usize = 8;
/// The time that a summary takes, if a scan of the same piece takes `PIECE_LENGTH`.
const SUMMARY_TIME: i32 = 8;
/// What a block of the gradient kernel spends before its first slab and after its last, in the time of one slab.
const BLOCK_OVERHEAD: usize = 4;
const MOST_PARTS: usize = 8;

/// The counts that size every grid and buffer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Plan {
    pub shape: Shape,
    /// In all heads.
    pub slabs: usize,
    pub slices: usize,
    /// Blocks of the gradient kernel that visit a slab in a window: its two halves, for every two slices.
    pub shares: usize,
    /// In all rows.
    pub windows: usize,
    pub division: Division,
    pub scan_blocks: usize,
    /// Into which the gradient kernel cuts the heads of a group.
    pub parts: usize,
}

impl Plan {
    pub fn choose(shape: &Shape, gpu: &DeviceProperties) -> Self {
        let slabs = shape.heads * shape.head_size.div_ceil(WIDTH as usize);
        let slices = shape.state_size / WIDTH as usize;
        let shares = 2 * slices.div_ceil(2);
        let windows = shape.batch * shape.tokens.div_ceil(WINDOW as usize);

        let chunks = shape.tokens / CHUNK as usize;
        let division = divide(shape.batch * slabs, chunks, gpu.multiprocessors, !shape.batch_invariant);
        let scan_blocks = (shape.batch * slabs * (division.summaries as usize + 1)).min(gpu.multiprocessors);

        let (blocks, visits) = (windows * shape.groups * shares, slabs / shape.groups);
        let time = |&parts: &usize| {
            let adding_up = if parts > 1 { BLOCK_OVERHEAD } else { 0 };
            (blocks * parts).div_ceil(gpu.multiprocessors) * (visits.div_ceil(parts) + BLOCK_OVERHEAD) + adding_up
        };
        // Parts take memory, which is only worth spending while the grid is small.
        let most_parts = (3 * gpu.multiprocessors / blocks).min(visits).clamp(1, MOST_PARTS);
        let parts = (1..=most_parts).min_by_key(time).unwrap_or(1);
        Self { shape: *shape, slabs, slices, shares, windows, division, scan_blocks, parts }
    }

    pub fn sizes(&self) -> Sizes {
        let shape = &self.shape;
        Sizes {
            tokens: shape.tokens as i32,
            windows: (self.windows / shape.batch) as i32,
            heads: shape.heads as i32,
            head_size: shape.head_size as i32,
            slabs: (self.slabs / shape.heads) as i32,
            group: shape.group() as i32,
            slices: self.slices as i32,
            shares: self.shares as i32,
        }
    }

    /// The elements of dB, and of dC.
    pub fn group_elements(&self) -> usize {
        self.shape.rows() * self.shape.groups * self.shape.state_size
    }

    fn take_checkpoints(&self, arena: &mut Arena) -> DevicePtr {
        arena.take::<u16>(self.windows * self.slabs * WIDTH as usize * self.shape.state_size)
    }

    fn take_like_x(&self, arena: &mut Arena) -> DevicePtr {
        arena.take::<u16>(self.shape.rows() * self.shape.heads * self.shape.head_size)
    }
}

/// Cuts walks so that they keep all multiprocessors busy.
fn divide(walks: usize, chunks: usize, multiprocessors: usize, may_summarize: bool) -> Division {
    let most = (chunks / SHORTEST_PIECE).max(1);
    // Each piece joins the summaries of all before it, so more of them than the square root gain nothing.
    let abreast = (multiprocessors / walks).min(most).min(chunks.isqrt());
    if may_summarize && abreast > 1 {
        // One more piece is scanned while the summaries are made, and is as long as that allows.
        let abreast = abreast as i32;
        return Division { walks: walks as i32, pieces: abreast + 1, lead: SUMMARY_TIME, summaries: abreast - 1 };
    }
    // Pieces that follow each other add no arithmetic, and fill the last wave better than whole walks do.
    let time = |&pieces: &usize| {
        let relay = if pieces > 1 { RELAY_OVERHEAD } else { 0 };
        (walks * pieces).div_ceil(multiprocessors).max(pieces) * (chunks.div_ceil(pieces) + relay)
    };
    let pieces = (1..=most.min(MOST_RELAYED_PIECES)).min_by_key(time).unwrap_or(1);
    Division { walks: walks as i32, pieces: pieces as i32, lead: PIECE_LENGTH, summaries: 0 }
}

/// Where the sequences of packed rows begin, and the chunks that follow from that. Both are null for plain rows.
#[derive(Default)]
pub(super) struct Schedule {
    pub marks: Marks,
    pub table: ChunkTable,
}

impl Schedule {
    fn carve(arena: &mut Arena, shape: &Shape) -> Self {
        let mut schedule = Self::default();
        if shape.has_seq_idx {
            let pitch = shape.tokens.div_ceil(32);
            schedule.marks = Marks { words: arena.take::<u32>(shape.batch * pitch), pitch: pitch as i32 };
        }
        if shape.has_seq_idx || shape.spans.is_some() {
            // With seq_idx each token may be a sequence. Each span may add a short chunk or an empty one.
            let whole = if shape.has_seq_idx { shape.tokens } else { shape.tokens / CHUNK as usize };
            let pitch = whole + shape.spans.unwrap_or(0);
            let chunks = arena.take::<Chunk>(shape.batch * pitch);
            schedule.table = ChunkTable { chunks, counts: arena.take::<i32>(shape.batch), pitch: pitch as i32 };
        }
        schedule
    }
}

pub(super) struct Tape {
    pub schedule: Schedule,
    /// Null if no backward will follow.
    pub checkpoints: DevicePtr,
    /// The output before the gate z.
    pub ungated: Option<DevicePtr>,
}

impl Tape {
    pub fn carve(arena: &mut Arena, plan: &Plan) -> Self {
        Self {
            schedule: Schedule::carve(arena, &plan.shape),
            checkpoints: plan.take_checkpoints(arena),
            ungated: plan.shape.has_z.then(|| plan.take_like_x(arena)),
        }
    }
}

pub(super) struct ScanScratch {
    pub relay: Relay,
    /// From the counter on, the bytes that must be zeros when a scan starts.
    pub zeroed_bytes: usize,
}

impl ScanScratch {
    fn carve(arena: &mut Arena, plan: &Plan) -> Self {
        let Division { walks, pieces, summaries, .. } = plan.division;
        if pieces == 1 && walks as usize == plan.scan_blocks {
            return Self { relay: Relay::default(), zeroed_bytes: 0 };
        }
        let parts = if pieces > 1 { 4 * walks as usize * (summaries as usize + 1) } else { 0 };
        let legs_taken = arena.take::<i32>(1 + parts);
        let relay = Relay {
            legs_taken,
            flags: legs_taken.add_bytes(size_of::<i32>()),
            shares: arena.take::<f32>(parts),
            states: arena.take::<f32>(parts * WIDTH as usize / 4 * plan.shape.state_size),
        };
        Self { relay, zeroed_bytes: (1 + parts) * size_of::<i32>() }
    }
}

pub(super) struct ForwardScratch {
    pub tape: Tape,
    pub scan: ScanScratch,
}

impl ForwardScratch {
    pub fn carve(arena: &mut Arena, plan: &Plan, tape: Option<DevicePtr>) -> Self {
        let tape = match tape {
            Some(tape) => Tape::carve(&mut Arena::new(tape), plan),
            None => Tape { schedule: Schedule::carve(arena, &plan.shape), checkpoints: DevicePtr::NULL, ungated: None },
        };
        Self { tape, scan: ScanScratch::carve(arena, plan) }
    }
}

pub(super) struct BackwardScratch {
    pub scan: ScanScratch,
    pub checkpoints: DevicePtr,
    /// The gradient of the output before the gate z.
    pub d_ungated: Option<DevicePtr>,
    pub d_steps: DevicePtr,
    pub window_sums: DevicePtr,
    pub bias_sums: DevicePtr,
    /// If D has a value for each channel.
    pub channel_sums: Option<DevicePtr>,
    /// dB and dC for each part, if there are several.
    pub parts: Option<[DevicePtr; 2]>,
}

impl BackwardScratch {
    pub fn carve(arena: &mut Arena, plan: &Plan) -> Self {
        let (shape, shares) = (&plan.shape, plan.slabs * plan.shares);
        Self {
            scan: ScanScratch::carve(arena, plan),
            checkpoints: plan.take_checkpoints(arena),
            d_ungated: shape.has_z.then(|| plan.take_like_x(arena)),
            d_steps: arena.take::<f32>(shares * shape.rows()),
            window_sums: arena.take::<f32>(plan.windows * shares * 2),
            bias_sums: arena.take::<f32>(plan.windows * shape.heads),
            channel_sums: shape.d_per_channel.then(|| arena.take::<f32>(plan.windows * shape.heads * shape.head_size)),
            parts: (plan.parts > 1).then(|| [(); 2].map(|()| arena.take::<f32>(plan.parts * plan.group_elements()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    fn division(batch: usize, tokens: usize, heads: usize, groups: usize) -> (i32, i32, usize) {
        let shape = Shape {
            batch,
            tokens,
            heads,
            head_size: 64,
            groups,
            state_size: 128,
            dtype: DType::BF16,
            has_seq_idx: false,
            has_z: false,
            d_per_channel: false,
            spans: None,
            batch_invariant: false,
        };
        let plan = Plan::choose(&shape, &DeviceProperties::h100());
        (plan.division.pieces, plan.division.summaries, plan.parts)
    }

    #[test]
    fn work_is_only_divided_further_if_it_would_leave_the_gpu_idle() {
        assert_eq!(division(1, 8192, 128, 8), (1, 0, 1));
        assert_eq!(division(4, 4096, 80, 1), (2, 0, 1));
        assert_eq!(division(1, 32768, 32, 1), (5, 3, 1));
        assert_eq!(division(1, 2048, 128, 1), (1, 0, 4));
        assert_eq!(division(1, 1, 1, 1), (1, 0, 1));
    }
}
