"""The MLPs, with a gate and SiLU or with neither."""

from typing import Any

from torch import Tensor

from ..._blocks.feed_forward import feed_forward
from .._forward import is_plain

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "ReLUSquaredActivation": "relu2"}


def gated(mlp: Any, earlier: Any, /, x: Tensor) -> Any:
    if activation_of(mlp.act_fn) != "silu":
        return earlier(x)
    return feed_forward(x, (mlp.gate_proj, mlp.up_proj), mlp.down_proj, "silu")


def ungated(mlp: Any, earlier: Any, /, x: Tensor) -> Any:
    if activation_of(mlp.act_fn) != "relu2":
        return earlier(x)
    return feed_forward(x, (mlp.up_proj,), mlp.down_proj, "relu2")


def activation_of(module: Any) -> str | None:
    name = _ACTIVATIONS.get(type(module).__name__)
    return name if name is not None and is_plain(module) else None
