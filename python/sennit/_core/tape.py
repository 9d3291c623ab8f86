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

from . import mode
from .signature import Signature
from .types import Arguments

T = TypeVar("T")

# The tokens, and the short sequences, that give the two slopes. The shortest may need no tape.
_LONG = 1 << 17
_MANY = 1 << 12
_SHORT = (1, 17)
# The rest is bounded by the GPU's size, but jumps about between the lengths that are tried.
_MARGIN = 1.5


@dataclass(frozen=True)
class Outline:
    """A tensor without memory. A size is a number, or one of the names in `Signature.lengths`."""

    dtype: str
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Scan:
    """A call with everything fixed but its batch, its tokens and its packed sequences.

    Attributes:
        gpu: None on the host.
        arguments: With outlines for the tensors.
        route_setting: Tapes differ between routes, so it tells cached bounds apart.
    """

    signature: Signature
    gpu: int | None
    arguments: Arguments
    route_setting: str

    @property
    def is_packed(self) -> bool:
        return any(isinstance(x, Outline) and x.shape == ("offsets",) for x in self.arguments)

    def bytes(self, batch: int, tokens: int, sequences: int) -> int:
        named = {"batch": batch, "tokens": tokens, "sequences": sequences, "offsets": sequences + 1}
        arguments = tuple(
            (x.dtype, [named[n] if isinstance(n, str) else n for n in x.shape])
            if isinstance(x, Outline)
            else x
            for x in self.arguments
        )
        return self.signature.native.tape_bytes(self.gpu, arguments)

    def bytes_of(self, sequences: int, length: int) -> int:
        if self.is_packed:
            return self.bytes(1, sequences * length, sequences)
        return self.bytes(sequences, length, sequences)


def describe(signature: Signature, arguments: Arguments) -> Scan:
    """The graph is specialised to all sizes but the signature's `lengths`."""

    def fixed(name: str, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return tuple(x) if isinstance(x, list) else x
        free = signature.lengths.get(name, ())
        sizes: tuple[int | str, ...] = (*free, *map(int, x.shape[len(free) :]))
        return Outline(str(x.dtype).removeprefix("torch."), sizes)

    outlines = tuple(fixed(f.name, x) for f, x in zip(signature.arguments, arguments, strict=True))
    return Scan(signature, arguments[signature.first].device.index, outlines, route_setting())


def tape_bytes(signature: Signature, arguments: Arguments) -> int:
    """The exact size for plain integers, and a bound if any is symbolic."""
    shown: dict[str, Any] = {}
    for field, x in zip(signature.arguments, arguments, strict=True):
        if field.is_tensor and x is not None:
            shown = dict(zip(signature.lengths.get(field.name, ()), x.shape, strict=False)) | shown
    batch, tokens = shown.get("batch", 1), shown.get("tokens", 1)
    sequences = shown["offsets"] - 1 if "offsets" in shown else batch
    scan = describe(signature, arguments)
    try:
        if not any(isinstance(size, torch.SymInt) for size in (batch, tokens, sequences)):
            return scan.bytes(batch, tokens, max(sequences, 0))
        fixed, per_token, per_sequence = bound(scan)
    except (ValueError, NotImplementedError):
        return 0  # the forward will refuse the call too, and with its true sizes
    size: int = fixed + per_token * batch * tokens + per_sequence * sequences
    return size


@functools.lru_cache(maxsize=256)
def bound(scan: Scan) -> tuple[int, int, int]:
    """The bytes for a call, for each token and for each sequence."""
    per_token = math.ceil(scan.bytes_of(1, _LONG) / _LONG)
    per_sequence = math.ceil(
        max(scan.bytes_of(_MANY, n) / _MANY - per_token * (n - 1) for n in _SHORT)
    )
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
    return os.environ.get("SENNIT_ROUTE", "") + mode.MARK * mode.is_invariant()


def require_route_setting(traced: str) -> None:
    """For a forward. The tape's size was found for one mode."""
    require_route(traced)
    if traced.endswith(mode.MARK) != (is_on := mode.is_invariant()):
        raise RuntimeError(
            f"this call runs {'inside' if is_on else 'outside'} sennit.batch_invariant(), "
            "but was not traced there: trace it again"
        )


def require_route(traced: str) -> None:
    """The route follows from the shapes and this setting, and a tape is for one route only."""
    now, then = os.environ.get("SENNIT_ROUTE", ""), traced.removesuffix(mode.MARK)
    if now != then:
        raise RuntimeError(
            f"SENNIT_ROUTE is {now!r}, but it was {then!r} when this call was "
            "traced: keep it the same until the backward has run"
        )


def if_it_fits(with_tape: Callable[[], T], without: Callable[[], T]) -> T:
    """The extension refuses a short tape before it writes."""
    try:
        return with_tape()
    except ValueError as error:
        if not str(error).startswith("the tape has"):
            raise
    results = without()
    warnings.warn(
        "a compiled graph has too little room for what a scan of sennit keeps for its backward, "
        "which therefore repeats the forward: clear torch's compile cache",
        RuntimeWarning,
        stacklevel=1,
    )
    return results
