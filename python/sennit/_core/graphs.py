"""Runs a short program as a CUDA graph, whenever all of its memory is where it was before.

A graph owns no memory. Each run allocates its tensors from torch as any other does, and takes a
graph only if that was captured with exactly these addresses, on this stream. So the graph makes the
very launches that the program would. Torch's allocator repeats itself while the lengths do.
"""

import contextlib
import functools
from collections.abc import Callable
from itertools import starmap
from typing import Any

import torch

from .. import _native
from .program import Allocations, Outcome, Program, Tensors
from .trace import open_traces

# All that a program allocates is held at once. Past this, its kernels hide the host's time anyway.
_MOST_BYTES = 256 << 20
# A capture costs several runs, so addresses that meet by chance are not worth one.
_CAPTURED_RUN = 3
# A step has about five for each layer.
_MOST_PLACEMENTS = 1024

_core: Any = torch._C


class _Placement:
    """One program's memory at certain addresses."""

    def __init__(self, *_key: object) -> None:
        self.runs = 0
        self.launch: Callable[[], None] | None = None


_placement = functools.lru_cache(_MOST_PLACEMENTS)(_Placement)


def run(program: Program, tensors: Tensors) -> Outcome:
    plan = program.allocations
    if plan is None or not _may_be_graph(plan):
        return program.run(tensors)
    new = list(starmap(_core._dynamo.guards._empty_strided_cuda, plan.layouts))
    stream = _core._cuda_getCurrentRawStream(plan.gpu)
    placement = _placement(plan, stream, _native.addresses([*tensors, *new]))
    placement.runs += 1
    if placement.runs == _CAPTURED_RUN:
        placement.launch = _capture(program, tensors, new)
    if placement.launch is None:
        return program.run(tensors, iter(new))
    placement.launch()
    frame = [*tensors, *program.spare]
    for i, slot in plan.slots:
        frame[slot] = new[i]
    return program.outcome(frame)


def _may_be_graph(plan: Allocations) -> bool:
    """A trace must see each call, and a caller's own capture takes the launches themselves."""
    return (
        plan.bytes <= _MOST_BYTES
        and not open_traces
        and plan.gpu == _core._cuda_getDevice()
        and not _core._cuda_isCurrentStreamCapturing()
    )


def _capture(program: Program, tensors: Tensors, new: list[Any]) -> Callable[[], None] | None:
    def record(stream: int) -> None:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            program.run(tensors, iter(new))

    with contextlib.suppress(RuntimeError):  # Another thread has disturbed it, and nothing has run.
        return _native.Graph(next(x for x in tensors if x is not None), record).launch
    return None
