//! The full-attention decoder layer.

use super::scratch::buffers;
use super::{FullAttentionConfig, FullAttentionScratch, FullAttentionWeights, LayerOutput, Rope, Yarn, halves};
use crate::decoder::blocks::attention::MANY_TOKENS;
use crate::decoder::shaping::{Positions, Shaper};
use crate::decoder::space::Space;
use crate::decoder::{Pass, Rotary, checks};
use crate::device::Reporter;
use crate::kernels::faults::Fault;
use crate::op::check;
use crate::ops::attention::{CachePlan, CacheSeqlens, ForwardOutputs, Inputs, KvCache, Options, Plan};
use crate::ops::layer::{Combine, combine};
use crate::tensor::{RawView, Source, copy};
use crate::{Choice, DType, Device, Result, Route, Stream, TensorSpec, View, ViewMut, error::ensure};

/// How many tokens a cache holds before a call, which is also the position of the call's first.
#[derive(Debug, Clone, Copy)]
pub enum Past<'a> {
    /// A number that the host knows.
    Host(usize),
    /// An int32 `[1]` on the layer's device. If the tokens do not fit, a GPU stores none and gives NaN, and the next call
    /// on it returns the error.
    Device(View<'a>),
}

/// The cache's kernel reports a count that does not fit in the same form.
fn of_past(&Fault { value: held, low: tokens, high: capacity, .. }: &Fault) -> String {
    match held {
        ..0 => format!("past is {held}: expected 0 or more"),
        _ => format!("the cache has room for {capacity} tokens, but holds {held} and x has {tokens} more"),
    }
}

/// The keys and values of the tokens so far. [`FullAttentionConfig::cache_spec`] gives their shape.
#[derive(Debug)]
pub struct FullAttentionCache<'a> {
    /// `[capacity, Hk, D]`, after the norm and the rotation.
    pub keys: ViewMut<'a>,
    /// `[capacity, Hk, D]`.
    pub values: ViewMut<'a>,
}

/// Gated softmax attention with rotary positions, and an MLP. Making one is cheap.
#[derive(Debug, Clone, Copy)]
pub struct FullAttentionLayer<'a> {
    config: FullAttentionConfig,
    weights: FullAttentionWeights<'a>,
    /// The route to take, or else fail. `None` leaves it to `SENNIT_ROUTE` and then to each step.
    pub route: Option<Route>,
    /// What lengthens the context. A new layer has none.
    pub yarn: Option<Yarn>,
}

impl<'a> FullAttentionLayer<'a> {
    /// Checks the sizes and the weights.
    pub fn new(config: &FullAttentionConfig, weights: &FullAttentionWeights<'a>) -> Result<Self> {
        weights.check(config)?;
        Ok(Self { config: *config, weights: *weights, route: None, yarn: None })
    }

    /// Queues the layer for x, `[T, E]`, and stores its keys and values after the `past` ones.
    ///
    /// x may be the scratch's `x_out`. Without a `workspace` of [`FullAttentionConfig::workspace_bytes`], the call
    /// allocates one in stream order.
    ///
    /// # Safety
    ///
    /// Each of the scratch's buffers lies on the stream's device and has room for what [`FullAttentionScratch::specs`]
    /// gives for T tokens. They stay allocated while the result is used and until the queued work has run, and
    /// nothing else uses them during the call.
    pub unsafe fn forward<'s>(
        &self,
        stream: &Stream,
        x: View<'_>,
        cache: &mut FullAttentionCache<'_>,
        past: Past<'_>,
        scratch: &'s FullAttentionScratch,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<LayerOutput<'s>> {
        let (config, weights, x, dtype) = (&self.config, &self.weights, x.raw, self.weights.q_proj.dtype());
        let rope = Rope { width: config.rotary_dim, theta: config.rope_theta, yarn: self.yarn };
        rope.check_yarn()?;
        let counter = if let Past::Device(counter) = &past { Some(&counter.raw) } else { None };
        let mut read = [("past", counter); 12];
        read[1..].copy_from_slice(&weights.named());
        stream.raise_fault()?;
        check::devices(&[("x", Some(&x))], stream.device())?;
        check::devices(&read, stream.device())?;
        let pass = halves::pass(stream, dtype, checks::input(&x, dtype, config.hidden_size)?, self.route)?;
        let (keys, values) = (cache.keys.raw, cache.values.raw);
        let past = self.check_cache(&pass, keys, values, past)?;
        let written = [("keys", Some(&keys)), ("values", Some(&values)), ("workspace", check::raw(&workspace))];
        let specs = FullAttentionScratch::specs(config, dtype, pass.tokens)?;
        let [x_norm, q_full, q_split, gate_split, k, v, q, rotated_k, attn_out, rest @ ..] =
            buffers(specs, scratch.pointers(), &x, &written, &read)?;
        let [gated_attn, .., x_out] = rest;
        if pass.tokens == 0 {
            return Ok(LayerOutput { x: View::new(x_out), choice: pass.choice });
        }
        let attention = Attention { q, k: rotated_k, v, keys, values, past, out: attn_out };
        let frequencies = Vec::from_iter(rope.frequencies());
        let rotary =
            Rotary { inv_freq: View::from_slice(&frequencies, &[frequencies.len()])?, scale: rope.magnitude() };
        let shaper = Shaper {
            norms: [weights.q_norm, weights.k_norm].map(|weight| Some(halves::norm(weight, config.eps))),
            rotary: Some(rotary),
            heads: config.heads,
            key_heads: config.key_value_heads,
            size: config.head_dim,
            gated: true,
        };
        let positions = match past {
            Past::Host(first) => Positions::From(first),
            Past::Device(counter) => Positions::FromCounter(counter.raw),
        };
        let size = config.head_dim;
        // SAFETY: the caller vouches for the scratch, the rest is borrowed, and all passed the checks of device, shape
        // and overlap.
        let choice = pass.run(workspace, |pass| unsafe {
            pass.normalize(x, &halves::norm(weights.input_layernorm, config.eps), x_norm)?;
            halves::project(pass, x_norm, [(weights.q_proj, q_full), (weights.k_proj, k), (weights.v_proj, v)])?;
            pass.copy(q_full.narrowed(2, 0..size), q_split)?;
            pass.copy(q_full.narrowed(2, size..2 * size), gate_split)?;
            shaper.run(pass, positions, [q_full, k], [q, rotated_k])?;
            let choice = pass.scoped(|pass| attention.run(pass))?;
            if pass.is_real() {
                combine(stream, pass.route, Combine::SigmoidGate, [gate_split, attn_out, gated_attn])?;
            }
            halves::finish(pass, x, (weights.o_proj, &weights.mlp, config.eps), rest).map(|()| choice)
        })?;
        Ok(LayerOutput { x: View::new(x_out), choice })
    }

    /// Returns `past`, as a number if the host can read it.
    fn check_cache<'p>(&self, pass: &Pass<'_>, keys: RawView, values: RawView, past: Past<'p>) -> Result<Past<'p>> {
        let (capacity, tokens) = (keys.shape().first().copied().unwrap_or(1), pass.tokens);
        let spec = self.config.cache_spec(pass.dtype, capacity)?;
        checks::aligned("keys", &keys, spec)?;
        checks::aligned("values", &values, spec)?;
        let known = match &past {
            Past::Host(count) => Some(i64::try_from(*count).unwrap_or(i64::MAX)),
            Past::Device(counter) => {
                checks::dense("past", &counter.raw, TensorSpec::of(DType::I32, &[1]))?;
                check::host_indices(counter).next()
            }
        };
        let (value, low, high) = (known.unwrap_or(0), tokens as i64, capacity as i64);
        ensure!((0..=high - low).contains(&value), "{}", of_past(&Fault { value, low, high, ..Fault::default() }));
        Ok(known.map_or(past, |held| Past::Host(held as usize)))
    }
}

impl FullAttentionConfig {
    /// The workspace of a call with `tokens` tokens on a cache of this capacity, however full that is.
    pub fn workspace_bytes(&self, stream: &Stream, dtype: DType, tokens: usize, capacity: usize) -> Result<usize> {
        let (cache, mut arguments) = (self.cache_spec(dtype, capacity)?, Space::imagined_arguments(stream));
        let [.., v, q, k, out, _, _, _, _, _, _, _] =
            FullAttentionScratch::specs(self, dtype, tokens)?.map(|(_, spec)| arguments.take(spec));
        ensure!(tokens <= capacity, "the cache has room for {capacity} tokens, but the call has {tokens}");
        let (keys, values, pass) =
            (arguments.take(cache), arguments.take(cache), halves::pass(stream, dtype, tokens, None)?);
        // SAFETY: nothing runs in an imagined pass.
        let bytes = |past| pass.measure(|pass| unsafe { Attention { q, k, v, keys, values, past, out }.run(pass) });
        let on_host =
            bytes(Past::Host(capacity - tokens))?.max(halves::workspace_bytes(&pass, self.intermediate_size)?);
        if stream.device() == Device::Cpu {
            return Ok(on_host);
        }
        let counter = View::new(arguments.take(TensorSpec::of(DType::I32, &[1])));
        Ok(bytes(Past::Device(counter))?.max(on_host))
    }
}

/// Stores k and v, and attends over the cache.
struct Attention<'a> {
    q: RawView,
    k: RawView,
    v: RawView,
    keys: RawView,
    values: RawView,
    past: Past<'a>,
    out: RawView,
}

impl Attention<'_> {
    /// # Safety
    /// If the pass is real, the views keep the promises of [`crate::ops::layer::decoder`].
    unsafe fn run(&self, pass: &mut Pass<'_>) -> Result<Choice> {
        let [q, k, v, keys, values, out] =
            [self.q, self.k, self.v, self.keys, self.values, self.out].map(|view| view.with_unit_dimension(0));
        let options = Options { route: pass.forced, ..Options::causal() };
        let mut outputs = ForwardOutputs::new(ViewMut::new(out), None);
        let seqlens = match self.past {
            Past::Host(past) if pass.tokens >= MANY_TOKENS && pass.stream.device() != Device::Cpu => {
                let end = past + pass.tokens;
                let [all_keys, all_values] = [keys, values].map(|cache| View::new(cache.narrowed(1, 0..end)));
                let plan = Plan::new(pass.stream, &Inputs::new(View::new(q), all_keys, all_values), &options)?;
                pass.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| {
                    for (new, cache) in [(k, keys), (v, values)] {
                        // SAFETY: the caller's promise, and the slots are within the cache.
                        unsafe { copy(plan.stream(), Source::View(new), cache.narrowed(1, past..end)) }?;
                    }
                    plan.forward(&mut outputs, workspace)
                })?;
                return Ok(plan.choice());
            }
            Past::Host(past) => CacheSeqlens::Each(past),
            Past::Device(counter) => CacheSeqlens::Given(counter),
        };
        let mut cache = KvCache::append(ViewMut::new(keys), ViewMut::new(values), View::new(k), View::new(v));
        cache.seqlens = Some(seqlens);
        const REPORTER: Reporter = ("FullAttentionLayer::forward", of_past);
        let stream = pass.stream.reporting_as(&REPORTER);
        let mut plan = CachePlan::new(&stream, View::new(q), cache, &options)?;
        pass.lend(plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))?;
        Ok(plan.choice())
    }
}
