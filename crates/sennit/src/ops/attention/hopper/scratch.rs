//! What the passes keep in the workspace.

use super::super::call::{Rule, Shape};
use super::passes::{Pass, Width, is_triangle, most_tiles};
use crate::kernels::attention::hopper::{KEY_ROWS_WIDE, SLOT_ROWS, Sequence, TileTable};
use crate::tensor::Arena;
use crate::{DeviceProperties, DevicePtr};

/// With fewer keys, zeroing and rounding dq's sums takes longer than the two products that fusing saves.
const FUSED_KEYS: usize = 2048;
/// The most dS that is stored, for each multiprocessor. That is a round at 8192 tokens with four heads in a group.
const STORED_BYTES: usize = 4 << 20;

pub(super) fn padded_queries(shape: &Shape) -> usize {
    most_tiles(shape, shape.queries, SLOT_ROWS as usize) * SLOT_ROWS as usize
}

fn table(arena: &mut Arena, shape: &Shape, pass: &Pass) -> TileTable {
    if !shape.packed {
        return TileTable::default();
    }
    let capacity = pass.tiles(shape);
    let (entries, count) = (arena.take::<Sequence>(capacity), arena.take::<i32>(1));
    TileTable { entries, count, capacity: capacity as i32, rows: pass.rows as i32 }
}

pub(super) struct ForwardScratch {
    pub tickets: DevicePtr,
    pub table: TileTable,
}

impl ForwardScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape) -> Self {
        Self { tickets: arena.take::<i32>(1), table: table(arena, shape, &Pass::forward(shape)) }
    }
}

/// How a backward finds dq.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queries {
    /// In a pass of its own, which makes S and dP again.
    Repeated,
    /// The pass over keys adds it up.
    Fused,
    /// From the dS that the pass over keys stored, for a wave of this many key heads at a time.
    Stored { heads: usize },
}

impl Queries {
    pub fn choose(shape: &Shape, rule: &Rule, gpu: &DeviceProperties, deterministic: bool) -> Self {
        if Width::of(shape) > Width::Up128 {
            return stored_heads(shape, rule, gpu).map_or(Self::Repeated, |heads| Self::Stored { heads });
        }
        // Unless blocks walk in step, dq's sums leave the L2 cache between additions, and two passes are faster.
        let in_step = (rule.left, rule.right) == (None, None)
            || Pass::keys(shape, true).is_paired(shape, rule, shape.batch * shape.key_heads, gpu);
        let long = shape.keys >= FUSED_KEYS && shape.queries >= SLOT_ROWS as usize / 4;
        if !deterministic && !shape.packed && long && in_step { Self::Fused } else { Self::Repeated }
    }

    /// The key heads that a launch takes, counted through a dense batch.
    pub fn wave_heads(self, shape: &Shape) -> usize {
        if let Self::Stored { heads } = self { heads } else { shape.batch * shape.key_heads }
    }

    /// One for each launch of a pass.
    pub fn tickets(self, shape: &Shape) -> usize {
        2 * (shape.batch * shape.key_heads).div_ceil(self.wave_heads(shape))
    }
}

/// Of one key head's dS.
fn stored_bytes(shape: &Shape) -> usize {
    let (rows, tiles) = (KEY_ROWS_WIDE as usize, shape.keys.div_ceil(KEY_ROWS_WIDE as usize));
    (tiles * (tiles + 1) / 2).saturating_mul(shape.group() * rows * rows * shape.dtype.size())
}

/// The fastest wave whose dS fits, unless it leaves too many SMs idle. Each takes a pair of key tiles in a round.
fn stored_heads(shape: &Shape, rule: &Rule, gpu: &DeviceProperties) -> Option<usize> {
    let (all, pairs) = (shape.batch * shape.key_heads, shape.keys.div_ceil(2 * KEY_ROWS_WIDE as usize));
    let most = (STORED_BYTES * gpu.multiprocessors / stored_bytes(shape)).min(all);
    let rounds_of = |heads: usize| (heads * pairs).div_ceil(gpu.multiprocessors);
    let rounds = |heads: usize| all / heads * rounds_of(heads) + rounds_of(all % heads);
    let best = (most / 2 + 1..=most).rev().min_by_key(|&heads| rounds(heads))?;
    (is_triangle(shape, rule) && 4 * rounds(best) <= 5 * rounds(all)).then_some(best)
}

/// The columns of the fused pass's sums.
pub(super) fn sum_size(shape: &Shape) -> usize {
    if Width::of(shape) == Width::Up64 { 64 } else { 128 }
}

pub(super) struct BackwardScratch {
    pub tickets: DevicePtr,
    /// For the pass over queries, and for that over keys.
    pub tables: [TileTable; 2],
    pub shifts: DevicePtr,
    pub large_shifts: DevicePtr,
    pub deltas: DevicePtr,
    /// Null unless the way is [`Queries::Fused`].
    pub dq_sums: DevicePtr,
    /// Null unless it is [`Queries::Stored`].
    pub d_scores: DevicePtr,
}

impl BackwardScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, way: Queries) -> Self {
        let (rows, fused) = (padded_queries(shape) * shape.heads, way == Queries::Fused);
        Self {
            tickets: arena.take::<i32>(way.tickets(shape)),
            tables: [Pass::queries(shape), Pass::keys(shape, fused)].map(|pass| table(arena, shape, &pass)),
            shifts: arena.take::<f32>(rows),
            large_shifts: arena.take::<i32>(Pass::queries(shape).items(shape)),
            deltas: arena.take::<f32>(rows),
            dq_sums: if fused { arena.take::<f32>(rows * sum_size(shape)) } else { DevicePtr::NULL },
            d_scores: match way {
                Queries::Stored { heads } => arena.take::<u8>(heads * stored_bytes(shape)),
                _ => DevicePtr::NULL,
            },
        }
    }
}
