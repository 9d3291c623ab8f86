"""Mamba-2's layer."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops.ssd import mamba_chunk_scan_combined, selective_state_update
from ._cache import RecurrentCache
from ._mixer import Mixer, Packing, require_groups, require_positive
from ._parts import RmsNorm, ShortConvolution, reset_decay

# Only a hint, which changes no result.
_CHUNK_SIZE = 256


class Mamba2(Mixer[RecurrentCache]):
    """Mamba-2, with a norm over each group of heads as in Nemotron-H.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: Usually 2 hidden_size / head_dim.
        head_dim: P, at most 256.
        state_size: N, at most 256.
        num_groups: The heads of B and C. It divides `num_heads`.
        conv_size: The convolution's width, from 2 to 4.
        norm_eps: Of the output's norm.
    """

    _cache_type = RecurrentCache

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int = 64,
        *,
        state_size: int = 128,
        num_groups: int = 1,
        conv_size: int = 4,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size)
        require_positive(hidden_size=hidden_size, head_dim=head_dim, state_size=state_size)
        require_groups("num_heads", num_heads, "num_groups", num_groups)
        self.num_heads, self.head_dim = num_heads, head_dim
        self.num_groups, self.state_size = num_groups, state_size
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        width = num_heads * head_dim
        channels = width + 2 * num_groups * state_size
        # Three projections and not one, so that every row stays aligned for the kernels.
        self.xbc_proj = nn.Linear(hidden_size, channels, bias=False, **factory)
        self.dt_proj = nn.Linear(hidden_size, num_heads, bias=False, **factory)
        self.gate_proj = nn.Linear(hidden_size, width, bias=False, **factory)
        self.conv = ShortConvolution(channels, conv_size, bias=True, **factory)
        self.A_log = nn.Parameter(torch.empty(num_heads, **factory))
        self.dt_bias = nn.Parameter(torch.empty(num_heads, **factory))
        self.D = nn.Parameter(torch.empty(num_heads, **factory))
        self.norm = RmsNorm(width, norm_eps, width // num_groups, norm_before_gate=False, **factory)
        self.out_proj = nn.Linear(width, hidden_size, bias=False, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Resets the decay and D. Each submodule has a method of this name for its own."""
        reset_decay(self.A_log, self.dt_bias)
        nn.init.ones_(self.D)

    def _new_cache(
        self, batch_size: int, max_length: int | None, dtype: torch.dtype, device: torch.device
    ) -> RecurrentCache:
        states = (batch_size, self.num_heads, self.head_dim, self.state_size)
        return self.conv.new_cache(states, dtype, device)

    def _mix(
        self, x: Tensor, packing: Packing | None, cache: RecurrentCache | None, cp_context: Any
    ) -> Tensor:
        shared = self.num_groups * self.state_size
        xbc = self.conv(self.xbc_proj(x), packing, cache, cp_context)
        values, B, C = xbc.split([self.num_heads * self.head_dim, shared, shared], dim=2)
        values = values.unflatten(2, (self.num_heads, self.head_dim))
        B, C = (rows.unflatten(2, (self.num_groups, self.state_size)) for rows in (B, C))
        inputs = (values, self.dt_proj(x), -self.A_log.float().exp(), B, C)
        rule: dict[str, Any] = {"D": self.D, "dt_bias": self.dt_bias, "dt_softplus": True}

        if cache is None:
            ids = None if packing is None else packing.ids
            y = mamba_chunk_scan_combined(
                *inputs, _CHUNK_SIZE, seq_idx=ids, cp_context=cp_context, **rule
            )
        elif x.shape[1] == 1:
            y = self._step(cache.state, *inputs)
        else:
            y, state = mamba_chunk_scan_combined(
                *inputs, _CHUNK_SIZE, initial_states=cache.state, return_final_states=True, **rule
            )
            cache.state.copy_(state)
        gated: Tensor = self.norm(y.flatten(2), self.gate_proj(x))
        return gated

    def _step(
        self, state: Tensor, values: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor
    ) -> Tensor:
        dt, A, D, dt_bias = (
            of_head[..., None].expand(*of_head.shape, self.head_dim)
            for of_head in (dt[:, 0], A, self.D, self.dt_bias)
        )
        A = A[..., None].expand(-1, -1, self.state_size)
        y: Tensor = selective_state_update(
            state, values[:, 0], dt, A, B[:, 0], C[:, 0], D, None, dt_bias, dt_softplus=True
        )
        return y[:, None]
