"""Turns one rank's bad input into an error on every rank, before any of them waits for data.

The ranks exchange one number: a digest of their call, or a mark of failure. Only if the numbers
show trouble do they exchange its details.
"""

import functools
import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ._collectives import Group

_FAILED = -1
_SHARED = "_sennit_raised_on_every_rank"
_KINDS = (NotImplementedError, TypeError, ValueError, RuntimeError)
_MESSAGE_BYTES = 1024
_PATIENCE_SECONDS = 10.0
_AGREEMENTS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@contextmanager
def agreement(group: Group, facts: Mapping[str, object] | None) -> Iterator[None]:
    """Runs the block, and then compares `facts` among the ranks.

    Without facts only a rank that fails speaks up, and the others hear it at their next agreement.
    """
    try:
        yield
    except Exception as error:
        if not hasattr(error, _SHARED) and not _is_capturing():
            with _channel(group, facts or {}) as device:
                _announce(group, error, device)
            setattr(error, _SHARED, True)
        raise
    if facts is None or _is_capturing():
        return
    with _channel(group, facts) as device:
        objection = _compare(group, {name: _describe(x) for name, x in facts.items()}, device)
    if objection is not None:
        setattr(objection, _SHARED, True)
        raise objection
    _AGREEMENTS[group or dist.group.WORLD] = count_agreements(group) + 1


def count_agreements(group: Group) -> int:
    """How often the group has agreed, which is the same number on every rank."""
    return _AGREEMENTS.get(group or dist.group.WORLD, 0)


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


@contextmanager
def _channel(group: Group, facts: Mapping[str, object]) -> Iterator[torch.device]:
    """Gives the device to exchange on, which is the host if the group's backend allows."""
    if "cpu:" in dist.get_backend_config(group):
        yield torch.device("cpu")
        return
    on_gpu = (x.device for x in facts.values() if isinstance(x, Tensor) and x.is_cuda)
    device = next(on_gpu, torch.device("cuda", torch.cuda.current_device()))
    # On a stream of its own, the answer waits for the group's last collective and no later kernel.
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        yield device


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _announce(group: Group, error: Exception, device: torch.device) -> None:
    """A failing rank's side of `_compare`.

    It waits only a while: the others may be held in a collective of DDP or FSDP that needs this
    rank, and then the error must still come out.
    """
    kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), len(_KINDS) - 1)
    message = _padded(bytes([kind + 1]) + str(error).encode(errors="replace"), device)
    messages = list(message.new_empty(dist.get_world_size(group), _MESSAGE_BYTES))
    bounds = torch.tensor([_FAILED, -_FAILED], device=device)
    works: list[Any] = [
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group, async_op=True),
        dist.all_gather(messages, message, group, async_op=True),
    ]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not all(work.is_completed() for work in works) and time.monotonic() < deadline:
        time.sleep(1e-3)


def _compare(group: Group, facts: dict[str, str], device: torch.device) -> Exception | None:
    own = digest(repr(sorted(facts.items())))
    bounds = torch.tensor([own, -own], device=device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    highest, minus_lowest = bounds.tolist()
    if highest == -minus_lowest:
        return None
    if -minus_lowest == _FAILED:
        return _failure(group, device)
    return _difference(group, facts)


def _failure(group: Group, device: torch.device) -> Exception:
    """The error of the first rank that announces one."""
    silence = _padded(b"", device)
    messages = silence.new_empty(dist.get_world_size(group), _MESSAGE_BYTES)
    dist.all_gather(list(messages), silence, group)
    rank, (kind, *text) = next((r, row) for r, row in enumerate(messages.tolist()) if row[0])
    message = bytes(text).rstrip(b"\0").decode(errors="ignore")
    return _KINDS[kind - 1](f"on rank {rank}: {message}")


def _padded(message: bytes, device: torch.device) -> Tensor:
    fitted = message[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
    return torch.tensor(list(fitted), dtype=torch.uint8, device=device)


def _difference(group: Group, facts: dict[str, str]) -> ValueError:
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, facts, group)
    first = everyone[0]
    rank, other = next((r, theirs) for r, theirs in enumerate(everyone) if theirs != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    return ValueError(
        f"{name} is {first.get(name)} on rank 0, but {other.get(name)} on rank {rank}: "
        "expected the same on every rank"
    )


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        learns = " with a gradient" if value.requires_grad and torch.is_grad_enabled() else ""
        return f"{value.dtype} {list(value.shape)} ({value.device.type}){learns}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, dict):
        return _describe(sorted(value.items()))
    if value is None or isinstance(value, (str, int, float)):
        return str(value)
    return f"of type {type(value).__name__}"
