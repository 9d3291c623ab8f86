"""Records of the routes that calls take, and the warning for leaving the tuned one."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType


@dataclass(frozen=True)
class Call:
    """One call: its operation, the route that served it, and why."""

    op: str
    route: str
    reason: str


class _Trace:
    """Compares by identity, where two lists of the same calls would be equal."""

    def __init__(self) -> None:
        self.calls: list[Call] = []


# The extension looks at this very list after each call. It belongs to the process and not to a
# thread, because autograd runs a GPU's backward on a thread of its own.
open_traces: list[_Trace] = []

_reasons_warned_of: set[str] = set()


@contextlib.contextmanager
def trace() -> Iterator[list[Call]]:
    """Collects a record of every call in the process, from any thread, while it is open.

    with sennit.trace() as calls:
        loss.backward()
    for call in calls:
        print(call.op, call.route, call.reason)
    """
    opened = _Trace()
    open_traces.append(opened)
    try:
        yield opened.calls
    finally:
        open_traces.remove(opened)


def record(op: str, route: str, reason: str) -> None:
    call = Call(op, route, reason)
    for opened in open_traces.copy():
        opened.calls.append(call)


def warn_of_fallback(op: str, route: str, reason: str) -> None:
    """Warns once for each reason."""
    if reason not in _reasons_warned_of:
        message = f"sennit runs {op} on the slower {route} route: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=_level_of_user())
        _reasons_warned_of.add(reason)


def _level_of_user() -> int:
    """The stack level of the nearest caller outside sennit and torch."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("sennit", "torch"):
        frame, level = frame.f_back, level + 1
    return level
