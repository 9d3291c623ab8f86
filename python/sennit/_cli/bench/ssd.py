"""Mamba-2's scan and decode step: their inputs, and how sennit and mamba_ssm are called."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

import sennit

from .implementations import Implementation, ours
from .reference import blocked_ssd
from .workloads import Call, Case, Random, Tensors

_CHUNK_SIZE = 256  # mamba_ssm's fastest


@dataclass(frozen=True)
class Scan(Case):
    """With D, dt_bias and softplus, and no states. B and C need a whole group to be checked."""

    groups: int = 8
    head_size: int = 64
    state_size: int = 128

    head_axes: ClassVar[Mapping[str, int]] = {"A": 0, "D": 0, "dt_bias": 0}
    limits: ClassVar[Mapping[str, float]] = {
        **dict.fromkeys(("y", "state"), 7e-3),
        **dict.fromkeys(("dx", "dB", "dC", "dD"), 1e-2),
        **dict.fromkeys(("dA", "ddt_bias"), 3e-2),
        "ddt": 1.5e-2,
    }

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("y",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, self.groups

    def inputs(self, random: Random) -> Tensors:
        rows = self.batch, self.tokens
        return {
            "x": random.normal(*rows, self.heads, self.head_size),
            "dt": random.normal(*rows, self.heads),
            "A": -1 - 15 * random.uniform(self.heads),
            "B": random.normal(*rows, self.groups, self.state_size),
            "C": random.normal(*rows, self.groups, self.state_size),
            "D": random.normal(self.heads, dtype=torch.float32),
            "dt_bias": -7 + 5 * random.uniform(self.heads),
        }

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return (random.normal(self.batch, self.tokens, self.heads, self.head_size),)

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        return self.exact_scan(x)[:1]

    def exact_scan(self, x: Tensors) -> tuple[Tensor, Tensor]:
        """The outputs and each sequence's final state, for one group."""
        d = step_sizes(x)
        parts = [
            blocked_ssd(x["x"][:, s], d[:, s], x["A"], x["B"][:, s, 0], x["C"][:, s, 0])
            for s in self.spans
        ]
        y = torch.cat([y for y, _ in parts], 1) + x["D"][:, None] * x["x"]
        return y, torch.cat([state for _, state in parts])


@dataclass(frozen=True)
class Step(Scan):
    """One token on an fp32 state, with one value a head expanded as Mamba-2 models do."""

    head_axes: ClassVar[Mapping[str, int]] = {
        **Scan.head_axes,
        **dict.fromkeys(("state", "x", "dt", "B", "C", "y"), 1),
    }

    @property
    def outputs(self) -> tuple[str, ...]:
        return "y", "state"

    def inputs(self, random: Random) -> Tensors:
        x = super().inputs(random)
        x |= {name: x[name][:, 0] for name in ("x", "dt", "B", "C")}
        sizes = self.heads, self.head_size, self.state_size
        return x | {
            "state": random.normal(self.batch, *sizes, dtype=torch.float32),
            "dt": x["dt"][..., None].expand(x["x"].shape),
            "A": x["A"][:, None, None].expand(sizes),
            "D": x["D"][:, None].expand(sizes[:2]),
            "dt_bias": x["dt_bias"][:, None].expand(sizes[:2]),
        }

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return ()

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        d = step_sizes(x)[..., None]
        state = (d * x["A"]).exp() * x["state"] + d * x["x"][..., None] * x["B"][:, :, None]
        return (state * x["C"][:, :, None]).sum(-1) + x["D"] * x["x"], state


def step_sizes(x: Tensors) -> Tensor:
    return torch.nn.functional.softplus(x["dt"] + x["dt_bias"])


def _scan(function: Callable[..., Any], case: Scan, device: str) -> Call:
    seq_idx = None
    if case.lengths is not None:
        seq_idx = torch.repeat_interleave(torch.tensor(case.lengths)).to(device, torch.int32)[None]
    return lambda x: (
        function(
            *(x[name] for name in ("x", "dt", "A", "B", "C")),
            _CHUNK_SIZE,
            D=x["D"],
            dt_bias=x["dt_bias"],
            seq_idx=seq_idx,
            dt_softplus=True,
        ),
    )


def _step(function: Callable[..., Any]) -> Call:
    # Spelled out, since `*` would show in the time of an eager step.
    return lambda x: (
        function(
            x["state"],
            x["x"],
            x["dt"],
            x["A"],
            x["B"],
            x["C"],
            D=x["D"],
            dt_bias=x["dt_bias"],
            dt_softplus=True,
        ),
        x["state"],
    )


def _mamba_ssm(module: str) -> Any:
    return importlib.import_module(f"mamba_ssm.ops.triton.{module}")


SENNIT = ours(lambda case, device: _scan(sennit.mamba_chunk_scan_combined, case, device))
MAMBA_SSM = Implementation(
    "mamba_ssm",
    "mamba_ssm",
    "mamba-ssm",
    lambda case, device: _scan(_mamba_ssm("ssd_combined").mamba_chunk_scan_combined, case, device),
)
DECODERS = (
    ours(lambda *_: _step(sennit.selective_state_update)),
    replace(
        MAMBA_SSM,
        build=lambda *_: _step(_mamba_ssm("selective_state_update").selective_state_update),
    ),
)
