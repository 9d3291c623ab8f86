"""KDA as a node of torch's autograd graph. Imported once a gradient is first wanted."""

from typing import Any, cast

import torch

from . import _native
from ._autograd import gradient_requests, refuse_second_derivative, require_torch
from ._types import KDA_INPUT_NAMES, Inputs, KdaOptions, Result


class ChunkKDA(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Result, Result]:
        inputs, (options, output_final_state) = arguments[:9], arguments[9:]
        requests = (..., ... if output_final_state else None, None, ...)
        o, final_state, _, tape, _, ctx.route = _native.chunk_forward(
            "chunk_kda", inputs, options, requests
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
            "chunk_kda_backward", inputs, ctx.options, recorded, incoming, requests, False
        )
        gradients = refuse_second_derivative("chunk_kda", gradients, (*inputs, *incoming))
        return *gradients, None, None, None


def chunk_kda(
    inputs: Inputs, options: KdaOptions, output_final_state: bool
) -> tuple[Result, Result]:
    require_torch(KDA_INPUT_NAMES, inputs)
    results = ChunkKDA.apply(*inputs, options, output_final_state)  # type: ignore[no-untyped-call]
    return cast("tuple[Result, Result]", results)
