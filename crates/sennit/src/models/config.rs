//! What `config.json` says of a Qwen3.5 text decoder.

use std::path::Path;

use serde_json::Value;

use super::files::{self, Object, broken};
use crate::Result;
use crate::layers::{FullAttentionConfig, LinearAttentionConfig};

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
    /// The sizes of the linear-attention layers.
    pub linear_attention: LinearAttentionConfig,
    /// Whether the embedding serves as the head in a checkpoint that has none.
    pub tie_word_embeddings: bool,
    /// The tokens that end a text: those of `generation_config.json`, or else those of `config.json`.
    pub eos_token_ids: Vec<u32>,
}

impl Qwen35Config {
    /// Reads a folder's `config.json`, and its `generation_config.json` if it has one.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if !folder.is_dir() {
            return Err(broken(folder, "expected a folder that holds config.json and the weights"));
        }
        let path = folder.join("config.json");
        let mut config = Self::parse(&Object::new(&path, &files::read_json(&path)?))?;
        let path = folder.join("generation_config.json");
        if path.exists()
            && let Some(ids) = end_tokens(&Object::new(&path, &files::read_json(&path)?))?
        {
            config.eos_token_ids = ids;
        }
        Ok(config)
    }

    fn parse(top: &Object<'_>) -> Result<Self> {
        let text = top.object("text_config")?.unwrap_or_else(|| top.clone());
        refuse_other_models(top, &text)?;
        let hidden_size = text.size("hidden_size", None, MAX_HIDDEN)?;
        let intermediate_size = text.size("intermediate_size", None, MAX_INTERMEDIATE)?;
        let eps = text.number("rms_norm_eps", 0.0..=1.0)?.unwrap_or(1e-6) as f32;
        let head_dim = head_size(&text, "head_dim", 256)?;
        let (rotary_dim, rope_theta) = rope(&text, head_dim)?;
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
                rotary_dim,
                rope_theta,
                eps,
            },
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
            eos_token_ids: end_tokens(top)?.or(end_tokens(&text)?).unwrap_or_default(),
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

fn refuse_other_models(top: &Object<'_>, text: &Object<'_>) -> Result<()> {
    match top.text("model_type")? {
        Some("qwen3_5" | "qwen3_5_text") => {}
        _ => return Err(top.unsupported("model_type", "qwen3_5 and qwen3_5_text")),
    }
    if let Some(object) = [top, text].into_iter().find(|object| object.get("quantization_config").is_some()) {
        return Err(object.unsupported("quantization_config", "models that are not quantized"));
    }
    if text.text("hidden_act")?.is_some_and(|name| name != "silu") {
        return Err(text.unsupported("hidden_act", "silu"));
    }
    if text.flag("attention_bias")? {
        return Err(text.unsupported("attention_bias", "layers with no bias"));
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

/// The features of a head that rotate, and θ.
fn rope(text: &Object<'_>, head_dim: usize) -> Result<(usize, f32)> {
    let older = text.object("rope_scaling")?.filter(|object| !object.entries.is_empty());
    let inner = older.or(text.object("rope_parameters")?);
    if let Some(inner) = &inner {
        let key = if inner.get("rope_type").is_some() { "rope_type" } else { "type" };
        if inner.text(key)?.is_some_and(|name| name != "default") {
            return Err(inner.unsupported(key, "default"));
        }
    }
    let holder = |key| inner.as_ref().filter(|inner| inner.get(key).is_some()).unwrap_or(text);
    let theta = holder("rope_theta").number("rope_theta", 1.0..=1e30)?.unwrap_or(1e4);
    let key = "partial_rotary_factor";
    let rotary_dim = (head_dim as f64 * holder(key).number(key, 0.0..=1.0)?.unwrap_or(0.25)) as usize;
    if !rotary_dim.is_multiple_of(2) {
        return Err(holder(key).unsupported(key, format_args!("factors that rotate an even part of {head_dim}")));
    }
    Ok((rotary_dim, theta as f32))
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

fn end_tokens(object: &Object<'_>) -> Result<Option<Vec<u32>>> {
    object.read("eos_token_id", "a token id, or a list of them", |value| {
        let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        ids.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
    })
}
