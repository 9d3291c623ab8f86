//! What the passes keep in the workspace.

use super::super::call::Shape;
use super::passes::{Pass, most_tiles};
use crate::DevicePtr;
use crate::kernels::attention::hopper::{SLOT_ROWS, Sequence, TileTable};
use crate::tensor::Arena;

/// With fewer keys, zeroing and rounding dq's sums takes longer than the two products that fusing saves.
const FUSED_KEYS: usize = 2048;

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

pub(super) struct BackwardScratch {
    /// For the pass over queries, and for that over keys.
    pub tickets: DevicePtr,
    /// Likewise.
    pub tables: [TileTable; 2],
    pub shifts: DevicePtr,
    pub large_shifts: DevicePtr,
    pub deltas: DevicePtr,
    /// If the shape suits the fused pass.
    pub dq_sums: Option<DevicePtr>,
}

impl BackwardScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, deterministic: bool) -> Self {
        let rows = padded_queries(shape) * shape.heads;
        let long = shape.keys >= FUSED_KEYS && shape.queries >= SLOT_ROWS as usize / 4;
        let fused = !deterministic && !shape.packed && shape.key_size <= 128 && long;
        Self {
            tickets: arena.take::<i32>(2),
            tables: [Pass::queries(shape), Pass::keys(shape, fused)].map(|pass| table(arena, shape, &pass)),
            shifts: arena.take::<f32>(rows),
            large_shifts: arena.take::<i32>(Pass::queries(shape).items(shape)),
            deltas: arena.take::<f32>(rows),
            dq_sums: fused.then(|| arena.take::<f32>(rows * shape.key_size)),
        }
    }
}
