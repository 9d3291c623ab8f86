"""A head and its mean loss, from the hidden states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import sennit

from .implementations import Implementation, ours
from .reference import recomputed
from .workloads import Call, Case, Random, Tensors

_CHECKED_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class Head(Case):
    """The logits have this standard `deviation`, which a trained model's reach."""

    hidden: int
    vocabulary: int
    deviation: float = 4.0

    head_axes: ClassVar[Mapping[str, int]] = dict.fromkeys(("loss", "x", "weight"), 0)
    limits: ClassVar[Mapping[str, float]] = {"loss": 1e-4, "dx": 6e-3, "dweight": 6e-3}

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("loss",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, 1

    @property
    def has_floor(self) -> bool:
        return False

    @property
    def flops(self) -> tuple[int, int]:
        product = 2 * self.tokens * self.hidden * self.vocabulary
        return product, 3 * product

    def inputs(self, random: Random) -> Tensors:
        weight = random.normal(self.vocabulary, self.hidden) * (self.deviation / self.hidden**0.5)
        return {"x": random.normal(self.tokens, self.hidden), "weight": weight}

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return (random.uniform(1),)

    def target(self, device: str | torch.device) -> Tensor:
        return torch.arange(self.tokens, device=device) * 7919 % self.vocabulary

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        def part(start: int) -> Tensor:
            rows = slice(start, start + _CHECKED_ROWS)
            target = self.target(x["x"].device)[rows]

            def loss(hidden: Tensor, weight: Tensor) -> Tensor:
                return cross_entropy(hidden @ weight.T, target, reduction="sum")

            return recomputed(loss, x["x"][rows], x["weight"])  # type: ignore[no-any-return]

        parts = [part(start) for start in range(0, self.tokens, _CHECKED_ROWS)]
        return (torch.stack(parts).sum(0, keepdim=True) / self.tokens,)


CASES = [
    Head(f"{tokens}x{hidden}x{classes}", 1, tokens, 1, hidden=hidden, vocabulary=classes)
    for tokens, hidden, classes in ((16384, 2048, 248320), (8192, 4096, 128256))
]


def _sennit(case: Head, device: str) -> Call:
    target = case.target(device)
    return lambda x: (sennit.linear_cross_entropy(x["x"], x["weight"], target)[None],)


def _compiled(case: Head, device: str) -> Call:
    target, loss = case.target(device), torch.compile(lambda z, y: cross_entropy(z.float(), y))
    return lambda x: (loss(x["x"] @ x["weight"].T, target)[None],)


SENNIT = ours(_sennit)
COMPILED = Implementation("torch-compile", "torch", "torch", _compiled)
