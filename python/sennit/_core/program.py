"""The calls that a function made, in a form that runs on any tensors with the same layouts.

Each tensor is a slot in a list, the frame, and each view is a window on a slot. A program holds no
tensor and no address. It allocates anew, and frees each tensor after its last use. Our operations
check their arguments as in any call, and a window is checked against its tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

Tensors: TypeAlias = tuple[Any, ...]  # Any may be None.
# Facts that are the same in every run, and tensors.
Outcome: TypeAlias = tuple[Any, Sequence[Any]]
Function: TypeAlias = Callable[..., Outcome]
Frame: TypeAlias = list[Any]
Maker: TypeAlias = Callable[[Frame], Any]


class Step(NamedTuple):
    """`new` pairs the places of the call's results with their slots, and `spent` are then freed."""

    call: Maker
    new: list[tuple[int, int]]
    spent: list[int]


class Program(NamedTuple):
    """A frame starts with the inputs and has `spare` after them."""

    spare: list[None]
    steps: list[Step]
    facts: Any
    results: list[Maker]

    def run(self, tensors: Tensors) -> Outcome:
        frame = [*tensors, *self.spare]
        for call, new, spent in self.steps:
            results = call(frame)
            for i, slot in new:
                frame[slot] = results[i]
            del results
            for slot in spent:
                frame[slot] = None
        return self.facts, [result(frame) for result in self.results]
