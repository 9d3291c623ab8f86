//! Dense Qwen3.5 in the terms of [`crate::layers`], which run one layer at a time on a caller's buffers.

use std::path::Path;

use super::keys::{FULL, MAX_INTERMEDIATE};
use super::qwen::Hybrid;
use crate::Result;
use crate::decoder::{Block, DeltaProjections, Mixer, Mlp};
use crate::layers::{
    FullAttentionConfig, FullAttentionWeights, LinearAttentionConfig, LinearAttentionWeights, MlpWeights, Yarn,
};
use crate::models::Config;
use crate::models::weights::Weights;

/// A decoder layer's mixer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LayerType {
    /// Gated softmax attention.
    FullAttention,
    /// The gated delta rule.
    LinearAttention,
}

impl LayerType {
    /// Its name in `config.json`, such as `"full_attention"`.
    pub fn name(self) -> &'static str {
        match self {
            Self::FullAttention => "full_attention",
            Self::LinearAttention => "linear_attention",
        }
    }
}

/// The sizes and constants of a Qwen3.5 text decoder.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Qwen35Config {
    /// The rows of the embedding, and the logits of a token.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The ε of every norm.
    pub rms_norm_eps: f32,
    /// Each layer's mixer.
    pub layer_types: Vec<LayerType>,
    /// The sizes of the full-attention layers.
    pub full_attention: FullAttentionConfig,
    /// What lengthens their context, if anything does. [`Qwen35::layer`](crate::models::Qwen35::layer) applies it.
    pub yarn: Option<Yarn>,
    /// The sizes of the linear-attention layers.
    pub linear_attention: LinearAttentionConfig,
    /// Whether the embedding and the head are one matrix in a checkpoint that stores only one of them.
    pub tie_word_embeddings: bool,
    /// The tokens that end a text or a turn: those of `generation_config.json`, or else those of `config.json`, and then
    /// the tokenizer's.
    pub eos_token_ids: Vec<u32>,
}

impl Qwen35Config {
    /// Reads a folder's `config.json`, and the end tokens in its generation config and tokenizer if it has them.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        Self::new(&Config::load(folder)?)
    }

    /// Fails for a model that the layers cannot run.
    pub fn new(config: &Config) -> Result<Self> {
        const ONLY: &str = "as Qwen35 or layer by layer: use Model";
        let text = config.text()?;
        if config.model_type != "qwen3_5" {
            return Err(config.top().unsupported("model_type", format_args!("qwen3_5 {ONLY}")));
        }
        let Hybrid { norms, attention, positions, heads, head_dims, conv_width, .. } = Hybrid::read(&text, 4)?;
        if attention.bias {
            return Err(text.unsupported("attention_bias", format_args!("attention with no bias {ONLY}")));
        }
        if positions.stretch.is_some() {
            let key = text.either("rope_scaling", "rope_parameters");
            return Err(text.unsupported(key, format_args!("the rope_type default or yarn {ONLY}")));
        }
        let (hidden_size, eps, rope) = (config.hidden_size, norms.eps, positions.rope);
        let intermediate_size = text.size("intermediate_size", None, MAX_INTERMEDIATE)?;
        let typed = |&name| if name == FULL { LayerType::FullAttention } else { LayerType::LinearAttention };
        Ok(Self {
            vocab_size: config.vocab_size,
            hidden_size,
            rms_norm_eps: eps,
            layer_types: config.layer_types.iter().map(typed).collect(),
            full_attention: FullAttentionConfig {
                hidden_size,
                intermediate_size,
                heads: attention.heads,
                key_value_heads: attention.key_heads,
                head_dim: attention.head_dim,
                rotary_dim: rope.width,
                rope_theta: rope.theta,
                eps,
            },
            yarn: rope.yarn,
            linear_attention: LinearAttentionConfig {
                hidden_size,
                intermediate_size,
                key_heads: heads[0],
                value_heads: heads[1],
                key_head_dim: head_dims[0],
                value_head_dim: head_dims[1],
                conv_width,
                eps,
            },
            tie_word_embeddings: config.tie_word_embeddings,
            eos_token_ids: config.eos_token_ids.clone(),
        })
    }
}

/// Each is `None` unless the model has that layer, in the form of dense Qwen3.5.
impl Weights {
    pub(in crate::models) fn full_attention(&self, index: usize) -> Option<FullAttentionWeights<'_>> {
        let (Block { norm, mixer: Mixer::Attention(it) }, mlp) = self.halves(index)? else { return None };
        Some(FullAttentionWeights {
            input_layernorm: norm.weight,
            q_proj: it.q.weight,
            k_proj: it.k.weight,
            v_proj: it.v.weight,
            o_proj: it.o.weight,
            q_norm: it.q_norm?.weight,
            k_norm: it.k_norm?.weight,
            mlp,
        })
    }

    pub(in crate::models) fn linear_attention(&self, index: usize) -> Option<LinearAttentionWeights<'_>> {
        let (Block { norm, mixer: Mixer::GatedDelta(it) }, mlp) = self.halves(index)? else { return None };
        let DeltaProjections::Separate { qkv, z, a, b } = it.projections else { return None };
        Some(LinearAttentionWeights {
            input_layernorm: norm.weight,
            in_proj_qkv: qkv.weight,
            in_proj_z: z.weight,
            in_proj_a: a.weight,
            in_proj_b: b.weight,
            conv1d: it.conv.weight,
            a_log: it.a_log,
            dt_bias: it.dt_bias,
            norm: it.norm.weight,
            out_proj: it.out.weight,
            mlp,
        })
    }

    fn halves(&self, index: usize) -> Option<(&Block<'_>, MlpWeights<'_>)> {
        let [first, Block { norm, mixer: Mixer::Mlp(Mlp { gate, up, down }) }] =
            self.description().blocks().chunks(2).nth(index)?
        else {
            return None;
        };
        let (gate_proj, up_proj, down_proj) = ((*gate)?.weight, up.weight, down.weight);
        Some((first, MlpWeights { post_attention_layernorm: norm.weight, gate_proj, up_proj, down_proj }))
    }
}
