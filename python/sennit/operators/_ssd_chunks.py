"""The operators of Mamba-2's three chunk functions."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._core.types import SsdOptions
from ._library import count, operator, sizes
from ._ssd import OPTIONS, typed

_TOKENS = "Tensor B, Tensor x, Tensor dt, Tensor dA_cumsum"


def _fake_cumsum(dt: Tensor, A: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = (sizes(dt, 2)[1], count(offsets, less=1), max(rest[1], 0))
    return dt.new_empty(shape, dtype=torch.float32), dt.new_empty(shape, dtype=torch.float32)


@operator(
    f"ssd_chunk_cumsum(Tensor dt, Tensor A, Tensor cu_chunk_seqlens, Tensor? dt_bias, {OPTIONS}) "
    "-> (Tensor, Tensor)",
    _fake_cumsum,
)
def _cumsum(dt: Tensor, A: Tensor, offsets: Tensor, dt_bias: Tensor | None, *options: Any) -> Any:
    return _native.ssd_cumsum(dt, A, offsets, dt_bias, options)


def _fake_states(arguments: tuple[Any, ...], dtype: torch.dtype) -> Any:
    """A state for each span between the offsets."""
    B, x, _, _, offsets, *_ = arguments
    return x.new_empty(count(offsets, less=1), *sizes(x, 3)[1:], sizes(B, 3)[2], dtype=dtype)


@operator(
    f"ssd_chunk_state({_TOKENS}, Tensor cu_chunk_seqlens, bool states_in_fp32) -> Tensor",
    lambda *call: _fake_states(call, torch.float32 if call[5] else call[0].dtype),
)
def _chunk_state(*arguments: Any) -> Any:
    return _native.ssd_chunk_state(arguments[:4], arguments[4], ..., arguments[5])


@operator(
    f"ssd_chunk_state_into({_TOKENS}, Tensor cu_chunk_seqlens, Tensor(a!) states) -> ()",
    lambda *_: None,
)
def _chunk_state_into(*arguments: Any) -> None:
    _native.ssd_chunk_state(arguments[:4], arguments[4], arguments[5], True)


@operator(
    f"ssd_varlen_state({_TOKENS}, Tensor cu_seqlens, Tensor chunk_states, Tensor? initial_states, "
    "Tensor? last_chunk_indices, Tensor? cu_chunk_seqlens) -> Tensor",
    lambda *call: _fake_states(call, call[5].dtype),
)
def varlen_state(*arguments: Any) -> Any:
    cu_seqlens, chunk_states, initial_states, last, offsets = arguments[4:]
    indexed = None if last is None or offsets is None else (last, offsets)
    return _native.ssd_varlen_state(
        arguments[:4], cu_seqlens, chunk_states, initial_states, indexed
    )


def cumsum(dt: Any, A: Any, offsets: Any, dt_bias: Any, options: SsdOptions) -> tuple[Any, Any]:
    sums, steps = _cumsum(dt, A, offsets, dt_bias, *typed(options))
    return sums, steps


def chunk_state(tokens: Any, offsets: Any, states: Any, in_fp32: bool) -> Any:
    if states is None:
        return _chunk_state(*tokens, offsets, in_fp32)
    _chunk_state_into(*tokens, offsets, states)
    return states
