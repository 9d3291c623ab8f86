"""The products of projections that share an input x [N, H]. Their outputs lie side by side."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.mode import is_invariant
from .linear import Linear, Member, Piece
from .lora import BETA, Adapters
from .ordered import ordered_product
from .values import Values

# A product with so few rows costs a pass over x, and a copy of all the weights is then cheaper
# from this many tokens on. Both are shares of H.
_THIN_ROWS, _JOINED_TOKENS = 1 / 8, 1 / 4


class Overlap(NamedTuple):
    """What a projection gives to a part of the outputs."""

    member: int
    rows: slice
    part: int
    columns: slice


def find_overlaps(rows: Sequence[int], widths: Sequence[int]) -> list[Overlap]:
    found = []
    for i, (first, last) in enumerate(pairwise([0, *accumulate(rows)])):
        for j, (left, right) in enumerate(pairwise([0, *accumulate(widths)])):
            start, end = max(first, left), min(last, right)
            if start < end:
                own, its = slice(start - first, end - first), slice(start - left, end - left)
                found.append(Overlap(i, own, j, its))
    return found


_overlaps = functools.lru_cache(256)(find_overlaps)


class Gradient(NamedTuple):
    """That of all outputs, in pieces and perhaps as one matrix, and that of the adapters' `low`."""

    pieces: list[Piece]
    whole: Tensor | None
    low: Any


class Projections:
    """`shapes` has each one's rows, rank, scale and dropout."""

    def __init__(self, name: str, shapes: tuple[tuple[int, int, float, float], ...]) -> None:
        self.members = [
            Member._make([*(f"{name} {i} {x}" for x in ("weight", "bias", "down", "up")), *shape])
            for i, shape in enumerate(shapes)
        ]
        self.rows = tuple(each.rows for each in self.members)
        self.width, self.weights = sum(self.rows), [each.weight for each in self.members]
        self.biases = [each.bias for each in self.members]
        has_adapters = any(each.rank for each in self.members)
        self.adapters = Adapters(name, self.members) if has_adapters else None
        # The tensors whose gradients read x.
        self.readers = frozenset([*self.weights, *(each.down for each in self.members)])

    def _apart(self, joined: Tensor, dim: int) -> Sequence[Tensor]:
        return joined.split_with_sizes(self.rows, dim) if len(self.rows) > 1 else [joined]

    def _joined(self, values: Values, tokens: int) -> Tensor | None:
        """All the weights as one, where that pays. It is never saved, as sharding frees them."""
        if len(self.rows) < 3:
            return None
        size = values[self.weights[0]].shape[1]
        pays = min(self.rows) <= _THIN_ROWS * size and tokens >= _JOINED_TOKENS * size
        return torch.cat([values[name] for name in self.weights]) if pays else None

    def forward(self, values: Values, x: Tensor, out: Tensor) -> None:
        """Adapters have been prepared."""
        has_bias = not values.keys().isdisjoint(self.biases)
        joined = None if has_bias else self._joined(values, x.shape[0])
        if is_invariant():
            self._forward_in_order(values, x, out, joined)
            return
        if joined is not None and self.adapters is None:
            torch.mm(x, joined.T, out=out)
            return
        outputs = dict(zip(self.members, self._apart(out, 1), strict=True))
        if self.adapters is not None:
            self.adapters.forward(values, outputs)
        if joined is not None:
            out.addmm_(x, joined.T, beta=BETA)
            return
        for member, y in outputs.items():
            weight, bias = values[member.weight].T, values.get(member.bias)
            if self.adapters is not None:
                y.addmm_(x, weight, beta=BETA)
                if bias is not None:
                    y += bias
            elif bias is None:
                torch.mm(x, weight, out=y)
            else:
                torch.addmm(bias, x, weight, out=y)

    def _forward_in_order(self, values: Values, x: Tensor, out: Tensor, joined: Any) -> None:
        low, ups = (None, None) if self.adapters is None else self.adapters.term(values)
        if joined is not None:
            ordered_product(out, x, joined, None, (low, ups))
            return
        shares = [None] * len(self.rows) if ups is None else self._apart(ups, 0)
        for member, y, up in zip(self.members, self._apart(out, 1), shares, strict=True):
            ordered_product(y, x, values[member.weight], values.get(member.bias), (low, up))

    def receive(self, values: Values, parts: Sequence[Tensor]) -> Gradient:
        """From the gradients [N, width] of parts into which the outputs were cut."""
        whole, widths = None, tuple([part.shape[1] for part in parts])
        if len(parts) == 1:
            whole, parts, widths = parts[0], self._apart(parts[0], 1), self.rows
        if widths == self.rows:
            pieces = list(map(Piece, self.members, parts))
        else:
            overlaps = _overlaps(self.rows, widths)
            pieces = [Piece(self.members[i], parts[j][:, its], own) for i, own, j, its in overlaps]
        return Gradient(pieces, whole, self.adapters and self.adapters.low_gradient(values, pieces))

    def input_gradient(self, values: Values, dy: Gradient) -> Tensor:
        dx: Any = self.adapters and self.adapters.input_gradient(values, dy.low)
        joined = None if dy.whole is None else self._joined(values, dy.whole.shape[0])
        terms: Any = [(dy.whole, joined)]
        if joined is None:
            terms = [(each.gradient, each.of(values[each.member.weight])) for each in dy.pieces]
        for gradient, weight in terms:
            dx = gradient.mm(weight) if dx is None else dx.addmm_(gradient, weight)
        return dx  # type: ignore[no-any-return]

    def weight_gradients(self, values: Values, x: Any, dy: Gradient, wanted: Values) -> Values:
        """x may be None if none of `readers` is wanted."""
        found: Values = {}
        if self.adapters is not None:
            found = self.adapters.weight_gradients(values, x, dy.pieces, dy.low, wanted)
        is_joined = dy.whole is not None and all(map(wanted.__contains__, self.weights))
        if dy.whole is not None and is_joined:
            found.update(zip(self.weights, self._apart(dy.whole.T.mm(x), 0), strict=True))

        def place(piece: Piece, name: str) -> Tensor:
            if name not in found:
                found[name] = piece.gradient.new_empty(values[name].shape)
            return piece.of(found[name])

        for piece in dy.pieces:
            if piece.member.weight in wanted and not is_joined:
                torch.mm(piece.gradient.T, x, out=place(piece, piece.member.weight))
            if piece.member.bias in wanted:
                torch.sum(piece.gradient, 0, out=place(piece, piece.member.bias))
        return found


_projections = functools.lru_cache(256)(Projections)


def take(name: str, linears: Sequence[Linear], values: Values) -> Projections:
    """Puts their tensors among the values."""
    shapes = [
        (weight.size(0), 0 if down is None else down.size(0), scale, dropout)
        for weight, _, down, _, scale, dropout in linears
    ]
    projections = _projections(name, tuple(shapes))
    for member, (weight, bias, down, up, _, _) in zip(projections.members, linears, strict=True):
        values[member.weight] = weight
        if bias is not None:
            values[member.bias] = bias
        if member.rank:
            values[member.down], values[member.up] = down, up
    return projections
