"""An MLP whose activation lies in the ends of our own Hopper products, as do its adapters."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.signature import NATIVE
from .block import Block
from .linear import Linear
from .projections import Projections
from .values import Values

_UP, _DOWN = NATIVE["mlp_up"], NATIVE["mlp_down_gradients"]

# Tokens times the inner width. With fewer, the library's smaller tiles fill the GPU better.
_LEAST_ELEMENTS = 6 * 2**20
_MOST_TOKENS, _MOST_WIDTH = 2**24 - 1, 2**20


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def is_tuned(x: Tensor, first: Sequence[Linear], last: Linear) -> bool:
    tokens, (width, inner) = x.shape[:-1].numel(), last.weight.shape
    if tokens * inner < _LEAST_ELEMENTS or tokens > _MOST_TOKENS or last.weight.itemsize != 2:
        return False
    ranks = (
        sum(len(each.down) for each in some if each.down is not None) for some in (first, [last])
    )
    return (
        all(n % 8 == 0 and n <= _MOST_WIDTH for n in (x.shape[-1], width, inner, *ranks))
        and min(x.shape[-1], width) > 0
        and all(each.bias is None for each in first)
        and _is_hopper(x.device)
        and os.environ.get("SENNIT_ROUTE", "") in ("", "hopper")
    )


class TunedMlp(Block):
    """It has all but a scan. With a gate its activation is SiLU, and else the squared ReLU."""

    first: Projections
    last: Projections

    def forward(self, values: Values, taped: bool) -> Any:
        first, last, x = self.first, self.last, self._matrix(values["input"])
        gated = len(first.members) > 1
        term: list[Tensor | None] = [None] * (1 + len(first.members))
        if first.adapters is not None:
            first.adapters.prepare(values, x)
            low, ups = first.adapters.term(values)
            term = [low, *ups.split_with_sizes(first.rows)]
        no_up = [] if gated else [None]
        tensors = x, *map(values.get, first.weights), *no_up, *term, *no_up
        values["h"], values["projected"] = _UP.forward((*tensors, not gated, taped))
        if last.adapters is not None:
            last.adapters.prepare(values, values["h"])
        return x.new_empty((*self.leading, last.width))

    def backward(self, values: Values, arriving: Sequence[Any], wanted: Values) -> Values:
        last, projected = self.last, values["projected"]
        if last.members[0].dropout:  # Its adapter's share of the gradient passes through a mask.
            parts = projected.view(*self.leading, -1).chunk(len(self.parts), -1)
            values = values | dict(zip(self.parts, parts, strict=True))
            return super().backward(values, arriving, wanted)
        d_out = self._matrix(*arriving)
        dy, reads = last.receive(values, [d_out]), not last.readers.isdisjoint(wanted)
        term = (None, None) if last.adapters is None else (dy.low, values[last.adapters.down])
        tensors = d_out, values[last.weights[0]], projected, *term
        d_projected, h = _DOWN.forward((*tensors, len(self.parts) == 1, reads))
        found = last.weight_gradients(values, h, dy, wanted)
        del h
        start = Block(self.leading, self.first, self.parts)
        return found | start.backward(values, [d_projected.view(*self.leading, -1)], wanted)
