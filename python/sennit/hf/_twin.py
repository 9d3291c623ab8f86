"""A tiny model with the architecture of a large one, and random weights."""

import copy
import re
from typing import Any

import torch

VOCABULARY = 64

_HIDDEN, _HEADS, _SMALL = 64, 2, 16

# Sizes that no other depends on, and the most that each may be.
_CAPS = {
    r"(.*_)?(intermediate_size(_mlp)?|ffn_(hidden_size|dim)|ff_dim|n_inner|latent_size)": 32,
    r"(.*_)?(lora_rank|lowrank|adapter_rank|ple_embed_dim|hidden_size_per_layer_input)": _SMALL,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|num_expert_group|topk_group": 1,
    r"(mamba_)?(n_?groups)|linear_num_(key_)?heads|index(er)?_n_heads|heads_per_ngram": 2,
    r"linear_num_value_heads": 4,
    r"linear_(key_|value_)?head_dim|mamba_d_state|(ssm_)?state_size": _SMALL,
    r"(mamba_)?chunk_size|sliding_window": 8,
    r"ngram_vocab_size_base|vocab_size(_per_layer_input)?": VOCABULARY,
    r".*_token_(id|index)": 2,
    r"num_kv_shared_layers": 0,
}
# Each family's names for Mamba-2's count of heads and for their size.
_MAMBA = (
    ("mamba_n_heads", "mamba_d_head"),
    ("mamba_num_heads", "mamba_head_dim"),
    ("n_mamba_heads", "mamba_headdim"),
    ("num_heads", "head_dim"),
)


def build_twin(kind: Any, config: Any) -> Any:
    """An fp32 model of this class on the CPU. It draws from torch's random state."""
    with torch.device("cpu"):
        model = kind(_shrink(config)).float().eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-3, 0)  # a long memory, so that a leak across a boundary shows
        weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def _shrink(original: Any) -> Any:
    config = copy.deepcopy(original)
    config._attn_implementation = config._experts_implementation = "eager"
    values = vars(config)
    _drop_layers(config)
    for name, value in list(values.items()):
        for pattern, cap in _CAPS.items():
            if re.fullmatch(pattern, name) and type(value) in (int, list):
                small = min(value, cap) if type(value) is int else [min(x, cap) for x in value]
                setattr(config, name, small)

    hidden = _HIDDEN
    if hasattr(config, "num_attention_heads"):
        # The rotary sections depend on the size of a head, so that stays.
        heads, key_heads = config.num_attention_heads, values.get("num_key_value_heads")
        if (values.get("head_dim") or 0) * heads in (0, config.hidden_size):
            hidden = config.hidden_size // heads * _HEADS
        config.num_attention_heads = _HEADS
        if key_heads is not None:
            config.num_key_value_heads = _HEADS if key_heads == heads else 1
    for name in "attention_hidden_size", "word_embed_proj_dim":
        if values.get(name):
            setattr(config, name, values[name] * hidden // config.hidden_size)
    config.hidden_size = hidden

    expand = values.get("mamba_expand", values.get("expand"))
    for count, size in _MAMBA:
        if expand and count in values:
            setattr(config, count, int(expand * hidden) // _SMALL)
            setattr(config, size, _SMALL)
            if values.get("mamba_d_ssm"):
                config.mamba_d_ssm = int(expand * hidden)
            break
    return config


def _drop_layers(config: Any) -> None:
    """Keeps the fewest first layers among which every kind occurs."""
    count, values = config.num_hidden_layers, vars(config)
    each_layer = [name for name, x in values.items() if isinstance(x, list) and len(x) == count]
    lists = [values[name] for name in each_layer] + [getattr(config, "layer_types", None) or []]
    kinds = [x for x in lists if x and isinstance(x[0], str)]
    kept = max([min(count, 2), *(x.index(kind) + 1 for x in kinds for kind in x)])
    kept = max([kept, *(values.get("ple_layer_ids") or [])[:1]])
    for name in each_layer:
        setattr(config, name, values[name][:kept])
    if config.num_hidden_layers != kept:
        config.num_hidden_layers = kept
