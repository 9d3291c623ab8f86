//! Nemotron-H. A layer is one block: Mamba-2, attention without positions, an MLP, or experts.

use serde_json::{Value, json};

use super::Parts;
use super::blocks::{AttentionKind, SigmoidKeys, experts, sigmoid_router, squared_mlp};
use super::keys::{FULL, LINEAR, MAX_INTERMEDIATE, MAX_LAYERS, MAX_WIDTH};
use crate::Result;
use crate::decoder::{Block, Experts, Mamba2, Mixer};
use crate::models::files::Object;
use crate::models::module::{Module, NormKind};

/// Each type of layer's character in a pattern, and its names in a list.
const TYPES: [(char, &[&str]); 4] =
    [('M', &[LINEAR, "mamba"]), ('*', &[FULL, "attention"]), ('-', &["mlp"]), ('E', &["moe"])];

pub(super) fn parts(text: &Object<'_>, model: &Module<'_>) -> Result<Parts> {
    text.only_silu("mamba_hidden_act")?;
    text.allow("mlp_hidden_act", &[json!("relu2")], "relu2")?;
    let (norms, bias) = (text.norms("layer_norm_epsilon", 1e-5)?, text.flag("mlp_bias")?);
    let layers = pattern(text)?.into_iter().enumerate().map(|(index, kind)| {
        let layer = model.layer(index);
        let module = layer.child("mixer");
        let mixer = match kind {
            'M' => mamba(text, &module, norms)?,
            '*' => AttentionKind::read(text, 128, Some(8))?.on(&module)?,
            '-' => Mixer::Mlp(squared_mlp(&module, text.size("intermediate_size", None, MAX_INTERMEDIATE)?, bias)?),
            _ => moe(text, &module, bias)?,
        };
        Ok(vec![Block { norm: layer.norm("norm", model.hidden, norms)?, mixer }])
    });
    Ok(Parts { layers: layers.collect::<Result<_>>()?, norm: model.norm("norm", model.hidden, norms)? })
}

/// As in transformers, `num_hidden_layers` has no say.
fn pattern(text: &Object<'_>) -> Result<Vec<char>> {
    let fits = |kinds: &Vec<char>| (1..=MAX_LAYERS).contains(&kinds.len());
    let named = |name: &Value| TYPES.iter().find(|(_, names)| names.iter().any(|it| name == it)).map(|it| it.0);
    let expected = format!("1 to {MAX_LAYERS} names, each {LINEAR:?}, {FULL:?}, \"mlp\" or \"moe\"");
    let listed = |list: &Value| list.as_array()?.iter().map(named).collect::<Option<_>>().filter(fits);
    if let Some(kinds) = text.read(text.either("layer_types", "layers_block_type"), expected, listed)? {
        return Ok(kinds);
    }
    let (key, expected) = ("hybrid_override_pattern", format!("1 to {MAX_LAYERS} of the characters M, *, - and E"));
    let known = |kind: char| TYPES.iter().any(|it| it.0 == kind).then_some(kind);
    let spelled = |pattern: &Value| pattern.as_str()?.chars().map(known).collect::<Option<_>>().filter(fits);
    text.read(key, &expected, spelled)?
        .ok_or_else(|| text.invalid(key, format_args!("{expected}, or layers_block_type")))
}

fn mamba(text: &Object<'_>, module: &Module<'_>, norms: NormKind) -> Result<Mixer<'static>> {
    let [groups, heads] =
        text.head_counts((text.either("mamba_n_groups", "n_groups"), Some(8)), ("mamba_num_heads", Some(128)))?;
    let (inner, bias) = (heads * text.head_size("mamba_head_dim", 64)?, text.flag("use_bias")?);
    let channels = inner + 2 * groups * text.head_size("ssm_state_size", 128)?;
    let conv_width = text.conv_width(text.either("mamba_d_conv", "conv_kernel"))?;
    let conv_bias = text.flag_or(text.either("mamba_conv_bias", "use_conv_bias"), true)?;
    Ok(Mixer::Mamba2(Mamba2 {
        in_proj: module.linear("in_proj", [inner + channels + heads, module.hidden], bias)?,
        conv: module.convolution([channels, conv_width], conv_bias, None)?,
        a_log: module.small("A_log", &[heads])?,
        dt_bias: module.small("dt_bias", &[heads])?,
        d: module.small("D", &[heads])?,
        norm: module.norm("norm", inner, norms)?,
        out: module.linear("out_proj", [module.hidden, inner], bias)?,
        groups,
        dt_limit: step_limit(text)?,
    }))
}

fn step_limit(text: &Object<'_>) -> Result<(f32, f32)> {
    // transformers 5 wraps an infinity in an object.
    let number = |value: &Value| match value.get("__float__").unwrap_or(value) {
        Value::String(word) if word == "Infinity" => Some(f32::INFINITY),
        value => value.as_f64().map(|number| number as f32),
    };
    let pair = |value: &Value| match value.as_array()?.as_slice() {
        [low, high] => {
            number(low).zip(number(high)).filter(|&(low, high)| low.is_finite() && (0.0..=high).contains(&low))
        }
        _ => None,
    };
    let limit = text.read(text.either("mamba_dt_limit", "time_step_limit"), "two rising numbers from 0 on", pair)?;
    Ok(limit.unwrap_or((0.0, f32::INFINITY)))
}

fn moe(text: &Object<'_>, module: &Module<'_>, bias: bool) -> Result<Mixer<'static>> {
    let keys = SigmoidKeys {
        experts: (text.either("num_local_experts", "n_routed_experts"), 8),
        top_k: ("num_experts_per_tok", 2),
        groups: "n_group",
        normalize: "norm_topk_prob",
        scale: 1.0,
    };
    let (hidden, width) = (module.hidden, |key| text.size(key, Some(7688), MAX_INTERMEDIATE));
    let io = text.size("moe_latent_size", Some(hidden), MAX_WIDTH)?;
    let latent = match text.get("moe_latent_size") {
        Some(_) => Some([
            module.linear("fc1_latent_proj", [io, hidden], bias)?,
            module.linear("fc2_latent_proj", [hidden, io], bias)?,
        ]),
        None => None,
    };
    let shared = squared_mlp(&module.child("shared_experts"), width("moe_shared_expert_intermediate_size")?, bias)?;
    let routed = experts(module, sigmoid_router(text, module, &keys)?, [io, width("moe_intermediate_size")?], false)?;
    Ok(Mixer::Experts(Experts { shared: Some(shared), latent, ..routed }))
}
