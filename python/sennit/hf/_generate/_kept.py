"""Graphs of the captured tier that outlast their call, as recording one costs a plain step.

A graph holds only its own scratch. It serves again if the model is as it was, and the call's
buffers lie where they did. These come as one block, which torch's allocator soon hands out again.
"""

import threading

from torch import Tensor

from ._graph import Graph
from ._signature import Signature

MOST_GRAPHS = 8
MOST_BYTES = 128 * 2**20

# Not with their model, since the garbage collector might then free a pool during a capture.
_kept: list[tuple[Signature, Graph, list[Tensor]]] = []
_lock = threading.Lock()


def take(signature: Signature) -> tuple[Graph, list[Tensor]] | None:
    """A graph and its results, which are the caller's until it keeps them again."""
    with _lock:
        for index, (known, _, _) in enumerate(_kept):
            if known.still_is(signature):
                return _kept.pop(index)[1:]
    return None


def keep(signature: Signature, graph: Graph, results: list[Tensor]) -> None:
    """Freeing any graph's scratch outdates all the others, so they go together."""
    graph.record = None
    with _lock:
        _kept.append((signature, graph, results))
        if len(_kept) > MOST_GRAPHS or sum(each[1].size for each in _kept) > MOST_BYTES:
            while _kept:
                _, graph, results = _kept.pop()
                results.clear()
                graph.close()
