"""The products of projections that share an input, each with or without a LoRA adapter."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

TENSORS = 4


class Linear(NamedTuple):
    """y = x weight^T + bias + scale (x down^T) up^T. The adapter may have another dtype than x."""

    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0


class Piece(NamedTuple):
    """The gradient [N, rows] of some of a projection's outputs."""

    linear: int
    rows: slice
    gradient: Tensor


def tensors_of(linears: Sequence[Linear]) -> Iterator[Any]:
    return (tensor for linear in linears for tensor in linear[:TENSORS])


def assemble(tensors: Sequence[Any], scales: Sequence[float]) -> list[Linear]:
    """The inverse of `tensors_of`."""
    starts = range(0, len(tensors), TENSORS)
    return [
        Linear._make((*tensors[i : i + TENSORS], scale))
        for i, scale in zip(starts, scales, strict=True)
    ]


class Products:
    """All adapters share one product with x, whose result `low` is [N, the sum of their ranks]."""

    def __init__(self, linears: Sequence[Linear], dtype: torch.dtype) -> None:
        self.linears, self.down = linears, None
        downs = [each.down for each in linears if each.down is not None]
        if downs:
            self.down = (torch.cat(downs) if len(downs) > 1 else downs[0]).to(dtype)
            self.ups: list[Any] = [x.up if x.up is None else x.up.to(dtype) for x in linears]
            ends = list(accumulate(0 if x.down is None else len(x.down) for x in linears))
            self.ranks = [slice(*span) for span in zip([0, *ends], ends, strict=False)]

    def low(self, x: Tensor) -> Tensor | None:
        return None if self.down is None else x.mm(self.down.T)

    def forward(self, x: Tensor, low: Any, outputs: Sequence[Tensor]) -> None:
        """Fills one [N, rows] tensor for each projection."""
        for i, ((weight, bias, _, up, scale), y) in enumerate(
            zip(self.linears, outputs, strict=True)
        ):
            if up is not None:  # The base product adds to the adapter's, so y is written twice.
                torch.mm(low[:, self.ranks[i]], self.ups[i].T, out=y)
                y.addmm_(x, weight.T, beta=scale)
                if bias is not None:
                    y += bias
            elif bias is None:
                torch.mm(x, weight.T, out=y)
            else:
                torch.addmm(bias, x, weight.T, out=y)

    def low_gradient(self, pieces: Sequence[Piece]) -> Tensor | None:
        if self.down is None:
            return None
        d_low = self.down.new_zeros(len(pieces[0].gradient), len(self.down))
        for i, rows, dy in pieces:
            if self.ups[i] is not None:
                d_low[:, self.ranks[i]].addmm_(dy, self.ups[i][rows], alpha=self.linears[i].scale)
        return d_low

    def input_gradient(self, pieces: Sequence[Piece], d_low: Any) -> Tensor:
        dx: Any = None if self.down is None else d_low.mm(self.down)
        for i, rows, dy in pieces:
            weight = self.linears[i].weight[rows]
            dx = dy.mm(weight) if dx is None else dx.addmm_(dy, weight)
        return dx  # type: ignore[no-any-return]

    def weight_gradients(
        self, pieces: Sequence[Piece], x: Any, low: Any, d_low: Any, needed: Sequence[bool]
    ) -> list[Tensor | None]:
        """In the order of `tensors_of`, as is `needed`. The pieces cover every output."""
        new = pieces[0].gradient.new_empty
        gradients: list[Any] = [
            new(tensor.shape) if wanted and place % TENSORS != 2 else None
            for place, (tensor, wanted) in enumerate(
                zip(tensors_of(self.linears), needed, strict=True)
            )
        ]
        for i, rows, dy in pieces:
            d_weight, d_bias, _, d_up = gradients[TENSORS * i : TENSORS * (i + 1)]
            if d_weight is not None:
                torch.mm(dy.T, x, out=d_weight[rows])
            if d_bias is not None:
                torch.sum(dy, 0, out=d_bias[rows])
            if d_up is not None:
                d_up[rows].addmm_(dy.T, low[:, self.ranks[i]], beta=0, alpha=self.linears[i].scale)
        if any(needed[2::TENSORS]):
            d_down = d_low.T.mm(x)
            for i, ranks in enumerate(self.ranks):
                gradients[TENSORS * i + 2] = d_down[ranks] if needed[TENSORS * i + 2] else None
        return gradients
