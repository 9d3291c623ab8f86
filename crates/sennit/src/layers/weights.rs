//! Borrowed weights, under their names in a checkpoint. Matrices are `[out, in]`. On a GPU each is aligned to 16 bytes.

use super::{FullAttentionConfig, LinearAttentionConfig};
use crate::decoder::checks;
use crate::op::check::Named;
use crate::{DType, Result, TensorSpec, View};

/// The second half of either layer.
#[derive(Debug, Clone, Copy)]
pub struct MlpWeights<'a> {
    /// `[E]`.
    pub post_attention_layernorm: View<'a>,
    /// `[I, E]`.
    pub gate_proj: View<'a>,
    /// `[I, E]`.
    pub up_proj: View<'a>,
    /// `[E, I]`.
    pub down_proj: View<'a>,
}

/// The weights of a full-attention layer.
#[derive(Debug, Clone, Copy)]
pub struct FullAttentionWeights<'a> {
    /// `[E]`.
    pub input_layernorm: View<'a>,
    /// `[2 H D, E]`. Query and gate alternate head by head.
    pub q_proj: View<'a>,
    /// `[Hk D, E]`.
    pub k_proj: View<'a>,
    /// `[Hk D, E]`.
    pub v_proj: View<'a>,
    /// `[E, H D]`.
    pub o_proj: View<'a>,
    /// `[D]`.
    pub q_norm: View<'a>,
    /// `[D]`.
    pub k_norm: View<'a>,
    /// The MLP.
    pub mlp: MlpWeights<'a>,
}

/// The weights of a linear-attention layer.
#[derive(Debug, Clone, Copy)]
pub struct LinearAttentionWeights<'a> {
    /// `[E]`.
    pub input_layernorm: View<'a>,
    /// `[C, E]`, where `C = 2 Nk K + Nv V`.
    pub in_proj_qkv: View<'a>,
    /// `[Nv V, E]`.
    pub in_proj_z: View<'a>,
    /// `[Nv, E]`.
    pub in_proj_a: View<'a>,
    /// `[Nv, E]`.
    pub in_proj_b: View<'a>,
    /// `[C, 1, W]`.
    pub conv1d: View<'a>,
    /// `[Nv]`.
    pub a_log: View<'a>,
    /// `[Nv]`.
    pub dt_bias: View<'a>,
    /// `[V]`. Unlike the other norms' weights, it multiplies without a 1 added.
    pub norm: View<'a>,
    /// `[E, Nv V]`.
    pub out_proj: View<'a>,
    /// The MLP.
    pub mlp: MlpWeights<'a>,
}

/// Matrices have the layer's `dtype`.
fn check_all(named: &[Named<'_>], shapes: &[&[usize]], dtype: DType) -> Result<()> {
    let views = named.iter().filter_map(|&(name, view)| Some((name, view?)));
    views.zip(shapes).try_for_each(|((name, view), shape)| match shape.len() {
        2 => checks::dtype(name, dtype).and_then(|()| checks::aligned(name, view, TensorSpec::of(dtype, shape))),
        _ => checks::vector(name, view, shape),
    })
}

macro_rules! named {
    ($weights:ident: $($field:ident),*) => {
        [
            $((stringify!($field), Some(&$weights.$field.raw)),)*
            ("post_attention_layernorm", Some(&$weights.mlp.post_attention_layernorm.raw)),
            ("gate_proj", Some(&$weights.mlp.gate_proj.raw)),
            ("up_proj", Some(&$weights.mlp.up_proj.raw)),
            ("down_proj", Some(&$weights.mlp.down_proj.raw)),
        ]
    };
}

impl FullAttentionWeights<'_> {
    pub(super) fn named(&self) -> [Named<'_>; 11] {
        named!(self: input_layernorm, q_proj, k_proj, v_proj, o_proj, q_norm, k_norm)
    }

    pub(super) fn check(&self, config: &FullAttentionConfig) -> Result<()> {
        config.check()?;
        let (e, i, d) = (config.hidden_size, config.intermediate_size, config.head_dim);
        let (q, k) = (config.heads * d, config.key_value_heads * d);
        let shapes: [&[usize]; 11] =
            [&[e], &[2 * q, e], &[k, e], &[k, e], &[e, q], &[d], &[d], &[e], &[i, e], &[i, e], &[e, i]];
        check_all(&self.named(), &shapes, self.q_proj.dtype())
    }
}

impl LinearAttentionWeights<'_> {
    pub(super) fn named(&self) -> [Named<'_>; 14] {
        named!(self: input_layernorm, in_proj_qkv, in_proj_z, in_proj_a, in_proj_b, conv1d, a_log, dt_bias, norm, out_proj)
    }

    pub(super) fn check(&self, config: &LinearAttentionConfig) -> Result<()> {
        config.check()?;
        let (e, i, n) = (config.hidden_size, config.intermediate_size, config.value_heads);
        let (c, w, z, v) = (config.channels(), config.conv_width, config.value_width(), config.value_head_dim);
        let shapes: [&[usize]; 14] = [
            &[e],
            &[c, e],
            &[z, e],
            &[n, e],
            &[n, e],
            &[c, 1, w],
            &[n],
            &[n],
            &[v],
            &[e, z],
            &[e],
            &[i, e],
            &[i, e],
            &[e, i],
        ];
        check_all(&self.named(), &shapes, self.in_proj_qkv.dtype())
    }
}
