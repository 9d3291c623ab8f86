"""A model of a fused family as the decoder's list of blocks. It is made anew in each call."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .._fused import rotates_otherwise
from .._fused._experts import own_weights
from .._fused._mlp import activation_of
from ._parts import Part, Reader, UnfusableError, expect, name_of


def describe(read: Reader, wrappers: list[Any]) -> Part:
    backbone = read.backbone
    for each in *wrappers, backbone:
        read.kind(each)
    embedding = backbone.get_input_embeddings()
    if type(embedding) is not nn.Embedding or embedding.max_norm is not None:
        raise UnfusableError(f"the embedding is a {name_of(embedding)} or has max_norm")
    expect("is_causal", getattr(backbone.config, "is_causal", True), True)
    layers = list(backbone.layers)[: backbone.config.num_hidden_layers]
    return {
        "embedding": read.matrix(embedding.weight),
        "blocks": [block for layer in layers for block in _blocks(read, layer)],
        "norm": read.norm(backbone._modules.get("norm_f") or backbone.norm),
        "head": read.linear(wrappers[0].lm_head),
    }


def _blocks(read: Reader, layer: Any) -> Iterator[Part]:
    parts = layer._modules
    if read.kind(layer) == "Block":
        pairs = [(parts["norm"], parts["mixer"])]
    else:
        pairs = [(parts["input_layernorm"], parts.get("linear_attn") or parts["self_attn"])]
        pairs += [(parts["post_attention_layernorm"], parts["mlp"])]
    for norm, mixer in pairs:
        if (describe := _MIXERS.get(read.kind(mixer))) is None:
            raise UnfusableError(f"the decoder has no {type(mixer).__name__}")
        yield {"norm": read.norm(norm), "mixer": describe(read, mixer)}


def _attention(read: Reader, layer: Any) -> Part:
    expect("the sliding window", vars(layer).get("sliding_window"), None)
    expect("is_causal", layer.is_causal, True)
    if "kv_b_proj" in layer._modules:
        return _latent_attention(read, layer)
    read.keeps(layer, "keys", "values")
    if rotates_otherwise(layer):
        raise UnfusableError("the rotary function is not transformers' own")
    if (rotary := read.backbone._modules.get("rotary_emb")) is not None:
        read.kind(rotary)
        rotary = {"inv_freq": rotary.inv_freq.float(), "scale": rotary.attention_scaling}
    norms = {name: layer._modules.get(name) for name in ("q_norm", "k_norm")}
    return {
        "kind": "attention",
        **read.linears(layer, q="q_proj", k="k_proj", v="v_proj", o="o_proj"),
        **{name: norm and read.norm(norm) for name, norm in norms.items()},
        "head_dim": layer.head_dim,
        "gated": read.prefix in ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next"),
        "rotary": rotary,
        "scale": layer.scaling,
    }


def _latent_attention(read: Reader, layer: Any) -> Part:
    narrow = layer.q_lora_rank is not None
    read.keeps(layer, "keys", "values", *["expanded"] * read.is_invariant)
    return {
        "kind": "latent_attention",
        "q_down": (read.linear(layer.q_a_proj), read.norm(layer.q_a_layernorm)) if narrow else None,
        "q": read.linear(layer.q_b_proj if narrow else layer.q_proj),
        **read.linears(layer, kv_down="kv_a_proj_with_mqa", kv_up="kv_b_proj", o="o_proj"),
        "kv_norm": read.norm(layer.kv_a_layernorm),
        "heads": layer.num_heads,
        "scale": layer.scaling,
    }


def _decay(module: Any) -> Part:
    parameters = module._parameters
    return {"a_log": parameters["A_log"], "dt_bias": parameters["dt_bias"]}


def _gated_delta(read: Reader, mixer: Any) -> Part:
    names = ("qkvz", "ba") if "in_proj_qkvz" in mixer._modules else ("qkv", "z", "a", "b")
    read.keeps(mixer, "state", "conv")
    return {
        "kind": "gated_delta",
        "projections": read.linears(mixer, **{name: f"in_proj_{name}" for name in names}),
        "conv": read.convolution(mixer),
        **_decay(mixer),
        "norm": read.gated_norm(mixer._modules["norm"]),
        **read.linears(mixer, out="out_proj"),
        "key_heads": mixer.key_dim // mixer.head_k_dim,
        "key_dim": mixer.head_k_dim,
    }


def _kda(read: Reader, mixer: Any) -> Part:
    read.kind(forget := mixer.forget_gate)
    read.keeps(mixer, "state", "conv")
    return {
        "kind": "kda",
        **read.linears(mixer, q="q_proj", k="k_proj", v="v_proj", beta="b_proj", out="o_proj"),
        "conv": read.convolution(mixer),
        "decay": read.chain(forget, "f_a_proj", "f_b_proj"),
        **_decay(forget),
        "gate": read.chain(mixer, "g_a_proj", "g_b_proj"),
        "norm": read.gated_norm(mixer.o_norm, ("sigmoid",)),
    }


def _mamba2(read: Reader, mixer: Any) -> Part:
    expect("a norm's group", mixer.norm.group_size, mixer.intermediate_size // mixer.n_groups)
    read.keeps(mixer, "state", "conv")
    return {
        "kind": "mamba2",
        **read.linears(mixer, in_proj="in_proj", out="out_proj"),
        "conv": read.convolution(mixer),
        **_decay(mixer),
        "d": mixer.D,
        "norm": read.gated_norm(mixer.norm),
        "groups": mixer.n_groups,
        # transformers' decode step has no limits.
        "dt_limit": tuple(mixer.time_step_limit) if read.is_invariant else (0.0, math.inf),
    }


def _mlp(read: Reader, mlp: Any) -> Part:
    expect("an MLP", read.kind(mlp), "MLP")
    gate, activation = mlp._modules.get("gate_proj"), activation_of(mlp._modules.get("act_fn"))
    expect("an MLP's activation", activation, "silu" if gate else "relu2")
    linears = read.linears(mlp, up="up_proj", down="down_proj")
    return {"kind": "mlp", "gate": gate and read.linear(gate), **linears}


def _experts(read: Reader, block: Any) -> Part:
    parts = block._modules
    read.kind(experts := parts["experts"])
    if (found := own_weights(experts)) is None:
        raise UnfusableError("the experts have another layout or activation")
    up, down, activation = found
    expect("the experts' activation", activation, "silu" if experts.has_gate else "relu2")
    gate = parts.get("shared_expert_gate")
    latent = [parts.get("fc1_latent_proj"), parts.get("fc2_latent_proj")]
    is_latent = any(each is not None and type(each) is not nn.Identity for each in latent)
    return {
        "kind": "experts",
        "router": _router(read, parts["gate"]),
        "up": read.matrix(up),
        "down": read.matrix(down),
        "shared": _mlp(read, parts.get("shared_expert") or parts["shared_experts"]),
        "shared_gate": gate and read.linear(gate),
        "latent": [read.linear(each) for each in latent] if is_latent else None,
    }


def _router(read: Reader, router: Any) -> Part:
    read.kind(router)
    sigmoid = "num_group" in vars(router)
    return {
        "weight": router.weight if sigmoid else read.matrix(router.weight),
        "bias": router.e_score_correction_bias if sigmoid else None,
        "top_k": router.top_k,
        "sigmoid": sigmoid,
        "groups": router.num_group if sigmoid else 1,
        "top_groups": router.topk_group if sigmoid else 1,
        "normalize": bool(vars(router).get("norm_topk_prob", True)),
        "scale": router.routed_scaling_factor if sigmoid else 1.0,
    }


# By the class's name without the family's.
_MIXERS: dict[str, Callable[[Reader, Any], Part]] = {
    "Attention": _attention,
    "DeltaAttention": _kda,
    "GatedDeltaNet": _gated_delta,
    "Mamba2Mixer": _mamba2,
    "MLP": _mlp,
    "MoE": _experts,
    "SparseMoeBlock": _experts,
}
