"""The calls that a function made, in a form that runs on any tensors with the same layouts.

Each tensor is a slot in a list, the frame, and each view is a window on a slot. A program holds no
tensor and no address. It allocates anew, and frees each tensor after its last use. Our operations
check their arguments as in any call, and a window is checked against its tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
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


@dataclass(eq=False)
class Allocations:
    """All the tensors that a program makes on one GPU, workspaces included.

    Attributes:
        layouts: Each one's shape, strides and dtype, in order.
        slots: The places among those of the ones that have a slot, and their slots.
    """

    gpu: int
    layouts: list[tuple[Any, ...]] = field(default_factory=list)
    slots: list[tuple[int, int]] = field(default_factory=list)
    bytes: int = 0


class Program(NamedTuple):
    """A frame has the inputs, `spare`, and last the supply of new tensors or None.

    There are no `allocations` on the CPU, or if a call of torch's may allocate by itself.
    """

    spare: list[None]
    steps: list[Step]
    facts: Any
    results: list[Maker]
    allocations: Allocations | None

    def run(self, tensors: Tensors, supply: Iterator[Any] | None = None) -> Outcome:
        frame = [*tensors, *self.spare, supply]
        for call, new, spent in self.steps:
            results = call(frame)
            for i, slot in new:
                frame[slot] = results[i]
            del results
            for slot in spent:
                frame[slot] = None
        return self.outcome(frame)

    def outcome(self, frame: Frame) -> Outcome:
        return self.facts, [result(frame) for result in self.results]
