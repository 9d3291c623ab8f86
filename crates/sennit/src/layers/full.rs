//! The full-attention decoder layer.

use super::heads::{self, Heads, Past, Rope, Yarn};
use super::matvec::Finish;
use super::norm::Norm;
use super::pass::{MlpSpace, Pass};
use super::space::{Space, Workspace};
use super::{FullAttentionConfig, FullAttentionScratch, FullAttentionWeights, LayerOutput, checks};
use crate::device::Reporter;
use crate::kernels::faults::Fault;
use crate::op::check;
use crate::ops::attention::{CachePlan, CacheSeqlens, ForwardOutputs, Inputs, KvCache, Options, Plan};
use crate::ops::layer::{Combine, combine};
use crate::tensor::{RawView, Source, copy};
use crate::{Choice, DType, Device, Result, Route, Stream, TensorSpec, View, ViewMut, error::ensure};

/// From this many tokens on, a GPU is better served by the kernel for training than by the one that splits the keys.
const MANY_TOKENS: usize = 256;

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
        let pass = Pass::new(stream, dtype, checks::input(&x, dtype, config.hidden_size)?, self.route)?;
        let (keys, values) = (cache.keys.raw, cache.values.raw);
        let past = self.check_cache(&pass, keys, values, past)?;
        let written = [("keys", Some(&keys)), ("values", Some(&values)), ("workspace", check::raw(&workspace))];
        let specs = FullAttentionScratch::specs(config, dtype, pass.tokens)?;
        let [x_norm, q_full, q_split, gate_split, k, v, q, rotated_k, attn_out, rest @ ..] =
            checks::buffers(specs, scratch.pointers(), &x, &written, &read)?;
        let [gated_attn, .., x_out] = rest;
        if pass.tokens == 0 {
            return Ok(LayerOutput { x: View::new(x_out), choice: pass.choice });
        }
        let attention = Attention { q, k: rotated_k, v, keys, values, past, out: attn_out };
        let workspace = Workspace::new(stream, workspace, attention.layer_bytes(&pass, config)?)?;
        let space = MlpSpace::carve(&pass, &mut workspace.space(), config.intermediate_size);

        let norm = |weight: View<'_>, out| Norm { weight: weight.raw, out, eps: config.eps };
        let projections = [(weights.q_proj, q_full), (weights.k_proj, k), (weights.v_proj, v)];
        let (q_norm, k_norm) = (norm(weights.q_norm, q), norm(weights.k_norm, rotated_k));
        let heads = Heads { rope, past, q_full, q_split, gate_split, k, q_norm, k_norm };
        // SAFETY: the caller vouches for the scratch, the rest is borrowed, and all passed the checks of device, shape
        // and overlap.
        unsafe {
            pass.project(x, Some(norm(weights.input_layernorm, x_norm)), &projections, Finish::Nothing, space.gemm)?;
            heads::forward(stream, pass.choice.route, &heads)?;
            let choice = attention.run(&pass, &mut workspace.space())?;
            combine(stream, pass.choice.route, Combine::SigmoidGate, [gate_split, attn_out, gated_attn])?;
            pass.finish_layer(x, (weights.o_proj, &weights.mlp, config.eps), rest, space)?;
            Ok(LayerOutput { x: View::new(x_out), choice })
        }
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
            (arguments.take(cache), arguments.take(cache), Pass::new(stream, dtype, tokens, None)?);
        let bytes = |past| Attention { q, k, v, keys, values, past, out }.layer_bytes(&pass, self);
        let on_host = bytes(Past::Host(capacity - tokens))?;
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
    fn layer_bytes(&self, pass: &Pass<'_>, config: &FullAttentionConfig) -> Result<usize> {
        let mut space = Space::imagined(pass.stream);
        // SAFETY: nothing runs in an imagined space.
        unsafe { self.run(pass, &mut space) }?;
        Ok(MlpSpace::layer_bytes(pass, config.intermediate_size, space.needed()))
    }

    /// # Safety
    /// If the space is real, the views keep the promises of [`crate::ops::layer::decoder`].
    unsafe fn run(&self, pass: &Pass<'_>, space: &mut Space) -> Result<Choice> {
        let [q, k, v, keys, values, out] =
            [self.q, self.k, self.v, self.keys, self.values, self.out].map(|view| view.with_unit_dimension(0));
        let options = Options { route: pass.forced, ..Options::causal() };
        let mut outputs = ForwardOutputs::new(ViewMut::new(out), None);
        let seqlens = match self.past {
            Past::Host(past) if pass.tokens >= MANY_TOKENS && pass.stream.device() != Device::Cpu => {
                let end = past + pass.tokens;
                let [all_keys, all_values] = [keys, values].map(|cache| View::new(cache.narrowed(1, 0..end)));
                let plan = Plan::new(pass.stream, &Inputs::new(View::new(q), all_keys, all_values), &options)?;
                space.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| {
                    for (new, cache) in [(k, keys), (v, values)] {
                        // SAFETY: the caller's promise, and the slots are within the cache.
                        unsafe { copy(pass.stream, Source::View(new), cache.narrowed(1, past..end)) }?;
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
        space.lend(plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))?;
        Ok(plan.choice())
    }
}
