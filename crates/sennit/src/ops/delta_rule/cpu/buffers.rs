//! The layouts of the tape and the workspace.

use super::super::call::{CHUNK as SPAN, Shape};
use crate::tensor::{Arena, RawView};
use crate::{DType, Device, TensorSpec};

/// The tape: the state that enters each span, [B, NT, HV, K, V].
pub(super) fn checkpoints(shape: &Shape) -> TensorSpec {
    let spans = shape.max_chunks(SPAN) / shape.batch.max(1);
    TensorSpec::of(DType::F32, &[shape.batch, spans, shape.value_heads, shape.key_size, shape.value_size])
}

/// The backward's workspace: each task's share of the gradients to which several tasks add.
pub(super) struct Shares {
    /// Of `dt_bias` and then `A_log`: [N, HV, K + 1].
    pub gates: RawView,
    /// Of q and of k, [B, T, HV, K], if several value heads share a key head.
    pub probes: Option<[RawView; 2]>,
}

impl Shares {
    pub fn carve(arena: &mut Arena, shape: &Shape) -> Self {
        let Shape { batch, tokens, sequences, key_heads, value_heads, key_size, .. } = *shape;
        let mut take = |sizes: &[usize]| {
            let spec = TensorSpec::of(DType::F32, sizes);
            RawView::dense(Device::Cpu, arena.take_bytes(spec.bytes()), spec)
        };
        let rows = [batch, tokens, value_heads, key_size];
        Self {
            gates: take(&[sequences, value_heads, key_size + 1]),
            probes: (value_heads > key_heads).then(|| [take(&rows), take(&rows)]),
        }
    }
}
