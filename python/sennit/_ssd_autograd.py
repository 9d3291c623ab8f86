"""Mamba-2's scan as a node of torch's autograd graph. Imported once a gradient is first wanted."""

from typing import Any, cast

import torch

from . import _native
from ._autograd import refuse_second_derivative, require_torch
from ._core.types import SSD_INPUT_NAMES, Inputs, Result, SsdOptions


class MambaChunkScan(torch.autograd.Function):
    """Keeps the inputs and the tape, and neither result."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Result, Result]:
        inputs, (ctx.options, with_final_states) = arguments[:10], arguments[10:]
        out, final_states, _, tape, ctx.route = _native.ssd_forward(
            inputs, ctx.options, None, with_final_states, ...
        )
        ctx.save_for_backward(*inputs, tape)
        ctx.set_materialize_grads(False)
        return out, final_states

    @staticmethod
    def backward(ctx: Any, dout: Any, dfinal_states: Any) -> tuple[Result, ...]:
        saved = ctx.saved_tensors
        inputs, recorded, incoming = saved[:10], (saved[10], ctx.route), (dout, dfinal_states)
        wanted = ctx.needs_input_grad[:9]
        gradients = _native.ssd_backward(inputs, ctx.options, recorded, incoming, wanted)
        sources = (*inputs, *incoming)
        gradients = refuse_second_derivative("mamba_chunk_scan_combined", gradients, sources)
        return *gradients, None, None, None


def scan(inputs: Inputs, options: SsdOptions, with_final_states: bool) -> tuple[Result, Result]:
    require_torch(SSD_INPUT_NAMES, inputs)
    apply: Any = MambaChunkScan.apply
    return cast("tuple[Result, Result]", apply(*inputs, options, with_final_states))
