"""The RMS norms. One kind scales by its weight, and one by 1 + weight."""

from typing import Any

import torch
from torch import Tensor

import sennit

from .._forward import only_forward


def scaled(norm: Any, earlier: Any, /, hidden_states: Tensor) -> Any:
    x = hidden_states.to(torch.promote_types(hidden_states.dtype, norm.weight.dtype))
    return sennit.rms_norm(x, norm.weight, eps=norm.variance_epsilon)


def zero_centered(norm: Any, earlier: Any, /, x: Tensor) -> Any:
    return sennit.rms_norm(x, norm.weight, eps=norm.eps, zero_centered=True)


def options_of(norm: Any) -> dict[str, Any] | None:
    """How the norm scales, or None if it must be called."""
    ours = only_forward(norm)
    if ours is zero_centered:
        return {"eps": norm.eps, "zero_centered": True}
    return {"eps": norm.variance_epsilon} if ours is scaled else None
