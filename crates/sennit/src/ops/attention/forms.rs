//! Attention with the arguments of flash-attn, as a binding passes them.

use super::cached::{Cached, CachedPlan};
use super::joined::plan_parts;
use super::terms::Terms;
use super::{
    Attention, CachePlan, CacheSeqlens, FlashAttention, Inputs, Joined, JoinedInputs, JoinedPlan, KvCache, Options,
    Packing, Plan, Rotary,
};
use crate::op::{Operation, check, form, options, tensors};
use crate::{Error, Result, Stream, View, ViewMut, error::ensure};

tensors! {
    struct Rows { q: View<'a> = Activation, k: View<'a> = Activation, v: View<'a> = Activation }
}

impl<'a> Rows<'a> {
    fn with(self, terms: Terms<'a>, packing: Option<Packing<'a>>) -> Inputs<'a> {
        let (Self { q, k, v }, Terms { learnable_sink, alibi_slopes, dropout_seed }) = (self, terms);
        Inputs { q, k, v, packing, learnable_sink, alibi_slopes, dropout_seed }
    }
}

options! {
    /// A negative side of the window is unbounded, and a softcap counts only if it is positive.
    struct Scores {
        softmax_scale: Option<f32> = None, causal: bool = false, window_size: [i64; 2] = [-1, -1], softcap: f32 = 0.0,
    }
}

impl Scores {
    fn options(self, dropout_p: f32, deterministic: bool) -> Options {
        let Self { softmax_scale, causal, window_size, softcap, route } = self;
        let [window_left, window_right] = window_size.map(|side| side.try_into().ok());
        let softcap = if softcap <= 0.0 { None } else { Some(softcap) };
        Options { softmax_scale, causal, window_left, window_right, softcap, dropout_p, deterministic, route }
    }
}

pub(crate) const WHOLE: Operation = form!(
    Attention, operator "attention", function "flash_attn_func", with backward;
    |call, rows: Rows<'_>, terms: Terms<'_>, scores: Scores, dropout_p: f32, deterministic: bool|
    Plan::new(call.stream(), &rows.with(terms, None), &scores.options(dropout_p, deterministic))
);

pub(crate) const PACKED: Operation = form!(
    Attention, operator "varlen_attention", function "flash_attn_varlen_func", with backward;
    |call, rows: Rows<'_>, terms: Terms<'_>, cu_seqlens_q: View<'_> = I32, cu_seqlens_k: View<'_> = I32, scores: Scores,
     dropout_p: f32, deterministic: bool, max_seqlen_q: usize, max_seqlen_k: usize| {
        let packing = Packing::new(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k);
        Plan::new(call.stream(), &rows.with(terms, Some(packing)), &scores.options(dropout_p, deterministic))
    }
);

pub(crate) const JOINED: Operation = form!(
    Joined, operator "joined_attention", function "flash_attn_qkvpacked_func", with backward;
    |call, joined as "joined" / "qkv or kv": View<'_> = Activation, q: Option<View<'_>> = Activation, terms: Terms<'_>,
     cu_seqlens_q: Option<View<'_>> = I32, cu_seqlens_k: Option<View<'_>> = I32, scores: Scores, dropout_p: f32,
     deterministic: bool, max_seqlen_q: usize, max_seqlen_k: usize| {
        let Terms { learnable_sink, alibi_slopes, dropout_seed } = terms;
        let inputs = JoinedInputs { joined, q, learnable_sink, alibi_slopes, dropout_seed, cu_seqlens_q, cu_seqlens_k };
        let (stream, options) = (call.stream(), scores.options(dropout_p, deterministic));
        let parts = || plan_parts(stream, &inputs, &options, [max_seqlen_q, max_seqlen_k]);
        JoinedPlan::checked_by(stream, &inputs, options.route, parts)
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
        block_table: Option<View<'a>> = I32, learnable_sink: Option<View<'a>> = Float,
        alibi_slopes: Option<View<'a>> = F32,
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
     v: Option<View<'_>> = Activation, rotary_cos: Option<View<'_>> = Activation,
     rotary_sin: Option<View<'_>> = Activation, rotary_interleaved: bool, cache_seqlens: Option<View<'_>> = I32,
     cache_seqlen as "cache_seqlen" / "cache_seqlens": Option<usize>, places: Places<'_>, scores: Scores, num_splits: i64| {
        let mut cache = match (k, v) {
            (Some(k), Some(v)) => KvCache::append(k_cache, v_cache, k, v),
            (None, None) => KvCache::read(View::new(k_cache.raw), View::new(v_cache.raw)),
            _ => return Err(Error::Value("only one of k and v is given: expected both or neither".into())),
        };
        let paired = rotary_cos.is_some() == rotary_sin.is_some();
        ensure!(paired, "only one of rotary_cos and rotary_sin is given: expected both or neither");
        cache.rotary = rotary_cos.zip(rotary_sin).map(|(cos, sin)| Rotary::new(cos, sin, rotary_interleaved));
        plan_cached(call.stream(), q, cache, (cache_seqlens, cache_seqlen), places, scores, num_splits)
    }
);

pub(crate) const PAGED: Operation = form!(
    Cached, operator "paged_varlen_attention", function "flash_attn_varlen_func";
    |call, q: View<'_> = Activation, k: View<'_>, v: View<'_>, cu_seqlens_q: View<'_> = I32, cu_seqlens_k: View<'_> = I32,
     places: Places<'_>, scores: Scores, max_seqlen_q: usize, max_seqlen_k: usize| {
        check::devices(&[("k", Some(&k.raw)), ("v", Some(&v.raw))], call.stream().device())?;
        let packing = Some(Packing::new(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k));
        plan_cached(call.stream(), q, KvCache { packing, ..KvCache::read(k, v) }, (None, None), places, scores, 0)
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
    (cache.learnable_sink, cache.alibi_slopes) = (places.learnable_sink, places.alibi_slopes);
    CachePlan::new(stream, q, cache, &scores.options(0.0, false)).map(|CachePlan(plan)| plan)
}
