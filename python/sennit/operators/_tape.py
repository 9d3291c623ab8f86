"""The size of what a scan keeps for its backward, for a compiler that plans memory ahead.

Only the extension knows that size, and only for known lengths. For symbolic ones it is asked at
many lengths, and a linear bound is laid over its answers. The size travels in the graph as an
argument. Should it ever be too small, as in a graph that another version compiled, the backward
runs the forward again.
"""

import functools
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .._core.types import Outline
from ._library import Tensors

T = TypeVar("T")

# The tokens, and the sequences of one token each, that give the two slopes.
_LONG = 1 << 17
_MANY = 1 << 12
# The rest is bounded by the GPU's size, but jumps about between the lengths that are tried.
_MARGIN = 1.5


@dataclass(frozen=True)
class Scan:
    """A call with everything fixed but its batch, its tokens and its packed sequences.

    Attributes:
        measure: The extension's function that gives a tape's bytes.
        gpu: None on the host.
        dtypes, shapes: Of the inputs. A size is a number, or else "batch", "tokens", "sequences"
            or "offsets".
        route_setting: Tapes differ between routes, so it tells cached bounds apart.
    """

    measure: Callable[[int | None, list[Outline | None], Any], int]
    gpu: int | None
    dtypes: tuple[str | None, ...]
    shapes: tuple[tuple[int | str, ...], ...]
    options: tuple[Any, ...]
    route_setting: str

    @property
    def is_packed(self) -> bool:
        return ("offsets",) in self.shapes

    def bytes(self, batch: int, tokens: int, sequences: int) -> int:
        named = {"batch": batch, "tokens": tokens, "sequences": sequences, "offsets": sequences + 1}
        outlines = [
            (dtype, tuple(named[n] if isinstance(n, str) else n for n in shape)) if dtype else None
            for dtype, shape in zip(self.dtypes, self.shapes, strict=True)
        ]
        return self.measure(self.gpu, outlines, self.options)

    def bytes_of(self, sequences: int, length: int) -> int:
        if self.is_packed:
            return self.bytes(1, sequences * length, sequences)
        return self.bytes(sequences, length, sequences)


def describe(
    measure: Any, inputs: Tensors, leading: tuple[tuple[str, ...], ...], options: tuple[Any, ...]
) -> Scan:
    """`leading` names each input's first dimensions. The graph is specialised to the others."""
    device = next(x for x in inputs if x is not None).device
    dtypes = tuple(None if x is None else str(x.dtype).removeprefix("torch.") for x in inputs)
    shapes: tuple[tuple[int | str, ...], ...] = tuple(
        () if x is None else (*names, *map(int, x.shape[len(names) :]))
        for x, names in zip(inputs, leading, strict=True)
    )
    return Scan(measure, device.index, dtypes, shapes, options, route_setting())


def tape_bytes(scan: Scan, batch: int, tokens: int, sequences: int) -> int:
    """The exact size for plain integers, and a bound if any is symbolic."""
    try:
        if not any(isinstance(size, torch.SymInt) for size in (batch, tokens, sequences)):
            return scan.bytes(batch, tokens, sequences)
        fixed, per_token, per_sequence = bound(scan)
    except (ValueError, NotImplementedError):
        return 0  # the forward will refuse the call too, and with its true sizes
    return fixed + per_token * batch * tokens + per_sequence * sequences


@functools.lru_cache(maxsize=256)
def bound(scan: Scan) -> tuple[int, int, int]:
    """The bytes for a call, for each token and for each sequence."""
    per_token = math.ceil(scan.bytes_of(1, _LONG) / _LONG)
    per_sequence = math.ceil(scan.bytes_of(_MANY, 1) / _MANY)
    lengths = {round(2 ** (half / 2)) for half in range(35)}
    rest = max(
        scan.bytes_of(sequences, length) - (per_token * length + per_sequence) * sequences
        for sequences in (1, 2, 3, 4, 8, 16, 32, 64, 128)
        for length in lengths
        if sequences * length <= _LONG
    )
    return math.ceil(_MARGIN * max(rest, 0)) + 4096, per_token, per_sequence


def route_setting() -> str:
    """torch.compile guards on this, and so compiles again when it changes."""
    return os.environ.get("SENNIT_ROUTE", "")


def require_route_setting(traced: str) -> None:
    """The route follows from the shapes and this setting, and a tape is for one route only."""
    if route_setting() != traced:
        raise RuntimeError(
            f"SENNIT_ROUTE is {route_setting()!r}, but it was {traced!r} when this call was "
            "traced: keep it the same until the backward has run"
        )


def if_it_fits(with_tape: Callable[[], T], without: Callable[[], T]) -> T:
    """The extension refuses a short tape before it writes. Any other refusal recurs `without`."""
    try:
        return with_tape()
    except ValueError:
        pass
    results = without()
    warnings.warn(
        "a compiled graph has too little room for what a scan of sennit keeps for its backward, "
        "which therefore repeats the forward: clear torch's compile cache",
        RuntimeWarning,
        stacklevel=1,
    )
    return results
