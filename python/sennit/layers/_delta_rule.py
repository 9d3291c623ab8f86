"""The layers of Kimi Linear and of Qwen3.5 that are built around the delta rule."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._ops.activation import sigmoidglu
from .._ops.delta_rule import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from ._cache import RecurrentCache
from ._mixer import Mixer, Packing, require_groups, require_head_sizes, require_positive
from ._parts import RmsNorm, ShortConvolution, reset_decay


class _DeltaRule(Mixer[RecurrentCache]):
    """All but the two gates."""

    _cache_type = RecurrentCache
    A_log: nn.Parameter
    dt_bias: nn.Parameter

    def __init__(
        self,
        hidden_size: int,
        heads: tuple[int, int],
        head_dim: int,
        conv_size: int,
        norm_eps: float,
        **factory: Any,
    ) -> None:
        super().__init__(hidden_size)
        self.num_heads, self.num_v_heads, self.head_dim = *heads, head_dim
        require_positive(hidden_size=hidden_size)
        require_groups("num_v_heads", self.num_v_heads, "num_heads", self.num_heads)
        require_head_sizes(head_dim=head_dim)
        channels = (2 * self.num_heads + self.num_v_heads) * head_dim
        self.qkv_proj = nn.Linear(hidden_size, channels, bias=False, **factory)
        self.conv = ShortConvolution(channels, conv_size, bias=False, **factory)
        self.beta_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False, **factory)
        self.norm = RmsNorm(head_dim, norm_eps, **factory)
        self.out_proj = nn.Linear(self.num_v_heads * head_dim, hidden_size, bias=False, **factory)

    def _new_cache(
        self, batch_size: int, max_length: int | None, dtype: torch.dtype, device: torch.device
    ) -> RecurrentCache:
        states = (batch_size, self.num_v_heads, self.head_dim, self.head_dim)
        return self.conv.new_cache(states, dtype, device)

    def _in_heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (-1, self.head_dim))

    def _scan(
        self,
        functions: tuple[Callable[..., Any], Callable[..., Any]],
        x: Tensor,
        packing: Packing | None,
        cache: RecurrentCache | None,
        cp_context: Any,
        **gate: Any,
    ) -> Tensor:
        """`functions` are the chunked one and the token-by-token one."""
        chunk, recurrent = functions
        qkv = self._in_heads(self.conv(self.qkv_proj(x), packing, cache, cp_context))
        q, k, v = torch.split(qkv, [self.num_heads, self.num_heads, self.num_v_heads], dim=2)
        arguments = {
            "beta": self.beta_proj(x),
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
            **gate,
        }
        o: Tensor
        if cache is None:
            offsets = None if packing is None else packing.offsets
            o, _ = chunk(q, k, v, cu_seqlens=offsets, cp_context=cp_context, **arguments)
        elif x.shape[1] == 1:
            o, _ = recurrent(
                q, k, v, initial_state=cache.state, inplace_final_state=True, **arguments
            )
        else:
            o, state = chunk(
                q, k, v, initial_state=cache.state, output_final_state=True, **arguments
            )
            cache.state.copy_(state)
        return cast(Tensor, o)


class KDA(_DeltaRule):
    """Kimi Delta Attention, arranged as in Kimi Linear: each channel has its own decay.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: The heads of q and k.
        head_dim: The size of every head, and the rank of both gates' projections.
        num_v_heads: A multiple of `num_heads`, which is the default.
        conv_size: The convolution's width, from 2 to 4.
        lower_bound: The least log decay of a token. None is Kimi Linear's unbounded gate.
        norm_eps: Of the output's norm.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int = 128,
        *,
        num_v_heads: int | None = None,
        conv_size: int = 4,
        lower_bound: float | None = -5.0,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        heads = (num_heads, num_heads if num_v_heads is None else num_v_heads)
        super().__init__(hidden_size, heads, head_dim, conv_size, norm_eps, **factory)
        if lower_bound is not None and not -math.inf < lower_bound < 0:
            raise ValueError(f"lower_bound is {lower_bound}: expected a negative number or None")
        self.lower_bound = lower_bound
        width = self.num_v_heads * head_dim
        self.decay_proj, self.gate_proj = (
            nn.Sequential(
                nn.Linear(hidden_size, head_dim, bias=False, **factory),
                nn.Linear(head_dim, width, bias=False, **factory),
            )
            for _ in range(2)
        )
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads, **factory))
        self.dt_bias = nn.Parameter(torch.empty(width, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Resets the decay. Each submodule has a method of this name for its own parameters."""
        if self.lower_bound is None:
            reset_decay(self.A_log, self.dt_bias)
        else:
            # Under the default bound, memories of one token to a few hundred.
            nn.init.zeros_(self.A_log)
            nn.init.uniform_(self.dt_bias, -7.0, -1.0)

    def _mix(
        self, x: Tensor, packing: Packing | None, cache: RecurrentCache | None, cp_context: Any
    ) -> Tensor:
        functions, g = (chunk_kda, fused_recurrent_kda), self._in_heads(self.decay_proj(x))
        o = self._scan(functions, x, packing, cache, cp_context, g=g, lower_bound=self.lower_bound)
        gated: Tensor = sigmoidglu(self.gate_proj(x), self.norm(o).flatten(2))
        return gated


class GatedDeltaRule(_DeltaRule):
    """The gated delta rule, arranged as in Qwen3.5: each head has one decay.

    The arguments are those of `KDA`, without the bound.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int = 128,
        *,
        num_v_heads: int | None = None,
        conv_size: int = 4,
        norm_eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        heads = (num_heads, num_heads if num_v_heads is None else num_v_heads)
        super().__init__(hidden_size, heads, head_dim, conv_size, norm_eps, **factory)
        self.decay_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False, **factory)
        self.gate_proj = nn.Linear(hidden_size, self.num_v_heads * head_dim, bias=False, **factory)
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads, **factory))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Resets the decay. Each submodule has a method of this name for its own parameters."""
        reset_decay(self.A_log, self.dt_bias)

    def _mix(
        self, x: Tensor, packing: Packing | None, cache: RecurrentCache | None, cp_context: Any
    ) -> Tensor:
        functions = (chunk_gated_delta_rule, fused_recurrent_gated_delta_rule)
        o = self._scan(functions, x, packing, cache, cp_context, g=self.decay_proj(x))
        gated: Tensor = self.norm(o, self._in_heads(self.gate_proj(x)))
        return gated.flatten(2)
