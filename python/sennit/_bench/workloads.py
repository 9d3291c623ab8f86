"""What is timed: the cases, their inputs, and the check of a result."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from .reference import blocked_scan, relative_error

HEAD_SIZE = 128
CHECKED_HEADS = 3
HEAD_AXES = {"A_log": 0, "dt_bias": 0, "initial_state": 1, "final_state": 1}  # else 2
LIMITS = {
    "o": 7e-3,
    "final_state": 7e-3,
    "dq": 1e-2,
    "dk": 1e-2,
    "dv": 1e-2,
    "dinitial_state": 1e-2,
    "dg": 2e-2,
    "dbeta": 2e-2,
    "dA_log": 5e-2,
    "ddt_bias": 3e-2,
}

Tensors = dict[str, Tensor]
Call = Callable[[Tensors], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Case:
    """One shape. The norm, gate and sigmoid are always fused, and both states are present."""

    name: str
    batch: int
    tokens: int
    heads: int
    lengths: tuple[int, ...] | None = None
    lower_bound: float | None = -5.0
    v_first: bool = False
    gate_channels: int = HEAD_SIZE
    dtype: torch.dtype = torch.bfloat16
    graph: bool = False

    @property
    def offsets(self) -> list[int] | None:
        return None if self.lengths is None else [0, *accumulate(self.lengths)]


@dataclass(frozen=True)
class Workload:
    """A case's inputs, and the gradients of its two outputs."""

    case: Case
    inputs: Tensors
    output_gradients: Tensors

    @classmethod
    def make(cls, case: Case, device: str) -> "Workload":
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int, dtype: torch.dtype = case.dtype) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        rows = case.batch, case.tokens, case.heads
        sequences = case.batch if case.lengths is None else len(case.lengths)
        states = sequences, case.heads, HEAD_SIZE, HEAD_SIZE
        inputs = {name: normal(*rows, HEAD_SIZE) for name in "qkv"} | {
            "g": normal(*rows, case.gate_channels),
            "beta": normal(*rows),
            "A_log": torch.rand(case.heads, generator=generator, device=device),
            "dt_bias": normal(case.heads * case.gate_channels, dtype=torch.float32) - 3,
            "initial_state": normal(*states, dtype=torch.float32),
        }
        gradients = {
            "o": normal(*rows, HEAD_SIZE),
            "final_state": normal(*states, dtype=torch.float32),
        }
        return cls(case, inputs, gradients)

    def forward(self, call: Call) -> Tensors:
        with torch.no_grad():
            return dict(zip(self.output_gradients, call(self.inputs), strict=True))

    def train(self, call: Call) -> Tensors:
        leaves = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}
        outputs = call(leaves)
        gradients = torch.autograd.grad(
            outputs, list(leaves.values()), list(self.output_gradients.values())
        )
        results = {name: x.detach() for name, x in zip(self.output_gradients, outputs, strict=True)}
        return results | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}

    def forward_bytes(self) -> int:
        """Every input read and every output written once."""
        return sum(x.nbytes for x in (*self.inputs.values(), *self.output_gradients.values()))

    def train_bytes(self) -> int:
        """The backward moves as much again, and writes a gradient for every input."""
        return 2 * self.forward_bytes() + sum(x.nbytes for x in self.inputs.values())

    def exact(self, *, gradients: bool) -> Tensors:
        """The float64 results of the last heads, over every sequence and token."""
        inputs, output_gradients = (
            {name: self._last_heads(name, x).double() for name, x in tensors.items()}
            for tensors in (self.inputs, self.output_gradients)
        )
        part = Workload(self.case, inputs, output_gradients)
        return part.train(self._reference) if gradients else part.forward(self._reference)

    def errors(self, results: Tensors, exact: Tensors) -> dict[str, float]:
        return {
            name: relative_error(self._last_heads(name, x), exact[name])
            for name, x in results.items()
        }

    def _last_heads(self, name: str, x: Tensor) -> Tensor:
        axis = HEAD_AXES.get(name, HEAD_AXES.get(name.removeprefix("d"), 2))
        size = x.shape[axis] // self.case.heads * min(CHECKED_HEADS, self.case.heads)
        return x.narrow(axis, -size, size)

    def _reference(self, x: Tensors) -> tuple[Tensor, Tensor]:
        case = self.case
        q, k = (x[name] * (x[name].square().sum(-1, True) + 1e-6).rsqrt() for name in "qk")
        rows = q * HEAD_SIZE**-0.5, k, x["v"], log_decay(x, case), x["beta"].sigmoid()[..., None]
        states = x["initial_state"] if case.v_first else x["initial_state"].mT
        spans = list(pairwise(case.offsets or (0, case.tokens)))
        parts = []
        for (start, end), state in zip(spans, states.chunk(len(spans)), strict=True):
            q, k, v, a, b = (row[:, start:end] for row in rows)
            parts.append(blocked_scan(q, k, v, a, b, state))
        o, states = torch.cat([o for o, _ in parts], 1), torch.cat([state for _, state in parts])
        return o, states if case.v_first else states.mT


def log_decay(x: Tensors, case: Case) -> Tensor:
    g = x["g"] + x["dt_bias"].reshape(x["g"].shape[-2:])
    rate = x["A_log"].exp()[:, None]
    if case.lower_bound is None:
        return -rate * torch.nn.functional.softplus(g)
    return case.lower_bound * (rate * g).sigmoid()


def excess(errors: dict[str, float]) -> str | None:
    """The errors that are over their limits, in words."""
    over = [f"{name} {error:.1e}" for name, error in errors.items() if not error <= LIMITS[name]]
    return f"error over the limit: {', '.join(over)}" if over else None
