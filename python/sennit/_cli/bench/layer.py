"""The convolution and the norm: their inputs, and how sennit is called.

A case's `heads` are the groups of its channels, which lie last in every tensor of tokens.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

import sennit

from .implementations import ours
from .workloads import Call, Case, Random, Tensors

_WIDTH = 4


@dataclass(frozen=True)
class _Rows(Case):
    """With `sliced`, x or z is half of a wider projection."""

    group_size: int = 128
    sliced: bool = False

    head_axes: ClassVar[Mapping[str, int]] = {"weight": 0, "bias": 0}
    limits: ClassVar[Mapping[str, float]] = dict.fromkeys(
        ("y", "dx", "dz", "dweight", "dbias"), 3e-3
    )

    @property
    def channels(self) -> int:
        return self.heads * self.group_size

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("y",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, self.heads

    def projection(self, random: Random) -> Tensor:
        wide = random.normal(self.batch, self.tokens, (1 + self.sliced) * self.channels)
        return wide[..., -self.channels :]

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return (random.normal(self.batch, self.tokens, self.channels),)


@dataclass(frozen=True)
class Conv(_Rows):
    """With a bias and SiLU."""

    def inputs(self, random: Random) -> Tensors:
        return {
            "x": self.projection(random),
            "weight": random.normal(self.channels, _WIDTH),
            "bias": random.normal(self.channels),
        }

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        padded = [pad(x["x"][:, span], (0, 0, _WIDTH - 1, 0)) for span in self.spans]
        windows = torch.cat([each.unfold(1, _WIDTH, 1) for each in padded], 1)
        return (silu((windows * x["weight"]).sum(-1) + x["bias"]),)


@dataclass(frozen=True)
class Norm(_Rows):
    """With a gate and no bias."""

    before_gate: bool = False

    def inputs(self, random: Random) -> Tensors:
        return {
            "x": random.normal(self.batch, self.tokens, self.channels),
            "z": self.projection(random),
            "weight": random.normal(self.channels),
        }

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        gate = silu(x["z"])
        u = x["x"] if self.before_gate else x["x"] * gate
        y = u * (u.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * x["weight"]
        return (y * gate if self.before_gate else y,)


def _sennit(case: Conv | Norm, device: str) -> Call:
    if isinstance(case, Norm):
        size, before = case.group_size, case.before_gate
        return lambda x: (sennit.rmsnorm_fn(x["x"], x["weight"], None, x["z"], 1e-6, size, before),)
    ids = None
    if case.lengths:
        ids = torch.repeat_interleave(torch.tensor(case.lengths))[None].to(device, torch.int32)
    return lambda x: (
        sennit.causal_conv1d_fn(x["x"].mT, x["weight"], x["bias"], ids, activation="silu").mT,
    )


SENNIT = ours(_sennit)
