//! The forward over a cache.

use super::cache::indices;
use super::cache::paged::Paged;
use super::cache::rotary::{self, Turn};
use super::call::{Cache, Call, Filled, ForwardCall, Shape};
use super::problem::{HEAD_PIECE, Layout, Problem, check_rows, check_shape};
use super::terms::Terms;
use super::{CacheSeqlens, Forward, ForwardOutputs, KvCache, Options, Packing, cache, cpu, offsets};
use crate::op::choose::Target;
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Tensors, Work, check, operation};
use crate::{Choice, Device, Error, Result, Route, Stream, TensorSpec, View, ViewMut, error::ensure};

const CACHES: [&str; 2] = ["k_cache", "v_cache"];

operation! {
    /// Attention over a cache, for decoding.
    pub(crate) struct Cached, plan CachedPlan, function "flash_attn_with_kvcache";
    /// The tensors of a [`KvCache`]. With `k` and `v`, the caches were lent for writing.
    inputs CacheInputs {
        q: View<'a> = Any, k_cache: View<'a> = Any, v_cache: View<'a> = Any;
        k: Option<View<'a>> = Any, v: Option<View<'a>> = Any, cache_seqlens: Option<View<'a>> = I32,
        cache_batch_idx: Option<View<'a>> = I32, cache_leftpad: Option<View<'a>> = I32,
        block_table: Option<View<'a>> = I32, rotary_cos: Option<View<'a>> = Any,
        rotary_sin: Option<View<'a>> = Any, learnable_sink: Option<View<'a>> = Float,
        alibi_slopes: Option<View<'a>> = F32, cu_seqlens_q: Option<View<'a>> = I32, cu_seqlens_k: Option<View<'a>> = I32,
    };
    options CacheOptions;
    outputs ForwardOutputs;
}

/// The options, and the rest of a [`KvCache`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct CacheOptions {
    pub(super) scores: Options,
    /// The filled slots of every sequence, if they are one number.
    filled: Option<usize>,
    num_splits: usize,
    pub(super) interleaved: bool,
    /// The bounds on a packed batch's lengths.
    longest: [usize; 2],
    route: Option<Route>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct CacheProblem {
    attention: Problem,
    options: CacheOptions,
    aligned: bool,
}

impl<'a> CacheInputs<'a> {
    fn terms(&self) -> Terms<'a> {
        Terms { learnable_sink: self.learnable_sink, alibi_slopes: self.alibi_slopes, dropout_seed: None }
    }

    fn layout(&self) -> Layout {
        if self.cu_seqlens_q.is_some() { Layout::Packed } else { Layout::Batched }
    }

    pub(super) fn new_tokens(&self) -> usize {
        self.k.map_or(0, |k| k.shape()[1])
    }
}

impl Op for Cached {
    type Problem<'a> = CacheProblem;

    fn check(stream: &Stream, inputs: &CacheInputs<'_>, options: &CacheOptions) -> Result<CacheProblem> {
        let shape = Shape { invariant: stream.is_batch_invariant(), ..check_cache(inputs, options)? };
        rotary::check(inputs, &shape, options)?;
        if inputs.k.is_some() {
            let is_cache = |(name, _): &check::Named<'_>| CACHES.contains(name);
            check::exclusive(inputs.named().filter(is_cache), inputs.named().filter(|named| !is_cache(named)))?;
        }
        let attention = Problem::new(inputs.layout(), shape, &inputs.q, &inputs.terms(), &options.scores)?;
        if stream.device() == Device::Cpu {
            indices::check_on_host(inputs, options.filled.unwrap_or(shape.keys), &attention)?;
        }
        let aligned = [&inputs.k_cache, &inputs.v_cache].iter().all(|view| Need::Rows(shape.dtype).is_met(&view.raw));
        Ok(CacheProblem { attention, options: *options, aligned })
    }

    fn function(problem: &CacheProblem) -> &'static str {
        if problem.attention.shape.packed { "flash_attn_varlen_func" } else { "flash_attn_with_kvcache" }
    }

    fn why_untuned(CacheProblem { attention, aligned, .. }: &CacheProblem) -> Option<&'static str> {
        attention.why_untuned().or_else(|| cache::why_untuned(&attention.shape, *aligned))
    }

    fn spec(plan: &CachedPlan<'_>, name: &str) -> Result<Option<TensorSpec>> {
        Ok(Some(plan.problem.attention.spec(name)))
    }

    unsafe fn forward(plan: &CachedPlan<'_>, outputs: &ForwardOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, problem) = (plan.stream, &plan.problem.attention);
        // A GPU still has to check the indices into a cache without room.
        let sees_nothing = if stream.device() == Device::Cpu { problem.is_empty } else { problem.shape.queries == 0 };
        let is_idle = problem.shape.sequences == 0 || sees_nothing && plan.inputs.new_tokens() == 0;
        let describe = |staging: &mut Staging<'_>| stage(plan, staging, outputs);
        // SAFETY: the caller's promises. With new keys the caches were lent for writing, and overlap nothing. Staging
        // keeps the promises that routes rely on.
        unsafe {
            if is_idle {
                let results = problem.blind(outputs, check::raw(&plan.inputs.learnable_sink));
                return problem.fill(stream, None, results, None, work);
            }
            work.run(describe, |Staged { call, cache, out, turn, paged }| {
                turn.as_ref().map_or(Ok(()), |turn| turn.run(stream))?;
                paged.as_ref().map_or(Ok(()), |paged| paged.count(stream))?;
                match stream.properties() {
                    Some(gpu) => cache::forward(stream, gpu, call, cache, out),
                    None => cpu::forward(call, Some(cache), out),
                }?;
                paged.as_ref().map_or(Ok(()), |paged| paged.check(stream, call, out))
            })
        }
    }
}

/// A route's call, and what comes before it.
struct Staged {
    call: Call,
    cache: Cache,
    out: ForwardCall,
    turn: Option<Turn>,
    paged: Option<Paged>,
}

fn stage(plan: &CachedPlan<'_>, staging: &mut Staging<'_>, outputs: &ForwardOutputs<'_>) -> Staged {
    let (CacheProblem { attention: problem, options, aligned }, given) = (&plan.problem, &plan.inputs);
    let mut call = problem.call([problem.stage_rows(staging, &given.q), given.k_cache.raw, given.v_cache.raw]);
    given.terms().stage(staging, &mut call);
    let new = given.k.as_ref().zip(given.v.as_ref()).filter(|_| given.new_tokens() > 0);
    let new = new.map(|(k, v)| (problem.stage_rows(staging, k), problem.stage_rows(staging, v)));
    let mut indices = |view: &Option<View<'_>>| view.as_ref().map(|view| staging.input(view.raw, Need::Flat));
    let all_filled = Filled::Each(options.filled.unwrap_or(problem.shape.keys));
    let mut cache = Cache {
        aligned: *aligned,
        tuned: matches!(plan.target(), Target::Hopper(_)) && !problem.needs_portable_kernels(),
        new,
        filled: indices(&given.cache_seqlens).map_or(all_filled, Filled::Given),
        entries: indices(&given.cache_batch_idx),
        leftpad: indices(&given.cache_leftpad),
        block_table: indices(&given.block_table),
        splits: (options.num_splits > 0).then_some(options.num_splits),
    };
    call.cu_seqlens_q = indices(&given.cu_seqlens_q);
    let paged = indices(&given.cu_seqlens_k).map(|offsets| Paged::stage(staging, offsets, &mut cache));
    let turn = Turn::stage(staging, given, options, &mut call, &mut cache);
    let bytes = plan.stream.properties().map_or(0, |gpu| cache::workspace_bytes(gpu, &call, &cache));
    Staged { call, cache, out: problem.stage_outputs(staging, outputs, bytes), turn, paged }
}

/// Checked queries and caches, and the route that will run them: for decoding.
///
/// Like [`Plan`](super::Plan), it is cheap to make and tells the size of every result and workspace.
#[derive(Debug)]
pub struct CachePlan<'a>(pub(super) CachedPlan<'a>);

impl<'a> CachePlan<'a> {
    /// Checks q, `[B, Tq, H, D]`, and the cache, and picks the route.
    pub fn new(stream: &'a Stream, q: View<'a>, cache: KvCache<'a>, options: &Options) -> Result<Self> {
        let KvCache { caches: [k_cache, v_cache], new, seqlens, batch_idx, leftpad, block_table, num_splits, .. } =
            cache;
        let (cache_seqlens, filled) = match seqlens {
            Some(CacheSeqlens::Given(counts)) => (Some(counts), None),
            Some(CacheSeqlens::Each(count)) => (None, Some(count)),
            None => (None, None),
        };
        let mut inputs = CacheInputs::new(q, k_cache, v_cache);
        (inputs.k, inputs.v) = new.map(|[k, v]| (k, v)).unzip();
        (inputs.cache_seqlens, inputs.block_table) = (cache_seqlens, block_table);
        (inputs.cache_batch_idx, inputs.cache_leftpad) = (batch_idx, leftpad);
        (inputs.learnable_sink, inputs.alibi_slopes) = (cache.learnable_sink, cache.alibi_slopes);
        (inputs.rotary_cos, inputs.rotary_sin) = cache.rotary.map(|rotary| (rotary.cos, rotary.sin)).unzip();
        (inputs.cu_seqlens_q, inputs.cu_seqlens_k) = cache.packing.map(|p| (p.cu_seqlens_q, p.cu_seqlens_k)).unzip();
        let interleaved = cache.rotary.is_some_and(|rotary| rotary.interleaved);
        let longest = cache.packing.map_or([0; 2], |packing| [packing.max_seqlen_q, packing.max_seqlen_k]);
        let options = CacheOptions { scores: *options, filled, num_splits, interleaved, longest, route: options.route };
        CachedPlan::new(stream, &inputs, &options).map(Self)
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.0.choice()
    }

    /// The output: `[B, Tq, H, Dv]` in q's dtype.
    pub fn o_spec(&self) -> TensorSpec {
        self.0.checked_spec("out")
    }

    /// The log-sum-exp: fp32 `[B, H, Tq]`.
    pub fn lse_spec(&self) -> TensorSpec {
        self.0.checked_spec("lse")
    }

    /// The workspace that [`Self::run`] needs for these outputs.
    pub fn workspace_bytes(&self, outputs: &ForwardOutputs<'_>) -> Result<usize> {
        self.0.workspace_bytes(outputs)
    }

    /// Queues the append, if there is one, and the attention. A `workspace` is any dense tensor with enough bytes;
    /// without one, it allocates its own.
    pub fn run(&mut self, outputs: &mut ForwardOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.0.run(outputs, workspace)
    }
}

/// Attention over a cache, after storing the new keys and values if there are any.
pub fn decode(stream: &Stream, q: View<'_>, cache: KvCache<'_>, options: &Options) -> Result<Forward> {
    let CachePlan(plan) = CachePlan::new(stream, q, cache, options)?;
    plan.results(["out", "lse"]).map(|[o, lse]| Forward { o, lse, route: plan.choice().route })
}

fn check_cache(cache: &CacheInputs<'_>, options: &CacheOptions) -> Result<Shape> {
    let CacheOptions { filled, longest, scores: Options { dropout_p, .. }, .. } = *options;
    if dropout_p != 0.0 {
        return Err(Error::NotImplemented(format!("dropout_p is {dropout_p}, but a call with a cache has no dropout")));
    }
    let names = if cache.layout() == Layout::Packed { ["k", "v"] } else { CACHES };
    let caches = [(names[0], &cache.k_cache), (names[1], &cache.v_cache)];
    let (mut shape, entries) = check_shape([cache.layout(), Layout::Batched], &cache.q, caches)?;
    if let Some((of_q, of_k)) = cache.cu_seqlens_q.zip(cache.cu_seqlens_k) {
        let is_plain = cache.k.is_none() && cache.cache_seqlens.is_none() && filled.is_none();
        ensure!(
            cache.block_table.is_some() && is_plain,
            "packed queries need a block_table, and neither new keys nor cache_seqlens"
        );
        let packing = Packing::new(of_q, of_k, longest[0], longest[1]);
        shape.sequences = offsets::check_on_host(&packing, [shape.queries, Paged::MOST_KEYS])?;
        shape.max_queries = shape.queries.min(longest[0]);
    }
    let batch = shape.sequences;
    for (name, view) in caches {
        let size = view.shape()[3];
        if !size.is_multiple_of(HEAD_PIECE) {
            let message =
                format!("{name} has a head size of {size}, but is never copied: expected a multiple of {HEAD_PIECE}");
            return Err(Error::NotImplemented(message));
        }
        let strides = view.strides();
        ensure!(strides[3] == 1, "{name} has strides {strides:?}, but is never copied: expected a last stride of 1");
        ensure!(
            view.raw.is_aligned(),
            "{name} is never copied: expected an address that is a multiple of its elements' size"
        );
    }
    let (batch_idx, leftpad) =
        (("cache_batch_idx", cache.cache_batch_idx.as_ref()), ("cache_leftpad", cache.cache_leftpad.as_ref()));
    for (name, view) in [("cache_seqlens", cache.cache_seqlens.as_ref()), batch_idx, leftpad] {
        view.map_or(Ok(()), |view| check::shape(name, &view.raw, &[batch], format_args!("q has a batch of {batch}")))?;
    }

    let mut room = shape.keys;
    if let Some(table) = &cache.block_table {
        for (name, view) in [batch_idx, leftpad] {
            ensure!(view.is_none(), "{name} cannot be given together with block_table");
        }
        let given = table.shape();
        ensure!(
            given.len() == 2 && given[0] == batch,
            "block_table has shape {given:?}, but q has a batch of {batch}: expected [{batch}, pages]"
        );
        ensure!(table.spec().elements() <= 1 << 30, "block_table has shape {given:?}: the limit is 2^30 entries");
        room = room.saturating_mul(given[1]);
    } else if cache.cache_batch_idx.is_none() {
        ensure!(entries >= batch, "k_cache has a batch of {entries}, but q has {batch}: expected at least as many");
    }
    check_rows("a sequence of k_cache", 1, room)?;
    if entries == 0 {
        room = 0;
    }

    if let (Some(k), Some(v)) = (&cache.k, &cache.v) {
        ensure!(
            cache.cache_seqlens.is_some() || filled.is_some(),
            "k and v need cache_seqlens, which says where they are stored"
        );
        let [_, tokens, ..] = Layout::Batched.check("k", k)?;
        check_rows("k", k.shape()[0], tokens)?;
        for (name, view, size) in [("k", k, shape.key_size), ("v", v, shape.value_size)] {
            check::spec((name, Some(&view.raw)), TensorSpec::of(shape.dtype, &[batch, tokens, shape.key_heads, size]))?;
        }
        ensure!(batch == 0 || tokens <= room, "k has {tokens} tokens, but k_cache has room for {room}");
    }
    if let Some(count) = filled.filter(|_| batch > 0) {
        let new = cache.new_tokens();
        ensure!(count <= room - new, "cache_seqlens is {count}: {}", indices::room_for(room as i64, new as i64));
    }
    Ok(Shape { keys: room, max_keys: room, ..shape })
}
