//! Kimi Linear: KDA or latent attention without positions, and then an MLP or experts.

use super::Parts;
use super::blocks::{SigmoidKeys, experts, gated_mlp, paired_layers, sigmoid_router};
use super::keys::{FULL, LINEAR, MAX_EXPERTS, MAX_HEADS, MAX_INTERMEDIATE, MAX_WIDTH};
use crate::Result;
use crate::decoder::{Experts, Kda, LatentAttention, Mixer};
use crate::models::files::Object;
use crate::models::module::{Module, NormKind};

/// Those inside latent attention ignore `rms_norm_eps`.
const LATENT_NORMS: NormKind = NormKind { eps: 1e-6, zero_centered: false };
/// Where the published configs keep the keys of KDA.
const PUBLISHED: &str = "linear_attn_config";

pub(super) fn parts(text: &Object<'_>, model: &Module<'_>) -> Result<Parts> {
    text.only_silu("hidden_act")?;
    let (types, norms) = (layer_types(text)?, text.norms("rms_norm_eps", 1e-5)?);
    let listed = text.each_layer("mlp_layer_types", ["dense", "sparse"])?;
    let first_sparse = text.count("first_k_dense_replace", 1)?;
    paired_layers(model, types.len(), norms, |index, layer| {
        let (mixer, mlp) = (layer.child("self_attn"), layer.child("mlp"));
        let mixer = if types[index] == FULL { attention(text, &mixer)? } else { kda(text, &mixer, norms)? };
        if listed.as_ref().map_or(index as u64 >= first_sparse, |types| types[index] == "sparse") {
            return Ok([mixer, moe(text, &mlp)?]);
        }
        Ok([mixer, Mixer::Mlp(gated_mlp(&mlp, text.size("intermediate_size", None, MAX_INTERMEDIATE)?, false)?)])
    })
}

fn layer_types(text: &Object<'_>) -> Result<Vec<&'static str>> {
    if let Some(types) = text.each_layer("layer_types", [FULL, LINEAR])? {
        return Ok(types);
    }
    let places = 1..=text.layer_count()? as u64;
    if let Some(inner) = text.object(PUBLISHED)?
        && let Some(full) = inner.numbers_of_layers("full_attn_layers")?
        && let Some(linear) = inner.numbers_of_layers("kda_layers")?
    {
        let mut all = [&full[..], &linear].concat();
        all.sort_unstable();
        if !all.into_iter().eq(places.clone()) {
            let expected = format_args!("every layer from 1 to {} that is not in full_attn_layers", places.end());
            return Err(inner.invalid("kda_layers", expected));
        }
        return Ok(places.map(|place| if full.contains(&place) { FULL } else { LINEAR }).collect());
    }
    Ok(places.map(|place| if place > 1 && place % 4 == 1 { FULL } else { LINEAR }).collect())
}

fn kda(text: &Object<'_>, module: &Module<'_>, norms: NormKind) -> Result<Mixer<'static>> {
    let inner = text.object(PUBLISHED)?;
    let place =
        |published, key| inner.as_ref().filter(|it| it.has(published)).map_or((text, key), |it| (it, published));
    let (object, key) = place("num_heads", "linear_num_heads");
    let heads = object.size(key, Some(32), MAX_HEADS)?;
    let (object, key) = place("head_dim", "linear_head_dim");
    let size = object.head_size(key, 128)?;
    let (object, key) = place("short_conv_kernel_size", "linear_conv_kernel_dim");
    let (conv_width, hidden, inner) = (object.conv_width(key)?, module.hidden, heads * size);
    let linear = |name, rows, columns| module.linear(name, [rows, columns], false);
    let filters = &["q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"];
    Ok(Mixer::Kda(Kda {
        q: linear("q_proj", inner, hidden)?,
        k: linear("k_proj", inner, hidden)?,
        v: linear("v_proj", inner, hidden)?,
        conv: module.convolution([3 * inner, conv_width], false, Some(filters))?,
        decay: [linear("f_a_proj", size, hidden)?, linear("f_b_proj", inner, size)?],
        a_log: module.small("A_log", &[1, 1, heads, 1])?,
        dt_bias: module.small("dt_bias", &[inner])?,
        beta: linear("b_proj", heads, hidden)?,
        gate: [linear("g_a_proj", size, hidden)?, linear("g_b_proj", inner, size)?],
        norm: module.norm("o_norm", size, norms)?,
        out: linear("o_proj", hidden, inner)?,
    }))
}

fn attention(text: &Object<'_>, module: &Module<'_>) -> Result<Mixer<'static>> {
    let (hidden, bias) = (module.hidden, text.flag("attention_bias")?);
    let heads = text.size("num_attention_heads", None, MAX_HEADS)?;
    let rank = text.multiple_of_8("kv_lora_rank", 512, LatentAttention::MAX_RANK)?;
    let (own, shared) = (text.head_size("qk_nope_head_dim", 128)?, text.head_size("qk_rope_head_dim", 64)?);
    let (value, queries) = (text.head_size("v_head_dim", 128)?, heads * (own + shared));
    let (q_down, q) = match text.get("q_lora_rank") {
        None => (None, module.linear("q_proj", [queries, hidden], false)?),
        Some(_) => {
            let rank = text.size("q_lora_rank", None, MAX_WIDTH)?;
            let down = module.linear("q_a_proj", [rank, hidden], bias)?;
            let norm = module.norm("q_a_layernorm", rank, LATENT_NORMS)?;
            (Some((down, norm)), module.linear("q_b_proj", [queries, rank], false)?)
        }
    };
    Ok(Mixer::LatentAttention(LatentAttention {
        q_down,
        q,
        kv_down: module.linear("kv_a_proj_with_mqa", [rank + shared, hidden], bias)?,
        kv_norm: module.norm("kv_a_layernorm", rank, LATENT_NORMS)?,
        kv_up: module.linear("kv_b_proj", [heads * (own + value), rank], false)?,
        o: module.linear("o_proj", [hidden, heads * value], bias)?,
        heads,
        scale: None,
    }))
}

fn moe(text: &Object<'_>, module: &Module<'_>) -> Result<Mixer<'static>> {
    let keys = SigmoidKeys {
        experts: (text.either("num_experts", "num_local_experts"), 256),
        top_k: (text.either("num_experts_per_token", "num_experts_per_tok"), 8),
        groups: text.either("num_expert_group", "n_group"),
        normalize: text.either("moe_renormalize", "norm_topk_prob"),
        scale: 2.446,
    };
    let width = text.size("moe_intermediate_size", Some(1024), MAX_INTERMEDIATE)?;
    let shared = text.size(text.either("num_shared_experts", "n_shared_experts"), Some(1), MAX_EXPERTS)?;
    Ok(Mixer::Experts(Experts {
        shared: Some(gated_mlp(&module.child("shared_experts"), shared * width, false)?),
        ..experts(module, sigmoid_router(text, module, &keys)?, [module.hidden, width], true)?
    }))
}
