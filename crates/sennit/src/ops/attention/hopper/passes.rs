//! The kernel and the tiles of each pass.

use super::super::call::{Call, Shape};
use crate::device::Kernel;
use crate::kernels::attention::hopper::{
    FORWARD_ROWS, FORWARD_ROWS64, FORWARD_STEP, FORWARD_STEP256, KEY_ROWS, KEY_ROWS_WIDE, KEY_STEP, KEY_STEP64,
    PassParams, QUERY_ROWS, QUERY_STEP, QUERY_STEP192, QUERY_STEP256,
};
use crate::kernels::*;
use crate::{DType, DeviceProperties};

/// The pairs (D, Dv) that have kernels.
pub(super) const HEAD_SIZES: [(usize, usize); 4] = [(64, 64), (128, 128), (192, 128), (256, 256)];

/// The side whose rows a block keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Queries,
    Keys,
}

#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub kernel: &'static Kernel<PassParams>,
    pub kept: Side,
    /// That a block keeps.
    pub rows: usize,
    /// Rows of the other side that it takes at a time.
    pub step: usize,
}

impl Pass {
    fn new(shape: &Shape, kept: Side, (kernels, rows, step): ([&'static Kernel<PassParams>; 2], i32, i32)) -> Self {
        Self { kernel: kernels[usize::from(shape.dtype == DType::F16)], kept, rows: rows as usize, step: step as usize }
    }

    pub fn forward(shape: &Shape) -> Self {
        let choice = match shape.key_size {
            64 => ([&ATTENTION_FORWARD_64_BF16, &ATTENTION_FORWARD_64_FP16], FORWARD_ROWS64, FORWARD_STEP),
            128 => ([&ATTENTION_FORWARD_128_BF16, &ATTENTION_FORWARD_128_FP16], FORWARD_ROWS, FORWARD_STEP),
            192 => ([&ATTENTION_FORWARD_192_BF16, &ATTENTION_FORWARD_192_FP16], FORWARD_ROWS, FORWARD_STEP),
            _ => ([&ATTENTION_FORWARD_256_BF16, &ATTENTION_FORWARD_256_FP16], FORWARD_ROWS, FORWARD_STEP256),
        };
        Self::new(shape, Side::Queries, choice)
    }

    /// Gives dq.
    pub fn queries(shape: &Shape) -> Self {
        let choice = match shape.key_size {
            64 => ([&ATTENTION_QUERIES_64_BF16, &ATTENTION_QUERIES_64_FP16], QUERY_ROWS, QUERY_STEP),
            128 => ([&ATTENTION_QUERIES_128_BF16, &ATTENTION_QUERIES_128_FP16], QUERY_ROWS, QUERY_STEP),
            192 => ([&ATTENTION_QUERIES_192_BF16, &ATTENTION_QUERIES_192_FP16], QUERY_ROWS, QUERY_STEP192),
            _ => ([&ATTENTION_QUERIES_256_BF16, &ATTENTION_QUERIES_256_FP16], QUERY_ROWS, QUERY_STEP256),
        };
        Self::new(shape, Side::Queries, choice)
    }

    /// Gives dk and dv. If `fused`, which needs a head size up to 128, it also adds up dq.
    pub fn keys(shape: &Shape, fused: bool) -> Self {
        let choice = match (shape.key_size, fused) {
            (64, true) => ([&ATTENTION_FUSED_64_BF16, &ATTENTION_FUSED_64_FP16], KEY_ROWS, KEY_STEP64),
            (128, true) => ([&ATTENTION_FUSED_128_BF16, &ATTENTION_FUSED_128_FP16], KEY_ROWS, KEY_STEP),
            (64, _) => ([&ATTENTION_KEYS_64_BF16, &ATTENTION_KEYS_64_FP16], KEY_ROWS, KEY_STEP64),
            (128, _) => ([&ATTENTION_KEYS_128_BF16, &ATTENTION_KEYS_128_FP16], KEY_ROWS, KEY_STEP),
            (192, _) => ([&ATTENTION_KEYS_192_BF16, &ATTENTION_KEYS_192_FP16], KEY_ROWS_WIDE, KEY_STEP),
            _ => ([&ATTENTION_KEYS_256_BF16, &ATTENTION_KEYS_256_FP16], KEY_ROWS_WIDE, KEY_STEP),
        };
        Self::new(shape, Side::Keys, choice)
    }

    /// The most tiles of kept rows that one head has.
    pub fn tiles(&self, shape: &Shape) -> usize {
        most_tiles(shape, if self.kept == Side::Queries { shape.queries } else { shape.keys }, self.rows)
    }

    /// The most items that the blocks share.
    pub fn items(&self, shape: &Shape) -> usize {
        self.tiles(shape) * if self.kept == Side::Queries { shape.heads } else { shape.key_heads }
    }

    /// Whether blocks should take a long and a short tile of keys together, which makes them walk in step. They do in a
    /// dense, causal batch, if the last wave of pairs leaves the SMs idle for at most an eighth of the time.
    pub fn is_paired(&self, call: &Call, gpu: &DeviceProperties) -> bool {
        let Call { shape, rule, .. } = call;
        let triangle = !shape.packed && shape.queries == shape.keys && (rule.left, rule.right) == (None, Some(0));
        let pairs = most_tiles(shape, shape.keys, 2 * self.rows) * shape.key_heads;
        self.kept == Side::Keys && triangle && 8 * pairs >= 7 * pairs.next_multiple_of(gpu.multiprocessors)
    }
}

/// A packed batch's rows past the last offset count as one more sequence.
pub(super) fn most_tiles(shape: &Shape, tokens: usize, rows: usize) -> usize {
    if shape.packed { tokens / rows + shape.sequences + 1 } else { shape.batch * tokens.div_ceil(rows) }
}
