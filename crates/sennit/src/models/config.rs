//! What `config.json` says of a Qwen3.5 text decoder.

use std::path::Path;

use serde_json::{Value, json};

use super::files::{self, Object, broken};
use super::{end_tokens, rope};
use crate::layers::{FullAttentionConfig, LinearAttentionConfig, Yarn};
use crate::{Error, Result};

const MAX_LAYERS: usize = 1 << 10;
const MAX_VOCABULARY: usize = 1 << 24;
const MAX_HIDDEN: usize = 1 << 16;
const MAX_INTERMEDIATE: usize = 1 << 18;
const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_SIZE: usize = 256;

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
    /// What lengthens their context, if anything does. [`Qwen35::layer`](super::Qwen35::layer) applies it.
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
        let folder = folder.as_ref();
        if !folder.is_dir() {
            return Err(broken(folder, "expected a folder that holds config.json and the weights"));
        }
        let path = folder.join("adapter_config.json");
        if files::is_present(&path) {
            let advice =
                "sennit runs no adapter: merge it with PEFT's merge_and_unload(), and save that to a new folder";
            return Err(Error::NotImplemented(broken(&path, advice).to_string()));
        }
        let path = folder.join("config.json");
        let mut config = Self::parse(&Object::new(&path, &files::read_json(&path)?))?;
        config.eos_token_ids = end_tokens::load(folder, config.eos_token_ids)?;
        Ok(config)
    }

    fn parse(top: &Object<'_>) -> Result<Self> {
        let text = top.object("text_config")?.unwrap_or_else(|| top.clone());
        refuse_other_models(top, &text)?;
        let hidden_size = text.size("hidden_size", None, MAX_HIDDEN)?;
        let intermediate_size = text.size("intermediate_size", None, MAX_INTERMEDIATE)?;
        let eps = text.number("rms_norm_eps", 0.0..=1.0)?.unwrap_or(1e-6) as f32;
        let head_dim = head_size(&text, "head_dim", 256)?;
        let rope = rope::parse(&text, head_dim)?;
        let (key_value_heads, heads) =
            head_counts(&text, ("num_key_value_heads", None), ("num_attention_heads", None))?;
        let (key_heads, value_heads) =
            head_counts(&text, ("linear_num_key_heads", Some(16)), ("linear_num_value_heads", Some(32)))?;
        Ok(Self {
            vocab_size: text.size("vocab_size", None, MAX_VOCABULARY)?,
            hidden_size,
            rms_norm_eps: eps,
            layer_types: layer_types(&text)?,
            full_attention: FullAttentionConfig {
                hidden_size,
                intermediate_size,
                heads,
                key_value_heads,
                head_dim,
                rotary_dim: rope.width,
                rope_theta: rope.theta,
                eps,
            },
            yarn: rope.yarn,
            linear_attention: LinearAttentionConfig {
                hidden_size,
                intermediate_size,
                key_heads,
                value_heads,
                key_head_dim: head_size(&text, "linear_key_head_dim", 128)?,
                value_head_dim: head_size(&text, "linear_value_head_dim", 128)?,
                conv_width: conv_width(&text)?,
                eps,
            },
            tie_word_embeddings: top.flag("tie_word_embeddings")? || text.flag("tie_word_embeddings")?,
            eos_token_ids: end_tokens::listed(top)?.or(end_tokens::listed(&text)?).unwrap_or_default(),
        })
    }

    /// `None` if no layer is of this type.
    pub(super) fn full(&self) -> Option<&FullAttentionConfig> {
        self.layer_types.contains(&LayerType::FullAttention).then_some(&self.full_attention)
    }

    pub(super) fn linear(&self) -> Option<&LinearAttentionConfig> {
        self.layer_types.contains(&LayerType::LinearAttention).then_some(&self.linear_attention)
    }
}

/// Every key that changes what transformers computes is parsed above, or is here with the values that we run.
fn refuse_other_models(top: &Object<'_>, text: &Object<'_>) -> Result<()> {
    if !matches!(top.text("model_type")?, Some("qwen3_5" | "qwen3_5_text")) {
        return Err(top.unsupported("model_type", "qwen3_5 and qwen3_5_text"));
    }
    let allowed: [(&str, &[Value], &str); 9] = [
        ("hidden_act", &[json!("silu"), json!("swish")], "silu"),
        ("attention_bias", &[json!(false), Value::Null], "layers with no bias"),
        ("is_causal", &[json!(true)], "causal attention"),
        ("is_encoder_decoder", &[json!(false), Value::Null], "decoders"),
        ("quantization_config", &[Value::Null], "models that are not quantized"),
        ("per_layer_config", &[json!({}), Value::Null], "layers that share one config"),
        ("kv_sharing_modes", &[Value::Null], "layers that each have a cache"),
        ("configuration_files", &[Value::Null], "the model that config.json itself describes"),
        ("transformers_weights", &[json!("model.safetensors"), Value::Null], "weights under their usual names"),
    ];
    for (key, values, supported) in allowed {
        let differs = |object: &&Object<'_>| object.entries.get(key).is_some_and(|value| !values.contains(value));
        if let Some(object) = [top, text].into_iter().find(differs) {
            return Err(object.unsupported(key, supported));
        }
    }
    Ok(())
}

fn head_size(text: &Object<'_>, key: &str, default: usize) -> Result<usize> {
    match text.size(key, Some(default), MAX_HIDDEN)? {
        size if size <= MAX_HEAD_SIZE && size.is_multiple_of(8) => Ok(size),
        _ => Err(text.unsupported(key, format_args!("multiples of 8 up to {MAX_HEAD_SIZE}"))),
    }
}

fn conv_width(text: &Object<'_>) -> Result<usize> {
    match text.size("linear_conv_kernel_dim", Some(4), MAX_HIDDEN)? {
        width @ 2..=4 => Ok(width),
        _ => Err(text.unsupported("linear_conv_kernel_dim", "widths from 2 to 4")),
    }
}

/// The count of shared heads, and of those that share them. Each is given by its key and its default.
fn head_counts(text: &Object<'_>, few: (&str, Option<usize>), many: (&str, Option<usize>)) -> Result<(usize, usize)> {
    let (shared, sharing) = (text.size(few.0, few.1, MAX_HEADS)?, text.size(many.0, many.1, MAX_HEADS)?);
    if !sharing.is_multiple_of(shared) {
        return Err(text.invalid(many.0, format_args!("a multiple of {}, which is {shared}", few.0)));
    }
    Ok((shared, sharing))
}

fn layer_types(text: &Object<'_>) -> Result<Vec<LayerType>> {
    use LayerType::{FullAttention, LinearAttention};
    let count = text.size("num_hidden_layers", None, MAX_LAYERS)?;
    let named = |name: &Value| [FullAttention, LinearAttention].into_iter().find(|kind| name == kind.name());
    let expected = format!("num_hidden_layers ({count}) names, each \"full_attention\" or \"linear_attention\"");
    let listed = |list: &Value| list.as_array().filter(|list| list.len() == count)?.iter().map(named).collect();
    if let Some(types) = text.read("layer_types", expected, listed)? {
        return Ok(types);
    }
    let interval = text.size("full_attention_interval", Some(4), MAX_VOCABULARY)?;
    Ok((1..=count).map(|place| if place.is_multiple_of(interval) { FullAttention } else { LinearAttention }).collect())
}
