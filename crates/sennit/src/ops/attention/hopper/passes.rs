//! The kernel and the tiles of each pass.

use self::Width::{Up64, Up96, Up128, Up192, Up256};
use super::super::call::{Rule, Shape};
use crate::device::Kernel;
use crate::kernels::attention::hopper::{
    FORWARD_ROWS, FORWARD_ROWS64, FORWARD_STEP, FORWARD_STEP256, KEY_ROWS, KEY_ROWS_WIDE, KEY_STEP, KEY_STEP64,
    PassParams, QUERY_ROWS, QUERY_STEP, QUERY_STEP192, QUERY_STEP256,
};
use crate::kernels::*;
use crate::{DType, DeviceProperties};

/// The head sizes that have kernels. Smaller heads are padded with zeros as they are loaded.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Width {
    Up64,
    Up96,
    Up128,
    /// With values of up to 128.
    Up192,
    Up256,
}

impl Width {
    pub fn of(shape: &Shape) -> Self {
        match (shape.key_size, shape.value_size) {
            (..=64, ..=64) => Up64,
            (..=96, ..=96) => Up96,
            (..=128, ..=128) => Up128,
            (..=192, ..=128) => Up192,
            _ => Up256,
        }
    }
}

/// The side whose rows a block keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Queries,
    Keys,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Queries { Self::Keys } else { Self::Queries }
    }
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
        let choice = match Width::of(shape) {
            Up64 => ([&ATTENTION_FORWARD_64_BF16, &ATTENTION_FORWARD_64_FP16], FORWARD_ROWS64, FORWARD_STEP),
            Up96 => ([&ATTENTION_FORWARD_96_BF16, &ATTENTION_FORWARD_96_FP16], FORWARD_ROWS, FORWARD_STEP),
            Up128 => ([&ATTENTION_FORWARD_128_BF16, &ATTENTION_FORWARD_128_FP16], FORWARD_ROWS, FORWARD_STEP),
            Up192 => ([&ATTENTION_FORWARD_192_BF16, &ATTENTION_FORWARD_192_FP16], FORWARD_ROWS, FORWARD_STEP),
            Up256 => ([&ATTENTION_FORWARD_256_BF16, &ATTENTION_FORWARD_256_FP16], FORWARD_ROWS, FORWARD_STEP256),
        };
        Self::new(shape, Side::Queries, choice)
    }

    /// Gives dq.
    pub fn queries(shape: &Shape) -> Self {
        let choice = match Width::of(shape) {
            Up64 => ([&ATTENTION_QUERIES_64_BF16, &ATTENTION_QUERIES_64_FP16], QUERY_ROWS, QUERY_STEP),
            Up96 => ([&ATTENTION_QUERIES_96_BF16, &ATTENTION_QUERIES_96_FP16], QUERY_ROWS, QUERY_STEP),
            Up128 => ([&ATTENTION_QUERIES_128_BF16, &ATTENTION_QUERIES_128_FP16], QUERY_ROWS, QUERY_STEP),
            Up192 => ([&ATTENTION_QUERIES_192_BF16, &ATTENTION_QUERIES_192_FP16], QUERY_ROWS, QUERY_STEP192),
            Up256 => ([&ATTENTION_QUERIES_256_BF16, &ATTENTION_QUERIES_256_FP16], QUERY_ROWS, QUERY_STEP256),
        };
        Self::new(shape, Side::Queries, choice)
    }

    /// Gives dq from the stored dS, at head size 256.
    pub fn stored(shape: &Shape) -> Self {
        let kernels = [&ATTENTION_STORED_BF16, &ATTENTION_STORED_FP16];
        Self::new(shape, Side::Queries, (kernels, QUERY_ROWS, KEY_ROWS_WIDE))
    }

    /// Gives dk and dv. If `fused`, which needs a head size up to 128, it also adds up dq.
    pub fn keys(shape: &Shape, fused: bool) -> Self {
        let choice = match (Width::of(shape), fused) {
            (Up64, true) => ([&ATTENTION_FUSED_64_BF16, &ATTENTION_FUSED_64_FP16], KEY_ROWS, KEY_STEP64),
            (Up96, true) => ([&ATTENTION_FUSED_96_BF16, &ATTENTION_FUSED_96_FP16], KEY_ROWS, KEY_STEP),
            (Up128, true) => ([&ATTENTION_FUSED_128_BF16, &ATTENTION_FUSED_128_FP16], KEY_ROWS, KEY_STEP),
            (Up64, _) => ([&ATTENTION_KEYS_64_BF16, &ATTENTION_KEYS_64_FP16], KEY_ROWS, KEY_STEP64),
            (Up96, _) => ([&ATTENTION_KEYS_96_BF16, &ATTENTION_KEYS_96_FP16], KEY_ROWS, KEY_STEP),
            (Up128, _) => ([&ATTENTION_KEYS_128_BF16, &ATTENTION_KEYS_128_FP16], KEY_ROWS, KEY_STEP),
            (Up192, _) => ([&ATTENTION_KEYS_192_BF16, &ATTENTION_KEYS_192_FP16], KEY_ROWS_WIDE, KEY_STEP),
            (Up256, _) => ([&ATTENTION_KEYS_256_BF16, &ATTENTION_KEYS_256_FP16], KEY_ROWS_WIDE, KEY_STEP),
        };
        Self::new(shape, Side::Keys, choice)
    }

    /// The most tiles of kept rows that one head has.
    pub fn tiles(&self, shape: &Shape) -> usize {
        most_tiles(shape, if self.kept == Side::Queries { shape.queries } else { shape.keys }, self.rows)
    }

    /// Of the kept side.
    pub fn heads(&self, shape: &Shape) -> usize {
        if self.kept == Side::Queries { shape.heads } else { shape.key_heads }
    }

    /// The most items that the blocks share.
    pub fn items(&self, shape: &Shape) -> usize {
        self.tiles(shape) * self.heads(shape)
    }

    /// Whether blocks should take a long and a short tile of keys together, which makes them walk in step. They do in a
    /// triangle, if the last round of the pairs of a launch's `heads` leaves the SMs idle for at most an eighth of the time.
    pub fn is_paired(&self, shape: &Shape, rule: &Rule, heads: usize, gpu: &DeviceProperties) -> bool {
        let pairs = shape.keys.div_ceil(2 * self.rows) * heads;
        self.kept == Side::Keys
            && is_triangle(shape, rule)
            && 8 * pairs >= 7 * pairs.next_multiple_of(gpu.multiprocessors)
    }
}

/// Whether the batch is dense and causal, with as many keys as queries.
pub(super) fn is_triangle(shape: &Shape, rule: &Rule) -> bool {
    !shape.packed && shape.queries == shape.keys && (rule.left, rule.right) == (None, Some(0))
}

/// A packed batch's rows past the last offset count as one more sequence.
pub(super) fn most_tiles(shape: &Shape, tokens: usize, rows: usize) -> usize {
    if shape.packed { tokens / rows + shape.sequences + 1 } else { shape.batch * tokens.div_ceil(rows) }
}
