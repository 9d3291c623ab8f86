//! What the passes keep in the workspace.

use super::super::call::Shape;
use super::passes::{Pass, Width, most_tiles};
use super::way::{Queries, Way, stored_bytes};
use crate::DevicePtr;
use crate::kernels::attention::hopper::{SLOT_ROWS, Sequence, TileTable};
use crate::tensor::Arena;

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
    /// Of dk and dv. Null with one part.
    pub part_sums: [DevicePtr; 2],
}

impl BackwardScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, way: &Way) -> Self {
        let (rows, fused) = (padded_queries(shape) * shape.heads, way.queries == Queries::Fused);
        Self {
            tickets: arena.take::<i32>(way.tickets()),
            tables: [Pass::queries(shape), Pass::keys(shape, fused)].map(|pass| table(arena, shape, &pass)),
            shifts: arena.take::<f32>(rows),
            large_shifts: arena.take::<i32>(Pass::queries(shape).items(shape)),
            deltas: arena.take::<f32>(rows),
            dq_sums: if fused { arena.take::<f32>(rows * sum_size(shape)) } else { DevicePtr::NULL },
            d_scores: match way.queries {
                Queries::Stored => arena.take::<u8>(way.wave * stored_bytes(&way.shape)),
                _ => DevicePtr::NULL,
            },
            part_sums: [shape.key_size, shape.value_size].map(|size| match way.parts {
                1 => DevicePtr::NULL,
                _ => arena.take::<f32>(shape.batch * shape.keys * way.shape.key_heads * size),
            }),
        }
    }
}
