"""The clocks. Each returns a median, in seconds."""

import math
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

Work = Callable[[], object]

_FLUSH_BYTES = 256 * 2**20  # several times any GPU's L2 cache
_BRIEF_SECONDS = 0.05
_SUSTAINED_SECONDS = 0.1


def _on_events(work: Work, repeats: int, before: Work) -> tuple[list[float], float]:
    """The GPU's time for each call, and the host's median time to queue one with its `before`."""
    event: Callable[[], Any] = partial(torch.cuda.Event, enable_timing=True)
    events, queueing = [(event(), event()) for _ in range(repeats)], []
    for start, end in events:
        began = time.perf_counter()
        before()
        start.record()
        work()
        end.record()
        queueing.append(time.perf_counter() - began)
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in events], statistics.median(queueing)


def on_gpu(work: Work, *, sustained: bool = False) -> float:
    """Between CUDA events, with the L2 cache flushed before each call.

    The flush is repeated until the host stays ahead, or the GPU's waits for launches would count.
    Heavy arithmetic lowers the GPU's clock after a moment, and `sustained` lets that pass.
    """
    buffer = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    one_flush = min(_on_events(buffer.zero_, 3, buffer.zero_)[0])

    def flush(seconds: float) -> None:
        for _ in range(max(math.ceil(seconds / one_flush), 1)):
            buffer.zero_()

    period = 2 * _on_events(work, 3, buffer.zero_)[1]
    estimate = min(_on_events(work, 2, partial(flush, period))[0])
    budget = _SUSTAINED_SECONDS if sustained else _BRIEF_SECONDS
    repeats = max(int(budget / max(period, estimate + one_flush)), 5)
    times, _ = _on_events(work, repeats * (1 + sustained), partial(flush, period - estimate))
    return statistics.median(times[-repeats:])


def in_graph(work: Work, calls: int = 20) -> float:
    """One of many calls that follow each other in a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    times, _ = _on_events(graph.replay, 20, before=graph.replay)
    return statistics.median(times) / calls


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


def copy_seconds(moved: int) -> float:
    """A plain copy that reads and writes so many bytes in all, timed as any other call is.

    It has whole MiB, rounded down, since the driver copies odd sizes more slowly.
    """
    source, target = torch.empty(2, max(moved >> 21, 1) << 20, dtype=torch.uint8, device="cuda")
    return on_gpu(lambda: target.copy_(source))


@cache
def copy_rate() -> float:
    """Bytes read and written a second by a plain copy on this GPU."""
    return 2**31 / copy_seconds(2**31)
