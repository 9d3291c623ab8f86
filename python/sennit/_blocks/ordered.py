"""The forward products of `batch_invariant`, with one order of summation for each weight."""

from typing import Any

import torch
from torch import Tensor

from .._core.autograd import first_order
from .._ops.experts import LINEAR, linear
from .linear import product

# The adapters' `low` and what takes it to the outputs, or neither.
Term = tuple[Tensor | None, Tensor | None]


def ordered_product(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, term: Term = (None, None)
) -> None:
    """out = x weight^T + low adapter^T + bias, rounded once. Nothing is traced."""
    LINEAR.native.forward((x, weight, bias, *term, out.dtype != x.dtype), {"out": out})


def ordered_linear(x: Tensor, weight: Tensor, bias: Tensor | None, wide: bool = False) -> Tensor:
    """`linear` with autograd, in x's dtype or if `wide` in fp32. Autocast does not act on it."""
    apply: Any = _Linear.apply
    out: Tensor = apply(x.reshape(x.shape[:-1].numel(), x.shape[-1]), weight, bias, wide)
    return out.view(*x.shape[:-1], len(weight))


def linear_gradients(x: Tensor, weight: Tensor, dy: Tensor, wanted: Any) -> tuple[Any, Any]:
    """Those of x and the weight, with the accuracy of x."""
    dy, d_weight = dy.to(x.dtype), weight.new_empty(weight.shape) if wanted[1] else None
    if d_weight is not None and torch.compiler.is_compiling():
        d_weight = (dy.T @ x).to(weight.dtype)
    elif d_weight is not None:
        product(d_weight, dy.T, x)
    return dy @ weight.to(x.dtype) if wanted[0] else None, d_weight


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, wide: bool) -> Any:
        ctx.save_for_backward(x, weight)
        return linear(x, weight, bias, None, None, wide)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.compiler.is_compiling():
            return _go_back(ctx, ctx.saved_tensors, dy)
        return _go_back_once(ctx, dy)


def _go_back(ctx: Any, saved: Any, dy: Tensor) -> Any:
    (x, weight), wanted = saved, ctx.needs_input_grad
    return *linear_gradients(x, weight, dy, wanted), dy.sum(0) if wanted[2] else None, None


_go_back_once = first_order("a projection in batch_invariant")(_go_back)
