"""An engine's calls on pools. `batch` sequences of `tokens` each are packed, in scattered slots.

The pools start as zeros, so that the first call's output is that of the plain scan.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sennit
from sennit import serving

from . import gdn, layer, ssd, timing
from .implementations import Implementation, ours
from .measure import Floor, judge
from .results import Measurement
from .workloads import Call, Case, Random, Tensors, Workload

_MOST_DRAFTS = 8


@dataclass(frozen=True)
class _Pooled(Case):
    pool_dtype: torch.dtype = torch.float32

    @property
    def is_prefill(self) -> bool:
        return self.tokens > _MOST_DRAFTS

    @property
    def has_drafts(self) -> bool:
        return self.tokens > 1 and not self.is_prefill

    @property
    def columns(self) -> int:
        """The states that a sequence writes."""
        return self.tokens if self.has_drafts else 1

    @property
    def state(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def state_bytes(self) -> int:
        """That a sequence reads and writes."""
        return (1 + self.columns) * torch.Size(self.state).numel() * self.pool_dtype.itemsize

    def output_gradients(self, random: Random) -> tuple[Tensor, ...]:
        return ()

    def indices(self, device: str, columns: int) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """The offsets, the slots, the counts and the pool. Slot 0 is left out."""
        generator, count = torch.Generator().manual_seed(0), self.batch * columns
        offsets = (self.tokens * torch.arange(self.batch + 1)).to(device, torch.int32)
        slots = (1 + torch.randperm(count, generator=generator)).to(device, torch.int32)
        counts = 1 + torch.randint(self.columns, (self.batch,), generator=generator)
        return (
            offsets,
            slots.view(self.batch, columns).squeeze(1),
            counts.to(device, torch.int32) if self.has_drafts else None,
            torch.zeros(1 + count, *self.state, dtype=self.pool_dtype, device=device),
        )


@dataclass(frozen=True)
class Delta(_Pooled, gdn.Scan):
    """V first. With `buffered` the drafts have SGLang's form."""

    buffered: bool = False

    @property
    def state(self) -> tuple[int, ...]:
        return self.heads, self.value_size, self.key_size


@dataclass(frozen=True)
class Mamba(_Pooled, ssd.Scan):
    @property
    def state(self) -> tuple[int, ...]:
        return self.heads, self.head_size, self.state_size


@dataclass(frozen=True)
class Conv(_Pooled, layer.Conv):
    """A slot's channels lie last, unless `columns_last`."""

    pool_dtype: torch.dtype = torch.bfloat16
    columns_last: bool = False

    @property
    def state(self) -> tuple[int, ...]:
        return self.columns + 2, self.channels

    @property
    def state_bytes(self) -> int:
        return (3 + self.columns + 2) * self.channels * self.pool_dtype.itemsize


def _delta(case: Delta, device: str) -> Call:
    offsets, slots, counts, pool = case.indices(device, 1 if case.buffered else case.columns)
    options: dict[str, Any] = {"initial_state": pool, "ssm_state_indices": slots}
    options |= {"cu_seqlens": offsets, "state_v_first": True, "null_block_id": 0}
    function: Any = sennit.chunk_gated_delta_rule
    if not case.is_prefill:
        function = sennit.fused_recurrent_gated_delta_rule
        options["num_accepted_tokens"] = None if case.buffered else counts
    if case.buffered:
        options["intermediate_states_buffer"] = pool.new_empty(case.batch, case.tokens, *case.state)
        options["disable_state_update"] = True

    def call(x: Tensors) -> Sequence[Tensor]:
        packed = {name: each.flatten(0, 1)[None] for name, each in x.items()}
        return (function(**packed, **options, use_qk_l2norm_in_kernel=True)[0].view_as(x["v"]),)

    return call


def _mamba(case: Mamba, device: str) -> Call:
    offsets, slots, counts, pool = case.indices(device, case.columns)
    each, first = torch.arange(case.batch, device=device), torch.zeros_like(pool[1:])

    def prefill(x: Tensors) -> Sequence[Tensor]:
        out = torch.empty_like(x["x"])
        tokens, dt, B, C = (x[name].flatten(0, 1) for name in ("x", "dt", "B", "C"))
        serving.mamba_chunk_scan_combined_varlen(
            *(tokens, dt, x["A"], B, C, 256, offsets, offsets, each, each, out.flatten(0, 1)),
            *(x["D"], None, x["dt_bias"], first, True),
            final_states_out=pool,
            final_state_indices=slots,
        )
        return (out,)

    def step(x: Tensors) -> Sequence[Tensor]:
        tokens, dt, B, C = (x[name].flatten(0, 1) for name in ("x", "dt", "B", "C"))
        D, bias = (x[name][:, None].expand(case.state[:2]) for name in ("D", "dt_bias"))
        A = x["A"][:, None, None].expand(case.state)
        out = serving.selective_state_update(
            *(pool, tokens, dt[..., None].expand_as(tokens), A, B, C, D, bias, None, True, slots),
            num_accepted_tokens=counts,
            cu_seqlens=offsets if case.has_drafts else None,
        )
        return (out.view_as(x["x"]),)

    return prefill if case.is_prefill else step


def _conv(case: Conv, device: str) -> Call:
    offsets, slots, counts, pool = case.indices(device, 1)
    pool = pool.mT.contiguous() if case.columns_last else pool.mT
    resumed = torch.ones(case.batch, dtype=torch.bool, device=device)

    def call(x: Tensors) -> Sequence[Tensor]:
        tokens, weight, bias = x["x"].flatten(0, 1), x["weight"], x["bias"]
        if case.is_prefill:
            out = serving.causal_conv1d_fn(tokens.T, weight, bias, pool, offsets, slots, resumed).T
        else:
            out = serving.causal_conv1d_update(
                *(tokens, pool, weight, bias, "silu", slots, counts),
                query_start_loc=offsets if case.has_drafts else None,
                out=torch.empty_like(tokens),
            )
        return (out.view_as(x["x"]),)

    return call


def measure(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """In a graph, against moving the tokens and the named slots once."""
    assert isinstance(case, _Pooled)
    workload, call = Workload.make(case, device), who.build(case, device)
    with sennit.trace() as calls:
        results = workload.forward(call)
    into.routes = sorted({each.route for each in calls})
    judge(workload.errors(results, workload.exact(gradients=False)), case, who, into)
    moved = workload.input_bytes() + sum(x.nbytes for x in results.values())
    floor = 1e6 * (moved + case.batch * case.state_bytes) / timing.copy_rate()
    into.values["call_us"] = 1e6 * timing.in_graph(partial(call, workload.inputs))
    into.values["copy_rate_percent"] = 100 * floor / into.values["call_us"]
    return {"call_us": floor}


def _cases(kind: Any, name: str, heads: int, variants: dict[str, dict[str, Any]]) -> list[Case]:
    shapes = (64, 1), (64, 4), (256, 1), (256, 4), (64, 128)
    usual = [kind(f"{name} {n}x{t}", n, t, heads) for n, t in shapes]
    return usual + [kind(f"{name} 64x4, {v}", 64, 4, heads, **x) for v, x in variants.items()]


_BUILDERS: dict[type, Any] = {Delta: _delta, Mamba: _mamba, Conv: _conv}
_NARROW: dict[str, dict[str, Any]] = {"bf16 pool": {"pool_dtype": torch.bfloat16}}

SENNIT = ours(lambda case, device: _BUILDERS[type(case)](case, device))
CASES = [
    *_cases(Delta, "gated delta rule", 32, _NARROW | {"SGLang's form": {"buffered": True}}),
    *_cases(Mamba, "Mamba-2", 128, _NARROW),
    *_cases(Conv, "convolution", 64, {"columns last": {"columns_last": True}}),
]
