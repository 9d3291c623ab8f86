"""The switch of `batch_invariant`.

A checkpoint repeats a forward while autograd runs one of that forward's nodes, perhaps after the
block has ended. Autograd numbers a thread's nodes in order, so the node's number tells its mode.
"""

import bisect
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .. import _native
from . import dynamo

# Follows the name of a route, or of its setting, in the mode.
MARK = " batch_invariant"

_MOST_EDGES = 4096
_this: Any = sys.modules[__name__]


class _Switch:
    """
    Attributes:
        depth: How many blocks are open, in all threads.
        trainer: The thread that last ran a forward for autograd, or else the first with a block.
        edges: The numbers of that thread's nodes at which the mode went on and off, by turns.
    """

    def __init__(self) -> None:
        self.lock, self.depth, self.edges = threading.Lock(), 0, list[int]()
        self.trainer: int | None = None
        self.core: Any = None

    def turn(self, step: int) -> None:
        with self.lock:
            self.depth += step
            self.trainer = self.trainer or threading.get_ident()
            if self.trainer == threading.get_ident():
                self._note()
        _native.follow_mode(self.decide)

    def decide(self) -> bool:
        if self.trainer is None or (core := self.core or self._find_torch()) is None:
            return self.depth > 0
        if (node := core._current_autograd_node()) is not None:
            return bisect.bisect(self.edges, node._sequence_nr()) % 2 == 1
        is_on = self.depth > 0
        if self.trainer == threading.get_ident():
            if len(self.edges) % 2 != is_on:  # Another thread has turned it.
                self._note()
        # That is how the forward of a node sees it.
        elif not (core._is_fwd_grad_enabled() or sys.modules["torch"].is_inference_mode_enabled()):
            self.trainer, self.edges = threading.get_ident(), [0] * is_on
        return is_on

    def _find_torch(self) -> Any:
        self.core = getattr(sys.modules.get("torch"), "_C", None)
        return self.core

    def _note(self) -> None:
        if len(self.edges) % 2 != (self.depth > 0):
            core = self._find_torch()
            number = 0 if core is None else core._autograd._get_sequence_nr()
            kept = self.edges[2:] if len(self.edges) > _MOST_EDGES else self.edges
            self.edges = kept[:-1] if kept[-1:] == [number] else [*kept, number]


_switch = _Switch()


@contextlib.contextmanager
def batch_invariant() -> Iterator[None]:
    """While it is open, a token's forward results depend only on its own sequence up to that token.

    They have the same bits alone or in any batch, dense, padded or packed, and for a patched model
    in a prefill, in decode and in the training forward. What cannot promise that raises
    `NotImplementedError`. It holds for the whole process, and nests. A backward and a checkpoint's
    recomputation take their forward's mode.

    with sennit.batch_invariant():
        tokens = model.generate(prompts, do_sample=True)
        logits = model(tokens).logits
    """
    _switch.turn(1)
    try:
        yield
    finally:
        _switch.turn(-1)


def is_invariant() -> bool:
    """Whether a call that is made now is in the mode. torch.compile guards on the answer."""
    return _this.now if dynamo.is_compiling() else _switch.decide()


def refuse(what: str) -> NotImplementedError:
    return NotImplementedError(f"sennit.batch_invariant() cannot give equal bits: {what}")


def forbid(what: str) -> None:
    """Raises in the mode, before a way that does not keep its promise."""
    if is_invariant():
        raise refuse(what)


def __getattr__(name: str) -> bool:
    """The compiler reads an attribute anew in each guard, where it would trace a function once."""
    if name != "now":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _switch.decide()
