"""The convolution and the norm in torch's autograd graph. Imported once a gradient is first wanted.

Each node keeps its inputs, and nothing else.
"""

from types import EllipsisType
from typing import Any

import torch

from . import _native
from ._autograd import refuse_second_derivative, require_torch, require_writable
from ._types import Array, Inputs, NormOptions, Result


class CausalConv1d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Result, Result]:
        inputs, (ctx.silu, request) = arguments[:5], arguments[5:]
        out, final_states, ctx.route = _native.conv_forward(inputs, ctx.silu, request)
        ctx.save_for_backward(*inputs)
        return out, final_states

    @staticmethod
    def backward(ctx: Any, dout: Any, dfinal_states: Any) -> tuple[Result, ...]:
        inputs, incoming, wanted = ctx.saved_tensors, (dout, dfinal_states), ctx.needs_input_grad
        gradients = _native.conv_backward(inputs, ctx.silu, ctx.route, incoming, wanted[:4])
        gradients = refuse_second_derivative("causal_conv1d_fn", gradients, (*inputs, *incoming))
        return *gradients, None, None, None


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Result:
        inputs, ctx.options = arguments[:4], arguments[4]
        out, ctx.route = _native.norm_forward(inputs, ctx.options)
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Result, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[:4]
        gradients = _native.norm_backward(inputs, ctx.options, ctx.route, dout, wanted)
        return *refuse_second_derivative("rmsnorm_fn", gradients, (*inputs, dout)), None


def convolve(
    inputs: Inputs, silu: bool, request: Array | EllipsisType | None
) -> tuple[Result, Result]:
    """`request` is a buffer for the final states, `...` for a new one, or None."""
    buffer: Any = None if request is ... else request
    names = "x", "weight", "bias", "initial_states", "seq_idx", "final_states_out"
    require_torch(names, (*inputs, buffer))
    require_writable(final_states_out=buffer)
    apply: Any = CausalConv1d.apply
    out, final_states = apply(*inputs, silu, None if request is None else ...)
    if buffer is None:
        return out, final_states
    # A node with two results may not write into a view, and a cache's slot usually is one.
    given, needed = (_native.describe("final_states_out", x) for x in (buffer, final_states))
    if given != needed:
        raise ValueError(f"final_states_out is {given}: expected {needed}")
    return out, buffer.copy_(final_states)


def normalize(inputs: Inputs, options: NormOptions) -> Result:
    require_torch(("x", "weight", "bias", "z"), inputs)
    apply: Any = RmsNorm.apply
    return apply(*inputs, options)
