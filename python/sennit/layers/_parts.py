"""The modules that the layers are made of, beside torch's `Linear`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.layer import causal_conv1d_fn, causal_conv1d_update
from .._ops.norm import rmsnorm_fn
from ._cache import RecurrentCache
from ._mixer import Packing


class ShortConvolution(nn.Module):
    """A causal convolution of each channel of [B, T, channels], and then SiLU."""

    def __init__(self, channels: int, conv_size: int, bias: bool, **factory: Any) -> None:
        super().__init__()
        if conv_size not in (2, 3, 4):
            raise ValueError(f"conv_size is {conv_size!r}: expected 2, 3 or 4")
        self.weight = nn.Parameter(torch.empty(channels, conv_size, **factory))
        self.bias = nn.Parameter(torch.empty(channels, **factory)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def new_cache(
        self, states: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
    ) -> RecurrentCache:
        """The cache of a layer whose scan has `states` of this shape."""
        channels, conv_size = self.weight.shape
        conv = torch.zeros(states[0], channels, conv_size - 1, dtype=dtype, device=device)
        return RecurrentCache(conv, torch.zeros(states, dtype=torch.float32, device=device))

    def forward(
        self, x: Tensor, packing: Packing | None, cache: RecurrentCache | None, cp_context: Any
    ) -> Tensor:
        filters, x = (self.weight, self.bias), x.transpose(1, 2)
        if cache is None:
            ids = None if packing is None else packing.ids
            out = causal_conv1d_fn(x, *filters, ids, activation="silu", cp_context=cp_context)
            return torch.transpose(out, 1, 2)

        require_cache_dtype(cache.conv, x)
        if x.shape[2] == 1:
            out = causal_conv1d_update(x, cache.conv, *filters, "silu")
        else:
            out, last = causal_conv1d_fn(x, *filters, None, cache.conv, True, activation="silu")
            cache.conv.copy_(last)
        return torch.transpose(out, 1, 2)


class RmsNorm(nn.Module):
    """`sennit.rmsnorm_fn` over the last dimension, with a weight and no bias."""

    def __init__(
        self,
        size: int,
        eps: float,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.empty(size, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        out: Tensor = rmsnorm_fn(
            x, self.weight, None, z, self.eps, self.group_size, self.norm_before_gate
        )
        return out


def require_cache_dtype(cached: Tensor, x: Tensor) -> None:
    if cached.dtype != x.dtype:
        raise ValueError(
            f"the cache holds {cached.dtype}, but the activations are {x.dtype}: "
            "pass that dtype to new_cache"
        )


@torch.no_grad()
def reset_decay(A_log: Tensor, dt_bias: Tensor) -> None:
    """Mamba-2's start for exp(A_log) softplus(dt_bias): 1 to 16 times a step of 0.001 to 0.1."""
    A_log.uniform_(1, 16).log_()
    dt_bias.uniform_(math.log(1e-3), math.log(1e-1)).exp_().expm1_().log_()
