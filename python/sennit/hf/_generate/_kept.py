"""Graphs of the captured tier that outlast their call, as recording one costs a plain step.

A graph holds only its own scratch. It serves again if the model is as it was, and the call's
buffers lie where they did. These come as one block, which torch's allocator soon hands out again.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ._graph import Graph
from ._signature import Signature

MOST_GRAPHS = 8
MOST_BYTES = 128 * 2**20


class Recording(NamedTuple):
    """`call` is the signature of the buffers and the other inputs."""

    call: Signature
    model: Signature
    graph: Graph
    logits: list[Tensor]


# Not with their model, since the garbage collector might then free a pool during a capture.
_kept: list[Recording] = []
_lock = threading.Lock()


def take(call: Signature, fits: Callable[[Signature], bool]) -> Recording | None:
    """The latest whose model `fits`. It is the caller's until it is kept again."""
    with _lock:
        for index, each in reversed([*enumerate(_kept)]):
            if each.call.still_is(call) and fits(each.model):
                return _kept.pop(index)
    return None


def keep(recording: Recording) -> None:
    """Freeing any graph's scratch outdates all the others, so they go together."""
    recording.graph.record = None
    with _lock:
        _kept.append(recording)
        if len(_kept) > MOST_GRAPHS or sum(each.graph.size for each in _kept) > MOST_BYTES:
            while _kept:
                *_, graph, logits = _kept.pop()
                logits.clear()
                graph.close()
