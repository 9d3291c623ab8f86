"""KDA: its inputs, and how sennit and each peer are called."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

import sennit

from . import cudnn_frontend
from .implementations import Implementation, ours
from .reference import blocked_scan
from .workloads import Call, Case, Random, Tensors

HEAD_SIZE = 128
CHECKED_HEADS = 3


@dataclass(frozen=True)
class Scan(Case):
    """The norm, gate and sigmoid are always fused, and both states are present."""

    lower_bound: float | None = -5.0
    v_first: bool = False
    mean_bias: float = -3.0
    size: int = HEAD_SIZE
    gate_channels: int = HEAD_SIZE

    head_axes: ClassVar[Mapping[str, int]] = {
        "A_log": 0,
        "dt_bias": 0,
        "initial_state": 1,
        "final_state": 1,
    }
    limits: ClassVar[Mapping[str, float]] = {
        **dict.fromkeys(("o", "final_state"), 7e-3),
        **dict.fromkeys(("dq", "dk", "dv", "dinitial_state"), 1e-2),
        **dict.fromkeys(("dg", "dbeta"), 2e-2),
        "dA_log": 5e-2,
        "ddt_bias": 3e-2,
    }

    @property
    def outputs(self) -> tuple[str, ...]:
        return "o", "final_state"

    @property
    def checked(self) -> tuple[int, int]:
        return min(CHECKED_HEADS, self.heads), self.heads

    def inputs(self, random: Random) -> Tensors:
        rows, gates = (self.batch, self.tokens, self.heads), self.heads * self.gate_channels
        return {name: random.normal(*rows, self.size) for name in "qkv"} | {
            "g": random.normal(*rows, self.gate_channels),
            "beta": random.normal(*rows),
            "A_log": random.uniform(self.heads),
            "dt_bias": random.normal(gates, dtype=torch.float32) + self.mean_bias,
            "initial_state": self._states(random),
        }

    def output_gradients(self, random: Random) -> tuple[Tensor, Tensor]:
        return random.normal(self.batch, self.tokens, self.heads, self.size), self._states(random)

    def reference(self, x: Tensors) -> tuple[Tensor, Tensor]:
        q, k = (x[name] * (x[name].square().sum(-1, True) + 1e-6).rsqrt() for name in "qk")
        rows = q * self.size**-0.5, k, x["v"], self.log_decay(x), x["beta"].sigmoid()[..., None]
        states = x["initial_state"] if self.v_first else x["initial_state"].mT
        parts = []
        for span, state in zip(self.spans, states.chunk(len(self.spans)), strict=True):
            q, k, v, a, b = (row[:, span] for row in rows)
            parts.append(blocked_scan(q, k, v, a, b, state))
        o, states = torch.cat([o for o, _ in parts], 1), torch.cat([state for _, state in parts])
        return o, states if self.v_first else states.mT

    def log_decay(self, x: Tensors) -> Tensor:
        g = x["g"] + x["dt_bias"].reshape(x["g"].shape[-2:])
        rate = x["A_log"].exp()[:, None]
        if self.lower_bound is None:
            return -rate * torch.nn.functional.softplus(g)
        return self.lower_bound * (rate * g).sigmoid()

    def _states(self, random: Random) -> Tensor:
        sequences = self.batch * len(self.spans)
        return random.normal(sequences, self.heads, self.size, self.size, dtype=torch.float32)


def _fused(function: Callable[..., Any], case: Scan, **options: object) -> Call:
    # Spelled out, since `**` would show in the time of an eager decode step, even with no options.
    call = partial(function, **options) if options else function
    return lambda x: call(
        x["q"],
        x["k"],
        x["v"],
        x["g"],
        x["beta"],
        A_log=x["A_log"],
        dt_bias=x["dt_bias"],
        initial_state=x["initial_state"],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        lower_bound=case.lower_bound,
        state_v_first=case.v_first,
    )


def _chunked(function: Callable[..., Any], case: Scan, device: str, **options: object) -> Call:
    if case.offsets is not None:
        offsets = torch.tensor(case.offsets)
        options |= {"cu_seqlens": offsets.to(device), "cu_seqlens_cpu": offsets}
    return _fused(function, case, safe_gate=case.lower_bound is not None, **options)


def _sennit_paged(case: Scan, device: str) -> Call:
    slots = torch.arange(case.batch, dtype=torch.int32, device=device)
    return _fused(sennit.fused_recurrent_kda, case, ssm_state_indices=slots)


def _fla() -> Any:
    return importlib.import_module("fla.ops.kda")


def _flash_kda(case: Scan, device: str) -> Call:
    forward = importlib.import_module("flash_kda").fwd
    offsets = None if case.offsets is None else torch.tensor(case.offsets, device=device)

    def call(x: Tensors) -> tuple[Tensor, Tensor]:
        o, state = torch.empty_like(x["v"]), torch.empty_like(x["initial_state"])
        forward(
            *(x[name] for name in ("q", "k", "v", "g", "beta")),
            HEAD_SIZE**-0.5,
            o,
            A_log=x["A_log"],
            dt_bias=x["dt_bias"].view(case.heads, -1),
            lower_bound=case.lower_bound,
            initial_state=x["initial_state"],
            final_state=state,
            cu_seqlens=offsets,
        )
        return o, state

    return call


def _transformers(case: Scan, device: str) -> Call:
    model = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    plain = inspect.unwrap(model.torch_chunk_gated_delta_rule)  # without its switch to kernels

    def call(x: Tensors) -> tuple[Tensor, Tensor]:
        o, state = plain(
            *(x[name] for name in "qkv"),
            g=case.log_decay(x)[..., 0],
            beta=x["beta"].sigmoid(),
            initial_state=x["initial_state"],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return o, state

    return call


def _gated_delta_rule(case: Case) -> Scan:
    """KDA with one decay for all of a head's channels, on the tokens and heads of any scan."""
    return Scan(case.name, case.batch, case.tokens, case.heads, dtype=case.dtype, gate_channels=1)


SENNIT = ours(lambda case, device: _chunked(sennit.chunk_kda, case, device))
FLA = Implementation(
    "fla", "fla", "fla-core", lambda case, device: _chunked(_fla().chunk_kda, case, device)
)
FLA_NO_RECOMPUTE = replace(
    FLA,
    name="fla-no-recompute",
    build=lambda case, device: _chunked(_fla().chunk_kda, case, device, disable_recompute=True),
)
FLASH_KDA = Implementation(
    "flashkda",
    "flash_kda",
    "flash-kda",
    _flash_kda,
    trains=False,
    adapt=lambda case: replace(case, v_first=True),
)
CUDNN = cudnn_frontend.peer(cudnn_frontend.kda, adapt=lambda case: replace(case, v_first=True))
TRANSFORMERS = Implementation(
    "transformers", "transformers", "transformers", _transformers, adapt=_gated_delta_rule
)
DECODERS = (
    ours(lambda case, _: _fused(sennit.fused_recurrent_kda, case)),
    ours(_sennit_paged, "sennit-paged"),
    replace(FLA, build=lambda case, _: _fused(_fla().fused_recurrent_kda, case)),
)
