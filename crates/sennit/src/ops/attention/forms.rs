//! Attention with the arguments of flash-attn, as a binding passes them.

use super::cached::{Cached, CachedPlan};
use super::{Attention, CachePlan, CacheSeqlens, FlashAttention, Inputs, KvCache, Options, Packing, Plan};
use crate::op::{Operation, form, options, tensors};
use crate::{Error, Result, Stream, View, ViewMut, error::ensure};

tensors! {
    struct Rows { q: View<'a> = Activation, k: View<'a> = Activation, v: View<'a> = Activation }
}

options! {
    /// A negative side of the window is unbounded, and a softcap counts only if it is positive.
    struct Scores {
        softmax_scale: Option<f32> = None, causal: bool = false, window_size: [i64; 2] = [-1, -1], softcap: f32 = 0.0,
    }
}

impl Scores {
    fn options(self, deterministic: bool) -> Options {
        let Self { softmax_scale, causal, window_size, softcap, route } = self;
        let [window_left, window_right] = window_size.map(|side| side.try_into().ok());
        let softcap = if softcap <= 0.0 { None } else { Some(softcap) };
        Options { softmax_scale, causal, window_left, window_right, softcap, deterministic, route }
    }
}

pub(crate) const WHOLE: Operation = form!(
    Attention, operator "attention", function "flash_attn_func", with backward;
    |call, rows: Rows<'_>, scores: Scores, deterministic: bool|
    Plan::new(call.stream(), &Inputs::new(rows.q, rows.k, rows.v), &scores.options(deterministic))
);

pub(crate) const PACKED: Operation = form!(
    Attention, operator "varlen_attention", function "flash_attn_varlen_func", with backward;
    |call, rows: Rows<'_>, cu_seqlens_q: View<'_> = I32, cu_seqlens_k: View<'_> = I32, scores: Scores,
     deterministic: bool, max_seqlen_q: usize, max_seqlen_k: usize| {
        let packing = Packing::new(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k);
        Plan::new(call.stream(), &Inputs::packed(rows.q, rows.k, rows.v, packing), &scores.options(deterministic))
    }
);

pub(crate) const MULTIHEAD: Operation = form!(
    Attention, operator "multihead_attention", function "FlashAttention", with backward;
    |call, rows: Rows<'_>, dim: usize, num_heads: usize, causal: bool|
    FlashAttention::new(dim, num_heads, causal)?.plan_on(call.route(), call.stream(), &Inputs::new(rows.q, rows.k, rows.v))
);

tensors! {
    struct Places {
        cache_batch_idx: Option<View<'a>> = I32, cache_leftpad: Option<View<'a>> = I32,
        block_table: Option<View<'a>> = I32,
    }
}

pub(crate) const CACHE_READ: Operation = form!(
    Cached, operator "cache_attention", function "flash_attn_with_kvcache";
    |call, q: View<'_> = Activation, k_cache: View<'_>, v_cache: View<'_>, cache_seqlens: Option<View<'_>> = I32,
     cache_seqlen as "cache_seqlen" / "cache_seqlens": Option<usize>, places: Places<'_>, scores: Scores, num_splits: i64| {
        let cache = KvCache::read(k_cache, v_cache);
        plan_cached(call.stream(), q, cache, (cache_seqlens, cache_seqlen), places, scores, num_splits)
    }
);

pub(crate) const CACHE_APPEND: Operation = form!(
    Cached, operator "cache_attention_append", function "flash_attn_with_kvcache";
    |call, q: View<'_> = Activation, k_cache: ViewMut<'_>, v_cache: ViewMut<'_>, k: Option<View<'_>> = Activation,
     v: Option<View<'_>> = Activation, cache_seqlens: Option<View<'_>> = I32,
     cache_seqlen as "cache_seqlen" / "cache_seqlens": Option<usize>, places: Places<'_>, scores: Scores, num_splits: i64| {
        let cache = match (k, v) {
            (Some(k), Some(v)) => KvCache::append(k_cache, v_cache, k, v),
            (None, None) => KvCache::read(View::new(k_cache.raw), View::new(v_cache.raw)),
            _ => return Err(Error::Value("only one of k and v is given: expected both or neither".into())),
        };
        plan_cached(call.stream(), q, cache, (cache_seqlens, cache_seqlen), places, scores, num_splits)
    }
);

fn plan_cached<'a>(
    stream: &'a Stream,
    q: View<'a>,
    mut cache: KvCache<'a>,
    (of_each, of_all): (Option<View<'a>>, Option<usize>),
    places: Places<'a>,
    scores: Scores,
    num_splits: i64,
) -> Result<CachedPlan<'a>> {
    ensure!(of_each.is_none() || of_all.is_none(), "cache_seqlens and cache_seqlen are both given: expected one");
    ensure!(num_splits >= 0, "num_splits is {num_splits}: expected 0 or more");
    cache.seqlens = of_each.map(CacheSeqlens::Given).or(of_all.map(CacheSeqlens::Each));
    (cache.batch_idx, cache.leftpad) = (places.cache_batch_idx, places.cache_leftpad);
    (cache.block_table, cache.num_splits) = (places.block_table, num_splits as usize);
    CachePlan::new(stream, q, cache, &scores.options(false)).map(|CachePlan(plan)| plan)
}
