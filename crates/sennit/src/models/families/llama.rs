//! Llama, and Qwen3, which adds norms to its queries and keys.

use serde_json::Value;

use super::Parts;
use super::blocks::{AttentionKind, gated_mlp, paired_layers};
use super::keys::{FULL, MAX_HEADS, MAX_INTERMEDIATE};
use crate::Result;
use crate::decoder::Mixer;
use crate::models::files::Object;
use crate::models::module::Module;
use crate::models::rope::Positions;

const WHOLE_TEXT: &str = "attention over the whole text";

pub(super) fn llama(text: &Object<'_>, model: &Module<'_>) -> Result<Parts> {
    // The layers ignore these, but transformers' cache forgets what lies further back.
    for key in ["sliding_window", "attention_chunk_size"] {
        text.allow(key, &[Value::Null], WHOLE_TEXT)?;
    }
    let head_dim = model.hidden / text.size("num_attention_heads", None, MAX_HEADS)?;
    parts(text, model, AttentionKind::read(text, head_dim, None)?, 2048.0, text.flag("mlp_bias")?)
}

pub(super) fn qwen3(text: &Object<'_>, model: &Module<'_>) -> Result<Parts> {
    let has_window = text.flag("use_sliding_window")? && text.entries.get("sliding_window") != Some(&Value::Null);
    let first_with_it = text.count("max_window_layers", 28)?;
    if text.get("layer_types").is_none() && has_window && first_with_it < text.layer_count()? as u64 {
        return Err(text.unsupported("use_sliding_window", WHOLE_TEXT));
    }
    let norms = Some(text.norms("rms_norm_eps", 1e-6)?);
    parts(text, model, AttentionKind { norms, ..AttentionKind::read(text, 128, Some(32))? }, 32768.0, false)
}

fn parts(text: &Object<'_>, model: &Module<'_>, kind: AttentionKind, positions: f64, mlp_bias: bool) -> Result<Parts> {
    text.only_silu("hidden_act")?;
    if text.each_layer("layer_types", [FULL, "sliding_attention"])?.is_some_and(|all| all.iter().any(|&it| it != FULL))
    {
        return Err(text.unsupported("layer_types", WHOLE_TEXT));
    }
    let rotary = Positions::of_whole_heads(text, kind.head_dim, positions)?.rotary(model)?;
    let attention = AttentionKind { bias: text.flag("attention_bias")?, rotary, ..kind };
    let width = text.size("intermediate_size", None, MAX_INTERMEDIATE)?;
    paired_layers(model, text.layer_count()?, text.norms("rms_norm_eps", 1e-6)?, |_, layer| {
        Ok([attention.on(&layer.child("self_attn"))?, Mixer::Mlp(gated_mlp(&layer.child("mlp"), width, mlp_bias)?)])
    })
}
