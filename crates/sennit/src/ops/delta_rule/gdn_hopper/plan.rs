//! Where a call's buffers lie.

use super::super::call::{CHUNK, Shape};
use super::super::hopper::plan::{Cutting, Tables};
use crate::DevicePtr;
use crate::kernels::delta_rule::hopper::gdn::{ChunkList, ChunkPlace, HISTORY_BYTES, OPERAND_BYTES, STATE_IMAGE_BYTES};
use crate::tensor::Arena;

fn most_chunks(shape: &Shape) -> usize {
    shape.max_chunks(CHUNK).min(shape.rows())
}

/// `bytes` for each chunk and value head.
fn take_records(arena: &mut Arena, shape: &Shape, bytes: i32) -> DevicePtr {
    arena.take_bytes(most_chunks(shape) * shape.value_heads * bytes as usize)
}

/// What is known before any state is.
pub(super) struct Prepared {
    pub tables: Tables,
    pub chunks: ChunkList,
    pub operands: DevicePtr,
}

impl Prepared {
    fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting) -> Self {
        let count = most_chunks(shape);
        let places = if shape.packed { arena.take::<ChunkPlace>(count) } else { DevicePtr::NULL };
        Self {
            tables: Tables::carve(arena, shape, cutting),
            chunks: ChunkList { places, count: count as i32 },
            operands: take_records(arena, shape, OPERAND_BYTES),
        }
    }
}

pub(super) struct Tape {
    pub prepared: Prepared,
    pub history: DevicePtr,
}

impl Tape {
    pub fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting) -> Self {
        Self { prepared: Prepared::carve(arena, shape, cutting), history: take_records(arena, shape, HISTORY_BYTES) }
    }
}

pub(super) struct ForwardScratch {
    /// Its history is null if no backward will follow.
    pub tape: Tape,
    pub boundaries: DevicePtr,
}

impl ForwardScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting, tape: Option<DevicePtr>) -> Self {
        let tape = match tape {
            Some(tape) => Tape::carve(&mut Arena::new(tape), shape, cutting),
            None => Tape { prepared: Prepared::carve(arena, shape, cutting), history: DevicePtr::NULL },
        };
        Self { tape, boundaries: cutting.take_states(arena, shape) }
    }
}

pub(super) struct BackwardScratch {
    pub boundaries: DevicePtr,
    pub d_states: DevicePtr,
    pub gate_sums: DevicePtr,
}

impl BackwardScratch {
    pub fn carve(arena: &mut Arena, shape: &Shape, cutting: &Cutting) -> Self {
        Self {
            boundaries: cutting.take_states(arena, shape),
            d_states: take_records(arena, shape, STATE_IMAGE_BYTES),
            gate_sums: take_records(arena, shape, size_of::<[f32; 2]>() as i32),
        }
    }
}
