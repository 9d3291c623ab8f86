//! How the portable scan divides its work, and the memory that it needs.

use super::super::call::Shape;
use crate::kernels::ssd::portable::WindowCuts;
use crate::kernels::ssd::squares::SIDE;
use crate::tensor::Arena;
use crate::{DType, DeviceProperties, DevicePtr};

/// More heads to a block would save little more of the work on G.
const MOST_BLOCK_HEADS: usize = 8;
/// Blocks get fewer heads until each SM has this many blocks.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;

/// The squares that cover `size` tokens, channels or columns.
pub(super) fn squares(size: usize) -> usize {
    size.div_ceil(SIDE as usize)
}

/// Of all rows.
pub(super) fn windows(shape: &Shape) -> usize {
    shape.batch * squares(shape.tokens)
}

/// bf16 goes to the tensor cores. fp16 is widened, because a state can outgrow its range.
pub(super) fn has_narrow_operands(shape: &Shape) -> bool {
    shape.dtype == DType::BF16
}

/// A group's heads, in sets that each share a block.
pub(super) struct HeadSets {
    pub heads: usize,
    pub count: usize,
}

impl HeadSets {
    pub(super) fn new(shape: &Shape, gpu: &DeviceProperties) -> Self {
        let spare = windows(shape) * shape.heads / (BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors);
        let count = shape.group().div_ceil(spare.clamp(1, MOST_BLOCK_HEADS));
        Self { heads: shape.group().div_ceil(count), count }
    }
}

fn carve_checkpoints(arena: &mut Arena, shape: &Shape) -> DevicePtr {
    let elements = windows(shape) * shape.heads * shape.head_size * shape.state_size.next_multiple_of(8);
    arena.take_bytes(elements * if has_narrow_operands(shape) { 2 } else { 4 })
}

/// What the forward's kernels pass to each other and to the backward. Without a backward it lies in the workspace.
pub(super) struct Tape {
    pub cuts: DevicePtr,
    pub checkpoints: DevicePtr,
    /// Null unless a span's state must have the bits of the one that the walk carries.
    pub unrounded: DevicePtr,
}

impl Tape {
    pub(super) fn carve(arena: &mut Arena, shape: &Shape) -> Self {
        let (cuts, checkpoints) = (arena.take::<WindowCuts>(windows(shape)), carve_checkpoints(arena, shape));
        let is_exact = shape.batch_invariant && shape.spans.is_some() && has_narrow_operands(shape);
        let elements = windows(shape) * shape.heads * shape.head_size * shape.state_size;
        Self { cuts, checkpoints, unrounded: if is_exact { arena.take::<f32>(elements) } else { DevicePtr::NULL } }
    }
}

/// The kernels' parameters say what each is.
pub(super) struct BackwardScratch {
    pub checkpoints: DevicePtr,
    pub dy: DevicePtr,
    pub d_scores: DevicePtr,
    pub direct: DevicePtr,
    pub crossing: DevicePtr,
    pub d_skips: DevicePtr,
}

impl BackwardScratch {
    pub(super) fn carve(arena: &mut Arena, shape: &Shape, gpu: &DeviceProperties) -> Self {
        let steps = shape.rows() * shape.heads;
        let sets = shape.groups * HeadSets::new(shape, gpu).count;
        Self {
            checkpoints: carve_checkpoints(arena, shape),
            dy: arena.take_bytes(usize::from(shape.has_z) * steps * shape.head_size * shape.dtype.size()),
            d_scores: arena.take::<f32>(sets * shape.rows() * SIDE as usize),
            direct: arena.take::<f32>(steps),
            crossing: arena.take::<f32>((1 + squares(shape.state_size)) * steps),
            d_skips: arena.take::<f32>(windows(shape) * shape.heads * shape.head_size),
        }
    }
}
