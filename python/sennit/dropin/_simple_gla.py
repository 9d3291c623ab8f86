"""Simple GLA, or lightning attention:  S <- exp(g) S + k v^T,  o = scale S^T q.

With one decay for each head it is Mamba-2's scan, whose step is the scale. That scan ties a token's
decay to its step, and has one state for a packed row. So all other calls take the gated delta rule
with a vanishing step b and values v / b:  S <- exp(g) S + k (v - b S^T k)^T. b is a power of two,
which changes no digit of v, and the term that it leaves is far below fp32's rounding.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.mode import forbid
from .._ops.delta_rule import (
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    read_keywords,
)
from .._ops.ssd import mamba_chunk_scan_combined
from ._autocast import in_own_dtype
from ._keywords import ignore_hints

_STEP = 2.0**-48
_SCAN_LIMIT = 256  # of a head size


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Simple GLA over whole sequences, with autograd.

    Args:
        q, k: [B, T, H, K].
        v: [B, T, H, V].
        g: [B, T, H], each token's log decay.
        g_gamma: [H], a log decay of every token, which is added to g.
        scale: K ** -0.5 if None.
        initial_state: [N, H, K, V], or [N, H, V, K] with `state_v_first`. Zeros if None.
        cu_seqlens: The N + 1 offsets of sequences packed into B = 1. Without it N = B.

    Returns:
        o in v's shape, and the final state in fp32 or None.
    """
    state_v_first = _read_keywords("chunk_simple_gla", kwargs, state_v_first)
    _check(q, k, v, g, g_gamma)
    scale = k.shape[3] ** -0.5 if scale is None else scale
    has_states = initial_state is not None or output_final_state
    decays = _of_heads(q, g, g_gamma)
    fits = scale > 0 and max(k.shape[3], v.shape[3]) <= _SCAN_LIMIT
    if decays is None or not fits or (cu_seqlens is not None and has_states):
        options = initial_state, output_final_state, state_v_first, cu_seqlens
        return _as_delta_rule(chunk_gated_delta_rule, q, k, v, g, g_gamma, scale, *options)

    if initial_state is not None:
        initial_state = scale * (initial_state if state_v_first else initial_state.mT).float()
    steps = q.new_full(q.shape[:3], scale, dtype=torch.float32)
    with in_own_dtype(q):
        found = mamba_chunk_scan_combined(
            *(v, steps, decays / scale, k, q, 64),
            initial_states=initial_state,
            cu_seqlens=cu_seqlens,
            return_final_states=output_final_state,
        )
    if not output_final_state:
        return found, None
    out, state = found
    return out, (state if state_v_first else state.mT).contiguous() / scale


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_simple_gla` token by token, for decoding. A call that wants gradients takes chunks.

    Args:
        reverse: Not supported.
        out: A tensor like v, which is filled and returned as o.
    """
    state_v_first = _read_keywords("fused_recurrent_simple_gla", kwargs, state_v_first)
    if reverse:
        raise NotImplementedError("fused_recurrent_simple_gla does not support reverse=True")
    if out is not None and out.shape != v.shape:
        raise ValueError(f"out has shape {list(out.shape)}: expected v's, {list(v.shape)}")
    arguments = q, k, v, g, g_gamma, scale, initial_state, output_final_state, state_v_first
    trained = (x is not None and x.requires_grad for x in (q, k, v, g, g_gamma, initial_state))
    if torch.is_grad_enabled() and any(trained):
        o, state = chunk_simple_gla(*arguments, cu_seqlens)
    else:
        _check(q, k, v, g, g_gamma)
        o, state = _as_delta_rule(fused_recurrent_gated_delta_rule, *arguments, cu_seqlens)
    return o if out is None else out.copy_(o), state


def _read_keywords(function: str, keywords: dict[str, Any], state_v_first: bool) -> bool:
    forbid(f"{function} picks its scan by the decays' layout and by the gradients that are wanted")
    older = {name: keywords.pop(name) for name in ["transpose_state_layout"] if name in keywords}
    ignore_hints(function, keywords)
    return read_keywords(function, older, state_v_first)


def _check(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, g_gamma: Tensor | None) -> None:
    """The scans would name their own arguments, and share heads among values."""
    if q.ndim != 4:
        raise ValueError(f"q has shape {list(q.shape)}: expected [B, T, H, K]")
    rows = q.shape[:3]
    shapes = {"k": q.shape, "v": (*rows, *v.shape[-1:]), "g": rows, "g_gamma": rows[2:]}
    for (name, shape), x in zip(shapes.items(), (k, v, g, g_gamma), strict=True):
        if x is not None and x.shape != shape:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, but q has {list(q.shape)}: "
                f"expected {list(shape)}"
            )


def _of_heads(q: Tensor, g: Tensor | None, g_gamma: Tensor | None) -> Tensor | None:
    """The log decays [H], if all tokens have the same. Some models expand theirs to g."""
    decays = q.new_zeros(q.shape[2], dtype=torch.float32) if g_gamma is None else g_gamma.float()
    if g is None:
        return decays
    is_repeated = all(g.shape[axis] == 1 or g.stride(axis) == 0 for axis in (0, 1))
    return decays + g[0, 0] if is_repeated and g.numel() and not g.requires_grad else None


def _as_delta_rule(
    rule: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    g_gamma: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    rows, dtype = q.shape[:3], v.dtype
    if g_gamma is not None:
        g = g_gamma.expand(rows) if g is None else g + g_gamma.float()
    if torch.float16 in (q.dtype, k.dtype, dtype):  # which cannot hold v / b
        q, k, v = q.float(), k.float(), v.float()
    with in_own_dtype(q):
        o, state = rule(
            *(q.to(v.dtype), k.to(v.dtype), v * (1 / _STEP), g),
            beta=q.new_full(rows, _STEP, dtype=torch.float32),
            scale=scale,
            initial_state=initial_state,
            output_final_state=output_final_state,
            state_v_first=state_v_first,
            cu_seqlens=cu_seqlens,
        )
    return o.to(dtype), state
