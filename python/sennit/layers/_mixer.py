"""The call that every layer takes, and its checks."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from .._core.mode import forbid
from .._ops.layer import packing
from ._cache import AttentionCache, RecurrentCache

CacheT = TypeVar("CacheT", RecurrentCache, AttentionCache)


@dataclass(frozen=True)
class Packing:
    """Sequences that lie one after another in a batch of 1.

    Attributes:
        offsets: int32 [N + 1].
        ids: int32 [1, T], each token's sequence. Tokens past the last offset have the id -1.
    """

    offsets: Tensor
    ids: Tensor


class Mixer(nn.Module, Generic[CacheT]):
    """The base of the four layers."""

    _cache_type: type[CacheT]
    out_proj: nn.Linear

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        *,
        cache: CacheT | None = None,
        cp_context: Any = None,
    ) -> Tensor:
        """Mixes each token with those before it. The last three arguments exclude each other.

        Args:
            x: [B, T, hidden_size].
            cu_seqlens: The N + 1 offsets of packed sequences, on x's device. They start at 0, and
                count through the rows laid end to end. They end at B * T, unless B is 1: then the
                tokens past the last are padding.
            cache: From `new_cache`. The tokens follow those that it has seen, and are added to it.
                Gradients must be disabled.
            cp_context: A `sennit.distributed.Context`, if x is one rank's shard.

        Returns:
            [B, T, hidden_size].
        """
        forbid("sennit.layers project with torch's products")
        with _sharing_errors(cp_context):
            self._check(x, cu_seqlens, cache, cp_context)
        if cu_seqlens is None:
            mixed = self._mix(x, None, cache, cp_context)
        else:
            batch, tokens, _ = x.shape
            offsets, ids, verdict = packing(cu_seqlens, batch, tokens)
            mixed = self._mix(x.flatten(0, 1)[None], Packing(offsets, ids[None]), None, None)
            mixed = torch.unflatten(mixed[0], 0, (batch, tokens)) + verdict[0]
        out: Tensor = self.out_proj(mixed)
        return out

    def new_cache(
        self, batch_size: int, max_length: int | None = None, dtype: torch.dtype | None = None
    ) -> CacheT:
        """An empty cache on the layer's device.

        Args:
            batch_size: The rows of x in each call.
            max_length: The most tokens that a row will see. Only attention needs it.
            dtype: That of the activations. By default it is autocast's, if that is on now, and
                else the weights'.
        """
        require_positive(batch_size=batch_size)
        device = self.out_proj.weight.device
        if dtype is None and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        return self._new_cache(batch_size, max_length, dtype or self.out_proj.weight.dtype, device)

    def _mix(
        self, x: Tensor, packing: Packing | None, cache: CacheT | None, cp_context: Any
    ) -> Tensor:
        """The input of `out_proj`."""
        raise NotImplementedError

    def _new_cache(
        self, batch_size: int, max_length: int | None, dtype: torch.dtype, device: torch.device
    ) -> CacheT:
        raise NotImplementedError

    def _check(
        self, x: Tensor, cu_seqlens: Tensor | None, cache: CacheT | None, cp_context: Any
    ) -> None:
        if x.ndim != 3 or x.shape[2] != self.hidden_size:
            raise ValueError(f"x has shape {list(x.shape)}: expected [B, T, {self.hidden_size}]")
        if cp_context is not None and cu_seqlens is not None:
            raise ValueError("cu_seqlens is given with cp_context: pass the offsets to the Context")
        if cu_seqlens is not None:
            _check_offsets(cu_seqlens, x)
        if cache is None:
            return
        if not isinstance(cache, self._cache_type):
            raise TypeError(
                f"cache has type {type(cache).__name__}: expected the "
                f"{self._cache_type.__name__} from this layer's new_cache"
            )
        if cu_seqlens is not None or cp_context is not None:
            raise NotImplementedError(
                "a cache takes neither cu_seqlens nor cp_context: "
                "run each prompt alone, on cache.rows(i, i + 1)"
            )
        if cache.batch_size != x.shape[0]:
            raise ValueError(f"x has {x.shape[0]} rows, but the cache has {cache.batch_size}")
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a call with a cache has no backward: "
                "make it under torch.no_grad() or torch.inference_mode()"
            )


def _sharing_errors(cp_context: object) -> AbstractContextManager[None]:
    """A rank that raised alone would leave the others waiting."""
    if cp_context is None:
        return nullcontext()
    from ..distributed import Context

    if not isinstance(cp_context, Context):
        raise TypeError(
            f"cp_context has type {type(cp_context).__name__}: "
            "expected a sennit.distributed.Context"
        )
    return cp_context._sharing_errors()


def _check_offsets(cu_seqlens: object, x: Tensor) -> None:
    if not isinstance(cu_seqlens, Tensor):
        raise TypeError(f"cu_seqlens has type {type(cu_seqlens).__name__}: expected a tensor")
    if cu_seqlens.device != x.device:
        raise ValueError(f"cu_seqlens is on {cu_seqlens.device}, but x is on {x.device}")


def require_positive(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} is {size!r}: expected a positive integer")


def require_head_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size not in range(8, 257, 8):
            raise ValueError(f"{name} is {size!r}: expected a multiple of 8 from 8 to 256")


def require_groups(name: str, heads: int, of_name: str, groups: int) -> None:
    require_positive(**{name: heads, of_name: groups})
    if heads % groups:
        raise ValueError(f"{name} is {heads}: expected a multiple of {of_name}, which is {groups}")
