"""A mixture of experts: the router's choice, and the experts under transformers' signature."""

from typing import Any

from .._core.op import declared
from .._core.signature import Signature
from .._core.types import Array, Result

# Each expert's sorted rows are padded to a multiple of this.
_ROW_UNIT = 16


def _routing_sizes(arguments: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    import torch

    top_k = torch.sym_max(arguments["top_k"], 0)
    return {"top_k": top_k, "index": ((*sizes[".."], top_k), torch.int64)}


def _experts_sizes(arguments: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    import torch

    pairs = arguments["top_k_index"].numel()
    padding = (_ROW_UNIT - 1) * torch.sym_min(sizes["E"], pairs)
    return {"rows": (pairs + padding) // _ROW_UNIT * _ROW_UNIT}


def _linear_sizes(arguments: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    import torch

    dtype = torch.float32 if arguments["wide"] else arguments["x"].dtype
    return {"out": ((sizes["T"], sizes["N"]), dtype)}


LINEAR = Signature("linear", _linear_sizes)
linear = declared(LINEAR)
_routing = declared(Signature("moe_routing", _routing_sizes))
_experts = declared(Signature("moe_experts", _experts_sizes))


def moe_routing(
    logits: Array,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Result, Result]:
    """A router's scores and its choice of experts, with autograd.

    Args:
        logits: [..., E].
        top_k: How many experts a token gets.
        scoring: "softmax" or "sigmoid". Only the second takes a bias and groups.
        bias: [E], added to the scores for the choice alone. It has no gradient.
        groups, top_groups: The experts form `groups` equal runs, each of which scores the sum of
            its two best. The choice is among the `top_groups` best runs.
        normalize: Whether the chosen scores are divided by their sum.
        scale: A last factor of the weights.

    Returns:
        The weights [..., top_k] in the logits' dtype, and their experts in int64. The best comes
        first, and of equals the one with the lower number.
    """
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring is {scoring!r}: expected 'softmax' or 'sigmoid'")
    sigmoid = scoring == "sigmoid"
    weights, index = _routing(logits, bias, top_k, sigmoid, groups, top_groups, normalize, scale)
    return weights, index


def moe_experts(
    hidden_states: Array,
    top_k_index: Array,
    top_k_weights: Array,
    up_weight: Array,
    down_weight: Array,
    activation: str = "silu",
    gated: bool = True,
) -> Result:
    """For each token, the weighted sum of its experts' MLPs, with autograd. None is dropped.

    Args:
        hidden_states: [..., H].
        top_k_index: [..., K], int32 or int64: experts from 0 to E - 1. E itself adds nothing.
        top_k_weights: [..., K], in any float dtype.
        up_weight: [E, 2 I, H] with the gate's rows first, or [E, I, H] without a gate.
        down_weight: [E, H, I].
        activation: "silu" or "relu2".
        gated: Whether an expert is down(act(gate(x)) up(x)), or down(act(up(x))).

    Returns:
        The shape and dtype of `hidden_states`.
    """
    if activation not in ("silu", "relu2"):
        raise ValueError(f"activation is {activation!r}: expected 'silu' or 'relu2'")
    relu2 = activation == "relu2"
    return _experts(
        hidden_states, top_k_weights, up_weight, down_weight, top_k_index, relu2, gated
    )[0]
