"""The first projections of a block, which all read one input."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.autograd import first_order
from . import plain
from .linear import Linear, Piece, Products, assemble, tensors_of

# Rows that start on a cache line suit the library's products and our tensor maps.
_PITCH = 64


class _Overlap(NamedTuple):
    """What a projection gives to an output."""

    linear: int
    rows: slice
    output: int
    columns: slice


def project(
    x: Tensor,
    projections: Sequence[plain.Projection],
    widths: Sequence[int] | None = None,
    fuse: bool = True,
) -> Sequence[Tensor]:
    """Each projection of x, or all of them side by side and cut into outputs of these widths.

    Fused, they are views of one buffer, and no gradient is joined or summed outside a product.
    """
    linears = plain.read(projections, x) if fuse else None
    if linears is not None:
        return project_linears(x, linears, widths)
    results = [plain.call(each, x) for each in projections]
    if widths is None:
        return results
    overlaps = _find_overlaps([y.shape[-1] for y in results], widths)
    parts: list[list[Tensor]] = [[] for _ in widths]
    for i, y in enumerate(results):
        own = [each for each in overlaps if each.linear == i]
        sizes = [each.rows.stop - each.rows.start for each in own]
        for j, part in enumerate(y.split(sizes, -1) if len(own) > 1 else [y]):
            parts[own[j].output].append(part)
    return [torch.cat(each, -1) if len(each) > 1 else each[0] for each in parts]


def project_linears(
    x: Tensor, linears: Sequence[Linear], widths: Sequence[int] | None
) -> Sequence[Tensor]:
    """For projections that `plain.read` gave."""
    cuts = tuple(widths or [len(each.weight) for each in linears])
    apply: Any = _Project.apply
    scales = [each.scale for each in linears]
    outputs: Sequence[Tensor] = apply(
        cuts, scales, x.to(linears[0].weight.dtype), *tensors_of(linears)
    )
    return outputs


def _find_overlaps(rows: Sequence[int], widths: Sequence[int]) -> list[_Overlap]:
    found = []
    for i, (first, last) in enumerate(pairwise([0, *accumulate(rows)])):
        for j, (left, right) in enumerate(pairwise([0, *accumulate(widths)])):
            start, end = max(first, left), min(last, right)
            if start < end:
                own, its = slice(start - first, end - first), slice(start - left, end - left)
                found.append(_Overlap(i, own, j, its))
    return found


_overlaps = functools.lru_cache(256)(_find_overlaps)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, widths: tuple[int, ...], scales: list[float], x: Tensor, *tensors: Any
    ) -> tuple[Tensor, ...]:
        linears, flat, total = assemble(tensors, scales), x.reshape(-1, x.shape[-1]), sum(widths)
        products, rows = Products(linears, x.dtype), tuple(len(each.weight) for each in linears)
        # A single output is no view, so that it may be changed in place.
        spare = 0 if len(widths) == 1 else -total % _PITCH
        whole = x.new_empty(*x.shape[:-1], total + spare)
        buffer = whole.view(len(flat), total + spare)
        low = products.low(flat)
        products.forward(flat, low, buffer.split_with_sizes((*rows, spare), 1)[:-1])
        ctx.sizes, ctx.scales, ctx.shape = (rows, widths), scales, x.shape
        needed = ctx.needs_input_grad[3:]
        ctx.save_for_backward(x if any(needed[0::4] + needed[2::4]) else None, low, *tensors)
        return (whole,) if len(widths) == 1 else whole.split_with_sizes((*widths, spare), -1)[:-1]

    @staticmethod
    @first_order("a fused projection")
    def backward(ctx: Any, saved: Any, *arriving: Tensor) -> Any:
        x, low, *tensors = saved
        x = None if x is None else x.reshape(-1, x.shape[-1])
        products = Products(assemble(tensors, ctx.scales), arriving[0].dtype)
        flat = [each.reshape(-1, each.shape[-1]) for each in arriving]
        pieces = [Piece(i, rows, flat[j][:, part]) for i, rows, j, part in _overlaps(*ctx.sizes)]
        d_low, needed = products.low_gradient(pieces), ctx.needs_input_grad
        dx = products.input_gradient(pieces, d_low).view(ctx.shape) if needed[2] else None
        return None, None, dx, *products.weight_gradients(pieces, x, low, d_low, needed[3:])
