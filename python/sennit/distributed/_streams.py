"""Second streams, for work that need not wait in line on the current one."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextmanager
def fork(device: torch.device) -> Iterator[Callable[[], AbstractContextManager[object]]]:
    """Gives `aside`. Work in `with aside():` runs beside the rest of the block, and ends with it.

    Its results need no `record_stream`, since the side stream starts every block by waiting.
    """
    if device.type != "cuda":
        yield nullcontext
        return
    current, side = torch.cuda.current_stream(device), side_stream(device, "fork")
    side.wait_stream(current)
    try:
        yield lambda: torch.cuda.stream(side)
    finally:
        current.wait_stream(side)
