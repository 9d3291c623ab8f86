"""A projection in fp32, which needs no fp32 product for an input in bf16."""

from typing import Any

import torch
from torch import Tensor

from .._core.autograd import first_order
from .._core.mode import is_invariant
from .._core.tracing import autocast_dtype
from .linear import product
from .ordered import linear_gradients, ordered_linear
from .plain import runs_eagerly

# With fewer, the casts cost more than the fp32 product.
_LEAST_TOKENS = 1024


def wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`linear(x.float(), weight.float())` for a matrix x. Gradients have the accuracy of x."""
    if is_invariant():
        return ordered_linear(x, weight, None, wide=True)
    is_exact = x.dtype == torch.bfloat16 and weight.dtype in (x.dtype, torch.float32)
    if not (runs_eagerly(x) and is_exact and len(x) >= _LEAST_TOKENS) or autocast_dtype(x):
        return torch.nn.functional.linear(x.float(), weight.float())
    apply: Any = _Wide.apply
    out: Tensor = apply(x, weight)
    return out


class _Wide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Three bf16 numbers hold all the bits of one in fp32.
        parts, rest = [weight.to(x.dtype)], weight
        for _ in range(0 if weight.dtype == x.dtype else 2):
            rest = rest - parts[-1]
            parts.append(rest.to(x.dtype))
        out = x.new_empty(len(x), len(parts), len(weight), dtype=torch.float32)
        product(out.flatten(1), x, torch.cat(parts).T)
        return out.sum(1)

    @staticmethod
    @first_order("a fused projection")
    def backward(ctx: Any, saved: Any, dy: Tensor) -> Any:
        x, weight = saved
        return linear_gradients(x, weight, dy, ctx.needs_input_grad)
