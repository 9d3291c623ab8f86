"""What context parallelism adds to a scan on one GPU: the summaries, and composing them.

The GPU plays a middle rank of eight, inside one sequence, which is the most work that a rank has.
Nothing is sent. Zeros arrive in place of the other ranks' data, so the result is the plain scan's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor

import sennit

from . import gdn, kda, measure, ssd
from .implementations import Implementation, ours
from .results import Measurement
from .workloads import Call, Case, Random, Tensors

_RANK, _RANKS = 3, 8


@dataclass(frozen=True)
class KdaScan(kda.Scan):
    """Without states, as in training."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("o",)

    def inputs(self, random: Random) -> Tensors:
        return {name: x for name, x in super().inputs(random).items() if name != "initial_state"}

    def output_gradients(self, random: Random) -> Any:
        return super().output_gradients(random)[:1]

    def reference(self, x: Tensors) -> Any:
        batch, _, heads, size = x["v"].shape
        zeros = x["v"].new_zeros(batch, heads, size, size)
        return super().reference(x | {"initial_state": zeros})[:1]


def _scan(case: Case, device: str, *, sharded: bool) -> Call:
    from sennit.distributed import Context

    context = Context(check=False) if sharded else None

    def bound(function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(function, cp_context=context)

    if isinstance(case, gdn.Scan):
        return gdn._chunked(bound(sennit.chunk_gated_delta_rule), case, device)
    if isinstance(case, ssd.Scan):
        return ssd._scan(bound(sennit.mamba_chunk_scan_combined), case, device)
    assert isinstance(case, KdaScan)
    fused = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
    options = dict.fromkeys(fused, True) | {"lower_bound": case.lower_bound}
    return lambda x: bound(sennit.chunk_kda)(**x, **options)[:1]


def _receive_zeros(received: Tensor, sent: Tensor, group: object) -> None:
    received.zero_()


def on_gpu(case: Case, who: Implementation, device: str, into: Measurement) -> measure.Floor:
    with mock.patch.multiple(
        dist,
        is_initialized=lambda: True,
        get_rank=lambda group: _RANK,
        get_world_size=lambda group: _RANKS,
        all_to_all_single=_receive_zeros,
    ):
        measure.on_gpu(case, who, device, into)
    return {}


IMPLEMENTATIONS = (
    ours(partial(_scan, sharded=False)),
    ours(partial(_scan, sharded=True), "sennit-shard"),
)
