"""The attention layers: Llama's with or without norms and rotation, Qwen3.5's, and Kimi's."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import sennit

from ..._blocks.plain import call
from ..._blocks.project import finish, project
from ..._blocks.values import bind
from ..._core import mode
from .. import _cache
from .._attention import NAME, attention
from .._forward import is_foreign
from ._norm import options_of

_GATE = bind("sigmoidglu", x="gate", y="out")


def rotates_otherwise(layer: Any) -> bool:
    """Whether the function by which an attention layer rotates q and k has been replaced."""
    home = sys.modules[type(layer).__module__]
    return hasattr(layer, "is_causal") and is_foreign(getattr(home, "apply_rotary_pos_emb", None))


def _layer(run: Callable[[Any, Tensor, dict[str, Any]], Tensor]) -> Callable[..., Any]:
    """transformers passes everything but the hidden states by keyword."""

    @functools.wraps(run)
    def forward(
        layer: Any, earlier: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        changed = not torch.compiler.is_compiling() and rotates_otherwise(layer)
        if args or changed or layer.config._attn_implementation != NAME:
            mode.forbid("an attention layer runs transformers' own code")
            return earlier(hidden_states, *args, **kwargs)
        return run(layer, hidden_states, kwargs), None

    return forward


@_layer
def ungated(layer: Any, x: Tensor, keywords: dict[str, Any]) -> Tensor:
    q, k, v = _heads(layer, x)
    out = _attend(layer, *_rotate_and_cache(layer, q, k, v, keywords), keywords)
    return project(out.flatten(2), [layer.o_proj])[0]


@_layer
def gated(layer: Any, x: Tensor, keywords: dict[str, Any]) -> Tensor:
    """Each head of `q_proj` is a query and then its gate."""
    both, k, v = _heads(layer, x)
    q, gate = both.unflatten(2, (-1, 2)).unbind(3)
    out = _attend(layer, *_rotate_and_cache(layer, q, k, v, keywords), keywords)
    fused = finish(_GATE, {"gate": gate, "out": out}, layer.o_proj, merged=2)
    return call(layer.o_proj, sennit.sigmoidglu(gate, out).flatten(2)) if fused is None else fused


@_layer
def latent(layer: Any, x: Tensor, keywords: dict[str, Any]) -> Tensor:
    """Keys and values come from one narrow vector, which is what the cache holds."""
    first = layer.q_proj if layer.q_lora_rank is None else layer.q_a_proj
    q, narrow = project(x, (first, layer.kv_a_proj_with_mqa))
    if layer.q_lora_rank is not None:
        (q,) = project(layer.q_a_layernorm(q), [layer.q_b_proj])
    narrow, shared = narrow.split_with_sizes([layer.kv_lora_rank, layer.qk_rope_head_dim], -1)
    narrow = layer.kv_a_layernorm(narrow)
    narrow, shared = _cache.with_past(keywords, narrow[:, None], shared[:, None], layer.layer_idx)

    k, v = expand_latents(layer, narrow, shared)
    q = q.unflatten(-1, (layer.num_heads, -1))
    out = _attend(layer, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), keywords)
    return project(out.flatten(2), [layer.o_proj])[0]


def expand_latents(layer: Any, narrow: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
    """From what the cache holds to the keys and values, [B, T, heads, D]."""
    wide = project(narrow[:, 0], [layer.kv_b_proj])[0].unflatten(-1, (layer.num_heads, -1))
    own, v = wide.split_with_sizes([layer.qk_nope_head_dim, layer.v_head_dim], -1)
    return torch.cat([own, shared.transpose(1, 2).expand(-1, -1, layer.num_heads, -1)], -1), v


def _heads(layer: Any, x: Tensor) -> list[Tensor]:
    """Each is [B, T, heads, D]."""
    projected = project(x, (layer.q_proj, layer.k_proj, layer.v_proj))
    return [each.unflatten(-1, (-1, layer.head_dim)) for each in projected]


def _rotate_and_cache(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns [B, heads, T, D]."""
    angles, norms = keywords.get("position_embeddings"), {}
    if hasattr(layer, "q_norm"):
        options = options_of(layer.q_norm)
        if angles is not None and options is not None and options == options_of(layer.k_norm):
            norms = {"q_weight": layer.q_norm.weight, "k_weight": layer.k_norm.weight, **options}
        else:
            q, k = layer.q_norm(q), layer.k_norm(k)
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    if angles is not None:
        q, k = sennit.apply_rotary_pos_emb(q, k, angles[0], angles[1], **norms)
    k, v = _cache.with_past(keywords, k, v, layer.layer_idx)
    return q, k, v


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> Tensor:
    rest = {name: x for name, x in keywords.items() if name not in _cache.KEYWORDS}
    rest = {
        "attention_mask": None,
        "sliding_window": getattr(layer, "sliding_window", None),
        **rest,
    }
    dropout = layer.attention_dropout if layer.training else 0.0
    return attention(layer, q, k, v, dropout=dropout, scaling=layer.scaling, **rest)[0]
