"""The two collectives that carry tensors between ranks, with their gradients."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def all_to_all(parts: Tensor, group: Group) -> Tensor:
    """Sends `parts[r]` to rank r. Entry r of the result comes from rank r."""
    return cast("Tensor", cast("Any", _AllToAll.apply)(parts, group))


def all_gather(x: Tensor, group: Group) -> Tensor:
    """Stacks the ranks' tensors. Each rank's gradient is the sum of what all ranks give it."""
    return cast("Tensor", cast("Any", _AllGather.apply)(x, group))


def sum_scatter(parts: Tensor, group: Group) -> Tensor:
    """The sum over the ranks of `parts[rank]`, added up in fp32 at least and in a fixed order."""
    return all_to_all(parts, group).sum(0, dtype=parts.dtype)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Group) -> Tensor:
        ctx.group = group
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor, None]:
        return all_to_all(gradient, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        gathered = x.new_empty(dist.get_world_size(group), *x.shape)
        dist.all_gather(list(gathered), x.contiguous(), group=group)
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor, None]:
        return sum_scatter(gradient, ctx.group), None
