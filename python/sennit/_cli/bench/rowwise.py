"""The stream's norm, the activations and the rotation: their inputs, and how sennit is called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

import sennit

from .implementations import ours
from .workloads import Call, Case, Random, Tensors

_WEIGHTS = "weight", "q_weight", "k_weight"
_GRADIENTS = [f"d{name}" for name in ("x", "y", "q", "k", *_WEIGHTS)]


@dataclass(frozen=True)
class _Heads(Case):
    """Tensors are [batch, tokens, heads, size], and all heads are checked."""

    size: int = 128

    head_axes: ClassVar[Mapping[str, int]] = dict.fromkeys(_WEIGHTS, 0)
    limits: ClassVar[Mapping[str, float]] = dict.fromkeys(
        ("out", "q_out", "k_out", *_GRADIENTS), 3e-3
    )

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, 1

    def rows(self, random: Random, heads: int | None = None) -> Tensor:
        return random.normal(self.batch, self.tokens, heads or self.heads, self.size)

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return (self.rows(random),)


@dataclass(frozen=True)
class StreamNorm(_Heads):
    """Zero-centred."""

    def inputs(self, random: Random) -> Tensors:
        return {"x": self.rows(random), "weight": random.normal(self.size)}

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        return (rms_norm(x["x"], [self.size], 1 + x["weight"], 1e-5),)


@dataclass(frozen=True)
class Activation(_Heads):
    """`function` is sennit's."""

    function: str = "swiglu"

    def inputs(self, random: Random) -> Tensors:
        return {name: self.rows(random) for name in ("x" if self.function == "sqrelu" else "xy")}

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        if self.function == "sqrelu":
            return (x["x"].relu().square(),)
        return ((silu(x["x"]) if self.function == "swiglu" else x["x"].sigmoid()) * x["y"],)


@dataclass(frozen=True)
class Rotation(_Heads):
    """With both norms. The first `width` channels rotate."""

    key_heads: int = 1
    width: int = 128

    @property
    def outputs(self) -> tuple[str, ...]:
        return "q_out", "k_out"

    def angles(self, device: str) -> tuple[Tensor, Tensor]:
        frequencies = 1e4 ** -(torch.arange(0, self.width, 2) / self.width)
        angles = torch.arange(self.tokens)[None, :, None] * frequencies.repeat(2)
        return angles.cos().to(device, self.dtype), angles.sin().to(device, self.dtype)

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return self.rows(random), self.rows(random, self.key_heads)

    def inputs(self, random: Random) -> Tensors:
        heads = {"q": self.rows(random), "k": self.rows(random, self.key_heads)}
        return heads | {f"{name}_weight": random.normal(self.size) for name in heads}

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        cos, sin = (each.double()[:, :, None] for each in self.angles(str(x["q"].device)))

        def turned(name: str) -> Tensor:
            normal = rms_norm(x[name], [self.size], x[f"{name}_weight"], 1e-6)
            a, b, rest = normal.tensor_split([self.width // 2, self.width], -1)
            first = torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin
            return torch.cat([first, rest], -1)

        return turned("q"), turned("k")


def _sennit(case: StreamNorm | Activation | Rotation, device: str) -> Call:
    if isinstance(case, StreamNorm):
        return lambda x: (sennit.rms_norm(x["x"], x["weight"], zero_centered=True),)
    if isinstance(case, Activation):
        function = getattr(sennit, case.function)
        return lambda x: (function(**x),)
    cos, sin = case.angles(device)
    return lambda x: sennit.apply_rotary_pos_emb(
        x["q"], x["k"], cos, sin, 2, q_weight=x["q_weight"], k_weight=x["k_weight"]
    )


SENNIT = ours(_sennit)
CASES = [
    *(StreamNorm(f"rms_norm-8192x1x{n}", 1, 8192, 1, size=n) for n in (1024, 2560, 4096)),
    Activation("swiglu-8192x1x9216", 1, 8192, 1, size=9216, function="swiglu"),
    Activation("sigmoidglu-8192x16x256", 1, 8192, 16, size=256, function="sigmoidglu"),
    Activation("sqrelu-8192x1x21504", 1, 8192, 1, size=21504, function="sqrelu"),
    Rotation("rotary-8192x16/4x256", 1, 8192, 16, size=256, key_heads=4, width=64),
    Rotation("rotary-8192x32/8x128", 1, 8192, 32, key_heads=8),
]
