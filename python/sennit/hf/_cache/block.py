"""A small fixed cache, copied into one block of memory whose layout ignores the text's length."""

import copy
import functools
import math
from typing import Any

import torch
from torch import Tensor

from .fixed import Fixed, Keys

MOST_BYTES = 256 * 2**20
# A smaller block would lie among the prompt's leftovers, wherever their sizes leave room.
_LEAST_BYTES = 10 * 2**20
_ALIGNMENT = 256
_LEAST_CAPACITY = 512


class Block:
    """Takes the place of the cache in a step. The caller's own tensors go into it too.

    Attributes:
        fixed: The copy. The original shares its keys, and gets its states from `give_back`.
        tensors: The copies of the caller's.
        contents: All that a step can read of the cache, but for what counts its tokens.
    """

    @staticmethod
    def of(fixed: Fixed, tensors: list[Tensor]) -> "Block | None":
        """None for a cache that is too large to hold twice."""
        layers = [_fields(layer) for layer in fixed.cache.layers]
        places = [
            (home, name)
            for fields in layers
            for home in (fields, *(x for x in fields.values() if type(x) is dict))
            for name, x in home.items()
            if isinstance(x, Tensor) and x.device == fixed.pads.device
        ]
        sources = [*(home[name] for home, name in places), fixed.pads, *tensors]
        shapes = [(x.shape, x.dtype) for x in sources]
        for keys in fixed.keys.values():
            shapes += [(_rounded(x.shape), x.dtype) for x in keys[:2]]
        if (copies := _carve(shapes, fixed.pads)) is None:
            return None
        return Block(fixed, layers, places, sources, copies)

    def __init__(
        self,
        fixed: Fixed,
        layers: list[dict[str, Any]],
        places: list[tuple[dict[Any, Any], Any]],
        sources: list[Tensor],
        copies: list[Tensor],
    ) -> None:
        for (home, name), x in zip(places, copies, strict=False):
            home[name] = x
        self.states = sources[: len(places)], copies[: len(places)]
        self.fixed = copy.copy(fixed)
        self.fixed.pads, *self.tensors = copies[len(places) : len(sources)]
        self.filling = copies[: len(sources)], sources
        self.fill()
        buffers = iter(copies[len(sources) :])
        for index, old in fixed.keys.items():
            fixed.keys[index] = new = Keys(next(buffers), next(buffers), *old[2:])
            for target, source in zip(new[:2], old[:2], strict=True):
                target.narrow(2, 0, source.shape[2]).copy_(source)
        self.layers = layers
        held = [(*keys[:2], keys.dropped, keys.window) for keys in fixed.keys.values()]
        self.contents = [type(x) for x in fixed.cache.layers], layers, held, self.fixed.pads

    def fill(self) -> None:
        """Takes back any steps. The keys that they stored lie past the length."""
        torch._foreach_copy_(*self.filling)

    def for_recording(self) -> Fixed:
        self.fixed.cache = cache = copy.copy(self.fixed.cache)
        cache.layers = [*map(copy.copy, cache.layers)]
        for layer, fields in zip(cache.layers, self.layers, strict=True):
            vars(layer).update(fields)
        return self.fixed

    def give_back(self) -> None:
        if self.states[0]:
            torch._foreach_copy_(*self.states)


def _fields(layer: Any) -> dict[str, Any]:
    return {
        name: dict(x) if type(x) is dict else x
        for name, x in vars(layer).items()
        if name not in ("keys", "values", "cumulative_length", "cumulative_length_int")
    }


def _rounded(shape: torch.Size) -> torch.Size:
    rows, heads, capacity, size = shape
    return torch.Size([rows, heads, max(1 << (capacity - 1).bit_length(), _LEAST_CAPACITY), size])


@functools.lru_cache(256)
def _strides(shape: torch.Size) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _carve(shapes: list[tuple[torch.Size, torch.dtype]], like: Tensor) -> list[Tensor] | None:
    starts, end = [], 0
    for shape, dtype in shapes:
        starts.append(end)
        end += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    if end > MOST_BYTES:
        return None
    memory = like.new_empty(max(end, _LEAST_BYTES), dtype=torch.uint8)
    typed = {dtype: memory.view(dtype) for dtype in {dtype for _, dtype in shapes}}
    return [
        typed[dtype].as_strided(shape, _strides(shape), start // dtype.itemsize)
        for (shape, dtype), start in zip(shapes, starts, strict=True)
    ]
