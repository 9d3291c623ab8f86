//! Chooses how a backward divides its work.

use super::super::call::{Rule, Shape};
use super::passes::{Pass, Width, is_triangle};
use crate::DeviceProperties;
use crate::kernels::attention::hopper::{KEY_ROWS_WIDE, SLOT_ROWS};

/// With fewer keys, zeroing and rounding dq's sums takes longer than the two products that fusing saves.
const FUSED_KEYS: usize = 2048;
/// The most dS that is stored, for each multiprocessor. That is a round at 8192 tokens with four heads in a group.
const STORED_BYTES: usize = 4 << 20;
/// And the most beside the larger of q and o, so that memory stays linear in the length.
const STORED_PER_QUERY_BYTE: usize = 9;

/// How dq is found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Queries {
    /// In a pass of its own, which makes S and dP again.
    Repeated,
    /// The pass over keys adds it up.
    Fused,
    /// From the dS that the pass over keys stored.
    Stored,
}

#[derive(Clone, Copy)]
pub(super) struct Way {
    pub queries: Queries,
    /// The blocks that share a group's heads for a tile of keys.
    pub parts: usize,
    /// As the pass over keys sees it: each part has a key head of its own.
    pub shape: Shape,
    /// Of those, how many a launch takes, counted through a dense batch.
    pub wave: usize,
}

impl Way {
    pub fn choose(shape: &Shape, rule: &Rule, gpu: &DeviceProperties, deterministic: bool) -> Self {
        let parts = count_parts(shape, rule, gpu);
        let shape = Shape { key_heads: shape.key_heads * parts, ..*shape };
        let all = shape.batch * shape.key_heads;
        let way = |queries, wave| Self { queries, parts, shape, wave };
        if Width::of(&shape) == Width::Up256 {
            return stored_wave(&shape, rule, gpu)
                .map_or(way(Queries::Repeated, all), |wave| way(Queries::Stored, wave));
        }
        // Unless blocks walk in step, dq's sums leave the L2 cache between additions, and two passes are faster.
        let in_step =
            (rule.left, rule.right) == (None, None) || Pass::keys(&shape, true).is_paired(&shape, rule, all, gpu);
        let long = shape.keys >= FUSED_KEYS && shape.queries >= SLOT_ROWS as usize / 4;
        let fuses = Width::of(&shape) <= Width::Up128 && !deterministic && !shape.packed && long && in_step;
        way(if fuses { Queries::Fused } else { Queries::Repeated }, all)
    }

    /// One for each launch of a pass.
    pub fn tickets(&self) -> usize {
        2 * (self.shape.batch * self.shape.key_heads).div_ceil(self.wave)
    }
}

/// The fewest with which the longest item takes about one SM's share of the work.
fn count_parts(shape: &Shape, rule: &Rule, gpu: &DeviceProperties) -> usize {
    let (rows, group) = (Pass::keys(shape, false).rows, shape.group());
    let items = (shape.batch * shape.keys.div_ceil(rows)).max(shape.sequences) * shape.key_heads;
    // Under a causal mask the first keys have twice the mean of the work.
    let wanted = gpu.multiprocessors * if rule.left.is_none() && rule.right.is_some() { 2 } else { 1 };
    (1..group).find(|parts| group.is_multiple_of(*parts) && 8 * items * parts >= 7 * wanted).unwrap_or(group)
}

/// Of one key head's dS.
pub(super) fn stored_bytes(shape: &Shape) -> usize {
    let (rows, tiles) = (KEY_ROWS_WIDE as usize, shape.keys.div_ceil(KEY_ROWS_WIDE as usize));
    (tiles * (tiles + 1) / 2).saturating_mul(shape.group() * rows * rows * shape.dtype.size())
}

/// The fastest wave whose dS fits, unless it leaves too many SMs idle. Each takes a pair of key tiles in a round.
fn stored_wave(shape: &Shape, rule: &Rule, gpu: &DeviceProperties) -> Option<usize> {
    let (all, pairs) = (shape.batch * shape.key_heads, shape.keys.div_ceil(2 * KEY_ROWS_WIDE as usize));
    let of_queries =
        shape.batch * shape.queries * shape.heads * shape.key_size.max(shape.value_size) * shape.dtype.size();
    let most =
        ((STORED_BYTES * gpu.multiprocessors).min(STORED_PER_QUERY_BYTE * of_queries) / stored_bytes(shape)).min(all);
    let rounds_of = |heads: usize| (heads * pairs).div_ceil(gpu.multiprocessors);
    let rounds = |heads: usize| all / heads * rounds_of(heads) + rounds_of(all % heads);
    let best = (most / 2 + 1..=most).rev().min_by_key(|&heads| rounds(heads))?;
    (is_triangle(shape, rule) && 4 * rounds(best) <= 5 * rounds(all)).then_some(best)
}
