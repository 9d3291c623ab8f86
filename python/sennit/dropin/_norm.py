"""FLA's norms. Unlike ours, they may lack a weight, and keep x's dtype under autocast."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops import norm
from .._ops.activation import sigmoidglu, swiglu
from ._autocast import in_own_dtype
from ._keywords import ignore_hints

_GATES = {"swish": swiglu, "silu": swiglu, "sigmoid": sigmoidglu}

Normed = Tensor | tuple[Tensor, Tensor]


def _filled(x: Tensor, value: float) -> Tensor:
    return x.new_full(x.shape[-1:], value, dtype=torch.float32)


def _check_activation(activation: str) -> None:
    if activation not in _GATES:
        raise ValueError(f"activation is {activation!r}: expected 'swish', 'silu' or 'sigmoid'")


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """x / sqrt(sum(x^2) + eps) along the last dimension, with autograd."""
    dtype, size = output_dtype or x.dtype, max(x.shape[-1], 1)
    with in_own_dtype(x):
        wide = x.to(torch.promote_types(x.dtype, dtype))
        out: Tensor = norm.rms_norm(wide, _filled(x, size**-0.5), eps=eps / size)
    return out.to(dtype)


def _residual_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    prenorm: bool,
    residual_in_fp32: bool,
    zero_centered: bool = False,
) -> Any:
    """A residual passes its dtype on to the sum, whatever `residual_in_fp32` says."""
    if weight is None:
        weight, zero_centered = _filled(x, 1.0), False
    in_fp32 = residual_in_fp32 and residual is None
    with in_own_dtype(x):
        found = norm.rms_norm(
            x, weight, bias, residual, eps, prenorm, in_fp32, zero_centered=zero_centered
        )
    return (found[0], found[1].to(residual.dtype)) if prenorm and residual is not None else found


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Normed:
    """norm(x + residual) activation(g), and with `prenorm` also that sum. It has autograd."""
    _check_activation(activation)
    if g.shape != x.shape and g.numel() == x.numel() and g.shape[-1] == x.shape[-1]:
        g = g.reshape(x.shape)
    if residual is None:
        weight = _filled(x, 1.0) if weight is None else weight
        out: Tensor = norm.rms_norm_gated(x, g, weight, bias, activation, eps=eps)
        return (out, x.float() if residual_in_fp32 else x) if prenorm else out
    normed, total = _residual_norm(x, weight, bias, residual, eps, True, False)
    dtype = torch.promote_types(x.dtype, g.dtype)
    with in_own_dtype(x):
        out = _GATES[activation](g.to(dtype), normed.to(dtype)).to(x.dtype)
    return (out, total) if prenorm else out


class _Norm(nn.Module):
    """The parameters that FLA's norms share."""

    zero_centered_weight = False

    def __init__(
        self, hidden_size: int, elementwise_affine: bool, bias: bool, eps: float, **factory: Any
    ) -> None:
        super().__init__()
        self.hidden_size, self.elementwise_affine, self.eps = hidden_size, elementwise_affine, eps
        self.weight: nn.Parameter | None
        self.bias: nn.Parameter | None
        for name, exists in ("weight", elementwise_affine), ("bias", elementwise_affine and bias):
            made = nn.Parameter(torch.empty(hidden_size, **factory)) if exists else None
            self.register_parameter(name, made)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}"


class RMSNorm(_Norm):
    """The RMS norm of x + residual. With `zero_centered_weight` it scales by 1 + weight."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered_weight: bool = False,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, eps, device=device, dtype=dtype)
        self.zero_centered_weight = zero_centered_weight
        self.reset_parameters()

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Normed:
        options = self.eps, prenorm, residual_in_fp32, self.zero_centered_weight
        found: Normed = _residual_norm(x, self.weight, self.bias, residual, *options)
        return found


class FusedRMSNormGated(_Norm):
    """`rms_norm_gated` with a weight and no bias."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        ignore_hints(type(self).__name__, kwargs)
        _check_activation(activation)
        super().__init__(hidden_size, elementwise_affine, False, eps, device=device, dtype=dtype)
        self.activation = activation
        self.reset_parameters()

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Normed:
        options = prenorm, residual_in_fp32, self.eps
        return rms_norm_gated(x, g, self.weight, self.bias, self.activation, residual, *options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class FusedRMSNormSwishGate(FusedRMSNormGated):
    """`FusedRMSNormGated` with SiLU."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps, "swish", device, dtype, **kwargs)
