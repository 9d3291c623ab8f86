"""The RMS norms. One kind scales by its weight, and one by 1 + weight."""

from typing import Any

import torch
from torch import Tensor

import sennit

from ..._core.mode import forbid
from .._forward import only_forward


def has_own_formula(norm: Any) -> bool:
    """Whether someone has replaced the method that a zero-centred norm's forward calls."""
    kind = type(norm)
    if "_norm" in norm.__dict__:
        return True
    if torch.compiler.is_compiling() or (method := getattr(kind, "_norm", None)) is None:
        return False
    return bool(getattr(method, "__globals__", {}).get("__name__") != kind.forward.__module__)


def scaled(norm: Any, earlier: Any, /, hidden_states: Tensor) -> Any:
    x = hidden_states.to(torch.promote_types(hidden_states.dtype, norm.weight.dtype))
    return sennit.rms_norm(x, norm.weight, eps=norm.variance_epsilon)


def zero_centered(norm: Any, earlier: Any, /, x: Tensor) -> Any:
    if has_own_formula(norm):
        forbid(f"a {type(norm).__name__} has a _norm that is not transformers' own")
        return earlier(x)
    return sennit.rms_norm(x, norm.weight, eps=norm.eps, zero_centered=True)


def options_of(norm: Any) -> dict[str, Any] | None:
    """How the norm scales, or None if it must be called."""
    ours = only_forward(norm)
    if ours is zero_centered:
        return None if has_own_formula(norm) else {"eps": norm.eps, "zero_centered": True}
    return {"eps": norm.variance_epsilon} if ours is scaled else None
