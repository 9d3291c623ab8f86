"""The softmax attention layer of Qwen3.5."""

from typing import Any

import torch
from torch import Tensor, nn

from .._ops.activation import sigmoidglu
from .._ops.attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from .._ops.rotary import apply_rotary_pos_emb
from ._cache import AttentionCache
from ._mixer import Mixer, Packing, require_groups, require_head_sizes, require_positive
from ._parts import RmsNorm, require_cache_dtype


class GatedAttention(Mixer[AttentionCache]):
    """Causal attention with a norm of q and k, rotary positions and a sigmoid gate on the output.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: The heads of q.
        head_dim: The size of every head.
        num_kv_heads: It divides `num_heads`, which is the default.
        rotary_dim: How many of a head's first channels turn with the position. It is even, and by
            default about a quarter. With 0, order comes from the causal mask and other layers.
        rope_theta: The base of the rotary frequencies.
        window: The most tokens that a query sees, its own included. None is all.
        deterministic: The backward gives the same bits every time.
        norm_eps: Of the norms of q and k.
    """

    _cache_type = AttentionCache

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int = 128,
        *,
        num_kv_heads: int | None = None,
        rotary_dim: int | None = None,
        rope_theta: float = 10000.0,
        window: int | None = None,
        deterministic: bool = False,
        norm_eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size)
        self.num_heads, self.head_dim = num_heads, head_dim
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        require_positive(hidden_size=hidden_size, window=1 if window is None else window)
        require_groups("num_heads", num_heads, "num_kv_heads", self.num_kv_heads)
        require_head_sizes(head_dim=head_dim)
        self.rotary_dim = head_dim // 4 if rotary_dim is None else rotary_dim
        if self.rotary_dim not in range(0, head_dim + 1, 2):
            raise ValueError(f"rotary_dim is {rotary_dim!r}: expected an even 0 to {head_dim}")
        if not rope_theta > 0:
            raise ValueError(f"rope_theta is {rope_theta}: expected a positive number")
        self.rope_theta, self.window, self.deterministic = rope_theta, window, deterministic

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.q_proj, self.k_proj, self.v_proj, self.gate_proj = (
            nn.Linear(hidden_size, heads * head_dim, bias=False, **factory)
            for heads in (num_heads, self.num_kv_heads, self.num_kv_heads, num_heads)
        )
        self.q_norm = RmsNorm(head_dim, norm_eps, **factory)
        self.k_norm = RmsNorm(head_dim, norm_eps, **factory)
        self.out_proj = nn.Linear(num_heads * head_dim, hidden_size, bias=False, **factory)

    def _new_cache(
        self, batch_size: int, max_length: int | None, dtype: torch.dtype, device: torch.device
    ) -> AttentionCache:
        require_positive(max_length=max_length)
        shape = (batch_size, max_length or 0, self.num_kv_heads, self.head_dim)
        keys, values = (torch.empty(shape, dtype=dtype, device=device) for _ in range(2))
        lengths = torch.zeros(batch_size, dtype=torch.int32, device=device)
        return AttentionCache(keys, values, lengths)

    def _mix(
        self, x: Tensor, packing: Packing | None, cache: AttentionCache | None, cp_context: Any
    ) -> Tensor:
        q, k, v = (
            project(x).unflatten(2, (-1, self.head_dim))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary_dim:
            q, k = self._rotate(q, k, _positions(x, packing, cache, cp_context))

        tokens, left = x.shape[1], -1 if self.window is None else self.window - 1
        options: dict[str, Any] = {"causal": True, "window_size": (left, -1)}
        if cache is not None:
            require_cache_dtype(cache.keys, k)
            o = flash_attn_with_kvcache(
                q, cache.keys, cache.values, k, v, cache_seqlens=cache.lengths, **options
            )
            cache.lengths.add_(tokens)
        elif packing is not None:
            bounds = (packing.offsets, packing.offsets, tokens, tokens)
            o = flash_attn_varlen_func(
                q[0], k[0], v[0], *bounds, deterministic=self.deterministic, **options
            )[None]
        else:
            o = flash_attn_func(
                q, k, v, deterministic=self.deterministic, cp_context=cp_context, **options
            )
        gated: Tensor = sigmoidglu(self.gate_proj(x), o.flatten(2))
        return gated

    def _rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Turns channel i with channel i + rotary_dim / 2, in fp32."""
        half = self.rotary_dim // 2
        exponents = torch.arange(half, dtype=torch.float32, device=q.device) / -half
        angles = positions[:, :, None] * (self.rope_theta**exponents).repeat(2)
        turned: tuple[Tensor, Tensor] = apply_rotary_pos_emb(q, k, angles.cos(), angles.sin(), 2)
        return turned


def _positions(
    x: Tensor, packing: Packing | None, cache: AttentionCache | None, cp_context: Any
) -> Tensor:
    """Each token's place in its sequence, [B or 1, T]."""
    if cp_context is not None:
        of_shard: Tensor = cp_context.positions(x.shape[0], x.shape[1], x.device)
        return of_shard
    places = torch.arange(x.shape[1], device=x.device)[None]
    if cache is not None:
        return places + cache.lengths[:, None]
    return places if packing is None else places - packing.offsets[packing.ids]
