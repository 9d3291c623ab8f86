//! The modules that several families have in the same form.

use super::Parts;
use super::keys::{MAX_EXPERTS, MAX_HEADS};
use crate::Result;
use crate::decoder::{Attention, Block, Experts, Mixer, Mlp, Rotary, Router};
use crate::models::files::Object;
use crate::models::module::{Module, NormKind};

/// Layers that each have a mixer and then a feed-forward block, which `pair` makes from the layer's index and module.
pub(super) fn paired_layers(
    model: &Module<'_>,
    count: usize,
    norms: NormKind,
    pair: impl Fn(usize, &Module<'_>) -> Result<[Mixer<'static>; 2]>,
) -> Result<Parts> {
    let layers = (0..count).map(|index| {
        let layer = model.layer(index);
        let named = ["input_layernorm", "post_attention_layernorm"].into_iter().zip(pair(index, &layer)?);
        named.map(|(name, mixer)| Ok(Block { norm: layer.norm(name, model.hidden, norms)?, mixer })).collect()
    });
    Ok(Parts { layers: layers.collect::<Result<_>>()?, norm: model.norm("norm", model.hidden, norms)? })
}

/// What a model's attention layers have in common.
#[derive(Clone, Copy, Default)]
pub(super) struct AttentionKind {
    pub heads: usize,
    pub key_heads: usize,
    pub head_dim: usize,
    pub bias: bool,
    pub gated: bool,
    /// Those of the queries and keys.
    pub norms: Option<NormKind>,
    pub rotary: Option<Rotary<'static>>,
}

impl AttentionKind {
    /// Plain attention. The defaults are those of the head size and of the key heads, where `None` is one for each head.
    pub fn read(text: &Object<'_>, head_dim: usize, key_heads: Option<usize>) -> Result<Self> {
        let (key, heads) = ("num_key_value_heads", text.size("num_attention_heads", None, MAX_HEADS)?);
        let default = key_heads.filter(|_| !text.has(key)).unwrap_or(heads);
        let [key_heads, heads] = text.head_counts((key, Some(default)), ("num_attention_heads", None))?;
        Ok(Self { heads, key_heads, head_dim: text.head_size("head_dim", head_dim)?, ..Self::default() })
    }

    pub fn on(&self, module: &Module<'_>) -> Result<Mixer<'static>> {
        let Self { head_dim, bias, gated, rotary, .. } = *self;
        let (hidden, queries, keys) = (module.hidden, self.heads * head_dim, self.key_heads * head_dim);
        let norm = |name| self.norms.map(|kind| module.norm(name, head_dim, kind)).transpose();
        Ok(Mixer::Attention(Attention {
            q: module.linear("q_proj", [if gated { 2 * queries } else { queries }, hidden], bias)?,
            k: module.linear("k_proj", [keys, hidden], bias)?,
            v: module.linear("v_proj", [keys, hidden], bias)?,
            o: module.linear("o_proj", [hidden, queries], bias)?,
            head_dim,
            gated,
            q_norm: norm("q_norm")?,
            k_norm: norm("k_norm")?,
            rotary,
            scale: None,
        }))
    }
}

/// Without a gate, the activation is the squared ReLU.
pub(super) fn squared_mlp(module: &Module<'_>, width: usize, bias: bool) -> Result<Mlp<'static>> {
    let up = module.linear("up_proj", [width, module.hidden], bias)?;
    Ok(Mlp { gate: None, up, down: module.linear("down_proj", [module.hidden, width], bias)? })
}

pub(super) fn gated_mlp(module: &Module<'_>, width: usize, bias: bool) -> Result<Mlp<'static>> {
    let gate = Some(module.linear("gate_proj", [width, module.hidden], bias)?);
    Ok(Mlp { gate, ..squared_mlp(module, width, bias)? })
}

/// A softmax router that rescales its weights. Each number is given by its key and its default.
pub(super) fn softmax_router(
    text: &Object<'_>,
    module: &Module<'_>,
    experts: (&str, usize),
    top_k: (&str, usize),
) -> Result<Router<'static>> {
    let (count, top_k) = expert_counts(text, experts, top_k)?;
    Ok(Router::softmax(module.matrix("gate.weight", [count, module.hidden])?, top_k))
}

/// The keys of a sigmoid router, and their defaults.
pub(super) struct SigmoidKeys<'a> {
    pub experts: (&'a str, usize),
    pub top_k: (&'a str, usize),
    pub groups: &'a str,
    pub normalize: &'a str,
    pub scale: f64,
}

pub(super) fn sigmoid_router(
    text: &Object<'_>,
    module: &Module<'_>,
    keys: &SigmoidKeys<'_>,
) -> Result<Router<'static>> {
    let (count, top_k) = expert_counts(text, keys.experts, keys.top_k)?;
    let groups = text.size(keys.groups, Some(1), count)?;
    if !count.is_multiple_of(groups) || groups > 1 && groups == count {
        return Err(text.invalid(keys.groups, format_args!("equal groups of at least 2 of the {count} experts")));
    }
    let top_groups = text.size("topk_group", Some(1), groups)?;
    if top_k > top_groups * (count / groups) {
        return Err(text.invalid("topk_group", format_args!("enough groups to choose {top_k} experts from")));
    }
    Ok(Router {
        weight: module.small("gate.weight", &[count, module.hidden])?,
        bias: Some(module.small("gate.e_score_correction_bias", &[count])?),
        top_k,
        sigmoid: true,
        groups,
        top_groups,
        normalize: text.flag_or(keys.normalize, true)?,
        scale: text.number_or("routed_scaling_factor", 0.0..=1e6, keys.scale)? as f32,
    })
}

fn expert_counts(text: &Object<'_>, experts: (&str, usize), top_k: (&str, usize)) -> Result<(usize, usize)> {
    let count = text.size(experts.0, Some(experts.1), MAX_EXPERTS)?;
    Ok((count, text.size(top_k.0, Some(top_k.1).filter(|&default| default <= count), count)?))
}

/// Routed experts of `width`, whose input and output have `io` channels.
pub(super) fn experts(
    module: &Module<'_>,
    router: Router<'static>,
    [io, width]: [usize; 2],
    gated: bool,
) -> Result<Experts<'static>> {
    let (module, count) = (module.child("experts"), router.weight.shape()[0]);
    let up = match gated {
        true => module.stacked("gate_up_proj", [count, 2 * width, io], &["gate_proj.weight", "up_proj.weight"])?,
        false => module.stacked("up_proj", [count, width, io], &["up_proj.weight"])?,
    };
    let down = module.stacked("down_proj", [count, io, width], &["down_proj.weight"])?;
    Ok(Experts { router, up, down, shared: None, shared_gate: None, latent: None })
}
