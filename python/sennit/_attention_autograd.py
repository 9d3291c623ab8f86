"""Attention as a node of torch's autograd graph. Imported once a gradient is first wanted."""

from typing import Any, cast

import torch

from . import _native
from ._autograd import gradient_requests, refuse_second_derivative, require_torch
from ._core.types import AttentionOptions, Inputs, Result

_NAMES = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Result, Result]:
        inputs, (ctx.op, ctx.options) = arguments[:-1], arguments[-1]
        out, lse, ctx.route = _native.attention_forward(ctx.op, inputs, ctx.options, True)
        ctx.save_for_backward(*inputs, out, lse)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Any, _d_lse: Any) -> tuple[Result, ...]:
        saved = ctx.saved_tensors
        inputs, given = saved[:-2], (*saved[-2:], d_out)
        gradients: tuple[Result, ...] = (None, None, None)
        if d_out is not None:
            requests = gradient_requests(ctx, 3)
            gradients = _native.attention_backward(
                f"{ctx.op}_backward", inputs, ctx.options, given, requests, ctx.route
            )
            gradients = refuse_second_derivative(ctx.op, gradients, (*inputs, d_out))
        return gradients + (None,) * (len(inputs) - 2)


def attend(op: str, inputs: Inputs, options: AttentionOptions) -> tuple[Result, Result]:
    require_torch(_NAMES[: len(inputs)], inputs)
    results = Attention.apply(*inputs, (op, options))  # type: ignore[no-untyped-call]
    return cast("tuple[Result, Result]", results)
