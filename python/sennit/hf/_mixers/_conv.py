"""The short convolution that every mixer has, and LFM2's mixer, which is little else."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import sennit

from ..._blocks import plain
from ..._blocks.values import Values, present
from ._frame import Call, Mixer, wants_gradient


def convolve(conv: Any, x: Tensor, activation: str | None, call: Call) -> Tensor:
    """Takes and returns [B, T, channels]. Pads count as zeros."""
    weight, bias = _weights(conv)
    x, memory, width = call.masked(x).mT, call.memory, weight.shape[1]
    initial = None
    if memory is not None and memory.past:
        columns, idle = memory.columns(), call.idle
        if idle is not None:
            x = _carry_over(columns, x, idle)
        elif x.shape[2] == 1 and memory.in_place and not wants_gradient(x, columns, weight, bias):
            memory.count_step()
            step: Tensor = sennit.causal_conv1d_update(x, columns, weight, bias, activation)
            return step.mT
        # A copy, since the cache overwrites its own. One that records its past may hold fewer.
        initial = pad(columns, (width - 1, 0))[:, :, 1 - width :].to(x.dtype)
    out: Tensor = sennit.causal_conv1d_fn(
        x, weight, bias, call.batch.ids, initial, activation=activation, **call.batch.sharing()
    )
    if memory is not None:
        memory.append(x, width)
    return out.mT


def postponed(
    conv: Any, x: Tensor, activation: str | None, call: Call, *others: Tensor | None
) -> Values | None:
    """The convolution's values, if it is to run with its scan as one node. That takes `others`."""
    batch, memory = call.batch, call.memory
    if not call.fuse or batch.context is not None or batch.restarts is not None:
        return None
    if not wants_gradient(x) or (memory is not None and (memory.past or memory.records)):
        return None
    if not plain.runs_eagerly(x) or x.dtype != plain.product_dtype(x):
        return None
    if (values := filter_of(conv, activation, call, *others)) is not None:
        values["mixed"] = call.masked(x)
        if memory is not None:
            memory.append(values["mixed"].mT, values["conv_weight"].shape[1])
    return values


def filter_of(conv: Any, activation: str | None, call: Call, *others: Any) -> Values | None:
    """None unless a block's node may take them and the `others`."""
    weight, bias = _weights(conv)
    if activation is None or not plain.are_plain(weight, bias, *others):
        return None
    return present(conv_weight=weight, conv_bias=bias, seq_idx=call.batch.ids)


def _weights(conv: Any) -> tuple[Tensor, Tensor | None]:
    """The module is not called, so accelerate's hook must be told to fetch offloaded weights."""
    hook = vars(conv).get("_hf_hook")
    if hook is not None:
        hook.pre_forward(conv)
    weight, bias = plain.parameter(conv, "weight").squeeze(1), plain.parameter(conv, "bias")
    if hook is not None:
        hook.post_forward(conv, ())
    return weight, bias


def _carry_over(columns: Tensor, x: Tensor, idle: Tensor) -> Tensor:
    """Moves the cached columns past the pads at the start of x, up to its first real token."""
    held, pads = columns.shape[2], idle.sum(1, keepdim=True)
    joined = torch.cat([columns.mT.to(x.dtype), x.mT], 1)
    place = torch.arange(joined.shape[1], device=x.device)
    source = torch.where(place < held + pads, place - pads, place)[..., None]
    moved = joined.gather(1, source.clamp(min=0).expand_as(joined)).masked_fill(source < 0, 0).mT
    columns.copy_(moved[:, :, :held])
    return moved[:, :, held:]


def _lfm2(mixer: Any, x: Tensor, call: Call) -> Tensor:
    before, after, x = mixer.in_proj(x).chunk(3, -1)
    out: Tensor = mixer.out_proj(after * convolve(mixer.conv, before * x, None, call))
    return out


LFM2 = Mixer(_lfm2, ("in_proj", "out_proj"), conv="conv")
