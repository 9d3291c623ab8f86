//! Launches the kernels tuned for H100: one persistent pass forward, and one or two backward.

mod backward;
mod decode;
mod forward;
mod keys;
mod launcher;
mod passes;
mod scratch;
mod way;

pub(super) use self::backward::{backward, backward_workspace_bytes};
pub(super) use self::forward::{Forward, forward, forward_workspace_bytes};
use self::passes::most_tiles;
use super::call::Shape;
use crate::DType;
use crate::kernels::attention::hopper::{SLOT_ROWS, UNBOUNDED};

/// Rows are numbered in 32 bits. A tensor with too many has at least 64 GiB, unless they are mostly padding.
fn has_too_many(shape: &Shape, tokens: usize, heads: usize) -> bool {
    most_tiles(shape, tokens, SLOT_ROWS as usize) * heads >= (UNBOUNDED / SLOT_ROWS) as usize
}

/// Why these kernels cannot serve a call on a GPU of compute capability 9.0.
pub(super) fn why_untuned(shape: &Shape) -> Option<&'static str> {
    if shape.dtype == DType::F32 {
        Some("the tuned kernels take bf16 and fp16")
    } else if has_too_many(shape, shape.queries, shape.heads) || has_too_many(shape, shape.keys, shape.key_heads) {
        Some("the tuned kernels take under 2^22 tiles of 128 tokens, over all sequences and heads")
    } else {
        None
    }
}
