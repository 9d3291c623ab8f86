"""What mamba_ssm and causal-conv1d have beyond our own functions."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from .._blocks.linear import Linear
from .._blocks.plain import call
from .._ops import layer, ssd
from .._ops.activation import swiglu
from .._ops.norm import rmsnorm_fn

_KEPT = "__name__", "__qualname__", "__doc__"


@functools.wraps(ssd.selective_state_update, _KEPT)
def selective_state_update(*arguments: Any, dt_limit: Any = None, **keywords: Any) -> Any:
    limit = dt_limit or (-math.inf, math.inf)  # mamba_ssm's keeps a negative step
    return ssd.selective_state_update(*arguments, dt_limit=limit, **keywords)


@functools.wraps(layer.causal_conv1d_fn, _KEPT)
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    *rest: Any,
    **keywords: Any,
) -> Any:
    if seq_idx is None or initial_states is None:
        return layer.causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, *rest, **keywords)
    # The states go before each row's first sequence, as tokens of it.
    held = weight.shape[-1] - 1
    if x.ndim != 3 or initial_states.shape != (*x.shape[:2], held):
        raise ValueError(
            f"initial_states has shape {list(initial_states.shape)}, but x has {list(x.shape)}: "
            f"expected [b, dim, {held}] and [b, dim, T]"
        )
    joined = torch.cat([initial_states.mT.to(x.dtype), x.mT], 1).mT
    ids = torch.cat([seq_idx[:, :1]] * held + [seq_idx], 1)
    return layer.causal_conv1d_fn(joined, weight, bias, ids, None, *rest, **keywords)[..., held:]


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """A Mamba-2 mixer after its first projection: convolution, scan, gated norm and projection.

    Args:
        zxbcdt: [b, T, 2 E + H P + (H P + 2 G N) + H]: two halves a and b, z, xBC and dt. If E is
            not 0, silu(a) b goes before the scan's result.
        conv1d_weight: [H P + 2 G N, W].
        D: [H, P], or [H] with P as `headdim`.
        rmsnorm_weight: [H P], for a norm of each group. Without it z gates the scan.

    Returns:
        The output: alone, or in a tuple with the scan's final states.
    """
    size = D.shape[1] if D.ndim == 2 else headdim
    if size is None:
        raise ValueError("headdim is None: it is needed unless D is [H, P]")
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError("outproj_bias is given without outproj_weight")
    heads, channels = len(D), len(conv1d_weight)
    inner, shared = heads * size, channels - heads * size
    extra = zxbcdt.shape[-1] - inner - channels - heads
    if ngroups < 1 or shared <= 0 or shared % (2 * ngroups):
        raise ValueError(
            f"conv1d_weight has {channels} channels, for {heads} heads of {size} in {ngroups} "
            "groups: expected H P + 2 G N"
        )
    if zxbcdt.ndim != 3 or extra < 0 or extra % 2:
        raise ValueError(
            f"zxbcdt has shape {list(zxbcdt.shape)}: expected [b, T, 2 E + {inner} + {channels} + "
            f"{heads}], for z, xBC and dt"
        )

    a, b, z, xBC, dt = zxbcdt.split_with_sizes([extra // 2, extra // 2, inner, channels, heads], 2)
    xBC = layer.causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation)
    x, B, C = xBC.mT.split_with_sizes([inner, shared // 2, shared // 2], 2)
    x, B, C = x.unflatten(2, (heads, size)), *(y.unflatten(2, (ngroups, -1)) for y in (B, C))
    found = ssd.mamba_chunk_scan_combined(
        *(x, dt, A, B, C, chunk_size, D, z.view_as(x) if rmsnorm_weight is None else None),
        *(dt_bias, initial_states, seq_idx),
        dt_softplus=True,
        dt_limit=dt_limit,
        return_final_states=return_final_states,
    )
    out: Tensor = (found[0] if return_final_states else found).flatten(2)
    if rmsnorm_weight is not None:
        options = rmsnorm_eps, inner // ngroups, norm_before_gate
        out = rmsnorm_fn(out, rmsnorm_weight, None, z, *options)
    if extra:
        out = torch.cat([swiglu(a, b), out], 2)
    if outproj_weight is not None:
        out = call(Linear(outproj_weight, outproj_bias), out)
    return (out, found[1]) if return_final_states else out


class RMSNorm(nn.Module):
    """`rmsnorm_fn` with a weight and no bias."""

    bias: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        options = self.eps, self.group_size, self.norm_before_gate
        out: Tensor = rmsnorm_fn(x, self.weight, self.bias, z, *options)
        return out
