"""Who is timed: sennit and its peers, each behind the same call."""

import importlib.metadata
import importlib.util
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sennit

from .workloads import HEAD_SIZE, Call, Case, Tensors, log_decay

OURS = "sennit"
Builder = Callable[[Case, str], Call]


@dataclass(frozen=True)
class Implementation:
    """`chunk` and `decode` import the package and prepare a call for a case on a device."""

    name: str
    module: str
    distribution: str
    chunk: Builder | None = None
    decode: Builder | None = None
    trains: bool = True
    adapt: Callable[[Case], Case] = lambda case: case

    @property
    def ours(self) -> bool:
        return self.module == OURS

    def version(self) -> str | None:
        """None if the package is absent."""
        if importlib.util.find_spec(self.module) is None:
            return None
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return "unknown version"


def _fused(function: Callable[..., Any], case: Case, **options: object) -> Call:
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


def _chunked(function: Callable[..., Any], case: Case, device: str, **options: object) -> Call:
    if case.offsets is not None:
        offsets = torch.tensor(case.offsets)
        options |= {"cu_seqlens": offsets.to(device), "cu_seqlens_cpu": offsets}
    return _fused(function, case, safe_gate=case.lower_bound is not None, **options)


def _sennit_paged(case: Case, device: str) -> Call:
    slots = torch.arange(case.batch, dtype=torch.int32, device=device)
    return _fused(sennit.fused_recurrent_kda, case, ssm_state_indices=slots)


def _fla() -> Any:
    # FLA hands some calls to other libraries when they are installed. Time its own kernels.
    os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0")
    return importlib.import_module("fla.ops.kda")


def _flash_kda(case: Case, device: str) -> Call:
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


def _transformers(case: Case, device: str) -> Call:
    model = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    plain = inspect.unwrap(model.torch_chunk_gated_delta_rule)  # without its switch to kernels

    def call(x: Tensors) -> tuple[Tensor, Tensor]:
        o, state = plain(
            *(x[name] for name in "qkv"),
            g=log_decay(x, case)[..., 0],
            beta=x["beta"].sigmoid(),
            initial_state=x["initial_state"],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return o, state

    return call


_ALL = (
    Implementation(
        OURS,
        OURS,
        OURS,
        chunk=lambda case, device: _chunked(sennit.chunk_kda, case, device),
        decode=lambda case, _: _fused(sennit.fused_recurrent_kda, case),
    ),
    Implementation("sennit-paged", OURS, OURS, decode=_sennit_paged),
    Implementation(
        "fla",
        "fla",
        "fla-core",
        chunk=lambda case, device: _chunked(_fla().chunk_kda, case, device),
        decode=lambda case, _: _fused(_fla().fused_recurrent_kda, case),
    ),
    Implementation(
        "fla-no-recompute",
        "fla",
        "fla-core",
        chunk=lambda case, device: _chunked(_fla().chunk_kda, case, device, disable_recompute=True),
    ),
    Implementation(
        "flashkda",
        "flash_kda",
        "flash-kda",
        chunk=_flash_kda,
        trains=False,
        adapt=lambda case: replace(case, v_first=True),
    ),
    # The gated delta rule is KDA with one decay for all of a head's channels.
    Implementation(
        "transformers",
        "transformers",
        "transformers",
        chunk=_transformers,
        adapt=lambda case: replace(case, gate_channels=1),
    ),
)
IMPLEMENTATIONS = {implementation.name: implementation for implementation in _ALL}
PEERS = [implementation.name for implementation in _ALL if not implementation.ours]
