"""The group of ranks that share a batch, and the batch's packing."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.types import Array
from ._agreement import agreement, count_agreements, digest
from ._collectives import all_gather
from ._layout import Layout

_MOST_TOKENS = 2**30
_MOST_LAYOUTS = 16


class Ranks:
    """All of a `Context` that the operations across ranks need."""

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        cu_seqlens: Array | Sequence[int] | None = None,
        *,
        check: bool = True,
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("Context needs torch.distributed: call init_process_group first")
        if group == dist.GroupMember.NON_GROUP_MEMBER:  # type: ignore[comparison-overlap]
            raise ValueError("group does not include this process")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group has type {type(group).__name__}: expected a ProcessGroup, "
                "such as a DeviceMesh's get_group(), or None"
            )
        self.group, self.check = group, check
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._layouts: dict[object, Layout] = {}
        with self._sharing_errors():
            self.cu_seqlens = None if cu_seqlens is None else _read_offsets(cu_seqlens)
        self._packing = _summarize(self.cu_seqlens)

    def __repr__(self) -> str:
        return f"Context(rank={self.rank}, size={self.size}, cu_seqlens={self._packing})"

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's view of `x`, which holds the whole batch's tokens along `dim`."""
        with self._sharing_errors():
            length, rest = divmod(x.shape[dim], self.size)
            if rest:
                raise ValueError(
                    f"x has {x.shape[dim]} tokens along dim {dim}: "
                    f"pad it to a multiple of the {self.size} ranks"
                )
        return x.narrow(dim, self.rank * length, length)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """All ranks' shards, joined along `dim`. It is a collective, and has a backward."""
        with self.agree("Context.gather", x=x, dim=dim):
            x.size(dim)
        shards = all_gather(x, self.group)
        self._agree_on_backward("Context.gather", shards)
        return torch.cat(shards.unbind(), dim)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def positions(self, batch: int, length: int, device: torch.device | str = "cpu") -> Tensor:
        """Each token's position in its sequence, as int64, for a shard of [batch, length]."""
        with self._sharing_errors():
            return self._layout(batch, length, torch.device(device)).positions()

    def agree(self, name: str, /, **facts: object) -> AbstractContextManager[None]:
        """A collective block. If it raises on one rank, or `facts` differ, it raises on all.

        Facts are numbers, strings, tuples of them, or tensors, of which only the shape, the dtype,
        the kind of device and the need for a gradient count.
        """
        if not self.check:
            return nullcontext()
        return agreement(self.group, {"the call": name, "the packing": self._packing, **facts})

    def _agree_on_backward(self, name: str, result: Tensor) -> None:
        """Before the node that made `result` runs, the ranks check that it is the same call's.

        Otherwise a rank that has skipped a call or a backward would trade with another layer.
        """
        if not self.check or result.grad_fn is None:
            return
        call = f"the backward of {name} (the group's call {count_agreements(self.group)})"
        device = result.new_empty(0, dtype=torch.uint8)

        def compare(_: object) -> None:
            with self.agree(call, device=device):
                pass

        result.grad_fn.register_prehook(compare)

    def _sharing_errors(self) -> AbstractContextManager[None]:
        shares = self.check and not torch.compiler.is_compiling()
        return agreement(self.group, None) if shares else nullcontext()

    def _layout(self, batch: int, length: int, device: torch.device) -> Layout:
        key = (batch, length, device)
        if key not in self._layouts:
            if batch * length * self.size > _MOST_TOKENS:
                raise ValueError(
                    f"{self.size} shards of {[batch, length]} are too many tokens: "
                    f"expected at most {_MOST_TOKENS} in all"
                )
            if len(self._layouts) == _MOST_LAYOUTS:
                self._layouts.clear()
            shape = (batch, length)
            self._layouts[key] = Layout(self.cu_seqlens, self.rank, self.size, shape, device)
        return self._layouts[key]


def _read_offsets(cu_seqlens: Any) -> tuple[int, ...]:
    offsets = cu_seqlens.tolist() if hasattr(cu_seqlens, "tolist") else cu_seqlens
    if not isinstance(offsets, Sequence) or any(type(x) is not int for x in offsets):
        raise TypeError("cu_seqlens must be a list or a tensor of integers, with one dimension")
    if len(offsets) < 2 or offsets[0] != 0:
        raise ValueError(
            f"cu_seqlens starts with {list(offsets[:2])}: expected 0 and at least one more offset"
        )
    for before, after in pairwise(offsets):
        if after < before:
            raise ValueError(f"cu_seqlens has {after} after {before}: expected no decrease")
    return tuple(offsets)


def _summarize(offsets: tuple[int, ...] | None) -> str:
    if offsets is None:
        return "None"
    if len(offsets) <= 8:
        return str(list(offsets))
    return f"{len(offsets)} offsets with the digest {digest(str(offsets)):x}"
