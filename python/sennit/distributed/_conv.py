"""The causal convolution across ranks. Each needs a halo: the W - 1 inputs before its shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.autograd import first_order
from .._core.types import Result
from ._arguments import Arguments, refuse_packing, tensor, whole_states
from ._collectives import Group, all_gather, sum_scatter
from ._layout import Layout
from ._ranks import Ranks


def conv(context: Ranks, function: Callable[..., Any], arguments: Arguments) -> Result:
    with context.agree(function.__name__, **arguments):
        layout, initial = _check(context, arguments)
    reach = initial.shape[2]
    apply: Any = _Edges.apply
    x, first, lasts = apply(arguments["x"], reach, context.group)
    context._agree_on_backward(function.__name__, lasts)
    # Channels last. Shards shorter than the halo are in it whole, so it has no gaps that matter.
    history = torch.cat([initial.mT, *lasts], 1)
    halo = history.narrow(1, layout.rank * lasts.shape[2], reach)

    shared = {name: arguments[name] for name in ("weight", "bias", "activation")}
    if not layout.packed:
        out = function(x, initial_states=halo.mT, **shared)
    else:
        # The operation takes either ids or initial states, so the first outputs are made again.
        count = first.shape[1]
        out = function(x, seq_idx=layout.ids(0, layout.length), **shared)
        window = torch.cat([halo, first], 1).mT
        out[..., :count] = function(window, seq_idx=layout.ids(-reach, count), **shared)[
            ..., reach:
        ]

    final, buffer = history[:, -reach:].mT, arguments["final_states_out"]
    if buffer is not None:
        buffer.copy_(final)
    if not arguments["return_final_states"]:
        return out
    return out, final.clone() if buffer is None else buffer


def _check(context: Ranks, arguments: Arguments) -> tuple[Layout, Tensor]:
    """Returns the layout and the initial states, which are zeros unless they are given."""
    refuse_packing(arguments, "seq_idx")
    x, weight = tensor(arguments, "x", 3), tensor(arguments, "weight", 2)
    (batch, channels, length), reach = x.shape, weight.shape[1] - 1
    if not 1 <= reach <= 3:
        raise ValueError(f"weight has shape {list(weight.shape)}: expected a width from 2 to 4")
    layout = context._layout(batch, length, x.device)
    wants_final = arguments["return_final_states"] or arguments["final_states_out"] is not None
    if layout.packed and (wants_final or arguments["initial_states"] is not None):
        raise ValueError(
            "cp_context has cu_seqlens, which excludes initial_states and return_final_states"
        )
    shape = (batch, channels, reach)
    initial = whole_states(arguments, "initial_states", shape, x.device)
    buffer = whole_states(arguments, "final_states_out", shape, x.device)
    if buffer is not None and buffer.dtype != x.dtype:
        raise ValueError(f"final_states_out is {buffer.dtype}: expected {x.dtype}, as x is")
    return layout, x.new_zeros(shape) if initial is None else initial.to(x.dtype)


class _Edges(torch.autograd.Function):
    """Returns x, its first tokens as [b, t, dim], and every rank's last ones as [size, b, t, dim].

    Plain slices would each cost the backward a tensor of x's size, and a sum of two such.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, reach: int, group: Group) -> tuple[Tensor, Tensor, Tensor]:
        ctx.reach, ctx.group = reach, group
        return x.detach(), x.mT[:, :reach].clone(), all_gather(x.mT[:, -reach:], group)

    @staticmethod
    @first_order("a convolution across ranks")
    def backward(
        ctx: Any, _: Any, dx: Tensor, dfirst: Tensor, dlasts: Tensor
    ) -> tuple[Tensor, None, None]:
        # dx is new, and ours alone: only the local convolution has seen this x.
        dx.mT[:, : ctx.reach] += dfirst
        dx.mT[:, -ctx.reach :] += sum_scatter(dlasts, ctx.group)
        return dx, None, None
