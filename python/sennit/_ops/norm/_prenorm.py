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
    has_second = d_out.dtype != total.dtype and not is_traced(total)
    picks = [
        int(has_second and dtype == d_out.dtype) if needed else None
        for needed, dtype in zip((for_x, for_residual), ctx.dtypes, strict=True)
    ]
    wanted = 0 in picks, for_weight, for_bias, 1 in picks
    first, d_weight, d_bias, second = run_backward(ctx.signature, ctx, arguments, incoming, wanted)
    dx, d_residual = (None if pick is None else (first, second)[pick] for pick in picks)
    return dx, d_weight, d_bias, d_residual


class _Prenorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Results:
        *arguments, ctx.signature = given
        x, weight, bias, residual, eps, centered, in_fp32, out_dtype = arguments
        is_summed = residual is not None or in_fp32
        buffers: Buffers = {}
        out, total = ctx.signature.native.forward((*arguments, is_summed), buffers)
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
    *given, prenorm = arguments
    x, _, _, residual, *_ = given
    is_dense = x.is_contiguous() and (residual is None or residual.is_contiguous())
    return _apply(*given, signature) if prenorm and is_dense else None
