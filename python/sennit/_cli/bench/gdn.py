"""The gated delta rule: its inputs, and how sennit and each peer are called."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

import sennit

from . import cudnn_frontend, kda
from .implementations import Implementation, ours
from .kda import HEAD_SIZE
from .reference import blocked_scan
from .workloads import Call, Case, Random, Tensors


@dataclass(frozen=True)
class Scan(Case):
    """The norm is fused, the log decay and the step size are given, and there are no states."""

    key_heads: int = 16
    key_size: int = HEAD_SIZE
    value_size: int = HEAD_SIZE

    head_axes: ClassVar[Mapping[str, int]] = kda.Scan.head_axes
    limits: ClassVar[Mapping[str, float]] = kda.Scan.limits

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("o",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, self.key_heads

    def inputs(self, random: Random) -> Tensors:
        rows = self.batch, self.tokens, self.heads
        logits = random.normal(*rows, dtype=torch.float32)
        return {name: random.normal(*rows[:2], self.key_heads, self.key_size) for name in "qk"} | {
            "v": random.normal(*rows, self.value_size),
            "g": torch.nn.functional.logsigmoid(logits) / 16,
            "beta": random.normal(*rows).sigmoid(),
        }

    def output_gradients(self, random: Random) -> tuple[Tensor, ...]:
        return (random.normal(self.batch, self.tokens, self.heads, self.value_size),)

    def reference(self, x: Tensors) -> tuple[Tensor, ...]:
        zeros = x["v"].new_zeros(self.batch, x["v"].shape[2], self.value_size, self.key_size)
        return (torch.cat([_exact(x, span, zeros)[0] for span in self.spans], 1),)


@dataclass(frozen=True)
class Step(Scan):
    """One token, from an fp32 state."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return "o", "final_state"

    def inputs(self, random: Random) -> Tensors:
        sizes = self.batch, self.heads, self.key_size, self.value_size
        states = random.normal(*sizes, dtype=torch.float32)
        return super().inputs(random) | {"initial_state": states}

    def output_gradients(self, random: Random) -> tuple[Tensor, ...]:
        return ()

    def reference(self, x: Tensors) -> tuple[Tensor, ...]:
        o, states = _exact(x, slice(None), x["initial_state"].mT)
        return o, states.mT


def _exact(x: Tensors, span: slice, states: Tensor) -> tuple[Tensor, Tensor]:
    """For the value heads of one key head."""
    q, k, v, a, b = (x[name][:, span] for name in ("q", "k", "v", "g", "beta"))
    q, k = (row.expand(*v.shape[:3], -1) for row in (q, k))
    q, k = (row * (row.square().sum(-1, True) + 1e-6).rsqrt() for row in (q, k))
    return blocked_scan(q * q.shape[-1] ** -0.5, k, v, a[..., None], b[..., None], states)


def _chunked(function: Callable[..., Any], case: Scan, device: str) -> Call:
    offsets = None if case.offsets is None else torch.tensor(case.offsets, device=device)
    return lambda x: function(
        x["q"], x["k"], x["v"], x["g"], x["beta"], use_qk_l2norm_in_kernel=True, cu_seqlens=offsets
    )[:1]


def _step(case: Step, device: str, *, paged: bool) -> Call:
    slots = torch.arange(case.batch, dtype=torch.int32, device=device) if paged else None
    return lambda x: sennit.fused_recurrent_gated_delta_rule(
        x["q"],
        x["k"],
        x["v"],
        x["g"],
        beta=x["beta"],
        initial_state=x["initial_state"],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        ssm_state_indices=slots,
    )


def _fla(case: Scan, device: str) -> Call:
    return _chunked(
        importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule, case, device
    )


def _flash_qla(case: Scan, device: str) -> Call:
    return _chunked(importlib.import_module("flash_qla").chunk_gated_delta_rule, case, device)


SENNIT = ours(partial(_chunked, sennit.chunk_gated_delta_rule))
FLA = Implementation("fla", "fla", "fla-core", _fla)
FLASH_QLA = Implementation("flashqla", "flash_qla", "flash-qla", _flash_qla)
CUDNN = cudnn_frontend.peer(cudnn_frontend.gated_delta_rule)
DECODERS = ours(partial(_step, paged=False)), ours(partial(_step, paged=True), "sennit-paged")
