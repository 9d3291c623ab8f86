"""What every family shares: a case, its inputs, and the check of a result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar

import torch
from torch import Tensor

from .reference import relative_error

Tensors = dict[str, Tensor]
Call = Callable[[Tensors], Sequence[Tensor]]


class Random:
    """Seeded tensors, made on the device."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self._generator, self._device = torch.Generator(device).manual_seed(0), device
        self._dtype = dtype

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self._dtype
        return torch.randn(shape, generator=self._generator, dtype=dtype, device=self._device)

    def uniform(self, size: int) -> Tensor:
        return torch.rand(size, generator=self._generator, device=self._device)


@dataclass(frozen=True)
class Case(ABC):
    """One shape of one operation. `lengths` cuts its single row into packed sequences."""

    name: str
    batch: int
    tokens: int
    heads: int
    lengths: tuple[int, ...] | None = None
    dtype: torch.dtype = torch.bfloat16
    graph: bool = False

    limits: ClassVar[Mapping[str, float]]
    head_axes: ClassVar[Mapping[str, int]] = {}  # of inputs and outputs, where it is not 2

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """The names of what a call returns."""

    @property
    @abstractmethod
    def checked(self) -> tuple[int, int]:
        """(n, m): the last n of every m heads are checked."""

    @abstractmethod
    def inputs(self, random: Random) -> Tensors: ...

    @abstractmethod
    def reference(self, x: Tensors) -> Sequence[Tensor]:
        """The outputs for the checked heads, from their inputs in float64."""

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        """Empty for an operation with no backward."""
        return ()

    @property
    def has_floor(self) -> bool:
        """Whether moving every input and output through memory once is what bounds the time."""
        return True

    @property
    def flops(self) -> tuple[int, int] | None:
        """Forward and training, for an operation that arithmetic bounds."""
        return None

    @property
    def offsets(self) -> list[int] | None:
        return None if self.lengths is None else [0, *accumulate(self.lengths)]

    @property
    def spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(self.offsets or (0, self.tokens))]

    def checked_part(self, name: str, x: Tensor) -> Tensor:
        axis = self.head_axes.get(name, self.head_axes.get(name.removeprefix("d"), 2))
        size = x.shape[axis] * self.checked[0] // self.checked[1]
        return x.narrow(axis, -size, size)

    def excess(self, errors: dict[str, float]) -> str | None:
        """The errors that are over their limits, in words."""
        over = [f"{name} {e:.1e}" for name, e in errors.items() if not e <= self.limits[name]]
        return f"error over the limit: {', '.join(over)}" if over else None


@dataclass(frozen=True)
class Workload:
    """A case's inputs, and the gradients of its outputs."""

    case: Case
    inputs: Tensors
    output_gradients: Sequence[Tensor]

    @classmethod
    def make(cls, case: Case, device: str) -> "Workload":
        random = Random(device, case.dtype)
        return cls(case, case.inputs(random), case.output_gradients(random))

    def forward(self, call: Call) -> Tensors:
        with torch.no_grad():
            return dict(zip(self.case.outputs, call(self.inputs), strict=True))

    def train(self, call: Call) -> Tensors:
        leaves = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}
        outputs = call(leaves)
        gradients = torch.autograd.grad(outputs, list(leaves.values()), self.output_gradients)
        results = {name: x.detach() for name, x in zip(self.case.outputs, outputs, strict=True)}
        return results | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}

    def input_bytes(self) -> int:
        """An expanded input counts as what it was expanded from, and a slice as itself."""
        return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in self.inputs.values())

    def exact(self, *, gradients: bool) -> Tensors:
        """The float64 results of the checked heads, over every sequence and token."""
        case = self.case
        part = Workload(
            case,
            {name: case.checked_part(name, x).double() for name, x in self.inputs.items()},
            [
                case.checked_part(name, x).double()
                for name, x in zip(case.outputs, self.output_gradients, strict=False)
            ],
        )
        return part.train(case.reference) if gradients else part.forward(case.reference)

    def errors(self, results: Tensors, exact: Tensors) -> dict[str, float]:
        return {
            name: relative_error(self.case.checked_part(name, x), exact[name])
            for name, x in results.items()
        }
