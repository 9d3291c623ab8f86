"""Mamba-2's chunk functions, as in `megatron.core.ssm.ops.ssd_chunk_state`. They have no backward.

There are K chunks of at most Q tokens. Below, a is `dA_cumsum`.
"""

from typing import Any

from ._core.op import declared
from ._core.signature import Signature
from ._core.types import Array, Result

__all__ = [
    "_chunk_cumsum_fwd",
    "_chunk_state_fwd",
    "chunk_cumsum_fwd",
    "chunk_state_fwd",
    "chunk_state_varlen",
]


def _cumsum_sizes(given: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    return {"chunks": max(sizes["OFFSETS"] - 1, 0), "chunk_size": max(given["chunk_size"], 0)}


def _new_states(given: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    import torch

    dtype = torch.float32 if given["states_in_fp32"] else given["B"].dtype
    return {"states": ([sizes[name] for name in "KHPN"], dtype)}


def _sequences(given: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    return {"sequences": max(sizes["OFFSETS"] - 1, 0)}


_cumsum = declared(Signature("ssd_chunk_cumsum", _cumsum_sizes))
_chunk_state = declared(Signature("ssd_chunk_state", _new_states))
_chunk_state_into = declared(Signature("ssd_chunk_state_into"))
_varlen_state = declared(Signature("ssd_varlen_state", _sequences))


def chunk_cumsum_fwd(
    dt: Array,
    A: Array,
    chunk_size: int,
    cu_chunk_seqlens: Array,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
) -> tuple[Result, Result]:
    """The steps d = clamp(dt + dt_bias, *dt_limit), and the running sums of d A in each chunk.

    Args:
        dt: [T, H].
        A, dt_bias: [H].
        chunk_size: Q, which need not be a power of two.
        cu_chunk_seqlens: The K + 1 offsets of the chunks.
        dt_softplus: Applies softplus before the clamp.

    Returns:
        The sums `dA_cumsum` and the steps, both fp32 [H, K, Q]. Past a chunk's end the steps are 0.
    """
    sums, steps = _cumsum(dt, A, cu_chunk_seqlens, dt_bias, chunk_size, dt_softplus, dt_limit)
    return sums, steps


def chunk_state_fwd(
    B: Array,
    x: Array,
    dt: Array,
    dA_cumsum: Array,
    cu_chunk_seqlens: Array,
    states: Array | None = None,
    states_in_fp32: bool = True,
) -> Result:
    """What each chunk adds to the state: the sum of exp(a[Q - 1] - a[j]) dt[j] x_j B_j^T.

    Args:
        B: [T, G, N], where G divides H.
        x: [T, H, P].
        dt, dA_cumsum: [H, K, Q], from `chunk_cumsum_fwd`.
        cu_chunk_seqlens: The K + 1 offsets of the chunks.
        states: A tensor to fill and return.
        states_in_fp32: If false, a new result has B's dtype.

    Returns:
        [K, H, P, N].
    """
    if states is None:
        return _chunk_state(B, x, dt, dA_cumsum, cu_chunk_seqlens, states_in_fp32)
    _chunk_state_into(B, x, dt, dA_cumsum, cu_chunk_seqlens, states)
    return states


def chunk_state_varlen(
    B: Array,
    x: Array,
    dt: Array,
    dA_cumsum: Array,
    cu_seqlens: Array,
    chunk_states: Array,
    initial_states: Array | None = None,
    last_chunk_indices: Array | None = None,
    cu_chunk_seqlens: Array | None = None,
) -> Result:
    """Each sequence's final state, from the state that enters its last chunk.

    Args:
        B, x, dt, dA_cumsum: As for `chunk_state_fwd`.
        cu_seqlens: The S + 1 offsets of the sequences. Any number may share a chunk.
        chunk_states: [K, H, P, N], the state that enters each chunk.
        initial_states: [S, H, P, N], for sequences that start in their last chunk. Zeros if None.
        last_chunk_indices, cu_chunk_seqlens: [S] and [K + 1], which may be on the CPU. They go
            together. Without them chunk c starts at token c Q.

    Returns:
        [S, H, P, N] in the dtype of `chunk_states`.
    """
    sequences = (cu_seqlens, chunk_states, initial_states, last_chunk_indices, cu_chunk_seqlens)
    return _varlen_state(B, x, dt, dA_cumsum, *sequences)


# Megatron's names.
_chunk_cumsum_fwd = chunk_cumsum_fwd
_chunk_state_fwd = chunk_state_fwd
