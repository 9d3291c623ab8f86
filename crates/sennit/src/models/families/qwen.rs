//! Qwen's hybrids of gated attention and the gated delta rule: Qwen3.5, dense or sparse, and Qwen3-Next.

use super::Parts;
use super::blocks::{AttentionKind, experts, gated_mlp, paired_layers, softmax_router};
use super::keys::{FULL, LINEAR, MAX_INTERMEDIATE};
use crate::Result;
use crate::decoder::{DeltaProjections, Experts, GatedDelta, Mixer, Router};
use crate::models::files::Object;
use crate::models::module::{Module, NormKind};
use crate::models::rope::Positions;

pub(super) fn dense(text: &Object<'_>, model: &Module<'_>) -> Result<Parts> {
    Hybrid::read(text, 4)?.parts(model, false, |_, module| mlp(text, module))
}

pub(super) fn sparse(text: &Object<'_>, model: &Module<'_>) -> Result<Parts> {
    Hybrid::read(text, 2)?.parts(model, false, |_, module| moe(text, module, [256, 8], true))
}

pub(super) fn next(text: &Object<'_>, model: &Module<'_>) -> Result<Parts> {
    let (dense, normalize) = (text.numbers_of_layers("mlp_only_layers")?, text.flag_or("norm_topk_prob", true)?);
    let (step, has_experts) = (text.size("decoder_sparse_step", Some(1), 1 << 24)?, text.count("num_experts", 1)? > 0);
    Hybrid::read(text, 2)?.parts(model, true, |index, module| {
        let is_listed = dense.iter().flatten().any(|&number| number == index as u64);
        let is_sparse = has_experts && !is_listed && (index + 1).is_multiple_of(step);
        if is_sparse { moe(text, module, [512, 10], normalize) } else { mlp(text, module) }
    })
}

fn mlp(text: &Object<'_>, module: &Module<'_>) -> Result<Mixer<'static>> {
    gated_mlp(module, text.size("intermediate_size", None, MAX_INTERMEDIATE)?, false).map(Mixer::Mlp)
}

/// The two numbers are the defaults for all experts, and for a token's.
fn moe(text: &Object<'_>, module: &Module<'_>, [count, top_k]: [usize; 2], normalize: bool) -> Result<Mixer<'static>> {
    let router = softmax_router(text, module, ("num_experts", count), ("num_experts_per_tok", top_k))?;
    let width = |key| text.size(key, Some(512), MAX_INTERMEDIATE);
    Ok(Mixer::Experts(Experts {
        shared: Some(gated_mlp(&module.child("shared_expert"), width("shared_expert_intermediate_size")?, false)?),
        shared_gate: Some(module.linear("shared_expert_gate", [1, module.hidden], false)?),
        ..experts(module, Router { normalize, ..router }, [module.hidden, width("moe_intermediate_size")?], true)?
    }))
}

/// The sizes of the two mixers.
pub(super) struct Hybrid {
    pub layer_types: Vec<&'static str>,
    pub norms: NormKind,
    /// It has no rotary table yet.
    pub attention: AttentionKind,
    pub positions: Positions,
    /// Of the delta rule's keys, and of its values.
    pub heads: [usize; 2],
    pub head_dims: [usize; 2],
    pub conv_width: usize,
}

impl Hybrid {
    /// `key_heads` is the default for attention.
    pub fn read(text: &Object<'_>, key_heads: usize) -> Result<Self> {
        text.only_silu("hidden_act")?;
        let norms = NormKind { zero_centered: true, ..text.norms("rms_norm_eps", 1e-6)? };
        let (plain, bias) = (AttentionKind::read(text, 256, Some(key_heads))?, text.flag("attention_bias")?);
        let layer_types = match text.each_layer("layer_types", [FULL, LINEAR])? {
            Some(types) => types,
            None => {
                let interval = text.size("full_attention_interval", Some(4), 1 << 24)?;
                (1..=text.layer_count()?)
                    .map(|place| if place.is_multiple_of(interval) { FULL } else { LINEAR })
                    .collect()
            }
        };
        Ok(Self {
            layer_types,
            norms,
            attention: AttentionKind { bias, gated: true, norms: Some(norms), ..plain },
            positions: Positions::of_part(text, plain.head_dim)?,
            heads: text.head_counts(("linear_num_key_heads", Some(16)), ("linear_num_value_heads", Some(32)))?,
            head_dims: [text.head_size("linear_key_head_dim", 128)?, text.head_size("linear_value_head_dim", 128)?],
            conv_width: text.conv_width("linear_conv_kernel_dim")?,
        })
    }

    fn parts(
        &self,
        model: &Module<'_>,
        interleaved: bool,
        feed_forward: impl Fn(usize, &Module<'_>) -> Result<Mixer<'static>>,
    ) -> Result<Parts> {
        let attention = AttentionKind { rotary: self.positions.rotary(model)?, ..self.attention };
        paired_layers(model, self.layer_types.len(), self.norms, |index, layer| {
            let mixer = match self.layer_types[index] {
                FULL => attention.on(&layer.child("self_attn"))?,
                _ => self.delta_rule(&layer.child("linear_attn"), interleaved)?,
            };
            Ok([mixer, feed_forward(index, &layer.child("mlp"))?])
        })
    }

    fn delta_rule(&self, module: &Module<'_>, interleaved: bool) -> Result<Mixer<'static>> {
        let ([key_heads, heads], [key_dim, value_dim]) = (self.heads, self.head_dims);
        let (values, channels) = (heads * value_dim, 2 * key_heads * key_dim + heads * value_dim);
        let input = |name, rows| module.linear(name, [rows, module.hidden], false);
        let projections = match interleaved {
            true => DeltaProjections::Interleaved {
                qkvz: input("in_proj_qkvz", channels + values)?,
                ba: input("in_proj_ba", 2 * heads)?,
            },
            false => DeltaProjections::Separate {
                qkv: input("in_proj_qkv", channels)?,
                z: input("in_proj_z", values)?,
                a: input("in_proj_a", heads)?,
                b: input("in_proj_b", heads)?,
            },
        };
        Ok(Mixer::GatedDelta(GatedDelta {
            projections,
            conv: module.convolution([channels, self.conv_width], false, None)?,
            a_log: module.small("A_log", &[heads])?,
            dt_bias: module.small("dt_bias", &[heads])?,
            norm: module.norm("norm", value_dim, NormKind { zero_centered: false, ..self.norms })?,
            out: module.linear("out_proj", [module.hidden, values], false)?,
            key_heads,
            key_dim,
        }))
    }
}
