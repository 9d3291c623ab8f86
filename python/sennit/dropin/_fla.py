"""FLA's delta rules, which take more forms of their arguments than ours, and its helpers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops import delta_rule
from .._ops.activation import kda_gate
from . import _padding
from ._keywords import ignore_hints, refuse_head_first

_OF_THE_GATE = "A_log", "dt_bias", "lower_bound"


def _lenient(function: Callable[..., Any]) -> Callable[..., Any]:
    """With the function's own signature, so that it passes on whatever that takes."""
    name, parameters = function.__name__, list(inspect.signature(function).parameters)
    place = parameters.index("use_gate_in_kernel")

    @functools.wraps(function, ("__name__", "__qualname__", "__doc__"))
    def call(*arguments: Any, **keywords: Any) -> Any:
        keywords.pop("autotune_interval", None)
        refuse_head_first(name, keywords.pop("head_first", False))
        if not (arguments[place] if place < len(arguments) else keywords.get("use_gate_in_kernel")):
            for unused in _OF_THE_GATE:  # g is the log decay already
                keywords.pop(unused, None)
        elif isinstance(a_log := keywords.get("A_log"), Tensor) and a_log.ndim != 1:
            keywords["A_log"] = a_log.flatten()
        return function(*arguments, **keywords)

    return call


chunk_kda = _lenient(delta_rule.chunk_kda)
fused_recurrent_kda = _lenient(delta_rule.fused_recurrent_kda)
chunk_gated_delta_rule = _lenient(delta_rule.chunk_gated_delta_rule)
fused_recurrent_gated_delta_rule = _lenient(delta_rule.fused_recurrent_gated_delta_rule)


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | int | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
    *,
    g_bias: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """The log decays that `chunk_kda` makes with `use_gate_in_kernel`, with autograd.

    Args:
        g: [..., H, K].
        A_log: H values in any shape.
        dt_bias: H * K values in any shape. An integer is K, and selects FLA's older form, in which
            g is [..., H * K] and the bias is `g_bias`.

    Returns:
        [..., H, K] in `output_dtype`.
    """
    ignore_hints("fused_kda_gate", kwargs)
    if isinstance(dt_bias, int):
        if lower_bound is not None:
            raise TypeError("fused_kda_gate(g, A_log, head_dim) takes its bias by keyword: g_bias")
        if dt_bias < 1 or g.ndim < 1 or g.shape[-1] % dt_bias:
            raise ValueError(f"g has shape {list(g.shape)}: expected [..., H * {dt_bias}]")
        g, dt_bias = g.unflatten(-1, (-1, dt_bias)), g_bias
    elif g_bias is not None:
        raise TypeError("g_bias belongs to fused_kda_gate(g, A_log, head_dim): pass dt_bias")
    if g.ndim < 2:
        raise ValueError(f"g has shape {list(g.shape)}: expected [..., H, K]")
    heads, size = g.shape[-2:]
    for name, x, count in ("A_log", A_log, heads), ("dt_bias", dt_bias, heads * size):
        if x is not None and x.numel() != count:
            raise ValueError(
                f"{name} has shape {list(x.shape)}, but g has {heads} heads of {size}: "
                f"expected {count} values"
            )
    # In fp32, since its gradient is yet to be added up over each head.
    a_log = None if A_log is None else A_log.reshape(heads, 1).float().expand(-1, size).flatten()
    bias = None if dt_bias is None else dt_bias.flatten()
    out: Tensor = kda_gate(g.flatten(-2), a_log, bias, lower_bound)
    return out.view(g.shape).to(output_dtype)


def pad_input(hidden_states: Tensor, indices: Tensor, batch_size: int, seq_len: int) -> Tensor:
    """That of flash-attn, under FLA's names for its arguments."""
    return _padding.pad_input(hidden_states, indices, batch_size, seq_len)
