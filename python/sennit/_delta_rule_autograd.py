"""The delta rule as a node of torch's autograd graph. Imported once a gradient is first wanted."""

from typing import Any, cast

import torch

from . import _native
from ._autograd import gradient_requests, refuse_second_derivative, require_torch
from ._core.types import DELTA_RULE_INPUT_NAMES, DeltaRuleOptions, Inputs, Result


class ChunkDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Result, Result]:
        inputs, (ctx.op, options, output_final_state) = arguments[:9], arguments[9:]
        requests = (..., ... if output_final_state else None, None, ...)
        o, final_state, _, tape, _, ctx.route = _native.chunk_forward(
            ctx.op, inputs, options, requests
        )
        ctx.options = options
        ctx.save_for_backward(*inputs, tape)
        ctx.set_materialize_grads(False)
        return o, final_state

    @staticmethod
    def backward(ctx: Any, do: Any, dfinal_state: Any) -> tuple[Result, ...]:
        saved = ctx.saved_tensors
        inputs, recorded, incoming = saved[:9], (saved[9], ctx.route), (do, dfinal_state)
        requests = gradient_requests(ctx, 8)
        gradients = _native.chunk_backward(
            f"{ctx.op}_backward", inputs, ctx.options, recorded, incoming, requests, False
        )
        gradients = refuse_second_derivative(ctx.op, gradients, (*inputs, *incoming))
        return *gradients, None, None, None, None


def chunk(
    op: str, inputs: Inputs, options: DeltaRuleOptions, output_final_state: bool
) -> tuple[Result, Result]:
    require_torch(DELTA_RULE_INPUT_NAMES, inputs)
    apply: Any = ChunkDeltaRule.apply
    return cast("tuple[Result, Result]", apply(*inputs, op, options, output_final_state))
