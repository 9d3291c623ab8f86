"""Records work as a CUDA graph.

torch's own graphs take over its random generator while they record, which breaks other threads'
draws, and leave it so if the capture fails. Ours touch nothing but their stream.
"""

import contextlib
import functools
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from ... import _native

# A capture may fail because another thread synchronised, or a library had yet to load.
ATTEMPTS = 3

# torch cannot free a pool of memory while it fills another.
_lock = threading.RLock()


class CaptureError(Exception):
    """Nothing has run."""


class Graph:
    """What `record` queues on the device of `like`. On the CPU each replay simply calls it.

    If it `allocates`, that memory is kept from other use until `close`.
    """

    def __init__(self, like: Tensor, record: Callable[[], None], allocates: bool) -> None:
        self.replay: Callable[[], None] | None = record
        self.record: object = record  # It holds the tensors that the graph uses.
        self.pool: torch.cuda.MemPool | None = None
        if not like.is_cuda:
            return

        def on_stream(handle: int) -> None:
            with contextlib.ExitStack() as stack:
                stack.enter_context(
                    torch.cuda.stream(torch.cuda.ExternalStream(handle, like.device))
                )
                if self.pool is not None:
                    stack.enter_context(torch.cuda.use_mem_pool(self.pool, like.device))
                    # A cast that was only recorded must not be remembered.
                    stack.callback(
                        torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled()
                    )
                    torch.set_autocast_cache_enabled(False)
                record()

        with _lock, torch.cuda.device(like.device):
            self.pool = torch.cuda.MemPool() if allocates else None
            try:
                self.replay = _native.Graph(like, on_stream).launch
                return
            except Exception as error:
                cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
                is_full = isinstance(error, torch.OutOfMemoryError)
            self.close()
            if is_full:  # A pool cannot use what torch has cached, nor free it during a capture.
                torch.cuda.empty_cache()
        raise CaptureError(cause)

    def __call__(self) -> None:
        assert self.replay is not None
        self.replay()

    @functools.cached_property
    def size(self) -> int:
        """The bytes that it keeps from other use."""
        segments = [] if self.pool is None else self.pool.snapshot()  # type: ignore[no-untyped-call]
        return sum(segment["total_size"] for segment in segments)

    def close(self) -> None:
        self.replay = self.record = None
        if self.pool is not None:
            with _lock:
                self.pool = None  # Freeing it waits for the GPU.
