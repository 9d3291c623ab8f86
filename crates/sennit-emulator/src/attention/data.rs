//! Draws the inputs of a case.

use fastrand::Rng;
use sennit::{DType, bf16, f16};

use super::{Batch, Cache, Case, Placement};
use crate::array::Array;

/// Floats are already rounded to their dtype. What the case does not pass is `None`.
pub struct Data {
    pub q: Array,
    /// The keys, or their cache.
    pub k: Array,
    pub v: Array,
    pub d_o: Array,
    pub cu_seqlens_q: Option<Array>,
    pub cu_seqlens_k: Option<Array>,
    pub max_seqlen_q: usize,
    pub max_seqlen_k: usize,
    /// The keys and values to append.
    pub new: Option<[Array; 2]>,
    /// Given with any cache. If the case is `uniform`, its first value is passed.
    pub cache_seqlens: Option<Array>,
    pub cache_batch_idx: Option<Array>,
    pub cache_leftpad: Option<Array>,
    pub block_table: Option<Array>,
    pub sinks: Option<Array>,
    pub slopes: Option<Array>,
    /// The rotary embedding's cos and sin.
    pub angles: Option<[Array; 2]>,
}

fn indices(values: impl IntoIterator<Item = usize>) -> Array {
    let values: Vec<f32> = values.into_iter().map(|value| value as f32).collect();
    Array { dtype: DType::I32, shape: vec![values.len()], values }
}

/// `leading` are the sizes before the heads.
fn rows(rng: &mut Rng, case: &Case, leading: &[usize], heads: usize, size: usize, spread: f32) -> Array {
    let mut array = Array::normal(rng, case.dtype, &[leading, &[heads, size]].concat(), 0.0, spread);
    for x in &mut array.values {
        *x = match case.dtype {
            DType::BF16 => bf16::from_f32(*x).to_f32(),
            DType::F16 => f16::from_f32(*x).to_f32(),
            _ => *x,
        };
    }
    array
}

fn keys_and_values(rng: &mut Rng, case: &Case, leading: &[usize]) -> [Array; 2] {
    [case.key_size, case.value_size].map(|size| rows(rng, case, leading, case.key_heads, size, 1.0))
}

impl Data {
    pub fn draw(case: &Case) -> Self {
        let rng = &mut Rng::with_seed(case.seed);
        let (mut data, sequences) = match case.batch {
            Batch::Dense(batch, queries, keys) => (Self::plain(rng, case, &[batch, queries], &[batch, keys]), batch),
            Batch::Packed(lengths, spare) => (Self::packed(rng, case, lengths, spare), lengths.len()),
            Batch::Cached(cache) => (Self::cached(rng, case, &cache), cache.filled.len()),
        };
        let heads = case.key_heads * case.group;
        data.sinks = case.sinks.then(|| Array::normal(rng, DType::F32, &[heads], 2.0, 1.0));
        data.slopes = case.slopes.then(|| Array::normal(rng, DType::F32, &[sequences, heads], 0.05, 0.02));
        if case.sinks {
            // Or their gradient would be a sum that cancels.
            for x in data.v.values.iter_mut().chain(&mut data.d_o.values).step_by(2) {
                *x = x.abs();
            }
        }
        data
    }

    fn plain(rng: &mut Rng, case: &Case, queries: &[usize], keys: &[usize]) -> Self {
        let (heads, [k, v]) = (case.key_heads * case.group, keys_and_values(rng, case, keys));
        Self {
            q: rows(rng, case, queries, heads, case.key_size, case.spread),
            k,
            v,
            d_o: rows(rng, case, queries, heads, case.value_size, 1.0),
            cu_seqlens_q: None,
            cu_seqlens_k: None,
            max_seqlen_q: 0,
            max_seqlen_k: 0,
            new: None,
            cache_seqlens: None,
            cache_batch_idx: None,
            cache_leftpad: None,
            block_table: None,
            sinks: None,
            slopes: None,
            angles: None,
        }
    }

    fn packed(rng: &mut Rng, case: &Case, lengths: &[(usize, usize)], spare: usize) -> Self {
        let (queries, keys): (Vec<_>, Vec<_>) = lengths.iter().copied().unzip();
        let total = |lengths: &[usize]| lengths.iter().sum::<usize>();
        let offsets = |lengths: &[usize]| Some(indices((0..=lengths.len()).map(|i| total(&lengths[..i]))));
        let mut data = Self {
            cu_seqlens_q: offsets(&queries),
            cu_seqlens_k: offsets(&keys),
            max_seqlen_q: queries.iter().copied().max().unwrap_or(0),
            max_seqlen_k: keys.iter().copied().max().unwrap_or(0),
            ..Self::plain(rng, case, &[total(&queries) + spare], &[total(&keys) + spare])
        };
        for array in [&mut data.q, &mut data.k, &mut data.v, &mut data.d_o] {
            let used = array.values.len() - spare * array.shape[1] * array.shape[2];
            array.values[used..].fill(f32::NAN);
        }
        data
    }

    fn cached(rng: &mut Rng, case: &Case, cache: &Cache) -> Self {
        let (batch, room) = (cache.filled.len(), cache.filled.iter().max().unwrap_or(&0) + cache.new + cache.spare);
        let slots = if let Placement::Paged(size) = cache.placement { size } else { room };
        let pages = room.div_ceil(slots.max(1)).max(1);
        let mut order: Vec<_> = (0..batch * pages + usize::from(cache.placement != Placement::InOrder)).collect();
        if cache.placement != Placement::InOrder {
            rng.shuffle(&mut order);
        }
        let mut data = Self::plain(rng, case, &[batch, cache.queries], &[order.len(), slots]);
        data.new = (cache.new > 0).then(|| keys_and_values(rng, case, &[batch, cache.new]));
        let table = |pairs: usize, of: fn(f32) -> f32| {
            Array::new(case.dtype, &[pages * slots + cache.queries, pairs], |i| of(i as f32))
        };
        data.angles = cache.rotary.map(|(features, _)| [f32::cos, f32::sin].map(|of| table(features / 2, of)));
        data.cache_seqlens = Some(indices(cache.filled.iter().copied()));
        data.cache_leftpad = (!cache.leftpad.is_empty()).then(|| indices(cache.leftpad.iter().copied()));
        data.cache_batch_idx = (cache.placement == Placement::Indexed).then(|| indices(order[..batch].iter().copied()));
        if let Placement::Paged(_) = cache.placement {
            let is_needed = |i: usize| i % pages * slots < cache.filled[i / pages] + cache.new;
            let page = |i| if is_needed(i) { order[i] as f32 } else { -1.0 };
            data.block_table = Some(Array::new(DType::I32, &[batch, pages], page));
        }

        let mut used = vec![false; order.len() * slots];
        for (b, &filled) in cache.filled.iter().enumerate() {
            for slot in cache.leftpad.get(b).copied().unwrap_or(0)..filled {
                used[order[b * pages + slot / slots] * slots + slot % slots] = true;
            }
        }
        for array in [&mut data.k, &mut data.v] {
            let rows = array.values.chunks_mut(array.shape[2] * array.shape[3]);
            rows.zip(&used).filter(|(_, used)| !**used).for_each(|(row, _)| row.fill(f32::NAN));
        }
        data
    }
}

/// Makes caches comparable, by putting a number that is never drawn in the place of NaN.
pub fn mark_unused(cache: &mut Array) {
    cache.values.iter_mut().filter(|x| x.is_nan()).for_each(|x| *x = 1000.0);
}
