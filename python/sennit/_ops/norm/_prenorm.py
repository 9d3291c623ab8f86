"""The eager node of a norm that also returns its sum, which does what no operator may.

It saves the sum and not its terms, gives both terms one gradient, and hands a lone x on uncopied.
"""

from typing import Any

import torch

from ..._core import autograd
from ..._core.signature import Signature
from ..._core.tracing import is_traced
from ..._core.types import Arguments, Buffers, Results
from ..._core.with_torch import run_backward


def _gradients(ctx: Any, arguments: Arguments, incoming: Results, wanted: Arguments) -> Results:
    """A term with the dtype of a narrower output gets a second gradient. Autograd casts others."""
    (total, *_), (d_out, _) = arguments, incoming
    for_x, for_weight, for_bias, for_residual = wanted
    if d_out.dtype == total.dtype or is_traced(total):
        second_x = second_residual = False
    else:
        second_x, second_residual = (dtype == d_out.dtype for dtype in ctx.dtypes)
    for_first = (for_x and not second_x) or (for_residual and not second_residual)
    for_second = (for_x and second_x) or (for_residual and second_residual)
    wanted = for_first, for_weight, for_bias, for_second
    first, d_weight, d_bias, second = run_backward(ctx.signature, ctx, arguments, incoming, wanted)
    dx, d_residual = second if second_x else first, second if second_residual else first
    return dx if for_x else None, d_weight, d_bias, d_residual if for_residual else None


class _Prenorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Results:
        x, weight, bias, residual, arguments, ctx.signature = given
        eps, centered, in_fp32, out_dtype = settings = arguments[4:8]
        is_summed = residual is not None or in_fp32
        buffers: Buffers = {}
        out, total = ctx.signature.native.forward((*given[:4], *settings, is_summed), buffers)
        total = total if is_summed else x
        ctx.route, ctx.route_setting = buffers["route"], ""
        ctx.dtypes = x.dtype, getattr(residual, "dtype", None)
        saved = total, weight, bias, None, eps, centered, False, out_dtype or x.dtype, True
        autograd.save(ctx, ctx.signature, saved, (out, total), None)
        return out, total

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> Results:
        return autograd.go_back(ctx, ctx.signature, arriving, _gradients)


_apply = autograd.bare_apply(_Prenorm)


def node(signature: Signature, arguments: Arguments) -> Results | None:
    """A gradient has its input's order of axes, which the sum shows only for contiguous terms."""
    x, weight, bias, residual, _, _, _, _, prenorm = arguments
    is_dense = x.is_contiguous() and (residual is None or residual.is_contiguous())
    return _apply(x, weight, bias, residual, arguments, signature) if prenorm and is_dense else None
