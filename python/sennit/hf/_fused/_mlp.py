"""The MLPs, with a gate and SiLU or with neither."""

from typing import Any

from torch import Tensor

from ..._blocks.feed_forward import feed_forward
from ..._core import mode
from .._forward import is_plain

_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "ReLUSquaredActivation": "relu2"}
_UNKNOWN = "an MLP's activation is not its family's usual one, or has a hook"


def gated(mlp: Any, earlier: Any, /, x: Tensor) -> Any:
    own = mlp._modules
    if activation_of(own.get("act_fn")) != "silu":
        mode.forbid(_UNKNOWN)
        return earlier(x)
    return feed_forward(x, (own["gate_proj"], own["up_proj"]), own["down_proj"], "silu")


def ungated(mlp: Any, earlier: Any, /, x: Tensor) -> Any:
    if activation_of(mlp.act_fn) != "relu2":
        mode.forbid(_UNKNOWN)
        return earlier(x)
    return feed_forward(x, (mlp.up_proj,), mlp.down_proj, "relu2")


def activation_of(module: Any) -> str | None:
    name = _ACTIVATIONS.get(type(module).__name__)
    return name if name is not None and is_plain(module) else None
