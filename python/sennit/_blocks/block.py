"""A block of a layer, or a stretch of one, as a single autograd node.

In order, it may have first projections of the value "input", a convolution with its scan, an
activation or a gated norm, and a last projection. The results of the convolution and of the
activation are never saved.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.autograd import bare_apply, first_order
from .._core.program import Tensors
from .._core.replay import replayed
from .convolved import Scan
from .projections import Projections
from .values import Bound, Values

# Rows that start on a cache line suit the library's products and our tensor maps.
_PITCH = 64

_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class Block(NamedTuple):
    """
    Attributes:
        parts: The name and the last dimensions of each part into which `first`'s outputs are cut.
        row: Its result has the shape of its first tensor. After a scan that is "o", which takes the
            shape of "gate". It comes together with `last`.
        leading: The dimensions of tokens.
    """

    leading: tuple[int, ...]
    first: Projections | None = None
    parts: Mapping[str, tuple[int, ...]] = {}
    scan: Scan | None = None
    row: Bound | None = None
    last: Projections | None = None

    def __call__(self, values: Values) -> Any:
        """Returns the last projection's output, or else the results of the last stage that it has.

        Under a checkpoint that product runs only after the node has saved its tensors, which is
        where the second forward stops. Nothing reads the output in between.
        """
        if not torch.is_grad_enabled():
            return self.finish(values, self.forward(values, taped=False))
        call, left = _call(self, tuple(self.parts), tuple(values)), list[Any]()
        results = _apply(*values.values(), call, left)
        if left:
            started, *tensors = left
            with torch.no_grad():
                replayed(started.finish, (results, *tensors))
        return results

    def __hash__(self) -> int:
        return hash((self.leading, self.first, self.last))

    def _new_outputs(self, like: Tensor, width: int) -> tuple[Tensor, Sequence[Tensor]]:
        """One buffer as a matrix, and as its parts. A lone part is no view, and may change."""
        pitch = width if len(self.parts) == 1 else width + -width % _PITCH
        whole = like.new_empty((*self.leading, pitch))
        matrix = whole.as_strided((math.prod(self.leading), width), (pitch, 1))
        if len(self.parts) == 1:
            return matrix, (whole,)
        shapes, spare = self.parts.values(), [pitch - width] if pitch > width else []
        parts = whole.split_with_sizes([*map(math.prod, shapes), *spare], -1)
        return matrix, [
            part if len(shape) == 1 else part.view(*self.leading, *shape)
            for part, shape in zip(parts, shapes, strict=False)
        ]

    def _matrix(self, x: Tensor) -> Tensor:
        tokens = math.prod(self.leading)
        return x.reshape(tokens, -1 if tokens else math.prod(x.shape[len(self.leading) :]))

    def forward(self, values: Values, taped: bool) -> Any:
        """Adds what the backward needs to the values, and leaves the last product to `finish`."""
        _, first, parts, scan, row, last = self
        if first is not None:
            x = self._matrix(values["input"])
            matrix, results = self._new_outputs(x, first.width)
            if first.adapters is not None:
                first.adapters.prepare(values, x)
            first.forward(values, x, matrix)
            if row is None:
                return tuple(results)
            values.update(zip(parts, results, strict=True))
        if scan is not None:
            o, state = scan.forward(values, taped)
            if row is None:
                return o, state
            values["o"] = o if o.ndim == values["gate"].ndim else o.view(values["gate"].shape)
        if last is not None and last.adapters is not None:
            last.adapters.prepare(values, self._activated(values))
        return row and last and values[row.names[0]].new_empty((*self.leading, last.width))

    def _activated(self, values: Values) -> Tensor:
        if "h" not in values and self.row is not None:
            values["h"] = self._matrix(*self.row.forward(values))
        return values["h"]  # type: ignore[no-any-return]

    def finish(self, values: Values, results: Any) -> Any:
        if self.last is not None:
            self.last.forward(values, self._activated(values), self._matrix(results.detach()))
        return results

    def backward(self, values: Values, arriving: Sequence[Any], wanted: Values) -> Values:
        _, first, parts, scan, row, last = self
        requests, found, outputs = wanted, Values(), arriving
        if first is not None and row is not None:
            matrix, places = self._new_outputs(arriving[0], first.width)
            requests, outputs = wanted | dict(zip(parts, places, strict=True)), [matrix]
        elif first is not None:
            outputs = [self._matrix(each) for each in arriving]

        if row is not None and last is not None:
            dy = last.receive(values, [self._matrix(*arriving)])
            h = last.input_gradient(values, dy)
            # The kernel leaves its result once more, where that one's gradient was.
            dh, reads = h.view(values[row.names[0]].shape), not last.readers.isdisjoint(wanted)
            found = row.backward(values, (dh,), requests | {"o": True}, again=dh if reads else None)
            found |= last.weight_gradients(values, h, dy, wanted)
            del h, dh
            if scan is not None:
                arriving = found.pop("o").view(*self.leading, *scan.heads), None
        if scan is not None:
            found |= scan.backward(values, arriving, requests)
        if first is not None:
            dy, x = first.receive(values, outputs), values.get("input")
            if "input" in wanted:
                dx = first.input_gradient(values, dy)
                found["input"] = dx.view(*self.leading, dx.shape[1])
            found |= first.weight_gradients(values, x if x is None else self._matrix(x), dy, wanted)
        return found


class _Call:
    """A block and the names of its node's inputs. Equal ones are one object, for a quick hash."""

    def __init__(self, block: Block, _order_of_parts: object, names: tuple[str, ...]) -> None:
        self.block, self.names = block, names

    def start(
        self, tensors: Tensors, needed: tuple[bool, ...], finishes: bool
    ) -> tuple["_Started", Tensors]:
        """Returns the results, and then the values."""
        block, values = self.block, dict(zip(self.names, tensors, strict=True))
        wanted = dict.fromkeys(compress(self.names, needed), True)
        results = block.forward(values, taped=bool(wanted))
        route, unsaved = values.pop("route", None), {"h"}
        for name in block.scan.inputs if block.scan else ():
            del values[name]
        if finishes:
            block.finish(values, results)
        if block.first is not None and block.first.readers.isdisjoint(wanted):
            unsaved.add("input")
        if finishes:
            values = {name: x for name, x in values.items() if name not in unsaved}
        count = len(results) if isinstance(results, tuple) else 0
        is_saved = [name not in unsaved for name in values]
        started = _Started(self, wanted, route, count, tuple(values), is_saved)
        return started, (*(results if count else [results]), *values.values())


_call = functools.lru_cache(256, typed=True)(_Call)


@dataclass(eq=False)
class _Started:
    """What a forward left: a tuple of `count` results or else one, and values with these names."""

    call: _Call
    wanted: Values
    route: str | None
    count: int
    names: tuple[str, ...]
    is_saved: list[bool]

    def finish(self, tensors: Tensors) -> tuple[None, Tensors]:
        """From the result, and then the values."""
        self.call.block.finish(dict(zip(self.names, tensors[1:], strict=True)), tensors[0])
        return None, ()

    def go_back(self, tensors: Tensors) -> tuple[None, Tensors]:
        """From the saved values, and then the gradients that arrive."""
        values = dict(zip(compress(self.names, self.is_saved), tensors, strict=False))
        arriving, values["route"] = tensors[len(values) :], self.route
        found = self.call.block.backward(values, arriving, self.wanted)
        return None, tuple([found.get(x) if x in self.wanted else None for x in self.call.names])


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        call, left = arguments[-2:]
        finishes = call.block.last is None or _saving_hooks(True) is None
        started, tensors = replayed(call.start, arguments[:-2], ctx.needs_input_grad, finishes)
        ctx.started, values = started, tensors[started.count or 1 :]
        if not finishes:
            left += started, *values
        ctx.save_for_backward(*compress(values, started.is_saved))
        if call.block.scan is not None and call.block.last is None:
            ctx.set_materialize_grads(call.block.scan.bound.signature.needs_zeros)
        return tuple(tensors[: started.count]) if started.count else tensors[0]

    @staticmethod
    @first_order("a fused block")
    def backward(ctx: Any, saved: Any, *arriving: Any) -> Any:
        return *replayed(ctx.started.go_back, saved + arriving)[1], None, None


_apply = bare_apply(_Node)
