"""Turns one rank's bad input into an error on every rank, before any of them waits for data.

The ranks exchange one number: a digest of their call, or a mark of failure. Only if the numbers
show trouble do they exchange its details.
"""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ._collectives import Group

_FAILED = -1
_SHARED = "_sennit_raised_on_every_rank"
_KINDS = (NotImplementedError, TypeError, ValueError)


class _Report(NamedTuple):
    facts: dict[str, str]
    failure: tuple[type[Exception], str] | None


@contextmanager
def agreement(group: Group, facts: Mapping[str, object] | None) -> Iterator[None]:
    """Runs the block, and then compares `facts` among the ranks.

    Without facts only a rank that fails speaks up, and the others hear it at their next agreement.
    """
    try:
        yield
    except Exception as error:
        if not hasattr(error, _SHARED):
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
            _compare(group, facts or {}, (kind, str(error)))
            setattr(error, _SHARED, True)
        raise
    if facts is not None and (objection := _compare(group, facts, None)):
        setattr(objection, _SHARED, True)
        raise objection


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "little")


def _compare(
    group: Group, facts: Mapping[str, object], failure: tuple[type[Exception], str] | None
) -> Exception | None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        return None
    report = _Report({name: _describe(value) for name, value in facts.items()}, failure)
    if "cpu:" in dist.get_backend_config(group):
        return _exchange(group, report, torch.device("cpu"))

    on_gpu = (x.device for x in facts.values() if isinstance(x, torch.Tensor) and x.is_cuda)
    device = next(on_gpu, torch.device("cuda", torch.cuda.current_device()))
    # On a stream of its own, the answer waits for the group's last collective and no later kernel.
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        return _exchange(group, report, device)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _exchange(group: Group, report: _Report, device: torch.device) -> Exception | None:
    own = _FAILED if report.failure else digest(repr(sorted(report.facts.items())))
    bounds = torch.tensor([own, -own], device=device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    if bounds.tolist() == [own, -own] and own != _FAILED:
        return None
    reports: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, report, group)
    return _objection(reports)


def _objection(reports: list[_Report]) -> Exception:
    for rank, report in enumerate(reports):
        if report.failure:
            kind, message = report.failure
            return kind(f"on rank {rank}: {message}")
    first = reports[0].facts
    rank, other = next(
        (r, report.facts) for r, report in enumerate(reports) if report.facts != first
    )
    name = next(name for name in first | other if first.get(name) != other.get(name))
    return ValueError(
        f"{name} is {first.get(name)} on rank 0, but {other.get(name)} on rank {rank}: "
        "expected the same on every rank"
    )


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        learns = " with a gradient" if value.requires_grad and torch.is_grad_enabled() else ""
        return f"{value.dtype} {list(value.shape)} ({value.device.type}){learns}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, dict):
        return _describe(sorted(value.items()))
    if value is None or isinstance(value, (str, int, float)):
        return str(value)
    return f"of type {type(value).__name__}"
