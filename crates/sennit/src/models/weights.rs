//! The tensors of a Qwen3.5 checkpoint: their keys and shapes, and their copies on a device.

use std::collections::BTreeMap;
use std::path::Path;

use super::checkpoint::Checkpoint;
use super::{LayerType, Qwen35Config};
use crate::layers::{FullAttentionWeights, LinearAttentionWeights, MlpWeights};
use crate::{DType, Result, Stream, Tensor, TensorSpec, View};

const HEAD: &str = "lm_head.weight";
const MULTIMODAL_PREFIX: &str = "model.language_model.";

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
        let checkpoint = Checkpoint::open(folder, |key| !key.starts_with("model.visual.") && !key.starts_with("mtp."))?;
        let prefix = checkpoint.keys_under(MULTIMODAL_PREFIX).next().map_or("model.", |_| MULTIMODAL_PREFIX);
        let [embedding, norm] = ["embed_tokens.weight", "norm.weight"].map(|name| format!("{prefix}{name}"));
        let layer_prefix = |index: usize| format!("{prefix}layers.{index}.");
        let (table, width) = ([config.vocab_size, config.hidden_size], [config.hidden_size]);
        let has_head = checkpoint.has(HEAD) || !config.tie_word_embeddings;

        let stored = checkpoint.check(&embedding, &table)?;
        checkpoint.check(&norm, &width)?;
        has_head.then(|| checkpoint.check(HEAD, &table)).transpose()?;
        for (index, &kind) in config.layer_types.iter().enumerate() {
            check_layer(&checkpoint, &layer_prefix(index), config, kind)?;
        }

        let dtype = dtype.unwrap_or(if stored == DType::F64 { DType::F32 } else { stored });
        let read = |key: &str, shape: &[usize]| {
            let dtype = if shape.len() == 2 { dtype } else { DType::F32 };
            let mut tensor = Tensor::empty(stream, TensorSpec::new(dtype, shape)?)?;
            checkpoint.read(key, stream, tensor.view_mut()).map(|()| tensor)
        };
        let layers = config.layer_types.iter().enumerate().map(|(index, &kind)| {
            let named = |(name, shape): (_, Vec<_>)| Ok((name, read(&(layer_prefix(index) + name), &shape)?));
            layer_shapes(config, kind).into_iter().map(named).collect::<Result<_>>().map(LayerWeights)
        });
        Ok(Self {
            embedding: read(&embedding, &table)?,
            layers: layers.collect::<Result<_>>()?,
            norm: read(&norm, &width)?,
            head: has_head.then(|| read(HEAD, &table)).transpose()?,
        })
    }

    pub(super) fn bytes(&self) -> usize {
        let layers = self.layers.iter().flat_map(|layer| layer.0.values());
        layers.chain([&self.embedding, &self.norm]).chain(&self.head).map(|tensor| tensor.spec().bytes()).sum()
    }
}

/// A tensor that the layer would ignore, such as a bias or a scale, means that this is some other model.
fn check_layer(checkpoint: &Checkpoint, prefix: &str, config: &Qwen35Config, kind: LayerType) -> Result<()> {
    let shapes = layer_shapes(config, kind);
    for (name, shape) in &shapes {
        checkpoint.check(&format!("{prefix}{name}"), shape)?;
    }
    match checkpoint.keys_under(prefix).find(|key| shapes.iter().all(|(name, _)| key[prefix.len()..] != **name)) {
        Some(key) => Err(checkpoint.home(key)?.broken(key, format_args!("has no place in a {} layer", kind.name()))),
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
