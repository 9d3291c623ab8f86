"""The RMS norm, under the signatures of flash-linear-attention and mamba_ssm."""

import functools
from collections.abc import Callable
from typing import Any

from ..._core.op import declared
from ..._core.signature import Signature
from ..._core.tracing import autocast_dtype, records_gradients
from ..._core.types import Arguments, Array, Result, Results


def _dtypes(arguments: dict[str, Any], _: dict[str, Any]) -> dict[str, Any]:
    import torch

    x, residual, narrow = arguments["x"], arguments["residual"], arguments["out_dtype"]
    wide = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    if arguments["residual_in_fp32"]:
        wide = torch.promote_types(wide, torch.float32)
    return {"out": (x.shape, getattr(torch, narrow or "", x.dtype)), "sum": (x.shape, wide)}


def _prenorm_node(arguments: Arguments) -> Results | None:
    return _imported_node()(_RESIDUAL, arguments)


@functools.cache
def _imported_node() -> Callable[[Signature, Arguments], Results | None]:
    from ._prenorm import node

    return node


_RESIDUAL = Signature("rms_norm_residual", _dtypes, node=_prenorm_node)
_mamba, _gated = declared(Signature("rms_norm")), declared(Signature("rms_norm_gated"))
_residual = declared(_RESIDUAL)


def is_sigmoid(activation: str) -> bool:
    if activation not in ("swish", "silu", "sigmoid"):
        raise ValueError(f"activation is {activation!r}: expected 'swish', 'silu' or 'sigmoid'")
    return activation == "sigmoid"


def _lowered_dtype(x: Any) -> Any:
    """Autocast leaves float64 alone."""
    dtype = autocast_dtype(x)
    return None if dtype is None or x.dtype.itemsize == 8 else dtype


def rms_norm(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    *,
    zero_centered: bool = False,
) -> Result:
    """The RMS norm of u = x + residual, with autograd.

        out = u rsqrt(mean(u^2) + eps) weight + bias

    Args:
        x, residual: [..., M]. Their sum is rounded to a dtype that holds both of theirs.
        weight, bias: [M].
        eps: Added to the mean square.
        prenorm: Also returns u, which without a residual may be x itself. Its gradient is added to
            x's in the norm's own kernel.
        residual_in_fp32: u is at least fp32.
        zero_centered: Scales by 1 + weight, which is added in fp32.

    Returns:
        out, in x's dtype or in autocast's: alone, or in a tuple with u.
    """
    arguments = x, weight, bias, residual, eps, zero_centered, residual_in_fp32, _lowered_dtype(x)
    if prenorm and (residual is not None or residual_in_fp32 or records_gradients(x)):
        return _residual(*arguments, True)
    out = _residual(*arguments, False)[0]
    return (out, x) if prenorm else out


def rms_norm_gated(
    x: Array,
    g: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str = "swish",
    *,
    eps: float = 1e-6,
) -> Result:
    """The RMS norm times a gate, with autograd.

        out = (x rsqrt(mean(x^2) + eps) weight + bias) activation(g)

    Args:
        x, g: [..., M].
        weight, bias: [M].
        activation: "swish", which is also called "silu", or "sigmoid".
        eps: Added to the mean square.

    Returns:
        The output, in x's shape and dtype.
    """
    return _gated(x, weight, bias, g, eps, is_sigmoid(activation))


def rmsnorm_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    z: Array | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Result:
    """The RMS norm with an optional gate, with autograd.

        norm(u) = u rsqrt(mean(u^2) + eps) weight + bias

    Args:
        x, z: [..., M].
        weight, bias: [M]. The bias may be None.
        eps: Added to the mean square.
        group_size: The channels that share a mean. It divides M, which is the default.
        norm_before_gate: With z, the result is norm(x) silu(z) if true, and else norm(x silu(z)).

    Returns:
        The output, in x's shape and dtype.
    """
    return _mamba(x, weight, bias, z, eps, group_size, norm_before_gate)
