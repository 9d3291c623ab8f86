//! The tensors of a Qwen3.5 checkpoint: their names and shapes, and their copies on a device.

use std::collections::BTreeMap;
use std::path::Path;

use super::checkpoint::Checkpoint;
use super::{LayerType, Qwen35Config};
use crate::layers::{FullAttentionWeights, LinearAttentionWeights, MlpWeights};
use crate::{DType, Result, Stream, Tensor, TensorSpec, View};

const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "embed_tokens.weight";
const NORM: &str = "norm.weight";

/// Matrices have the model's dtype. The rest are small and stay in fp32, which loses nothing that a file holds.
pub(super) struct Weights {
    pub(super) embedding: Tensor,
    pub(super) layers: Vec<LayerWeights>,
    pub(super) norm: Tensor,
    /// `None` if the embedding is the head too.
    pub(super) head: Option<Tensor>,
}

impl Weights {
    /// Checks every tensor before it allocates any. Without a `dtype`, the model takes that of its embedding.
    pub(super) fn load(stream: &Stream, folder: &Path, config: &Qwen35Config, dtype: Option<DType>) -> Result<Self> {
        let (checkpoint, tied) = (Checkpoint::open(folder)?, config.tie_word_embeddings);
        let layer_prefix = |index: usize| format!("layers.{index}.");
        let (table, width) = ([config.vocab_size, config.hidden_size], [config.hidden_size]);
        // Of a tied pair, either may be stored, or both.
        let embedding = if tied && !checkpoint.has(EMBEDDING) && checkpoint.has(HEAD) { HEAD } else { EMBEDDING };
        let head = if tied && !checkpoint.has(HEAD) { EMBEDDING } else { HEAD };

        let stored = checkpoint.check(embedding, &table)?;
        checkpoint.check(NORM, &width)?;
        checkpoint.check(head, &table)?;
        for module in [EMBEDDING, NORM, HEAD].map(|name| name.trim_end_matches("weight")) {
            refuse_others(&checkpoint, module, |name| name == "weight", "this model")?;
        }
        for (index, &kind) in config.layer_types.iter().enumerate() {
            check_layer(&checkpoint, &layer_prefix(index), config, kind)?;
        }

        let shared = embedding == head || tied && checkpoint.get(embedding)?.equals(&checkpoint.get(head)?)?;
        let dtype = dtype.unwrap_or(if stored == DType::F64 { DType::F32 } else { stored });
        let read = |name: &str, shape: &[usize]| {
            let dtype = if shape.len() == 2 { dtype } else { DType::F32 };
            let mut tensor = Tensor::empty(stream, TensorSpec::new(dtype, shape)?)?;
            checkpoint.get(name)?.read(stream, tensor.view_mut()).map(|()| tensor)
        };
        let layers = config.layer_types.iter().enumerate().map(|(index, &kind)| {
            let named = |(name, shape): (_, Vec<_>)| Ok((name, read(&(layer_prefix(index) + name), &shape)?));
            layer_shapes(config, kind).into_iter().map(named).collect::<Result<_>>().map(LayerWeights)
        });
        Ok(Self {
            embedding: read(embedding, &table)?,
            layers: layers.collect::<Result<_>>()?,
            norm: read(NORM, &width)?,
            head: (!shared).then(|| read(head, &table)).transpose()?,
        })
    }

    pub(super) fn bytes(&self) -> usize {
        let layers = self.layers.iter().flat_map(|layer| layer.0.values());
        layers.chain([&self.embedding, &self.norm]).chain(&self.head).map(|tensor| tensor.spec().bytes()).sum()
    }
}

fn check_layer(checkpoint: &Checkpoint, prefix: &str, config: &Qwen35Config, kind: LayerType) -> Result<()> {
    let shapes = layer_shapes(config, kind);
    for (name, shape) in &shapes {
        checkpoint.check(&format!("{prefix}{name}"), shape)?;
    }
    let known = |name: &str| shapes.iter().any(|(listed, _)| name == *listed);
    refuse_others(checkpoint, prefix, known, &format!("a {} layer", kind.name()))
}

/// A tensor that a module would ignore, such as a bias, a scale or an adapter's, means that this is some other model.
fn refuse_others(checkpoint: &Checkpoint, module: &str, known: impl Fn(&str) -> bool, place: &str) -> Result<()> {
    match checkpoint.names_under(module).find(|name| !known(&name[module.len()..])) {
        Some(name) => Err(checkpoint.get(name)?.broken(format_args!("has no place in {place}"))),
        None => Ok(()),
    }
}

fn layer_shapes(config: &Qwen35Config, kind: LayerType) -> Vec<(&'static str, Vec<usize>)> {
    let (full, linear) = (&config.full_attention, &config.linear_attention);
    let (hidden, wide) = (config.hidden_size, full.intermediate_size);
    let (queries, keys) = (full.heads * full.head_dim, full.key_value_heads * full.head_dim);
    let values = linear.value_heads * linear.value_head_dim;
    let channels = 2 * linear.key_heads * linear.key_head_dim + values;
    let mut shapes = match kind {
        LayerType::FullAttention => vec![
            ("self_attn.q_proj.weight", vec![2 * queries, hidden]),
            ("self_attn.k_proj.weight", vec![keys, hidden]),
            ("self_attn.v_proj.weight", vec![keys, hidden]),
            ("self_attn.o_proj.weight", vec![hidden, queries]),
            ("self_attn.q_norm.weight", vec![full.head_dim]),
            ("self_attn.k_norm.weight", vec![full.head_dim]),
        ],
        LayerType::LinearAttention => vec![
            ("linear_attn.in_proj_qkv.weight", vec![channels, hidden]),
            ("linear_attn.in_proj_z.weight", vec![values, hidden]),
            ("linear_attn.in_proj_a.weight", vec![linear.value_heads, hidden]),
            ("linear_attn.in_proj_b.weight", vec![linear.value_heads, hidden]),
            ("linear_attn.conv1d.weight", vec![channels, 1, linear.conv_width]),
            ("linear_attn.A_log", vec![linear.value_heads]),
            ("linear_attn.dt_bias", vec![linear.value_heads]),
            ("linear_attn.norm.weight", vec![linear.value_head_dim]),
            ("linear_attn.out_proj.weight", vec![hidden, values]),
        ],
    };
    shapes.extend([
        ("input_layernorm.weight", vec![hidden]),
        ("post_attention_layernorm.weight", vec![hidden]),
        ("mlp.gate_proj.weight", vec![wide, hidden]),
        ("mlp.up_proj.weight", vec![wide, hidden]),
        ("mlp.down_proj.weight", vec![hidden, wide]),
    ]);
    shapes
}

/// The tensors that [`layer_shapes`] lists for one type of layer.
pub(super) struct LayerWeights(BTreeMap<&'static str, Tensor>);

impl LayerWeights {
    fn view(&self, name: &str) -> View<'_> {
        self.0[name].view()
    }

    pub(super) fn full_attention(&self) -> FullAttentionWeights<'_> {
        FullAttentionWeights {
            input_layernorm: self.view("input_layernorm.weight"),
            q_proj: self.view("self_attn.q_proj.weight"),
            k_proj: self.view("self_attn.k_proj.weight"),
            v_proj: self.view("self_attn.v_proj.weight"),
            o_proj: self.view("self_attn.o_proj.weight"),
            q_norm: self.view("self_attn.q_norm.weight"),
            k_norm: self.view("self_attn.k_norm.weight"),
            mlp: self.mlp(),
        }
    }

    pub(super) fn linear_attention(&self) -> LinearAttentionWeights<'_> {
        LinearAttentionWeights {
            input_layernorm: self.view("input_layernorm.weight"),
            in_proj_qkv: self.view("linear_attn.in_proj_qkv.weight"),
            in_proj_z: self.view("linear_attn.in_proj_z.weight"),
            in_proj_a: self.view("linear_attn.in_proj_a.weight"),
            in_proj_b: self.view("linear_attn.in_proj_b.weight"),
            conv1d: self.view("linear_attn.conv1d.weight"),
            a_log: self.view("linear_attn.A_log"),
            dt_bias: self.view("linear_attn.dt_bias"),
            norm: self.view("linear_attn.norm.weight"),
            out_proj: self.view("linear_attn.out_proj.weight"),
            mlp: self.mlp(),
        }
    }

    fn mlp(&self) -> MlpWeights<'_> {
        MlpWeights {
            post_attention_layernorm: self.view("post_attention_layernorm.weight"),
            gate_proj: self.view("mlp.gate_proj.weight"),
            up_proj: self.view("mlp.up_proj.weight"),
            down_proj: self.view("mlp.down_proj.weight"),
        }
    }
}
