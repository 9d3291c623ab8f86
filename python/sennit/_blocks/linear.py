"""A projection as it is read from a module, and the product that all others go through."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    """y = x weight^T + bias + scale (dropout(x) down^T) up^T. The adapter may have any dtype."""

    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0


class Member(NamedTuple):
    """One of the projections that share an input. It has the names of a `Linear`'s tensors."""

    weight: str
    bias: str
    down: str
    up: str
    rows: int
    rank: int
    scale: float
    dropout: float


class Piece(NamedTuple):
    """The gradient [N, rows] of a member's outputs: all of them, or these rows."""

    member: Member
    gradient: Tensor
    rows: slice | None = None

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows]


def product(out: Tensor, a: Tensor, b: Tensor, adds: bool = False, scale: float = 1.0) -> None:
    """`out` may be fp32 beside operands of 16 bits. Autocast leaves a call with `out` alone."""
    options: dict[str, Any] = {"out": out}
    if out.dtype != a.dtype:
        if out.is_cuda and out.dtype == torch.float32 and a.itemsize == 2:
            options["out_dtype"] = out.dtype
        else:
            a, b = a.to(out.dtype), b.to(out.dtype)
    if adds or scale != 1:
        torch.addmm(out, a, b, beta=int(adds), alpha=scale, **options)
    else:
        torch.mm(a, b, **options)
