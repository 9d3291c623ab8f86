"""The clocks. Each returns a median, in seconds."""

import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

Work = Callable[[], object]

_FLUSH_BYTES = 256 * 2**20  # several times any GPU's L2 cache
_BUDGET_SECONDS = 0.05


def _on_events(work: Work, repeats: int, before: Work) -> float:
    event: Callable[[], Any] = partial(torch.cuda.Event, enable_timing=True)
    events = [(event(), event()) for _ in range(repeats)]
    for start, end in events:
        before()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events)) / 1e3


def on_gpu(work: Work) -> float:
    """Between CUDA events, with the L2 cache flushed before each call."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda").zero_
    estimate = _on_events(work, 2, flush)
    return _on_events(work, min(max(int(_BUDGET_SECONDS / estimate), 5), 50), flush)


def in_graph(work: Work, calls: int = 20) -> float:
    """One of many calls that follow each other in a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    return _on_events(graph.replay, 20, before=graph.replay) / calls


def on_host(work: Work, repeats: int = 7) -> float:
    """By the wall clock, after one call to warm up."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def eager(work: Work, calls: int = 300) -> float:
    """One of many GPU calls made back to back: the slower of the host's part and the GPU's."""

    def many() -> None:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()

    return on_host(many) / calls


def peak_bytes(work: Work) -> int:
    """The most that `work` holds from torch's GPU allocator, its results included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


@cache
def copy_rate() -> float:
    """Bytes read and written a second by a plain copy on this GPU."""
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    return 2 * int(source.nbytes) / on_gpu(lambda: target.copy_(source))
