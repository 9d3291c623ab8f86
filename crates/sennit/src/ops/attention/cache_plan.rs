//! The forward over a cache, into the caller's buffers.

use super::call::{Cache, Call, Filled, ForwardCall, Shape};
use super::problem::{Layout, Problem, check_int32, check_rows, check_shape};
use super::{CacheSeqlens, ForwardOutputs, KvCache, Options, cache, cpu};
use crate::op::check::{self, Named};
use crate::op::choose::{self, Forced};
use crate::op::stage::{Need, Staging};
use crate::{Choice, Device, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

const CACHES: [&str; 2] = ["k_cache", "v_cache"];

/// Checked queries and caches, and the route that will run them: for decoding.
///
/// Like [`Plan`](super::Plan), it is cheap to make and tells the size of every result and workspace.
#[derive(Debug)]
pub struct CachePlan<'a> {
    stream: &'a Stream,
    q: View<'a>,
    cache: KvCache<'a>,
    problem: Problem,
    aligned: bool,
    choice: Choice,
}

impl<'a> CachePlan<'a> {
    /// Checks q, `[B, Tq, H, D]`, and the cache, and picks the route.
    pub fn new(stream: &'a Stream, q: View<'a>, cache: KvCache<'a>, options: &Options) -> Result<Self> {
        check::devices(&named_inputs(&q, &cache), stream.device())?;
        check::devices(&named_caches(&cache), stream.device())?;
        let shape = check_cache(&q, &cache)?;
        if stream.device() == Device::Cpu {
            check_index_values(&cache, &shape)?;
        }
        let problem = Problem::new(Layout::Batched, shape, &q, options)?;
        let aligned = cache.caches.iter().all(|view| Need::Rows(shape.dtype).is_met(&view.raw));
        let untuned = problem.why_untuned().or_else(|| cache::why_untuned(&shape, aligned));
        let choice =
            choose::route("flash_attn_with_kvcache", stream.properties(), Forced::read(options.route)?, untuned)?;
        Ok(Self { stream, q, cache, problem, aligned, choice })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The output: `[B, Tq, H, Dv]` in q's dtype.
    pub fn o_spec(&self) -> TensorSpec {
        self.problem.o_spec
    }

    /// The log-sum-exp: fp32 `[B, H, Tq]`.
    pub fn lse_spec(&self) -> TensorSpec {
        self.problem.lse_spec()
    }

    /// The workspace that [`Self::run`] needs for these outputs.
    pub fn workspace_bytes(&self, outputs: &ForwardOutputs<'_>) -> Result<usize> {
        self.problem.check_outputs(outputs, &None)?;
        if self.is_idle() {
            return Ok(0);
        }
        Ok(Staging::measure(self.stream, |staging| self.stage(staging, outputs)))
    }

    /// Queues the append, if there is one, and the attention. A `workspace` is any dense tensor with enough bytes;
    /// without one, it allocates its own.
    pub fn run(&mut self, outputs: &mut ForwardOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        let (stream, route) = (self.stream, self.choice.route);
        let (inputs, caches) = (named_inputs(&self.q, &self.cache), named_caches(&self.cache));
        check::writable(&self.problem.check_outputs(outputs, &workspace)?, &[&inputs, &caches], stream.device())?;
        if self.cache.new.is_some() {
            check::writable(&caches, &[&inputs], stream.device())?;
        }
        // SAFETY: every view is borrowed, the caches for writing if there are new keys, and all passed the checks of
        // device, shape and overlap. Staging then keeps the promises that routes rely on.
        unsafe {
            if self.is_idle() {
                return Problem::clear(stream, outputs);
            }
            let describe = |staging: &mut Staging<'_>| self.stage(staging, outputs);
            Staging::run(stream, workspace, describe, |(call, cache, out)| match stream.properties() {
                Some(gpu) => cache::forward(stream, gpu, route, call, cache, out),
                None => cpu::forward(call, Some(cache), out),
            })
        }
    }

    /// Whether there is nothing to store, and no query can see a key.
    fn is_idle(&self) -> bool {
        self.problem.shape.batch == 0 || self.problem.is_empty() && new_tokens(&self.cache) == 0
    }

    fn stage(&self, staging: &mut Staging<'_>, outputs: &ForwardOutputs<'_>) -> (Call, Cache, ForwardCall) {
        let (problem, given) = (&self.problem, &self.cache);
        let (Problem { shape, rule, .. }, [k, v]) = (*problem, given.caches.map(|view| view.raw));
        let q = problem.stage_rows(staging, &self.q);
        let call = Call { shape, rule, q, k, v, cu_seqlens_q: None, cu_seqlens_k: None };
        let new = given.new.as_ref().filter(|_| new_tokens(given) > 0);
        let new = new.map(|[k, v]| (problem.stage_rows(staging, k), problem.stage_rows(staging, v)));
        let mut indices = |view: &View<'_>| staging.input(view.raw, Need::Flat);
        let cache = Cache {
            aligned: self.aligned,
            new,
            filled: match &given.seqlens {
                Some(CacheSeqlens::Given(counts)) => Filled::Given(indices(counts)),
                Some(CacheSeqlens::Each(count)) => Filled::Each(*count),
                None => Filled::Each(shape.keys),
            },
            entries: given.batch_idx.as_ref().map(&mut indices),
            leftpad: given.leftpad.as_ref().map(&mut indices),
            block_table: given.block_table.as_ref().map(&mut indices),
            splits: (given.num_splits > 0).then_some(given.num_splits),
        };
        let bytes = self.stream.properties().map(|gpu| cache::workspace_bytes(gpu, self.choice.route, &call, &cache));
        (call, cache, problem.stage_outputs(staging, outputs, bytes.unwrap_or(0)))
    }
}

fn new_tokens(cache: &KvCache<'_>) -> usize {
    cache.new.as_ref().map_or(0, |[k, _]| k.shape()[1])
}

fn given_seqlens<'a>(cache: &'a KvCache<'_>) -> Option<&'a View<'a>> {
    if let Some(CacheSeqlens::Given(counts)) = &cache.seqlens { Some(counts) } else { None }
}

fn named_caches<'a>(cache: &'a KvCache<'_>) -> [Named<'a>; 2] {
    [0, 1].map(|i| (CACHES[i], Some(&cache.caches[i].raw)))
}

fn named_inputs<'a>(q: &'a View<'_>, cache: &'a KvCache<'_>) -> [Named<'a>; 7] {
    let new = |i: usize| cache.new.as_ref().map(|new| &new[i]);
    let views = [
        ("q", Some(q)),
        ("k", new(0)),
        ("v", new(1)),
        ("cache_seqlens", given_seqlens(cache)),
        ("cache_batch_idx", cache.batch_idx.as_ref()),
        ("cache_leftpad", cache.leftpad.as_ref()),
        ("block_table", cache.block_table.as_ref()),
    ];
    views.map(|(name, view)| (name, view.map(|view| &view.raw)))
}

fn check_cache(q: &View<'_>, cache: &KvCache<'_>) -> Result<Shape> {
    let caches = [0, 1].map(|i| (CACHES[i], &cache.caches[i]));
    let (shape, entries) = check_shape(Layout::Batched, q, caches)?;
    let batch = shape.batch;
    for (name, view) in caches {
        let strides = view.strides();
        ensure!(strides[3] == 1, "{name} has strides {strides:?}, but is never copied: expected a last stride of 1");
        ensure!(
            view.raw.is_aligned(),
            "{name} is never copied: expected an address that is a multiple of its elements' size"
        );
    }
    let (batch_idx, leftpad) =
        (("cache_batch_idx", cache.batch_idx.as_ref()), ("cache_leftpad", cache.leftpad.as_ref()));
    for (name, view) in [("cache_seqlens", given_seqlens(cache)), batch_idx, leftpad] {
        let Some(view) = view else { continue };
        check_int32(name, view)?;
        check::shape(name, &view.raw, &[batch], format_args!("q has a batch of {batch}"))?;
    }

    let mut room = shape.keys;
    if let Some(table) = &cache.block_table {
        for (name, view) in [batch_idx, leftpad] {
            ensure!(view.is_none(), "{name} cannot be given together with block_table");
        }
        check_int32("block_table", table)?;
        let given = table.shape();
        ensure!(
            given.len() == 2 && given[0] == batch,
            "block_table has shape {given:?}, but q has a batch of {batch}: expected [{batch}, pages]"
        );
        ensure!(table.spec().elements() <= 1 << 30, "block_table has shape {given:?}: the limit is 2^30 entries");
        room = room.saturating_mul(given[1]);
    } else if cache.batch_idx.is_none() {
        ensure!(entries >= batch, "k_cache has a batch of {entries}, but q has {batch}: expected at least as many");
    }
    check_rows("a sequence of k_cache", 1, room)?;
    if entries == 0 {
        room = 0;
    }

    if let Some(new) = &cache.new {
        ensure!(cache.seqlens.is_some(), "k and v need cache_seqlens, which says where they are stored");
        let [_, tokens, ..] = Layout::Batched.check("k", &new[0])?;
        check_rows("k", new[0].shape()[0], tokens)?;
        for (name, view, size) in [("k", &new[0], shape.key_size), ("v", &new[1], shape.value_size)] {
            check::spec((name, Some(&view.raw)), TensorSpec::of(shape.dtype, &[batch, tokens, shape.key_heads, size]))?;
        }
        ensure!(batch == 0 || tokens <= room, "k has {tokens} tokens, but k_cache has room for {room}");
    }
    if let Some(CacheSeqlens::Each(count)) = cache.seqlens.filter(|_| batch > 0) {
        check_room(format_args!("cache_seqlens"), count as i128, new_tokens(cache), room)?;
    }
    Ok(Shape { keys: room, max_keys: room, ..shape })
}

fn check_room(name: std::fmt::Arguments<'_>, filled: i128, new: usize, room: usize) -> Result<()> {
    let most = room - new;
    ensure!(
        (0..=most as i128).contains(&filled),
        "{name} is {filled}: expected 0 to {most}, as a sequence has {room} slots and the call adds {new}"
    );
    Ok(())
}

/// For indices on the CPU. Those on a GPU are left to the kernels.
fn check_index_values(cache: &KvCache<'_>, shape: &Shape) -> Result<()> {
    let values = |view: Option<&View<'_>>| view.into_iter().flat_map(check::host_indices).collect::<Vec<_>>();
    let (entries, slots) = (cache.caches[0].shape()[0] as i64, cache.caches[0].shape()[1]);
    for (b, entry) in values(cache.batch_idx.as_ref()).into_iter().enumerate() {
        ensure!((0..entries).contains(&entry), "cache_batch_idx[{b}] is {entry}, but k_cache has a batch of {entries}");
    }
    for (b, pad) in values(cache.leftpad.as_ref()).into_iter().enumerate() {
        ensure!(pad >= 0, "cache_leftpad[{b}] is {pad}: expected 0 or more");
    }
    let filled = match &cache.seqlens {
        Some(CacheSeqlens::Given(counts)) => values(Some(counts)),
        Some(CacheSeqlens::Each(count)) => vec![*count as i64; shape.batch],
        None => vec![shape.keys as i64; shape.batch],
    };
    let new = new_tokens(cache);
    for (b, &filled) in filled.iter().enumerate() {
        check_room(format_args!("cache_seqlens[{b}]"), filled.into(), new, shape.keys)?;
    }
    let Some(table) = &cache.block_table else { return Ok(()) };
    for (at, page) in check::host_indices(table).enumerate() {
        let (b, i) = (at / table.shape()[1], at % table.shape()[1]);
        ensure!(
            (0..entries).contains(&page) || i * slots >= filled[b] as usize + new,
            "block_table[{b}, {i}] is {page}, but k_cache has {entries} pages"
        );
    }
    Ok(())
}
