"""Megatron's Mamba-2 functions for packed inference, on one row whose sequences share no chunk."""

import importlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor

import sennit

from .implementations import Implementation, ours
from .ssd import Scan, step_sizes
from .workloads import Call, Random, Tensors

_CHUNK_SIZE = 128


@dataclass(frozen=True)
class _Tables:
    """The index arguments."""

    cu_seqlens: Tensor
    cu_chunk_seqlens: Tensor
    last_chunk_indices: Tensor
    seq_idx: Tensor

    @classmethod
    def make(cls, case: Scan, device: str | torch.device) -> "_Tables":
        starts = [range(span.start, span.stop, _CHUNK_SIZE) for span in case.spans]
        tables = (
            [0, *(span.stop for span in case.spans)],
            [*(start for each in starts for start in each), case.tokens],
            [total - 1 for total in accumulate(map(len, starts))],
            [index for index, each in enumerate(starts) for _ in each],
        )
        return cls(*(torch.tensor(table, dtype=torch.int32, device=device) for table in tables))

    def in_chunks(self, x: Tensor) -> Tensor:
        """[T,...] as [K,Q,...], padded with zeros."""
        pieces = x.tensor_split(self.cu_chunk_seqlens[1:-1].tolist())
        full = x.new_zeros(_CHUNK_SIZE, *x.shape[1:])
        return torch.nn.utils.rnn.pad_sequence([full, *pieces], batch_first=True)[1:]


@dataclass(frozen=True)
class Function(Scan):
    """`call` takes the modules that hold the chunk functions and the scan."""

    head_axes: ClassVar[Mapping[str, int]] = {
        **dict.fromkeys(("A", "D", "dt_bias", "dt_out", "dA_cumsum"), 0),
        **dict.fromkeys(("x", "dt", "B", "C", "y", "state", "chunk_states"), 1),
    }
    limits: ClassVar[Mapping[str, float]] = {**Scan.limits, "dA_cumsum": 1e-4, "dt_out": 1e-4}

    @abstractmethod
    def call(self, chunks: Any, scan: Any, tables: _Tables) -> Call: ...

    def inputs(self, random: Random) -> Tensors:
        return {name: x[0] if x.ndim > 1 else x for name, x in super().inputs(random).items()}

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return ()

    def _cumsum(self, x: Tensors) -> tuple[Tensor, Tensor]:
        d = _Tables.make(self, x["dt"].device).in_chunks(step_sizes(x)).permute(2, 0, 1)
        return (d * x["A"][:, None, None]).cumsum(-1).contiguous(), d.contiguous()


@dataclass(frozen=True)
class Cumsum(Function):
    @property
    def outputs(self) -> tuple[str, ...]:
        return "dA_cumsum", "dt_out"

    @property
    def has_floor(self) -> bool:
        return False  # what it writes fits the L2 cache

    def inputs(self, random: Random) -> Tensors:
        x = super().inputs(random)
        return {name: x[name] for name in ("dt", "A", "dt_bias")}

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        return self._cumsum(x)

    def call(self, chunks: Any, scan: Any, tables: _Tables) -> Call:
        return lambda x: chunks._chunk_cumsum_fwd(
            x["dt"], x["A"], _CHUNK_SIZE, tables.cu_chunk_seqlens, x["dt_bias"], dt_softplus=True
        )


@dataclass(frozen=True)
class ChunkState(Function):
    @property
    def outputs(self) -> tuple[str, ...]:
        return ("state",)

    def inputs(self, random: Random) -> Tensors:
        x = super().inputs(random)
        dA_cumsum, dt_out = self._cumsum(x)
        return {"B": x["B"], "x": x["x"], "dt_out": dt_out, "dA_cumsum": dA_cumsum}

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        tables, a = _Tables.make(self, x["x"].device), x["dA_cumsum"]
        weights = ((a[..., -1:] - a).exp() * x["dt_out"]).permute(1, 2, 0)[..., None]
        weighted, b = weights * tables.in_chunks(x["x"]), tables.in_chunks(x["B"][:, 0])
        return (torch.einsum("kqhp,kqn->khpn", weighted, b),)

    def call(self, chunks: Any, scan: Any, tables: _Tables) -> Call:
        return lambda x: (
            chunks._chunk_state_fwd(
                x["B"], x["x"], x["dt_out"], x["dA_cumsum"], tables.cu_chunk_seqlens
            ),
        )


@dataclass(frozen=True)
class VarlenState(ChunkState):
    @property
    def has_floor(self) -> bool:
        return False  # it reads only each sequence's last chunk

    def inputs(self, random: Random) -> Tensors:
        x = super().inputs(random)
        sizes = x["dt_out"].shape[1], self.heads, self.head_size, self.state_size
        return x | {"chunk_states": random.normal(*sizes, dtype=torch.float32)}

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        tables = _Tables.make(self, x["x"].device)
        last = tables.last_chunk_indices
        began_earlier = tables.cu_seqlens[:-1] < tables.cu_chunk_seqlens[last]
        kept = x["dA_cumsum"][:, last, -1].T.exp() * began_earlier[:, None]
        (own,) = super().reference(x)
        return (own[last] + kept[..., None, None] * x["chunk_states"][last],)

    def call(self, chunks: Any, scan: Any, tables: _Tables) -> Call:
        return lambda x: (
            chunks.chunk_state_varlen(
                *(x[name] for name in ("B", "x", "dt_out", "dA_cumsum")),
                tables.cu_seqlens,
                x["chunk_states"],
                last_chunk_indices=tables.last_chunk_indices,
                cu_chunk_seqlens=tables.cu_chunk_seqlens,
            ),
        )


@dataclass(frozen=True)
class VarlenScan(Function):
    @property
    def outputs(self) -> tuple[str, ...]:
        return "y", "state"

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        y, states = self.exact_scan({name: v[None] if v.ndim > 1 else v for name, v in x.items()})
        return y[0], states

    def call(self, chunks: Any, scan: Any, tables: _Tables) -> Call:
        def call(x: Tensors) -> tuple[Tensor, Tensor]:
            y = torch.empty_like(x["x"])
            return y, scan.mamba_chunk_scan_combined_varlen(
                *(x[name] for name in ("x", "dt", "A", "B", "C")),
                _CHUNK_SIZE,
                tables.cu_chunk_seqlens,
                tables.last_chunk_indices,
                tables.seq_idx,
                y,
                D=x["D"],
                dt_bias=x["dt_bias"],
                dt_softplus=True,
            )

        return call


def _sennit(case: Function, device: str) -> Call:
    chunks = importlib.import_module("sennit.ssd_chunk_state")
    return case.call(chunks, sennit, _Tables.make(case, device))


def _megatron(case: Function, device: str) -> Call:
    chunks = importlib.import_module("megatron.core.ssm.ops.ssd_chunk_state")
    scan = importlib.import_module("megatron.core.ssm.ops.ssd_combined")
    return case.call(chunks, scan, _Tables.make(case, device))


IMPLEMENTATIONS = ours(_sennit), Implementation("megatron", "megatron", "megatron-core", _megatron)
